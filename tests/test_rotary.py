import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from isofast.ops._layer_norm import LayerNorm
from isofast.ops._layer_norm.rotary import rotary_norm
from isofast.ops._rule import Dual
from tests.rules import DTYPES, check_rule
from tests.support import backend, relative_error


@pytest.mark.slow
@settings(max_examples=4)
@given(
    shape=st.sampled_from([(2, 3, 2, 8), (1, 3, 3, 72), (2, 2, 1, 2)]),
    dtype=DTYPES,
    rms=st.booleans(),
    has_weight_tangent=st.booleans(),
)
def test_rotary_norm_matches_diffusers(shape, dtype, rms, has_weight_tangent):
    cos, sin = torch.randn(2, shape[1], shape[3])

    def run_fused(x, weight, bias):
        with forward_ad.dual_level():
            y = rotary_norm(x, weight.pack(), bias and bias.pack(), 0.1, rms, cos, sin)
        assert y.primal.grad_fn.name() == "_ForwardBackward"
        return y

    def run_reference(*inputs):
        return apply_rotary_emb(LayerNorm(0.1, rms).definition(*inputs), (cos, sin), sequence_dim=1)

    with backend("triton") as device:
        x, x_dot = torch.randn(2, *shape, device=device).to(dtype)
        weight, weight_dot, bias = torch.randn(3, shape[3], device=device)
        tangents = [x_dot, weight_dot if has_weight_tangent else None, None]
        check_rule(run_fused, run_reference, [x, weight, None if rms else bias], tangents)


def test_learned_tables_get_gradients():
    with backend("triton") as device:
        x, tables = (
            torch.randn(1, 3, 2, 4, device=device),
            torch.randn(2, 3, 4, device=device).requires_grad_(),
        )
        actual = rotary_norm(Dual(x), None, None, 0.1, True, *tables).primal
    expected = apply_rotary_emb(LayerNorm(0.1, True).definition(x, None, None), tables, sequence_dim=1)
    assert relative_error(*(torch.autograd.grad(y.sin().sum(), tables) for y in (actual, expected))) < 1e-5


def test_tables_of_wrong_length_are_rejected():
    with pytest.raises(ValueError, match=r"got \(1, 3, 2, 4\), \(5, 4\), \(5, 4\)"):
        rotary_norm(Dual(torch.zeros(1, 3, 2, 4)), None, None, 0.1, True, *torch.zeros(2, 5, 4))
