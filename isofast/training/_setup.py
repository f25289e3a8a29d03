"""The model that a run starts from."""

import copy
import dataclasses
import os
from typing import Any

import torch
from diffusers import EDMEulerScheduler, FlowMatchEulerDiscreteScheduler
from torch import nn

from isofast.diffusion import (
    BASE_CHECKSUM,
    DTYPES,
    TEXT_CHECKSUMS,
    Model,
    build,
    compute_frozen_checksums,
    describe,
    starting_model,
    stock_class,
)
from isofast.diffusion.legacy import restore_model
from isofast.diffusion.projections import unfuse_projections
from isofast.diffusion.unmerged import merge_updates
from isofast.io.weights import checksum
from isofast.training._config import LOAD_OPTIONS, TrainConfig
from isofast.training._random import Stream, torch_seed

_SCHEDULERS = {"flow": FlowMatchEulerDiscreteScheduler, "edm": EDMEulerScheduler}


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched in DTYPES:
        return launched
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def sharing_weights(module: nn.Module) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, with which a copy has parameters of its own on the same memory."""
    return {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in module.parameters()}


def open_model(config: TrainConfig, given: Model | None, device: torch.device) -> Model:
    """A model on `device` that the trainer may change, in float32 unless a LoRA will keep it frozen.

    `given` is left as it is.
    """
    if (given is None) == (config.model is None):
        raise ValueError("give the model once: either its name in the config, or a Model as `model=`")
    if (config.on_own_samples or config.has_teacher) and (config.starts_anew or config.changes_schedule):
        raise ValueError(
            "a model's own samples and predictions need its trained weights, on its own schedule"
        )
    torch.default_generator.manual_seed(torch_seed(config.seed, Stream.WEIGHTS))
    options = {name: value for name in LOAD_OPTIONS if (value := getattr(config, name)) is not None}
    dtype = _weight_dtype(config, device)
    if config.model is None:
        if options:
            raise ValueError(f"{', '.join(options)}: only for a model that is loaded from saved weights")
        if not isinstance(given, Model):
            raise ValueError(f"`model=` takes an isofast.Model, not a {type(given).__name__}")
        model = copy.deepcopy(
            dataclasses.replace(given), sharing_weights(given.unet) if config.lora_rank else {}
        )
        model.text = model.text and model.text.on(device)
        if config.is_legacy:
            model = restore_model(model)
        else:  # Only the separate projections can take adapters or be exported.
            unfuse_projections(model.unet)
            if model.autoencoder is not None:
                unfuse_projections(model.autoencoder)
        if dtype == torch.float32:
            merge_updates(model.unet)
    else:
        model = starting_model(config.model, dtype, config.is_legacy, **options)
    if config.from_scratch:
        if (kind := stock_class(model.unet)) is None:
            raise ValueError("from_scratch cannot build a module of your own: pass it with new weights")
        model.unet = build(kind, model.unet.config)
    if config.scheduler:
        model = dataclasses.replace(model, scheduler=_SCHEDULERS[config.scheduler]())
    model = model.with_schedule(config.prediction_type, config.beta_schedule)
    model.schedule.mix(model.schedule.table())  # refuses an unknown prediction type
    for name in ("guidance", "condition_dropout"):
        if getattr(config, name) and model.takes is None:
            raise ValueError(f"{name}: this model is unconditional")

    if not config.lora_rank and not any(parameter.requires_grad for parameter in model.unet.parameters()):
        raise ValueError("every weight of the UNet is frozen: call unet.requires_grad_(True)")
    nn.Module.to(model.unet, device, dtype).zero_grad()
    for part in model.frozen_parts():
        part.to(device)
    return model


def _weight_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    return DTYPES[resolve_precision(config.precision, device)] if config.lora_rank else torch.float32


def recompute_checksums(
    config: TrainConfig, given: Model | None, stored_settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the checksums that depend on a LoRA run's precision, in the precision of `stored_settings`."""
    config = dataclasses.replace(config, precision=stored_settings["precision"])
    facts = model_facts(config, open_model(config, given, torch.device("cpu")), stored_settings)
    return {key: facts[key] for key in (BASE_CHECKSUM, TEXT_CHECKSUMS) if key in facts}


def model_facts(config: TrainConfig, model: Model, stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Descriptions that change when the starting model does. `stored_settings` are those of a resumed run."""
    facts: dict[str, Any] = {"architecture": describe(model)}
    # A checkpoint replaces what is trained, so weights that are drawn anew at each launch may differ.
    if (
        (config.model and not config.starts_anew)
        or config.lora_rank
        or config.has_teacher
        or config.on_own_samples
    ):
        facts[BASE_CHECKSUM] = checksum(model.unet.state_dict())
    facts |= compute_frozen_checksums(model, stored_settings)
    layers = (layer for layer in model.unet.modules() if hasattr(layer, "get_base_layer"))
    if scales := {float(scale) for layer in layers for scale in getattr(layer, "scaling", {}).values()}:
        facts["adapters' scales"] = sorted(scales)
    return facts
