"""Stand-ins for the ATen ops whose second derivatives are slow, missing or wrong.

Each takes all the arguments of its op's schema. It returns `NotImplemented` to leave a call to torch, which
then also words the error for a malformed one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isofast import _torch, ops
from isofast.ops.pairs import GELU, GELU_TANH, SILU, Conv, Dual, activation, group_norm, linear, softmax

aten = torch.ops.aten

_FEW = 2**13  # elements on which torch's own rule for an activation is the faster


def _convolution(input: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    if input.ndim != weight.ndim or not 3 <= input.ndim <= 5 or input.numel() == 0 or weight.numel() == 0:
        return NotImplemented
    stride, padding, dilation, transposed, extra, groups = settings
    stride, padding, dilation, extra = (
        values * (input.ndim - 2) if len(values) == 1 else values
        for values in (stride, padding, dilation, extra)
    )
    rule = Conv(stride, padding, dilation, transposed, extra, groups)
    return rule(Dual.unpack(input), weight, bias, input.ndim == 4 and _is_channels_last(input)).pack()


def _is_channels_last(x: Tensor) -> bool:
    return (
        not x.is_contiguous()
        and not _torch.in_transform()
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def _conv(axes: int, input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    dilation, groups = rest
    if isinstance(padding, str):
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=False)]
        if padding != "valid" and (padding != "same" or set(stride) != {1} or any(r % 2 for r in reach)):
            return NotImplemented
        padding = tuple(r // 2 * (padding == "same") for r in reach)
    if input.ndim != axes + 2:
        return NotImplemented
    return _convolution(input, weight, bias, stride, padding, dilation, False, (0,), groups)


def _conv_transpose(axes: int, input: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    stride, padding, extra, groups, dilation = settings
    if input.ndim != axes + 2:
        return NotImplemented
    return _convolution(input, weight, bias, stride, padding, dilation, True, extra, groups)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    ordinary = weight.ndim == 2 and weight.numel() > 0 and (bias is None or bias.shape == weight.shape[:1])
    if not ordinary or input.ndim < 2 or input.numel() == 0:
        return NotImplemented
    return linear(Dual.unpack(input), weight, bias).pack()


def _group_norm(input: Tensor, groups: int, weight: Any, bias: Any, eps: float, _cudnn: bool = True) -> Any:
    if input.numel() == 0:
        return NotImplemented
    return group_norm(Dual.unpack(input), groups, weight, bias, eps).pack()


def _layer_norm(input: Tensor, shape: Any, weight: Any, bias: Any, eps: float, _cudnn: bool) -> Any:
    return ops.layer_norm(input, shape, weight, bias, eps) if input.numel() else NotImplemented


def _rms_norm(input: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    return ops.rms_norm(input, shape, weight, eps) if input.numel() else NotImplemented


def _track(norm: Any, x: Tensor, mean: Any, var: Any, momentum: float, eps: float) -> None:
    """Let torch's own norm update its running statistics. `torch.func` would refuse to."""
    if mean is not None or var is not None:
        with _torch.outside_transforms():
            bare = [t if t is None else _torch.unwrapped(t).detach() for t in (x, mean, var)]
            norm(bare[0], None, None, *bare[1:], True, momentum, eps, False)


def _instance_norm(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Any:
    if not own or input.numel() == 0 or input.ndim < 3:
        return NotImplemented
    _track(torch.instance_norm, input, mean, var, *rest[:2])
    return _group_norm(input, input.shape[1], weight, bias, rest[1]).contiguous()


def _batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
) -> Any:
    if not training or input.numel() == 0 or input.ndim < 2:
        return NotImplemented
    _track(torch.batch_norm, input, mean, var, *rest[:2])
    y = _group_norm(input.transpose(0, 1).unsqueeze(0), input.shape[1], weight, bias, rest[1])
    y = y.squeeze(0).transpose(0, 1)
    last = input.ndim == 4 and _is_channels_last(input)
    return y.contiguous(memory_format=torch.channels_last) if last else y.contiguous()


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    return ops.attention(query, key, value, *rest) if query.numel() and value.numel() else NotImplemented


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, causal: bool, mask: Any, scale: Any) -> Any:
    """What an exported graph calls. Its second result serves only its own backward."""
    y = ops.attention(q, k, v, mask, dropout_p, causal, scale, enable_gqa=True)
    return y, y.new_zeros(y.shape[:-1], dtype=torch.float32)


