"""Wires any `Rule` into autograd, forward mode and `torch.func`.

Two nodes suffice. `_Forward` is the value or the pair, and `_Backward` is the VJP or the pair's backward.
The VJP's own derivatives need no new kernel, because ⟨ẋ, Jᵀg⟩ = ⟨Jẋ, g⟩: differentiating it is running the
pair and its backward with the roles swapped. Whatever lies beyond the kernels goes to `_plain.py`.

Throughout, `tensors` are a rule's `n` inputs, followed by their tangents if any of them has one. A GPU at a
small batch waits for this code, so the common cases come first and call little.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast._torch import are_plain, in_transform, is_view, unpack_dual
from isofast.ops import _library, _plain
from isofast.ops._accumulation import get_pending, store_addends
from isofast.ops._constant import once
from isofast.ops._rule import Dual, Pending, Rule, Saved, Tensors


def call(rule: Rule, *inputs: Tensor | None) -> Tensor:
    """Run `rule` on tensors that may carry forward-mode tangents."""
    return apply(rule, *inputs).pack()


def apply(rule: Rule, *inputs: Dual | Tensor | None) -> Dual:
    """Run `rule` on explicit pairs. A bare tensor is unpacked first."""
    if torch.compiler.is_dynamo_compiling():  # it drops the tangents of a Function that it traces
        return torch.compiler.disable(apply)(rule, *inputs)
    tensors: list[Any] = []
    tangents: list[Any] = []
    moves = False
    for x in inputs:
        primal, tangent = (None, None) if x is None else x if type(x) is Dual else Dual.unpack(x)  # type: ignore[arg-type]
        tensors.append(primal)
        tangents.append(tangent)
        moves = moves or tangent is not None
    n = len(tensors)
    if moves:
        tensors += tangents
    if rule.order >= 2 * moves and not _torch.is_recorded():
        if are_plain(tensors) and not in_transform():
            if torch.is_grad_enabled():
                return Dual(*_forward(rule, n, True, *tensors))
            return Dual(*map(_own, _library.forward(rule, n, tensors, True)[:2]))
        if suit_kernels(tensors):
            return Dual(*_push(rule, n, tensors, primal=True)[:2])
    with _torch.no_autocast():
        return Dual.unpack(rule.definition(*(x.pack() if type(x) is Dual else x for x in inputs)))


def suit_kernels(tensors: Tensors) -> bool:
    """Tensor subclasses, `vmap` and forward mode over forward mode take the definition."""
    simple = [kind for kind in _torch.transforms() if kind != "Grad"] in ([], ["Jvp"])
    return simple and all(t is None or _torch.is_ordinary(t) for t in tensors)


def wanted(ctx: Any, first: int, tensors: Sequence[Any]) -> Sequence[bool]:
    """Which of a node's tensor arguments, from number `first` on, lead to a gradient that was asked for.

    `ctx.needs_input_grad` would also name the weights during `autograd.grad(h, x)`.
    """
    if _torch.is_whole_backward():
        return ctx.needs_input_grad[first : first + len(tensors)]
    edges = iter(ctx.next_functions)
    return [t is not None and _torch.will_run(next(edges)[0]) for t in tensors]


def _own(t: Any) -> Any:
    """Detached, a result is not a view in autograd's eyes, so callers may change it in place."""
    return t.detach() if t is not None and is_view(t) else t


def _given(tensors: Tensors) -> bool:
    return any([t is not None for t in tensors])  # noqa: C419  (a generator costs a call for each)


def _readable(tensors: Tensors) -> list[Any]:
    return [None if t is None else _torch.materialized(t) for t in tensors]


def _has_tangent(t: Tensor | None) -> bool:
    return t is not None and t.is_floating_point() and unpack_dual(t)[1] is not None


def _push(rule: Rule, n: int, tensors: Tensors, primal: bool) -> tuple[Any, Any, Saved]:
    y, y_dot, *saved = _TransformableForward.apply(rule, n, primal, *tensors)
    return y, y_dot, tuple(saved)


def _pull(
    rule: Rule, n: int, tensors: Tensors, saved: Saved, grad: Any, grad_dot: Any, needs: Sequence[bool]
) -> Tensors:
    """The gradients for `tensors`, whatever they and the cotangents are."""
    if not any(needs) or (grad is None and grad_dot is None):
        return [None] * len(needs)
    readable = all(t is None or _torch.is_ordinary(t) for t in (grad, grad_dot, *tensors))
    if not readable or rule.order < 1 + (len(tensors) > n):
        return _plain.pull(rule, n, tensors, grad, grad_dot, needs)
    return _TransformableBackward.apply(rule, n, None, tuple(needs), grad, grad_dot, *tensors, *saved)


