"""`isofast doctor` passes on a sound install, and notices each kind of fault."""

import math
import re

import pytest
import torch

from isofast.cli import main
from isofast.ops import _backend, _native, _sphere, doctor
from isofast.ops._group_norm import GroupNormKernels

CPU = torch.device("cpu")


def backends(device):
    results = list(doctor.examine(device))
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    assert [result.op for result in results if result.dtype == "tf32"] == ["conv"] * has_tf32
    assert [result for result in results if result.failure] == []
    return {result.op: result.backend for result in results}


def only(monkeypatch, *names):
    monkeypatch.setattr(doctor, "CHECKS", {name: doctor.CHECKS[name] for name in names})


def test_the_command_passes_and_names_every_op(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in [*doctor.CHECKS, "CUDA graphs", torch.__version__, "22 of 22"])


def test_the_cpu_back_ends():
    assert backends(CPU) == {
        **dict.fromkeys(["probe", "traces", "GroupNorm+SiLU", "LayerNorm"], "C++"),
        **dict.fromkeys(["RMSNorm, modulated", "gated GELU"], "C++"),
        **dict.fromkeys(["attention, narrow", "attention, wide"], "blocked matmul"),
        **dict.fromkeys(["conv", "linear"], "torch's kernels"),
        "residual add": doctor.PLAIN,
        "CUDA graphs": "not used",
    }


@pytest.mark.gpu
def test_the_gpu_back_ends():
    found = backends(torch.device("cuda", 0))
    assert found["probe"] == found["traces"] == ("CUDA C++" if _native.cuda else doctor.PLAIN)
    assert all("Triton" in found[op] for op in found if re.search("Norm|attention|add|GELU", op))
    assert (found["conv"], found["linear"], found["CUDA graphs"]) == ("cuDNN", "cuBLAS", "captured")


def test_an_op_that_leaves_its_kernel_is_shown(monkeypatch):
    only(monkeypatch, "probe", "GroupNorm+SiLU", "attention, wide", "residual add")
    monkeypatch.setattr(_backend, "select", lambda x: "plain")
    assert set(backends(CPU).values()) == {doctor.PLAIN, "not used"}


@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_a_wrong_second_derivative_fails_the_command(factor, monkeypatch, capsys):
    def backward(self, inputs, tangents, *rest, right=GroupNormKernels.backward):
        d_x, d_weight, *others = right(self, inputs, tangents, *rest)
        return d_x, d_weight * factor if tangents else d_weight, *others

    only(monkeypatch, "GroupNorm+SiLU")
    monkeypatch.setattr(GroupNormKernels, "backward", backward)
    value, first, second = next(doctor.examine(CPU)).errors
    assert max(value, first) < 2e-5 and not second < 0.05
    assert main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 2


def test_a_kernel_that_raises_is_reported_and_the_rest_still_run(monkeypatch, capsys):
    def probe(*args):
        raise RuntimeError("no kernel image")

    only(monkeypatch, "probe", "linear")
    monkeypatch.setattr(_sphere.kernels, "probe", probe)
    assert main(["doctor", "--device", "cpu"]) == 1
    out = capsys.readouterr().out
    assert "FAILED: RuntimeError: no kernel image" in out and "2 of 4 checks passed" in out


def test_an_unknown_device_is_named(capsys):
    assert main(["doctor", "--device", "cuda:99"]) == 1
    assert "no device 'cuda:99' here" in capsys.readouterr().err
