"""`isofast doctor --benchmark` compares equal work, on the user's model too."""

import pytest
import torch

import isofast
from isofast.benchmark import comparison, stock
from isofast.cli import main
from tests.models import write_ddpm
from tests.oracle import gradients
from tests.support import DEVICE, relative_error, tiny_unet


@pytest.fixture(autouse=True)
def small_cases(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS_PER_CASE", 0)
    monkeypatch.setattr(comparison, "_MAX_BATCH_SIZE", 2)
    monkeypatch.setitem(comparison._ATTENTION_SHAPES, DEVICE, (1, 1, 16, 16))


def test_the_stock_loss_equals_isofasts():
    unet, x, probes = tiny_unet(add_attention=True), torch.randn(2, 3, 4, 4), torch.randn(2, 47)
    expected = isofast.IsometryLoss(unet)(x, 700, probes=probes[None])
    actual = stock.compute_loss(lambda x: stock.compute_features(unet, "mid_block", x, 700), x, probes)
    assert relative_error([actual, *gradients(actual, unet)], [expected, *gradients(expected, unet)]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ddpm", "flux"])
def test_the_command_times_each_workload_on_a_saved_model(family, tmp_path, pipeline_folder, capsys):
    directory = write_ddpm(tmp_path) if family == "ddpm" else pipeline_folder(family)
    assert main(["doctor", "--benchmark", "--model", str(directory), "--device", DEVICE]) == 0
    output = capsys.readouterr().out
    assert output.count(" ms  (") == 7 + (DEVICE == "cuda") and output.count("(1.00)") >= 3


def test_a_case_that_runs_out_of_memory_has_no_time():
    def create_run():
        raise torch.OutOfMemoryError

    assert comparison._measure_median(create_run, torch.device("cpu")) is None


@pytest.mark.parametrize("flags", [["--model", "name"], ["--benchmark", "--dtype", "bf16"]])
def test_a_flag_that_would_have_no_effect_is_rejected(flags, capsys):
    assert main(["doctor", *flags]) != 0 and "needs --benchmark" in capsys.readouterr().err
