"""A model's own `autograd.Function`s, which rarely have a tangent or a backward that can be differentiated.

Their forward methods are ordinary PyTorch, so running one as part of the model gives every derivative.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.patching._checkpoint import checkpoint
from isofast.patching._mode import tangents_in
from isofast.patching._scope import Scope

_AGREES: weakref.WeakKeyDictionary[type, dict[Any, bool]] = weakref.WeakKeyDictionary()
_RECOMPUTES: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
_MOST_VERDICTS = 256


class _Recomputed(Exception):
    pass


class _Context:
    """Takes what a forward method leaves for its backward, which never runs."""

    def __init__(self, args: Any) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)

    def _ignore(self, *_: Any) -> None:
        pass

    save_for_backward = save_for_forward = mark_dirty = _ignore
    mark_non_differentiable = set_materialize_grads = _ignore


def apply(function: Any, stock: Callable[..., Any], scope: Scope, args: Any, kwargs: Any) -> Any:
    """`function.apply(*args, **kwargs)` under second derivatives. `stock` is torch's own way."""
    ours = function.__module__.startswith("isofast.")
    if ours or function.jvp is not torch.autograd.Function.jvp:
        return stock(*args, **kwargs)
    if _RECOMPUTES.get(function, True) and any(map(_is_code, args)):
        output, results = _as_checkpoint(function, args, kwargs)
        if results and function not in _RECOMPUTES:
            _RECOMPUTES[function] = Scope().run(lambda: _recomputes(stock, args, kwargs, results[0]))
        if results and _RECOMPUTES[function]:
            return output
        _RECOMPUTES[function] = False
    moves = any(tangents_in(args))
    # In forward mode the tangents show what depends on the input. Otherwise any activation may.
    tracked = scope.mode.strict and not _torch.in_dual_level()
    tracked = tracked and any(isinstance(t, Tensor) and t.grad_fn is not None for t in args)
    if function.__module__.startswith("torch.") or not (moves or (tracked and torch.is_grad_enabled())):
        return stock(*args, **kwargs)
    verdicts = _AGREES.setdefault(function, {})
    settings = tuple(v for v in (*args, *kwargs.values()) if isinstance(v, int | float | str | None))
    if settings not in verdicts:
        if len(verdicts) >= _MOST_VERDICTS:
            verdicts.clear()
        verdicts[settings] = Scope().run(lambda: _agrees(function, stock, args, kwargs))
    if verdicts[settings]:
        return _forward(function, args, kwargs)
    if moves:
        raise NotImplementedError(
            f"the autograd.Function {function.__qualname__} has no `jvp` method, and its backward is not the "
            "derivative of its forward as PyTorch sees it. Give it a `jvp`, or write it in ordinary ops"
        )
    return stock(*args, **kwargs)


def _is_code(arg: Any) -> bool:
    return callable(arg) and not isinstance(arg, type)


def _forward(function: Any, args: Any, kwargs: Any) -> Any:
    context = () if _torch.has_setup_context(function) else (_Context(args),)
    return function.forward(*context, *args, **kwargs)


def _as_checkpoint(function: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """Run a Function that is given code, as guided-diffusion's checkpoint is.

    Returns its output, and a list with the code's result if running that was all that it did.
    """
    place, grad, results = [*map(_is_code, args)].index(True), torch.is_grad_enabled(), []

    def run(*inner: Any, **named: Any) -> Any:
        with torch.set_grad_enabled(grad):
            results.append(checkpoint(args[place], inner, named))
        return results[-1]

    try:
        output = _forward(function, (*args[:place], run, *args[place + 1 :]), kwargs)
    except AttributeError:  # it wants more of the object than to call it
        if results:
            raise
        return None, []
    made = set(map(id, _torch.tree_leaves(results)))
    tensors = [leaf for leaf in _torch.tree_leaves(output) if isinstance(leaf, Tensor)]
    return output, results if len(results) == 1 and all(id(t) in made for t in tensors) else []


def _recomputes(stock: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> bool:
    """Whether the Function's backward runs its code again. A straight-through estimator's does not."""
    place = [*map(_is_code, args)].index(True)
    with _torch.outside_transforms(), torch.enable_grad():
        values = [
            *_torch.tree_map_only(Tensor, lambda t: _bare(t).requires_grad_(t.is_floating_point()), args)
        ]
        answers = [_torch.tree_map_only(Tensor, _bare, result)]

        def once(*_: Any, **__: Any) -> Any:
            if not answers:
                raise _Recomputed
            return answers.pop()

        output = stock(*values[:place], once, *values[place + 1 :], **kwargs)
        ends = [t for t in _torch.tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
        try:
            torch.autograd.backward(ends, list(map(torch.zeros_like, ends)))
        except _Recomputed:
            return True
    return False


def _bare(t: Tensor) -> Tensor:
    return _torch.unwrapped(t).detach()


def _agrees(function: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether autograd finds the gradient that the Function's own backward gives, at these arguments."""
    devices = list({t.device for t in args if isinstance(t, Tensor) and t.is_cuda})

    def gradients(run: Callable[..., Any]) -> list[Tensor]:
        values = [_bare(t) if isinstance(t, Tensor) else t for t in args]
        leaves = [t.requires_grad_() for t, old in zip(values, args, strict=True) if id(old) in followed]
        with torch.random.fork_rng(devices):
            output = run(*(t.clone() if isinstance(t, Tensor) else t for t in values))
            ends = [t for t in _torch.tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
            seeds = [torch.randn_like(t) for t in ends]
        return list(torch.autograd.grad(ends, leaves, seeds, materialize_grads=True))

    followed = {id(t) for t in args if isinstance(t, Tensor) and (t.requires_grad or any(tangents_in(t)))}
    with _torch.outside_transforms(), torch.enable_grad():
        theirs = gradients(lambda *values: stock(*values, **kwargs))
        try:
            ours = gradients(lambda *values: _forward(function, values, kwargs))
        except RuntimeError:  # such as `.numpy()` on a tensor with a gradient
            return False
    return all(
        (a - b).double().norm()
        <= (1e-2 if a.element_size() > 2 and not _torch.any_autocast() else 5e-2) * b.double().norm()
        for a, b in zip(ours, theirs, strict=True)
    )
