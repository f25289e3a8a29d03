"""Seeded latents, and paths between latents."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from isofast.diffusion.inverted import marked_like, plain
from isofast.diffusion.model import Model


def noise(model: Model, count: int, seed: int = 0, start: int = 0) -> Tensor:
    """Gaussian latents number `start` to `start + count - 1`. Each depends on `seed` and its number alone."""
    return gaussian(model, (count, *model.latent_shape), seed, start, stream=0)


def gaussian(model: Model, shape: tuple[int, ...], seed: int, start: int, stream: int) -> Tensor:
    """One independent draw per (seed, sample number, stream), the same on every device."""
    if min(shape[0], seed, start) < 0:
        raise ValueError(f"count, seed and start must not be negative: got {shape[0]}, {seed} and {start}")
    # Pinned, the copy does not wait for the GPU.
    values = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=model.device.type == "cuda")
    for number, row in enumerate(values.numpy(), start):
        # torch's CPU generator keeps 32 bits of its seed, too few to keep 50,000 samples distinct.
        key = np.random.SeedSequence(seed, spawn_key=(number, stream))
        np.random.default_rng(key).standard_normal(dtype=np.float32, out=row)
    return values.to(model.device, non_blocking=True).to(model.dtype)


def lerp(a: Tensor, b: Tensor, fraction: float | Tensor) -> Tensor:
    """The straight line from each sample of `a` to that of `b`. Arguments are as for `slerp`."""
    start, end, weight = _rows(a, b, fraction)
    return _shaped(start + weight * (end - start), a, b)


def slerp(a: Tensor, b: Tensor, fraction: float | Tensor) -> Tensor:
    """Turn each sample of `a` towards that of `b` at a constant rate, while its norm changes linearly.

    `fraction` is a number or one per sample, and may carry a forward-mode tangent. A batch of one is
    broadcast. Opposite samples are joined by one fixed half circle.
    """
    start, end, weight = _rows(a, b, fraction)
    first, last = torch.broadcast_tensors(F.normalize(start), F.normalize(end))
    cosine = (first * last).sum(1, keepdim=True)
    across = last - cosine * first
    sine = across.norm(dim=1, keepdim=True)
    # The axis furthest from `first` serves where the two samples do not span a plane.
    axis = torch.zeros_like(first).scatter(1, first.abs().argmin(1, keepdim=True), 1.0)
    across = torch.where(sine > 1e-10, across, axis - (axis * first).sum(1, keepdim=True) * first)
    angle = weight * torch.atan2(sine, cosine)
    radius = (1 - weight) * start.norm(dim=1, keepdim=True) + weight * end.norm(dim=1, keepdim=True)
    return _shaped(radius * (angle.cos() * first + angle.sin() * F.normalize(across)), a, b)


def _shaped(rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return marked_like(rows.to(a.dtype).view(-1, *a.shape[1:]), a, b)


def _rows(a: Tensor, b: Tensor, fraction: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices in float64, because finite differences along the path magnify rounding."""
    if not isinstance(fraction, Tensor):
        fraction = torch.full((1,), fraction, dtype=torch.float64, device=a.device)
    weight = fraction.to(a.device, torch.float64).reshape(-1, 1)
    if a.ndim < 2 or a.shape[1:] != b.shape[1:] or len({len(a), len(b), len(weight)} - {1}) > 1:
        raise ValueError(
            "interpolation needs two batches of one shape, and one fraction or one per sample: got "
            f"{tuple(a.shape)}, {tuple(b.shape)} and {len(weight)} fractions"
        )
    return plain(a).flatten(1).double(), plain(b).flatten(1).double(), weight
