"""The row-wise work between the blocked path's matrix products, on torch's own kernels."""

import torch
from torch import Tensor

from isofast import _torch
from isofast.ops._rule import Dual

# The softmax's Jacobian is symmetric, so its fused backward, P∘(x − Σ P∘x), is also its forward rule.
_center = _torch.softmax_backward


def _softmax(scores: Dual, masked: bool) -> Dual:
    p = _torch.softmax(scores.primal, -1, False)
    if masked:
        p.masked_fill_(scores.primal.amax(-1, keepdim=True).isneginf(), 0)
    return Dual(p, None if scores.tangent is None else _center(scores.tangent, p, -1, p.dtype))


def _cast(x: Dual, dtype: torch.dtype) -> Dual:
    return x if x.primal.dtype == dtype else x.map(lambda t: t.to(dtype))


def weights(scores: Dual, masked: bool, dtype: torch.dtype) -> Dual:
    """P from the float32 scores."""
    return _cast(_softmax(scores, masked), dtype)


def gradients(scores: Dual, dp: Dual, masked: bool, dtype: torch.dtype) -> tuple[Dual, Dual]:
    """P and dS from the float32 scores and dP. Overwrites dP."""
    p = _softmax(scores, masked)
    ds = _center(dp.primal, p.primal, -1, p.primal.dtype)
    ds_dot: Tensor | None = None
    if p.tangent is not None:
        # Ṗ∘(dP − δ) + P∘(dṖ − δ̇), where δ̇ is whatever makes each row sum to zero.
        delta = torch.linalg.vecdot(p.primal, dp.primal).unsqueeze(-1)
        ds_dot = dp.primal.sub_(delta).mul_(p.tangent)
        if dp.tangent is not None:
            ds_dot.addcmul_(p.primal, dp.tangent)
        ds_dot.addcmul_(p.primal, ds_dot.sum(-1, keepdim=True), value=-1)
    elif dp.tangent is not None:
        ds_dot = _center(dp.tangent, p.primal, -1, ds.dtype)
    return _cast(p, dtype), _cast(Dual(ds, ds_dot), dtype)
