"""Undoes diffusers' `fuse_qkv_projections`, after which the separate projections are unused copies."""

from typing import Any

from diffusers.models import attention_processor
from torch import nn

_FUSED_LAYERS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


def _is_fused(module: nn.Module) -> bool:
    is_stock = type(module).__module__.startswith("diffusers.")
    return is_stock and any(getattr(module, name, None) is not None for name in _FUSED_LAYERS)


def has_fused_projections(network: nn.Module) -> bool:
    return any(map(_is_fused, network.modules()))


def unfuse_projections(network: nn.Module) -> None:
    """Give `network` separate projections that compute the same function, as new parameters."""
    attention: Any
    for attention in list(filter(_is_fused, network.modules())):
        # `unfuse_qkv_projections` restores an `Attention`'s processor, and leaves its fused layers unused.
        processor_name = type(attention.processor).__name__
        is_legacy_class = isinstance(attention, attention_processor.Attention)
        is_active = processor_name.startswith("Fused") if is_legacy_class else attention.fused_projections
        for fused_name, names in _FUSED_LAYERS.items():
            if (fused := getattr(attention, fused_name, None)) is not None:
                if is_active:
                    _split_rows(fused, [getattr(attention, name) for name in names])
                delattr(attention, fused_name)
        if is_active and is_legacy_class:
            attention.set_processor(getattr(attention_processor, processor_name.removeprefix("Fused"))())
        attention.fused_projections = False


def _split_rows(fused: Any, layers: list[Any]) -> None:
    if any(type(layer) is not nn.Linear for layer in (fused, *layers)):
        raise ValueError(
            "the model has adapters on fused attention projections: call unfuse_qkv_projections() on the "
            "pipeline before you add the adapters"
        )
    for name, parameter in fused.named_parameters():
        for layer, rows in zip(
            layers, parameter.detach().split([each.out_features for each in layers]), strict=True
        ):
            setattr(layer, name, nn.Parameter(rows.clone(), getattr(layer, name).requires_grad))
