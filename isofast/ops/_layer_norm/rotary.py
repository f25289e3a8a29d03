"""A norm of each attention head followed by a rotary embedding, in the norm's own kernels.

The rotation is linear, so the forward applies it to y and ẏ, and the backward applies its transpose to their
cotangents.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isofast._torch import is_followed, is_traced
from isofast.ops import _backend, _library
from isofast.ops._autograd import apply
from isofast.ops._layer_norm import LayerNormKernels, row_norm
from isofast.ops._rule import Dual, Tensors

_MAX_WIDTH = 1024  # a head must lie in one tile


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent channels of the (N, L, heads, C) tensor `x` by the (L, C) tables `cos` and `sin`."""
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-odd, even], -1).view(x.shape)
    dtype = torch.promote_types(cos.dtype, torch.float32)
    return (x * cos[:, None].to(dtype) + turned * sin[:, None].to(dtype)).to(x.dtype)


@_library.register("rotary_norm", inputs=5, saves=1)
@dataclass
class RotaryNormKernels(LayerNormKernels):
    """Inputs (x, weight, bias, cos, sin), for Triton only. The last two are constants."""

    def definition(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *tables: Tensor) -> Tensor:
        return rotate(super().definition(x, weight, bias), *tables)

    def reduce_sums(self, sums: Tensor, operands: Tensors, needs: Sequence[bool]) -> list[Any]:
        grads = super().reduce_sums(sums, (*operands[:2], *operands[4:6]), (*needs[:2], *needs[4:6]))
        return [*grads[:2], None, None, *grads[2:], None, None]


def rotary_norm(
    x: Dual, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool, cos: Tensor, sin: Tensor
) -> Dual:
    """Return `rotate(row_norm(x, weight, bias, eps, rms), cos, sin)` for a pair `x`."""
    shape, device = x.primal.shape, x.primal.device
    if len(shape) != 4 or shape[3] % 2 or not cos.shape == sin.shape == shape[1::2]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x.primal, cos, sin))
        raise ValueError(
            f"x, cos and sin must be (N, L, heads, C), (L, C) and (L, C) for even C; got {shapes}"
        )
    cos, sin = cos.to(device), sin.to(device)
    if is_followed(cos) or is_followed(sin):
        return Dual.unpack(rotate(row_norm(x, weight, bias, eps, rms).pack(), cos, sin))
    has_kernel = _backend.select(x.primal) == "triton" and shape[3] <= _MAX_WIDTH and not is_traced()
    if has_kernel and all(t is None or t.shape == shape[3:] for t in (weight, bias)):
        return apply(RotaryNormKernels(float(eps), rms), x, weight, bias, cos, sin)
    return row_norm(x, weight, bias, eps, rms).map(lambda t: rotate(t, cos, sin))
