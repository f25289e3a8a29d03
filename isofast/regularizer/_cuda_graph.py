"""The executor that replays another executor's forward and backward passes from CUDA graphs."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isofast.graphs import EvictableGraphs, EvictionError, is_out_of_memory
from isofast.regularizer._check import compute_norm, compute_relative_error
from isofast.regularizer._executors import DetachedPass, Executor
from isofast.regularizer._gradients import ScaledGradients, Source, differentiate_reduction
from isofast.regularizer._reduction import Reduction
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot


class CaptureError(Exception):
    """The capture failed, or its first replay differed from the eager result."""


class CudaGraphExecutor(Executor):
    """Its first `compute_gradients` captures, and later ones replay. Requests must have one signature."""

    def __init__(self, inner: Executor) -> None:
        super().__init__(inner.aliases)
        self.inner = inner
        self.graphs: EvictableGraphs | None = None
        self.sources: Sequence[Source] = ()
        self.replay_count = 0

    def compute_statistics(self, request: Request, snapshot: ModelSnapshot) -> Tensor:
        return self.inner.compute_statistics(request, snapshot)

    def compute_gradients(
        self, request: Request, snapshot: ModelSnapshot, reduction: Reduction
    ) -> ScaledGradients:
        """Raises `CaptureError` or `EvictionError` if the caller has to use the inner executor."""
        if self.graphs is None:
            with self.aliases:
                return self._capture(request, snapshot, reduction)
        with self.graphs.replay(request.get_tensors()) as (statistics, replay_backward):
            loss, scale, cotangent = differentiate_reduction(reduction, statistics)
            gradients = replay_backward(cotangent)
        self.replay_count += 1
        return ScaledGradients(loss, scale, gradients, self.sources, are_copies=True)

    def _capture(self, request: Request, snapshot: ModelSnapshot, reduction: Reduction) -> ScaledGradients:
        """Run the inner executor, capture it, and compare a replay with that result."""
        inputs, generator = request.get_tensors(), get_default_generator(request.x)
        sources: list[Sequence[Source]] = []

        def run_forward(buffers: list[Tensor]) -> tuple[Tensor, Any]:
            tensors = [
                b.detach().requires_grad_(t.requires_grad) for b, t in zip(buffers, inputs, strict=True)
            ]
            with _disable_autocast_cache():
                forward = DetachedPass(self.inner, request.replace_tensors(tensors), snapshot)
            sources.append(forward.sources)

            def run_backward(cotangent: Tensor) -> Sequence[Tensor]:
                gradients = forward.compute_gradients(cotangent)
                snapshot.restore_attributes()
                return gradients

            return forward.statistics.detach(), run_backward

        # Copies have the strides and the alignment of the graph's inputs, so the capture compiles nothing.
        initial_state = generator.get_state()
        statistics, run_backward = run_forward([t.detach().clone() for t in inputs])
        snapshot.validate_properties()
        loss, scale, cotangent = differentiate_reduction(reduction, statistics)
        gradients = run_backward(cotangent)
        del run_backward
        result = ScaledGradients(loss, scale, gradients, sources[0])
        if not 0 < compute_norm(gradients or [statistics]) < math.inf:
            return result  # which could not validate a replay
        snapshot.restore_tensors()
        try:
            graphs = EvictableGraphs(run_forward, inputs)
            generator.set_state(initial_state)
            with graphs.replay(inputs) as (replayed, replay_backward):
                error = compute_relative_error([replayed], [statistics])
                # Batched casts change the order in which the sources are found. Tensors hash by identity.
                by_source = dict(zip(sources[1], replay_backward(cotangent), strict=True))
                error += compute_relative_error([by_source.get(source) for source in sources[0]], gradients)
        except Exception as cause:
            if isinstance(cause, EvictionError) or is_out_of_memory(cause):
                raise
            raise CaptureError(f"its capture failed: {type(cause).__name__}: {cause}") from cause
        if not error <= get_replay_tolerance(snapshot):
            raise CaptureError(f"the first replay differs from the eager result by {error:.0%}")
        self.graphs, self.sources = graphs, sources[1]
        return result


class PassProfile(NamedTuple):
    host_share: float  # of a forward pass's time: 1 if the GPU is idle as soon as the host has finished
    activation_bytes: int  # what the pass keeps for its backward pass
    gradient_bytes: int


def profile_pass(executor: Executor, request: Request, snapshot: ModelSnapshot) -> PassProfile:
    """Time one forward pass, which waits for the GPU twice."""
    stream = torch.cuda.current_stream(request.x.device)
    allocated_bytes = torch.cuda.memory_allocated(stream.device)
    with executor.aliases, torch.random.fork_rng([stream.device]), _disable_autocast_cache():
        stream.synchronize()
        start = time.perf_counter()
        forward = DetachedPass(executor, request, snapshot)
        host_seconds = time.perf_counter() - start
        stream.synchronize()
        total_seconds = time.perf_counter() - start
        return PassProfile(
            host_seconds / total_seconds,
            torch.cuda.memory_allocated(stream.device) - allocated_bytes,
            sum(leaf.numel() * max(4, leaf.element_size()) for leaf in forward.leaves),
        )


def get_default_generator(x: Tensor) -> torch.Generator:
    return torch.cuda.default_generators[x.device.index]


def get_replay_tolerance(snapshot: ModelSnapshot) -> float:
    """Two runs of the same kernels differ only by the order of atomic additions."""
    return 0.05 if snapshot.properties.uses_half_precision else 0.01


@contextlib.contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """A replay would read a cached cast after its weight had changed, or its memory was freed."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
