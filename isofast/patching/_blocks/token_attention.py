"""diffusers' attention layers over (N, L, C) tokens on explicit pairs, with torch function modes disabled."""

from collections.abc import Iterable, Sequence
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0, JointAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch import Tensor

from isofast.ops.pairs import Dual, attend, concatenate, rotary_norm, row_norm
from isofast.patching._blocks.attention import FusedAttention
from isofast.patching._blocks.layers import apply_dropout, get_norm_arguments, project, run_module
from isofast.patching._blocks.parts import has_processor, is_batch, is_part

_HEAD_NORMS = "norm_q", "norm_k", "norm_added_q", "norm_added_k"


def _get_head_width(layer: Any, channel_count: int) -> int:
    """As in the stock processors, which ignore `inner_dim`: it is stale once projections were pruned."""
    return layer.head_dim if type(layer) is FluxAttention else channel_count // layer.heads


def _has_known_norms(layer: Any) -> bool:
    norms = [norm for name in _HEAD_NORMS if (norm := getattr(layer, name, None)) is not None]
    width = _get_head_width(layer, layer.inner_dim)
    return all(get_norm_arguments(norm, width) is not None for norm in norms)


def _split_heads(layer: Any, x: Dual, norm: Any = None, tables: Sequence[Tensor] | None = None) -> Dual:
    """Return the projection `x` as (N, L, heads, width), after `norm` and the rotary `tables` (cos, sin)."""
    width = _get_head_width(layer, x.primal.shape[2])
    x = x.map(lambda t: t.reshape(*t.shape[:2], -1, width))
    if norm is None:
        return x
    arguments: Any = get_norm_arguments(norm, width)
    return row_norm(x, *arguments) if tables is None else rotary_norm(x, *arguments, *tables)


def _attend_heads(heads: Iterable[Dual], mask: Tensor | None = None) -> Dual:
    """Map q, k and v, as (N, L, heads, width) pairs, to an (N, L, heads·width) pair."""
    q, k, v = (x.map(lambda t: t.transpose(1, 2)) for x in heads)
    return attend(q, k, v, mask, stacked=False).map(
        lambda t: t.transpose(1, 2).reshape(len(t), t.shape[2], -1)
    )


def _project_output(layer: Any, x: Dual) -> Dual:
    return apply_dropout(layer.to_out[1], project(x, layer.to_out[0])[0])


def run_attention(layer: Any, x: Dual, context: Any, mask: Any) -> Dual:
    """Run self-attention, or cross-attention to the tensor `context`, for a `BasicTransformerBlock`."""
    if not (
        is_part(layer, Attention, FusedAttention)
        and has_processor(layer, AttnProcessor2_0)
        and layer.spatial_norm is layer.group_norm is layer.norm_cross is None
        and (layer.residual_connection, layer.rescale_output_factor) == (False, 1)
        and (context is None or (is_batch(context, 3) and len(context) == len(x.primal)))
        and (mask is None or type(mask) is Tensor)
        and _has_known_norms(layer)
    ):
        return run_module(layer, x, encoder_hidden_states=context, attention_mask=mask)
    if context is None:
        q, k, v = project(x, layer.to_q, layer.to_k, layer.to_v)
    else:
        q, k, v = *project(x, layer.to_q), *project(Dual.unpack(context), layer.to_k, layer.to_v)
    if mask is not None:
        batch, length = k.primal.shape[:2]
        mask = layer.prepare_attention_mask(mask, length, batch)
        mask = mask.view(batch, layer.heads, -1, mask.shape[-1])
    heads = _split_heads(layer, q, layer.norm_q), _split_heads(layer, k, layer.norm_k), _split_heads(layer, v)
    return _project_output(layer, _attend_heads(heads, mask))


def is_joint_attention_supported(layer: Any, tables: Any, length: int) -> bool:
    """Whether `layer` is SD3's or Flux's stock attention, and any rotary `tables` have `length` rows."""
    if is_part(layer, Attention, FusedAttention):
        is_stock = has_processor(layer, JointAttnProcessor2_0) and tables is None
    else:
        is_stock = (
            is_part(layer, FluxAttention)
            and has_processor(layer, FluxAttnProcessor)
            and not any(vars(layer.processor).values())  # such as a backend or a parallel configuration
            and not layer.fused_projections
            and (
                tables is None
                or (
                    len(tables) == 2
                    and all(is_batch(t, 2) and t.shape == (length, layer.head_dim) for t in tables)
                )
            )
            and all(getattr(layer, name, True) is not None for name in _HEAD_NORMS)
        )
    return is_stock and _has_known_norms(layer)


def attend_projections(layer: Any, projections: Sequence[Dual], tables: Sequence[Tensor] | None) -> Dual:
    """Return Flux's self-attention, without an output projection, from its q, k and v `projections`."""
    norms = layer.norm_q, layer.norm_k, None
    pairs = zip(projections, norms, strict=True)
    return _attend_heads(_split_heads(layer, x, norm, tables) for x, norm in pairs)


def run_joint_attention(layer: Any, text: Dual, image: Dual, tables: Sequence[Tensor] | None) -> list[Dual]:
    """Return the attention of both streams over all tokens. `tables` has the text's rows first."""
    lengths = text.primal.shape[1], image.primal.shape[1]
    text_tables, image_tables = (
        (None, None) if tables is None else zip(*(t.split(lengths) for t in tables), strict=True)
    )
    streams = zip(
        project(text, layer.add_q_proj, layer.add_k_proj, layer.add_v_proj),
        project(image, layer.to_q, layer.to_k, layer.to_v),
        (layer.norm_added_q, layer.norm_added_k, None),
        (layer.norm_q, layer.norm_k, None),
        strict=True,
    )
    heads = [
        concatenate(
            [_split_heads(layer, a, a_norm, text_tables), _split_heads(layer, b, b_norm, image_tables)], 1
        )
        for a, b, a_norm, b_norm in streams
    ]
    y = _attend_heads(heads)
    halves: Any = (
        [None] * 2 if t is None else [part.contiguous() for part in t.split(lengths, 1)] for t in y
    )
    text, image = map(Dual, *halves)
    return [*project(text, layer.to_add_out), _project_output(layer, image)]
