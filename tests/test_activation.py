"""GELU and SiLU, alone and gated, against their definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isofast.ops._activation import KINDS, Activation, activation
from isofast.ops._rule import Dual
from tests.rules import DTYPES, check_rule, threads
from tests.support import backend

BACKENDS = pytest.mark.parametrize("name", ["triton", "cpp"])


def check(x, kind, gated):
    definition = Activation(kind, gated).definition
    check_rule(lambda pair: activation(pair, kind, gated), definition, [x], [torch.randn_like(x)])


@pytest.mark.slow
@BACKENDS
@given(
    shape=st.sampled_from([(6,), (3, 14), (2, 5, 48), (3, 2100)]),
    dtype=DTYPES,
    kind=st.sampled_from(KINDS),
    gated=st.booleans(),
    strided=st.booleans(),
)
def test_kernels_match_definition(name, shape, dtype, kind, gated, strided):
    with backend(name) as device:
        check((2 * torch.randn(*shape, 1 + strided)).to(device, dtype)[..., 0], kind, gated)


@pytest.mark.parametrize("gated", [False, True])
def test_threads_share_long_rows(gated):
    with threads(3):
        check(torch.randn(5, 40_002), KINDS[0], gated)


@BACKENDS
@pytest.mark.parametrize("kind", KINDS)
def test_far_from_zero_it_is_a_ramp(name, kind):
    with backend(name) as device:
        x = torch.tensor([-1e30, -1e4, -100, 100, 1e4, 1e30], device=device, requires_grad=True)
        y, slope = activation(Dual(x, torch.ones_like(x)), kind)
        [curve] = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close((y, slope, curve), (x.relu(), (x > 0).float(), torch.zeros_like(x)))


@BACKENDS
@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_nan(name, kind):
    with backend(name) as device:
        x = torch.full((3,), torch.nan, device=device)
        assert all(t.isnan().all() for t in activation(Dual(x, torch.ones_like(x)), kind))


def test_a_gate_needs_two_halves():
    with pytest.raises(ValueError, match="even width, not 3"):
        activation(Dual(torch.ones(2, 3)), KINDS[0], gated=True)
