"""GroupNorm(+SiLU) on channels-last tensors in Triton. `_group_norm` derives the formulas.

Every rule has three steps. `sum_pixels` and `map_pixels` give each program a slab of channels over a chunk of
pixels, and `finish` turns the chunks' sums into coefficients. Where one program can take a whole image,
`whole_image` runs all three in one launch. There are no atomics, so results repeat exactly. The pixel loops
are pipelined through shared memory, so that small tiles, which spare registers, keep many bytes in flight.

STATS is (N, 7, C). SUMS is (N, splits + 1, 4, C): each chunk's sums, then the backward's k₁, k₂, n₁ and n₂.
Channels are counted in `units` of VEC, which tells the compiler that 16-byte accesses are aligned. A pointer
of None is an absent tensor, and `w_step` and its kin are the operands' batch strides. OFF and GRADS are only
used outside the pixel loops, so their absence is a flag at run time, which spares a compilation.

The backward adds ADD to ∇x and ADD_DOT to ∇ẋ. If `has_grads` is 2, it also adds the first three rows of
PRIOR, which is the GRADS of another pair backward, to its own.
"""

# mypy: allow-untyped-defs
# The formatter would give each of a kernel's many arguments a line.
# fmt: off

import triton
import triton.language as tl

from isofast.ops._tiles import elements, input_gradients, load, reciprocal_deviation, row_sum, store

# Specialising on a size would compile a kernel again for some batch sizes and widths, to no gain.
kernel = triton.jit(
    do_not_specialize=[
        "pixels", "chunk", "splits", "units", "slab_units", "members", "span", "has_off", "has_grads",
    ]
)


