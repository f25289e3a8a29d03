"""Keeps a small update, merged into float32 weights, from being rounded away under autocast.

Rounding an arbitrary weight to half precision adds unbiased noise. But where a base was stored in half
precision, a weight that moved by less than half an ulp rounds back to the base. A layer with such weights
runs as its rounded weight plus the residual, which it holds as an unmerged update.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isofast.diffusion.unmerged import (
    MAX_ROUNDING_ERROR,
    can_hold_update,
    is_unmerged,
    remove_update,
    set_update,
)

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_MAX_SAMPLE_SIZE = 2**14  # of each layer's weights
_MIN_Z_SCORE = 5


@torch.no_grad()
def mark_small_updates(module: nn.Module) -> None:
    """Set `has_small_update` on each float32 layer whose rounding to half precision is biased."""
    layer: Any
    for layer in filter(_can_split, module.modules()):
        values = layer.weight.flatten()
        values = values[:: math.ceil(len(values) / _MAX_SAMPLE_SIZE) | 1]  # Odd, to cover every column.
        values = values[(values != values.bfloat16()) & (values != values.half())]  # These have no update.
        if any(_is_rounding_biased(values, dtype) for dtype in _HALF_DTYPES):
            layer.has_small_update = True


def _is_rounding_biased(values: Tensor, dtype: torch.dtype) -> bool:
    """Rayleigh's test of whether the offsets of `values` within an ulp of `dtype` are not uniform.

    For a Gaussian update of representable weights, the length of the mean phasor is about half the fraction
    of the update that rounding loses.
    """
    if len(values) == 0:
        return False
    angles = math.tau * (values.abs().frexp().mantissa * (2 / torch.finfo(dtype).eps)).frac()
    length = math.hypot(float(angles.cos().mean()), float(angles.sin().mean()))
    return length > max(MAX_ROUNDING_ERROR / 2, _MIN_Z_SCORE * math.sqrt(0.5 / len(values)))


def _can_split(layer: Any) -> bool:
    return can_hold_update(layer) and not is_unmerged(layer) and layer.weight.dtype == torch.float32


def find_split_layers(layers: Iterable[nn.Module], dtype: torch.dtype | None) -> list[Any]:
    """Return the layers that need their residual under autocast to `dtype`."""
    if dtype not in _HALF_DTYPES:
        return []
    return [layer for layer in layers if "has_small_update" in vars(layer) and _can_split(layer)]


def compute_residual(weight: Tensor, dtype: Any) -> Tensor:
    return weight.detach() - weight.detach().to(dtype)


@contextmanager
def attach_residuals(module: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Give `module`'s own layers their residuals for the duration, in which it must run under autocast."""
    layers = find_split_layers(module.modules(), dtype)
    try:
        for layer in layers:
            set_update(layer, None, compute_residual(layer.weight, dtype))
        yield
    finally:
        for layer in layers:
            remove_update(layer)
