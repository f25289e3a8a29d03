"""Converts a checkpoint of OpenAI's guided-diffusion (ADM) to diffusers' `UNet2DModel`.

guided-diffusion numbers its blocks in one run: `input_blocks.N.0` is a residual block or a downsampler and
`input_blocks.N.1` its attention. diffusers groups the same layers, in the same order, by resolution.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from isofast.diffusion.header import search_header
from isofast.diffusion.model import Model
from isofast.diffusion.parts import build, refusing
from isofast.io.weights import Weights, read_weights

# OpenAI's unconditional models, all 256 channels wide, and the flags that it publishes for them.
_PUBLISHED = ("256x256_diffusion_uncond", "lsun_bedroom", "lsun_cat", "lsun_horse", "lsun_horse_nodropout")
_PUBLISHED_FLAGS = {
    "image_size": 256,
    "head_width": 64,
    "noise_schedule": "linear",
    "attention_order": "legacy",
}
_FLAGS = {
    "image_size": "image_size (--image-size)",
    "heads": "num_heads (--num-heads; guided-diffusion's default is 4) or else head_width (--head-width; "
    "its num_head_channels)",
    "noise_schedule": "noise_schedule (--noise-schedule linear or cosine)",
    "attention_order": "attention_order (--attention-order legacy, or new for use_new_attention_order)",
}
_SINGLE_FILE_KEYS = (
    rb"model\.diffusion_model\.|first_stage_model\.|(double|joint)_blocks\.0\.|middle_block\.1\.transformer_"
)
_BETA_SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
RESNET_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
OUTER_LAYERS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}


def load_adm(file: Path, **options: Any) -> Model:
    """Read an unconditional ADM trained on 1,000 timesteps to predict the noise.

    The options are what the weights do not record: see `convert_adm`.
    """
    if search_header(file, _SINGLE_FILE_KEYS):
        raise ValueError(
            f"{file} is a single-file Stable Diffusion or Flux checkpoint: open it with diffusers' "
            "from_single_file, and give the folder that save_pretrained then writes"
        )
    try:
        weights = read_weights(file)
    except ValueError as error:
        raise ValueError(f"{file} is not a guided-diffusion checkpoint: {error}") from error
    if file.stem in _PUBLISHED and len(weights.get("input_blocks.0.0.bias", ())) == 256:
        options = _PUBLISHED_FLAGS | ({"head_width": None} if "num_heads" in options else {}) | options
    return convert_adm(weights, file, **options)


def convert_adm(
    weights: Weights,
    source: Path,
    *,
    image_size: int | None = None,
    head_width: int | None = None,
    num_heads: int | None = None,
    noise_schedule: str | None = None,
    attention_order: str | None = None,
) -> Model:
    """The options are guided-diffusion's `image_size`, `num_head_channels` or `num_heads`, `noise_schedule`
    and `use_new_attention_order` ("legacy" or "new"). None is guessed, because a wrong one would load too.
    """
    with refusing(f"cannot load {source}"):
        try:
            config = _architecture(weights)
        except KeyError as error:
            raise ValueError(f"it is not a guided-diffusion UNet, for it has no {error.args[0]}") from error
    kinds = zip(config["block_out_channels"], config["down_block_types"], strict=True)
    attended = {width for width, kind in kinds if "Attn" in kind} | {config["block_out_channels"][-1]}
    if num_heads == 1 or attended == {head_width}:  # with one head, the two orders are the same
        attention_order = attention_order or "legacy"
    heads = num_heads if head_width is None else head_width
    given = zip(_FLAGS.values(), (image_size, heads, noise_schedule, attention_order), strict=True)
    if missing := [flag for flag, value in given if value is None]:
        raise ValueError(
            f"the weights in {source} do not record how the model was trained: give {'; '.join(missing)}. "
            "It must predict the noise, over 1,000 timesteps"
        )
    assert image_size is not None and noise_schedule is not None
    if attention_order not in ("legacy", "new"):
        raise ValueError(f"attention_order must be 'legacy' or 'new', not {attention_order!r}")
    if image_size < 1 or image_size % (multiple := 2 ** (len(config["block_out_channels"]) - 1)):
        raise ValueError(f"image_size must be a multiple of {multiple}, not {image_size}")
    config |= {"sample_size": image_size, **_heads(attended, head_width, num_heads)}
    scheduler = named_scheduler(noise_schedule)
    # guided-diffusion derives the noise again from the clipped image. This is diffusers' name for that.
    scheduler.register_to_config(use_clipped_model_output=True)
    with refusing(f"cannot load {source}"):
        with torch.device("meta"):
            unet = build(UNet2DModel, config)
        converted = _convert(weights, unet, head_major=attention_order == "legacy")
        unet.load_state_dict({key: t.float().contiguous() for key, t in converted.items()}, assign=True)
    return Model(unet, scheduler)


def named_scheduler(noise_schedule: str) -> DDIMScheduler:
    """1,000 timesteps on the betas that guided-diffusion calls `noise_schedule`."""
    if noise_schedule not in _BETA_SCHEDULES:
        raise ValueError(f"noise_schedule must be 'linear' or 'cosine', not {noise_schedule!r}")
    return DDIMScheduler(beta_schedule=_BETA_SCHEDULES[noise_schedule])


def _heads(widths: set[int], head_width: int | None, num_heads: int | None) -> dict[str, Any]:
    if head_width is not None and num_heads is not None:
        raise ValueError(
            "give num_heads or head_width, not both: with num_head_channels, num_heads is unused"
        )
    name, divisor = ("num_heads", num_heads or 0) if head_width is None else ("head_width", head_width)
    if divisor < 1 or any(width % divisor for width in widths):
        raise ValueError(f"{name} {divisor} does not divide the attention widths {sorted(widths)}")
    if head_width is not None or len(widths) == 1:
        return {"attention_head_dim": head_width or max(widths) // divisor}
    return {"attention_head_dim": None} | ({"num_heads": divisor} if divisor > 1 else {})


def _architecture(weights: Weights) -> dict[str, Any]:
    """Those of `UNet2DModel`'s arguments that the names and shapes of the weights give."""
    width, channels = weights["input_blocks.0.0.weight"].shape[:2]
    outputs = len(weights["out.2.weight"])
    if "label_emb.weight" in weights:
        raise ValueError("class-conditional models are not supported")
    if channels == 6 or outputs not in (channels, 2 * channels):
        raise ValueError(f"it maps {channels} channels to {outputs}: upsamplers are not supported")
    if weights["time_embed.0.weight"].shape[1] != width:
        raise ValueError("diffusers cannot express a first channel multiplier other than 1")

    # Each level of the decoder but the last ends in an upsampler, the second or third layer of a block.
    blocks = len({key.split(".")[1] for key in weights if key.startswith("output_blocks.")})
    resnet_ups, conv_ups = (
        sum(f"output_blocks.{i}.{j}.{layer}.weight" in weights for i in range(blocks) for j in (1, 2))
        for layer in ("in_layers.0", "conv")
    )
    levels = resnet_ups + conv_ups + 1
    period = blocks // levels
    firsts = [f"input_blocks.{1 + level * period}" for level in range(levels)]
    widths = [len(weights[f"{block}.0.out_layers.3.weight"]) for block in firsts]
    attends = [f"{block}.1.qkv.weight" in weights for block in firsts]

    down, up = (
        ("ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D") if resnet_ups else ("DownBlock2D", "UpBlock2D")
    )
    scale_shift = len(weights["middle_block.0.emb_layers.1.weight"]) == 2 * widths[-1]
    return {
        "in_channels": channels,
        "out_channels": outputs,
        "block_out_channels": widths,
        "layers_per_block": period - 1,
        "down_block_types": ["AttnDownBlock2D" if attention else down for attention in attends],
        "up_block_types": ["AttnUpBlock2D" if attention else up for attention in reversed(attends)],
        "downsample_type": "resnet" if resnet_ups else "conv",
        "upsample_type": "resnet" if resnet_ups else "conv",
        "resnet_time_scale_shift": "scale_shift" if scale_shift else "default",
        "attn_norm_num_groups": 32,
    }


