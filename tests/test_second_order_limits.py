"""FlexAttention under `second_order`, and the models and calls that get an error or a warning there."""

import contextlib
import sys
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from isofast import ops, second_order
from tests.support import relative_error, small_unet

LENGTH = 12
QUERY_INDEX, KEY_INDEX = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)


def create_masks(kind):
    """Return a BlockMask and the equivalent dense mask."""
    if kind == "causal":
        block_mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, "cpu", 4)
        return block_mask, QUERY_INDEX >= KEY_INDEX
    if kind == "diagonal blocks":
        counts, indices = torch.ones(1, 1, 3).int(), torch.arange(3).int().view(1, 1, 3, 1).repeat(1, 1, 1, 3)
        return BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4), QUERY_INDEX // 4 == KEY_INDEX // 4
    return None, torch.tensor(True)


def compute_jvp(function, x, api):
    if api == "func":
        return torch.func.jvp(function, (x,), (x.cos(),))
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos())))


@pytest.mark.parametrize("api", ["func", "forward_ad"])
@pytest.mark.parametrize("has_score_mod", [False, True])
@pytest.mark.parametrize("mask_kind", [None, "causal", "diagonal blocks"])
def test_flex_attention_has_the_derivatives_of_its_definition(mask_kind, has_score_mod, api):
    x, bias = torch.randn(2, 4, LENGTH, 8, requires_grad=True), torch.randn(4, LENGTH, requires_grad=True)
    block_mask, dense_mask = create_masks(mask_kind)

    def modify_score(score, batch, head, query, key):
        return score.tanh() * (batch + 1) + bias[head][key] + 0.1 * (query - key).abs()

    def attend(x):
        options = {"block_mask": block_mask, "score_mod": modify_score if has_score_mod else None}
        return flex_attention(x, x[:, :2].sin(), x[:, 2:], enable_gqa=True, **options)

    def attend_by_definition(x):
        scores = x @ x[:, [0, 0, 1, 1]].sin().mT / 8**0.5
        if has_score_mod:
            scores = scores.tanh() * torch.tensor([1, 2]).view(2, 1, 1, 1) + bias[:, None]
            scores = scores + 0.1 * (QUERY_INDEX - KEY_INDEX).abs()
        weights = scores.exp() * dense_mask
        return weights / weights.sum(-1, keepdim=True) @ x[:, [2, 2, 3, 3]]

    results = []
    for function, context in ((attend, second_order()), (attend_by_definition, contextlib.nullcontext())):
        with context:
            output, tangent = compute_jvp(function, x, api)
        gradients = torch.autograd.grad((output * tangent).sum(), [x, bias][: 1 + has_score_mod])
        results.append([output, tangent, *gradients])
    assert max(map(relative_error, *results)) < 1e-4


def test_flex_attention_refuses_auxiliary_outputs():
    x = torch.randn(1, 1, LENGTH, 8)
    with second_order(), pytest.raises(NotImplementedError, match="flex_attention.*return_lse"):
        flex_attention(x, x, x, return_lse=True)


def test_only_a_large_score_matrix_warns(monkeypatch):
    monkeypatch.setattr(sys.modules["isofast.ops._attention.definition"], "LARGE_SCORE_BYTES", 4 * LENGTH**2)
    x, bias = torch.randn(1, 1, LENGTH, 8), torch.zeros(LENGTH, requires_grad=True)
    for options in ({"attn_mask": bias}, {"dropout_p": 0.1}):
        with pytest.warns(UserWarning, match=r"attention stores .* \(1, 1, 12, 12\)"):
            ops.attention(x, x, x, **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        ops.attention(x, x, x, bias.detach())
        ops.attention(x[:, :, 1:], x, x, bias)


@pytest.mark.parametrize(
    ("storage_dtype", "api"),
    [(torch.float8_e4m3fn, "func"), (torch.float8_e5m2, "forward_ad"), (torch.bfloat16, "func")],
)
def test_layerwise_casting_is_refused_and_the_model_stays_usable(storage_dtype, api):
    unet, x = small_unet(), torch.randn(1, 3, 8, 8)
    unet.enable_layerwise_casting(storage_dtype, torch.float32)
    expected = unet(x, 5).sample
    with second_order(unet), pytest.raises(ValueError, match="layerwise casting"):
        compute_jvp(lambda x: unet(x, 5).sample, x, api)
    with second_order(unet), torch.no_grad():
        assert relative_error(compute_jvp(lambda x: unet(x, 5).sample, x, "forward_ad")[0], expected) < 1e-4
