"""Perceptual path length: the squared speed, in LPIPS, of the image along a slerp between two latents."""

import contextlib
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from isofast._torch import load_jvp_decompositions
from isofast.diffusion import DTYPES, Model, slerp, trajectory
from isofast.diffusion.residuals import attach_residuals
from isofast.metrics._lpips import LPIPS
from isofast.metrics._score import Score
from isofast.metrics._stream import (
    Inputs,
    Options,
    device_of,
    for_rows,
    per_sample,
    same_length,
    strict_float32,
    take_latents,
)
from isofast.patching import second_order

EPSILON = 1e-4
METHODS = ("exact", "difference")


def ppl(
    model: Model,
    start: Inputs,
    end: Inputs,
    steps: int = 100,
    *,
    lpips: LPIPS | None = None,
    method: str = "exact",
    precision: str = "fp32",
    fractions: Tensor | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Score:
    """The mean over pairs of LPIPS(image at f, image at f + ε) / ε², within the 1st to 99th percentile.

    `method="difference"` is that formula at ε = 1e-4. `"exact"` is its limit, from one forward-mode pass,
    and may run at `precision="bf16"`. "fp32" is strict, whatever autocast and TF32 settings surround the
    call. Each pair's f is given in `fractions`, or is uniform and depends on `seed` and the pair's number.
    """
    count = same_length(start, end)
    check_method(method, precision)
    networks = [net for net in (model.unet, model.autoencoder) if net is not None]
    if method == "difference" and any(next(net.parameters()).element_size() < 4 for net in networks):
        raise ValueError(
            "the finite difference needs float32 weights: in half precision it measures rounding"
        )
    if fractions is None:
        fractions = torch.from_numpy(np.random.default_rng(seed).random(count))
    if fractions.shape != (count,):
        raise ValueError(f"{count} pairs need {count} fractions, not shape {tuple(fractions.shape)}")
    lpips = lpips or LPIPS().to(model.device)
    velocity = _exact if method == "exact" else _difference

    def measure(rows: slice) -> Tensor:
        def embedding(fraction: Tensor) -> list[Tensor]:
            latents = slerp(take_latents(model, start, rows), take_latents(model, end, rows), fraction)
            with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
                images = _render(for_rows(model, rows), latents, steps)
            return lpips.embed(images.to(device_of(lpips, images.device)))

        fraction = fractions[rows].to(model.device, torch.float64, copy=True)  # never an inference tensor
        return lpips.squared_length(velocity(embedding, fraction))

    with strict_float32(model.device), attach_residuals(model.unet, DTYPES[precision]):
        samples = per_sample(measure, count, "PPL", options)
    settings = {
        "pairs": count,
        "steps": steps,
        "method": method,
        "precision": precision,
        "network": lpips.label,
    }
    if hasattr(model.autoencoder, "quantize"):
        settings["quantiser"] = "skipped"
    return Score("PPL", *_trimmed_mean(samples), samples, settings, lpips.stand_in)


def check_method(method: str, precision: str) -> None:
    if method not in METHODS or precision not in ("fp32", "bf16"):
        raise ValueError(
            f"PPL is 'exact' or 'difference', in 'fp32' or 'bf16', not {method!r} in {precision!r}"
        )
    if method == "difference" and precision != "fp32":
        raise ValueError("the finite difference measures rounding in bf16: use fp32, or the exact method")


def _exact(embedding: Any, fraction: Tensor) -> list[Tensor]:
    load_jvp_decompositions()
    with forward_ad.dual_level():
        layers = embedding(forward_ad.make_dual(fraction, torch.ones_like(fraction)))
        tangents = [forward_ad.unpack_dual(layer).tangent for layer in layers]
    if any(tangent is None for tangent in tangents):
        raise ValueError("the tangent was lost on the way to the image: use method='difference'")
    return tangents  # type: ignore[return-value]


def _difference(embedding: Any, fraction: Tensor) -> list[Tensor]:
    return [
        (b - a) / EPSILON for a, b in zip(embedding(fraction), embedding(fraction + EPSILON), strict=True)
    ]


def _render(model: Model, latents: Tensor, steps: int) -> Tensor:
    """`sample`, differentiably and without a VQ codebook.

    Through a codebook the image is a staircase: its slope is zero, and a finite difference either sees no
    step or divides a whole one by ε².
    """
    with second_order(model.unet):
        for point in trajectory(model, latents, steps):
            latents = point.next
    with contextlib.nullcontext() if model.autoencoder is None else second_order(model.autoencoder):
        return model.decode(latents, quantize=False).clamp(-1, 1)


def _trimmed_mean(samples: Tensor) -> tuple[float, Tensor]:
    """StyleGAN's mean between two percentiles, and its influence: the winsorised values, rescaled."""
    low, high = samples.quantile(0.01, interpolation="lower"), samples.quantile(0.99, interpolation="higher")
    kept = samples[(samples >= low) & (samples <= high)]
    return float(kept.mean()), samples.clamp(low, high) * len(samples) / len(kept)
