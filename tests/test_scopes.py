"""A call changes neither the model nor the process, whatever interrupts or overlaps it."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isofast import IsometryLoss, PathLengthLoss, _torch, second_order
from isofast.ops.pairs import constant
from isofast.patching import _intercepts, _scope
from isofast.patching._mode import SecondOrder
from tests.oracle import gradients
from tests.support import relative_error


def process_state():
    return (
        nn.Module.__call__.__code__,
        nn.Module.__getattr__.__code__,
        vars(torch.autograd.Function)["apply"],
        _torch.checkpoint_body()[0].__code__,
        torch._dynamo.eval_frame._stance,
        torch.autograd.forward_ad._current_level,
        _torch.function_modes(),
        (torch.is_grad_enabled(), _torch.is_forward_grad_enabled(), torch.is_autocast_enabled("cpu")),
        (_scope.local.scope, constant.state.made),
    )


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())


def assert_interrupts_restore_state(run, modules, min_count):
    """Interrupt `run()` at each point in `modules` where Python can deliver a signal, one point per call.

    Those are the start of a function and the return of one written in C, except a `with` block's `__enter__`.
    """
    expected, before, countdown = run(), process_state(), 0
    filenames = {module.__file__ for module in modules}

    def interrupt(frame, event, function):
        nonlocal countdown
        starts = event == "call" and frame.f_lineno == frame.f_code.co_firstlineno
        returns = event == "c_return" and function.__name__ != "__enter__"
        if (starts or returns) and frame.f_code.co_filename in filenames:
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    for index in range(1, 10_000):
        countdown = index
        sys.setprofile(interrupt)
        try:
            run()
            break
        except KeyboardInterrupt:
            assert process_state() == before, index  # while the traceback is alive, as in a notebook
        finally:
            sys.setprofile(None)
        assert process_state() == before, index  # and once its suspended generators are finalized
    assert min_count < index < 9_999 and run() == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_interrupt_at_any_call_leaves_nothing_behind(dtype):
    iso, x, v = IsometryLoss(mlp().to(dtype), features=None), torch.randn(2, 4), torch.randn(1, 2, 3)
    assert_interrupts_restore_state(partial(iso, x.to(dtype), probes=v), [_scope], 100)


@pytest.mark.parametrize("outer_mode", [contextlib.nullcontext, torch.overrides.BaseTorchFunctionMode])
def test_interrupted_dispatch_restores_function_mode_stack(outer_mode):
    """torch pops the mode inside a generator while it dispatches a Python function such as F.layer_norm."""
    x = torch.randn(2, 4)

    def run():
        return _scope.Scope(mode=SecondOrder()).run(lambda: F.layer_norm(F.dropout(x, 0), [4]).tolist())

    with outer_mode():
        assert_interrupts_restore_state(run, [contextlib, torch.overrides, _intercepts], 30)


def test_threads_may_overlap_in_any_order():
    model, x, before = mlp().half(), torch.randn(2, 4).half(), process_state()
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def gradient(loss):
        return gradients(loss(model, features=None)(x, generator=torch.Generator().manual_seed(0)), model)

    def ordinary():
        return gradients(model(x).square().sum(), model)

    expected = [gradient(PathLengthLoss), gradient(IsometryLoss), ordinary()]

    def meet(*_):
        mine, other = (
            (first_in, second_in) if threading.current_thread().name.endswith("0") else (second_in, first_out)
        )
        if threading.current_thread() is not threading.main_thread():
            mine.set()
            assert other.wait(20)

    with model[1].register_forward_hook(meet), ThreadPoolExecutor(2) as pool:
        first = pool.submit(gradient, PathLengthLoss)
        assert first_in.wait(20)
        meanwhile = ordinary()
        second = pool.submit(gradient, IsometryLoss)
        first.result()
        first_out.set()
        actual = [first.result(), second.result(), meanwhile]
    assert all(relative_error(*pair) == 0 for pair in zip(actual, expected, strict=True))
    assert process_state() == before


def test_two_threads_take_turns_at_forward_mode():
    model, x, v = mlp(), torch.randn(2, 4), torch.randn(1, 2, 3)
    iso = IsometryLoss(model, features=None)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: iso(x, probes=v), range(40)))
    assert all(value == values[0] for value in values)


def test_blocks_nest_and_end_on_errors():
    before = process_state()
    with pytest.raises(ZeroDivisionError), second_order(mlp()):
        with second_order():
            assert IsometryLoss(mlp(), features=None)(torch.randn(2, 4)) > 0
        _ = 1 / 0
    assert process_state() == before