@triton.jit
def _locate(program, pixels, chunk, splits, units, slab_units, VEC: tl.constexpr, BLOCK_C: tl.constexpr):
    """A program's sample, split, channels with their mask, first pixel's offsets and pixel count.

    Neighbouring programs share pixels, and so DRAM pages.
    """
    slabs = tl.cdiv(units, slab_units)
    n, split = (program // slabs // splits).to(tl.int64), (program // slabs % splits).to(tl.int64)
    first = program % slabs * slab_units
    c = first * VEC + tl.arange(0, BLOCK_C)[None, :]
    live = c < tl.minimum(first + slab_units, units) * VEC
    origin = (n * pixels + split * chunk) * units * VEC + c
    return n, split, c, live, origin, tl.minimum(chunk, pixels - split * chunk).to(tl.int32)


@triton.jit
def _tile(start, origin, count, live, channels, BLOCK_P: tl.constexpr):
    pixel = start + tl.arange(0, BLOCK_P)[:, None]
    return origin + pixel.to(tl.int64) * channels, (pixel < count) & live


@triton.jit
def _coefficients(STATS, W, B, W_DOT, B_DOT, steps, n, c, live, channels, PAIR: tl.constexpr):
    at = n * 7 * channels + c
    center, rest = load(STATS, at, live), load(STATS, at + channels, live)
    r = load(STATS, at + 2 * channels, live)
    shift, slope = r, r  # unused without a pair
    if PAIR:
        shift, slope = load(STATS, at + 4 * channels, live), load(STATS, at + 5 * channels, live)
    w, b = load(W, n * steps[0] + c, live, 1.0), load(B, n * steps[1] + c, live)
    w_dot, b_dot = load(W_DOT, n * steps[2] + c, live), load(B_DOT, n * steps[3] + c, live)
    return center, rest, r, shift, slope, w, b, w_dot, b_dot


@kernel
def sum_pixels(
    X, X_DOT, G, H, W, B, W_DOT, B_DOT, w_step, b_step, w_dot_step, b_dot_step, STATS, SUMS,
    pixels, chunk, splits, units, slab_units, PAIR: tl.constexpr, BACKWARD: tl.constexpr, SILU: tl.constexpr,
    VEC: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
):
    """Forward: Σx, Σx², Σẋ and Σẋx in float64. Backward: ∇b, ∇w, ∇ḃ and ∇ẇ."""
    pid, channels = tl.program_id(0), units * VEC
    n, split, c, live, origin, count = _locate(pid, pixels, chunk, splits, units, slab_units, VEC, BLOCK_C)
    if BACKWARD:
        steps = w_step, b_step, w_dot_step, b_dot_step
        k = _coefficients(STATS, W, B, W_DOT, B_DOT, steps, n, c, live, channels, PAIR)
    else:
        # Float32 sums are taken about the first tile's mean. Unlike one pixel, that cannot lie many
        # deviations from the chunk's mean, so neither a large mean nor an outlier cancels the variance.
        first, inside = _tile(0, origin, count, live, channels, BLOCK_P)
        pivot = tl.sum(load(X, first, inside), 0, keep_dims=True) / tl.minimum(count, BLOCK_P).to(tl.float32)
    zero = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    s0, s1, s2, s3 = zero, zero, zero, zero
    for start in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        at, mask = _tile(start, origin, count, live, channels, BLOCK_P)
        if BACKWARD:
            xhat, p, _, _, a, b = elements(X, X_DOT, G, H, at, mask, k, PAIR, SILU)
            s0, s1 = s0 + a, s1 + a * xhat
            if PAIR:
                s1, s2, s3 = s1 + b * p, s2 + b, s3 + b * xhat
        else:
            d, x_dot = tl.where(mask, load(X, at, mask) - pivot, 0.0), load(X_DOT, at, mask)
            s0, s1, s2, s3 = s0 + d, s1 + d * d, s2 + x_dot, s3 + x_dot * d

    t0, t1 = tl.sum(s0, 0, keep_dims=True), tl.sum(s1, 0, keep_dims=True)
    t2, t3 = tl.sum(s2, 0, keep_dims=True), tl.sum(s3, 0, keep_dims=True)
    if not BACKWARD:
        wide = pivot.to(tl.float64)
        t0, t1, t3 = t0 + wide * count, t1 + wide * (2 * t0 + wide * count), t3 + wide * t2
    SUMS += (n * (splits + 1) + split) * 4 * channels + c
    tl.store(SUMS, t0, live)
    tl.store(SUMS + channels, t1, live)
    if PAIR:
        tl.store(SUMS + 2 * channels, t2, live)
        tl.store(SUMS + 3 * channels, t3, live)


@triton.jit
def _totals(SUMS, c, live, splits, channels, PAIR: tl.constexpr, BLOCK_S: tl.constexpr):
    """The four sums over all of a sample's chunks."""
    zero = tl.zeros((BLOCK_S, c.shape[0], c.shape[1]), SUMS.dtype.element_ty)
    s0, s1, s2, s3 = zero, zero, zero, zero
    for start in range(0, splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)[:, None, None]
        P = SUMS + split.to(tl.int64) * 4 * channels + c[None, :, :]
        mask = (split < splits) & live[None, :, :]
        s0, s1 = s0 + tl.load(P, mask, 0.0), s1 + tl.load(P + channels, mask, 0.0)
        if PAIR:
            s2, s3 = s2 + tl.load(P + 2 * channels, mask, 0.0), s3 + tl.load(P + 3 * channels, mask, 0.0)
    return tl.sum(s0, 0), tl.sum(s1, 0), tl.sum(s2, 0), tl.sum(s3, 0)


@triton.jit
def _finish_forward(STATS, totals, o, o_dot, live, pixels, members, channels, eps, PAIR: tl.constexpr):
    per_pixel, per_member = 1 / pixels.to(tl.float64), 1 / members.to(tl.float64)
    x, xx, u, ux = totals[0] * per_pixel, totals[1] * per_pixel, totals[2] * per_pixel, totals[3] * per_pixel
    mean = row_sum(x + o) * per_member
    r = reciprocal_deviation((row_sum(xx + o * (2 * x + o)) * per_member - mean * mean).to(tl.float32), eps)
    center = mean - o
    rounded, xhat = center.to(tl.float32), r * (x - center)
    tl.store(STATS, rounded, live)
    tl.store(STATS + channels, r * (rounded - center), live)
    tl.store(STATS + 2 * channels, r, live)
    tl.store(STATS + 3 * channels, xhat, live)
    if PAIR:
        m1 = row_sum(u + o_dot) * per_member
        m2 = r * (row_sum(ux + u * o + o_dot * (x + o)) * per_member - m1 * mean)
        tl.store(STATS + 4 * channels, r * (o_dot - m1), live)
        tl.store(STATS + 5 * channels, r * m2, live)
        tl.store(STATS + 6 * channels, r * (u + o_dot - m1 - m2 * xhat), live)


@triton.jit
def _finish_backward(
    STATS, TERMS, GRADS, has_grads, at, prior, totals, w, w_dot, live, pixels, members, channels,
    PAIR: tl.constexpr,
):
    d_b, d_w, d_b_dot, d_w_dot = totals
    count = pixels.to(tl.float32)
    share = 1 / (count * members)
    k1, k2 = row_sum(w * d_b + w_dot * d_b_dot) * share, row_sum(w * d_w + w_dot * d_w_dot) * share
    n1, n2 = row_sum(w * d_b_dot) * share, row_sum(w * d_w_dot) * share
    tl.store(TERMS, k1, live)
    tl.store(TERMS + channels, k2, live)
    if PAIR:
        tl.store(TERMS + 2 * channels, n1, live)
        tl.store(TERMS + 3 * channels, n2, live)
    if has_grads != 0:
        r, xhat = load(STATS, 2 * channels, live), load(STATS, 3 * channels, live)
        d_o = r * (w * d_b - count * (k1 + xhat * k2))
        if PAIR:
            slope, p = load(STATS, 5 * channels, live), load(STATS, 6 * channels, live)
            d_o_dot = r * (w * d_b_dot - count * (n1 + xhat * n2))
            d_o += r * (w_dot * d_b_dot - count * n2 * p) - slope * d_o_dot
            tl.store(GRADS + at + 3 * channels, d_w_dot, live)
            tl.store(GRADS + at + 4 * channels, d_b_dot, live)
            tl.store(GRADS + at + 5 * channels, d_o_dot, live)
        tl.store(GRADS + at, d_w + prior[0], live)
        tl.store(GRADS + at + channels, d_b + prior[1], live)
        tl.store(GRADS + at + 2 * channels, d_o + prior[2], live)


@kernel
def finish(
    W, OFF, W_DOT, OFF_DOT, w_step, off_step, w_dot_step, off_dot_step, STATS, SUMS, GRADS, PRIOR, has_off,
    has_grads, eps, pixels, splits, units, members, span, PAIR: tl.constexpr, BACKWARD: tl.constexpr,
    VEC: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr,
):
    """Each program takes `span` groups of one sample, as a tile of (groups, their `members` channels)."""
    channels = units * VEC
    blocks = tl.cdiv(channels, span * members)
    n = (tl.program_id(0) // blocks).to(tl.int64)
    group, member = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_M)[None, :]
    c = (tl.program_id(0) % blocks * span + group) * members + member
    live = (group < span) & (member < members) & (c < channels)
    SUMS += n * (splits + 1) * 4 * channels
    STATS += n * 7 * channels + c
    totals = _totals(SUMS, c, live, splits, channels, PAIR, BLOCK_S)
    if BACKWARD:
        w, w_dot = load(W, n * w_step + c, live, 1.0), load(W_DOT, n * w_dot_step + c, live)
        TERMS, at = SUMS + splits.to(tl.int64) * 4 * channels + c, n * (6 if PAIR else 3) * channels + c
        PRIOR += n * 6 * channels + c
        added = live & (member < members * (has_grads - 1))
        prior = load(PRIOR, 0, added), load(PRIOR, channels, added), load(PRIOR, 2 * channels, added)
        _finish_backward(
            STATS, TERMS, GRADS, has_grads, at, prior, totals, w, w_dot, live, pixels, members, channels,
            PAIR,
        )
    else:
        o = load(OFF, n * off_step + c, live & (member < members * has_off))
        o_dot = load(OFF_DOT, n * off_dot_step + c, live)
        _finish_forward(STATS, totals, o, o_dot, live, pixels, members, channels, eps, PAIR)


@kernel
def map_pixels(
    X, X_DOT, G, H, OUT, OUT_DOT, ADD, ADD_DOT, W, B, W_DOT, B_DOT,
    w_step, b_step, w_dot_step, b_dot_step, STATS, SUMS,
    pixels, chunk, splits, units, slab_units, PAIR: tl.constexpr, BACKWARD: tl.constexpr, SILU: tl.constexpr,
    VEC: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """Forward: y and ẏ. Backward: ∇x and ∇ẋ. In reverse, it starts with what `sum_pixels` left in L2."""
    channels, steps = units * VEC, (w_step, b_step, w_dot_step, b_dot_step)
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    n, _, c, live, origin, count = _locate(program, pixels, chunk, splits, units, slab_units, VEC, BLOCK_C)
    k = _coefficients(STATS, W, B, W_DOT, B_DOT, steps, n, c, live, channels, PAIR)
    if BACKWARD:
        terms = (n * (splits + 1) + splits) * 4 * channels + c
        k1, k2 = load(SUMS, terms, live), load(SUMS, terms + channels, live)
        n1, n2 = k1, k2  # unused without a pair
        if PAIR:
            n1, n2 = load(SUMS, terms + 2 * channels, live), load(SUMS, terms + 3 * channels, live)
    for start in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        at, mask = _tile(start, origin, count, live, channels, BLOCK_P)
        xhat, p, out, out_dot, a, b = elements(X, X_DOT, G, H, at, mask, k, PAIR, SILU)
        if BACKWARD:
            out, out_dot = input_gradients(xhat, p, a, b, k, k1, k2, n1, n2, PAIR)
            out, out_dot = out + load(ADD, at, mask), out_dot + load(ADD_DOT, at, mask)
        store(OUT, at, out, mask)
        store(OUT_DOT, at, out_dot, mask)


@kernel
def whole_image(
    X, X_DOT, G, H, OUT, OUT_DOT, ADD, ADD_DOT, W, B, OFF, W_DOT, B_DOT, OFF_DOT,
    w_step, b_step, off_step, w_dot_step, b_dot_step, off_dot_step, STATS, SUMS, GRADS, PRIOR, has_off,
    has_grads, eps, pixels, chunk, splits, units, slab_units, members, span, PAIR: tl.constexpr,
    BACKWARD: tl.constexpr, SILU: tl.constexpr, VEC: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr, STAGES: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr,
):
    """For one split, and slabs of `span` whole groups: a program reads only what it wrote itself."""
    sum_pixels(
        X, X_DOT, G, H, W, B, W_DOT, B_DOT, w_step, b_step, w_dot_step, b_dot_step, STATS, SUMS,
        pixels, chunk, splits, units, slab_units, PAIR, BACKWARD, SILU, VEC, BLOCK_P, BLOCK_C, STAGES,
    )
    tl.debug_barrier()
    finish(
        W, OFF, W_DOT, OFF_DOT, w_step, off_step, w_dot_step, off_dot_step, STATS, SUMS, GRADS, PRIOR,
        has_off, has_grads, eps, pixels, splits, units, members, span, PAIR, BACKWARD, VEC, 1, BLOCK_G,
        BLOCK_M,
    )
    tl.debug_barrier()
    map_pixels(
        X, X_DOT, G, H, OUT, OUT_DOT, ADD, ADD_DOT, W, B, W_DOT, B_DOT,
        w_step, b_step, w_dot_step, b_dot_step, STATS, SUMS,
        pixels, chunk, splits, units, slab_units, PAIR, BACKWARD, SILU, VEC, BLOCK_P, BLOCK_C, STAGES, False,
    )
