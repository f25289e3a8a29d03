import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from isofast.ops import layer_norm, rms_norm
from isofast.ops._layer_norm import LayerNorm, row_norm
from isofast.ops._rule import Dual
from tests.rules import DTYPES, check_rule
from tests.support import TOLERANCE, backend, relative_error

# From masked lanes, in the interpreter.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def check(inputs, tangents, axes=1):
    shape = tuple(inputs[0].shape[-axes:])

    def op(*pairs):
        with forward_ad.dual_level():
            x, weight, bias = (pair and pair.pack() for pair in pairs)
            return Dual.unpack(layer_norm(x, shape, weight, bias))

    def definition(x, *operands):
        operands = (None if t is None else t.flatten() for t in operands)
        return LayerNorm(1e-5).definition(x.flatten(-axes), *operands).view(x.shape)

    check_rule(op, definition, inputs, tangents)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "cpp"])
@settings(max_examples=10)
@given(
    shape=st.sampled_from([(5, 7), (2, 9, 320), (3, 1280), (33,), (2, 3, 4, 6)]),
    dtype=DTYPES,
    present=st.tuples(st.booleans(), st.booleans()),
    moving=st.tuples(*[st.booleans()] * 3),
    strided=st.booleans(),
)
def test_kernels_match_definition(name, shape, dtype, present, moving, strided):
    axes = 2 if len(shape) == 4 else 1
    with backend(name) as device:
        x = torch.randn(*shape, 1 + strided).to(device, dtype)[..., 0]
        inputs = [x, *(torch.randn(shape[-axes:], device=device) if has else None for has in present)]
        tangents = [
            torch.randn_like(t) if t is not None and m else None for t, m in zip(inputs, moving, strict=True)
        ]
        if all(t is None for t in tangents):
            tangents[0] = torch.randn_like(x)
        check(inputs, tangents, axes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "cpp"])
@settings(max_examples=15)
@given(
    shape=st.sampled_from([(3, 5, 7), (2, 70, 48), (2, 3, 2, 384), (4, 33)]),
    dtype=DTYPES,
    rms=st.booleans(),
    forms=st.tuples(*[st.sampled_from([None, "shared", "own"])] * 2),
    moving=st.booleans(),
)
def test_rms_and_modulation_match_definition(name, shape, dtype, rms, forms, moving):
    sizes = {"shared": shape[-1:], "own": (shape[0], shape[-1])}
    with backend(name) as device:
        inputs = [
            torch.randn(shape).to(device, dtype),
            *(f and torch.randn(sizes[f], device=device) for f in forms),
        ]
        tangents = [
            torch.randn_like(t) if t is not None and (moving or i == 0) else None
            for i, t in enumerate(inputs)
        ]

        def op(x, weight, bias):
            with forward_ad.dual_level():
                return row_norm(x, weight and weight.pack(), bias and bias.pack(), 1e-5, rms)

        check_rule(op, LayerNorm(1e-5, rms).definition, inputs, tangents)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_rms_norm_is_torchs(eps):
    x, weight = torch.randn(3, 2, 4) / 100, torch.randn(2, 4)
    assert relative_error(rms_norm(x, (2, 4), weight, eps), F.rms_norm(x, (2, 4), weight, eps)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "cpp"])
@pytest.mark.parametrize("shape", [(70, 48), (5, 4100)], ids=["many rows", "several chunks"])
def test_large_mean_and_outlier(name, shape):
    with backend(name) as device:
        inputs, tangents = (
            [torch.randn(s, device=device) for s in (shape, shape[1], shape[1])] for _ in "xt"
        )
        inputs[0] += 1e4
        inputs[0][0, 0] = 0
        check(inputs, tangents)


def test_gpu_backend_runs_the_kernels():
    with backend("triton") as device:
        y = layer_norm(torch.randn(2, 1, device=device, requires_grad=True), 1)
    assert y.grad_fn.name() == "_ForwardBackward"
    assert y.tolist() == [[0], [0]]


def test_definition():
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((3, 2, 4), (2, 4), (2, 4))]

    def op(x, weight, bias):
        return layer_norm(x, (2, 4), weight, bias)

    def tangent(*inputs):
        with forward_ad.dual_level():
            return Dual.unpack(op(*(forward_ad.make_dual(t, t.sin()) for t in inputs))).tangent

    assert (
        relative_error(op(*inputs), F.layer_norm(inputs[0], (2, 4), *inputs[1:])) < TOLERANCE[torch.float64]
    )
    assert torch.autograd.gradcheck(op, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, inputs)
    assert torch.autograd.gradcheck(tangent, inputs)


def test_empty_batch():
    assert layer_norm(torch.randn(0, 4), 4).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(2, 4), 3), r"ends in \(3,\)"),
        ((torch.zeros(2, 4), ()), r"ends in \(\)"),
        ((torch.zeros(2, 4, dtype=torch.int64), 4), "int64"),
        ((torch.zeros(2, 4), 4, torch.zeros(1)), r"weight must be \(4,\)"),
        ((torch.zeros(2, 4), 4, None, torch.zeros(4, device="meta")), "bias must be .* on cpu"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        layer_norm(*arguments)
