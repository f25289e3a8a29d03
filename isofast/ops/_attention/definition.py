"""Attention and softmax in plain PyTorch, with derivatives of any order in any mode."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE_SCORE_BYTES = 2**26


def softmax(x: Tensor, dim: int) -> Tensor:
    """`torch.softmax`, written out because torch cannot run backward through the tangent of its own."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weights = (wide - wide.detach().amax(dim, keepdim=True)).exp() if x.numel() else wide
    return (weights / weights.sum(dim, keepdim=True)).to(x.dtype)


def future(queries: int, keys: int, device: torch.device) -> Tensor:
    """Which keys a causal mask hides from which queries. As in SDPA, query 0 sees key 0 alone."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu_(1)


def definition(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout_p: float = 0.0
) -> Tensor:
    """softmax(scale·QKᵀ + mask)·V in at least float32. A query that sees no key gives zero."""
    wide = torch.promote_types(q.dtype, torch.float32)
    _warn_if_large((*q.shape[:-1], k.shape[-2]), wide)
    scores = (q.to(wide) * scale) @ k.to(wide).mT
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(wide)
    if causal:
        scores = scores.masked_fill(future(q.shape[-2], k.shape[-2], q.device), -math.inf)
    if mask is None:
        weights = softmax(scores, -1)
    else:
        blind = scores.isneginf().all(-1, keepdim=True)
        weights = softmax(scores.masked_fill(blind, 0), -1).masked_fill(blind, 0)
    return (F.dropout(weights, dropout_p) @ v.to(wide)).to(q.dtype)


def _warn_if_large(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    byte_count = math.prod(shape) * dtype.itemsize
    if isinstance(byte_count, int) and byte_count >= LARGE_SCORE_BYTES:  # a symbolic size gets no guard
        warnings.warn(
            f"attention stores several score matrices of shape {shape}, {byte_count >> 20} MiB each. Its "
            "linear-memory kernels do not support dropout, a mask with a gradient or a tangent, score_mod, "
            "float64, vmap or a third derivative: remove that, or use gradient checkpointing",
            stacklevel=2,
        )
