"""Checks SDPA's arguments, and folds their batch axes into (batch, heads)."""

import torch
from torch import Tensor


def check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Refuse what no path could serve. The kernels read raw memory, so they rely on this."""
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"attention needs query and key of one width, got {q.shape[-1]} and {k.shape[-1]}")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"attention needs one value per key, got {v.shape[-2]} for {k.shape[-2]}")
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(
            f"attention needs query, key and value of one float dtype, got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise ValueError(f"attn_mask must be bool, float32 or the query's dtype, got {mask.dtype}")
    devices = [t.device for t in (q, k, v, mask) if t is not None]
    if len(set(devices)) > 1:
        raise ValueError(f"attention needs its tensors on one device, got {', '.join(map(str, devices))}")


def broadcast_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """`mask` with as many axes as the scores, each of their size or of size 1."""
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores' {scores}")
    return mask[(None,) * (len(scores) - mask.ndim)]


def share_heads(x: Tensor, q: Tensor) -> Tensor:
    """Grouped-query attention: give each of the query's heads its group's key or value."""
    if min(x.ndim, q.ndim) < 3 or x.shape[-3] == 0 or q.shape[-3] % x.shape[-3]:
        raise ValueError(
            "enable_gqa needs the number of key and value heads (axis -3) to divide the query's, "
            f"got shapes {tuple(x.shape)} and {tuple(q.shape)}"
        )
    return x if x.shape[-3] in (1, q.shape[-3]) else x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    """The axes before (length, width), broadcast."""
    shapes = [tuple(t.shape) for t in (q, k, v)]
    if min(map(len, shapes)) < 2:
        raise ValueError(f"attention needs query, key and value of shape (..., length, width), got {shapes}")
    if shapes[0][:-2] == shapes[1][:-2] == shapes[2][:-2]:
        return shapes[0][:-2]
    try:
        return tuple(torch.broadcast_shapes(*(shape[:-2] for shape in shapes)))
    except RuntimeError:
        raise ValueError(
            f"the batch axes of query, key and value do not broadcast: {shapes}; "
            "for fewer key heads than query heads, pass enable_gqa=True"
        ) from None


def fold(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcast `x` to `batch`, then merge or add leading axes until there are four."""
    if x.shape[:-2] != batch:
        x = x.expand(*batch, -1, -1)
    return x if x.ndim == 4 else x.flatten(0, -4) if x.ndim > 4 else x[(None,) * (4 - x.ndim)]


def fold_mask(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """`fold`, leaving a shared mask shared so that merging axes copies as little as it can."""
    own = tuple(mask.shape[:-2])
    return fold(mask, own if all(size == 1 for size in own[:-1]) else (*batch[:-1], own[-1]))
