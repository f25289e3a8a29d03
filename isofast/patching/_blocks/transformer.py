"""A transformer's norms with their modulation, and its gated activations, where no whole block is fused.

These call their linear layers as modules, so adapters on those keep working.
"""

from typing import Any

import torch
from torch import Tensor

from isofast._torch import no_torch_function
from isofast.ops.pairs import Dual, row_norm
from isofast.patching._blocks.layers import activate, cast, modulate, pack


def modulated(norm: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """norm(x) * (1 + scale) + shift, with a row of `scale` and `shift` for each sample."""
    with no_torch_function():
        return pack(
            modulate(norm, cast(Dual.unpack(x), torch.promote_types(x.dtype, scale.dtype)), scale, shift)
        )


def ada_norm_zero(
    layer: Any,
    x: Tensor,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: Any = None,
) -> Any:
    emb = emb if layer.emb is None else layer.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    return ada_norm_single(layer, x, emb, parts=6)


def ada_norm_single(layer: Any, x: Tensor, emb: Any = None, parts: int = 3) -> Any:
    shift, scale, *others = layer.linear(layer.silu(emb)).chunk(parts, 1)
    return modulated(layer.norm, x, scale, shift), *others


def ada_norm_continuous(layer: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return modulated(layer.norm, x, scale, shift)


def rms_norm(layer: Any, hidden_states: Any) -> Tensor | None:
    """diffusers' own RMSNorm, whose result has its weight's dtype."""
    x, weight = hidden_states, layer.weight
    if type(x) is not Tensor or x.numel() == 0 or (weight is not None and weight.shape != x.shape[-1:]):
        return None
    dtype = x.dtype if weight is None else weight.dtype
    y = row_norm(
        Dual.unpack(x.to(torch.promote_types(x.dtype, dtype))), weight, layer.bias, layer.eps, rms=True
    )
    return y.map(lambda t: t.to(dtype) if t.dtype != torch.float64 else t).pack()


def run_gated_activation(layer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """GEGLU or SwiGLU."""
    with no_torch_function():
        if (
            args
            or kwargs
            or type(hidden_states) is not Tensor
            or hidden_states.ndim < 2
            or not hidden_states.numel()
        ):
            return None
        y = activate(layer, Dual.unpack(hidden_states))
        return None if y is None else pack(y)
