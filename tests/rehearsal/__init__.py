"""Runs the GPU path on a machine without a GPU. Import it before torch, or use `pytest -p tests.rehearsal`.

Torch's own CUDA code runs (allocator, streams, generators, autocast, graph capture) on a stand-in runtime,
and the CPU works out the values. docs/gpu.md lists the settings, and what this cannot show.
"""

import gc
import os
import warnings

from tests.rehearsal.runtime import HAS_VALUES, may_wait, no_waiting

__all__ = ["HAS_VALUES", "no_waiting"]

_TOO_LARGE = (
    "test_attention_candidates_on_the_device",
    "test_full_sizes_on_the_device",
    "test_more_heads_than_a_grid_axis_holds",
    "test_offsets_beyond_32_bits",
    "test_real_sizes_on_the_device",
)


def _start():
    os.environ["TRITON_INTERPRET"] = str(int(HAS_VALUES))
    os.environ["ISOFAST_AUTOTUNE"] = "0"  # the stand-in runtime has no clock
    import torch

    torch.cuda._device_count_nvml = lambda: -1  # so that it asks the runtime
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.init()

    from isofast.diffusion.text import Text
    from isofast.graphs import CaptureWarning
    from isofast.regularizer import _analysis, _arguments, _cuda_graph
    from isofast.training import _encodings
    from isofast.training._step import Trainer
    from tests.rehearsal import kernels, ops, work

    Trainer.step = no_waiting()(Trainer.step)
    Trainer._step = no_waiting(uploads=False)(Trainer._step)
    # The first step that meets a caption or an image encodes it, and keeps the result on the host.
    Text.inputs, _encodings._on_host = may_wait()(Text.inputs), may_wait()(_encodings._on_host)
    # A loss checks an unknown model once, on its first call.
    _analysis.check_derivatives = may_wait()(_analysis.check_derivatives) if HAS_VALUES else lambda *_: None
    _arguments._investigate = may_wait()(_arguments._investigate) if HAS_VALUES else _by_their_length
    if not HAS_VALUES:  # a first replay cannot be compared with the eager result
        _cuda_graph.compute_norm, _cuda_graph.compute_relative_error = (lambda _: 1.0), (lambda *_: 0.0)
    warnings.simplefilter("error", CaptureWarning)
    kernels.stand_in()
    work.record_graphs()
    ops.intercept()
    gc.freeze()  # each capture collects garbage, and need not go through the libraries again


def _by_their_length(call, _):
    from isofast.regularizer._arguments import _flatten, _has_rows

    return [_has_rows(leaf, len(call.x)) for leaf in _flatten(call)[0]]


def pytest_runtest_setup(item):
    import pytest

    if item.originalname in _TOO_LARGE:
        pytest.skip("takes the CPU minutes or gigabytes")


_start()