def _level_witness() -> Tensor | None:
    """A tensor that has a tangent for as long as the current dual level stays open."""
    if not _torch.in_dual_level() or in_transform() or _torch.is_traced():
        return None
    return Dual(torch.empty(1, device="cpu"), torch.empty(1, device="cpu")).pack()


class _Forward(torch.autograd.Function):
    """(rule, n, primal, *tensors) → (y, ẏ)"""

    @staticmethod
    def forward(ctx: Any, rule: Rule, n: int, primal: bool, *tensors: Tensor | None) -> tuple[Any, ...]:
        y, y_dot, saved = _library.forward(rule, n, tensors, primal)
        _Forward.remember(ctx, rule, n, tensors, saved, True)
        return _own(y), _own(y_dot)

    @staticmethod
    def remember(ctx: Any, rule: Rule, n: int, tensors: Tensors, saved: Saved, plain: bool) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        ctx.call, ctx.recipient = (rule, n, len(tensors), plain), None
        if plain:
            ctx.pending, i = {}, rule.source_index
            ctx.source = {i: id(tensors[i]), n + i: id(tensors[n + i] if len(tensors) > n else None)}
        ctx.level = once(None, "level", _level_witness) if len(tensors) > n else None

    @staticmethod
    @torch.compiler.disable  # a compiled step may call `backward`
    def backward(ctx: Any, grad: Any, grad_dot: Any, *_: Any) -> tuple[Any, ...]:
        (rule, n, count, plain), kept = ctx.call, ctx.saved_tensors
        tensors, saved = kept[:count], kept[count:]
        needs, grads = wanted(ctx, 3, tensors), None
        pending = None
        if plain:
            task = _torch.graph_task()
            reference, ctx.pending[task] = ctx.pending.get(task), None
            pending = reference and reference()
        plain, dual = plain and are_plain((grad, grad_dot)) and not in_transform(), _torch.in_dual_level()

        if grad_dot is not None:
            if dual:  # torch keeps no tangent of a tangent, nor any for its gradient
                grad, grad_dot = (g if g is None else Dual.unpack(g).primal for g in (grad, grad_dot))
        elif dual and _has_tangent(ctx.level):
            # A backward pass inside the dual level is forward over reverse: put the tangents back.
            pairs = zip(tensors[:n], tensors[n:], strict=True)
            tensors, needs, plain = (
                [x if t is None else Dual(x, t).pack() for x, t in pairs],
                needs[:n],
                False,
            )
        else:
            tensors, needs, plain = tensors[:n], needs[:n], plain and not (dual and _has_tangent(grad))

        if not plain or rule.order < 1 or (grad is None and grad_dot is None) or not any(needs):
            grads = _pull(rule, n, tensors, saved, grad, grad_dot, needs)
        elif not torch.is_grad_enabled():
            terms = (pending,) if pending else ()
            grads = _library.backward(rule, n, tensors, saved, grad, grad_dot, needs, *terms)
        elif pending and grad_dot is None and needs[0] and 0 in pending.addends:
            addend = pending.addends.pop(0)
            grads = _accumulating_backward(rule, n, ctx, tuple(needs), grad, None, *tensors, *saved, addend)
        else:
            grads = _backward(rule, n, ctx, tuple(needs), grad, grad_dot, *tensors, *saved)
        grads = [g if need else None for g, need in zip(grads, needs, strict=True)]
        grads += [None] * (count - len(grads))
        if pending:
            _add_remaining(rule, tensors[:n], needs[:n], pending, grads)
        if ctx.recipient:
            store_addends(ctx.recipient[0], grads, ctx.recipient[1])
        for i in range(n):
            if needs[i] and grads[i] is None and tensors[i].ndim == 1:  # a hook on a bias expects a tensor
                grads[i] = torch.zeros_like(tensors[i])
        return None, None, None, *grads


def _add_remaining(rule: Rule, inputs: Tensors, needs: Any, pending: Pending, grads: list[Any]) -> None:
    """Add to `grads` the terms that the rule left in `pending`."""
    terms: list[Any] = [*pending.addends.items()]
    for tangents, saved, grad_dot in pending.pairs:
        n, tensors = len(inputs), [*inputs, *tangents]
        more = _pull(rule, n, tensors, saved, None, grad_dot, [*needs, *[False] * n])
        terms += enumerate(more[:n])
    pending.clear()
    for index, term in terms:
        if term is not None:
            grads[index] = term if grads[index] is None else grads[index] + term


