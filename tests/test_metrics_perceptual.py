"""LPIPS and its weights, PPL, and reconstruction."""

import copy
import os
import sys
import warnings
from pathlib import Path

import lpips as reference
import pytest
import torch
from safetensors.torch import load_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import isofast
from isofast import metrics
from isofast.diffusion import noise, slerp
from isofast.metrics import _ppl
from tests.metrics_support import Pixels, offline, random_alexnet, toy_model  # noqa: F401
from tests.models import small_model
from tests.support import relative_error


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return random_alexnet(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def lpips(weights):
    return metrics.LPIPS(weights)


def test_lpips_equals_the_packages(weights, lpips):
    with warnings.catch_warnings(action="ignore"):
        theirs = reference.LPIPS(pretrained=False, pnet_rand=True, verbose=False)
    # The package cannot open its own calibration file with torch's default `weights_only`.
    calibration_path = Path(reference.__file__).parent / "weights/v0.1/alex.pth"
    theirs.load_state_dict(torch.load(calibration_path, "cpu", weights_only=False), strict=False)
    state = load_file(weights)
    theirs.net.load_state_dict({k: state["features." + k.partition(".")[2]] for k in theirs.net.state_dict()})
    a, b = torch.rand(2, 3, 3, 40, 64) * 2 - 1
    assert relative_error(lpips(a, b), theirs(a, b)) < 1e-5
    gray = a[:, :1], b[:, :1]
    assert relative_error(lpips(*gray), theirs(*(x.expand_as(a) for x in gray))) < 1e-5
    assert "alexnet.safetensors" in lpips.stand_in


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize(
    ("network", "flag"), [("LPIPS", "--lpips-weights"), ("Inception", "--inception-weights")]
)
def test_bad_weights_never_give_a_network(tmp_path, weights, network, flag):
    build, file = getattr(metrics, network), tmp_path / "weights.pth"
    for source in (None, file):
        with pytest.raises(OSError, match=f"Download https://.* {flag}"):
            build(source)
    short = load_file(weights)
    del short["features.10.bias"]
    for content in (short, {}, {"a": torch.ones(1)}, [1], {"a": Payload(tmp_path / "ran")}):
        torch.save(content, file)
        with pytest.raises(ValueError, match="weights.pth"):
            build(file)
    for text in (b"", b"<html>Not found</html>", b"hello"):
        file.write_bytes(text)
        with pytest.raises(ValueError, match="plain tensors"):
            build(file)
    assert not (tmp_path / "ran").exists()


def test_the_default_download_is_no_stand_in(monkeypatch, weights):
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda _url, to, *_, **__: torch.save(load_file(weights), to)
    )
    assert metrics.LPIPS().stand_in is None


def test_a_missing_library_names_the_extra(monkeypatch, weights):
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(ImportError, match=r"\.\[eval\]"):
        metrics.LPIPS(weights)


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), ("difference", 5e-3)])
def test_ppl_of_the_identity_is_the_squared_arc_length(method, tolerance):
    model = toy_model(beta_start=1e-12, beta_end=1e-12)
    model.scheduler.alphas_cumprod = torch.full((1000,), 0.25)  # so that an image is twice its latent
    start, end = (
        0.4 * torch.nn.functional.normalize(x.flatten(1)).view_as(x) for x in noise(model, 8).chunk(2)
    )
    angles = ((start * end).flatten(1).sum(1) / 0.16).acos()
    score = metrics.ppl(model, start, end, 2, lpips=Pixels(), method=method)
    assert relative_error(score.samples, (0.8 * angles) ** 2) < tolerance


@pytest.mark.parametrize("family", ["ddpm", "vq", "kl"])
def test_exact_ppl_is_the_limit_of_the_difference_on_stock_modules(lpips, family):
    model = small_model(family)
    start, end = noise(model, 4).chunk(2)
    fractions = torch.tensor([0.2, 0.7], dtype=torch.float64)
    score = metrics.ppl(model, start, end, 3, lpips=lpips, fractions=fractions)

    wide, network = copy.deepcopy(model), copy.deepcopy(lpips).double()
    wide.unet.double()
    x = torch.cat([slerp(start.double(), end.double(), fractions + shift) for shift in (0, 1e-8)])
    wide.scheduler.set_timesteps(3)
    with torch.no_grad():
        for t in wide.scheduler.timesteps:
            x = wide.scheduler.step(wide.unet(x, t).sample, t, x).prev_sample
        if wide.autoencoder is not None:
            options = {"force_not_quantize": True} if family == "vq" else {}
            x = wide.autoencoder.double().decode(x / wide.latent_scale, **options).sample
    assert relative_error(score.samples, network(*x.clamp(-1, 1).chunk(2)) / 1e-16) < 2e-3
    assert ("quantiser" in score.settings) == (family == "vq")


