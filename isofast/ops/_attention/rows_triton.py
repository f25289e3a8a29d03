"""The row-wise work between the blocked path's matrix products, as one Triton kernel."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from isofast.ops._attention.tile_ops import LOG2_E, LOWEST
from isofast.ops._rule import Dual
from isofast.ops._tiles import LAUNCH_OPTIONS

MAX_KEYS = 8192  # a row must fit one program's registers


@triton.jit
def _rows_kernel(
    S, S_DOT, DP, DP_DOT, P, P_DOT, DS, DS_DOT, count, keys, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.arange(0, KEYS)[None, :]
    at, inside = row * keys + key, (row < count) & (key < keys)

    s = tl.load(S + at, inside, -float("inf"))
    p = tl.exp2((s - tl.maximum(tl.max(s, 1, keep_dims=True), LOWEST)) * LOG2_E)
    p *= 1 / tl.maximum(tl.sum(p, 1, keep_dims=True), 0.5)  # below 1 only if the row sees no key
    tl.store(P + at, p, inside)
    if S_DOT is not None:
        s_dot = tl.load(S_DOT + at, inside, 0.0)
        s_dot -= tl.sum(p * s_dot, 1, keep_dims=True)
        tl.store(P_DOT + at, p * s_dot, inside)
    if DP is not None:
        dp = tl.load(DP + at, inside, 0.0)
        dp -= tl.sum(p * dp, 1, keep_dims=True)
        tl.store(DS + at, p * dp, inside)
        if DS_DOT is not None:
            rate = tl.zeros_like(p)
            if S_DOT is not None:
                rate += s_dot * dp
            if DP_DOT is not None:
                rate += tl.load(DP_DOT + at, inside, 0.0)
            tl.store(DS_DOT + at, p * (rate - tl.sum(p * rate, 1, keep_dims=True)), inside)


def _empty(like: Tensor, moves: bool, dtype: torch.dtype) -> Dual:
    return Dual(torch.empty_like(like, dtype=dtype), torch.empty_like(like, dtype=dtype) if moves else None)


def _launch(scores: Dual, dp: Dual | None, p: Dual, ds: Dual | None) -> None:
    keys = scores.primal.shape[-1]
    count, padded = scores.primal.numel() // keys, max(16, triton.next_power_of_2(keys))
    rows, absent = max(1, 1024 // padded), (None, None)
    tensors = (*scores, *(dp or absent), *p, *(ds or absent))
    warps = min(16, rows * padded // 256)
    _rows_kernel[(triton.cdiv(count, rows),)](
        *tensors, count, keys, ROWS=rows, KEYS=padded, num_warps=warps, **LAUNCH_OPTIONS
    )


def weights(scores: Dual, masked: bool, dtype: torch.dtype) -> Dual:
    """P from the contiguous float32 scores."""
    p = _empty(scores.primal, scores.tangent is not None, dtype)
    _launch(scores, None, p, None)
    return p


def gradients(scores: Dual, dp: Dual, masked: bool, dtype: torch.dtype) -> tuple[Dual, Dual]:
    """P and dS from the contiguous float32 scores and dP."""
    p = _empty(scores.primal, scores.tangent is not None, dtype)
    ds = _empty(scores.primal, scores.tangent is not None or dp.tangent is not None, dtype)
    _launch(scores, dp, p, ds)
    return p, ds
