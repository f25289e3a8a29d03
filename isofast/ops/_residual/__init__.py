"""The end of a residual block, (h + skip + bias) * scale, in one pass over a GPU's memory.

The kernel has a node of its own, as a `Rule`'s would keep h, skip and their tangents alive. A linear op needs
none of them, and its backward is plain PyTorch, which autograd differentiates to any order. On a CPU, and
under a compiler, which fuses it with its neighbours, the definition is as fast.
"""

from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.ops import _backend
from isofast.ops._accumulation import store_addends
from isofast.ops._autograd import wanted
from isofast.ops._layout import channels_last, contiguous, is_channels_last
from isofast.ops._rule import Dual


def definition(h: Tensor, skip: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    y = h + skip
    if bias is not None:
        bias = bias.view(-1, *[1] * (y.ndim - 2))
        y = (y + bias).to(y.dtype) if _torch.in_transform() else y.add_(bias)
    return y if scale == 1 else y * scale


class _Fused(torch.autograd.Function):
    """(scale, h, skip, bias, ḣ, the skip's tangent) → (y, ẏ)"""

    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Any) -> tuple[Tensor | None, ...]:
        from isofast.ops._residual.kernels import launch  # Triton may not be installed

        ctx.scale, ctx.dtypes = scale, [None if t is None else t.dtype for t in tensors]
        ctx.set_materialize_grads(False)
        h, skip, bias, h_dot, skip_dot = tensors
        ctx.source, ctx.recipient = {1: id(skip), 4: id(skip_dot)}, None
        y = torch.empty_like(h, dtype=torch.promote_types(h.dtype, skip.dtype))
        y_dot = None if h_dot is None and skip_dot is None else torch.empty_like(y)
        arrange = channels_last if is_channels_last(h) else contiguous
        dots = arrange(h_dot, h), arrange(skip_dot, skip)
        with torch.cuda.device_of(h):
            launch(h, skip, None if bias is None else bias.contiguous(), *dots, y, y_dot, scale=scale)
        return y, y_dot

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor | None, grad_dot: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.scale != 1:
            grad, grad_dot = (None if g is None else g * ctx.scale for g in (grad, grad_dot))
        needs, d_bias = wanted(ctx, 1, ctx.dtypes), None
        if grad is not None and needs[2]:
            d_bias = grad.sum([0, *range(2, grad.ndim)], dtype=torch.float32)
        elif grad_dot is not None and needs[2]:
            d_bias = grad_dot.new_zeros(grad_dot.shape[1])  # a hook on the bias expects a tensor
        terms = (grad, grad, d_bias, grad_dot, grad_dot)  # autograd casts each to its input's dtype
        grads = [g if need else None for g, need in zip(terms, needs, strict=True)]
        if ctx.recipient:
            store_addends(ctx.recipient[0], grads, ctx.recipient[1])
        return None, *grads


_fused = _torch.bare_apply(_Fused)


def _fits_kernel(h: Dual, skip: Dual, bias: Tensor | None) -> bool:
    x, y = h.primal, skip.primal
    return (
        _backend.select(x) == _backend.select(y) == "triton"
        and not (_torch.in_transform() or _torch.is_traced() or _torch.is_recorded())
        and (x.shape, x.device) == (y.shape, y.device)
        and (bias is None or (bias.device == x.device and bias.ndim == 1))
        and _torch.are_plain((*h, *skip, bias))
        and (
            is_channels_last(y)
            if is_channels_last(x)
            else bias is None and x.is_contiguous() and y.is_contiguous()
        )
    )


def residual_add(h: Dual, skip: Dual, bias: Tensor | None, scale: float = 1.0) -> Dual:
    """(h + skip + bias) * scale, with `bias` along axis 1, in the dtype of h + skip."""
    if bias is not None and (bias.numel(),) != h.primal.shape[1:2]:
        raise ValueError(f"a bias of {tuple(bias.shape)} does not match axis 1 of {tuple(h.primal.shape)}")
    if bias is None or Dual.unpack(bias).tangent is None:
        if _fits_kernel(h, skip, bias):
            return Dual(*_fused(scale, h.primal, skip.primal, bias, h.tangent, skip.tangent))
        if h.tangent is not None and skip.tangent is not None:
            y = definition(h.primal, skip.primal, bias, scale)
            return Dual(y, definition(h.tangent, skip.tangent, None, scale))
        if h.tangent is skip.tangent is None:
            return Dual(definition(h.primal, skip.primal, bias, scale))
        if bias is None and scale == 1 and h.primal.shape == skip.primal.shape:
            y, y_dot = h.primal + skip.primal, h.tangent if skip.tangent is None else skip.tangent
            return Dual(y, y_dot.to(y.dtype, copy=True))  # type: ignore[union-attr]
    return Dual.unpack(definition(h.pack(), skip.pack(), bias, scale))