@pytest.mark.parametrize("method", ["exact", "difference"])
def test_ppl_is_strict_float32_whatever_surrounds_it(monkeypatch, lpips, method):
    model, seen = small_model("kl"), []
    start, end = noise(model, 4).chunk(2)
    expected = metrics.ppl(model, start, end, 2, lpips=lpips, method=method)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model.unet.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    with torch.autocast("cpu", torch.bfloat16):
        actual = metrics.ppl(model, start, end, 2, lpips=lpips, method=method)
    assert torch.equal(actual.samples, expected.samples)
    assert set(seen) == {"ieee"} and torch.backends.cudnn.allow_tf32


def test_the_difference_is_refused_in_half_precision(lpips):
    model = small_model()
    start, end = noise(model, 2).chunk(2)
    with pytest.raises(ValueError, match="rounding"):
        metrics.ppl(model, start, end, lpips=lpips, method="difference", precision="bf16")
    model.unet.bfloat16()
    with pytest.raises(ValueError, match="rounding"):
        metrics.ppl(model, start, end, lpips=lpips, method="difference")


def test_dead_features_have_no_tangent(lpips):
    model, dead = toy_model(), copy.deepcopy(lpips)
    dead.trunk.slice5[0].bias -= 1e6
    start, end = (0.3 * noise(model, 4)).chunk(2)
    assert 0 < float(metrics.ppl(model, start, end, 1, lpips=dead)) < float("inf")


def test_ppl_drops_the_outer_percentiles():
    samples = torch.arange(301.0).double()
    samples[-1] = 1e9
    value, influence = _ppl._trimmed_mean(samples)
    assert value == 150 and influence.max() < 310


def test_reconstruction_matches_scikit_image(lpips):
    model = small_model("kl")
    images = torch.rand(3, *model.image_shape) * 2 - 1
    score = metrics.reconstruction(model, images, 2, lpips=lpips, batch_size=2)
    rebuilt = isofast.sample(model, isofast.invert(model, images, 2), 2, clip=False)
    assert float(score) == pytest.approx(float((rebuilt - images).square().mean()), rel=1e-4)
    assert float(score["LPIPS"]) == pytest.approx(float(lpips(rebuilt, images).mean()), rel=1e-3)
    pairs = list(zip(((images + 1) / 2).numpy(), ((rebuilt + 1) / 2).numpy(), strict=True))
    psnr = [peak_signal_noise_ratio(a, b, data_range=1) for a, b in pairs]
    assert score["PSNR"].samples.tolist() == pytest.approx(psnr, rel=1e-4)
    # torchmetrics reflects the border and keeps it; scikit-image crops it.
    window = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    padded = [
        [torch.nn.functional.pad(torch.tensor(x), (5,) * 4, "reflect").numpy() for x in p] for p in pairs
    ]
    ssim = [structural_similarity(a, b, **window) for a, b in padded]
    assert score["SSIM"].samples.tolist() == pytest.approx(ssim, abs=1e-4)


def test_an_invertible_model_reconstructs_perfectly():
    model = toy_model(shape=(1, 8, 8))
    images = torch.rand(2, 1, 8, 8) * 2 - 1
    score = metrics.reconstruction(model, images, 3, lpips=False)
    assert float(score) < 1e-12 and float(score["PSNR"]) > 110
    assert float(score["SSIM"]) == pytest.approx(1, abs=1e-5)
    with pytest.raises(ValueError, match=r"\[-1, 1\]"):
        metrics.reconstruction(model, images * 255, lpips=False)


@pytest.mark.slow
@pytest.mark.pretrained
def test_exact_ppl_on_the_cifar_ddpm(lpips):
    model = isofast.load("google/ddpm-cifar10-32")
    start, end = noise(model, 4).chunk(2)

    def measure(**how):
        return float(metrics.ppl(model, start, end, 5, lpips=lpips, **how))

    difference = measure(method="difference")
    assert measure() == pytest.approx(difference, rel=0.02)
    assert measure(precision="bf16") == pytest.approx(difference, rel=0.1)
