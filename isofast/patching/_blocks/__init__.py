"""Fused forward passes for diffusers' blocks.

Each is a function of the block and its arguments. It returns None if the block is no longer what it knows,
as with a LoRA adapter or a hook on a part, and the block then runs its own forward.
"""

from collections.abc import Callable
from typing import Any

from diffusers import Transformer2DModel, UNet2DConditionModel, UNet2DModel
from diffusers.models import activations, normalization
from diffusers.models.attention import BasicTransformerBlock, JointTransformerBlock
from diffusers.models.attention_processor import Attention
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.upsampling import Upsample2D
from torch import nn

from isofast.patching._blocks import transformer, transformer_blocks
from isofast.patching._blocks.attention import FusedAttention, attention
from isofast.patching._blocks.parts import runs_only
from isofast.patching._blocks.resnet import (
    FusedGroupNorm,
    FusedResnet,
    FusedUpsample,
    norm,
    resnet,
    run_downsample,
    upsample,
)

__all__ = ["IMAGE_BLOCKS", "PATCHED", "TRANSFORMER_BLOCKS", "UNETS", "runs_only"]

UNETS = (UNet2DModel, UNet2DConditionModel)

# The classes that `patch` puts in.
PATCHED: dict[type, type] = {
    nn.GroupNorm: FusedGroupNorm,
    ResnetBlock2D: FusedResnet,
    Attention: FusedAttention,
    Upsample2D: FusedUpsample,
}

# These call no other module, and gain in ordinary passes too.
IMAGE_BLOCKS: dict[type, Callable[..., Any]] = {
    nn.GroupNorm: norm,
    ResnetBlock2D: resnet,
    Attention: attention,
    Upsample2D: upsample,
}
IMAGE_BLOCKS |= {PATCHED[stock]: forward for stock, forward in IMAGE_BLOCKS.items()}
IMAGE_BLOCKS[Downsample2D] = run_downsample

TRANSFORMER_BLOCKS: dict[type, Callable[..., Any]] = {
    normalization.AdaLayerNormZero: transformer.ada_norm_zero,
    normalization.AdaLayerNormZeroSingle: transformer.ada_norm_single,
    normalization.AdaLayerNormContinuous: transformer.ada_norm_continuous,
    normalization.RMSNorm: transformer.rms_norm,
    activations.GEGLU: transformer.run_gated_activation,
    activations.SwiGLU: transformer.run_gated_activation,
    BasicTransformerBlock: transformer_blocks.run_basic_block,
    JointTransformerBlock: transformer_blocks.run_sd3_block,
    FluxTransformerBlock: transformer_blocks.run_flux_block,
    FluxSingleTransformerBlock: transformer_blocks.run_flux_single_block,
    Transformer2DModel: transformer_blocks.run_spatial_transformer,
}
