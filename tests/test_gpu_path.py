"""The loss, the sampler and every metric on a GPU, against the CPU. Convolutions are in TF32, the default."""

import pytest
import torch

import isofast
from isofast import metrics
from isofast.diffusion import noise
from isofast.graphs import WARM_UP_CALLS
from tests.metrics_support import random_alexnet
from tests.models import small_model
from tests.support import TOLERANCE, relative_error, tiny_unet
from tests.test_habits import Net

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tf32")]

TF32 = TOLERANCE[torch.float16]  # whose mantissa it has


def on(device, family="ddpm", tiny=False):
    model = small_model(family)
    if tiny:
        model.unet = tiny_unet().eval()
    model.unet.conv_out.weight.data *= 0.02  # or sampling would be chaotic
    for network in filter(None, (model.unet, model.autoencoder)):
        network.to(device)
    return model


@pytest.mark.parametrize(
    ("dtype", "cuda_graph"), [(None, False), (None, True), (torch.bfloat16, True), (torch.float16, False)]
)
def test_the_loss_and_its_gradient(dtype, cuda_graph):
    x, t, v = torch.randn(3, 3, 8, 8), torch.tensor([900, 100, 600]), torch.randn(1, 3, 191)

    def gradient(device, dtype=None, cuda_graph=False):
        unet = on(device).unet
        iso = isofast.IsometryLoss(unet, cuda_graph=cuda_graph)
        for _ in range(1 + cuda_graph * WARM_UP_CALLS):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                value = iso(x.to(device), t.to(device), probes=v)
        return torch.autograd.grad(value, list(unet.parameters()), materialize_grads=True)

    # A UNet chains some ten ops, each of which may use up its tolerance.
    limit = 10 * (TOLERANCE[dtype] if dtype else TF32)
    assert relative_error(gradient("cuda", dtype, cuda_graph), gradient("cpu")) < limit


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_max_samples_never_waits_and_one_graph_serves_every_gate(cuda_graph):
    unet, gates = (
        on("cuda", tiny=True).unet,
        [[900, 100, 600], [1, 2, 3], [4, 700, 5], [600, 5, 800], [7, 8, 999]],
    )
    x, v, gates = torch.randn(3, 3, 8, 8).cuda(), torch.randn(1, 3, 191).cuda(), torch.tensor(gates).cuda()
    iso, weights, found = (
        isofast.IsometryLoss(unet, max_samples=2, cuda_graph=cuda_graph),
        [*unet.parameters()],
        [],
    )
    try:
        for i, t in enumerate(gates):
            torch.cuda.set_sync_debug_mode("error" if i > WARM_UP_CALLS else "default")
            found.append(torch.autograd.grad(iso(x, t, probes=v), weights, materialize_grads=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not cuda_graph or iso._plans.graph_count == 1
    for t, actual in zip(gates, found, strict=True):
        expected = isofast.IsometryLoss(unet)(x, t, probes=v)
        assert (
            relative_error(actual, torch.autograd.grad(expected, weights, materialize_grads=True)) < 10 * TF32
        )


def test_a_graph_follows_a_number_in_a_cpu_tensor():
    model = Net(lambda net, h: h * net.gain).cuda()
    model.gain, x, v = torch.tensor(1.0), torch.randn(3, 4).cuda(), torch.randn(1, 3, 3).cuda()
    graphed, eager = (isofast.IsometryLoss(model, features=None, cuda_graph=on) for on in (True, False))
    for gain in [1] * (WARM_UP_CALLS + 1) + [3]:
        model.gain.fill_(gain)
        assert relative_error(graphed(x, probes=v), eager(x, probes=v)) < 1e-4


def test_sampling_and_inversion_of_an_ldm():
    def round_trip(model):
        images = isofast.sample(model, 0.3 * noise(model, 2), 20, depth=4, eta=0.5)
        return images, isofast.invert(model, images, 20, depth=2, refine=1)

    for actual, expected in zip(round_trip(on("cuda", "kl")), round_trip(on("cpu", "kl")), strict=True):
        assert actual.is_cuda and relative_error(actual, expected) < 10 * TF32


def colors(images):
    return images.mean((2, 3))


def perceptual(method):
    def score(model, z, lpips):
        return metrics.ppl(model, z[:2], z[2:4], 1, lpips=lpips, method=method)

    return score


METRICS = {
    "isometry_ratio": lambda model, z, _: metrics.isometry_ratio(model, z[:2], 1),
    "mrtl": lambda model, z, _: metrics.mrtl(model, z[:1], z[1:2], 1, 3),
    "mcn": lambda model, z, _: metrics.mcn(model, z[:1], pool=4, batch_size=32),
    "vor": lambda model, z, _: metrics.vor(model, z[:2], pool=8),
    "fid": lambda model, z, _: metrics.fid(model, z[:8], z[8:].tanh(), 1, features=colors, batch_size=64),
    "linear_separability": lambda model, z, _: metrics.linear_separability(
        model, z, colors, 1, side=2, batch_size=64
    ),
    "reconstruction": lambda model, z, lpips: metrics.reconstruction(model, z[:2].tanh(), 2, lpips=lpips),
    "ppl exact": perceptual("exact"),
    "ppl difference": perceptual("difference"),
}


@pytest.mark.parametrize("name", METRICS)
def test_metric(name, tmp_path):
    def score(device):
        model, lpips = on(device, tiny=True), None
        if name.startswith(("ppl", "reconstruction")):
            lpips = metrics.LPIPS(random_alexnet(tmp_path)).to(device)
        return float(METRICS[name](model, noise(model, 64), lpips))

    assert score("cuda") == pytest.approx(score("cpu"), rel=10 * TF32)