class _Backward(torch.autograd.Function):
    """(rule, n, the forward node, needs, grad, grad_dot, *tensors, *saved) → the gradients of `tensors`"""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
        _Backward.remember(ctx, *args)
        return _Backward.compute(*args)

    @staticmethod
    def compute(rule: Rule, n: int, _: Any, needs: Any, grad: Any, grad_dot: Any, *rest: Any) -> Any:
        count = len(needs)
        grads = _library.backward(rule, n, rest[:count], rest[count:], grad, grad_dot, needs)
        return tuple([_own(g) if need else None for g, need in zip(grads, needs, strict=True)])

    @staticmethod
    def remember(ctx: Any, rule: Rule, n: int, origin: Any, needs: Any, *rest: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*rest[: 2 + len(needs)])
        ctx.call = rule, n, origin, needs, len(rest)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        rule, n, origin, asked, count = ctx.call
        if not _given(cotangents):
            return (None,) * (4 + count)
        grad, _, *inputs = kept = ctx.saved_tensors
        needs, tensors = wanted(ctx, 4, kept), [*inputs, *cotangents]
        plain = origin is not None and are_plain(cotangents) and not in_transform()
        beyond = len(asked) > n or rule.order < 2
        if not beyond and (not plain or _torch.in_dual_level()):
            given = [t for t in (grad, *tensors) if t is not None]
            beyond = not all(map(_torch.is_ordinary, given)) or any(map(_has_tangent, given))
        if beyond:
            grads = _plain.vjp(_pulling(rule, n, asked), kept, cotangents, needs)
            return None, None, None, None, *grads, *[None] * (count - len(grads))

        needs = [*needs[2:], *[False] * n]
        if not plain or torch.is_grad_enabled():
            _, y_dot, saved = _push(rule, n, tensors, primal=False)
            grads = _pull(rule, n, tensors, saved, None, grad, needs)  # type: ignore[assignment]
        else:
            _, y_dot, saved = _library.forward(rule, n, tensors, False)
            grads = _pull_or_postpone(origin, rule, n, tensors, saved, grad, needs)
        grads = [grads[i] if needs[i] else None for i in range(n)]
        return None, None, None, None, y_dot, None, *grads, *[None] * (count - 2 - n)


