"""Files written by release 0.3.0 open, resume and sample as they did in that release.

`release_0_3/` holds the checkpoint of `train_on_pairs(2)` and latents from `invert`.
`expected.safetensors` has that release's weights after `train_on_pairs(4)`, and its images of the latents.
"""

import shutil
from pathlib import Path

import torch
from diffusers import DDIMScheduler
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import isofast
from isofast.diffusion import Labels, Latents, Model
from tests.support import relative_error, small_unet
from tests.training.support import IMAGES, config

DIRECTORY = Path(__file__).with_name("release_0_3")
CHECKPOINT = DIRECTORY / "step-000000002.safetensors"


def train_on_pairs(steps, **options):
    """Two classes and three embeddings, which release 0.3.0 trained without a null label."""
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": False}
    unet = small_unet(
        block_out_channels=(4,), norm_num_groups=1, time_embedding_dim=4, num_class_embeds=3, **blocks
    )
    data = TensorDataset(IMAGES, torch.arange(7) % 2)
    return isofast.train(config(steps=steps, **options), model=Model(unet, DDIMScheduler()), data=data)


def test_checkpoint_resumes_as_it_began(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "train_config.json").write_text("{}")
    shutil.copy(CHECKPOINT, tmp_path / "checkpoints")
    train_on_pairs(3, output=tmp_path, resume=True)
    resumed = train_on_pairs(4, output=tmp_path, resume=True)
    assert resumed.labels == Labels(3)

    stored = load_file(DIRECTORY / "expected.safetensors")
    actual, initial = resumed.unet.state_dict(), isofast.load(CHECKPOINT, "cpu").unet.state_dict()
    expected = [stored[f"unet.{name}"] for name in actual]
    update_size = relative_error([initial[name] for name in actual], expected)
    assert relative_error([*actual.values()], expected) < 0.02 * update_size


def test_latents_sample_the_same_images():
    latents = Latents.load(DIRECTORY / "latents.safetensors")
    model = isofast.load(CHECKPOINT, "cpu").given(**latents.given)
    actual = isofast.sample(model, latents.values, latents.steps)
    assert relative_error(actual, load_file(DIRECTORY / "expected.safetensors")["images"]) < 1e-4
