"""A UNet's convolutional blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from isofast._torch import children_of, no_autocast, no_torch_function
from isofast.ops.pairs import Conv, Dual, backend, chain_gradients, constant, group_norm, residual_add
from isofast.patching._blocks.parts import add, is_batch, is_part, laid_out_as, pays, to_channels_last
from isofast.patching._scope import local

_SAME_3X3 = (3, 3), (1, 1), (1, 1), (1, 1), 1


def norm(layer: Any, input: Any) -> Tensor | None:
    if not is_batch(input, 4):
        return None
    return group_norm(Dual.unpack(input), layer.num_groups, layer.weight, layer.bias, layer.eps).pack()


def resnet(block: Any, input_tensor: Any, temb: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    parts, resample = children_of(block), block.upsample or block.downsample
    if args or kwargs or not is_batch(input_tensor, 4) or not _is_stock(block, parts, resample, temb):
        return None
    x, first, second = Dual.unpack(input_tensor).map(to_channels_last), parts["norm1"], parts["norm2"]
    h = normed = group_norm(x, first.num_groups, first.weight, first.bias, first.eps, silu=True, stacked=True)
    if isinstance(resample, Upsample2D):
        x, h = x.map(_nearest), _upsampled_conv(parts["conv1"], h)
    else:
        if resample:
            x, h = (pair.map(getattr(resample, "forward", resample)).map(to_channels_last) for pair in (x, h))
        h = convolve(parts["conv1"], h)
    weight, bias, offset = _conditioning(block, parts, temb)
    h = group_norm(h, second.num_groups, weight, bias, second.eps, silu=True, offset=offset, stacked=True)
    h, bias = convolve(parts["conv2"], _dropout(parts["dropout"], h)), parts["conv2"].bias
    if (shortcut := parts.get("conv_shortcut")) is not None:
        x, bias = chain_gradients(x, normed, convolve(shortcut, x)), add(bias, shortcut.bias)
    y = residual_add(h, x, bias, 1 / block.output_scale_factor)
    return laid_out_as(chain_gradients(x, normed, y) if shortcut is None else y, input_tensor)


def upsample(block: Any, hidden_states: Any, output_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    conv = block.conv if block.use_conv and block.name == "conv" else None
    doubles = block.interpolate and block.norm is None and output_size is None
    if args or kwargs or not (is_batch(hidden_states, 4) and doubles and is_part(conv, nn.Conv2d)):
        return None
    x = Dual.unpack(hidden_states).map(to_channels_last)
    return laid_out_as(_upsampled_conv(block.conv, x, block.conv.bias), hidden_states)


def run_downsample(block: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """The 3×3 convolution with stride 2 of an image that is padded at the bottom and right only.

    Padding all sides by 2 and cropping the result copies a quarter of the bytes, for a row and a column more
    of products. That is faster on a GPU only.
    """
    conv = children_of(block).get("conv")
    if (
        args
        or kwargs
        or not (
            is_batch(hidden_states, 4)
            and backend.select(hidden_states) == "triton"
            and is_part(conv, nn.Conv2d)
        )
    ):
        return None
    settings = block.norm, block.padding, block.conv.kernel_size, block.conv.stride, block.conv.padding
    height, width = hidden_states.shape[2:]
    if (
        settings != (None, 0, (3, 3), (2, 2), (0, 0))
        or block.conv.dilation != (1, 1)
        or min(height, width) < 16
    ):
        return None
    rule, x = Conv((2, 2), (2, 2), (1, 1), False, (0, 0), block.conv.groups), Dual.unpack(hidden_states)
    y = rule(x.map(to_channels_last), block.conv.weight, block.conv.bias, channels_last=True)
    return laid_out_as(y.map(lambda t: F.pad(t, (-1, -(width % 2), -1, -(height % 2)))), hidden_states)


def _is_stock(block: Any, parts: dict[str, Any], resample: Any, temb: Any) -> bool:
    project, shortcut = parts.get("time_emb_proj"), parts.get("conv_shortcut")
    return (
        is_part(parts["norm1"], *GROUP_NORMS)
        and is_part(parts["norm2"], *GROUP_NORMS)
        and parts["norm2"].affine
        and is_part(parts["conv1"], nn.Conv2d)
        and is_part(parts["conv2"], nn.Conv2d)
        and (shortcut is None or is_part(shortcut, nn.Conv2d))
        and is_part(parts["nonlinearity"], nn.SiLU)
        and is_part(parts["dropout"], nn.Dropout)
        and (not isinstance(resample, nn.Module) or _is_linear_resampler(resample))
        and block.time_embedding_norm in ("default", "scale_shift")
        and (temb is None if project is None else is_part(project, nn.Linear) and is_batch(temb, 2))
    )


def _is_linear_resampler(module: nn.Module) -> bool:
    parts = children_of(module).values()
    plain = all(part is None or is_part(part, nn.AvgPool2d) for part in parts)
    return plain and is_part(module, Downsample2D, Upsample2D, FusedUpsample)


def _conditioning(block: Any, parts: dict[str, Any], temb: Any) -> tuple[Any, Any, Any]:
    """The second norm's weight, bias and offset, with the time embedding and conv1's bias folded in."""
    weight, bias = parts["norm2"].weight, parts["norm2"].bias
    if parts.get("time_emb_proj") is None:
        return weight, bias, parts["conv1"].bias
    group = _group_of(block)
    projected = constant.once(temb, (id(group[0]), len(group)), lambda: _project_time(group, temb))[id(block)]
    if block.time_embedding_norm == "default":
        return weight, bias, projected
    scale, shift = projected.chunk(2, 1)
    return torch.addcmul(weight, weight, scale), torch.addcmul(bias + shift, bias, scale), parts["conv1"].bias


def _group_of(block: Any) -> list[Any]:
    """The blocks whose time embeddings are projected with this one's: its half of the UNet, if it can."""
    unet = None if local.scope is None else local.scope.unet
    if unet is None or constant.state.made is None:
        return [block]

    def halves() -> dict[int, list[Any]]:
        groups = {}
        for levels in (*unet.down_blocks, unet.mid_block), unet.up_blocks:
            resnets = [part for level in levels for part in getattr(level, "resnets", ())]
            group = [r for r in resnets if isinstance(r, ResnetBlock2D) and _projects_like(r, block)]
            groups.update(dict.fromkeys(map(id, group), group))
        return groups

    return constant.once(None, ("halves", id(unet)), halves).get(id(block), [block])


