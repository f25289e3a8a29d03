"""No tracer or compiler may change a result, or lose a derivative of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from isofast import IsometryLoss, ops, patch, second_order
from isofast.ops.pairs import SILU, Dual, activation, sphere
from tests.oracle import gradients
from tests.support import relative_error, small_unet

pytestmark = pytest.mark.slow

MASK = torch.ones(5, 7, dtype=torch.bool).tril(2)

# name: (the op, the inputs' shapes)
OPS = {
    "attention": (lambda q, k, v: ops.attention(q, k, v, MASK), [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]),
    "group_norm": (lambda x, w, b: ops.group_norm_silu(x, 2, w, b), [(2, 6, 3, 2), (6,), (6,)]),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, 6, w, b), [(3, 2, 6), (6,), (6,)]),
}
INNER = {
    "activation": (lambda x: activation(Dual.unpack(x), SILU, gated=True).pack(), [(3, 6)]),
    "probe": (lambda x, v: sphere.probe(x, v, "sphere"), [(2, 5), (2, 4)]),
    "traces": (lambda x, b, c: sphere.traces(x, b, c, "chart").float(), [(2, 5), (2, 3), (2, 5)]),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def draw(shapes, batch=None):
    return [torch.randn(batch if batch and len(s) > 1 else s[0], *s[1:], requires_grad=True) for s in shapes]


def with_gradients(f, xs):
    ys = f(*xs)
    ys = ys if isinstance(ys, tuple | list) else [ys]
    return [*ys, *torch.autograd.grad(sum(y.sin().sum() for y in ys), xs, materialize_grads=True)]


def func_pair(op):
    return lambda *xs: func.jvp(op, xs, tuple(x.cos() for x in xs))


def raw_pair(op):
    def pair(*xs):
        with forward_ad.dual_level():
            y = op(*(forward_ad.make_dual(x, x.cos()) for x in xs))
            return tuple(forward_ad.unpack_dual(y))

    return pair


def func_grad(op):
    return func.grad(lambda *xs: op(*xs).sin().sum())


@pytest.mark.parametrize("form", [lambda op: op, func_pair, raw_pair, func_grad])
@pytest.mark.parametrize("name", OPS)
def test_ops_compile_as_one_graph(name, form):
    op, shapes = OPS[name]
    f, xs = form(op), draw(shapes)
    for backend in "eager", "aot_eager":
        compiled = torch.compile(f, fullgraph=True, backend=backend)
        assert relative_error(with_gradients(compiled, xs), with_gradients(f, xs)) < 1e-5


@pytest.mark.parametrize("name", OPS)
def test_a_compiled_op_takes_other_batch_sizes(name):
    op, shapes = OPS[name]
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for xs in draw(shapes, 2), draw(shapes, 4), draw(shapes, 5):
        assert relative_error(with_gradients(compiled, xs), with_gradients(op, xs)) < 1e-5


@pytest.mark.parametrize("mode", ["real", "fake"])
@pytest.mark.parametrize("name", OPS | INNER)
def test_a_trace_holds_the_kernels_and_can_be_differentiated(name, mode):
    op, shapes = (OPS | INNER)[name]
    options = {"tracing_mode": mode, "_allow_non_fake_inputs": True}
    traced, xs = make_fx(op, **options)(*draw(shapes)), draw(shapes)
    assert f"isofast.{name}" in traced.code
    assert relative_error(with_gradients(func_pair(traced), xs), with_gradients(func_pair(op), xs)) < 1e-4

    def step(*xs):
        return with_gradients(raw_pair(op), xs)

    assert relative_error(make_fx(step, **options)(*draw(shapes))(*xs), step(*xs)) < 1e-5


class Wrapped(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, w, b):
        return self.op(x, w, b)


@pytest.mark.parametrize("name", OPS)
def test_exported_programs_keep_their_gradients(name):
    op, shapes = OPS[name]
    recorded, xs = torch.export.export(Wrapped(op), tuple(draw(shapes))).module(), draw(shapes)
    assert relative_error(with_gradients(recorded, xs), with_gradients(op, xs)) < 1e-5


def test_a_patched_model_compiles_as_one_graph():
    unet, x, t = patch(small_unet()), torch.randn(2, 3, 8, 8), torch.tensor([1, 900])
    graphs = []
    output = torch.compile(unet, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x, t)
    expected = gradients(unet(x, t).sample.sin().sum(), unet)
    assert len(graphs) == 1 and relative_error(gradients(output.sample.sin().sum(), unet), expected) < 1e-3


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.qkv, self.out = nn.Linear(1, 8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, z, t):
        h = ops.layer_norm(z + self.time(t[:, None, None]), 8)
        q, k, v = self.qkv(h).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.out(ops.attention(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="its Inductor fails on `func.jvp` of stock layers")
def test_a_mean_flow_step_compiles_with_inductor():
    model, (z, velocity), t = Transformer(), torch.randn(2, 2, 5, 8), torch.rand(2)

    def loss(z, t):
        u, rate = func.jvp(model, (z, t), (velocity, torch.ones_like(t)))
        return F.mse_loss(u, velocity - t[:, None, None] * rate)

    actual = gradients(torch.compile(loss, fullgraph=True)(z, t), model)
    assert relative_error(actual, gradients(loss(z, t), model)) < 1e-4


def isometry(model, x):
    return model(x).square().mean() + IsometryLoss(model, features=None)(x, probes=x.flatten(1)[None, :, 1:])


def shared(model, x):
    output, reg = IsometryLoss(model, features=None).with_output(x, probes=x.flatten(1)[None, :, 1:])
    return output.square().mean() + reg


def gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    with second_order(model):
        y = model(x)
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum()


def tangent_penalty(model, x):
    with second_order(model):
        return func.jvp(model, (x,), (x.cos(),))[1].square().sum()


@pytest.mark.parametrize("objective", [isometry, shared, gradient_penalty, tangent_penalty])
def test_a_compiled_step_that_calls_backward(objective):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.LayerNorm(3), nn.Linear(3, 2))
    x = torch.randn(2, 2, 5, 5)
    expected, compiled = (
        gradients(objective(model, x), model),
        torch.compile(lambda x: objective(model, x).backward(), backend="aot_eager"),
    )
    for _ in range(2):
        model.zero_grad()
        compiled(x)
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        assert relative_error(grads, expected) < 1e-4
