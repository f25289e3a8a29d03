"""LayerNorm and RMSNorm in Triton: GroupNorm's formulas, with each row as one group.

A row is cut into CHUNKS blocks of columns. With one, the usual case, each rule is one launch that reads each
tensor once. STATS holds a row's center, rest, r, shift and slope. The width is counted in `units` of VEC,
which tells the compiler that 16-byte accesses are aligned. Each sample has `rows` rows, which no program
straddles; `w_own` and `b_own` are 1 if each sample has a weight or a bias of its own, and otherwise 0.

With the (length, width) tables COS and SIN, y is then rotated: see `rotary.py`. Each token has `heads` rows.
"""

# mypy: allow-untyped-defs
# The formatter would give each of a kernel's many arguments a line.
# fmt: off

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from isofast.ops._rule import Tensors
from isofast.ops._tiles import (
    LAUNCH_OPTIONS,
    elements,
    input_gradients,
    load,
    reciprocal_deviation,
    row_sum,
    store,
)
from isofast.ops._tuner import Tuner

_MAX_BLOCK = 4096  # columns; more would spill the pair backward's registers

kernel = triton.jit(
    do_not_specialize=["rows", "share", "units", "w_own", "b_own", "prior_parts", "length", "heads"]
)


@triton.jit
def _columns(chunk, BLOCK: tl.constexpr):
    return chunk * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _tile(row, column, rows, width):
    return row * width + column, (row < rows) & (column < width)


