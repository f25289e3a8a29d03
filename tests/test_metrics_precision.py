"""Metrics compute in strict float32, and leave the process's precision settings as they were."""

import contextlib

import pytest
import torch

from isofast.metrics._stream import strict_float32

CPU = torch.device("cpu")
SWITCHES = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)


def read_inherited_precisions():
    """Return the value of each switch under each global setting."""
    precisions = []
    for setting in ("none", "ieee", "tf32"):
        with torch.backends.flags(fp32_precision=setting):
            precisions += [switch.fp32_precision for switch in SWITCHES]
    return precisions


@pytest.mark.parametrize("setting", ["none", "ieee", "tf32"])
def test_switches_inherit_the_global_setting_as_before(setting):
    expected = read_inherited_precisions()
    with torch.backends.flags(fp32_precision=setting), strict_float32(CPU):
        assert {switch.fp32_precision for switch in SWITCHES} == {"ieee"}
    assert read_inherited_precisions() == expected


def test_overlapping_calls_restore_the_settings_when_the_last_ends(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it is per thread
    expected = read_inherited_precisions()
    with contextlib.ExitStack() as first:
        first.enter_context(strict_float32(CPU))
        with strict_float32(CPU):
            first.close()
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert read_inherited_precisions() == expected
