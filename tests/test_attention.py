"""`attention` as a user calls it: SDPA's results, the plain definition, errors and memory."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness import peak_memory
from isofast.ops._attention import attend, attention, softmax
from isofast.ops._attention.rule import Attention
from isofast.ops._rule import Dual, stack
from tests.support import DEVICE, TOLERANCE, relative_error


def draw(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


def math_attention(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def blinding_mask(*shape, additive=False):
    """A random mask under which the second query sees nothing."""
    visible = torch.rand(shape, device=DEVICE) < 0.7
    visible[..., 1:2, :] = False
    return torch.randn(shape, device=DEVICE).masked_fill(~visible, -math.inf) if additive else visible


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 8), (7, 8), (7, 3)], {"scale": 0.7}),
        ([(2, 5, 8), (2, 7, 8), (2, 7, 8)], {"is_causal": True}),
        ([(2, 3, 7, 8), (2, 3, 5, 8), (2, 3, 5, 8)], {"is_causal": True}),
        ([(2, 3, 5, 8), (3, 7, 8), (2, 1, 7, 8)], {"attn_mask": (5, 7)}),
        ([(2, 3, 2, 5, 8), (2, 1, 2, 7, 8), (3, 1, 7, 4)], {"attn_mask": (2, 1, 1, 5, 7)}),
        ([(2, 3, 2, 5, 8)] * 3, {"attn_mask": (2, 1, 5)}),
        ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True, "attn_mask": (6, 5, 7)}),
        ([(2, 6, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)], {"enable_gqa": True}),
    ],
)
def test_results_and_gradients_are_sdpas(shapes, options, dtype):
    qkv = draw(*shapes, dtype=dtype)
    shape = options.get("attn_mask")
    for mask in [None] if shape is None else [blinding_mask(*shape), blinding_mask(*shape, additive=True)]:
        actual, expected = (f(*qkv, **options | {"attn_mask": mask}) for f in (attention, math_attention))
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        assert relative_error(actual, expected) < TOLERANCE[dtype]
        grad = torch.randn_like(expected)
        grads = [torch.autograd.grad(y, qkv, grad) for y in (actual, expected)]
        assert relative_error(*grads) < TOLERANCE[dtype]


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(batch, queries, keys):
    qkv = draw((batch, 2, queries, 8), (batch, 2, keys, 8), (batch, 2, keys, 5))
    y = attention(*qkv, torch.ones(queries, keys, dtype=torch.bool, device=DEVICE))
    assert y.shape == (batch, 2, queries, 5)
    assert not any(t.any() for t in (y, *torch.autograd.grad(y.sum(), qkv)))


def test_autocast_casts_as_for_sdpa():
    q, k, v = draw(*[(1, 2, 9, 8)] * 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = attention(query=q, key=k.bfloat16(), value=v, attn_mask=torch.zeros(9, 9, device=DEVICE))
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert torch.equal(y, attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), y.new_zeros(9, 9)))


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "additive"])
def test_the_definition_against_finite_differences(kind):
    mask = blinding_mask(3, 4, additive=kind == "additive") if kind in ("bool", "additive") else None

    def value(q, k, v):
        return attention(q, k, v, mask, is_causal=kind == "causal")

    def tangent(*tensors):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(value(*map(forward_ad.make_dual, tensors[:3], tensors[3:]))).tangent

    tensors = draw(*[(3, 2), (4, 2), (4, 2)] * 2, dtype=torch.float64)
    assert gradcheck(value, tensors[:3], check_forward_ad=True)
    assert gradgradcheck(value, tensors[:3], check_fwd_over_rev=True)
    assert gradcheck(tangent, tensors)


def test_softmax_has_a_gradient_through_its_tangent():
    def tangent(x, x_dot):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(softmax(forward_ad.make_dual(x, x_dot), 0)).tangent

    x, x_dot = draw((4, 3), (4, 3), dtype=torch.float64)
    assert relative_error(softmax(1000 * x, 0), torch.softmax(1000 * x, 0)) < TOLERANCE[torch.float64]
    assert gradcheck(tangent, (x, x_dot))


def _dual(f, q, bias):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(q, forward_ad.make_dual(bias, bias.cos()))).tangent


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, q, bias: torch.autograd.grad(f(q, bias.requires_grad_()), bias),
        _dual,
        lambda f, q, bias: torch.func.grad(f, 1)(q, bias),
        lambda f, q, bias: torch.func.jvp(lambda b: f(q, b), (bias,), (bias.cos(),))[1],
        lambda f, q, bias: torch.func.jvp(lambda b: torch.func.grad(f)(q, b), (bias,), (bias.cos(),))[1],
        lambda f, q, bias: torch.func.grad(lambda b: torch.func.jvp(lambda x: f(x, b), (q,), (q,))[1])(bias),
        lambda f, q, bias: torch.autograd.grad(torch.func.grad(f)(q, bias.requires_grad_()).sum(), bias),
        lambda f, q, bias: torch.func.vmap(f, (None, 0))(q, torch.stack([bias, -bias])),
    ],
)
def test_a_mask_is_differentiated_however_it_is_asked(differentiate):
    q, bias = (t.detach() for t in draw((1, 2, 5, 8), (5, 5)))
    actual, expected = (
        differentiate(lambda q, bias, f=f: f(q, q.sin(), q.cos(), 2 * bias).square().sum(), q, bias.clone())
        for f in (attention, math_attention)
    )
    assert relative_error(actual, expected) < TOLERANCE[torch.float32]


def test_a_constant_mask_keeps_the_kernels_under_torch_func():
    q, bias = (t.detach() for t in draw((1, 2, 5, 8), (5, 5)))
    with mock.patch.object(Attention, "forward", autospec=True, side_effect=Attention.forward) as forward:
        torch.func.jvp(lambda x: attention(x, x, x, 2 * bias), (q,), (q,))
    forward.assert_called_once()


def test_dropout_drops_the_same_weights_from_the_value_and_the_tangent():
    q, k, q_dot = draw(*[(1, 1, 64, 8)] * 3)
    identity = torch.eye(64, device=DEVICE)  # as the values, it returns the weights themselves
    full = torch.func.jvp(lambda x: attention(x, k, identity), (q,), (q_dot,))
    dropped = torch.func.jvp(lambda x: attention(x, k, identity, dropout_p=0.25), (q,), (q_dot,))
    kept = dropped[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert relative_error(dropped, [x * kept / 0.75 for x in full]) < TOLERANCE[torch.float32]


def test_results_and_gradients_go_back_to_the_projections_as_views():
    q, q_dot = (t.transpose(1, 2) for t in draw(*[(2, 9, 3, 8)] * 2))
    y = attend(Dual(q, q_dot), Dual(q.sin()), Dual(q.cos()))
    grads = torch.autograd.grad(attend(Dual(q, q_dot), *[Dual(q.detach())] * 2), (q, q_dot), tuple(y))
    for pair in (y, grads):
        assert stack(*(t.transpose(1, 2).view(18, 24) for t in pair)) is not None
    assert attention(*[q.contiguous()] * 3).is_contiguous()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(8)}, r"\(..., length, width\)"),
        ({"key": torch.zeros(2, 4, 7, 6)}, "one width, got 8 and 6"),
        ({"value": torch.zeros(2, 4, 6, 8)}, "one value per key"),
        ({"key": torch.zeros(2, 2, 7, 8)}, "enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 7, 8), "enable_gqa": True}, "to divide"),
        ({"key": torch.zeros(2, 4, 7, 8).half()}, "one float dtype"),
        ({"key": torch.zeros(2, 4, 7, 8, device="meta")}, "one device"),
        ({"attn_mask": torch.zeros(7, 5)}, "does not broadcast"),
        ({"attn_mask": torch.zeros(3, 2, 4, 5, 7)}, "does not broadcast"),
        ({"attn_mask": torch.zeros(5, 7, dtype=torch.long)}, "must be bool"),
        ({"dropout_p": 1.5}, "dropout_p"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {
        "query": torch.zeros(2, 4, 5, 8),
        "key": torch.zeros(2, 4, 7, 8),
        "value": torch.zeros(2, 4, 7, 8),
    }
    with pytest.raises(ValueError, match=message):
        attention(**good | change)


def _value(f, qkv):
    f(*(x.detach() for x in qkv))


def _backward(f, qkv):
    torch.autograd.grad(f(*qkv).square().sum(), qkv)


def _double_backward(f, qkv):
    grads = torch.autograd.grad(f(*qkv).square().sum(), qkv, create_graph=True)
    torch.autograd.grad(sum(g.square().sum() for g in grads), qkv)


def _backward_through_jvp(f, qkv):
    torch.autograd.grad(torch.func.jvp(f, qkv, tuple(x.cos() for x in qkv))[1].square().sum(), qkv)


@pytest.mark.slow
@pytest.mark.parametrize("run", [_value, _backward, _double_backward, _backward_through_jvp])
def test_memory_is_a_tenth_of_math_attentions_and_linear_in_length(run):
    def peak(f, length):
        qkv = tuple(draw(*[(1, 1, length, 32)] * 3))
        return peak_memory(lambda: run(f, qkv))

    with mock.patch.object(torch, "get_num_threads", lambda: 2):  # the blocks grow with the thread count
        short, long = peak(attention, 2048), peak(attention, 4096)
    assert long <= 2.05 * short
    # Math attention's peak is its score matrices, so at 4096 it is about 16 times that at 1024.
    assert long <= 15 * peak(math_attention, 1024) / 10
