"""Convolution and linear layers that differentiate twice on ordinary library calls.

y = x ∗ w + b is bilinear, so every derivative is the forward product or one of its two transposes:

    ẏ = ẋ ∗ w + x ∗ ẇ + ḃ        ∇x = g ∗ᵀ w + ġ ∗ᵀ ẇ        ∇w = x ⋆ g + ẋ ⋆ ġ

where g and ġ are the cotangents of y and ẏ. Terms of one kind share a call, as one larger batch: halves that
lie back to back always, and others where copying them together costs less than a second pass over the weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isofast._torch import (
    any_autocast,
    has_dispatch_mode,
    im2col_convolution,
    im2col_convolution_backward,
    is_traced,
)
from isofast.ops import _backend, _onednn
from isofast.ops._autograd import apply
from isofast.ops._constant import cast
from isofast.ops._rule import Dual, Pending, Rule, Saved, Tensors, halves, stack

_SMALL = 2**15  # elements whose copy costs less than a call
_TINY = _SMALL  # elements on which a third more work costs less than a second call
_MAX_IM2COL_PRODUCTS = 2**19  # multiplications at a stride of 1
_convolution_backward = torch.ops.aten.convolution_backward.default


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a.add_(b)


def _is_light(x: Tensor, weight: Tensor) -> bool:
    return x.numel() <= max(_SMALL, weight.numel() // 3)


def _together(a: Tensor, b: Tensor, copy: bool) -> Tensor | None:
    """One batch of both, if they lie back to back or `copy` allows it."""
    both = stack(a, b)
    # In a trace, a view may not reach beyond its tensor. A compiler drops the copy of what was just split.
    return torch.cat([a, b]) if (copy if both is None else is_traced()) else both


class _Bilinear(Rule):
    """Inputs (x, weight, bias), with the batch on axis 0."""

    order = 2
    channels = 1  # their axis

    def compute_product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The definition's result, for plain tensors."""
        return self.definition(x, weight, bias)

    def transpose(self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Tensors:
        """The gradients of ⟨grad, x ∗ weight⟩ for x and for the weight."""
        raise NotImplementedError

    def add_transposes(self, d_x: Any, d_weight: Any, *arguments: Any) -> Tensors:
        """Add `transpose(*arguments)` to `d_x` and `d_weight` in place. None stands for zero."""
        more_x, more_weight = self.transpose(*arguments)
        return _add(d_x, more_x), _add(d_weight, more_weight)

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        x, weight, bias = inputs
        x_dot, weight_dot, bias_dot = tangents or (None, None, None)
        both = _together(x, x_dot, copy=False) if primal and x_dot is not None else None
        if both is None:
            y = self.compute_product(x, weight, bias) if primal else None
            y_dot = None if x_dot is None else self.compute_product(x_dot, weight, None)
        else:
            y, y_dot = halves(self.compute_product(both, weight, None))
            if bias is not None:
                bias = bias.view(-1, *[1] * (y.ndim - 2)) if self.channels == 1 else bias
                y = y + bias if is_traced() else y.add_(bias)
        if weight_dot is not None or bias_dot is not None:
            weight_dot = torch.zeros_like(weight) if weight_dot is None else weight_dot
            more = self.definition(x, weight_dot, bias_dot)
            y_dot = more if y_dot is None else y_dot + more
        return y, y_dot, ()

    def postpones(self, inputs: Any, tangents: Any, grad_dot: Tensor, needs: Sequence[bool]) -> bool:
        only_weight = tangents[0] is not None and tangents[1] is None and tangents[2] is None and needs[1]
        return only_weight and _is_light(inputs[0], inputs[1]) and _is_light(grad_dot, inputs[1])

    def backward(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        grad: Any,
        grad_dot: Any,
        needs: Sequence[bool],
        pending: Pending | None = None,
    ) -> Tensors:
        x, weight, _ = inputs
        x_dot, weight_dot, _ = tangents or (None, None, None)
        for_x, for_weight, for_bias = needs[:3]
        for_x_dot, for_weight_dot, for_bias_dot = needs[3:] or (False, False, False)
        d_x = d_x_dot = d_weight = d_weight_dot = None

        first = grad is not None and (for_x or for_weight)
        second = grad_dot is not None and x_dot is not None and (for_x_dot or for_weight)
        if pending and pending.pairs:
            terms = [(x, grad)] * first + [(x_dot, grad_dot)] * second
            terms += [(dots[0], g) for dots, _, g in pending.pairs]
            pending.pairs.clear()
            d_x, d_x_dot, d_weight = self._in_one(terms, weight, first and for_x, second and for_x_dot, first)
            first = second = False
        elif pending:
            d_x, d_weight = pending.addends.pop(0, None), pending.addends.pop(1, None)
            d_x_dot = pending.addends.pop(3, None) if tangents else None  # a VJP returns no ∇ẋ
        if first and second and for_x == for_x_dot:
            d_both = None if d_x is None or d_x_dot is None else stack(d_x, d_x_dot)
            is_mergeable = d_both is not None or d_x is d_x_dot is None
            grads = _together(grad, grad_dot, _is_light(grad, weight)) if is_mergeable else None
            both = None if grads is None else _together(x, x_dot, _is_light(x, weight))  # type: ignore[arg-type]
            if grads is not None and both is not None:
                d_both, d_weight = self.add_transposes(
                    d_both, d_weight, grads, both, weight, for_x, for_weight
                )
                d_x, d_x_dot = (None, None) if d_both is None else halves(d_both)
                first = second = False
        if first:
            d_x, d_weight = self.add_transposes(d_x, d_weight, grad, x, weight, for_x, for_weight)
        if second:
            arguments = grad_dot, x_dot, weight, for_x_dot, for_weight
            d_x_dot, d_weight = self.add_transposes(d_x_dot, d_weight, *arguments)
        if weight_dot is not None and grad_dot is not None and (for_x or for_weight_dot):
            more, d_weight_dot = self.transpose(grad_dot, x, weight_dot, for_x, for_weight_dot)
            d_x = more if d_x is None else d_x if more is None else d_x + more
        d_bias = self._per_channel(grad) if for_bias and grad is not None else None
        d_bias_dot = self._per_channel(grad_dot) if for_bias_dot and grad_dot is not None else None
        return (d_x, d_weight, d_bias, d_x_dot, d_weight_dot, d_bias_dot)[: len(needs)]

    def _in_one(self, terms: list[Any], weight: Tensor, for_x: bool, for_x_dot: bool, first: bool) -> Tensors:
        """∇x, ∇ẋ and ∇w from (input, cotangent) terms: x's if `first`, then ẋ's, then any for ∇w alone."""
        xs, grads = (torch.cat(side) for side in zip(*terms, strict=True))
        size = len(terms[0][0])
        if grads.numel() + xs.numel() <= _TINY:
            d_all, d_weight = self.transpose(grads, xs, weight, for_x or for_x_dot, True)
        else:
            used = size * (first + for_x_dot)
            d_weight = self.transpose(grads, xs, weight, False, True)[1]
            d_all = (
                self.transpose(grads[:used], xs[:used], weight, True, False)[0]
                if for_x or for_x_dot
                else None
            )
        parts: Any = () if d_all is None else d_all.split(size) if is_traced() else d_all.unsafe_split(size)
        return parts[0] if for_x else None, parts[first] if for_x_dot else None, d_weight

    def _per_channel(self, grad: Tensor) -> Tensor:
        return grad.sum([axis for axis in range(grad.ndim) if axis != self.channels % grad.ndim])

    def __call__(self, x: Dual, weight: Tensor, bias: Tensor | None, channels_last: bool = False) -> Dual:
        """Cast as autocast would, outside the node so that a weight is cast once for all of its uses."""
        if any_autocast():
            dtype = _backend.autocast_dtype(x.primal)
            x = x if x.primal.dtype == dtype else x.map(lambda t: t.to(dtype))
            weight = cast(weight, _backend.autocast_dtype(weight), channels_last)
            bias = None if bias is None else cast(bias, _backend.autocast_dtype(bias))
        elif channels_last:
            weight = cast(weight, weight.dtype, True)
        return apply(self, x, weight, bias)


@dataclass
class Conv(_Bilinear):
    """`torch.convolution` in one to three dimensions."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool = False
    output_padding: Sequence[int] = (0,)
    groups: int = 1

    def definition(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *vars(self).values())

    def __call__(self, x: Dual, weight: Tensor, bias: Tensor | None, channels_last: bool = False) -> Dual:
        inference = x.tangent is None and not torch.is_grad_enabled()
        if inference and not self.transposed and _onednn.can_pack(x.primal, weight):
            settings = self.padding, self.stride, self.dilation, self.groups
            return Dual(_onednn.convolve(x.primal, weight, bias, *settings))
        return super().__call__(x, weight, bias, channels_last)

    def compute_product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._prefers_im2col(x, weight):
            return im2col_convolution(x, weight, weight.shape[2:], bias, self.stride, self.padding)
        return self.definition(x, weight, bias)

    def _prefers_im2col(self, x: Tensor, weight: Tensor) -> bool:
        """On a small channels-last convolution, oneDNN's setup takes longer than ATen's own kernel."""
        if not x.is_cpu or x.ndim != 4 or x.numel() * weight.numel() > _MAX_IM2COL_PRODUCTS * x.shape[1]:
            return False
        is_simple = not self.transposed and self.groups == 1 and set(self.dilation) == {1}
        # With an axis of size 1 the layout would be ambiguous.
        is_channels_last = min(weight.shape) > 1 and weight.is_contiguous(memory_format=torch.channels_last)
        is_explicit = len(self.stride) == len(self.padding) == 2
        is_supported = is_simple and is_channels_last and is_explicit and x.dtype == torch.float32
        return is_supported and not has_dispatch_mode()  # FlopCounterMode raises TypeError on this kernel

    def transpose(self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Tensors:
        if self._prefers_im2col(x, weight):
            settings = weight.shape[2:], self.stride, self.padding, [for_x, for_weight, False]
            x = x.contiguous(memory_format=torch.channels_last)  # the kernel assumes the weight's layout
            return im2col_convolution_backward(grad, x, weight, *settings)[:2]
        if for_weight and weight.numel() > _SMALL and self._prefers_patches(grad, weight):
            d_x = self.transpose(grad, x, weight, True, False)[0] if for_x else None
            return d_x, self._weight_grad_of_patches(grad, x, weight)
        mask = [for_x, for_weight, False]
        d_x, d_weight, _ = _convolution_backward(grad, x, weight, None, *vars(self).values(), mask)
        return d_x if for_x else None, d_weight if for_weight else None

    def _prefers_patches(self, grad: Tensor, weight: Tensor) -> bool:
        """With few pixels, oneDNN spends longer on laying out a weight's gradient than on computing it.

        With AVX2 it also loses on wide layers, for as long as their patches stay in the cache.
        """
        simple = not self.transposed and self.groups == 1 and set(self.dilation) == {1}
        pixels = grad.numel() // grad.shape[1]
        wide = not _onednn.WIDE and len(weight) >= 256 and pixels * weight.shape[1:].numel() <= 2**22
        return grad.ndim == 4 and (pixels <= 96 or wide) and simple and _onednn.serves(grad)

    def _weight_grad_of_patches(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        (outputs, inputs, height, width), (top, left) = weight.shape, self.padding
        patches = F.pad(x, (left, left, top, top)).unfold(2, height, self.stride[0])
        patches = patches.unfold(3, width, self.stride[1]).permute(0, 2, 3, 4, 5, 1)
        product = grad.transpose(0, 1).flatten(1) @ patches.reshape(-1, height * width * inputs)
        return product.view(outputs, height, width, inputs).permute(0, 3, 1, 2)


class Linear(_Bilinear):
    """`F.linear` on two axes or more."""

    channels = -1
    in_place = True

    def accumulates(self, x: Tensor) -> bool:
        return _backend.select(x) == "triton"

    def definition(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def transpose(self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Tensors:
        d_weight = grad.flatten(0, -2).T @ x.flatten(0, -2) if for_weight else None
        return grad @ weight if for_x else None, d_weight

    def add_transposes(self, d_x: Any, d_weight: Any, *arguments: Any) -> Tensors:
        grad, x, weight, for_x, for_weight = arguments
        if d_x is d_weight is None:
            return self.transpose(*arguments)
        if is_traced() or not self.accumulates(x) or not (d_x is None or d_x.is_contiguous()):
            return super().add_transposes(d_x, d_weight, *arguments)
        rows = grad.flatten(0, -2)
        if for_weight:
            d_weight = _add_product(d_weight, rows.T, x.flatten(0, -2))
        if for_x:
            d_x = _add_product(None if d_x is None else d_x.flatten(0, -2), rows, weight).view(x.shape)
        return d_x, d_weight


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a @ b if total is None else torch.addmm(total, a, b, out=total)


class LinearAsConv(Linear):
    """The same products as 1×1 convolutions, which oneDNN runs. For `_onednn.WIDE` processors."""

    _conv = Conv((1, 1), (0, 0), (1, 1), False, (0, 0))

    def definition(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _rows(self._conv.definition(_image(x), _kernel(weight), bias), x)

    def transpose(self, grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Tensors:
        d_x, d_weight = self._conv.transpose(_image(grad), _image(x), _kernel(weight), for_x, for_weight)
        return None if d_x is None else _rows(d_x, x), None if d_weight is None else d_weight.flatten(1)


def _image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)


def _rows(image: Tensor, like: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).contiguous().view(*like.shape[:-1], -1)


def _kernel(weight: Tensor) -> Tensor:
    return weight[:, :, None, None]


_LINEAR, _LINEAR_AS_CONV = Linear(), LinearAsConv()


def linear(x: Dual, weight: Tensor, bias: Tensor | None = None) -> Dual:
    """`F.linear` on a pair with two axes or more."""
    large = _onednn.WIDE and weight.numel() >= 2**14 and x.primal.numel() >= 128 * weight.shape[1]
    return (_LINEAR_AS_CONV if large and _onednn.serves(x.primal) else _LINEAR)(x, weight, bias)
