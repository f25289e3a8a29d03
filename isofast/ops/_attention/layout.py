"""What the blocked and the flash path share: their argument types and the layout of their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from isofast.ops._rule import Dual, halves


class Problem(NamedTuple):
    """One call. Every tensor has the axes (batch, heads, length, width); the mask's may be of size 1."""

    q: Dual
    k: Dual
    v: Dual
    mask: Tensor | None
    causal: bool
    scale: float

    @property
    def scores_move(self) -> bool:
        return self.q.tangent is not None or self.k.tangent is not None

    @property
    def moves(self) -> bool:
        return self.scores_move or self.v.tangent is not None


class Result(NamedTuple):
    """A result and its tangent. Either is None when it is not asked for."""

    primal: Tensor | None
    tangent: Tensor | None


# Whether a result, and its tangent, is asked for.
Wanted = tuple[bool, bool]


def allocate(like: Tensor, width: int, wanted: Wanted, tangent_first: bool = False) -> Result:
    """Dense buffers with heads and tokens nested as in `like`.

    The two lie back to back, so that the linear layer next to them takes both in one product.
    """
    count = sum(wanted)
    if count == 0:
        return Result(None, None)
    batch, heads, length, _ = like.shape
    inner = (width, heads * width) if like.stride(1) < like.stride(2) else (length * width, width)
    shape, strides = (count * batch, heads, length, width), (heads * length * width, *inner, 1)
    memory = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    if count == 1:
        return Result(memory, None) if wanted[0] else Result(None, memory)
    first, second = halves(memory)
    return Result(second, first) if tangent_first else Result(first, second)
