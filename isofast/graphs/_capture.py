"""Capturing a CUDA graph that neither harms nor depends on any other graph in the process.

A graph holds the address of cuBLAS's workspace, which torch keeps for each thread and stream. Torch 2.14
frees a stream's workspaces whenever a graph from that stream is destroyed (pytorch#193402), and Inductor
frees all of them around its own captures. So

- we capture on a stream that nobody else can get, and run nothing else on it. Destroying our graphs then
  frees no workspace but ours;
- ours are allocated in a small memory pool that is never released and serves nothing else. When torch frees
  them, the memory stays where our graphs expect it.
"""

import contextlib
import ctypes
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NON_BLOCKING = 1  # cudaStreamNonBlocking: other threads may use the default stream during a capture
_THREAD_LOCAL = 1  # cudaStreamCaptureModeThreadLocal: a data loader's thread may go on pinning memory

# Held while capturing. Destroying a graph, or returning memory to the driver, must wait for it too.
CAPTURING = threading.RLock()


def replay_stream(devices: set[torch.device]) -> torch.cuda.Stream | None:
    """The stream on which to replay, if there is one GPU and it is not capturing already."""
    if len(devices) != 1 or (device := next(iter(devices))).type != "cuda":
        return None
    with torch.cuda.device(device):
        return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream()


def capture(
    run: Callable[[], Any], stream: torch.cuda.Stream, pool: Any, generators: Sequence[torch.Generator]
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of `run` to replay on `stream`, and its result. After an error, the GPU is fit for use."""
    with CAPTURING, torch.cuda.device(stream.device):
        gc.collect()  # freeing an old graph in the middle of a capture would break it
        torch.cuda.empty_cache()  # the allocator cannot do so during a capture
        capture_stream = _get_capture_stream(stream)
        with capture_stream.reserve_workspaces():
            return capture_stream.record(run, pool, generators)


def create_private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that no other code can get: `torch.cuda.Stream()` returns the same 32 streams to all."""
    handle = ctypes.c_void_p()
    torch.cuda.check_error(_runtime("StreamCreateWithFlags", ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value, device)


class CaptureStream:
    """A private stream on which graphs are captured, and the pool of its cuBLAS workspaces.

    `capture_begin` allocates the generators' state on this stream. It uses `state_pool`, if given.
    """

    def __init__(self, device: torch.device, state_pool: Any = None) -> None:
        self.stream, self._state_pool = create_private_stream(device), state_pool
        self._workspace_owner = self._record_products(None)  # keeps its pool alive

    @contextlib.contextmanager
    def reserve_workspaces(self) -> Iterator[None]:
        """Allocate the missing workspaces in their pool. They stay valid until the block ends."""
        graph = self._record_products(self._workspace_owner.pool())
        yield
        del graph

    def record(
        self, run: Callable[[], Any], pool: Any, generators: Sequence[torch.Generator] = ()
    ) -> tuple[torch.cuda.CUDAGraph, Any]:
        """A graph of `run` that allocates from `pool`, and the result of `run`."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        if torch.__version__ < "2.14":  # later versions register a generator when it is used
            for generator in generators:
                if generator.device.type == "cuda":
                    graph.register_generator_state(generator)
        self.stream.wait_stream(stream)
        state_pool = self._state_pool and torch.cuda.use_mem_pool(self._state_pool)
        with torch.cuda.stream(self.stream):
            # Later calls refill the generators' state, so it must not consist of inference tensors.
            with torch.inference_mode(False), state_pool or contextlib.nullcontext():
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = run()
                graph.capture_end()
            except BaseException:
                _abandon(graph, self.stream)
                raise
        stream.wait_stream(self.stream)
        return graph, result

    def _record_products(self, pool: Any) -> torch.cuda.CUDAGraph:
        run_products()  # creates cuBLAS's handles, which cannot be done in a capture
        return self.record(run_products, pool)[0]


@functools.cache
def _get_capture_stream(stream: torch.cuda.Stream) -> CaptureStream:
    """Where the graphs that replay on `stream` are captured."""
    return CaptureStream(stream.device)


def run_products() -> None:
    """Use cuBLAS and cuBLASLt, on this thread and on autograd's."""

    def products(x: Tensor) -> Tensor:
        return F.linear(x, x, x[0]) @ x

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        x = torch.ones(16, 16, dtype=torch.float32, device="cuda", requires_grad=True)
        y = products(x)
        y.register_hook(products)
        torch.autograd.grad(y, x, x.detach())


def _abandon(graph: torch.cuda.CUDAGraph, side: torch.cuda.Stream) -> None:
    """End a failed capture.

    On a spoilt one, `capture_end` raises before it tells the allocators and the generators, which then
    refuse ordinary work for good. So it gets a sound, empty capture to end instead.
    """
    stream, spoilt = ctypes.c_void_p(side.cuda_stream), ctypes.c_void_p()
    if _runtime("StreamEndCapture", stream, ctypes.byref(spoilt)) == 0:
        _runtime("GraphDestroy", spoilt)
    _runtime("GetLastError")
    _runtime("StreamBeginCapture", stream, _THREAD_LOCAL)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        graph.capture_end()


def _runtime(name: str, *args: Any) -> int:
    """Call the runtime library that torch has loaded."""
    return getattr(ctypes.CDLL(None), ("hip" if torch.version.hip else "cuda") + name)(*args)
