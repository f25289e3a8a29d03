"""LoRA adapters: adding a new one to train, and writing it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from isofast.diffusion.model import Model
from isofast.diffusion.projections import unfuse_projections
from isofast.diffusion.text import require
from isofast.diffusion.unmerged import UnmergedLinear
from isofast.io.runs import LORA_FILE
from isofast.io.weights import Weights

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")


def add_adapter(module: nn.Module, rank: int) -> None:
    """Freeze `module`, and add float32 adapters of scale 1 to its attention, or else to each linear layer."""
    require("peft", "a LoRA")
    from peft import LoraConfig, inject_adapter_in_model

    if any(hasattr(layer, "get_base_layer") for layer in module.modules()):
        raise ValueError("the model has adapters already: leave out lora_rank to train those")
    unfuse_projections(module)
    linear = [name for name, layer in module.named_modules() if type(layer) in (nn.Linear, UnmergedLinear)]
    if not (targets := [name for name in linear if name.endswith(_ATTENTION)] or linear):
        raise ValueError("the model has no linear layer for a LoRA to adapt")
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False)
    inject_adapter_in_model(config, module.requires_grad_(False))
    for name, weight in module.named_parameters():
        if weight.requires_grad:  # drawn on the CPU, to be the same on every device and in every precision
            values = torch.randn(weight.shape) / rank if "lora_A" in name else torch.zeros(weight.shape)
            weight.data = values.to(weight.device)


def adapter_weights(model: Model, weights: Weights) -> Weights:
    """Those of a network's `weights` that `add_adapter` added, under the names that diffusers reads."""
    return {
        f"{model.network.part}.{name.replace('.default.', '.')}": value.detach().cpu().contiguous().clone()
        for name, value in weights.items()
        if ".lora_" in name
    }


def write_adapter(model: Model, folder: Path) -> None:
    save_file(adapter_weights(model, model.unet.state_dict()), folder / LORA_FILE, {"format": "pt"})