def iterate_blocks(unet: UNet2DModel) -> Iterator[tuple[str, list[nn.Module]]]:
    """The layers of `unet`, under the name of the guided-diffusion block that holds them."""

    def layers(level: Any) -> list[list[nn.Module]]:
        attentions = getattr(level, "attentions", [])
        return [[resnet, *attentions[i : i + 1]] for i, resnet in enumerate(level.resnets)]

    down, up = [], []
    for level in unet.down_blocks:
        down += layers(level) + [[sampler] for sampler in level.downsamplers or ()]
    for level in unet.up_blocks:
        up += layers(level)
        up[-1] += level.upsamplers or ()
    yield from ((f"input_blocks.{i}", block) for i, block in enumerate(down, 1))
    if unet.mid_block is not None:
        yield "middle_block", sum(layers(unet.mid_block), [])
    yield from ((f"output_blocks.{i}", block) for i, block in enumerate(up))


def _convert(weights: Weights, unet: UNet2DModel, head_major: bool) -> Weights:
    left, converted = dict(weights), {}
    names = {module: name for name, module in unet.named_modules()}
    for kind in ("weight", "bias"):
        for ours, theirs in OUTER_LAYERS.items():
            converted[f"{ours}.{kind}"] = left.pop(f"{theirs}.{kind}")
        for block, layers in iterate_blocks(unet):
            for i, layer in enumerate(layers):
                for ours, tensor in _take(left, f"{block}.{i}", kind, layer, head_major).items():
                    converted[f"{names[layer]}.{ours}.{kind}"] = tensor
    if left:
        raise ValueError(f"an unconditional UNet has no place for {next(iter(left))}")
    return converted


def _take(left: Weights, prefix: str, kind: str, layer: Any, head_major: bool) -> Weights:
    """Remove one layer's weights or biases from `left`, and name them as diffusers does."""

    def pop(name: str) -> Tensor:
        return left.pop(f"{prefix}.{name}.{kind}")

    if isinstance(layer, ResnetBlock2D):
        return {ours: pop(theirs) for ours, theirs in RESNET_LAYERS.items() if getattr(layer, ours)}
    if not isinstance(layer, Attention):
        return {"conv": pop("op" if prefix.startswith("input") else "conv")}
    # These are 1-D convolutions of width one. In the legacy order, their rows run (head, q/k/v, channel).
    qkv, out = (pop(name).squeeze(-1) for name in ("qkv", "proj_out"))
    parts = qkv.unflatten(0, (layer.heads if head_major else 1, 3, -1)).unbind(1)
    q, k, v = (part.flatten(0, 1).clone() for part in parts)
    return {"group_norm": pop("norm"), "to_q": q, "to_k": k, "to_v": v, "to_out.0": out}