class _AccumulatingBackward(torch.autograd.Function):
    """A VJP with `_Backward`'s arguments and then an addend for its first result."""

    @staticmethod
    def forward(ctx: Any, rule: Rule, n: int, origin: Any, needs: Any, *rest: Any) -> tuple[Any, ...]:
        grad, _, *tensors, addend = rest
        _Backward.remember(ctx, rule, n, origin, needs, *rest[:-1])
        pending = Pending({0: addend.detach()}, [])
        grads = [*_library.backward(rule, n, tensors[:n], tuple(tensors[n:]), grad, None, needs, pending)]
        _add_remaining(rule, tensors[:n], needs, pending, grads)
        return tuple([_own(g) if need else None for g, need in zip(grads, needs, strict=True)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return *_Backward.backward(ctx, *cotangents), cotangents[0]


def _pull_or_postpone(
    origin: Any, rule: Rule, n: int, tensors: Tensors, saved: Saved, grad_dot: Tensor, needs: Any
) -> list[Any]:
    """Return a pair backward's gradients for the inputs, or leave them to the forward node `origin`."""
    if not any(needs):
        return [None] * n
    if rule.postpones(tensors[:n], tensors[n:], grad_dot, needs) and (pending := get_pending(origin)):
        pending.pairs.append((tensors[n:], saved, grad_dot))
        return [None] * n
    grads = [*_library.backward(rule, n, tensors, saved, None, grad_dot, needs)]
    if rule.in_place and rule.accumulates(tensors[0]):  # type: ignore[arg-type]
        store_addends(origin, grads, {i: i for i in range(n) if needs[i]})
    return grads


def _pulling(rule: Rule, n: int, needs: Sequence[bool]) -> _plain.Function:
    """`_Backward` as a plain function of (grad, grad_dot, *tensors)."""
    return lambda args: _plain.pull(rule, n, args[2:], args[0], args[1], needs)


_forward, _backward = _torch.bare_apply(_Forward), _torch.bare_apply(_Backward)
_accumulating_backward = _torch.bare_apply(_AccumulatingBackward)


# The same two nodes in the form that `torch.func` requires, whose argument binding costs more than a small
# kernel. They also take the tensors that are not plain, and arguments with tangents.


def _one_by_one(node: Any, size: int, axes: Any, args: Any) -> Any:
    """`vmap` reaches a node only when a backward pass alone is mapped, as in `jacrev`."""

    def entry(i: int) -> list[Any]:
        return [a.select(axis, i) if isinstance(axis, int) else a for a, axis in zip(args, axes, strict=True)]

    columns = zip(*(node.apply(*entry(i)) for i in range(size)), strict=True)
    outputs = tuple(None if column[0] is None else torch.stack(column) for column in columns)
    return outputs, tuple(None if output is None else 0 for output in outputs)


class _TransformableForward(_Forward):
    """Its results are followed by what the rule saved."""

    @staticmethod
    def forward(rule: Rule, n: int, primal: bool, *tensors: Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        y, y_dot, saved = _library.forward(rule, n, _readable(tensors), primal)
        return _own(y), _own(y_dot), *(t.detach() for t in saved)

    @staticmethod
    def setup_context(ctx: Any, args: Any, outputs: Any) -> None:
        rule, n, ctx.primal, *tensors = args
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.save_for_forward(*tensors)
        ctx.absent = [t is None for t in outputs]
        _Forward.remember(ctx, rule, n, tensors, outputs[2:], False)

    @staticmethod
    def vmap(info: Any, axes: Any, *args: Any) -> Any:
        return _one_by_one(_TransformableForward, info.batch_size, axes, args)

    @staticmethod
    def jvp(ctx: Any, _rule: None, _n: None, _primal: None, *dots: Any) -> tuple[Any, ...]:
        """Reached only when `apply` cannot see the tangents, under an inner `torch.func.grad`."""
        (rule, n, count, _), tensors = ctx.call, ctx.saved_tensors
        if count == n and rule.order == 2:
            results = [_push(rule, n, [*tensors, *dots], primal=False)[1], None]
        else:
            results = _filled(*_plain.jvp(lambda tensors: _plain.pair(rule, n, tensors), tensors, dots))
        return *(None if absent else t for t, absent in zip(results, ctx.absent)), *[None] * (  # noqa: B905
            len(ctx.absent) - 2
        )


class _TransformableBackward(_Backward):
    @staticmethod
    def forward(*args: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return _Backward.compute(*args[:4], *_readable(args[4:]))

    @staticmethod
    def setup_context(ctx: Any, args: Any, outputs: Any) -> None:
        ctx.save_for_forward(*args[4:])
        ctx.absent = [t is None for t in outputs]
        _Backward.remember(ctx, *args)

    @staticmethod
    def vmap(info: Any, axes: Any, *args: Any) -> Any:
        return _one_by_one(_TransformableBackward, info.batch_size, axes, args)

    @staticmethod
    def jvp(ctx: Any, *dots: Any) -> Any:
        """Forward over reverse: the tangent of Jᵀg is the pair's backward, with ġ and g as its cotangents."""
        (rule, n, _, needs, _), (grad, grad_dot, *rest) = ctx.call, ctx.saved_tensors
        count, dots = len(needs), dots[4:]
        tensors, tangents = rest[:count], dots[2 : 2 + count]
        grads: Tensors
        if count > n or rule.order < 2 or not all(t is None or _torch.is_ordinary(t) for t in dots):
            grads = _plain.jvp(_pulling(rule, n, needs), [grad, grad_dot, *tensors], dots[: 2 + count])[1]
        elif _given(tangents):
            saved = _push(rule, n, [*tensors, *tangents], primal=False)[2]
            grads = _pull(rule, n, [*tensors, *tangents], saved, dots[0], grad, [*needs, *[False] * n])
        else:
            grads = _pull(rule, n, tensors, tuple(rest[n:]), dots[0], None, needs)
        likes = [None if absent else t for t, absent in zip(tensors, ctx.absent, strict=True)]
        return tuple(_filled(likes, grads[:count]))


def _filled(outputs: Tensors, tangents: Tensors) -> list[Any]:
    """Forward mode takes no None for the zero tangent of a result."""
    zipped = zip(outputs, tangents, strict=True)
    return [None if y is None else torch.zeros_like(y) if t is None else t for y, t in zipped]