def _projects_like(block: Any, other: Any) -> bool:
    parts, model = children_of(block), children_of(other)["time_emb_proj"]
    project, conv = parts.get("time_emb_proj"), parts["conv1"]
    return (
        is_part(project, nn.Linear)
        and is_part(conv, nn.Conv2d)
        and project.bias is not None  # type: ignore[union-attr]
        and conv.bias is not None
        and (block.skip_time_act, block.time_embedding_norm)
        == (other.skip_time_act, other.time_embedding_norm)
        and (project.weight.dtype, project.weight.device) == (model.weight.dtype, model.weight.device)  # type: ignore[union-attr]
    )


def _project_time(blocks: list[Any], temb: Tensor) -> dict[int, Tensor]:
    """One product for all of `blocks`, by their ids. An additive embedding takes conv1's bias along."""

    def joined(tensors: list[Any]) -> Any:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    layers, first = [block.time_emb_proj for block in blocks], blocks[0]
    with no_autocast():  # casts would cost more than this small product
        matrix, biases = joined([layer.weight for layer in layers]), [layer.bias for layer in layers]
        if first.time_embedding_norm != "default":
            bias = joined(biases)
        elif len(blocks) == 1:
            bias = add(biases[0], first.conv1.bias)
        else:  # a sum of two `cat`s would hand both biases one gradient, and `.grad` would share its memory
            bias = torch.cat([*biases, *(block.conv1.bias for block in blocks)]).view(2, -1).sum(0)
        projected = F.linear((temb if first.skip_time_act else F.silu(temb)).to(matrix.dtype), matrix, bias)
    rows = projected.split([layer.out_features for layer in layers], 1) if len(blocks) > 1 else [projected]
    return dict(zip(map(id, blocks), rows, strict=True))


def convolve(layer: Any, x: Dual, bias: Tensor | None = None) -> Dual:
    """The layer with `bias` in place of its own, which most callers fold into the next kernel."""
    rule = Conv(layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups)
    return rule(x, layer.weight, bias, channels_last=True)


def _upsampled_conv(layer: nn.Conv2d, x: Dual, bias: Tensor | None = None) -> Dual:
    """A 3×3 convolution after nearest upsampling by two.

    That is a transposed convolution of the small image with the 4×4 box sums of the kernel, which takes 4/9
    of the multiplications. With few pixels, making that kernel would cost more than it saves.
    """
    usual = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups) == _SAME_3X3
    if not usual or x.primal.numel() < 2 * layer.in_channels**2:
        return convolve(layer, x.map(_nearest), bias)
    # Padded here, since CUDA's channels-last pooling has a wrong gradient with padding (pytorch#188344).
    flipped = F.pad(to_channels_last(layer.weight.transpose(0, 1).flip(2, 3)), (1, 1, 1, 1))
    weight = F.avg_pool2d(flipped, 2, stride=1, divisor_override=1)
    return Conv((2, 2), (1, 1), (1, 1), True, (0, 0))(x, weight, bias)


def _nearest(x: Tensor) -> Tensor:
    with no_autocast():  # which would widen it to float32
        return F.interpolate(x, scale_factor=2.0)


def _dropout(layer: nn.Dropout, x: Dual) -> Dual:
    if not layer.training or layer.p == 0:
        return x
    keep = F.dropout(torch.ones_like(x.primal), layer.p)
    return x.map(keep.mul)


class FusedGroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        y = norm(self, input) if pays(input) else None
        return super().forward(input) if y is None else y


class FusedResnet(ResnetBlock2D):
    def forward(self, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        if pays(input_tensor):
            with no_torch_function():
                if (y := resnet(self, input_tensor, temb, *args, **kwargs)) is not None:
                    return y
        return super().forward(input_tensor, temb, *args, **kwargs)


class FusedUpsample(Upsample2D):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not pays(hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        with no_torch_function():
            if (y := upsample(self, hidden_states, *args, **kwargs)) is not None:
                return y
        y = super().forward(hidden_states, *args, **kwargs)
        return y if hidden_states.is_contiguous() else to_channels_last(y)  # it gives that up at batch 64


GROUP_NORMS = nn.GroupNorm, FusedGroupNorm
