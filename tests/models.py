"""Tiny models of each supported family, in memory and on disk as their publishers ship them.

All have 8 by 8 latents. The LDMs make 16 by 16 images, the others 8 by 8.
"""

import json

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DDPMScheduler, VQModel

from tests.adm import GuidedUNet
from tests.support import small_unet

FAMILIES = ("ddpm", "vq", "kl", "adm")
ADM = {"image_size": 8, "head_width": 64, "noise_schedule": "linear", "attention_order": "legacy"}


def small_model(family="ddpm", **schedule):
    """An `isofast.Model` of the family "ddpm", "vq" or "kl". `schedule` goes to its scheduler."""
    from isofast.diffusion import Model

    if family == "ddpm":
        return Model(small_unet().eval(), DDIMScheduler(**schedule))
    scale = 1.0 if family == "vq" else 0.5
    return Model(small_unet().eval(), _ldm_scheduler(**schedule), small_autoencoder(family), scale)


def small_autoencoder(family):
    config = {
        "block_out_channels": (8, 8),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "latent_channels": 3,
        "norm_num_groups": 4,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        if family == "kl":
            return AutoencoderKL(**config, scaling_factor=0.5).eval()
        autoencoder = VQModel(**config, num_vq_embeddings=64).eval()
        torch.nn.init.normal_(autoencoder.quantize.embedding.weight)
        return autoencoder


def _ldm_scheduler(**overrides):
    config = {
        "beta_schedule": "scaled_linear",
        "beta_start": 0.0015,
        "beta_end": 0.0195,
        "clip_sample": False,
    }
    return DDIMScheduler(**config | overrides)


def _write_pipeline(folder, pipeline, **parts):
    index = {"_class_name": pipeline}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        index[name] = ["diffusers", type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def edit_json(file, **changes):
    """Change entries of a config file. None removes one."""
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in config.items() if v is not None or k not in changes}))


def write_ddpm(folder, **unet):
    """A DDPMPipeline folder. `unet` goes to `small_unet`."""
    return _write_pipeline(folder, "DDPMPipeline", unet=small_unet(**unet), scheduler=DDPMScheduler())


def write_ldm(folder, family="vq"):
    """An LDMPipeline folder. Like CompVis's, the "vq" one is unscaled and does not say so."""
    parts = {"unet": small_unet(), "scheduler": _ldm_scheduler(), "vqvae": small_autoencoder(family)}
    _write_pipeline(folder, "LDMPipeline", **parts)
    if family == "vq":
        edit_json(folder / "vqvae" / "config.json", scaling_factor=None)
    return folder


def write_adm(file, **architecture):
    """A guided-diffusion checkpoint. With the default architecture, load it with the options `ADM`."""
    torch.save(GuidedUNet(**architecture).state_dict(), file)
    return file


def write_model(family, folder):
    """Write a model of one of `FAMILIES` into `folder`; returns its path and the options for `load`."""
    if family == "adm":
        return write_adm(folder / "adm.pt"), ADM
    return (write_ddpm(folder / family) if family == "ddpm" else write_ldm(folder / family, family)), {}
