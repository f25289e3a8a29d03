"""When to warm up, capture and replay a function, and when to give its graphs up."""

import gc
import re
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from isofast._torch import (
    TreeSpec,
    foreach_copy_,
    in_transform,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    version,
)
from isofast.graphs._capture import CAPTURING, capture, replay_stream

# The first call compiles kernels and creates state, such as an optimiser's. The second is a typical one.
WARM_UP_CALLS = 2
_MOST_SIGNATURES = 1024
# How the allocator, the driver, cuBLAS and cuDNN say it.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED|ALLOCATION_FAILED|unable to find an engine")


class CaptureWarning(UserWarning):
    """A function could not be captured, and runs eagerly from now on."""


class GraphMemoryWarning(UserWarning):
    """CUDA graphs were released to make room, and their functions run eagerly from now on."""


class _CaptureError(Exception):
    pass


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream
    inputs: list[Any]
    outputs: list[Any]
    output_tree: TreeSpec


class Graphed:
    """Calls `fn`, and replays its GPU work from a CUDA graph once a signature has come up a few times.

    A signature is the tensors' shapes, strides and dtypes, the other arguments (which must be hashable) and
    torch's grad, autocast and precision settings. Each call has the effect of exactly one call of `fn`, and
    returns tensors that the caller may keep. Beyond `max_graphs` signatures, and wherever a replay could be
    wrong, `fn` is simply called: with tensors that are not all on one GPU, with arguments or results that
    autograd tracks, and inside another capture. So it is, until `clear`, once a capture has failed or
    memory has run out.

    A replay runs no Python, so `fn` must
    - never wait for the GPU, and never write to its arguments;
    - keep its state, such as weights, in tensors that exist after its first call and then change only in
      place (call `clear` after replacing one). Any other tensor that it stores is scratch once it returns;
    - draw random numbers from torch's default GPU generator or from `generators`;
    - leave that state as it was if it runs out of memory, since it is then called again.
    """

    def __init__(
        self, fn: Callable[..., Any], *, generators: Sequence[torch.Generator] = (), max_graphs: int = 16
    ) -> None:
        self.fn, self.generators, self.max_graphs = fn, tuple(generators), max_graphs
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._given_up = False

    @property
    def num_graphs(self) -> int:
        return len(self._recordings)

    def clear(self) -> None:
        """Drop the graphs and their memory, and start afresh."""
        with CAPTURING:
            self._calls.clear()
            self._recordings.clear()
            self._given_up = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": Counter(), "_recordings": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or in_transform():
            return self.fn(*args, **kwargs)
        leaves, tree = tree_flatten((args, kwargs))
        tensors = _tensors(leaves)
        stream = replay_stream({t.device for t in tensors})
        if stream is None or not all(map(_is_constant, tensors)):
            return self.fn(*args, **kwargs)
        device = tensors[0].device
        default = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generators = (default, *self.generators)
        states = [generator.get_state() for generator in generators]
        try:
            return self._advance(stream, leaves, tree)
        except _CaptureError as error:
            failure = str(error)
        except RuntimeError as error:
            if not is_out_of_memory(error) or (self._given_up and not _holders()):
                raise
            failure = None
        # Out here, the traceback no longer holds the failed attempt's tensors.
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if failure is None:
            _make_room([self, *_holders()])
        else:
            _release([self])
            warnings.warn(f"Running without a CUDA graph, whose capture failed: {failure}", CaptureWarning, 2)
        return self(*args, **kwargs)

    def _advance(self, stream: torch.cuda.Stream, leaves: list[Any], tree: TreeSpec) -> Any:
        key = (stream, tree, *map(_describe, leaves), *get_backend_settings())
        if (recording := self._recordings.get(key)) is None:
            if self._given_up or self.num_graphs >= self.max_graphs:
                args, kwargs = tree_unflatten(leaves, tree)
                return self.fn(*args, **kwargs)
            if self._calls[key] < WARM_UP_CALLS:
                return self._warm_up(key, leaves, tree)
            recording = self._record(key, stream, leaves, tree)
        results = _empty_like(recording.outputs)  # first: a replay cannot be taken back
        _copy(recording.inputs, leaves)
        recording.graph.replay()
        return tree_unflatten(_copy(results, recording.outputs), recording.output_tree)

    def _warm_up(self, key: Hashable, leaves: list[Any], tree: TreeSpec) -> Any:
        # Copies have the strides and alignment of the graph's buffers, so the capture compiles nothing new.
        inputs = _buffers(leaves)
        versions = list(map(version, _tensors(inputs)))
        result = self._run(inputs, tree)
        if versions != list(map(version, _tensors(inputs))):
            raise ValueError("a graphed function gets copies of its arguments, so it must not write to them")
        if len(self._calls) >= _MOST_SIGNATURES:
            self._calls.clear()
        if all(leaf is None or _is_constant(leaf) for leaf in tree_leaves(result)):
            self._calls[key] += 1
        return result

    def _record(
        self, key: Hashable, stream: torch.cuda.Stream, leaves: list[Any], tree: TreeSpec
    ) -> _Recording:
        inputs = _buffers(leaves)
        with CAPTURING:
            # Graphs on one stream take turns, and their results are copied out at once: they share memory.
            pool = next((r.graph.pool() for r in self._recordings.values() if r.stream == stream), None)
            try:
                graph, result = capture(lambda: self._run(inputs, tree), stream, pool, self.generators)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise _CaptureError(f"{type(error).__name__}: {error}") from error
            recording = self._recordings[key] = _Recording(graph, stream, inputs, *tree_flatten(result))
            _RECORDED.add(self)
        return recording

    def _run(self, leaves: list[Any], tree: TreeSpec) -> Any:
        args, kwargs = tree_unflatten(leaves, tree)
        # A weight that autocast has cached would be replayed after the weight changed or the cache was freed.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return self.fn(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(cached)


