"""Times each workload in isofast and in stock PyTorch."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from isofast import _torch, ops
from isofast.benchmark import stock, workloads
from isofast.benchmark.workloads import EVERY, MAX_SAMPLES, Run, Workload
from isofast.diffusion import Model
from isofast.graphs import WARM_UP_CALLS, is_out_of_memory

_SECONDS_PER_CASE = 2.0
_MAX_ROUNDS = 50
_MAX_BATCH_SIZE = 32
_MAX_BATCH_ELEMENTS = {"cuda": 2**17, "cpu": 2**14}
_ATTENTION_SHAPES = {"cuda": (1, 8, 4096, 64), "cpu": (1, 2, 1024, 64)}


class Timing(NamedTuple):
    workload: str
    implementation: str
    seconds: float | None  # the median, or None if it ran out of memory
    ratio: float | None  # to the time of the workload's first implementation, which is isofast


def compare_with_stock(model: Model) -> Iterator[Timing]:
    """Time `model`, whose gradients are overwritten and whose weights stay as they are."""
    device, workload = model.device, Workload(model)
    model.unet.requires_grad_()
    _torch.load_jvp_decompositions()
    batch_size = max(
        1, min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS[device.type] // math.prod(model.latent_shape))
    )
    sample_count, shape = min(MAX_SAMPLES, batch_size), _ATTENTION_SHAPES[device.type]

    losses = {
        "isofast": partial(workload.create_isofast_loss, sample_count),
        "stock double backward": partial(workload.create_stock_loss, sample_count),
    }
    if device.type == "cuda":
        losses["stock, in a CUDA graph"] = partial(workload.create_graphed_stock_loss, sample_count)
    steps = {
        "isofast": partial(workload.create_steps, batch_size, "isofast"),
        "stock double backward": partial(workload.create_steps, batch_size, "stock"),
        "no regularizer": partial(workload.create_steps, batch_size, None),
    }
    attention = {
        "isofast": partial(workloads.create_attention, ops.attention, shape, device),
        "stock math attention": partial(
            workloads.create_attention, stock.compute_math_attention, shape, device
        ),
    }
    for name, cases, repeat_count in (
        (f"loss and backward, {sample_count} samples", losses, 1),
        (f"training step, batch {batch_size}, max_samples={MAX_SAMPLES}, every={EVERY}", steps, EVERY),
        (f"attention's JVP and backward, {' × '.join(map(str, shape[1:]))}", attention, 1),
    ):
        times = []
        for implementation, create_run in cases.items():
            seconds = _measure_median(create_run, device)
            times.append(seconds := seconds and seconds / repeat_count)
            yield Timing(name, implementation, seconds, times[0] and seconds and seconds / times[0])
            model.unet.zero_grad()


def _measure_median(create_run: Callable[[], Run], device: torch.device) -> float | None:
    def measure_once() -> float:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    gc.collect()
    torch.cuda.empty_cache()
    try:
        run = create_run()
        for _ in range(WARM_UP_CALLS + 2 if device.type == "cuda" else 1):
            measure_once()
        times = [measure_once()]
        while sum(times) < _SECONDS_PER_CASE and len(times) < _MAX_ROUNDS:
            times.append(measure_once())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    return statistics.median(times)