def _activation(kind: int, x: Tensor) -> Any:
    if x.numel() <= _FEW:
        return NotImplemented
    if x.ndim == 4 and _is_channels_last(x):
        return activation(Dual.unpack(x.permute(0, 2, 3, 1)), kind).pack().permute(0, 3, 1, 2)
    return activation(Dual.unpack(x), kind).pack() if x.is_contiguous() else NotImplemented


def _gelu(x: Tensor, approximate: str) -> Any:
    kind = {"none": GELU, "tanh": GELU_TANH}.get(approximate)
    return NotImplemented if kind is None else _activation(kind, x)


def _logsumexp(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    if x.numel() == 0 or x.ndim == 0 or not dims:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top = wide.detach().amax(dims, keepdim=True).nan_to_num(posinf=0.0, neginf=0.0)
    y = (wide - top).exp().sum(dims, keepdim).log() + (top if keepdim else top.squeeze(dims))
    return y.to(x.dtype)


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    x = x - x.detach().amax(dim, keepdim=True)
    return x - x.exp().sum(dim, keepdim=True).log()


def _along_axis(formula: Callable[[Tensor, int], Tensor], x: Tensor, dim: int, dtype: Any) -> Any:
    """The softmax family. Torch's rules overwrite a tensor that backward through the tangent needs.

    The inner ops have a flag in place of `dtype`, which asks for float32.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    if dtype is True or (dtype is None and x.is_cuda and torch.is_autocast_enabled("cuda")):
        dtype = wide
    dtype = dtype or x.dtype
    if x.numel() == 0 or not dtype.is_floating_point:
        return NotImplemented
    return formula(x.to(dtype).to(torch.promote_types(dtype, torch.float32)), dim).to(dtype).contiguous()


def _glu(x: Tensor, dim: int) -> Any:
    if x.ndim == 0 or x.shape[dim] % 2 or x.numel() == 0:
        return NotImplemented
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x / 6 + 0.5).clamp(0, 1)


def _decomposed(op: Any, *args: Any) -> Any:
    """The inner norms also return their statistics. Torch's own formulas for them differentiate rightly."""
    return _torch.decomposition(op)(*args) if args[0].numel() else NotImplemented


_INNER_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)

STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    **{getattr(aten, f"conv{n}d").default: partial(_conv, n) for n in (1, 2, 3)},
    **{getattr(aten, f"conv{n}d").padding: partial(_conv, n) for n in (1, 2, 3)},
    aten.conv_transpose1d.default: partial(_conv_transpose, 1),
    aten.conv_transpose2d.input: partial(_conv_transpose, 2),
    aten.conv_transpose3d.input: partial(_conv_transpose, 3),
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _cpu_flash,
    aten.group_norm.default: _group_norm,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.instance_norm.default: _instance_norm,
    aten.batch_norm.default: _batch_norm,
    **{op: partial(_decomposed, op) for op in _INNER_NORMS},
    aten.gelu.default: _gelu,
    aten.silu.default: partial(_activation, SILU),
    **dict.fromkeys(
        [aten.softmax.int, aten.special_softmax.default, aten._softmax.default], partial(_along_axis, softmax)
    ),
    **dict.fromkeys(
        [aten.log_softmax.int, aten.special_log_softmax.default, aten._log_softmax.default],
        partial(_along_axis, _log_softmax),
    ),
    **dict.fromkeys([aten.logsumexp.default, aten.special_logsumexp.default], _logsumexp),
    aten.glu.default: _glu,
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardsigmoid_.default: lambda x: x.copy_(_hardsigmoid(x)),
}
