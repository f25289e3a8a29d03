"""Work that depends on weights alone: done once where several passes need it, and in batches."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from isofast import _torch

Request = tuple[Tensor, torch.dtype, bool]  # a weight, the dtype wanted, and whether in channels-last

# A batch's gradients come back together, so larger ones would hold memory and delay DDP's buckets.
_BATCH_ELEMENTS = 2**23


class Casts:
    """The casts that one pass asked for, in order. The next pass makes each batch of them in one launch."""

    def __init__(self) -> None:
        self.batches: dict[Hashable, list[Request]] = {}

    def __reduce__(self) -> Any:
        return Casts, ()

    def learn(self, requests: list[Request]) -> None:
        self.batches, size = {}, _BATCH_ELEMENTS
        for request in requests:
            if size >= _BATCH_ELEMENTS:
                batch: list[Request] = []
                size = 0
            batch.append(request)
            size += request[0].numel()
            self.batches[_key(*request)] = batch


class _State(threading.local):
    made: dict[Hashable, Any] | None = None
    casts: Casts | None = None
    requests: dict[Hashable, Request]


state = _State()


def promise(casts: Casts | None, enabled: bool = True) -> None:
    """From now on in this thread no parameter changes, no backward pass ends and no capture begins.

    The caller ends the promise by putting `vars(state)` back as it was.
    """
    vars(state).update(made={} if enabled else None, casts=casts, requests={})


def forget() -> None:
    """A weight has changed in spite of the promise."""
    if state.made:
        state.made.clear()


def is_constant(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and state.made is not None


def once[Result](source: Tensor | None, purpose: Hashable, make: Callable[[], Result]) -> Result:
    """`make()`, which is kept for as long as the weights are constant and `source` is not written to."""
    made = state.made
    if made is None or (source is not None and source.is_inference()):
        return make()
    key = (
        purpose if source is None else (id(source), _torch.version(source), purpose, torch.is_grad_enabled())
    )
    if key not in made:
        made[key] = make(), source  # which keeps its id taken
    return made[key][0]


def cast(weight: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """`weight` in `dtype`, and in channels-last if that is asked for."""
    if weight.dtype == dtype and (
        not channels_last or weight.is_contiguous(memory_format=torch.channels_last)
    ):
        return weight
    made, request = state.made, (weight, dtype, channels_last)
    if made is None or type(weight) is not nn.Parameter or _torch.in_transform():
        return weight.to(dtype, memory_format=_format(channels_last))
    key = _key(*request)
    if key not in made:
        batch = state.casts.batches.get(key) if state.casts and not _torch.is_traced() else None
        batch = [other for other in batch or () if _key(*other) not in made]
        if len(batch) > 1:
            copies = _Cast.apply([wanted[1:] for wanted in batch], *(wanted[0] for wanted in batch))
            made.update((_key(*other), (copy, other)) for other, copy in zip(batch, copies, strict=True))
        else:
            made[key] = weight.to(dtype, memory_format=_format(channels_last)), request
    state.requests[key] = request
    return made[key][0]


def _key(weight: Tensor, dtype: torch.dtype, channels_last: bool) -> Hashable:
    return id(weight), dtype, channels_last, torch.is_grad_enabled()


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.preserve_format


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One pair with other strides or dtypes would send a whole list down torch's slow path."""
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        kind = target.dtype, source.dtype, target.device, target.is_contiguous() == source.is_contiguous()
        groups.setdefault(kind, []).append((target, source))
    for pairs in groups.values():
        _torch.foreach_copy_(*zip(*pairs, strict=True))


class _Cast(torch.autograd.Function):
    """(the dtype and layout of each, *weights) → their copies"""

    @staticmethod
    def forward(ctx: Any, forms: list[tuple[torch.dtype, bool]], *weights: Tensor) -> tuple[Tensor, ...]:
        zipped = list(zip(weights, forms, strict=True))
        copies = [
            torch.empty_like(w, dtype=dtype, memory_format=_format(last)) for w, (dtype, last) in zipped
        ]
        _copy(copies, list(weights))
        ctx.weights = weights
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(c for c, w in zip(copies, weights, strict=True) if not w.requires_grad))
        return tuple(copies)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled() or not _torch.are_plain(grads):
            return None, *grads  # autograd casts them one by one
        wide = [None if g is None else torch.empty_like(w) for g, w in zip(grads, ctx.weights, strict=True)]
        _copy(*([t for t in side if t is not None] for side in (wide, grads)))
        return None, *wide
