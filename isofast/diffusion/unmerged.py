"""Layers that keep a LoRA's update beside a half-precision weight, since the sum would round it away."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The largest error, relative to a layer's update, that rounding the merged weight to half precision may add.
MAX_ROUNDING_ERROR = 0.05


class UnmergedLinear(nn.Linear):
    """Its weight is `weight + update_up @ update_down`, or without an `update_up`, `weight + update_down`."""

    update_down: Tensor
    update_up: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        update = F.linear(rows, self.update_down)
        if self.update_up is not None:
            update = F.linear(update, self.update_up)
        # addmm adds before it rounds. Added to a rounded product or to the bias, a small update is lost.
        output = torch.addmm(update, rows, self.weight.mT)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype)
        return output.view(*input.shape[:-1], self.out_features)


class UnmergedConv2d(nn.Conv2d):
    """The same for a convolution. `update_down` has its kernel size, and `update_up` is 1 by 1."""

    update_down: Tensor
    update_up: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        update = self._conv_forward(input, self.update_down, None)
        if self.update_up is not None:
            update = F.conv2d(update, self.update_up)
        # No convolution adds before it rounds, so this one runs in float32, on half-precision values.
        dtype, sum_dtype = update.dtype, torch.promote_types(update.dtype, torch.float32)
        with torch.autocast(input.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.to(sum_dtype)
            output = self._conv_forward(input.to(sum_dtype), self.weight.to(dtype).to(sum_dtype), bias)
        return (output + update).to(dtype)


_UNMERGED_CLASSES = {nn.Linear: UnmergedLinear, nn.Conv2d: UnmergedConv2d}
_BASE_CLASSES = {unmerged: base for base, unmerged in _UNMERGED_CLASSES.items()}


def is_unmerged(layer: nn.Module) -> bool:
    return type(layer) in _BASE_CLASSES


def can_hold_update(layer: nn.Module) -> bool:
    return (type(layer) in _UNMERGED_CLASSES or is_unmerged(layer)) and getattr(layer, "groups", 1) == 1


@torch.no_grad()
def compute_weight(layer: Any) -> Tensor:
    """Return the weight that `layer` applies, as a matrix in at least float32."""
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    weight = layer.weight.detach().reshape(len(layer.weight), -1).to(dtype)
    if not is_unmerged(layer):
        return weight
    down = layer.update_down.flatten(1).to(dtype)
    return weight + (down if layer.update_up is None else layer.update_up.flatten(1).to(dtype) @ down)


def set_update(layer: Any, up: Tensor | None, down: Tensor) -> None:
    """Make `layer` add the matrix `up @ down`, or `down` alone, to its weight, and no earlier update."""
    weight = layer.weight
    if up is not None:
        # Equal magnitudes keep both factors out of float16's subnormal range.
        balance = math.sqrt(float(down.abs().max() / up.abs().max()))
        up, down = (up * balance).view(*up.shape, *[1] * (weight.ndim - 2)).to(weight), down / balance
    layer.__class__ = _UNMERGED_CLASSES.get(type(layer), type(layer))
    # Frozen parameters: DistributedDataParallel would overwrite buffers in each forward pass.
    layer.register_parameter("update_up", None if up is None else nn.Parameter(up, requires_grad=False))
    layer.update_down = nn.Parameter(down.reshape(-1, *weight.shape[1:]).to(weight), requires_grad=False)


def remove_update(layer: Any) -> None:
    if is_unmerged(layer):
        layer.__class__ = _BASE_CLASSES[type(layer)]
        del layer.update_up, layer.update_down


def merge_updates(module: nn.Module) -> None:
    """Add each unmerged update to its weight, in place. Those layers become float32."""
    layer: Any
    for layer in filter(is_unmerged, module.modules()):
        weight = compute_weight(layer).view(layer.weight.shape)
        remove_update(layer)
        layer.to(weight.dtype).weight.data = weight
