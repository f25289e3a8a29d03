"""Runs a rule's kernels: directly, or as `torch.library` ops when a tracer is watching.

A tracer records ops, and would miss a kernel that writes through an address. So each rule with such kernels
has two ops, `isofast::NAME` and `isofast::NAME_backward`. Their fake forms are the same methods, which
allocate their results and launch nothing on fake tensors. An op's results may not share memory, so two
halves that lie back to back travel as one tensor. Eager calls skip the dispatcher, which would double their
cost on small tensors.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from isofast import _torch
from isofast._torch import is_traced, no_autocast, no_torch_function
from isofast.ops import _plain
from isofast.ops._rule import Rule, Saved, Tensors, halves, stack

Kernels = TypeVar("Kernels", bound=type[Rule])

_LIBRARY = torch.library.Library("isofast", "FRAGMENT")


def forward(rule: Rule, n: int, tensors: Any, primal: bool) -> tuple[Any, Any, Saved]:
    """`rule.forward` on its `n` inputs, followed by their tangents if there are any."""
    with no_autocast(), no_torch_function():
        if rule.ops and (is_traced() or type(tensors[0]) is _torch.FakeTensor):
            y, y_dot, both, *saved = rule.ops[0](list(tensors), primal, *vars(rule).values())
            y, y_dot = (y, y_dot) if both is None else halves(both)
            return y, y_dot, tuple(t for t in saved if t is not None)
        if tensors[0] is not None and tensors[0].is_cuda:
            with torch.cuda.device_of(tensors[0]):
                return rule.forward(tensors[:n], tensors[n:] or None, primal)
        return rule.forward(tensors[:n], tensors[n:] or None, primal)


def backward(rule: Rule, n: int, tensors: Any, saved: Saved, grad: Any, grad_dot: Any, *rest: Any) -> Tensors:
    """`rule.backward` likewise. `rest` is its `needs`, and any `Pending` terms."""
    with no_autocast(), no_torch_function():
        if rule.ops and (is_traced() or type(tensors[0]) is _torch.FakeTensor):
            needs = list(rest[0])
            grads = list(rule.ops[1](list(tensors), list(saved), grad, grad_dot, needs, *vars(rule).values()))
            for i, both in enumerate(grads[2 * n :]):
                if both is not None:
                    grads[i], grads[n + i] = halves(both)
            return grads[: len(needs)]
        if tensors[0] is not None and tensors[0].is_cuda:
            with torch.cuda.device_of(tensors[0]):
                return rule.backward(tensors[:n], tensors[n:] or None, saved, grad, grad_dot, *rest)
        return rule.backward(tensors[:n], tensors[n:] or None, saved, grad, grad_dot, *rest)


def register(name: str, inputs: int, saves: int) -> Callable[[Kernels], Kernels]:
    """Make the ops of a rule, a dataclass of numbers and flags, that saves at most `saves` tensors."""

    def decorate(kind: Any) -> Any:
        settings = "".join(f", {field.type.__name__} {field.name}" for field in dataclasses.fields(kind))  # type: ignore[union-attr]
        kind.ops = (
            _define(
                f"{name}(Tensor?[] tensors, bool primal{settings})",
                3 + saves,
                partial(_forward_op, kind, inputs, saves),
                partial(_differentiable_forward, kind, inputs),
            ),
            _define(
                f"{name}_backward(Tensor?[] tensors, Tensor[] saved, Tensor? grad, Tensor? grad_dot, "
                f"bool[] needs{settings})",
                3 * inputs,
                partial(_backward_op, kind, inputs),
                partial(_differentiable_backward, kind, inputs),
            ),
        )
        return kind

    return decorate


def _define(signature: str, results: int, kernel: Any, differentiable: Any) -> Any:
    schema = f"{signature} -> ({', '.join(['Tensor'] * results)})"
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    op = getattr(torch.ops.isofast, name).default

    def under_autograd(*args: Any) -> Any:
        """Autograd follows an op only in a traced graph that is itself differentiated."""
        with _torch.below_autograd():
            results = op(*args)
        tensors = (t for t in _torch.tree_leaves(args) if isinstance(t, Tensor))
        followed = any(
            (t.requires_grad and torch.is_grad_enabled()) or _torch.unpack_dual(t)[1] is not None
            for t in tensors
            if t.is_floating_point()
        )
        return differentiable(results, *args) if followed else results

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, under_autograd, "Autograd")
    torch.library.register_fake(op, kernel, lib=_LIBRARY)
    return op


def _forward_op(kind: Any, n: int, saves: int, tensors: Any, primal: bool, *settings: Any) -> Any:
    with _device_of(tensors[0]), no_autocast():
        y, y_dot, saved = kind(*settings).forward(tensors[:n], tensors[n:] or None, primal)
        return _apart([*_joined(y, y_dot), *saved, *[None] * (saves - len(saved))])


def _backward_op(
    kind: Any, n: int, tensors: Any, saved: Any, grad: Any, grad_dot: Any, needs: Any, *settings: Any
) -> Any:
    with _device_of(tensors[0]), no_autocast():
        found = kind(*settings).backward(tensors[:n], tensors[n:] or None, saved, grad, grad_dot, needs)
        grads = [g if need else None for g, need in zip(found, needs, strict=True)] + [None] * n
        first, second, both = zip(*(_joined(grads[i], grads[n + i]) for i in range(n)), strict=True)
        return _apart([*first, *second, *both], grad, grad_dot)


def _device_of(t: Tensor) -> Any:
    return torch.cuda.device(t.device if t.is_cuda and not _torch.is_fake(t) else -1)


def _joined(a: Any, b: Any) -> Tensors:
    both = None if a is None or b is None or a.ndim == 0 else stack(a, b)
    return (a, b, None) if both is None else (None, None, both)


def _apart(results: Tensors, *arguments: Tensor | None) -> tuple[Tensor | None, ...]:
    """The results, each at the start of memory that no other result and none of `arguments` shares."""
    kept: list[Any] = [*arguments]
    for t in results:
        if t is not None and (
            t.storage_offset() or any(k is not None and _torch.share_memory(t, k) for k in kept)
        ):
            t = t.clone()
        kept.append(t)
    return tuple(kept[len(arguments) :])


def _differentiable_forward(
    kind: Any, n: int, results: Any, tensors: Any, primal: bool, *settings: Any
) -> Any:
    y, y_dot = _plain.pair(kind(*settings), n, tensors)
    return *_laid_out(results[:3], [y], [y_dot]), *results[3:]


def _differentiable_backward(
    kind: Any, n: int, results: Any, tensors: Any, _: Any, grad: Any, grad_dot: Any, needs: Any, *rest: Any
) -> Any:
    grads = _plain.pull(kind(*rest), n, tensors, grad, grad_dot, needs) + [None] * n
    return _laid_out(results, grads[:n], grads[n : 2 * n])


def _laid_out(results: Tensors, first: Sequence[Any], second: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """The definition's results in the places and with the strides of the kernels'."""

    def one(like: Tensor | None, *parts: Any) -> Tensor | None:
        if like is None or all(part is None for part in parts):
            return like
        filled = [torch.zeros_like(like.chunk(2)[0]) if part is None else part for part in parts]
        return torch.empty_like(like).copy_(filled[0] if len(filled) == 1 else torch.cat(filled))

    parts = [*zip(first), *zip(second), *zip(first, second, strict=True)]
    return tuple(one(like, *part) for like, part in zip(results, parts, strict=True))
