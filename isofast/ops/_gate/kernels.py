"""The gated residual connection in Triton, on contiguous (N, L, C) tensors. A pointer of None is absent.

A program takes `share` tokens of one sample, and BLOCK_C channels. Channels are counted in `units` of VEC,
which tells the compiler that 16-byte accesses are aligned.
"""

# mypy: allow-untyped-defs
# The formatter would give each of a kernel's many arguments a line.
# fmt: off

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from isofast.ops._rule import Tensors
from isofast.ops._tiles import LAUNCH_OPTIONS, load, store

_BLOCK_L, _BLOCK_C = 8, 128

kernel = triton.jit(do_not_specialize=["length", "share", "units"])


@triton.jit
def _locate(length, share, width, BLOCK_C: tl.constexpr):
    """Return the program's sample, its part among all parts, its channels, first token and token count."""
    blocks, parts = tl.cdiv(width, BLOCK_C), tl.cdiv(length, share)
    part = tl.program_id(0) // blocks
    channel = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    sample, start = (part // parts).to(tl.int64), part % parts * share
    return sample, part.to(tl.int64), channel, sample * length + start, tl.minimum(share, length - start)


@kernel
def gate_forward(
    X, H, A, X_DOT, H_DOT, A_DOT, Y, Y_DOT, length, share, units,
    VEC: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):
    width, token = units * VEC, tl.arange(0, BLOCK_L)[:, None]
    sample, _, channel, first, count = _locate(length, share, width, BLOCK_C)
    live = channel < width
    a, a_dot = load(A, sample * width + channel, live), load(A_DOT, sample * width + channel, live)
    at, mask = (first + token) * width + channel, (token < count) & live
    h, y_dot = load(H, at, mask), load(X_DOT, at, mask) + a * load(H_DOT, at, mask)
    if A_DOT is not None:
        y_dot += a_dot * h
    store(Y, at, load(X, at, mask) + a * h, mask)
    store(Y_DOT, at, y_dot, mask)


@kernel
def gate_backward(
    H, A, H_DOT, A_DOT, G, G_DOT, D_H, D_H_DOT, D_A, D_A_DOT, length, share, units,
    VEC: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """D_A and D_A_DOT are (N, parts, C) partial sums."""
    width = units * VEC
    sample, part, channel, first, count = _locate(length, share, width, BLOCK_C)
    live = channel < width
    a, a_dot = load(A, sample * width + channel, live), load(A_DOT, sample * width + channel, live)
    d_a, d_a_dot = tl.zeros((BLOCK_L, BLOCK_C), tl.float32), tl.zeros((BLOCK_L, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_L, num_stages=3):
        token = start + tl.arange(0, BLOCK_L)[:, None]
        at, mask = (first + token) * width + channel, (token < count) & live
        h, g, g_dot = load(H, at, mask), load(G, at, mask), load(G_DOT, at, mask)
        store(D_H, at, a * g + a_dot * g_dot, mask)
        store(D_H_DOT, at, a * g_dot, mask)
        d_a += g * h + g_dot * load(H_DOT, at, mask)
        d_a_dot += g_dot * h
    store(D_A, part * width + channel, tl.sum(d_a, 0, keep_dims=True), live)
    store(D_A_DOT, part * width + channel, tl.sum(d_a_dot, 0, keep_dims=True), live)


# fmt: on
def _launch(function: Any, tensors: Tensors, shape: Sequence[int], share: int) -> None:
    batch, length, width = shape
    grid, vec = (batch * triton.cdiv(length, share) * triton.cdiv(width, _BLOCK_C),), math.gcd(width, 8)
    function[grid](*tensors, length, share, width // vec, vec, _BLOCK_L, _BLOCK_C, **LAUNCH_OPTIONS)


def launch_forward(tensors: Tensors, shape: Sequence[int]) -> None:
    """`tensors` are the pointers of `gate_forward`, and `shape` is (N, L, C)."""
    _launch(gate_forward, tensors, shape, _BLOCK_L)


def launch_backward(tensors: Tensors, shape: Sequence[int], share: int) -> None:
    """`tensors` are the pointers of `gate_backward`, whose partial sums cover `share` tokens each."""
    _launch(gate_backward, tensors, shape, share)
