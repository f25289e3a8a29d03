import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from isofast.ops._residual import definition, residual_add
from isofast.ops._rule import Dual
from tests.rules import DTYPES, channels_last_randn, check_rule
from tests.support import backend

both_backends = pytest.mark.parametrize("name", ["cpp", "triton"])


@given(
    shape=st.sampled_from([(2, 16, 9, 9), (1, 3, 40, 41), (3, 1, 5), (2, 2560), (2, 224, 2, 3, 2)]),
    dtypes=st.tuples(DTYPES, DTYPES),
    biased=st.booleans(),
    moving=st.sampled_from([(True, True), (True, False), (False, True)]),
    scale=st.sampled_from([1.0, 0.5**0.5]),
)
def test_kernel_matches_definition(shape, dtypes, biased, moving, scale):
    def op(h, skip, bias):
        y = residual_add(h, skip, bias and bias.primal, scale)
        assert y.primal.grad_fn.name() == "_FusedBackward"
        assert y.primal.dtype == torch.promote_types(*dtypes)
        assert all(t.storage_offset() == 0 and t.stride() == h.primal.stride() for t in y if t is not None)
        return y

    with backend("triton") as device:
        inputs = [channels_last_randn(shape, dtype, device) for dtype in dtypes]
        tangents = [torch.randn_like(x) if moves else None for x, moves in zip(inputs, moving, strict=True)]
        bias = torch.randn(2 * shape[1], device=device)[::2] if biased else None
        check_rule(op, partial(definition, scale=scale), [*inputs, bias], [*tangents, None])


@both_backends
def test_other_layouts_and_a_moving_bias(name):
    with backend(name) as device, forward_ad.dual_level():
        last, first = channels_last_randn((2, 4, 3, 3), device=device), torch.randn(2, 4, 3, 3, device=device)
        bias, bias_dot = torch.randn(2, 4, device=device)
        y = residual_add(Dual(last, first), Dual(first), bias, 2.0)
        torch.testing.assert_close(y, (2 * (last + first + bias[:, None, None]), 2 * first))
        y = residual_add(Dual(last, first), Dual(last), None)
        torch.testing.assert_close(y, (2 * last, first))
        y = residual_add(Dual(last), Dual(last), forward_ad.make_dual(bias, bias_dot))
        torch.testing.assert_close(y.tangent, bias_dot[:, None, None].expand_as(last))


def test_keeps_no_input_and_copies_no_gradient():
    leaf = channels_last_randn((2, 4, 3, 3)).requires_grad_()
    h = leaf + 1
    y = residual_add(Dual(h), Dual(leaf), torch.zeros(4)).primal
    grad = torch.randn_like(y)
    assert torch.autograd.grad(y, h, grad, retain_graph=True)[0].data_ptr() == grad.data_ptr()
    alive = weakref.ref(h.untyped_storage())
    del h
    assert alive() is None


def test_wrong_bias_is_refused():
    x = Dual(channels_last_randn((2, 4, 3, 3)))
    with pytest.raises(ValueError, match=r"bias of \(3,\)"):
        residual_add(x, x, torch.zeros(3))
