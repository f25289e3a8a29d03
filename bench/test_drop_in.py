"""A user's own eager loop on `cifar`, with and without the README's line. A round is four steps."""

import pytest
from diffusers import DDIMScheduler

from bench.harness import ON_GPU, build
from isofast.benchmark.workloads import EVERY, Workload
from isofast.diffusion import Model


@pytest.mark.parametrize("regularizer", ["isofast", None, "stock"])
@pytest.mark.parametrize("batch", [32, 128] if ON_GPU else [16])
def test_drop_in(measure, batch, regularizer):
    run = Workload(Model(build("cifar"), DDIMScheduler())).create_steps(batch, regularizer)
    effort = {} if ON_GPU else {"rounds": 3, "warmup": 1}
    measure(run, f"drop-in loop, batch {batch}", memory=False, regularizer=regularizer, steps=EVERY, **effort)
