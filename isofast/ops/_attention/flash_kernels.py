"""Flash-style kernels for the mathematics in `rule.py`: one forward, and a backward in sweeps.

A program owns ROWS queries or keys, and walks over the other side STEP at a time; RAGGED says that the last
step is partial. Nothing is written twice, so there are no atomics. Tiles share only these numbers a query:

    STATS (batch, heads, 3, queries)     the largest logit, log₂ of the softmax's sum, and μ = Σ P∘Ṡ
    DELTA (batch, heads, 2, queries)     δ and δ̇

The first two are not added up as usual, because beside a mask value such as −1e9 the second would be lost.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from isofast.ops._attention.stored_weights import store_weights
from isofast.ops._attention.tile_ops import (
    LOWEST,
    accumulate,
    add_scaled_rows,
    inner,
    load,
    locate,
    logits,
    scale_rows,
    store,
    sum_row_products,
    to_base_2,
    unit,
    zeros,
)


@triton.jit
def _slot(X, SLOTS: tl.constexpr, head, heads, slot, query, queries):
    return X + ((head[0] * heads + head[1]) * SLOTS + slot) * queries + query


# fmt: off
@triton.jit(do_not_specialize=["heads"])
def forward_kernel(
    Q, Q_DOT, K, K_DOT, V, V_DOT, MASK, OUT, OUT_DOT, EXACT, EXACT_DOT, STATS, heads, queries, keys, scale,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    RESCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: on
    """O and Ȯ by an online softmax.

    For half inputs, EXACT takes a refined float32 copy of them. The backward subtracts δ from numbers close
    to it when the softmax is peaked, and would magnify their rounding.
    """
    head, start = locate(heads, queries, ROWS, CAUSAL)
    query = start + tl.arange(0, ROWS)
    q = load(Q, Q_DOT, head, start, queries, ROWS, WIDTH, True)
    o, o_dot, peak = zeros(ROWS, V_WIDTH)
    top = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    mean = tl.full((ROWS,), 0.0, tl.float32)

    for at in range(0, tl.minimum(keys, start + ROWS) if CAUSAL else keys, STEP):
        key = at + tl.arange(0, STEP)
        s = inner(q, load(K, K_DOT, head, at, keys, STEP, WIDTH, RAGGED), PRECISION)
        x = logits(s[0], scale, MASK, head, query[:, None], key[None, :], queries, keys, CAUSAL, RAGGED)
        new_top = tl.maximum(top, tl.max(x, 1))
        decay = tl.exp2(to_base_2(top - new_top, MASK))
        p = tl.exp2(to_base_2(x - new_top[:, None], MASK))
        earlier = total * decay
        top, total = new_top, earlier + tl.sum(p, 1)
        o, o_dot = scale_rows(o, decay), scale_rows(o_dot, decay)
        if len(s) == 2:
            # Ṡ is centred on its running mean before it is rounded. Taking μ·O off at the end instead would
            # leave only rounding error wherever one key has most of the weight.
            new_mean = (mean * earlier + scale * tl.sum(p * s[1], 1)) / tl.where(total == 0, 1.0, total)
            o_dot = add_scaled_rows(o_dot, o, mean - new_mean)
            mean = new_mean
            weights = (p, p * (s[1] * scale - mean[:, None]))
        else:
            weights = (p,)
        v = load(V, V_DOT, head, at, keys, STEP, V_WIDTH, RAGGED)
        o, o_dot, peak = accumulate(o, o_dot, peak, weights, v, RESCALE, EXACT is not None, PRECISION)

    total = tl.where(total == 0, 1.0, total)  # a query that sees no key
    factor = unit(peak, RESCALE) / total
    store(OUT, o, factor, head, start, queries, V_WIDTH)
    store(OUT_DOT, o_dot, factor, head, start, queries, V_WIDTH)
    store(EXACT, o, factor, head, start, queries, V_WIDTH)
    store(EXACT_DOT, o_dot, factor, head, start, queries, V_WIDTH)
    if STATS is not None:
        tl.store(_slot(STATS, 3, head, heads, 0, query, queries), top, query < queries)
        tl.store(_slot(STATS, 3, head, heads, 1, query, queries), tl.log2(total), query < queries)
        tl.store(_slot(STATS, 3, head, heads, 2, query, queries), mean, query < queries)


@triton.jit
def _load_stats(STATS, head, heads, query, queries):
    top = tl.load(_slot(STATS, 3, head, heads, 0, query, queries), query < queries, float("inf"))
    log_total = tl.load(_slot(STATS, 3, head, heads, 1, query, queries), query < queries, 0.0)
    return top, log_total, tl.load(_slot(STATS, 3, head, heads, 2, query, queries), query < queries, 0.0)


@triton.jit
def _weights(x, s, stats, scale, MASK):
    """The jet P, from the logits x and the jet of raw scores s."""
    p = tl.exp2(to_base_2(x - stats[0], MASK) - stats[1])
    return (p, p * (s[1] * scale - stats[2])) if len(s) == 2 else (p,)


@triton.jit
def _score_gradients(p, dp, delta, delta_dot):
    """The jet dS = P∘(dP − δ)."""
    excess = dp[0] - delta
    if len(p) + len(dp) == 2:
        ds = (p[0] * excess,)
    else:
        ds_dot = p[0] * (dp[1] - delta_dot if len(dp) == 2 else -delta_dot)
        if len(p) == 2:
            ds_dot += p[1] * excess
        ds = (p[0] * excess, ds_dot)
    return ds


# fmt: off
@triton.jit(do_not_specialize=["heads", "first_head"])
def query_kernel(
    Q, Q_DOT, K, K_DOT, V, V_DOT, MASK, G, G_DOT, STATS, DELTA, OUT, OUT_DOT, DQ, DQ_DOT,
    P_STORE, DS_STORE, first_head, heads, queries, keys, scale,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    RESCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: on
    """The backward's first sweep: δ, then dQ. It can also store P and dS for `product_kernel`."""
    head, start = locate(heads, queries, ROWS, CAUSAL, first_head)
    query = start + tl.arange(0, ROWS)
    g = load(G, G_DOT, head, start, queries, ROWS, V_WIDTH, True)
    o = load(OUT, OUT_DOT, head, start, queries, ROWS, V_WIDTH, True)
    delta = sum_row_products(g[0], o[0])
    delta_dot = tl.full((ROWS,), 0.0, tl.float32)
    if len(o) == 2:
        delta_dot += sum_row_products(g[0], o[1])
    if len(g) == 2:
        delta_dot += sum_row_products(g[1], o[0])
    tl.store(_slot(DELTA, 2, head, heads, 0, query, queries), delta, query < queries)
    tl.store(_slot(DELTA, 2, head, heads, 1, query, queries), delta_dot, query < queries)

    if DQ is not None or DQ_DOT is not None:
        q = load(Q, Q_DOT, head, start, queries, ROWS, WIDTH, True)
        stats = _load_stats(STATS, head, heads, query[:, None], queries)
        dq, dq_dot, peak = zeros(ROWS, WIDTH)
        for at in range(0, tl.minimum(keys, start + ROWS) if CAUSAL else keys, STEP):
            key = at + tl.arange(0, STEP)
            k = load(K, K_DOT, head, at, keys, STEP, WIDTH, RAGGED)
            s = inner(q, k, PRECISION)
            dp = inner(g, load(V, V_DOT, head, at, keys, STEP, V_WIDTH, RAGGED), PRECISION)
            x = logits(s[0], scale, MASK, head, query[:, None], key[None, :], queries, keys, CAUSAL, RAGGED)
            p = _weights(x, s, stats, scale, MASK)
            ds = _score_gradients(p, dp, delta[:, None], delta_dot[:, None])
            if P_STORE is not None:
                store_weights(P_STORE, p, query, key, queries, keys)
                store_weights(DS_STORE, ds, query, key, queries, keys)
            dq, dq_dot, peak = accumulate(dq, dq_dot, peak, ds, k, RESCALE, False, PRECISION)
        store(DQ, dq, unit(peak, RESCALE) * scale, head, start, queries, WIDTH)
        store(DQ_DOT, dq_dot, unit(peak, RESCALE) * scale, head, start, queries, WIDTH)