_RECORDED: weakref.WeakSet[Graphed] = weakref.WeakSet()


def with_room[Result](work: Callable[..., Result], *args: Any) -> Result:
    """`work(*args)`, which is called again without isofast's graphs if it runs out of memory beside them.

    A graph keeps its memory between replays, so work that fits between eager calls may not fit beside it.
    """
    try:
        return work(*args)
    except RuntimeError as error:
        if not (is_out_of_memory(error) and _holders()):
            raise
    _make_room(_holders())
    return work(*args)


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` reports a failed allocation on the GPU."""
    return isinstance(error, RuntimeError) and (
        isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)) is not None
    )


def _holders() -> list[Graphed]:
    with CAPTURING:
        return [graphed for graphed in _RECORDED if graphed.num_graphs]


def _release(functions: list[Graphed]) -> None:
    with CAPTURING:
        for graphed in functions:
            graphed.clear()
            graphed._given_up = True
        gc.collect()
        torch.cuda.empty_cache()


def _make_room(functions: list[Graphed]) -> None:
    _release(functions)
    warnings.warn("Running without CUDA graphs, for which the GPU lacks the memory.", GraphMemoryWarning, 3)


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_constant(t: Any) -> bool:
    """Whether `t` is a plain tensor whose copy would lose no derivative."""
    return type(t) is Tensor and not t.requires_grad and unpack_dual(t).tangent is None


def _describe(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def get_backend_settings() -> tuple[Hashable, ...]:
    """The process-wide settings that select kernels, as a key."""
    backends: Any = torch.backends
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
    )


def _empty_like(leaves: list[Any]) -> list[Any]:
    return [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _copy(targets: list[Any], sources: list[Any]) -> list[Any]:
    if tensors := _tensors(sources):
        foreach_copy_(_tensors(targets), tensors)
    return targets


def _buffers(leaves: list[Any]) -> list[Any]:
    with torch.inference_mode(False):  # inference tensors do not count writes
        return _copy(_empty_like(leaves), leaves)
