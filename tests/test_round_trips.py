"""By default, sampling undoes inversion and starts from pure noise. Stored latents keep their meaning."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import isofast
from isofast._unpickling import MARK_ATTRIBUTE, install_mark_setter
from isofast.diffusion import Latents, invert, sample, timesteps, trajectory
from isofast.diffusion.inverted import Inverted, StridedInverted
from tests.metrics_support import toy_model
from tests.models import small_model
from tests.support import relative_error


@pytest.fixture(scope="module")
def inverted():
    model, images = small_model(), torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    model.unet.conv_out.weight.data *= 0.02
    return model, images, invert(model, images, 4, refine=5)


def test_sampling_undoes_inversion(inverted, tmp_path):
    model, images, found = inverted
    Latents(found, 4).save(tmp_path / "z.safetensors")
    forms = [
        found,
        copy.deepcopy(found).double().cpu(),
        torch.cat(found.split(1)),
        torch.stack([found[0], found[1]]) + 0,
        Latents.load(tmp_path / "z.safetensors").values,
    ]
    results = [sample(model, latents, 4) for latents in forms]
    results += [
        isofast.interpolate(model, found[:1], found[1:], 2, steps=4)[0],
        torch.cat([isofast.edit(model, x, torch.ones(3, 8, 8), [0], steps=4) for x in found]),
        list(trajectory(model, found, 4))[-1].next,
    ]
    assert all(type(again) is torch.Tensor and relative_error(again, images) < 1e-3 for again in results)
    unclipped, clipped = (sample(model, found, 4, clip=clip) for clip in (False, True))
    assert (
        max(relative_error(again, unclipped) for again in results) < relative_error(clipped, unclipped) / 10
    )


@pytest.mark.parametrize("mark", [Inverted, StridedInverted])
def test_mark_survives_serialization(inverted, mark):
    model, _, latents = inverted
    latents = latents.as_subclass(mark)
    torch.save({"latents": latents}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["latents"]
    loaded_before_import = torch.from_numpy(latents.numpy())
    vars(loaded_before_import)[MARK_ATTRIBUTE] = mark.__name__
    view = loaded_before_import[:2]
    install_mark_setter()
    expected = sample(model, latents[:1], 4)
    for restored in (loaded, pickle.loads(pickle.dumps(latents)), loaded_before_import, view):
        assert torch.equal(sample(model, restored.double().float()[:1], 4), expected)
    assert type(loaded) is mark and b"isofast.diffusion" not in file.getvalue()


@pytest.mark.slow
def test_copy_keeps_the_mark_before_the_sampler_is_imported(tmp_path):
    torch.save(torch.randn(1, 3, 8, 8).as_subclass(Inverted), path := tmp_path / "latents.pt")
    program = "import sys, isofast, torch; print(type(torch.load(sys.argv[1]).double()).__name__)"
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "Inverted"


def test_inverted_latents_are_ordinary_tensors(inverted):
    model, _, found = inverted
    assert f"{found.mean():.1f}" and type(model.unet.conv_in(found)) is torch.Tensor
    torch.save(found, file := io.BytesIO())
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    stock = torch.from_numpy(found.numpy())

    def gradients(x):
        x, generator = x.clone().requires_grad_(), torch.Generator().manual_seed(0)
        loss = isofast.IsometryLoss(model.unet)(x, torch.full((2,), 900), generator=generator)
        return torch.autograd.grad(loss + model.unet(x, 5).sample.mean(), [x, model.unet.conv_in.weight])

    assert relative_error(gradients(found), gradients(stock)) < 1e-5


@given(st.integers(1, 1000), st.sampled_from(["leading", "trailing", "linspace"]))
def test_timesteps_are_the_schedulers_unless_those_fall_short(steps, spacing):
    stock, model = DDIMScheduler(timestep_spacing=spacing), toy_model(timestep_spacing=spacing)
    stock.set_timesteps(steps)
    times = timesteps(model, steps)
    assert steps == 1 or times[0] >= 1000 - 1000 / steps - max(50, 1000 / steps)
    assert times == stock.timesteps[:steps].tolist() or stock.timesteps[0] < 950


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
@pytest.mark.parametrize("steps", [150, 600])
def test_many_steps_descend_all_the_way(spacing, steps):
    """With no noise predicted, the steps' ratios of signal multiply to 1 / α at the first."""
    model = toy_model(beta_start=1e-4, beta_end=0.02, timestep_spacing=spacing)
    first, x = timesteps(model, steps)[0], torch.full((1, 1, 2, 2), 1e-3)
    assert first > 990
    assert relative_error(sample(model, x, steps), x / model.scheduler.alphas_cumprod[first].sqrt()) < 1e-4


def test_latents_of_release_0_1_0_keep_their_timesteps(tmp_path):
    model, x = toy_model(beta_start=1e-4, beta_end=0.02), torch.full((1, 1, 2, 2), 0.1)
    metadata = {"format": "isofast-latents", "version": "1", "steps": "600", "depth": "600", "clip": "false"}
    save_file({"latents": x}, tmp_path / "old.safetensors", metadata)
    Latents.load(tmp_path / "old.safetensors").save(tmp_path / "again.safetensors")
    for name in ("old", "again"):
        saved = Latents.load(tmp_path / f"{name}.safetensors")
        images = sample(model, saved.values, **saved.sampling)
        assert relative_error(images, x / model.scheduler.alphas_cumprod[599].sqrt()) < 1e-4


def test_the_mark_follows_keywords_but_not_fresh_noise(inverted):
    model, _, found = inverted
    assert torch.equal(sample(model, torch.cat(tensors=[found]), 4), sample(model, found, 4))
    assert type(torch.randn_like(found)) is torch.Tensor


@pytest.mark.parametrize("kind", ["epsilon", "sample", "v_prediction"])
def test_betas_may_start_at_zero(kind):
    model, latents = small_model(beta_start=0, prediction_type=kind), torch.randn(1, 3, 8, 8)
    assert torch.equal(sample(model, latents, 4, depth=1, eta=1), latents.clamp(-1, 1))
