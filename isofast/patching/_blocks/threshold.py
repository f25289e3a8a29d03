"""Measures the input size from which an eager fused block is faster than diffusers' own on this GPU."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor

from isofast.ops import _backend
from isofast.ops._tuner import Tuner

_MIN_EXPONENT = 18
MEASURED_SIZES = range(2**_MIN_EXPONENT, 2**25)  # in elements; outside it, the faster block is not in doubt
_CHANNELS, _SIDE = 128, 32
_PASS_COUNT = 4  # in a row, so that the host and the GPU overlap as they do in a model


def _measure_wall_seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


_tuner = Tuner(
    lambda exponent, dtype, default: [default, not default], Path(__file__).parent, _measure_wall_seconds
)


def is_fusion_faster(x: Tensor, default_threshold: int) -> bool:
    """Whether the fused block won at the size of `x` or below. No probe is larger than `x`."""
    dtype = _backend.autocast_dtype(x)
    for exponent in range(_MIN_EXPONENT, x.numel().bit_length()):
        key = exponent, dtype, 2**exponent >= default_threshold
        if _tuner.select(x.device, key, _run_probe_in_thread, exponent, dtype, x.device):
            return True
    return False


def _run_probe_in_thread(*args: Any) -> None:
    """A new thread has none of the caller's modes, transforms and saved-tensor hooks."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_run_probe, *args).result()


def _run_probe(is_fused: bool, exponent: int, dtype: torch.dtype, device: torch.device) -> None:
    """Forward and backward passes of a typical block. They draw no random numbers."""
    from isofast.patching._blocks.resnet import resnet  # which imports this module

    with torch.device("meta"):
        block = ResnetBlock2D(in_channels=_CHANNELS, temb_channels=_CHANNELS)
    parameters = list(block.to_empty(device=device).float().parameters())
    for parameter in parameters:
        parameter.detach().fill_(1 / _CHANNELS)
    layout = torch.channels_last if is_fused else torch.contiguous_format
    shape = 2**exponent // (_CHANNELS * _SIDE**2), _CHANNELS, _SIDE, _SIDE
    x = torch.empty(shape, dtype=dtype, device=device, memory_format=layout).fill_(1).requires_grad_()
    embedding = x.new_ones(shape[:2])
    # The backward stays on this thread: the caller may be the autograd engine's own thread for the device.
    with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        for _ in range(_PASS_COUNT):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                y: Any = resnet(block, x, embedding) if is_fused else block(x, embedding)
            torch.autograd.grad(y, (x, *parameters), y.detach())
        torch.cuda.current_stream().record_event().synchronize()
