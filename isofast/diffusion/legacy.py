"""Behavior version 1: how releases up to 0.3.0 read schedulers and LoRA files.

A stored run's checksums are of the model that it started from, so opening or resuming a run of version 1 must
reproduce that model bit for bit, errors included. Likewise, stored latents reconstruct their images only with
the scheduler that inverted them. No other model goes through this module.
"""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isofast.diffusion.conditions import Condition
from isofast.diffusion.inverted import is_legacy
from isofast.diffusion.model import Model
from isofast.diffusion.parts import refusing
from isofast.diffusion.schedulers import CONTINUOUS_CLASSES, build_ddim, first_order
from isofast.diffusion.text import require
from isofast.io.weights import Weights, read_weights

_DOWN = re.compile(r"lora\d?[._](A|down)\b")


def is_legacy_run(settings: dict[str, Any]) -> bool:
    """`settings` are a checkpoint's, or the options in a run's record."""
    return settings.get("behavior_version", 1) == 1


def convert_config(config: Any, name: str, has_text: bool) -> Any:
    if name in CONTINUOUS_CLASSES or name == "EulerDiscreteScheduler":
        return first_order(config, CONTINUOUS_CLASSES.get(name, name), keep_euler=has_text)
    return build_ddim(config, name)


def restore_model(model: Model) -> Model:
    """Return a model on the same weights, with the scheduler and network inputs of version 1."""
    restored = replace(model, text=model.text and replace(model.text, guidance_embedding_dim=None))
    if source := getattr(model.scheduler, "source_config", None):
        restored.scheduler = convert_config(source[0], source[1], model.text is not None)
        if restored.text and getattr(model.scheduler, "is_updated_by_pipeline", False):
            restored.scheduler = restored.text.pipeline(restored).scheduler
    return restored


def restore_sampler(model: Model, latents: Tensor) -> Model:
    """Return the model as it was when it inverted `latents`: `model` itself, unless they are of version 1."""
    if not is_legacy(latents):
        return model
    restored = restore_model(model)
    restored.origin = model.origin or model  # type: ignore[assignment]
    if (condition := model.condition) and "guidance_embedding" in condition.inputs:
        inputs = {name: value for name, value in condition.inputs.items() if name != "guidance_embedding"}
        restored.condition = Condition(inputs, condition.weights)
    return restored


def merge_file(model: Model, file: Path, scale: float) -> None:
    weights = read_weights(file)
    with refusing(f"the LoRA in {file} does not fit the model"):
        if model.text is None:
            merge(model, weights, scale)
        else:
            _merge_in_pipeline(model.text.pipeline(model), file, weights, scale)
            model.unet.requires_grad_(True)  # peft has frozen it


@torch.no_grad()
def merge(model: Model, weights: Weights, scale: float = 1.0) -> None:
    """For weights like those of `adapters.adapter_weights`."""
    left = {name.removeprefix(f"{model.network.part}."): value for name, value in weights.items()}
    for path in [name.removesuffix(".lora_A.weight") for name in left if name.endswith(".lora_A.weight")]:
        weight = model.unet.get_parameter(f"{path}.weight")
        down, up = (left.pop(f"{path}.lora_{side}.weight").to(weight.device).float() for side in "AB")
        weight.copy_(torch.addmm(weight.float(), up, down, alpha=scale))
    if left:
        raise ValueError(f"there is no place for {next(iter(left))}")


def _merge_in_pipeline(pipeline: Any, file: Path, weights: Weights, scale: float) -> None:
    """diffusers reads the layouts of other trainers too, but only logs the layers that it cannot place."""
    require("peft", "a LoRA")
    pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name="file")
    placed = Counter(
        name
        for name, part in pipeline.components.items()
        if isinstance(part, nn.Module)
        for layer in part.modules()
        if "file" in getattr(layer, "lora_A", ())
    )
    if placed.total() < (count := sum(bool(_DOWN.search(name)) for name in weights)):
        raise ValueError(f"only {placed.total()} of its {count} layers have a place")
    pipeline.fuse_lora(list(placed), scale, safe_fusing=True)  # Flux would leave out its text encoder
    pipeline.unload_lora_weights()
