import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests import triton_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it must come before the imports
    if find_spec("triton"):
        triton_interpreter.mend()
os.environ.setdefault("ISOFAST_AUTOTUNE", "0")  # so that results repeat, and no test spends time on tuning
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # for tight tolerances; the `tf32` fixture gives torch's default back

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Hypothesis also draws on the literals in whichever of our modules are loaded, which varies from run to run.
providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::isofast.graphs.CaptureWarning")


@pytest.fixture
def tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    """From the name of a family in `tests.pipelines` to its saved pipeline, which no test may change."""
    from tests.pipelines import saved_pipeline

    root = tmp_path_factory.mktemp("pipelines")
    return lambda family: saved_pipeline(family, root)
