"""CUDA graphs of a forward and a backward pass that own no memory between replays.

An ordinary graph keeps a private memory pool, which other work cannot use even when it runs out of memory.
These graphs allocate from torch's default pool instead, on a private stream. The allocator reuses a block
only on the stream that allocated it, so their memory is then ordinary cache: nothing else writes to it, and
the allocator returns it to the driver when an allocation would otherwise fail.

A replay first allocates all of that stream's segments again. If the cache serves them at the same addresses,
it owns all the memory that the graphs use. Otherwise they were evicted, and are never launched again.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.graphs._capture import CAPTURING, CaptureStream, create_private_stream, run_products

_MAX_SMALL_BLOCK_BYTES = 2**20  # the allocator serves larger requests from other segments

Backward = Callable[[Tensor], Sequence[Tensor]]  # from the output's cotangent to the gradients
Forward = Callable[[list[Tensor]], tuple[Tensor, Backward]]


class EvictionError(Exception):
    """The allocator has released the graphs' memory, or has had to search for free memory."""


class _Arena:
    """The cached segments of one private stream, shared by all graphs that replay on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.capture_stream = device, CaptureStream(device, torch.cuda.MemPool())
        self.unused_stream = create_private_stream(device)
        self.block_sizes: dict[int, int] = {}  # by address
        self.generation = 0  # increases when a block is lost

    def update_blocks(self) -> bool:
        """Record the stream's segments, unless a tensor still lives in one."""
        stream, block_sizes = self.capture_stream.stream.cuda_stream, {}
        for segment in torch.cuda.memory_snapshot():
            if segment["stream"] == stream and segment["segment_pool_id"] == (0, 0):
                if segment["active_size"]:
                    return False
                start, size = segment["address"], segment["total_size"]
                block_size = _MAX_SMALL_BLOCK_BYTES if segment["segment_type"] == "small" else size
                block_sizes.update(dict.fromkeys(range(start, start + size, block_size), block_size))
        # An expandable segment keeps its address as it grows.
        self.generation += any(block_sizes.get(start, 0) < size for start, size in self.block_sizes.items())
        self.block_sizes = block_sizes
        return True

    def allocate_blocks(self) -> list[torch.UntypedStorage]:
        """Storages that own every recorded block."""
        malloc_count = self.get_allocator_counter("num_device_alloc")
        storages = []
        with torch.cuda.stream(self.capture_stream.stream):
            for size in self.block_sizes.values():
                storages.append(torch.UntypedStorage(size, device=self.device))
                if self.block_sizes.get(storages[-1].data_ptr()) != size:
                    break
            else:
                # A new allocation at an old address is not the one that the driver knows from the graph.
                if self.get_allocator_counter("num_device_alloc") == malloc_count:
                    return storages
        storages.clear()
        self.block_sizes, self.generation = {}, self.generation + 1
        raise EvictionError

    def record(self, run: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        pool = torch.cuda.graph_pool_handle()

        def run_in_default_pool() -> Any:
            _torch.redirect_pool(pool, self.unused_stream)
            return run()

        return self.capture_stream.record(run_in_default_pool, pool)

    def get_allocator_counter(self, name: str) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.device)[name]


_ARENAS: dict[torch.cuda.Stream, _Arena] = {}


class EvictableGraphs:
    """Captures `forward` on tensors like `inputs`, and the backward function that it returns.

    Neither may wait for the GPU or keep a tensor. Replays must use the stream that is current now.
    """

    def __init__(self, forward: Forward, inputs: Sequence[Tensor]) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise RuntimeError(f"the allocator backend {torch.cuda.get_allocator_backend()} is not supported")
        self._stream = stream = torch.cuda.current_stream(inputs[0].device)
        with CAPTURING, torch.cuda.device(stream.device):
            gc.collect()  # destroying an old graph during a capture would invalidate the capture
            self._arena = arena = _ARENAS[stream] = _ARENAS.get(stream) or _Arena(stream.device)
            with contextlib.suppress(EvictionError):
                arena.allocate_blocks()  # invalidates older graphs before this one allocates their addresses
            with arena.capture_stream.reserve_workspaces():
                free_count = arena.get_allocator_counter("num_device_free")
                self._record(forward, inputs)
            run_products()  # autograd's thread may hold the last gradients until it gets another task
            gc.collect()
            if not arena.update_blocks():
                del _ARENAS[stream]
                raise RuntimeError("a tensor that was allocated during the capture is still alive")
            if arena.get_allocator_counter("num_device_free") != free_count:
                raise EvictionError  # by another thread, so the recorded blocks may be incomplete
            self._generation = arena.generation
            self._retry_count = arena.get_allocator_counter("num_alloc_retries")

    def _record(self, forward: Forward, examples: Sequence[Tensor]) -> None:
        def run_forward() -> tuple[list[Tensor], Tensor, Tensor, Backward]:
            inputs = [torch.empty_like(example) for example in examples]
            output, backward = forward(inputs)
            return inputs, output, torch.empty_like(output), backward

        self._forward_graph, (inputs, output, cotangent, backward) = self._arena.record(run_forward)
        self._backward_graph, gradients = self._arena.record(lambda: backward(cotangent))
        self._inputs, self._gradients, (self._output, self._cotangent) = (
            [_torch.create_borrowed_view(t) for t in tensors]
            for tensors in (inputs, gradients, (output, cotangent))
        )

    @contextlib.contextmanager
    def replay(self, inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, Backward]]:
        """Replay the forward pass. Inside the block, the second result replays the backward pass.

        The output and the gradients are copies, which the caller owns.

        Raises:
            EvictionError: The graphs are no longer usable. Nothing was launched.
        """
        arena = self._arena
        with CAPTURING, torch.cuda.device(arena.device):
            # Under memory pressure, taking the blocks back would evict other work's cache in every step.
            is_memory_short = arena.get_allocator_counter("num_alloc_retries") != self._retry_count
            if is_memory_short or self._generation != arena.generation:
                raise EvictionError
            storages = arena.allocate_blocks()
            try:
                with torch.no_grad():
                    _torch.foreach_copy_(self._inputs, list(inputs))
                self._forward_graph.replay()
                yield self._output.clone(), self._replay_backward
            finally:
                # Before it unmaps an expandable segment, the allocator waits for the segment's own stream.
                arena.capture_stream.stream.wait_stream(self._stream)
                storages.clear()

    def _replay_backward(self, cotangent: Tensor) -> Sequence[Tensor]:
        self._cotangent.copy_(cotangent)
        self._backward_graph.replay()
        return _torch.foreach_mul(self._gradients, 1) if self._gradients else ()  # copies, in one call
