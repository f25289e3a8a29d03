"""Applies a LoRA to a model: every tensor takes effect, or a ValueError names one that cannot."""

import re
from typing import Any

import torch
from torch import Tensor

from isofast.diffusion import unmerged
from isofast.diffusion.lora.files import PEFT_PREFIX, Lora
from isofast.diffusion.lora.keys import parse_key
from isofast.diffusion.lora.layouts import Layout, Target
from isofast.diffusion.lora.updates import LayerTensors, Update, compute_updates
from isofast.diffusion.model import Model


@torch.no_grad()
def apply_lora(model: Model, lora: Lora, scale: float = 1.0) -> None:
    """Move the weights of `model` by `scale` times the change that `lora` makes to them.

    After a ValueError, the model may be partly updated.
    """
    for target, tensors in _group_by_target(model, lora).items():
        try:
            _apply_to_target(target, tensors, scale)
        except (ValueError, RuntimeError, TypeError, re.error) as error:  # torch's, for inconsistent shapes
            raise ValueError(f"{', '.join(tensors.keys.values())}: {error}") from error


def _group_by_target(model: Model, lora: Lora) -> dict[Target, LayerTensors]:
    layout, adapter_keys = Layout(model), {}
    groups: dict[Target, LayerTensors] = {}
    owners: dict[Tensor, tuple[Target, str]] = {}
    for key, tensor in sorted(lora.tensors.items()):
        path, role, adapter_name = parse_key(key)
        if adapter_name:
            adapter_keys[adapter_name] = key
            if len(adapter_keys) > 1:
                raise ValueError(
                    f"{' and '.join(adapter_keys.values())} have different adapter names: "
                    "save one adapter in each file"
                )
        target = _resolve_path(layout, path, key)
        if target not in groups:
            prefixes = (path.partition(".")[0], target.component, "")
            config = next((lora.configs[prefix] for prefix in prefixes if prefix in lora.configs), {})
            module_name = path.removeprefix(f"{target.component}.").removeprefix(PEFT_PREFIX)
            groups[target] = LayerTensors(config, module_name)
        group = groups[target]
        conflicts = [group.keys[role]] if role in group and not group.tensors[role].equal(tensor) else []
        for layer in target.layers:
            owner, owner_key = owners.setdefault(layer.weight, (target, key))
            conflicts += [owner_key] if owner != target else []
        if conflicts:
            raise ValueError(f"{conflicts[0]} and {key} both update {target.names[0]}: remove one of them")
        group.keys[role], group.tensors[role] = key, tensor
    return groups


def _resolve_path(layout: Layout, path: str, key: str) -> Target:
    targets = layout.find_targets(path)
    if not targets:
        raise ValueError(
            f"{key} belongs to no layer of the model. Use the model that it was trained on, or remove that "
            "layer's tensors from the file"
        )
    if len(targets) > 1:
        components = " or ".join(sorted(target.component for target in targets))
        raise ValueError(f"{key} could belong to {components}: prefix the keys with the component's name")
    return targets.pop()


def _apply_to_target(target: Target, tensors: LayerTensors, scale: float) -> None:
    def reorder(rows: Tensor) -> Tensor:
        return rows.roll(len(rows) // 2, 0) if target.swaps_halves else rows

    layers = target.layers
    weight = reorder(torch.cat([unmerged.compute_weight(layer) for layer in layers]))
    has_bias = all(getattr(layer, "bias", None) is not None for layer in layers)
    bias = reorder(torch.cat([layer.bias for layer in layers]).to(weight)) if has_bias else None
    for role, tensor in tensors.tensors.items():
        tensors.tensors[role] = tensor.to(weight)
        if not (tensor.is_floating_point() or role == "alpha") or not tensors.tensors[role].isfinite().all():
            raise ValueError(f"the {role} tensor must hold finite floating-point values. Save the LoRA again")
    update, bias_update = compute_updates(tensors, weight, bias)
    if tensors.tensors:
        raise ValueError(f"{', '.join(tensors.tensors)} has no factors to apply to. Save the LoRA again")

    row_counts = [len(layer.weight) for layer in layers]
    up, down, factor = update._replace(factor=update.factor * scale)
    for layer, rows in zip(layers, reorder(down if up is None else up).split(row_counts), strict=True):
        _add_to_weight(layer, Update(None, rows, factor) if up is None else Update(rows, down, factor))
    if bias_update is not None:
        for layer, rows in zip(layers, reorder(bias_update).split(row_counts), strict=True):
            layer.bias.copy_(_round_to(layer.bias.dtype, layer.bias + scale * rows))


def _add_to_weight(layer: Any, update: Update) -> None:
    weight, matrix = layer.weight, update.compute_matrix()
    if not matrix.any():
        return
    exact = unmerged.compute_weight(layer) + matrix
    rounded = _round_to(weight.dtype, exact)
    if unmerged.is_unmerged(layer):
        matrix = exact - weight.flatten(1)
        update = _concatenate(Update(layer.update_up, layer.update_down), update) or Update(None, matrix)
    if (
        unmerged.can_hold_update(layer)
        and (rounded - exact).norm() > unmerged.MAX_ROUNDING_ERROR * matrix.norm()
    ):
        unmerged.set_update(layer, update.up, update.factor * update.down)
    else:
        unmerged.remove_update(layer)
        weight.copy_(rounded.view(weight.shape))


def _concatenate(first: Update, second: Update) -> Update | None:
    """Return the sum of two updates in factorized form, if both have one."""
    if first.up is None or second.up is None:
        return None
    up = torch.cat([first.up.flatten(1), second.up], dim=1)
    return Update(up, torch.cat([first.down.flatten(1), second.factor * second.down]))


def _round_to(dtype: torch.dtype, values: Tensor) -> Tensor:
    if not (rounded := values.to(dtype)).isfinite().all():
        raise ValueError(f"the merged values are not finite in {dtype}. Lower lora_scale, or load in fp32")
    return rounded
