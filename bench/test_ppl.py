"""Exact PPL beside the published finite difference on stock diffusers in float32. Weights are random."""

import pytest
import torch
from diffusers import DDIMScheduler

import isofast
from bench.harness import DEVICE, ON_GPU, TINY, build
from isofast import metrics
from isofast.diffusion import noise, slerp
from isofast.metrics._ppl import EPSILON
from isofast.metrics._stream import strict_float32
from tests.metrics_support import random_alexnet

STEPS = 1 if TINY else 20 if ON_GPU else 4
WORKLOADS = [pytest.param("cifar", 128 if ON_GPU else 4, marks=pytest.mark.headline)]
WORKLOADS += [("ddpm256", 8)] * ON_GPU


def stock(model, lpips, start, end, fractions):
    """Both ends of the difference go through diffusers' own loop in one batch."""
    x = torch.cat([slerp(start, end, fractions + shift) for shift in (0, EPSILON)])
    model.scheduler.set_timesteps(STEPS)
    with torch.no_grad(), strict_float32(DEVICE):
        for t in model.scheduler.timesteps:
            x = model.scheduler.step(model.unet(x, t).sample, t, x).prev_sample
        return lpips(*x.clamp(-1, 1).chunk(2)).cpu() / EPSILON**2


@pytest.mark.parametrize("form", ["stock difference fp32", "difference fp32", "exact fp32", "exact bf16"])
@pytest.mark.parametrize(("name", "pairs"), WORKLOADS)
def test_ppl(measure, tmp_path, name, pairs, form):
    model = isofast.Model(build(name).eval(), DDIMScheduler())
    lpips = metrics.LPIPS(random_alexnet(tmp_path)).to(DEVICE)
    start, end = noise(model, 2 * pairs).chunk(2)
    fractions = torch.linspace(0.1, 0.9, pairs, dtype=torch.float64)
    *_, method, precision = form.split()

    def ours():
        how = {"method": method, "precision": precision, "fractions": fractions, "batch_size": pairs}
        return metrics.ppl(model, start, end, STEPS, lpips=lpips, **how).samples

    def theirs():
        return stock(model, lpips, start, end, fractions)

    run = theirs
    if not form.startswith("stock"):
        run, agreement = ours, float((ours() / theirs()).median())
        assert agreement == pytest.approx(1, rel=0.1 if precision == "bf16" else 0.02)
    measure(run, f"PPL {name} x{pairs}", rounds=3, warmup=1, form=form, pairs=pairs, steps=STEPS)
