"""The tuner's policy and disk cache, with a simulated clock."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.fx.experimental.proxy_tensor import make_fx

from isofast.ops import _tuner

DEVICE = torch.device("cpu")
SECONDS = {"default": 3e-3, "fast": 1e-3, "slow": 9e-3}


class SimulatedKernel:
    """A kernel whose configurations take `seconds` each, plus `compile_seconds` on their first launch."""

    def __init__(self, source_directory):
        self.source_directory, self.seconds, self.compile_seconds = source_directory, dict(SECONDS), 0.0
        self.now, self.launches, self.errors = 0.0, [], {}
        self.restart_process()

    def restart_process(self):
        self.tuner = _tuner.Tuner(lambda *_: list(self.seconds), self.source_directory, self.measure_seconds)
        _tuner._budget = _tuner._Budget()
        self.launches.clear()

    def launch(self, config, key):
        if config in self.errors:
            raise self.errors[config]
        self.now += self.seconds[config] + self.compile_seconds * ((config, key) not in self.launches)
        self.launches.append((config, key))

    def measure_seconds(self, launch):
        start = self.now
        launch()
        return self.now - start

    def select(self, key=0):
        return self.tuner.select(DEVICE, (key,), self.launch, key)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOFAST_AUTOTUNE", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_tuner, "_get_device_name", lambda device: "simulated GPU")
    monkeypatch.setattr(_tuner, "_budget", _tuner._Budget())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    (tmp_path / "kernels.py").write_text("version = 1")
    simulated = SimulatedKernel(tmp_path)
    monkeypatch.setattr(_tuner, "time", SimpleNamespace(perf_counter=lambda: simulated.now))
    return simulated


def list_cache_files():
    return [path for path in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*") if path.is_file()]


def test_fastest_candidate_is_timed_once_and_announced_once(kernel, capsys):
    assert [kernel.select(key) for key in (0, 1)] == ["fast", "fast"]
    assert capsys.readouterr().err.count("ISOFAST_AUTOTUNE=0") == 1
    kernel.launches.clear()
    assert kernel.select() == "fast"
    assert kernel.launches == []


def test_next_process_reads_the_choice_silently(kernel, capsys):
    kernel.select()
    capsys.readouterr()
    kernel.restart_process()
    assert kernel.select() == "fast"
    assert (kernel.launches, capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize("change", ["source", "triton", "device"])
def test_stored_choice_is_invalidated(kernel, change, monkeypatch):
    kernel.select()
    if change == "source":
        (kernel.source_directory / "kernels.py").write_text("version = 2")
    elif change == "triton":
        monkeypatch.setattr(triton, "__version__", "99")
    else:
        monkeypatch.setattr(_tuner, "_get_device_name", lambda device: "another GPU")
    kernel.seconds["slow"] = 1e-4
    kernel.restart_process()
    assert kernel.select() == "slow"


@pytest.mark.parametrize("content", [b"", b"'fa", b"\xff\x00" * 9, b"'removed'"])
def test_damaged_file_is_replaced(kernel, content):
    kernel.select()
    (path,) = list_cache_files()
    path.write_bytes(content)
    kernel.restart_process()
    assert kernel.select() == "fast"
    assert path.read_bytes() == b"'fast'"


def test_unwritable_cache_keeps_the_choice_in_memory(kernel):
    Path(os.environ["TRITON_CACHE_DIR"]).write_text("a file, so that not even root can create a directory")
    assert kernel.select() == "fast"
    kernel.launches.clear()
    assert (kernel.select(), kernel.launches) == ("fast", [])


@pytest.mark.parametrize("switch", ["environment", "deterministic"])
def test_switches_override_a_tuned_choice(kernel, switch, monkeypatch, request):
    kernel.select()
    kernel.launches.clear()
    if switch == "environment":
        monkeypatch.setenv("ISOFAST_AUTOTUNE", "0")
    else:
        request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
        torch._C._set_deterministic_algorithms(True)  # the public setter spends seconds importing Inductor
    assert [kernel.select(key) for key in (0, 1)] == ["default", "default"]
    assert kernel.launches == []


def test_invalid_switch_is_rejected(kernel, monkeypatch):
    monkeypatch.setenv("ISOFAST_AUTOTUNE", "off")
    with pytest.raises(ValueError, match="ISOFAST_AUTOTUNE must be 0 or 1; got 'off'"):
        kernel.select()


def test_capture_uses_known_choices_and_postpones_the_others(kernel, monkeypatch):
    kernel.select(0)
    kernel.restart_process()
    with monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert (kernel.select(0), kernel.select(1), kernel.launches) == ("fast", "default", [])
    assert kernel.select(1) == "fast"


def test_tracing_does_not_tune(kernel):
    choices = []
    make_fx(lambda x: choices.append(kernel.select()) or x + 1)(torch.ones(1))
    assert (choices, kernel.launches) == (["default"], [])


def test_budget_limits_a_run_and_the_next_run_continues(kernel):
    kernel.compile_seconds, keys = 10.0, range(4)
    assert [kernel.select(key) for key in keys] == ["fast", "fast", "fast", "default"]
    default_compile_seconds = 3 * kernel.compile_seconds
    assert kernel.now - default_compile_seconds < 60
    assert len(list_cache_files()) == 2
    kernel.restart_process()
    assert [kernel.select(key) for key in keys] == ["fast"] * 4
    assert {key for _, key in kernel.launches} == {2, 3}


def test_gain_within_noise_keeps_the_default(kernel):
    kernel.seconds["fast"] = 0.99 * SECONDS["default"]
    assert kernel.select() == "default"


def test_very_short_kernel_compiles_no_alternative(kernel):
    kernel.seconds = {"default": 4e-6, "fast": 2e-6}
    assert kernel.select() == "default"
    assert {config for config, _ in kernel.launches} == {"default"}


@pytest.mark.parametrize(
    ("error", "file_count"),
    [(triton.OutOfResources(2, 1, "shared memory"), 1), (torch.OutOfMemoryError(), 0)],
)
def test_candidate_that_does_not_fit_is_skipped(kernel, error, file_count):
    kernel.errors["fast"] = error
    assert kernel.select() == "default"
    assert len(list_cache_files()) == file_count


def test_interrupted_tuning_stores_nothing(kernel):
    kernel.errors["slow"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        kernel.select()
    kernel.errors.clear()
    assert (list_cache_files(), kernel.select()) == ([], "fast")


@pytest.mark.gpu
@pytest.mark.skipif("tests.rehearsal" in sys.modules, reason="needs a real clock")
def test_device_time_excludes_the_host():
    x = torch.ones(8, device="cuda")

    def launch():
        deadline = time.perf_counter() + 1e-4
        while time.perf_counter() < deadline:
            pass
        x.neg_()

    assert min(_tuner.measure_device_seconds(launch) for _ in range(5)) < 5e-5
