"""Images as tensors in [-1, 1]."""

from typing import Any

import torch
from torch import Tensor


def as_image(item: Any) -> Tensor:
    """The image of a data set's item, which may be an (image, label) pair."""
    image = item[0] if isinstance(item, tuple | list) else item
    if not isinstance(image, Tensor) or not image.is_floating_point():
        found = image.dtype if isinstance(image, Tensor) else type(image).__name__
        raise ValueError(f"images must be float tensors in [-1, 1], but one is {found}")
    return image.detach()


def check_range(images: Tensor, limit: float = 2.0) -> None:
    """Refuse images on another scale than [-1, 1]. The default leaves room for resampling's overshoot."""
    low, high = map(float, images.detach().aminmax())
    if not -limit <= low <= high <= limit:
        raise ValueError(f"images must be in [-1, 1], but these span {low:.3g} to {high:.3g}")


def psnr(error: Tensor) -> Tensor:
    """Decibels of a mean squared error between images in [-1, 1]. An exact copy gets 120, not infinity."""
    return -10 * (error / 4).clamp_min(1e-12).log10()


def from_uint8(images: Tensor) -> Tensor:
    """Bytes to float32 in [-1, 1]."""
    return images.float() / 127.5 - 1


def to_uint8(images: Tensor) -> Tensor:
    """Values in [-1, 1] to the nearest bytes, in the same layout. Values outside are clipped."""
    return ((images.detach().float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
