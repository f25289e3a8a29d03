"""Writes a model as a folder that stock diffusers opens."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import diffusers
from safetensors.torch import save_file
from torch import nn

from isofast.diffusion.networks import stock_class, unwrapped
from isofast.diffusion.parts import COUNTED_HEADS, assemble, exportable, merged
from isofast.io.files import write_json
from isofast.io.runs import OWN_WEIGHTS
from isofast.schedules import Flow

if TYPE_CHECKING:
    from isofast.diffusion.model import Model


def stated_network(model: "Model") -> Any:
    """The model's network as a config describes it, with its labels and size."""
    network = exportable(model.unet)
    if model.labels is not None:
        network.register_to_config(**model.labels.stated())
    if model.latent_shape != model.network.shape(network):
        _, height, width = model.latent_shape
        if height != width and model.network.part == "transformer":
            raise ValueError(f"a transformer's config holds only a square size, not {height} by {width}")
        network.register_to_config(sample_size=height if height == width else [height, width])
    return network


def write(model: "Model", folder: Path) -> None:
    if stock_class(model.unet) is None:
        weights = unwrapped(merged(model.unet)).state_dict()
        save_file({name: value.contiguous().clone() for name, value in weights.items()}, folder / OWN_WEIGHTS)
        return
    network, name, autoencoder = stated_network(model), model.network.part, model.autoencoder
    if network.config.get("num_heads"):
        network.register_to_config(attention_head_dim=COUNTED_HEADS)
    if autoencoder is not None:
        # The pipelines divide by this entry of the config, whatever the model was trained with.
        config = {**autoencoder.config, "scaling_factor": float(model.latent_scale)}
        autoencoder = assemble(type(autoencoder), config, merged(autoencoder).state_dict())
    if model.text is not None:
        encoders = {
            key: merged(part) for key, part in model.text.parts.items() if isinstance(part, nn.Module)
        }
        model.text.pipeline(model, **{name: network}, **encoders, vae=autoencoder).save_pretrained(folder)
        return

    parts = {name: network, "scheduler": model.scheduler}
    index: dict[str, Any] = {"_class_name": _pipeline(model), "_diffusers_version": diffusers.__version__}
    if name == "transformer":
        parts["vae"] = autoencoder
        index["id2label"] = dict(enumerate(model.labels.names)) if model.labels else None
    elif autoencoder is not None:
        parts["vqvae"] = autoencoder
    for name, part in parts.items():
        index[name] = [None, None] if part is None else ["diffusers", type(part).__name__]
        if part is not None:
            part.save_pretrained(folder / name)
    write_json(folder / "model_index.json", index)


def _pipeline(model: "Model") -> str:
    """The stock class whose loop is right for the model or, where none is, raises on it."""
    if model.network.part == "transformer":
        return "DiTPipeline"
    if model.autoencoder is not None:
        return "LDMPipeline"
    if isinstance(model.schedule, Flow):
        return "DDPMPipeline"
    is_plain = model.labels is None and isinstance(model.scheduler, diffusers.DDIMScheduler)
    return "DDIMPipeline" if is_plain else "ConsistencyModelPipeline"  # takes labels, and scales the input
