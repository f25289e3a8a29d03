"""A rule's pair and its backward from the definition alone.

They are slower than the kernels, but take tensors of any kind and have derivatives of any order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isofast._torch import in_transform, no_autocast
from isofast.ops._rule import Rule, Tensors

Function = Callable[[list[Any]], Tensors]  # None stands for zero, in arguments and results


def vjp(f: Function, primals: Tensors, cotangents: Tensors, needs: Sequence[bool]) -> list[Any]:
    """The partial gradients of ⟨cotangents, f(primals)⟩, differentiable if gradients are on."""
    slots = [i for i, need in enumerate(needs) if need and primals[i] is not None]
    given: list[Any] = []

    def run(*leaves: Tensor) -> list[Tensor]:
        replaced = dict(zip(slots, leaves, strict=True))
        outputs = f([replaced.get(i, t) for i, t in enumerate(primals)])
        ends = zip(outputs, cotangents, strict=False)
        live = [(y, g) for y, g in ends if y is not None and g is not None and y.requires_grad]
        given.extend((g, y.dtype) for y, g in live)
        return [y for y, _ in live] or [leaves[0][:0] if leaves[0].ndim else leaves[0][None][:0]]

    def cast_cotangents() -> list[Tensor]:
        """Outside `run`, whose transform would wrap them: an identity's gradient is its cotangent itself."""
        return [g.to(dtype) for g, dtype in given]

    grads: Sequence[Any] = ()
    leaves: list[Any] = [primals[i] for i in slots]
    if leaves and in_transform():
        pull = torch.func.vjp(run, *leaves)[1]
        grads = pull(cast_cotangents()) if given else ()
    elif leaves:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # One argument may depend on another. The gradients of fresh views are the partial ones.
            leaves = [t.view_as(t) if t.requires_grad else _tracked(t) for t in leaves]
            outputs = run(*leaves)
        if given:
            grads = torch.autograd.grad(
                outputs, leaves, cast_cotangents(), create_graph=again, allow_unused=True
            )
    found = dict(zip(slots, grads, strict=False))
    return [found.get(i) for i in range(len(needs))]


def _tracked(t: Tensor) -> Tensor:
    """`t` with a gradient. Unlike `detach`, this keeps a tangent."""
    return t + t.new_zeros((), requires_grad=True)


def jvp(f: Function, primals: Tensors, tangents: Tensors) -> tuple[Tensors, list[Any]]:
    """f(primals) and its tangent, as the transpose of the VJP: forward mode cannot be nested."""
    outputs, moving = f(list(primals)), [t is not None for t in tangents]
    seeds = [None if y is None else torch.zeros_like(y) for y in outputs]
    return outputs, vjp(lambda seeds: vjp(f, primals, seeds, moving), seeds, tangents, [True] * len(seeds))


def pair(rule: Rule, n: int, tensors: Tensors) -> tuple[Any, Any]:
    """(y, ẏ) from the rule's `n` inputs, followed by their tangents if there are any."""

    def value(inputs: Tensors) -> Tensors:
        with no_autocast():
            return [rule.definition(*inputs)]

    if all(t is None for t in tensors[n:]):
        return value(tensors[:n])[0], None
    (y,), (y_dot,) = jvp(value, tensors[:n], tensors[n:])
    return y, torch.zeros_like(y) if y_dot is None else y_dot  # type: ignore[arg-type]


def pull(rule: Rule, n: int, tensors: Tensors, grad: Any, grad_dot: Any, needs: Sequence[bool]) -> list[Any]:
    """What `rule.backward` gives."""
    return vjp(lambda tensors: pair(rule, n, tensors), tensors, (grad, grad_dot), needs)
