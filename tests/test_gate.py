import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from isofast.ops._gate import GatedResidual, add_gated
from isofast.ops._rule import Dual
from tests.rules import DTYPES, check_rule
from tests.support import backend


def run_gate(x, h, gate):
    with forward_ad.dual_level():
        return add_gated(x, h, gate.pack())


@pytest.mark.slow
@settings(max_examples=6)
@given(
    name=st.sampled_from(["triton", "cpp"]),
    shape=st.sampled_from([(2, 3, 8), (1, 65, 6), (2, 1, 131)]),
    dtype=DTYPES,
    has_float32_stream=st.booleans(),
    has_tangents=st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any),
)
def test_gate_matches_definition(name, shape, dtype, has_float32_stream, has_tangents):
    with backend(name) as device:
        x, h = torch.randn(2, *shape, device=device).to(dtype)
        gate = torch.randn(shape[0], 2 * shape[2], device=device)[:, ::2]
        inputs = [x.float() if has_float32_stream else x, h, gate]
        tangents = [torch.randn_like(t) if has else None for t, has in zip(inputs, has_tangents, strict=True)]
        check_rule(run_gate, GatedResidual().definition, inputs, tangents)


def test_gate_of_wrong_shape_is_rejected():
    x = Dual(torch.zeros(2, 3, 4))
    with pytest.raises(ValueError, match=r"got \(2, 3, 4\), \(2, 3, 4\), \(3, 4\)"):
        add_gated(x, x, torch.zeros(3, 4))
