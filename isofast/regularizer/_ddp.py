"""Keeps DDP's ranks on one gradient however the trainer calls `backward`.

DDP averages one backward pass for each of its own forward passes. A separate `reg.backward()`, or a step that
goes round the wrapper, would add to each rank's gradients alone. So the loss carries a node that looks, at
the end of the backward pass, whether DDP took part, and otherwise averages the gradients itself. Doing that
to gradients that are already equal changes nothing.
"""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from isofast import _torch
from isofast.regularizer._ddp_registry import find_wrappers, get_reduced_parameters
from isofast.regularizer._model import UserModel

_PASSES: weakref.WeakKeyDictionary[DistributedDataParallel, Any] = weakref.WeakKeyDictionary()
_ARMED: weakref.WeakKeyDictionary[DistributedDataParallel, Any] = weakref.WeakKeyDictionary()


def synchronized(value: Tensor, model: UserModel) -> Tensor:
    """`value`, with that node if a DDP on several ranks holds the model."""
    if not (value.requires_grad and dist.is_available() and dist.is_initialized()):
        return value
    if dist.get_world_size() == 1:
        return value
    for ddp in [model.ddp] if model.ddp else find_wrappers(model.core):
        if ddp.require_backward_grad_sync:
            value = _Synchronize.apply(value, ddp)
    return value


class _Synchronize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, ddp: DistributedDataParallel) -> Tensor:
        ctx.ddp = ddp
        return value.clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.ddp.require_backward_grad_sync and _accumulates(ctx.ddp):
            _at_the_end(ctx.ddp, arm=True)
        return grad, None


def _accumulates(ddp: DistributedDataParallel) -> bool:
    """Whether this backward pass adds to `.grad`, which `autograd.grad` does not."""
    if _torch.is_whole_backward():
        return True
    with torch.enable_grad():
        return any(
            _torch.will_accumulate(torch.autograd.graph.get_gradient_edge(w).node)
            for w in get_reduced_parameters(ddp)
        )


@dataclass
class _Pass:
    task: int
    seen: bool = False  # by DDP
    arm: bool = False


def _at_the_end(ddp: DistributedDataParallel, arm: bool) -> None:
    """Once for each backward pass, however often and in whatever order a rank asks: all must stay in step."""
    _disarm(ddp)
    if ddp not in _PASSES or _PASSES[ddp].task != _torch.graph_task():
        _PASSES[ddp] = _Pass(_torch.graph_task())
        _torch.after_backward(partial(_finish, ddp, _PASSES[ddp]))
    # If DDP has all its gradients already, it will have finished by then. Otherwise it finishes afterwards.
    _PASSES[ddp].seen |= _torch.is_reducing(ddp)
    _PASSES[ddp].arm |= arm


def _finish(ddp: DistributedDataParallel, backward: _Pass) -> None:
    if backward.seen or _torch.is_reducing(ddp):
        _torch.after_backward(partial(_refuse_unfinished, ddp))
    else:
        _average(ddp)
    if backward.arm:
        _arm(ddp)


def _refuse_unfinished(ddp: DistributedDataParallel) -> None:
    if _torch.is_reducing(ddp):
        raise ValueError(
            "DDP was waiting for a gradient for every weight, and this backward pass gave only some. Call "
            "`backward()` on the sum of the losses, or on the regulariser after the denoising loss. If the "
            "model has weights that no loss uses, give DDP find_unused_parameters=True"
        )


def _arm(ddp: DistributedDataParallel) -> None:
    """The backward pass of another loss from the same step may follow, and would also go unseen."""
    alive = weakref.ref(ddp)

    def fire(_: Tensor) -> None:
        if (ddp := alive()) is not None and _disarm(ddp) and ddp.require_backward_grad_sync:
            _at_the_end(ddp, arm=False)

    _disarm(ddp)
    weights = get_reduced_parameters(ddp)
    weights = weights if ddp.find_unused_parameters or ddp.static_graph else weights[:1]
    _ARMED[ddp] = [weight.register_post_accumulate_grad_hook(fire) for weight in weights]
    _ARMED[ddp] += [module.register_forward_pre_hook(_on_forward) for module in (ddp, ddp.module)]


def _on_forward(module: Any, _: Any) -> None:
    for ddp in list(_ARMED):
        if module is ddp or module is ddp.module:
            _disarm(ddp)


def disarm(model: UserModel) -> None:
    """A new call begins, and must find the model without our hooks."""
    for ddp in list(_ARMED):
        if any(module is model.core for module in (ddp.module, *ddp.module.children())):
            _disarm(ddp)


def _disarm(ddp: DistributedDataParallel) -> bool:
    handles = _ARMED.pop(ddp, ())
    for handle in handles:
        handle.remove()
    return bool(handles)


@torch.no_grad()
def _average(ddp: DistributedDataParallel) -> None:
    weights, group = get_reduced_parameters(ddp), ddp.process_group
    present = torch.tensor([w.grad is not None for w in weights], dtype=torch.int32, device=weights[0].device)
    dist.all_reduce(present, group=group)
    waits = []
    for weight, count in zip(weights, present.tolist(), strict=True):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            share = (weight.grad / group.size()).contiguous()
            waits.append((weight.grad, share, dist.all_reduce(share, group=group, async_op=True)))
    for grad, share, work in waits:
        work.wait()  # type: ignore[union-attr]
        grad.copy_(share)
