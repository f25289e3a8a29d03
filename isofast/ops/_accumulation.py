"""Moves gradient sums from the autograd engine into the kernels that produce the gradients.

Where several nodes have an edge to one tensor, the engine adds their gradients with a kernel for each sum.
Instead, a node can store its term on another of those nodes that has yet to run, and return None. The
tensor's own node and hooks wait for both, so they receive the same total.

A node that takes part has these attributes:

    pending    by graph task id, a weak reference to the `Pending` terms on it, or None once it has run
    source     the ids of one input and of that input's tangent, by their indices among its tensors
    recipient  None, or the node that takes its gradients for `source`, with a map to that node's indices
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from isofast import _torch
from isofast.ops import _backend
from isofast.ops._rule import Dual, Pending, Rule, Saved, Tensors


def get_pending(node: Any) -> Pending | None:
    """Return the terms stored on `node`, or None unless the current backward pass has yet to run it."""
    task = _torch.graph_task()
    if task not in node.pending and _torch.will_run(node):
        pending = Pending({}, [])
        node.pending[task] = weakref.ref(pending)
        # The graph task owns the terms, so that they end with it if it fails. Their graphs lead back to
        # `node`, and the garbage collector cannot see such a cycle.
        _torch.after_backward(pending.clear)
    return reference() if (reference := node.pending.get(task)) else None


def store_addends(node: Any, grads: list[Tensor | None], indices: dict[int, int]) -> None:
    """Move `grads[i]` to `node`, as the addend of its tensor `indices[i]`, where that is possible."""
    if _torch.is_traced() or _torch.in_transform() or _torch.in_dual_level() or not _torch.are_plain(grads):
        return
    if (pending := get_pending(node)) is not None:
        for index, target in indices.items():
            if (grad := grads[index]) is not None and target not in pending.addends:
                pending.addends[target], grads[index] = grad, None


def chain_gradients(x: Dual, earlier: Dual, later: Dual) -> Dual:
    """Make the backward of `earlier` add the gradient of `later` for their shared input. Return `later`.

    It has no effect unless both are direct results of ops on `x`, and the earlier op's rule accumulates.
    """
    recipient: Any = earlier.primal.grad_fn
    sender: Any = later.primal.grad_fn
    if not (hasattr(recipient, "pending") and hasattr(sender, "source")):
        return later
    rule, ids = recipient.call[0], [id(x.primal), id(x.tangent)]
    # A residual connection returns its cotangent itself, which the recipient must not overwrite.
    is_safe = not rule.in_place or (hasattr(sender, "call") and sender.call[0].in_place)
    is_shared = ids == [*recipient.source.values()] == [*sender.source.values()]
    if is_safe and is_shared and rule.accumulates(x.primal):
        indices = [*zip(sender.source, recipient.source, strict=True)]
        sender.recipient = recipient, dict(indices[: 1 if x.tangent is None else 2])
    return later


class AccumulatingNorm(Rule):
    """The backward of a norm with inputs (x, *operands), whose Triton kernels add to earlier results.

    Postponed pair backwards run first. Each launch adds the previous one's ∇x and partial sums to its own.
    """

    def compute_gradients(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        cotangents: Tensors,
        needs: Sequence[bool],
        addends: Tensors,
        prior: Tensor | None,
    ) -> Tensors:
        """Return ∇x and ∇ẋ plus `addends`, and the partial sums of the operands' gradients plus `prior`."""
        raise NotImplementedError

    def reduce_sums(self, sums: Tensor, operands: Tensors, needs: Sequence[bool]) -> list[Any]:
        """Return the gradients of the operands and then of their tangents, from the partial `sums`."""
        raise NotImplementedError

    def accumulates(self, x: Tensor) -> bool:
        return _backend.select(x) == "triton" and not _torch.is_traced()

    def postpones(self, inputs: Any, tangents: Tensors, grad_dot: Tensor, needs: Sequence[bool]) -> bool:
        return self.accumulates(inputs[0])

    def backward(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        grad: Any,
        grad_dot: Any,
        needs: Sequence[bool],
        pending: Pending | None = None,
    ) -> Tensors:
        n, d_x, d_x_dot, sums = len(inputs), None, None, None
        if pending:
            d_x = pending.addends.pop(0, None)
            d_x_dot = pending.addends.pop(n, None) if tangents else None
            while pending.pairs:
                dots, statistics, cotangent = pending.pairs.pop()
                d_x, _, sums = self.compute_gradients(
                    inputs, dots, statistics, (None, cotangent), [*needs[:n], *[False] * n], (d_x, None), sums
                )
        d_x, d_x_dot, sums = self.compute_gradients(
            inputs, tangents, saved, (grad, grad_dot), needs, (d_x, d_x_dot), sums
        )
        rest: list[Any] = [None] * (2 * n - 2)
        if sums is not None:
            operands = *inputs[1:], *(tangents or ())[1:]
            rest = self.reduce_sums(sums, operands, (*needs[1:n], *needs[n + 1 :]))
        return (d_x, *rest[: n - 1], d_x_dot, *rest[n - 1 :])[: len(needs)]
