"""Between images and a latent model's clean latents, through diffusers' VQ, KL or tiny autoencoder."""

from typing import Any

import torch
from diffusers import VQModel
from torch import Tensor

SHIFTS = ("shift_factor", "latents_mean", "latents_std")


def stated_scale(autoencoder: Any) -> float:
    """The CompVis VQ models are unscaled and say nothing; diffusers fills in Stable Diffusion's 0.18215."""
    filled_in = "scaling_factor" in autoencoder.config.get("_use_default_values", ())
    return 1 if filled_in and isinstance(autoencoder, VQModel) else autoencoder.config.scaling_factor


def encode(autoencoder: Any, images: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    code = autoencoder.encode(images.to(autoencoder.dtype))
    latents = (code.latent_dist.mode() if hasattr(code, "latent_dist") else code.latents).to(dtype)
    if shift := _shift(autoencoder.config, latents):
        latents = (latents - shift[0]) / shift[1]
    return latents * scale


def decode(autoencoder: Any, latents: Tensor, scale: float, quantize: bool) -> Tensor:
    latents = latents / scale
    if shift := _shift(autoencoder.config, latents):
        latents = latents * shift[1] + shift[0]
    latents = latents.to(autoencoder.dtype)
    if not isinstance(autoencoder, VQModel):
        return autoencoder.decode(latents).sample
    if quantize:
        with torch.autocast(latents.device.type, enabled=False):  # it would pick the wrong codes
            latents = autoencoder.quantize(latents)[0]
    return autoencoder.decode(latents, force_not_quantize=True).sample


def _shift(config: Any, like: Tensor) -> tuple[Any, Any] | None:
    """The mean and the deviation that the autoencoder states for its codes."""
    if config.get("latents_mean") and config.get("latents_std"):
        values = torch.tensor([config.latents_mean, config.latents_std], dtype=like.dtype)
        mean, deviation = values.to(like.device, non_blocking=True).view(2, -1, 1, 1)
        return mean, deviation
    return (config.shift_factor, 1) if config.get("shift_factor") else None
