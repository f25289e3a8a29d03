"""FlexAttention with two derivatives. Torch's own op has no forward mode and no double backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask
from torch.overrides import TorchFunctionMode

from isofast import _torch, ops


def compute_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Tensor:
    """`flex_attention` as a call of `ops.attention`, with `block_mask` and `score_mod` as its dense mask."""
    if return_lse or return_aux is not None:
        raise NotImplementedError(
            "flex_attention has no second derivative with return_lse or return_aux: call it without them"
        )
    mask = None if block_mask is None else _expand_block_mask(block_mask, query, key)
    if score_mod is not None:
        # The modified scores become an additive mask, on scores that scale=0 makes zero.
        mask, scale = _compute_modified_scores(query, key, score_mod, mask, scale), 0.0
    return ops.attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)


def _expand_block_mask(block_mask: Any, query: Tensor, key: Tensor) -> Tensor:
    lengths = query.shape[2], key.shape[2]
    if tuple(block_mask.shape[-2:]) != lengths:
        raise ValueError(f"flex_attention got a block_mask of shape {block_mask.shape} for lengths {lengths}")
    with _torch.outside_transforms():
        mask = create_mask(block_mask.mask_mod, query.shape[0], query.shape[1], *lengths, device=query.device)
        blocks = block_mask.to_dense().bool()
        for dim, length, block_size in zip((-2, -1), lengths, block_mask.BLOCK_SIZE, strict=True):
            blocks = blocks.index_select(dim, torch.arange(length, device=blocks.device) // block_size)
        return mask & blocks


def _compute_modified_scores(
    query: Tensor, key: Tensor, score_mod: Callable[..., Tensor], mask: Tensor | None, scale: float | None
) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    with _torch.no_autocast():
        scores = query.to(dtype) @ key.to(dtype).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    for dim in reversed(range(4)):  # score_mod takes one score, and its batch, head, query and key indices
        score_mod = torch.vmap(score_mod, (0, *(0 if index == dim else None for index in range(4))))
    with _TensorIndexing():
        scores = score_mod(scores, *(torch.arange(size, device=query.device) for size in scores.shape))
    return scores if mask is None else scores.masked_fill(~mask, -torch.inf)


class _TensorIndexing(TorchFunctionMode):
    """Makes `table[head, key]` work under `vmap`, where torch would read a scalar index with `item()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(index, Tensor | int) for index in indices):
                return torch.ops.aten.index(table, [torch.as_tensor(i, device=table.device) for i in indices])
        return func(*args, **kwargs or {})
