"""Whole transformer blocks on explicit pairs, for second derivatives.

Within a block, a norm's backward adds the cotangent of the residual connection around it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models import normalization
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from isofast._torch import no_torch_function
from isofast.ops.pairs import (
    Dual,
    activation,
    add_gated,
    chain_gradients,
    concatenate,
    group_norm,
    residual_add,
    split,
)
from isofast.patching._blocks.layers import (
    GELU_KINDS,
    call_module,
    cast,
    modulate,
    normalize,
    pack,
    project,
    run_feed_forward,
)
from isofast.patching._blocks.parts import is_batch, is_part, laid_out_as, to_channels_last
from isofast.patching._blocks.resnet import GROUP_NORMS, convolve
from isofast.patching._blocks.token_attention import (
    attend_projections,
    is_joint_attention_supported,
    run_attention,
    run_joint_attention,
)

_FLOAT16_MAX = 65504


def _unpack_tokens(x: Tensor) -> Dual:
    """A patch embedding leaves its tokens transposed, and each residual sum would keep that layout."""
    return Dual.unpack(x).map(Tensor.contiguous)


def _add_branch(x: Dual, normed: Dual, h: Dual, gate: Tensor | None = None) -> Dual:
    """Return x + gate·h, where `h` was computed from `normed`, which is a norm of `x`."""
    y = residual_add(h, x, None) if gate is None else add_gated(x, h, gate.expand(len(x.primal), -1))
    return chain_gradients(x, normed, y)


def _split_modulation(x: Dual, table: Tensor) -> tuple[Dual, Sequence[Tensor]]:
    """Return `x` in the dtype that modulation gives it, and the (N, C) rows of the (N, rows·C) `table`."""
    x = cast(x, torch.promote_types(x.primal.dtype, table.dtype))
    rows = table.reshape(len(table), -1, x.primal.shape[-1]).transpose(0, 1)
    dtype = torch.promote_types(table.dtype, torch.float32)
    return x, rows.to(dtype, memory_format=torch.contiguous_format, copy=True).unbind()


def _run_ada_norm(layer: Any, x: Dual, embedding: Tensor) -> tuple[Any, ...]:
    """Return `x`, its modulated norm, and the other rows of a stock `AdaLayerNormZero` or its single form."""
    table = call_module(layer.linear, call_module(layer.silu, embedding))
    x, (shift, scale, *rows) = _split_modulation(x, table)
    return x, modulate(layer.norm, x, scale, shift), *rows


def _is_ada_norm(layer: Any) -> bool:
    return is_part(layer, normalization.AdaLayerNormZero) and layer.emb is None


def _add_feed_forward(x: Dual, norm: Any, layer: Any, shift: Tensor, scale: Tensor, gate: Tensor) -> Dual:
    normed = modulate(norm, x, scale, shift)
    return _add_branch(x, normed, run_feed_forward(layer, normed), gate)


def _clip_float16(x: Dual) -> Dual:
    return Dual.unpack(pack(x).clip(-_FLOAT16_MAX, _FLOAT16_MAX)) if x.primal.dtype == torch.float16 else x


def run_basic_block(
    block: Any,
    hidden_states: Any,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    timestep: Any = None,
    cross_attention_kwargs: Any = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor | None:
    """The `BasicTransformerBlock` of Stable Diffusion, DiT or PixArt."""
    with no_torch_function():
        kind, context = block.norm_type, encoder_hidden_states
        rows: list[Tensor] = []  # the feed-forward branch's shift, scale and gate
        is_simple = block.pos_embed is vars(block)["_chunk_size"] is None and not cross_attention_kwargs
        if not (is_simple and is_batch(hidden_states, 3)):
            return None
        if kind == "layer_norm":
            x, gate = _unpack_tokens(hidden_states), None
            normed = normalize(block.norm1, x)
        elif kind == "ada_norm_single":
            table = block.scale_shift_table + timestep.reshape(len(hidden_states), 6, -1)
            x, (shift, scale, gate, *rows) = _split_modulation(
                _unpack_tokens(hidden_states), table.reshape(len(table), -1)
            )
            normed = modulate(block.norm1, x, scale, shift)
        elif kind == "ada_norm_zero" and is_part(block.norm1, normalization.AdaLayerNormZero):
            embedding = call_module(block.norm1.emb, timestep, class_labels, hidden_dtype=hidden_states.dtype)
            x, normed, gate, *rows = _run_ada_norm(block.norm1, _unpack_tokens(hidden_states), embedding)
        else:
            return None
        h = run_attention(
            block.attn1, normed, context if block.only_cross_attention else None, attention_mask
        )
        x = _add_branch(x, normed, h, gate)
        if block.attn2 is not None:
            normed = x if kind == "ada_norm_single" else normalize(block.norm2, x)
            x = _add_branch(x, normed, run_attention(block.attn2, normed, context, encoder_attention_mask))
        if rows:
            return pack(
                _add_feed_forward(
                    x, block.norm2 if kind == "ada_norm_single" else block.norm3, block.ff, *rows
                )
            )
        normed = normalize(block.norm3, x)
        return pack(_add_branch(x, normed, run_feed_forward(block.ff, normed)))


def _run_joint_block(
    block: Any, text: Any, image: Any, embedding: Any, tables: Any
) -> tuple[Dual, Dual] | None:
    """Return the text and image streams after the two-stream block of SD3 or Flux."""
    if not (
        is_batch(text, 3)
        and is_batch(image, 3)
        and _is_ada_norm(block.norm1)
        and _is_ada_norm(block.norm1_context)
        and is_joint_attention_supported(block.attn, tables, text.shape[1] + image.shape[1])
    ):
        return None
    image, normed_image, image_gate, *image_rows = _run_ada_norm(
        block.norm1, _unpack_tokens(image), embedding
    )
    text, normed_text, text_gate, *text_rows = _run_ada_norm(
        block.norm1_context, _unpack_tokens(text), embedding
    )
    text_branch, image_branch = run_joint_attention(block.attn, normed_text, normed_image, tables)
    image = _add_branch(image, normed_image, image_branch, image_gate)
    image = _add_feed_forward(image, block.norm2, block.ff, *image_rows)
    text = _add_branch(text, normed_text, text_branch, text_gate)
    return _add_feed_forward(text, block.norm2_context, block.ff_context, *text_rows), image


def run_sd3_block(
    block: Any, hidden_states: Any, encoder_hidden_states: Any, temb: Any, joint_attention_kwargs: Any = None
) -> tuple[Tensor, Tensor] | None:
    if joint_attention_kwargs or block.use_dual_attention or vars(block)["_chunk_size"] is not None:
        return None
    with no_torch_function():
        streams = _run_joint_block(block, encoder_hidden_states, hidden_states, temb, None)
        return streams and (pack(streams[0]), pack(streams[1]))


def run_flux_block(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor] | None:
    if joint_attention_kwargs:
        return None
    with no_torch_function():
        streams = _run_joint_block(block, encoder_hidden_states, hidden_states, temb, image_rotary_emb)
        return streams and (pack(_clip_float16(streams[0])), pack(streams[1]))


def run_flux_single_block(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor] | None:
    with no_torch_function():
        streams, attention = (encoder_hidden_states, hidden_states), block.attn
        if joint_attention_kwargs or not all(is_batch(stream, 3) for stream in streams):
            return None
        lengths = [stream.shape[1] for stream in streams]
        if not (
            is_part(block.norm, normalization.AdaLayerNormZeroSingle)
            and is_part(block.act_mlp, nn.GELU)
            and is_joint_attention_supported(attention, image_rotary_emb, sum(lengths))
        ):
            return None
        x, normed, gate = _run_ada_norm(block.norm, concatenate([*map(Dual.unpack, streams)], 1), temb)
        hidden, *projections = project(normed, block.proj_mlp, attention.to_q, attention.to_k, attention.to_v)
        hidden = activation(hidden, GELU_KINDS[block.act_mlp.approximate])
        hidden = concatenate([attend_projections(attention, projections, image_rotary_emb), hidden], 2)
        x = _clip_float16(_add_branch(x, normed, project(hidden, block.proj_out)[0], gate))
        text, image = split(x, lengths, 1)
        return pack(text), pack(image)


def run_spatial_transformer(
    model: Any, hidden_states: Any, encoder_hidden_states: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The `Transformer2DModel` inside a UNet, with its activations kept in channels-last."""
    return_dict, attention_options = (
        kwargs.pop("return_dict", True),
        kwargs.pop("cross_attention_kwargs", None),
    )
    if args or attention_options or any(value is not None for value in kwargs.values()):
        return None
    if not model.is_input_continuous or model.gradient_checkpointing:
        return None
    with no_torch_function():
        norm, is_linear = model.norm, model.use_linear_projection
        has_stock_projections = is_linear or (
            is_part(model.proj_in, nn.Conv2d) and is_part(model.proj_out, nn.Conv2d)
        )
        if not (is_batch(hidden_states, 4) and is_part(norm, *GROUP_NORMS) and has_stock_projections):
            return None
        x = Dual.unpack(hidden_states).map(to_channels_last)
        h = normed = group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps)
        if not is_linear:
            h = convolve(model.proj_in, h, model.proj_in.bias)
        h = h.map(lambda t: t.permute(0, 2, 3, 1).reshape(len(t), -1, t.shape[1]))
        tokens = pack(project(h, model.proj_in)[0] if is_linear else h)
        for block in model.transformer_blocks:
            tokens = call_module(block, tokens, encoder_hidden_states=encoder_hidden_states)
        h = project(Dual.unpack(tokens), model.proj_out)[0] if is_linear else Dual.unpack(tokens)
        h = h.map(lambda t: t.reshape(len(t), *hidden_states.shape[2:], -1).permute(0, 3, 1, 2))
        h, bias = (h, None) if is_linear else (convolve(model.proj_out, h), model.proj_out.bias)
        y = laid_out_as(chain_gradients(x, normed, residual_add(h, x, bias)), hidden_states)
    return Transformer2DModelOutput(sample=y) if return_dict else (y,)
