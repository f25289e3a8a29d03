"""Gradient terms that nodes store on each other sum to the gradients of the definition in float64."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad
from torch.utils._python_dispatch import TorchDispatchMode

from isofast.ops._group_norm import standardize
from isofast.ops.pairs import (
    SILU,
    Dual,
    activation,
    attend,
    chain_gradients,
    group_norm,
    linear,
    residual_add,
    row_norm,
)
from tests.support import TOLERANCE, backend, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

WIDTH = 8


def run_fused_block(x, weights, use_group_norm):
    """A pre-norm residual block in which two linear layers share their input and one weight is used twice."""
    scale, shift, first, second = weights
    x = Dual.unpack(x)
    normed = group_norm(x, 2, scale, shift, 1e-5) if use_group_norm else row_norm(x, scale, shift, 1e-5)
    a = linear(normed, first)
    b = chain_gradients(normed, a, linear(normed, second))
    h = linear(residual_add(activation(a, SILU), b, None), first)
    return chain_gradients(x, normed, residual_add(h, x, None)).pack()


def run_reference_block(x, weights, use_group_norm):
    scale, shift, first, second = weights
    normed = standardize(x.unflatten(1, (2 if use_group_norm else 1, -1)), 1, 1e-5).flatten(1) * scale + shift
    return x + F.linear(F.silu(F.linear(normed, first)) + F.linear(normed, second), first)


def compute_penalty(block, x, u, vjp_count=1):
    """Return the isometry loss's pattern of derivatives, and the tangent of the block's output."""
    with forward_ad.dual_level():
        y, y_dot = forward_ad.unpack_dual(block(forward_ad.make_dual(x, u)))
    vjps = [grad(y, x, y_dot * (index + 1), create_graph=True)[0] for index in range(vjp_count)]
    return sum(vjp.sin().sum() for vjp in vjps) + y_dot.cos().sum(), y_dot


def differentiate_twice_with_retained_graph(block, x, u, weights):
    penalty, _ = compute_penalty(block, x, u)
    partial = grad(penalty, weights[2], retain_graph=True)
    penalty.backward(retain_graph=True)
    penalty.backward()
    return *partial, x.grad, *(weight.grad for weight in weights)


def differentiate_two_vjps(block, x, u, weights):
    return grad(compute_penalty(block, x, u, vjp_count=2)[0], [x, *weights])


def differentiate_with_create_graph(block, x, u, weights):
    first = grad(compute_penalty(block, x, u)[0], [x, *weights], create_graph=True)
    return *first, *grad(sum(g.square().sum() for g in first), [x, *weights])


def differentiate_without_tangent(block, x, u, weights):
    y = block(x)
    (vjp,) = grad(y, x, u, create_graph=True)
    return vjp, *grad(vjp.sin().sum() + y.sin().sum(), [x, *weights])


def differentiate_constant_cotangent(block, x, u, weights):
    """The last forward node gets no cotangent, but still holds terms."""
    (vjp,) = grad(block(x), x, u, create_graph=True)
    return grad(vjp.sin().sum(), [x, *weights], materialize_grads=True)


def differentiate_with_hooks(block, x, u, weights):
    hooked, received = x * 1, []
    penalty, _ = compute_penalty(block, hooked, u)
    hooked.register_hook(lambda g: received.append(g) or 2 * g)
    weights[2].register_hook(lambda g: received.append(g.clone()))
    grads = grad(penalty, [x, *weights])
    return *grads, *sorted(received, key=len)


def differentiate_after_failed_backward(block, x, u, weights):
    penalty, y_dot = compute_penalty(block, x, u)
    with y_dot.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        grad(penalty, [x, *weights], retain_graph=True)
    return grad(penalty, [x, *weights])


def differentiate_forward_over_reverse(block, x, u, weights):
    with forward_ad.dual_level():
        grads = grad(block(forward_ad.make_dual(x, u)).sin().sum(), [x, *weights], create_graph=True)
        return [forward_ad.unpack_dual(g).tangent for g in grads]


def create_inputs():
    shapes = (2, WIDTH), (2, WIDTH), (WIDTH,), (WIDTH,), (WIDTH, WIDTH), (WIDTH, WIDTH)
    return [torch.randn(shape) / 2 for shape in shapes]


def run_route(route, run_block, inputs, use_group_norm, **conversion):
    x, u, *weights = (t.to(**conversion, copy=True).requires_grad_() for t in inputs)
    return route(lambda x: run_block(x, weights, use_group_norm), x, u, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "use_group_norm"),
    [
        (differentiate_twice_with_retained_graph, False),
        (differentiate_two_vjps, False),
        (differentiate_two_vjps, True),
        (differentiate_with_create_graph, False),
        (differentiate_without_tangent, False),
        (differentiate_without_tangent, True),
        (differentiate_constant_cotangent, False),
        (differentiate_with_hooks, False),
        (differentiate_after_failed_backward, False),
        (differentiate_forward_over_reverse, False),
    ],
)
@pytest.mark.slow
def test_gradients_match_definition(route, use_group_norm, monkeypatch):
    monkeypatch.setattr("isofast.ops._bilinear._is_light", lambda *_: False)
    inputs = create_inputs()
    expected = run_route(route, run_reference_block, inputs, use_group_norm, dtype=torch.float64)
    with backend("triton") as device:
        actual = run_route(route, run_fused_block, inputs, use_group_norm, device=device)
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert relative_error(actual_gradient, expected_gradient) < 2e-4


def test_failed_backward_frees_the_graph():
    def run_until_failure(device):
        x, u, *weights = (t.to(device).requires_grad_() for t in create_inputs())
        hidden = x * 1
        penalty, y_dot = compute_penalty(lambda x: run_fused_block(x, weights, False), hidden, u)
        y_dot.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            penalty.backward()
        return weakref.ref(hidden.untyped_storage())

    with backend("triton") as device:
        storage = run_until_failure(device)
    torch.ones(
        1, device=device, requires_grad=True
    ).sum().backward()  # the engine drops the failed task's queue
    gc.collect()
    assert storage() is None


class AddCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
        return op(*args, **kwargs or {})


def test_vjp_launches_no_add():
    with backend("triton") as device:
        x, u, *weights = (t.to(device).requires_grad_() for t in create_inputs())
        y = run_fused_block(x, weights, use_group_norm=False)
        with AddCounter() as counter:
            grad(y, x, u, create_graph=True)
    assert counter.count == 0


@pytest.mark.parametrize(
    ("width", "length", "dtype", "is_shared"),
    [(264, 3, torch.float32, True), (264, 3, torch.float16, False), (8, 3, torch.float32, True)],
)
@pytest.mark.slow
def test_attention_accumulates_into_addends(width, length, dtype, is_shared):
    """Heads of width 264 take the blocked path, and heads of width 8 the flash kernels."""

    def run_fused(x, weight):
        x = Dual.unpack(x)
        q = linear(x, weight)
        return chain_gradients(x, q, attend(q, x, None if is_shared else x)).pack()

    def run_reference(x, weight):
        scores = (F.linear(x, weight) @ x.mT / width**0.5).exp()
        return scores / scores.sum(-1, keepdim=True) @ x

    def differentiate(run, **conversion):
        x, u, weight = (t.to(**conversion, copy=True).requires_grad_() for t in inputs)
        return grad(compute_penalty(lambda x: run(x, weight), x, u)[0], [x, u, weight])

    inputs = [
        *torch.randn(2, 2, 1, length, width).div(4).to(dtype),
        torch.randn(width, width).div(8).to(dtype),
    ]
    with backend("triton") as device, mock.patch("isofast.ops._bilinear._is_light", return_value=False):
        actual = differentiate(run_fused, device=device)
    assert relative_error(actual, differentiate(run_reference, dtype=torch.float64)) < 5 * TOLERANCE[dtype]


def test_linear_keeps_tangent_addend_without_own_tangent_cotangent(monkeypatch):
    """Only the later layer's tangent reaches the loss, so the earlier layer's backward is a plain VJP."""
    x, u, _, _, first, second = create_inputs()
    with backend("triton") as device:
        pair = Dual(x.to(device).requires_grad_(), u.to(device).requires_grad_())
        earlier = linear(pair, first.to(device))
        later = chain_gradients(pair, earlier, linear(pair, second.to(device)))
        actual = grad(earlier.primal.sum() + later.tangent.sum(), pair)
    assert relative_error(actual, [weight.sum(0).expand_as(x) for weight in (first, second)]) < 1e-5
