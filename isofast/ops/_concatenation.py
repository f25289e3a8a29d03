"""Concatenating and splitting pairs, such that each derivative of one is the other.

The backward of `torch.cat` takes slices, and each slice's backward fills a whole tensor with zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.ops._rule import Dual


class _Concatenate(torch.autograd.Function):
    """(axis, *parts) → their concatenation"""

    @staticmethod
    def forward(ctx: Any, axis: int, *parts: Tensor) -> Tensor:
        ctx.axis, ctx.sizes = axis, [part.shape[axis] for part in parts]
        ctx.set_materialize_grads(False)  # a VJP also visits the tangents' nodes, without a gradient
        return torch.cat(parts, axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(
            [None] * len(ctx.sizes) if grad is None else grad.split_with_sizes(ctx.sizes, ctx.axis)
        )


_concatenate = _torch.bare_apply(_Concatenate)


def _is_eager(tensors: Sequence[Tensor]) -> bool:
    is_transformed = _torch.in_transform() or _torch.is_traced() or _torch.is_recorded()
    return not is_transformed and _torch.are_plain(tensors)


def concatenate(parts: Sequence[Dual], axis: int) -> Dual:
    """Return `torch.cat` of the pairs `parts` along `axis`."""

    def join(tensors: list[Tensor]) -> Tensor:
        return _concatenate(axis, *tensors) if _is_eager(tensors) else torch.cat(tensors, axis)

    y = join([part.primal for part in parts])
    if all(part.tangent is None for part in parts):
        return Dual(y)
    return Dual(y, join([torch.zeros_like(x) if x_dot is None else x_dot for x, x_dot in parts]))


def split(x: Dual, sizes: Sequence[int], axis: int) -> list[Dual]:
    """Return parts of `x` with these `sizes` along `axis`, which the caller may modify in place.

    They may share the memory of `x` but not its version, so no node may have saved `x`.
    """

    def cut(t: Tensor | None) -> Sequence[Any]:
        if t is None:
            return [None] * len(sizes)
        if _is_eager([t]):
            return t.unsafe_split_with_sizes(sizes, axis)
        return [t.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    return [*map(Dual, cut(x.primal), cut(x.tangent))]
