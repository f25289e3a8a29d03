"""Every op through every way of differentiating it, against its definition in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

from isofast import ops, second_order
from isofast.ops.pairs import GELU, Dual, activation, add_gated, rotary_norm
from tests.support import DEVICE, backend, relative_error


def routed(function):
    def op(*args):
        with second_order():
            return function(*args)

    return op


def conv(x, weight, bias):
    return F.conv2d(x, weight, bias, stride=2, padding=1)


def standardised(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def plain_group_norm_silu(x, weight, bias):
    z = standardised(x.reshape(2, 2, -1)).view_as(x) * weight[:, None, None] + bias[:, None, None]
    return z * z.sigmoid()


def plain_attention(q, k, v):
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def create_tables(x):
    angles = torch.arange(12.0, device=x.device).view(3, 4)
    return angles.cos(), angles.sin()


# name: (the op, its definition, the inputs' shapes)
OPS = {
    "attention": (ops.attention, plain_attention, [(1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)]),
    "group_norm_silu": (
        lambda x, w, b: ops.group_norm_silu(x, 2, w, b),
        plain_group_norm_silu,
        [(2, 6, 3, 2), (6,), (6,)],
    ),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, (6,), w, b),
        lambda x, w, b: standardised(x) * w + b,
        [(3, 2, 6), (6,), (6,)],
    ),
    "rms_norm": (
        lambda x, w, b: ops.rms_norm(x + b, (6,), w, 1e-5),
        lambda x, w, b: (x + b) / ((x + b).square().mean(-1, keepdim=True) + 1e-5).sqrt() * w,
        [(3, 2, 6), (6,), (6,)],
    ),
    "gated GELU": (
        lambda x, w, b: activation(Dual.unpack(x * w + b), GELU, gated=True).pack(),
        lambda x, w, b: (x * w + b)[..., :3] * F.gelu((x * w + b)[..., 3:]),
        [(3, 2, 6), (6,), (6,)],
    ),
    "gated residual": (
        lambda x, h, gate: add_gated(Dual.unpack(x), Dual.unpack(h), gate).pack(),
        lambda x, h, gate: x + gate[:, None] * h,
        [(2, 3, 4), (2, 3, 4), (2, 4)],
    ),
    "rotary norm": (
        lambda x, w, b: rotary_norm(Dual.unpack(x), w, b, 1e-5, False, *create_tables(x)).pack(),
        lambda x, w, b: apply_rotary_emb(standardised(x) * w + b, create_tables(x), sequence_dim=1),
        [(1, 3, 2, 4), (4,), (4,)],
    ),
    "conv": (routed(conv), conv, [(2, 2, 4, 3), (3, 2, 3, 3), (3,)]),
    "linear as conv": (routed(F.linear), F.linear, [(2, 65, 8), (2048, 8), (2048,)]),
    "linear": (routed(F.linear), F.linear, [(2, 3, 4), (5, 4), (5,)]),
}
ALL = (0, 1, 2)


def leaves(tensors):
    return [t.clone().requires_grad_() for t in tensors]


def grad(output, inputs, **options):
    return torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True, **options)


def scalar(f):
    return lambda *xs: f(*xs).sin().sum()


def duals(xs, us):
    return [forward_ad.make_dual(x, u) for x, u in zip(xs, us, strict=True)]


def backward(f, xs, us):
    xs = leaves(xs)
    return grad(f(*xs), xs)


def double_backward(f, xs, us):
    xs = leaves(xs)
    return torch.autograd.grad(grad(f(*xs), xs, create_graph=True), xs, us)


def forward_mode(f, xs, us):
    with forward_ad.dual_level():
        return [
            forward_ad.unpack_dual(f(*xs[:i], *duals(xs, us)[i : i + 1], *xs[i + 1 :])).tangent for i in ALL
        ]


def backward_through_jvp(f, xs, us):
    xs, us = leaves(xs), leaves(us)
    with forward_ad.dual_level():
        y, y_dot = forward_ad.unpack_dual(f(*duals(xs, us)))
    return grad(y + y_dot, xs + us)


def backward_inside_the_level(f, xs, us):
    xs, us = leaves(xs), leaves(us)
    with forward_ad.dual_level():
        y, y_dot = forward_ad.unpack_dual(f(*duals(xs, us)).sin())
        return grad(y + y_dot, xs + us)


def forward_over_reverse(f, xs, us):
    with forward_ad.dual_level():
        xs = duals(leaves(xs), us)
        return [forward_ad.unpack_dual(g).tangent for g in grad(f(*xs), xs, create_graph=True)]


def backward_through_func_jvp(f, xs, us):
    xs = leaves(xs)
    return grad(func.jvp(f, tuple(xs), us)[1], xs)


def func_jvp(f, xs, us):
    return func.jvp(f, xs, us)


def func_vjp(f, xs, us):
    y, pull = func.vjp(f, *xs)
    return pull(y.cos())


def func_grad_of_jvp(f, xs, us):
    return func.grad(scalar(lambda *xs: func.jvp(f, xs, us)[1]), ALL)(*xs)


def func_jvp_of_grad(f, xs, us):
    return func.jvp(func.grad(scalar(f), ALL), xs, us)[1]


def func_grad_of_grad(f, xs, us):
    return func.grad(scalar(func.grad(scalar(f))), ALL)(*xs)


def func_jvp_of_jvp(f, xs, us):
    return func.jvp(lambda *xs: func.jvp(f, xs, us)[1], xs, us)[1]


def func_vmap(f, xs, us):
    return func.vmap(func.grad(scalar(f)), (0, None, None))(torch.stack([xs[0], us[0]]), *xs[1:])


def func_jacrev(f, xs, us):
    return func.jacrev(lambda *xs: f(*xs).flatten()[:3], ALL)(*xs)


def func_hessian(f, xs, us):
    return func.hessian(scalar(lambda x, w, b: f(x, w, xs[2] * b)), 2)(*xs[:2], us[2].flatten()[0])


def third_derivative(f, xs, us):
    xs = leaves(xs)
    result = f(*xs)
    for _ in range(2):
        result = grad(result, xs, create_graph=True)[0]
        result = result / result.detach().abs().max()  # the sine of a large number would magnify rounding
    return grad(result, xs)


def third_through_a_tangent(f, xs, us):
    xs = leaves(xs)
    return grad(grad(func.jvp(f, tuple(xs), us)[1], xs, create_graph=True)[0], xs)


def func_jvp_of_grad_of_grad(f, xs, us):
    return func.jvp(func.grad(scalar(func.grad(scalar(f))), ALL), xs, us)[1]


def func_grad_of_jvp_of_grad(f, xs, us):
    return func.grad(scalar(lambda *xs: func.jvp(func.grad(scalar(f)), xs, us)[1]), ALL)(*xs)


def hvp(f, xs, us):
    return functional.hvp(scalar(f), xs, us)[1]


def of_one_bias(f, xs):
    return lambda b: f(*xs[:2], xs[2] * b[0] + b[1]).sin().flatten()[:3]


def vectorized_jacobians(f, xs, us):
    jacobian = partial(functional.jacobian, of_one_bias(f, xs), us[2].flatten()[:2], vectorize=True)
    return jacobian(), jacobian(strategy="forward-mode")


def vectorized_hessians(f, xs, us):
    hessian = partial(functional.hessian, scalar(of_one_bias(f, xs)), us[2].flatten()[:2], vectorize=True)
    return hessian(), hessian(outer_jacobian_strategy="forward-mode")


ROUTES = [
    backward,
    double_backward,
    forward_mode,
    backward_through_jvp,
    backward_inside_the_level,
    forward_over_reverse,
    backward_through_func_jvp,
    func_jvp,
    func_vjp,
    func_grad_of_jvp,
    func_jvp_of_grad,
    func_grad_of_grad,
    func_jvp_of_jvp,
    func_vmap,
    func_jacrev,
    func_hessian,
    third_derivative,
    third_through_a_tangent,
    func_jvp_of_grad_of_grad,
    func_grad_of_jvp_of_grad,
    hvp,
    vectorized_jacobians,
    vectorized_hessians,
]


def inputs(name, device=DEVICE, dtype=torch.float32):
    return [tuple(torch.randn(s, device=device, dtype=dtype) / 2 for s in OPS[name][2]) for _ in range(2)]


def widened(tensors):
    return tuple(t.double() for t in tensors)


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", OPS)
def test_each_route_equals_the_definition(name, route):
    (op, definition, _), (xs, us) = OPS[name], inputs(name)
    assert relative_error(route(op, xs, us), route(definition, widened(xs), widened(us))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("route", [double_backward, backward_through_jvp, func_jvp_of_grad])
@pytest.mark.parametrize(
    "name", ["attention", "group_norm_silu", "layer_norm", "gated residual", "rotary norm"]
)
def test_triton_kernels_take_the_same_routes(name, route):
    (op, definition, _), (xs, us) = OPS[name], inputs(name)
    with backend("triton"):
        actual = route(op, xs, us)
    assert relative_error(actual, route(definition, widened(xs), widened(us))) < 1e-4


@pytest.mark.parametrize("name", ["conv", "linear"])
def test_gradcheck(name):
    xs = leaves(inputs(name, dtype=torch.float64)[0])
    assert gradcheck(OPS[name][0], xs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(OPS[name][0], xs, check_fwd_over_rev=True, fast_mode=True)
