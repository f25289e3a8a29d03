"""The metrics on conditional, guided, flow and EDM models, on transformers, and on a module of one's own."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isofast
from isofast import metrics
from isofast.diffusion import Model, noise, slerp, trajectory
from isofast.ops.pairs import sphere
from tests.metrics_support import Pixels
from tests.pipelines import FAMILIES, small_pipeline, stock_images
from tests.support import relative_error
from tests.test_conditional import SCHEDULERS, Gaussian, told


class Tokens(Gaussian):
    """With an h of 4 tokens that depends on the label and the timestep."""

    def __init__(self, kind):
        super().__init__(kind)
        self.block = nn.Sequential(nn.Linear(4, 2, dtype=torch.float64), nn.Tanh())

    def forward(self, x, t, labels):
        shifted = x + (0.3 * labels + 0.2 * t.sin()).view(-1, 1, 1, 1)
        self.block(F.pixel_unshuffle(shifted, 2).flatten(2).mT)
        return super().forward(x, t, labels)


def own_model(kind="sit"):
    return Model(Tokens(kind), SCHEDULERS[kind], shape=(1, 4, 4), labels=5, features="block")


@functools.cache
def guided(family):
    return Model.from_pipeline(small_pipeline(family)).given(**told(family), guidance=2)


@pytest.mark.parametrize("family", ["sd1", "flux"])
def test_exact_ppl_is_the_finite_difference_of_the_stock_pipeline(family):
    model, stock, fractions = guided(family), small_pipeline(family), torch.tensor([0.3, 0.6])
    start, end = noise(model, 4).chunk(2)
    exact, difference = (
        metrics.ppl(model, start, end, 2, lpips=Pixels(), fractions=fractions, method=method, batch_size=1)
        for method in ("exact", "difference")
    )
    a, b = (
        stock_images(stock, slerp(start, end, fractions + s), 2, 2, **told(family)) for s in (-5e-4, 5e-4)
    )
    assert relative_error(exact.samples, ((b - a) / 1e-3).square().sum((1, 2, 3))) < 5e-3
    assert relative_error(exact.samples, difference.samples) < 5e-3


def test_mrtl_follows_the_stock_pipelines_tokens():
    model, stock, found = guided("sd3"), small_pipeline("sd3"), []
    start, end = noise(model, 4).chunk(2)
    stock.transformer.transformer_blocks[0].register_forward_hook(lambda _m, _x, h: found.append(h[1][3:]))
    for a, b, prompt in zip(start, end, told("sd3")["prompt"], strict=True):
        stock_images(stock, slerp(a[None], b[None], torch.linspace(0, 1, 3)), 2, 2, [prompt] * 3)
    expected = [((h[1] - h[0]).norm() + (h[2] - h[1]).norm()) / (h[2] - h[0]).norm() for h in found]
    score = metrics.mrtl(model, start, end, 2, 3)
    assert relative_error(score.samples.flatten(), expected) < 1e-5
    assert score.curve.timesteps == pytest.approx(stock.scheduler.timesteps.tolist())


@pytest.mark.parametrize(
    ("kind", "timestep", "reached"), [("sit", None, 0), ("sit", 0.12, 2), ("edm", 1.0, 1)]
)
def test_mcn_pools_tokens_at_the_step_before_its_timestep(kind, timestep, reached):
    model = own_model(kind).given(label=3)
    latents = noise(model, 1)
    x = [point.x for point in trajectory(model, latents)][reached]
    shifted = x + 0.9 + 0.2 * torch.tensor(timestep or 0).sin()

    def pooled(x):
        return model.unet.block(F.unfold(x, 2, stride=2).mT)

    for pool, function in ((1, lambda x: pooled(x).mean(1)), (2, pooled)):
        values = torch.linalg.svdvals(torch.autograd.functional.jacobian(function, shifted).reshape(-1, 16))
        score = metrics.mcn(model, latents, pool=pool, timestep=timestep)
        assert float(score) == pytest.approx(float(values[0] / values[-1]), rel=1e-5)


def test_mcn_pools_a_transformers_tokens_on_their_grid():
    model, found = guided("dit").at([1]), []

    def pooled(x):
        with model.unet.transformer_blocks[0].register_forward_hook(lambda _m, _x, h: found.append(h)):
            model.unet(x, torch.tensor([999]), torch.tensor([1]))
        return found.pop().view(2, 2, 2, 2, -1).mean((1, 3)).flatten()

    x = noise(model, 2)
    values = torch.linalg.svdvals(torch.autograd.functional.jacobian(pooled, x[1:]).flatten(1).double())
    assert relative_error(metrics.vor(guided("dit"), x, pool=2).samples[1].exp(), values) < 1e-4


def test_the_ratio_has_a_probe_for_each_float_timestep(monkeypatch):
    model, seen, probe = own_model("flow").given(label=3), [], sphere.probe
    monkeypatch.setattr(sphere, "probe", lambda *args: seen.append((args[1], u := probe(*args))) or u)
    score = metrics.isometry_ratio(model, x := noise(model, 1), 2)
    assert not torch.equal(seen[0][0], seen[1][0])
    for point, (_, u), trace in zip(trajectory(model, x, 2), seen, score.samples[0, :, 0], strict=True):
        shifted = point.x + 0.9 + 0.2 * torch.tensor(point.timestep).sin()
        _, b = torch.autograd.functional.jvp(
            lambda x: model.unet.block(F.unfold(x, 2, stride=2).mT), shifted, u
        )
        assert float(trace) == pytest.approx(float(b.square().sum()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_ratio_takes_every_family_in_any_batch(family):
    model = guided(family)
    together, apart = (metrics.isometry_ratio(model, noise(model, 2), 1, batch_size=n) for n in (2, 1))
    assert relative_error(together.samples, apart.samples) < 1e-4


METRICS = {
    "ppl": lambda m, x, **o: metrics.ppl(m, x, x.flip(2), 2, lpips=Pixels(), **o),
    "mrtl": lambda m, x, **o: metrics.mrtl(m, x, x.flip(2), 2, 3, **o),
    "ratio": lambda m, x, **o: metrics.isometry_ratio(m, x, 2, **o),
    "vor": lambda m, x, **o: metrics.vor(m, x, timestep=0.06, **o),
    "reconstruction": lambda m, x, **o: metrics.reconstruction(m, x.tanh(), 2, lpips=False, **o),
    "smoothness": lambda m, x, **o: metrics.smoothness(m, x, x.flip(2), 2, 3, lpips=Pixels(), **o),
    "denoising": lambda m, x, **o: metrics.denoising_loss(m, x.tanh(), **o),
}


@pytest.mark.parametrize("metric", METRICS)
def test_a_sample_has_the_label_of_its_number_in_any_batch(metric):
    model = Model(Tokens("sit"), SCHEDULERS["sit"], shape=(1, 12, 12), labels=9, features="block")
    x = 3 * noise(model, 4)
    alone = [METRICS[metric](model.given(label=label), x).samples for label in (8, 0, 4)]
    assert not torch.allclose(alone[0], alone[1])
    for batch_size in (2, 7):
        found = METRICS[metric](model.given(label=[8, 0, 4]), x, batch_size=batch_size)
        torch.testing.assert_close(found.samples, torch.stack([alone[n % 3][n] for n in range(4)]))


def test_fid_and_ls_see_the_samples_of_each_label():
    model = own_model().given(label=[4, 0, 2])
    images = isofast.sample(model, x := noise(model, 40), 2)

    def features(images):
        return images[:, 0, 0, :2] - 0.2

    assert float(metrics.fid(model, x, images, 2, features=features, batch_size=4)) < 1e-9
    separability = metrics.linear_separability(model, x, features, 2, batch_size=4)
    torch.testing.assert_close(separability.samples, features(images))
