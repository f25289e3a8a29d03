"""Every candidate of every tuner gives the right result, also after the tuner has rerun its launch."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from isofast.ops._activation import GELU, Activation, activation
from isofast.ops._tuner import Tuner
from isofast.patching._blocks import threshold
from tests import test_attention_kernels, test_group_norm, test_layer_norm
from tests.rules import check_rule
from tests.support import backend

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # masked lanes


def check_each_candidate(check):
    """Call `check` with the second candidate of each tuner, then with the third, and so on."""
    counts = []
    for index in itertools.count(1):

        def select(self, device, key, launch, *args, index=index):
            candidates = self.list_candidates(*key)
            counts.append(len(candidates))
            choice = candidates[min(index, len(candidates) - 1)]
            if index == 1:
                launch(choice, *args)
            return choice

        with mock.patch.object(Tuner, "select", select):
            check()
        if index + 1 >= max(counts):
            break
    assert max(counts) > 1


@pytest.mark.slow
def test_group_norm_candidates():
    with backend("triton") as device:
        inputs, tangents = (test_group_norm.everything((1, 128, 5, 7), device) for _ in range(2))
        check_each_candidate(lambda: test_group_norm.check(inputs, tangents, groups=2))


@pytest.mark.slow
def test_layer_norm_candidates():
    with backend("triton") as device:
        inputs, tangents = ([torch.randn(s, device=device) for s in ((11, 72), 72, 72)] for _ in range(2))
        check_each_candidate(lambda: test_layer_norm.check(inputs, tangents))


def test_activation_candidates():
    with backend("triton") as device:
        x, x_dot = torch.randn(2, 45, 2 * 56, device=device)
        definition = Activation(GELU, gated=True).definition
        check_each_candidate(
            lambda: check_rule(lambda x: activation(x, GELU, True), definition, [x], [x_dot])
        )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [40, 72, 128, 160])
def test_attention_candidates_on_the_device(width):
    case = test_attention_kernels.Case(
        batch=2, heads=33, queries=250, keys=200, width=width, dtype=torch.bfloat16
    )
    if width > 128 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper runs the flash kernels at widths over 128")
    check_each_candidate(lambda: test_attention_kernels.check("flash", case))


@pytest.mark.parametrize(("exponent", "expected"), [(18, False), (19, True), (21, True)])
def test_patch_threshold_is_the_first_size_at_which_fusion_wins(exponent, expected):
    probed = []

    def select(device, key, *_):
        probed.append(key[0])
        return key[0] == 19

    with mock.patch.object(threshold._tuner, "select", select):
        assert threshold.is_fusion_faster(torch.empty(1).expand(2**exponent + 1), 2**20) == expected
    assert max(probed) <= exponent


@pytest.mark.parametrize("size", [2**20 - 1, 2**20])
def test_patch_threshold_is_fixed_without_tuning(size, monkeypatch):
    monkeypatch.setenv("ISOFAST_AUTOTUNE", "0")
    assert threshold.is_fusion_faster(torch.empty(1).expand(size), 2**20) == (size >= 2**20)


@pytest.mark.parametrize("is_fused", [False, True])
def test_patch_probe_leaves_the_callers_state_alone(is_fused, monkeypatch):
    monkeypatch.setattr(threshold, "_SIDE", 4)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    saved, random_state = [], torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), torch.inference_mode():
        threshold._run_probe_in_thread(is_fused, 12, torch.float32, torch.device("cpu"))
    assert saved == []
    assert torch.equal(torch.get_rng_state(), random_state)
