"""A small UNet and noised synthetic images, so that the trainer examples run anywhere in seconds."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from torch.utils.data import DataLoader, TensorDataset


def make_unet() -> UNet2DModel:
    return UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )


def make_batches(steps: int, batch_size: int = 8) -> DataLoader:
    """Batches of (x_t, t, noise)."""
    count = steps * batch_size
    images = F.interpolate(torch.rand(count, 3, 3, 3) * 2 - 1, size=16, mode="bilinear")
    noise, t = torch.randn_like(images), torch.randint(1000, (count,))
    return DataLoader(TensorDataset(DDPMScheduler().add_noise(images, noise, t), t, noise), batch_size)
