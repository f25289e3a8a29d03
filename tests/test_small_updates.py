"""An update of less than half an ulp keeps its effect in half-precision arithmetic."""

import copy

import pytest
import torch
from diffusers import DDIMScheduler
from safetensors.torch import save_file
from torch import nn

import isofast
from isofast.diffusion import Model, noise
from isofast.diffusion.residuals import mark_small_updates
from isofast.diffusion.unmerged import is_unmerged, set_update
from isofast.metrics import ppl
from tests.support import small_unet


def compute_gain(actual, expected):
    """Return the regression slope of `actual` on `expected`. Unbiased rounding noise averages out."""
    return float((actual.double() * expected).sum() / expected.double().square().sum())


@pytest.mark.parametrize("kernel_size", [(), (3, 3)])
@torch.no_grad()
def test_unmerged_update_survives_the_rounding_of_the_output(kernel_size):
    layer = (nn.Conv2d(8, 32, kernel_size) if kernel_size else nn.Linear(8, 32)).bfloat16()
    adapted = copy.deepcopy(layer)
    set_update(adapted, None, 2e-5 * torch.randn(32, layer.weight[0].numel()))
    reference = copy.deepcopy(adapted)
    reference.update_down.zero_()
    x = torch.randn(2**13, 8, *kernel_size).bfloat16()
    expected = x.flatten(1).float() @ adapted.update_down.flatten(1).float().mT
    change = adapted(x).float() - reference(x).float()
    assert compute_gain(change.flatten(1), expected) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("magnitude", [0, 1e-6, 1e-2])
def test_only_a_small_update_of_half_precision_weights_is_marked(stored_dtype, magnitude):
    layer = nn.Linear(256, 256).to(stored_dtype).float()
    layer.weight.data += magnitude * torch.randn_like(layer.weight)
    mark_small_updates(layer)
    assert hasattr(layer, "has_small_update") == (magnitude == 1e-6 and stored_dtype != torch.float32)


@pytest.fixture
def adapted_models(tmp_path):
    """A base in bfloat16's grid, and the same with an update of conv_out that rounding to it would erase."""
    unet = small_unet().bfloat16().float()
    Model(unet, DDIMScheduler(clip_sample=False, prediction_type="sample")).save(base := tmp_path / "base")
    save_file({"conv_out.diff": unet.conv_out.weight.detach() * 1.5e-3}, file := tmp_path / "a.safetensors")
    return isofast.load(base, "cpu"), isofast.load(base, "cpu", lora=file)


@pytest.mark.parametrize("has_hook", [False, True])
def test_precision_keeps_a_small_update_of_float32_weights(adapted_models, has_hook):
    x, changes = noise(adapted_models[0], 16), {}
    for model in adapted_models if has_hook else ():  # With a hook, the sampler runs the network itself.
        model.unet.register_forward_hook(lambda *_: None)
    for precision in ("fp32", "bf16"):
        base, adapted = (isofast.sample(model, x, 1, precision=precision) for model in adapted_models)
        changes[precision] = adapted - base
    assert compute_gain(changes["bf16"], changes["fp32"]) == pytest.approx(1, abs=0.15)
    assert not any(map(is_unmerged, adapted_models[1].unet.modules()))


@pytest.mark.slow
def test_ppl_in_bf16_keeps_a_small_update_of_float32_weights(adapted_models):
    class PixelDistance(nn.Module):
        label, stand_in = "pixels", False

        def embed(self, images):
            return [images]

        def squared_length(self, layers):
            return layers[0].square().sum((1, 2, 3))

    start, end = noise(adapted_models[0], 32).chunk(2)
    base, adapted = (
        ppl(model, start, end, steps=1, lpips=PixelDistance(), precision="bf16").samples
        for model in adapted_models
    )
    assert float((adapted / base).median()) == pytest.approx(1 + 2 * 1.5e-3, abs=1e-3)
