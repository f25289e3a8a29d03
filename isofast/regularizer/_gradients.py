"""Gradients that are computed during the call, and delivered by the backward pass.

The model's backward pass then runs at a scale at which float16 neither overflows nor underflows, whatever
λ and the loss scale are. It also runs directly after the forward pass, which lets CUDA graphs share their
memory, and lets a model's writes to its weights be undone.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.regularizer._reduction import LossValue, Reduction

# The backward pass differentiates this multiple of the logarithm of the loss.
_LOG_SCALE = 32.0

Source = Tensor | int  # what a gradient is for: a weight, or an index into `Request.get_tensors()`
# From the loss's cotangent and the sources to their gradients, with a graph for higher derivatives.
Recompute = Callable[[Tensor, Sequence[Source]], Sequence[Tensor | None]]


class WeightAliases:
    """Other leaves on the memory of a model's weights. Their gradients trigger none of the weights' hooks.

    An alias keeps its identity from pass to pass, by which casts are batched. It lets go of the memory when
    the last `with` block ends, so that moving the model frees its weights.
    """

    def __init__(self) -> None:
        self.aliases: dict[int, Tensor] = {}  # by the id of the weight
        self.weights: dict[int, Tensor] = {}  # by the id of the alias
        self._lock = threading.RLock()
        self._block_count = 0

    def __enter__(self) -> None:
        with self._lock:
            self._block_count += 1
            for alias in self.aliases.values() if self._block_count == 1 else ():
                if (weight := self.weights[id(alias)]).is_floating_point():
                    alias.data = weight.detach()  # a batch of casts may read it before its lookup

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._block_count -= 1
            for alias in () if self._block_count else self.aliases.values():
                alias.data = alias.new_empty(0)

    def __call__(self, _: Any, weight: Any) -> Any:
        if type(weight) is not nn.Parameter:
            return weight
        with _torch.no_torch_function(), _torch.no_tracing():
            if not weight.requires_grad:
                return weight
            if (alias := self.aliases.get(id(weight))) is None:
                alias = self.aliases[id(weight)] = nn.Parameter(weight.detach())
                alias.__dict__ = weight.__dict__
                self.weights[id(alias)] = weight
            elif alias.device != weight.device or not alias.is_set_to(weight):
                alias.data = weight.detach()
        return alias


class ScaledGradients(NamedTuple):
    loss: LossValue  # detached
    scale: Tensor
    gradients: Sequence[Tensor]  # of `scale * loss.value`
    sources: Sequence[Source]
    are_copies: bool = False  # no two gradients share memory, and nothing else refers to them


def differentiate_reduction(reduction: Reduction, statistics: Tensor) -> tuple[LossValue, Tensor, Tensor]:
    """The detached loss, a scale, and the gradient of the scaled loss for `statistics`."""
    statistics = statistics.detach().requires_grad_()
    value, means = reduction.reduce_statistics(statistics)
    magnitude = value.detach().abs()
    scale = torch.where(magnitude > 1e-20, _LOG_SCALE / magnitude, 1)
    [cotangent] = torch.autograd.grad(value, statistics, scale)
    return LossValue(value.detach(), means), scale, cotangent


def attach_gradients(
    result: ScaledGradients, inputs: Sequence[Tensor], recompute: Recompute | None = None
) -> LossValue:
    """The loss as a tensor whose backward pass delivers the gradients to the weights and to `inputs`."""
    sources = [inputs[source] if type(source) is int else source for source in result.sources]
    value = _AttachGradients.apply(result.loss.value.detach().requires_grad_(), result, recompute, *sources)
    return LossValue(value, result.loss.means)


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, result: ScaledGradients, recompute: Any, *_: Tensor) -> Tensor:
        ctx.save_for_backward(result.scale, *result.gradients)
        ctx.sources, ctx.are_copies, ctx.recompute = result.sources, result.are_copies, recompute
        return value.clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            if ctx.recompute is None:
                raise NotImplementedError(
                    "the loss's gradient has no derivative in float16, or if the model changes its weights "
                    "in place"
                )
            return None, None, None, *ctx.recompute(cotangent, ctx.sources)
        scale, *gradients = ctx.saved_tensors
        gradients = [g if g.dtype.itemsize >= 4 else g.float() for g in gradients]
        if not _torch.are_plain([cotangent]):  # as with `is_grads_batched`
            gradients = [gradient * (cotangent / scale) for gradient in gradients]
        elif gradients and ctx.are_copies and not _torch.is_graph_retained():
            _torch.foreach_mul_(gradients, cotangent / scale)
        elif gradients:
            gradients = _torch.foreach_mul(gradients, cotangent / scale)
        return None, None, None, *gradients
