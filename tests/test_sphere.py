"""The chart, the probe and the traces against the paper's literal definitions."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from isofast.ops import _sphere
from isofast.ops._sphere import METRICS, probe, probe_definition, traces, traces_definition
from isofast.ops._sphere.chart import chart, chart_inverse, chart_metric
from tests.support import DEVICE, TOLERANCE, relative_error

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def kernels_only():
    broken = mock.Mock(side_effect=AssertionError("left the fused path"))
    return mock.patch.multiple(_sphere, probe_definition=broken, traces_definition=broken)


def leaves(*tensors, **to):
    return [t.detach().to(**to).requires_grad_() for t in tensors]


def literal_chart(x):
    return x.norm() * x[:-1] / (x.norm() - x[-1])


def literal_inverse(z, r):
    return torch.cat([2 * r**2 * z, (r * (z @ z - r**2))[None]]) / (z @ z + r**2)


def literal_distortion(jacobian, x, metric):
    """R = J_fᵀ J_f G⁻¹ for an encoder with this Jacobian at x."""
    if metric == "ambient":
        return jacobian.T @ jacobian
    z, r = literal_chart(x), x.norm()
    j_f = jacobian @ torch.func.jacrev(literal_inverse)(z, r)
    return j_f.T @ j_f / (4 * r**4 / (z @ z + r**2) ** 2 if metric == "sphere" else 1)


def test_chart_functions_are_the_papers():
    x = 3 * torch.randn(2, 3, 5, dtype=torch.float64)
    radius, z = x.norm(dim=-1), chart(x)
    assert relative_error(z, torch.stack([literal_chart(p) for p in x.flatten(0, 1)])) < 1e-12
    assert relative_error(chart_inverse(z, radius), x) < 1e-12
    assert torch.equal(chart_inverse(z, radius[..., None]), chart_inverse(z, radius))
    assert relative_error(chart_inverse(z[0, 0], 2.5), literal_inverse(z[0, 0], torch.tensor(2.5))) < 1e-12
    jacobian = torch.func.jacrev(chart_inverse)(z[1, 2], radius[1, 2])
    assert (
        relative_error(jacobian.T @ jacobian, chart_metric(z, radius)[1, 2] * torch.eye(4).double()) < 1e-12
    )
    assert torch.autograd.gradcheck(chart, leaves(x))


def test_chart_keeps_its_digits_near_the_pole_and_in_half_precision():
    x = torch.tensor([1e-5, -2e-5, 1.0])
    assert relative_error(chart(x), literal_chart(x.double())) < 1e-5
    x = (100 * torch.randn(3072)).half()
    assert relative_error(chart_inverse(chart(x), x.float().norm()), x) < TOLERANCE[torch.float16]
    assert torch.equal(chart(torch.tensor([0.0, 0.0, -2.0])), torch.zeros(2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("metric", METRICS)
def test_a_basis_of_probes_gives_the_literal_traces_and_their_gradients(metric, dtype, device):
    exact = leaves(torch.randn(6), torch.randn(4, 6), dtype=torch.float64)
    distortion = literal_distortion(exact[1], exact[0], metric)
    expected = torch.stack([distortion.trace(), (distortion @ distortion).trace()])

    x, jacobian = leaves(*exact, dtype=dtype, device=device)
    basis = torch.eye(len(distortion), dtype=dtype, device=device)
    tiled = x.expand(len(basis), -1)
    b = probe(tiled, basis, metric) @ jacobian.T
    actual = traces(tiled, b, b @ jacobian, metric).sum(1)
    assert relative_error(probe(tiled.detach(), basis, metric) @ jacobian.T, b) < TOLERANCE[dtype]
    for i in range(2):
        grads, wanted = (
            torch.autograd.grad(out[i], inputs, retain_graph=True, materialize_grads=True)
            for out, inputs in ((actual, (x, jacobian)), (expected, exact))
        )
        assert relative_error(actual[i], expected[i]) < TOLERANCE[dtype]
        assert relative_error(grads, wanted) < TOLERANCE[dtype]


def laid_out(layout, dtype, device, *shape):
    t = torch.randn(*shape, device=device).to(dtype)
    if layout == "channels_last":
        return t.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "batch_last":
        return t.movedim(0, -1).contiguous().movedim(-1, 0)
    return torch.stack([t, t + 1], -1)[..., 0] if layout == "gaps" else t


storage = st.tuples(
    st.sampled_from(["contiguous", "channels_last", "batch_last", "gaps"]), st.sampled_from(DTYPES)
)
shapes = st.sampled_from([(3,), (1, 1, 7), (3, 5, 4), (3, 37, 41), (2, 383, 353)])


@given(st.integers(1, 3), shapes, storage, storage)
def test_probe_kernel(device, batch, shape, x_storage, v_storage):
    torch.manual_seed(0)
    x = laid_out(*x_storage, device, batch, *shape)
    v = laid_out(*v_storage, device, batch, math.prod(shape) - 1)
    with kernels_only():
        u = probe(x, v, "sphere")
    assert (u.shape, u.dtype) == (x.shape, x.dtype)
    assert relative_error(u, probe_definition(x.double(), v, "sphere")) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("metric", METRICS)
@given(st.integers(1, 3), shapes, shapes, storage, storage, storage, st.sets(st.integers(0, 2), min_size=1))
def test_trace_kernels(device, metric, batch, shape, b_shape, x_storage, b_storage, c_storage, wanted):
    torch.manual_seed(0)
    layouts = ((x_storage, shape), (b_storage, b_shape), (c_storage, shape))
    inputs = [
        laid_out(*s, device, batch, *size).requires_grad_(i in wanted) for i, (s, size) in enumerate(layouts)
    ]
    exact = leaves(*inputs, dtype=torch.float64)
    grad = (1 + torch.rand(batch, 2, device=device)).T / 1024  # keeps float16 gradients in range
    with kernels_only():
        actual = traces(*inputs, metric)
        actual.backward(grad)
    expected = traces_definition(*exact, metric)
    expected_grads = torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True)
    assert actual.dtype == torch.float64
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=0)
    for i in wanted:
        nearest = expected_grads[i].to(inputs[i].dtype)  # in float16, x's gradient can be subnormal
        assert relative_error(inputs[i].grad, nearest) < TOLERANCE[inputs[i].dtype]


def test_channels_last_tensors_are_not_copied():
    inputs = [laid_out("channels_last", torch.float32, "cpu", 2, 3, 4, 5) for _ in range(3)]
    assert all(a is b for a, b in zip(_sphere.kernels.arrange(*inputs), inputs, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_match_torch_on_every_value_and_tie(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    middles = (values[:-1].double() + values[1:].double()).float() / 2
    near = [middles.nextafter(torch.full_like(middles, bound)) for bound in (0, math.inf, -math.inf)]
    wide = torch.cat([values.float(), middles, *near, middles.new_tensor([65519.9, 65520, 1e5, 3.4e38])])
    for source, target in ((values, torch.float32), (wide, dtype)):
        pole = torch.zeros(1, len(source) + 1, dtype=target, device=device)
        pole[0, -1] = 1  # there the probe is a cast of v
        with kernels_only():
            cast = probe(pole, source[None], "sphere")[0, :-1]
        torch.testing.assert_close(cast, source.to(target), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("metric", ["sphere", "chart"])
@pytest.mark.parametrize("pole", [1, -1])
@pytest.mark.parametrize("offset", [0, 1e-40, 1e-25, 1e-13, 1e-11, 1e-7, 1e-3])
def test_at_and_near_the_poles(offset, pole, metric, device):
    x = torch.cat([offset * torch.randn(2, 4), torch.full((2, 1), 2.0 * pole)], 1).to(device).requires_grad_()
    v, jacobian = torch.randn(2, 4, device=device), torch.randn(3, 5, device=device)
    for u in (probe(x.detach(), v, metric), probe(x, v, metric)):
        assert relative_error(u, probe_definition(x.double(), v, metric)) < 1e-6
        assert relative_error(u.norm(dim=1), v.norm(dim=1)) < 1e-6 and (u * x).sum(1).abs().max() < 1e-6
        assert offset or torch.equal(u, torch.nn.functional.pad(v, (0, 1)))
    for function in (traces, traces_definition):
        out = function(x, u @ jacobian.T, u @ jacobian.T @ jacobian, metric)
        (grad,) = torch.autograd.grad(65536 * out.sum(), x, retain_graph=True)
        assert out.isfinite().all() and grad.isfinite().all()


@pytest.mark.parametrize("size", [1e-35, 1e-20, 1e20, 1e36])
def test_the_size_of_x_does_not_matter(size, device):
    x, b, c = torch.randn(3, 2, 50, device=device)
    v = b[:, 1:]
    for function in (probe, probe_definition):
        assert relative_error(function(size * x, v, "sphere"), probe(x, v, "sphere")) < 1e-6
    for function in (traces, traces_definition):
        scaled, plain = leaves(size * x, x, device=device)
        actual, expected = function(scaled, b, c, "chart"), traces(plain, b, c, "chart")
        (actual + expected).sum().backward()
        assert relative_error(actual, expected) < 1e-6
        assert relative_error(scaled.grad.double() * size, plain.grad) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("metric", METRICS)
def test_a_zero_or_non_finite_sample_gives_nan_for_itself_alone(metric, dtype, device):
    x, b, c = torch.randn(3, 5, 4, dtype=dtype, device=device)
    x[0], x[1, 0], x[2, -1], x[3, 1] = 0, math.inf, math.inf, math.nan
    assert traces(x, b, c, metric).isnan().tolist() == [[metric != "ambient", True, True, True, False]] * 2
    if metric != "ambient":
        assert probe(x, b[:, 1:], metric).isnan().tolist() == [[True] * 4] * 4 + [[False] * 4]


def objective(x, v, metric):
    """b and c depend on x, and c on b, as they do in the loss."""
    b = probe(x, v, metric) * x.sin()
    return traces(x, b, b * x.cos(), metric)


def dual_tangent(f, x, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent


def nested_gradient(f, x, t, order):
    y = (f(x) ** 2).sum()
    for _ in range(order):
        (grad,) = torch.autograd.grad(y, x, create_graph=True)
        y = (grad * t).sum()
    return grad


def dual_cotangent(f, x, t):
    out = f(x)
    return dual_tangent(lambda g: torch.autograd.grad(out, x, g)[0], torch.ones_like(out), t[:, :2].T)


DERIVATIVES = {
    "second": lambda f, x, t: nested_gradient(f, x, t, 2),
    "third": lambda f, x, t: nested_gradient(f, x, t, 3),
    "forward_ad": lambda f, x, t: dual_tangent(f, x.detach(), t),
    "dual cotangent": dual_cotangent,
    "func.jvp": lambda f, x, t: torch.func.jvp(f, (x.detach(),), (t,))[1],
    "func.hessian": lambda f, x, t: torch.func.hessian(f)(x),
    "vmap": lambda f, x, t: torch.vmap(f)(torch.stack([x, t]).detach()),
    "batched cotangents": lambda f, x, t: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("way", DERIVATIVES)
def test_other_derivatives_are_right(way, metric):
    x, t, v = torch.randn(3, 3, 5, device=DEVICE)
    v = v if metric == "ambient" else v[:, 1:]
    actual, expected = (
        DERIVATIVES[way](lambda x: objective(x, v, metric), *leaves(x, dtype=dtype), t.to(dtype))
        for dtype in (torch.float32, torch.float64)
    )
    assert relative_error(actual, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("metric", METRICS)
def test_definitions_match_finite_differences(metric):
    inputs = leaves(torch.randn(2, 4), torch.randn(2, 3 + (metric == "ambient")), dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x, v: objective(x, v, metric), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x, v: objective(x, v, metric), inputs)


def test_a_probe_that_requires_a_gradient_gets_one():
    x, v = torch.randn(2, 4), torch.randn(2, 3, requires_grad=True)
    probe(x, v, "sphere").square().sum().backward()
    assert relative_error(v.grad, 2 * v) < 1e-6


def test_results_do_not_depend_on_the_batch_or_the_threads(device):
    x, b, c = torch.randn(3, 3, 20_000, device=device)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        whole = traces(x, b, c, "chart"), probe(x, b[:, 1:], "chart")
        torch.set_num_threads(1)
        assert torch.equal(traces(x[2:], b[2:], c[2:], "chart"), whole[0][:, 2:])
        assert torch.equal(probe(x[2:], b[2:, 1:], "chart"), whole[1][2:])
    finally:
        torch.set_num_threads(threads)


def test_an_empty_batch():
    x = torch.empty(0, 2, 3)
    assert probe(x, torch.empty(0, 5), "sphere").shape == x.shape
    assert traces(x, x, x, "chart").shape == (2, 0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: probe(x, x, "sphere"), r"probes of shape \(2, 3\), not \(2, 4\)"),
        (lambda x: probe(x, x, "round"), "sphere, chart, ambient"),
        (lambda x: probe(x[:, :1], x[:, :0], "sphere"), "at least 2 floats"),
        (lambda x: probe(x.long(), x[:, 1:], "sphere"), "torch.int64"),
        (lambda x: probe(x, x[:, 1:].to("meta"), "sphere"), "on meta"),
        (lambda x: traces(x, x[:1], x, "sphere"), "batch size"),
        (lambda x: traces(x, x, x[:, 1:], "sphere"), "its shape"),
        (lambda x: chart(x[:, :1]), "at least 2 floats"),
        (lambda x: chart_inverse(x, 0), "positive"),
        (lambda x: chart_metric(x, x[0]), r"shape \(2,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(2, 4))


@pytest.mark.gpu
def test_kernels_replay_in_a_cuda_graph():
    x, b, c = torch.randn(3, 2, 10_000, device="cuda")

    def run():
        inputs = leaves(x, b, c, device="cuda")
        out = traces(*inputs, "chart")
        return probe(x, b[:, 1:], "chart"), out.detach(), *torch.autograd.grad(out.sum(), inputs)

    with kernels_only():
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = run()
        x.normal_()
        graph.replay()
        assert all(torch.equal(a, b) for a, b in zip(replayed, run(), strict=True))
