"""A transformer's layers on explicit pairs, for use with torch function modes disabled.

A layer that is not exactly a known class, or that has a hook or an adapter, is called as a module instead.
"""

from typing import Any

import torch
from diffusers.models import activations, normalization
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from isofast import _torch
from isofast.ops.pairs import (
    GELU,
    GELU_TANH,
    SILU,
    Dual,
    activation,
    backend,
    chain_gradients,
    linear,
    row_norm,
)
from isofast.patching._blocks.parts import is_part
from isofast.patching._scope import local

GELU_KINDS = {"none": GELU, "tanh": GELU_TANH}


def pack(x: Dual) -> Tensor:
    """Return `x` as one tensor, without its tangent if an earlier layer ended the second-order pass."""
    return x.primal if local.scope is None or local.scope.mode is None else x.pack()


def call_module(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `module` with the scope's mode enabled. Its arguments and results are packed tensors."""
    with _torch.torch_function():
        return module(*args, **kwargs)


def run_module(module: Any, x: Dual, *args: Any, **kwargs: Any) -> Dual:
    """Call `module` on the pair `x`, and return a pair."""
    return Dual.unpack(call_module(module, pack(x), *args, **kwargs))


def cast(x: Dual, dtype: torch.dtype) -> Dual:
    return x if x.primal.dtype == dtype else x.map(lambda t: t.to(dtype))


def project(x: Dual, *layers: Any) -> list[Dual]:
    """Apply each linear layer to `x`. Their backward products accumulate into one gradient of `x`."""
    results: list[Dual] = []
    operand, previous = x, None
    for layer in layers:
        if not is_part(layer, nn.Linear):
            results.append(run_module(layer, x))
            continue
        if previous is None:
            operand = cast(x, backend.autocast_dtype(x.primal)) if _torch.any_autocast() else x
        y = linear(operand, layer.weight, layer.bias)
        results.append(y if previous is None else chain_gradients(operand, previous, y))
        previous = y
    if previous is not None and local.scope is not None and local.scope.mode is not None:
        local.scope.mode.note(previous.primal)
    return results


def apply_dropout(layer: Any, x: Dual) -> Dual:
    return x if is_part(layer, nn.Dropout) and not (layer.training and layer.p) else run_module(layer, x)


def get_norm_arguments(layer: Any, width: int) -> tuple[Any, Any, float, bool] | None:
    """Return `row_norm`'s weight, bias, eps and rms for `layer` over `width` channels, or None if unknown."""
    if is_part(layer, nn.LayerNorm) and layer.normalized_shape == (width,):
        return layer.weight, layer.bias, layer.eps, False
    if is_part(layer, nn.RMSNorm) and layer.normalized_shape == (width,) and layer.eps is not None:
        return layer.weight, None, layer.eps, True
    if is_part(layer, normalization.RMSNorm) and layer.dim == (width,):
        return layer.weight, layer.bias, layer.eps, True
    return None


def normalize(layer: Any, x: Dual) -> Dual:
    arguments = get_norm_arguments(layer, x.primal.shape[-1]) if type(layer) is nn.LayerNorm else None
    return run_module(layer, x) if arguments is None else row_norm(x, *arguments)


def modulate(layer: Any, x: Dual, scale: Tensor, shift: Tensor) -> Dual:
    """Return layer(x) * (1 + scale) + shift in x's dtype, for (N, C) tensors `scale` and `shift`."""
    is_plain = (
        is_part(layer, nn.LayerNorm) and not layer.elementwise_affine and len(layer.normalized_shape) == 1
    )
    if is_plain and x.primal.ndim == 3 and scale.shape == shift.shape == x.primal.shape[::2]:
        weight = 1 + scale.to(torch.promote_types(scale.dtype, torch.float32))
        return row_norm(x, weight, shift, layer.eps)
    y = call_module(layer, pack(x)) * (1 + scale[:, None]) + shift[:, None]
    return cast(Dual.unpack(y), x.primal.dtype)


def activate(layer: Any, x: Dual) -> Dual | None:
    """Run one of diffusers' projections with its activation, or return None if `layer` is not one."""
    if type(layer) is activations.SwiGLU:
        kind = SILU if is_part(layer.activation, nn.SiLU) else None
    elif type(layer) in (activations.GEGLU, activations.GELU) and "gelu" not in vars(layer):
        kind = GELU_KINDS.get(vars(layer).get("approximate", "none"))
    else:
        return None
    if kind is None:
        return None
    return activation(project(x, layer.proj)[0], kind, gated=type(layer) is not activations.GELU)


def run_feed_forward(layer: Any, x: Dual) -> Dual:
    if not is_part(layer, FeedForward):
        return run_module(layer, x)
    for part in layer.net:
        if type(part) is nn.Dropout:
            x = apply_dropout(part, x)
        elif is_part(part, type(part)) and (y := activate(part, x)) is not None:
            x = y
        else:
            [x] = project(x, part)
    return x
