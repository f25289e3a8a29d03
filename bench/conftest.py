import pytest
import torch

from bench.harness import DEVICE, TINY, hardware, peak_memory, synchronize

torch.backends.cudnn.benchmark = True

_SIZES = {"batch": 2, "pairs": 2, "steps": 2, "files": 10}  # parameters, and their values in a tiny case


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::isofast.graphs.CaptureWarning")  # it would time eager


def pytest_addoption(parser):
    parser.addoption(
        "--each-once", action="store_true", help="a few cases that between them take each branch"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--each-once"):
        items[:] = _each_once(items)
    # They keep their names, so whatever picks cases by name is checked too.
    for item in items if TINY else ():
        parameters = _parameters(item)
        parameters |= {
            name: min(parameters[name], most) for name, most in _SIZES.items() if name in parameters
        }


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _each_once(items):
    """Every test with every value of its parameters, other than the workload and its size."""
    seen = set()
    for item in items:
        choices = [pair for pair in _parameters(item).items() if pair[0] not in (*_SIZES, "name", "shape")]
        news = {(item.function, choice) for choice in (None, *choices)}
        if (name := _parameters(item).get("name")) in ("sd15", "dit", "flux"):  # which take a condition
            news.add((item.module, name))
        if news - seen:
            seen |= news
            yield item


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info["isofast"] = hardware()


@pytest.fixture
def measure(benchmark, record_property):
    """Time `fn` after a warm-up, and record its peak memory beside the time."""

    def run(fn, group, *, rounds=None, warmup=None, memory=True, **extra_info):
        def timed():
            fn()
            synchronize()

        on_gpu = DEVICE.type == "cuda"
        if TINY:
            rounds = warmup = 1
        for _ in range((5 if on_gpu else 2) if warmup is None else warmup):
            timed()
        benchmark.group = group
        benchmark.extra_info.update(extra_info)
        benchmark.pedantic(timed, rounds=rounds or (20 if on_gpu else 7))
        if memory:
            benchmark.extra_info["peak_mib"] = round(peak_memory(fn) / 2**20, 1)
            record_property("peak_mib", benchmark.extra_info["peak_mib"])
        if benchmark.stats:
            record_property("seconds", benchmark.stats["median"])
        return benchmark

    return run