# fmt: off
@triton.jit(do_not_specialize=["heads"])
def key_kernel(
    Q, Q_DOT, K, K_DOT, V, V_DOT, MASK, G, G_DOT, STATS, DELTA, DK, DK_DOT, DV, DV_DOT,
    heads, queries, keys, scale,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    RESCALE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: on
    """The backward's second sweep: dK and dV, on transposed tiles.

    Queries past the end need no hiding: their largest logit loads as +inf, so their weights are 0.
    """
    head, start = locate(heads, keys, ROWS, False)
    key = start + tl.arange(0, ROWS)[:, None]
    k = load(K, K_DOT, head, start, keys, ROWS, WIDTH, True)
    v = load(V, V_DOT, head, start, keys, ROWS, V_WIDTH, True)
    dk, dk_dot, k_peak = zeros(ROWS, WIDTH)
    dv, dv_dot, v_peak = zeros(ROWS, V_WIDTH)

    for at in range(start // STEP * STEP if CAUSAL else 0, queries, STEP):
        query = at + tl.arange(0, STEP)[None, :]
        q = load(Q, Q_DOT, head, at, queries, STEP, WIDTH, RAGGED)
        g = load(G, G_DOT, head, at, queries, STEP, V_WIDTH, RAGGED)
        s = inner(k, q, PRECISION)
        x = logits(s[0], scale, MASK, head, query, key, queries, keys, CAUSAL, False)
        p = _weights(x, s, _load_stats(STATS, head, heads, query, queries), scale, MASK)
        if DV is not None or DV_DOT is not None:
            dv, dv_dot, v_peak = accumulate(dv, dv_dot, v_peak, p, g, RESCALE, False, PRECISION)
        if DK is not None or DK_DOT is not None:
            delta = tl.load(_slot(DELTA, 2, head, heads, 0, query, queries), query < queries, 0.0)
            delta_dot = tl.load(_slot(DELTA, 2, head, heads, 1, query, queries), query < queries, 0.0)
            ds = _score_gradients(p, inner(v, g, PRECISION), delta, delta_dot)
            dk, dk_dot, k_peak = accumulate(dk, dk_dot, k_peak, ds, q, RESCALE, False, PRECISION)

    store(DK, dk, unit(k_peak, RESCALE) * scale, head, start, keys, WIDTH)
    store(DK_DOT, dk_dot, unit(k_peak, RESCALE) * scale, head, start, keys, WIDTH)
    store(DV, dv, unit(v_peak, RESCALE), head, start, keys, V_WIDTH)
    store(DV_DOT, dv_dot, unit(v_peak, RESCALE), head, start, keys, V_WIDTH)
