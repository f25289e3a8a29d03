"""Stands in for the launches of isofast's own kernels."""

from functools import partial
from types import SimpleNamespace

import torch
import triton

from tests import triton_compile, triton_interpreter
from tests.rehearsal import work
from tests.rehearsal.runtime import ARCH, HAS_VALUES, MODE, SHARED_MEMORY

variants = {}  # without values: the name of each Triton kernel that a GPU would have compiled, by its key


def _check(kernel, args, kwargs):
    if any(isinstance(x, torch.Tensor) and not x.is_cuda for x in work.leaves((args, kwargs))):
        raise ValueError(f"the kernel {kernel.fn.__name__} was given a CPU tensor")


def _interpret():
    from triton.runtime.interpreter import InterpretedFunction

    triton_interpreter.mend()
    run = InterpretedFunction.run

    def launch(self, *args, **kwargs):
        _check(self, args, kwargs)
        args, kwargs = work.on_host((args, kwargs))
        work.submit(partial(run, self, *args, **kwargs))

    InterpretedFunction.run = launch


def _specialize():
    run = triton.JITFunction.run

    def note(key, fn, **_):
        key = fn.module, fn.name, key
        if key not in variants and torch.cuda.is_current_stream_capturing():
            raise AssertionError(f"{fn.name} would be compiled inside a capture")
        variants[key] = fn.name
        return MODE == "dry"  # which skips the compiler

    def launch(self, *args, grid, warmup, **kwargs):
        _check(self, args, kwargs)
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel is not None and kernel.metadata.shared > SHARED_MEMORY:
            raise AssertionError(f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory")

    triton_compile.aim_at(ARCH)
    triton.knobs.runtime.jit_cache_hook = note
    triton.JITFunction.run = launch


def _use_twins():
    """Interpreting these would take most of the time, and their own tests do so."""
    from isofast.ops import _group_norm
    from isofast.ops._attention import rows, rows_triton
    from isofast.ops._group_norm import launch as group_norm
    from isofast.ops._residual import kernels as residual

    def add(scale, h, skip, bias, h_dot, skip_dot, y, y_dot):
        bias = None if bias is None else bias.view(-1, *[1] * (h.ndim - 2))
        for result, terms in ((y, (h, skip, bias)), (y_dot, (h_dot, skip_dot))):
            if result is not None:
                result.copy_(sum(term.float() for term in terms if term is not None) * scale)

    def normalize(streams, operands, stats, grads, *settings):
        """The C++ kernel, plus the addends and the prior sums that only Triton's backward takes."""
        *settings, prior = settings
        _group_norm._launch_cpp(streams[:6], operands, stats, grads, *settings)
        for result, addend in zip(streams[4:6], streams[6:], strict=True):
            if result is not None and addend is not None:
                result.add_(addend)
        if grads is not None and prior is not None:
            grads[:, :3] += prior[:, :3]

    rows_triton.weights, rows_triton.gradients = rows.weights, rows.gradients
    group_norm.launch = lambda *args: work.submit(partial(normalize, *work.on_host(args)))
    residual.launch = lambda *tensors, scale: work.submit(partial(add, scale, *work.on_host(tensors)))


def _widen_tiles():
    """The interpreter's time goes with the number of tiles, whatever their size."""
    from isofast.ops._attention import tiling

    select_tile = tiling.select_tile

    def whole(launch, sweep, problem, *args):
        size = min(max(16, triton.next_power_of_2(problem.q.primal.shape[2])), 512)
        return select_tile(launch, sweep, problem, *args)._replace(rows=size, step=size)

    tiling.select_tile = whole
    tiling.count_stored_heads = lambda problem: 0  # that plan needs its own tiles


def _sphere_twins():
    """The C++ kernels come from the same header as the CUDA ones, and take a thread count for the stream."""
    from isofast.ops import _native

    def launch(name, *args):
        if HAS_VALUES:
            work.submit(partial(getattr(_native.cpu, name), *args[:-1], 1))

    launches = {name: partial(launch, name) for name in ("probe", "traces", "traces_backward")}
    _native.cuda = SimpleNamespace(obstacle=lambda device: "", **launches)


def stand_in():
    _interpret() if HAS_VALUES else _specialize()
    if MODE == "values":
        _use_twins()
        _widen_tiles()
    _sphere_twins()
