"""SDXL's size conditioning: each training image's original size, its crop's offset and the target size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isofast.diffusion import Model
from isofast.io.data import ImageDataset
from isofast.io.decoding import read_image_and_size
from isofast.training._config import TrainConfig


class SizedCaptions(NamedTuple):
    captions: list[str | None]
    sizes: Tensor  # (len(captions), 6), which a dropped caption keeps


class SizedImages:
    """The items of `images`, each with the six numbers of SDXL's `time_ids`."""

    def __init__(self, images: ImageDataset) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images = self.images
        image, original_size = read_image_and_size(
            images.source(index), images.size, images.channels, images.resize
        )
        offset = compute_crop_offset(original_size, images.size)
        return image, torch.tensor([*original_size, *offset, *images.size], dtype=torch.float32)


def needs_sizes(config: TrainConfig, model: Model, data: Any) -> bool:
    """Images in memory are not resized or cropped, so they keep the model's own size."""
    is_sdxl = model.text is not None and model.text.kind == "StableDiffusionXLPipeline"
    return is_sdxl and isinstance(data, ImageDataset) and not config.is_legacy


def compute_crop_offset(original_size: tuple[int, int], target_size: tuple[int, int]) -> list[int]:
    """Return the (top, left) of the center crop in the resized image, rounded as torchvision rounds it."""
    sides = list(zip(original_size, target_size, strict=True))
    denominator, numerator = max(sides, key=lambda side: side[1] / side[0])
    return [round((original * numerator // denominator - target) / 2) for original, target in sides]
