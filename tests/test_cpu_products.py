"""The CPU's special routes for products, which only large or oddly shaped operands reach."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from isofast import ops, second_order
from isofast.ops import _onednn
from tests.support import TOLERANCE, relative_error

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(pairs, pairs, pairs, st.sampled_from([3, 4, 20]), st.booleans())
def test_conv_gradients_at_few_and_many_pixels(kernel, stride, padding, size, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, weight = torch.randn(2, 3, size, size + 1).to(memory_format=layout), torch.randn(5, 3, *kernel)

    def gradients(*inputs):
        y = F.conv2d(*(t.requires_grad_() for t in inputs), None, stride, padding)
        return torch.autograd.grad(y.square().sum(), inputs)

    expected = gradients(x.double(), weight.double())
    with second_order():
        assert relative_error(gradients(x, weight), expected) < TOLERANCE[torch.float32]


@given(pairs, pairs, pairs, pairs, st.sampled_from([(1, 1), (1, 4), (3, 5)]), st.booleans())
def test_small_convs_with_channels_last_weights(channels, kernel, stride, padding, size, channels_last):
    torch.manual_seed(0)
    x = torch.randn(2, channels[0], *size).to(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    weight, bias = (
        torch.randn(channels[1], channels[0], *kernel).to(memory_format=torch.channels_last),
        torch.randn(channels[1]),
    )

    def compute_derivatives(x, weight, bias):
        inputs = [t.requires_grad_() for t in (x, weight, bias)]
        pair = torch.func.jvp(lambda x: F.conv2d(x, weight, bias, stride, padding), (x,), (x.detach().sin(),))
        return *pair, *torch.autograd.grad(sum(y.square().sum() for y in pair), inputs)

    expected = compute_derivatives(x.double(), weight.double(), bias.double())
    with second_order():
        assert relative_error(compute_derivatives(x, weight, bias), expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("op", "shapes"), [(F.linear, [(2, 70, 96), (256, 96)]), (F.conv2d, [(2, 16, 12, 12), (256, 16, 3, 3)])]
)
def test_large_layers_on_both_kinds_of_processor(op, shapes, wide, monkeypatch):
    monkeypatch.setattr(_onednn, "WIDE", wide)
    x, weight = map(torch.randn, shapes)

    def derivatives(x, weight):
        pair = torch.func.jvp(lambda x: op(x, weight), (x.requires_grad_(),), (x.detach().sin(),))
        return *pair, *torch.autograd.grad(sum(y.square().sum() for y in pair), (x, weight))

    expected = derivatives(x.double(), weight.double().requires_grad_())
    with second_order():
        assert relative_error(derivatives(x, weight.requires_grad_()), expected) < TOLERANCE[torch.float32]


@pytest.mark.slow
@pytest.mark.parametrize("queries, keys, width, causal", [(256, 256, 256, False), (1100, 1000, 160, True)])
def test_attention_on_large_products(queries, keys, width, causal, monkeypatch):
    monkeypatch.setattr(_onednn, "WIDE", True)
    calls, matmul = [], _onednn.matmul
    monkeypatch.setattr(_onednn, "matmul", lambda *args: calls.append(matmul(*args)))
    tensors = [torch.randn(1, n, 2, width).transpose(1, 2) for n in (queries, keys, keys) * 2]

    def derivatives(*tensors):
        tensors = tuple(t.requires_grad_() for t in tensors)
        pair = torch.func.jvp(lambda *qkv: ops.attention(*qkv, is_causal=causal), tensors[:3], tensors[3:])
        return *pair, *torch.autograd.grad(sum(y.square().sum() for y in pair), tensors)

    expected = derivatives(*(t.double() for t in tensors))
    assert relative_error(derivatives(*tensors), expected) < TOLERANCE[torch.float32]
    assert calls or not torch.backends.mkldnn.is_available()
