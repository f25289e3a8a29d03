"""mRTL, MCN, VoR and the isometry ratio: known answers, and their literal definitions on a UNet."""

import math

import pytest
import torch
from torch import nn

from isofast import metrics
from isofast.diffusion import noise, slerp, trajectory
from isofast.metrics import _spectrum
from tests.metrics_support import linear, toy_model
from tests.models import small_model
from tests.support import relative_error


def test_an_isometry_has_mcn_one_and_vor_zero():
    model = toy_model(linear([3.0] * 4))
    latents = noise(model, 5)
    assert float(metrics.mcn(model, latents)) == pytest.approx(1, abs=1e-5)
    assert float(metrics.vor(model, latents)) == pytest.approx(0, abs=1e-10)


def test_mcn_of_a_linear_map_is_its_condition_number():
    model = toy_model(linear([1000.0, 7.0, 2.0, 1.0]))
    assert float(metrics.mcn(model, noise(model, 2), batch_size=3)) == pytest.approx(1000, rel=1e-3)


def test_vor_adds_the_variances_of_the_sorted_log_singular_values():
    class Exp(nn.Module):
        def forward(self, x):
            return x.exp()

    model = toy_model(Exp())
    latents = noise(model, 9)
    logs = latents.flatten(1).sort().values
    score = metrics.mcn(model, latents)
    assert float(score["vor"]) == pytest.approx(float(logs.var(0).sum()), rel=1e-5)
    assert float(score) == pytest.approx(float((logs[:, -1] - logs[:, 0]).exp().mean()), rel=1e-5)


@pytest.mark.parametrize(("pool", "timestep", "reached"), [(1, None, 0), (2, 870, 1)])
def test_mcn_matches_a_dense_jacobian(monkeypatch, pool, timestep, reached):
    monkeypatch.setattr(_spectrum, "COLUMNS", 50)
    model = small_model()
    latents = noise(model, 1)
    with torch.no_grad():
        x = [point.x for point in trajectory(model, latents)][reached]
    found = []

    def pooled(x):
        with model.unet.mid_block.register_forward_hook(lambda _m, _x, h: found.append(h)):
            model.unet(x, timestep or 999)
        return nn.functional.avg_pool2d(found.pop(), 4 // pool).flatten()

    values = torch.linalg.svdvals(torch.autograd.functional.jacobian(pooled, x).flatten(1).double())
    score = metrics.mcn(model, latents, pool=pool, timestep=timestep, batch_size=5)
    assert float(score) == pytest.approx(float(values[0] / values[-1]), rel=1e-3)
    assert score.settings == {"samples": 1, "pool": pool, "timestep": timestep or 999}
    assert all(p.grad is None for p in model.unet.parameters())


def test_an_isometry_has_the_arc_over_chord_rtl():
    model = toy_model(linear([2.0] * 4))
    start, end = (nn.functional.normalize(x.flatten(1)).view_as(x) for x in noise(model, 6).chunk(2))
    angles = (start * end).flatten(1).sum(1).double().acos()
    expected = 10 * (angles / 20).sin() / (angles / 2).sin()  # ten equal chords of the arc
    score = metrics.mrtl(model, start, end, steps=4)
    assert relative_error(score.samples, expected[:, None].expand(3, 4)) < 1e-5
    assert score.curve.timesteps == [750, 500, 250, 0]
    assert score.error == pytest.approx(float(expected.std()) / math.sqrt(3), rel=1e-3)
    fine = metrics.mrtl(model, start, end, steps=1, points=200)
    assert float(fine) == pytest.approx(float((angles / 2 / (angles / 2).sin()).mean()), rel=1e-4)


def test_mrtl_matches_diffusers_own_loop():
    model = small_model()
    start, end = noise(model, 2).chunk(2)
    x, expected, found = slerp(start, end, torch.linspace(0, 1, 4)), [], []
    model.scheduler.set_timesteps(3)
    with torch.no_grad(), model.unet.mid_block.register_forward_hook(lambda _m, _x, h: found.append(h)):
        for t in model.scheduler.timesteps:
            x = model.scheduler.step(model.unet(x, t).sample, t, x).prev_sample
            h = found.pop()
            expected.append(sum((h[i + 1] - h[i]).norm() for i in range(3)) / (h[3] - h[0]).norm())
    assert relative_error(metrics.mrtl(model, start, end, 3, 4).samples, expected) < 1e-4


def test_the_ratio_of_an_isometry_is_one_over_the_spheres_dimension():
    model = toy_model(linear([5.0] * 16), shape=(1, 4, 4))
    score = metrics.isometry_ratio(model, metrics.Noise(model, 300), steps=2, batch_size=300)
    assert abs(score.value - 1 / 15) < 3 * score.error < 0.1 / 15
    assert len(score.curve.values) == 2


@pytest.mark.parametrize("metric", ["mrtl", "isometry_ratio", "mcn"])
def test_scores_ignore_batch_size_dropout_and_grad_mode(metric):
    model = small_model()
    for module in model.unet.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.5
    lazy = [metrics.Noise(model, 3, seed=1, start=3 * i) for i in range(2 if metric == "mrtl" else 1)]
    settings = {"mrtl": {"steps": 2, "points": 3}, "isometry_ratio": {"steps": 2}, "mcn": {}}[metric]
    expected = getattr(metrics, metric)(model, *(x[:] for x in lazy), **settings)
    model.unet.train()
    with torch.inference_mode():
        actual = getattr(metrics, metric)(model, *lazy, batch_size=2, **settings)
    assert relative_error(actual.samples, expected.samples) < 1e-3
    assert model.unet.training


def test_bad_arguments_are_named(monkeypatch):
    model = toy_model()
    x = noise(model, 3)
    for message, call in {
        "pair up": lambda: metrics.mrtl(model, x, x[:2]),
        "distinct ends": lambda: metrics.mrtl(model, x, x),
        "points": lambda: metrics.mrtl(model, x, -x, points=2),
        "shape": lambda: metrics.mcn(model, x[:, :, :1]),
        "pool must be at most 1": lambda: metrics.mcn(model, x, pool=2),
        "timestep": lambda: metrics.mcn(model, x, timestep=1000),
        "VoR": lambda: metrics.vor(model, x[:1]),
        "number of samples": lambda: metrics.isometry_ratio(model, x[:0]),
        "batch_size": lambda: metrics.mcn(model, x, batch_size=0),
        "singular": lambda: metrics.mcn(toy_model(nn.ReLU()), -x.abs()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(FloatingPointError, match="mRTL"):
        metrics.mrtl(model, x, x * math.nan, steps=1)
    monkeypatch.setattr(_spectrum, "MAX_ENTRIES", 15)
    with pytest.raises(ValueError, match="limit"):
        metrics.mcn(model, x)
