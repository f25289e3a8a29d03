"""What two models must share for their denoising losses to compare: the noise levels and the latent space."""

from typing import NamedTuple

import torch
from torch import Tensor

from isofast.diffusion import Model
from isofast.metrics._stream import strict_float32

# Storing Stable Diffusion's autoencoder in bfloat16 changes its latents by 0.2%.
LATENT_TOLERANCE = 5e-3
_PROBE_LATENT_SIZE = 8


class LossDomain(NamedTuple):
    noise_angles: Tensor  # atan2(sigma, alpha) at each training timestep
    probe_latents: Tensor  # of a fixed image, so models that differ only in their decoders compare

    def find_difference(self, other: "LossDomain") -> str | None:
        """Return the name of what differs between the two domains, or None if their losses compare."""
        (angles, latents), (other_angles, other_latents) = self, other
        if angles.shape != other_angles.shape or not torch.allclose(angles, other_angles, atol=1e-3):
            return "noise schedule"
        is_same_shape = latents.shape == other_latents.shape
        if not is_same_shape or (latents - other_latents).norm() > LATENT_TOLERANCE * latents.norm():
            return "autoencoder or latent scale"
        return None


@torch.no_grad()
def compute_loss_domain(model: Model) -> LossDomain:
    mix = model.schedule.mix(model.schedule.table())
    channel_count, height, _ = model.image_shape
    size = _PROBE_LATENT_SIZE * height // model.latent_shape[1]
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(1, channel_count, size, size, generator=generator, dtype=torch.float32, device="cpu")
    with strict_float32(model.device):
        latents = model.encode((2 * image - 1).to(model.device, model.dtype))
    return LossDomain(torch.atan2(mix.sigma, mix.alpha).cpu().double(), latents.cpu().double())
