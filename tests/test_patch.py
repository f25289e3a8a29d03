"""`patch` changes nothing but speed, and the supported models stay on the tuned path."""

import copy
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench.harness import CONFIGS, build
from isofast import IsometryLoss, patch
from isofast.patching import encode, fusing
from isofast.patching._blocks import parts
from tests.oracle import gradients
from tests.support import DEVICE, relative_error, small_unet

UNETS = [name for name in CONFIGS if name not in ("tiny", "dit", "dit-xl", "flux")]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(parts, "_CPU_ELEMENTS", 0)
    monkeypatch.setattr(parts, "_GPU_ELEMENTS", 0)


def narrow(name):
    """A workload with its own blocks, but few channels and pixels."""
    levels = len(CONFIGS[name].get("block_out_channels", range(4)))
    unet = build(name, block_out_channels=(32,) + (64,) * (levels - 1), layers_per_block=1)
    x = torch.randn(2, unet.config.in_channels, 2**levels, 2**levels, device=DEVICE)
    text = (torch.randn(2, 5, 768, device=DEVICE),) if name == "sd15" else ()
    return unet, (x, torch.tensor([600, 900], device=DEVICE), *text)


@pytest.mark.parametrize("name", UNETS)
def test_patch_keeps_outputs_gradients_and_state(name):
    stock, args = narrow(name)
    fused = patch(patch(copy.deepcopy(stock)))
    outputs = [unet(*args).sample for unet in (fused, stock)]
    assert outputs[0].is_contiguous() and relative_error(*outputs) < 1e-5
    assert (
        relative_error(gradients(outputs[0].sin().sum(), fused), gradients(outputs[1].sin().sum(), stock))
        < 1e-4
    )
    for (key, a), (other, b) in zip(fused.state_dict().items(), stock.state_dict().items(), strict=True):
        assert key == other and torch.equal(a, b) and a.stride() == b.stride()


def test_a_patched_model_copies_saves_and_checkpoints(tmp_path):
    unet, x = patch(small_unet()), torch.randn(65, 3, 4, 6)
    expected = small_unet()(x, 5).sample
    unet.save_pretrained(tmp_path)
    for other in copy.deepcopy(unet), pickle.loads(pickle.dumps(unet)), UNet2DModel.from_pretrained(tmp_path):
        assert relative_error(other(x, 5).sample, expected) < 1e-5
    plain = gradients(unet(x, 5).sample.sum(), unet)
    unet.enable_gradient_checkpointing()
    assert relative_error(gradients(unet(x, 5).sample.sum(), unet), plain) < 1e-6


def test_a_hook_added_inside_a_fused_block_still_runs():
    stock, fused, x = small_unet(), patch(small_unet()), torch.randn(2, 3, 8, 8)
    for unet in stock, fused:
        for part in unet.mid_block.resnets[0].norm2, unet.mid_block.attentions[0].to_v:
            part.register_forward_hook(lambda _, __, output: 3 * output)
    assert relative_error(fused(x, 5).sample, stock(x, 5).sample) < 1e-5


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", UNETS)
def test_supported_models_stay_on_the_tuned_path(name, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("left the tuned path")

    unet, args = narrow(name)
    # Replacing `forward` itself would disable fusion.
    monkeypatch.setattr(ResnetBlock2D.forward, "__code__", refuse.__code__)
    if name != "sd15":
        monkeypatch.setattr(Attention.forward, "__code__", refuse.__code__)
    with Calls() as calls:
        IsometryLoss(unet)(*args).backward()
    assert calls.names["convolution"]
    slow = [n for n in calls.names if "group_norm" in n or "layer_norm" in n or "scaled_dot_product" in n]
    assert not slow
    assert not calls.names["rsqrt"], "a norm ran its plain definition"


def conv_flops(run):
    """With oneDNN off, since on it some convolutions run as matrix products, and the reverse."""
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = mock.MagicMock(parents={"Global"})  # whose hooks on every module would stop fusing
    with torch.backends.mkldnn.flags(enabled=False), counter:
        run()
    return sum(n for op, n in counter.get_flop_counts()["Global"].items() if "convolution" in str(op))


@pytest.mark.slow
def test_convolutions_run_at_the_flop_floor(monkeypatch):
    monkeypatch.setattr("isofast.ops._bilinear._TINY", 0)
    unet, (x, t) = narrow("cifar")
    iso, half = IsometryLoss(unet), torch.tensor([True, False])

    def step(**options):
        with fusing():
            output, reg = iso.with_output(x, t, **options)
        (output.sample.sum() + reg).backward()

    encoder = conv_flops(lambda: encode(unet, x, t))
    plain = conv_flops(lambda: step(active=half & False))
    assert 8.9 < conv_flops(lambda: iso(x, t).backward()) / encoder <= 9
    assert 5.9 < (conv_flops(step) - plain) / encoder < 6.05
    assert 2.9 < (conv_flops(lambda: step(active=half)) - plain) / encoder < 3.05
