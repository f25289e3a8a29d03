"""Self-attention over the pixels of an image, as in `UNet2DModel`."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import (
    Attention,
    AttnProcessor,
    AttnProcessor2_0,
    XFormersAttnProcessor,
)
from torch import Tensor, nn

from isofast._torch import children_of, no_autocast, no_torch_function
from isofast.ops.pairs import Dual, attend, chain_gradients, constant, group_norm, linear, residual_add
from isofast.patching._blocks.parts import (
    add,
    has_processor,
    is_batch,
    is_part,
    laid_out_as,
    pays,
    to_channels_last,
)
from isofast.patching._blocks.resnet import GROUP_NORMS
from isofast.patching._scope import local


def attention(block: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    extras = (*args, *(value for name, value in kwargs.items() if name != "temb"))
    if any(extra is not None for extra in extras) or not is_batch(hidden_states, 4) or not _is_stock(block):
        return None
    x, norm = Dual.unpack(hidden_states).map(to_channels_last), block.group_norm
    batch, channels, height, width = hidden_states.shape
    normed = group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps, stacked=True)
    h = normed.map(lambda t: t.permute(0, 2, 3, 1).reshape(batch, 1, -1, channels))
    one_head = block.heads == 1 and block.inner_dim == channels and batch * height * width >= 2 * channels
    q, k, v, weight, bias = _folded(block, h) if one_head else _projected(block, h)
    # Torch's own kernels are the faster for one derivative, except for a wide head on a CPU.
    second_order = local.scope is not None and local.scope.mode is not None
    if second_order or q.tangent is not None or (hidden_states.is_cpu and block.heads == 1):
        h = chain_gradients(k, q, attend(q, k, v))
    else:
        h = Dual(F.scaled_dot_product_attention(q.primal, k.primal, (v or k).primal))
    h = h.map(lambda t: (t if block.heads == 1 else t.transpose(1, 2)).reshape(batch, height, width, -1))
    h = linear(h, weight).map(lambda t: t.permute(0, 3, 1, 2))
    y = residual_add(h, x, bias, 1 / block.rescale_output_factor)
    return laid_out_as(chain_gradients(x, normed, y), hidden_states)


def _projected(block: Any, h: Dual) -> tuple[Any, ...]:
    """Q, K and V as (batch, heads, tokens, width), then the output's weight and bias."""
    parts, out = (block.to_q, block.to_k, block.to_v), block.to_out[0]
    qkv = linear(h, torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))

    def split(t: Tensor | None) -> Any:
        return [None] * 3 if t is None else t.view(t.shape[0], t.shape[2], 3, block.heads, -1).unbind(2)

    pairs = zip(split(qkv.primal), split(qkv.tangent), strict=True)
    return *(Dual(*pair).map(lambda t: t.transpose(1, 2)) for pair in pairs), out.weight, out.bias


def _folded(block: Any, h: Dual) -> tuple[Any, ...]:
    """The same for one head, with two projections of the tokens in place of four.

    The keys' weight moves into the queries', and the values' into the output's, so K = V = h. The keys'
    bias shifts whole rows of scores and has no effect; it stays in the graph, which DDP expects.
    """
    q, k, v, out = block.to_q, block.to_k, block.to_v, block.to_out[0]

    def fold() -> tuple[Any, ...]:
        with no_autocast():
            keys = k.weight.T
            query = keys @ q.weight, torch.addmv(0 * k.bias, keys, q.bias)
            return query, (out.weight @ v.weight, add(out.weight @ v.bias, out.bias))

    query, output = constant.once(q.weight, block, fold)
    return linear(h, *query), h, None, *output


def _is_stock(block: Any) -> bool:
    parts = children_of(block)
    return (
        has_processor(block, AttnProcessor2_0, AttnProcessor, XFormersAttnProcessor)
        and block.residual_connection
        and block.scale_qk
        and block.spatial_norm is block.norm_q is block.norm_k is None
        and is_part(parts.get("group_norm"), *GROUP_NORMS)
        and all(
            is_part(part, nn.Linear) and part.bias is not None and part.out_features == block.inner_dim
            for part in (block.to_q, block.to_k, block.to_v)
        )
        and is_part(block.to_out[0], nn.Linear)
        and is_part(dropout := block.to_out[1], nn.Dropout)
        and not (dropout.training and dropout.p)
    )


class FusedAttention(Attention):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if pays(hidden_states):
            with no_torch_function():
                if (y := attention(self, hidden_states, *args, **kwargs)) is not None:
                    return y
        return super().forward(hidden_states, *args, **kwargs)