@triton.jit
def _locate(part, rows, share):
    """The sample of a part of `share` rows, and the part's first row and end among all rows."""
    parts = tl.cdiv(rows, share)
    sample, start = (part // parts).to(tl.int64), (part % parts).to(tl.int64) * share
    return sample, sample * rows + start, sample * rows + tl.minimum(start + share, rows)


@triton.jit
def _weights(W, B, W_DOT, B_DOT, w_row, b_row, column, width):
    w_at, b_at, live = w_row * width + column, b_row * width + column, column < width
    return load(W, w_at, live, 1.0), load(B, b_at, live), load(W_DOT, w_at, live), load(B_DOT, b_at, live)


@triton.jit
def _coefficients(stats, weights):
    return stats[0], stats[1], stats[2], stats[3], stats[4], weights[0], weights[1], weights[2], weights[3]


@triton.jit
def _load_angles(COS, SIN, row, column, mask, length, heads, width):
    at = (row // heads % length) * width + column
    return load(COS, at, mask), load(SIN, at, mask)


@triton.jit
def _turn(tile):
    """Map each pair (a, b) of adjacent columns to (−b, a). Its transpose is its negative."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-odd, even), tile.shape)


@kernel
def forward_rows(
    X, X_DOT, W, B, W_DOT, B_DOT, OUT, OUT_DOT, STATS, COS, SIN, length, heads,
    eps, rows, units, w_own, b_own, VEC: tl.constexpr,
    RMS: tl.constexpr, PAIR: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
):
    sample, start, end = _locate(tl.program_id(0), rows, ROWS)
    row, width = start + tl.arange(0, ROWS)[:, None], units * VEC
    zero = tl.zeros((ROWS, 1), tl.float32)
    center, s0, s1, s2, s3 = zero, zero, zero, zero, zero
    if not RMS:
        for chunk in range(CHUNKS):
            at, mask = _tile(row, _columns(chunk, BLOCK), end, width)
            center += row_sum(load(X, at, mask)) / width
    for chunk in range(CHUNKS):
        at, mask = _tile(row, _columns(chunk, BLOCK), end, width)
        d = tl.where(mask, load(X, at, mask) - center, 0.0)
        s0, s1 = s0 + row_sum(d), s1 + row_sum(d * d)
        if X_DOT is not None:
            x_dot = load(X_DOT, at, mask)
            s2, s3 = s2 + row_sum(x_dot), s3 + row_sum(x_dot * d)
    if RMS:
        s0, s2 = zero, zero
    lost, m1 = s0 / width, s2 / width  # `lost` is what rounding took from the mean
    r = reciprocal_deviation(s1 / width - lost * lost, eps)
    stats = center, -lost * r, r, -m1 * r, r * (r * (s3 / width - m1 * lost))
    for chunk in range(CHUNKS):
        column = _columns(chunk, BLOCK)
        at, mask = _tile(row, column, end, width)
        k = _coefficients(stats, _weights(W, B, W_DOT, B_DOT, sample * w_own, sample * b_own, column, width))
        _, _, y, y_dot, _, _ = elements(X, X_DOT, None, None, at, mask, k, PAIR, False)
        if COS is not None:
            cos, sin = _load_angles(COS, SIN, row, column, mask, length, heads, width)
            y, y_dot = y * cos + _turn(y) * sin, y_dot * cos + _turn(y_dot) * sin
        store(OUT, at, y, mask)
        store(OUT_DOT, at, y_dot, mask)
    for i in tl.static_range(5):
        tl.store(STATS + row * 5 + i, stats[i], row < end)


@triton.jit
def _saved(STATS, row, rows):
    at, live = row * 5, row < rows
    center, rest, r = load(STATS, at, live), load(STATS, at + 1, live), load(STATS, at + 2, live)
    return center, rest, r, load(STATS, at + 3, live), load(STATS, at + 4, live)


@triton.jit
def _terms(xhat, p, g, h, weights, width, RMS: tl.constexpr, PAIR: tl.constexpr):
    """One chunk's share of k₁, k₂, n₁ and n₂."""
    w, w_dot = weights[0], weights[2]
    if PAIR:
        for_xhat, for_p = w * g + w_dot * h, w * h
        k1, k2 = row_sum(for_xhat), row_sum(for_xhat * xhat + for_p * p)
        n1, n2 = row_sum(for_p), row_sum(for_p * xhat)
    else:
        k1, k2 = row_sum(w * g), row_sum(w * g * xhat)
        n1, n2 = k1, k2  # unused
    if RMS:
        k1, n1 = tl.zeros_like(k1), tl.zeros_like(k1)
    return k1 / width, k2 / width, n1 / width, n2 / width


@kernel
def wide_terms(
    X, X_DOT, G, H, W, W_DOT, STATS, TERMS, rows, units, w_own, VEC: tl.constexpr, RMS: tl.constexpr,
    PAIR: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
):
    """The terms of rows that `backward_rows` spreads over several programs."""
    sample, start, end = _locate(tl.program_id(0), rows, ROWS)
    row, width = start + tl.arange(0, ROWS)[:, None], units * VEC
    stats, zero = _saved(STATS, row, end), tl.zeros((ROWS, 1), tl.float32)
    k1, k2, n1, n2 = zero, zero, zero, zero
    for chunk in range(CHUNKS):
        column = _columns(chunk, BLOCK)
        at, mask = _tile(row, column, end, width)
        weights = _weights(W, None, W_DOT, None, sample * w_own, 0, column, width)
        xhat, p, _, _, g, h = elements(X, X_DOT, G, H, at, mask, _coefficients(stats, weights), PAIR, False)
        more = _terms(xhat, p, g, h, weights, width, RMS, PAIR)
        k1, k2, n1, n2 = k1 + more[0], k2 + more[1], n1 + more[2], n2 + more[3]
    terms = k1, k2, n1, n2
    for i in tl.static_range(4):
        tl.store(TERMS + row * 4 + i, terms[i], row < end)


@kernel
def backward_rows(
    X, X_DOT, G, H, W, W_DOT, STATS, TERMS, OUT, OUT_DOT, ADD, ADD_DOT, GRADS, PRIOR, prior_parts,
    COS, SIN, length, heads, share,
    rows, units, w_own, VEC: tl.constexpr, RMS: tl.constexpr, PAIR: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr,
):
    """One chunk of `share` rows: ∇x + ADD and ∇ẋ + ADD_DOT, and their part of ∇w, ∇b, ∇ẇ and ∇ḃ.

    PRIOR is the GRADS of another pair backward, with `prior_parts` for each sample. Its ∇w and ∇b are added.
    """
    part, column = (tl.program_id(0) // CHUNKS).to(tl.int64), _columns(tl.program_id(0) % CHUNKS, BLOCK)
    sample, start, end = _locate(tl.program_id(0) // CHUNKS, rows, share)
    width = units * VEC
    weights = _weights(W, None, W_DOT, None, sample * w_own, 0, column, width)
    zero = tl.zeros((ROWS, BLOCK), tl.float32)
    d_w, d_b, d_w_dot, d_b_dot = zero, zero, zero, zero
    for step in tl.range(0, (end - start).to(tl.int32), ROWS, num_stages=STAGES):
        row = start + step + tl.arange(0, ROWS)[:, None]
        at, mask = _tile(row, column, end, width)
        k = _coefficients(_saved(STATS, row, end), weights)
        xhat, p, _, _, g, h = elements(X, X_DOT, G, H, at, mask, k, PAIR, False)
        if COS is not None:
            cos, sin = _load_angles(COS, SIN, row, column, mask, length, heads, width)
            g, h = g * cos - _turn(g * sin), h * cos - _turn(h * sin)
        if CHUNKS == 1:
            k1, k2, n1, n2 = _terms(xhat, p, g, h, weights, width, RMS, PAIR)
        else:
            k1, k2 = load(TERMS, row * 4, row < end), load(TERMS, row * 4 + 1, row < end)
            n1, n2 = load(TERMS, row * 4 + 2, row < end), load(TERMS, row * 4 + 3, row < end)
        d_x, d_x_dot = input_gradients(xhat, p, g, h, k, k1, k2, n1, n2, PAIR)
        store(OUT, at, d_x + load(ADD, at, mask), mask)
        store(OUT_DOT, at, d_x_dot + load(ADD_DOT, at, mask), mask)
        d_w, d_b = d_w + g * xhat, d_b + g
        if PAIR:
            d_w, d_w_dot, d_b_dot = d_w + h * p, d_w_dot + h * xhat, d_b_dot + h
    if GRADS is not None:
        sums = d_w, d_b, d_w_dot, d_b_dot
        COUNT: tl.constexpr = 4 if PAIR else 2
        for i in tl.static_range(COUNT):
            total = tl.sum(sums[i], 0, keep_dims=True)
            if i < 2:
                parts = tl.cdiv(rows, share)
                for other in range((part % parts).to(tl.int32), prior_parts, parts):
                    prior_row = (sample * prior_parts + other) * 4 + i
                    total += load(PRIOR, prior_row * width + column, column < width)
            tl.store(GRADS + (part * COUNT + i) * width + column, total, column < width)


# fmt: on
class Config(NamedTuple):
    """The choices that the tuner makes."""

    tile_size: int = 1024  # in elements, or one block of columns if that is larger
    program_count: int = 512  # each writes a row of partial weight gradients, so only enough to fill a card
    warp_count: int | None = None  # None: 4, or 8 for wide rows


def _list_configs(for_weights: bool, width: int, *_: Any) -> list[Config]:
    configs = [Config()]
    if for_weights:  # the program count needs no compilation
        configs += [Config(program_count=256), Config(program_count=1024)]
    if width <= 512:
        configs.append(Config(512, 1024, 2))
    if width <= 2048:
        configs.append(Config(2048, 256, 4))
    return configs


_tuner = Tuner(_list_configs, Path(__file__).parent)


@lru_cache(maxsize=1024)
def _tiling(config: Config, width: int, rows: int, w_own: int, rms: bool, pair: bool) -> dict[str, Any]:
    block = triton.next_power_of_2(width) if width <= _MAX_BLOCK else _MAX_BLOCK // 2
    sizes = {"ROWS": max(1, config.tile_size // block), "BLOCK": block, "CHUNKS": triton.cdiv(width, block)}
    vec, warp_count = math.gcd(width, 8), config.warp_count or (4 if block <= 1024 else 8)
    sizes |= {"rows": rows, "units": width // vec, "w_own": w_own, "VEC": vec}
    return sizes | {"RMS": rms, "PAIR": pair, "num_warps": warp_count} | LAUNCH_OPTIONS


def _is_own(operand: Tensor | None, width: int) -> int:
    return int(operand is not None and operand.numel() > width)


def forward(
    x: Sequence[Any],
    operands: Tensors,
    results: Tensors,
    stats: Tensor,
    samples: int,
    rotation: Sequence[Any],
    eps: float,
    *flags: bool,
) -> None:
    """Write y, ẏ and the statistics from contiguous (x, ẋ) and (w, b, ẇ, ḃ). `flags` are RMS and PAIR."""
    width, rows = x[0].shape[-1], stats.shape[0] // samples
    w_own, b_own = _is_own(operands[0], width), _is_own(operands[1], width)

    def launch(config: Config) -> None:
        tiling = _tiling(config, width, rows, w_own, *flags)
        tiles = samples * math.ceil(rows / tiling["ROWS"])
        forward_rows[(tiles,)](*x, *operands, *results, stats, *rotation, eps, b_own=b_own, **tiling)

    key = False, width, (samples * rows).bit_length(), x[0].dtype, rotation[0] is None, flags
    launch(_tuner.select(stats.device, key, launch))


def backward(
    streams: Sequence[Any],
    operands: Tensors,
    stats: Tensor,
    results: Tensors,
    for_weights: bool,
    prior: Tensor | None,
    samples: int,
    rotation: Sequence[Any],
    *flags: bool,
) -> Tensor | None:
    """Write ∇x and ∇ẋ from contiguous (x, ẋ, g, h). `results` holds those two and then their addends.

    Returns the parts of ∇w, ∇b and, for a pair, ∇ẇ and ∇ḃ, as (samples, parts, 2 or 4, width).
    """
    width, rows = streams[0].shape[-1], stats.shape[0] // samples
    sources, w_own = (*streams, *operands[::2]), _is_own(operands[0], width)
    priors = (stats, 0) if prior is None else (prior, prior.shape[1])  # no part of `stats` is added

    def launch(config: Config) -> Tensor | None:
        tiling = _tiling(config, width, rows, w_own, *flags)
        tiles, chunks = samples * math.ceil(rows / tiling["ROWS"]), tiling["CHUNKS"]
        terms = stats.new_empty((stats.shape[0], 4)) if chunks > 1 else None
        if terms is not None:
            wide_terms[(tiles,)](*sources, stats, terms, **tiling)
        tile_count = max(4, math.ceil(tiles * chunks / config.program_count)) if for_weights else 1
        share = tiling["ROWS"] * tile_count
        parts = math.ceil(rows / share)
        grads = stats.new_empty((samples, parts, 4 if tiling["PAIR"] else 2, width)) if for_weights else None
        stages = 3 if for_weights and tiling["BLOCK"] <= 2048 else 1  # wider tiles fill shared memory
        backward_rows[(samples * parts * chunks,)](
            *sources, stats, terms, *results, grads, *priors, *rotation, share, STAGES=stages, **tiling
        )
        return grads

    # Each tensor that the loop reads takes shared memory, so their presence decides which tiles fit.
    absent = tuple([t is None for t in (*streams, *results, rotation[0])])
    key = for_weights, width, (samples * rows).bit_length(), streams[0].dtype, absent, flags
    return launch(_tuner.select(stats.device, key, launch))
