"""The training loss on held-out images, on noise and timesteps that every model shares."""

from typing import Any, Unpack

import torch
from torch import Tensor

from isofast.diffusion import Model, check_batch, evaluating, gaussian
from isofast.io.unreadable import ImageReader
from isofast.metrics._loss_domain import compute_loss_domain
from isofast.metrics._score import Score
from isofast.metrics._stream import Options, per_sample, readable, strict_float32, take_images, take_latents
from isofast.schedules import Mix

LEVELS = 8  # of noise, for each image


def denoising_loss(
    model: Model, images: Any, *, seed: int = 0, encoded: bool = False, **options: Unpack[Options]
) -> Score:
    """The mean squared error of the predicted clean image plus that of the predicted noise, unguided.

    Each image is noised once in each eighth of the training timesteps, and together they cover these evenly.
    With `encoded`, `images` is a tensor of clean latents. `score["loss at chance"]` is the loss of the best
    denoiser that knows only the mean and the variance of each image's channels.
    """
    if encoded and not isinstance(images, Tensor):
        raise ValueError(f"encoded=True needs a tensor of latents, not a {type(images).__name__}")
    model, count, reader = model.unguided(), len(images), ImageReader(images)
    schedule, table = model.schedule, model.schedule.table()

    def measure(rows: slice) -> Tensor:
        clean = take_latents(model, images, rows) if encoded else take_images(images, rows, reader)
        if not (numbers := readable(rows, reader)):
            return torch.empty(0, 2, LEVELS)
        if not encoded:
            check_batch(clean, "images", model.image_shape)
            clean = model.encode(clean.to(model.device, model.dtype))
        told, losses = model.at(numbers), []
        for level in range(LEVELS):
            places = [(2 * (level * count + n) + 1) * len(table) // (2 * LEVELS * count) for n in numbers]
            t = table[places].to(model.device)
            mix = schedule.mix(t, model.dtype)
            noise = torch.cat([gaussian(model, (1, *clean.shape[1:]), seed, n, 1 + level) for n in numbers])
            x, target = mix.diffuse(clean, noise)
            error = (told.predict(x, t) - target).square().mean((1, 2, 3))
            losses.append(torch.stack([error, _at_chance(mix, clean)], dim=1) * mix.weight()[:, None])
        return torch.stack(losses, dim=2)

    with evaluating(model.unet), strict_float32(model.device):
        loss, chance = per_sample(measure, count, "denoising loss", options).unbind(1)
    if not len(loss):
        raise OSError("none of the images is readable")
    settings, domain = {"images": len(loss), "noise levels": LEVELS}, compute_loss_domain(model)
    other = Score("loss at chance", float(chance.mean()), chance.mean(1), chance, settings, domain=domain)
    return Score(
        "denoising loss", float(loss.mean()), loss.mean(1), loss, settings, others=(other,), domain=domain
    )


def _at_chance(mix: Mix, clean: Tensor) -> Tensor:
    """The variance of the target given x, if each channel were white Gaussian noise."""
    alpha, sigma, a, b = (value[:, None] for value in mix)
    variance = clean.var((2, 3), correction=0).clamp_min(1e-12)
    return ((a * sigma - b * alpha) ** 2 * variance / (alpha**2 * variance + sigma**2)).mean(1)
