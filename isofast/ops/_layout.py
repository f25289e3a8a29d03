"""The layouts that kernels read: contiguous, or for images dense with axis 1 innermost."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    if x.ndim == 4:
        return x.is_contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).is_contiguous()


def channels_last(t: Tensor | None, like: Tensor) -> Tensor | None:
    """`t` in that layout and in `like`'s dtype, copied only if it has to be."""
    if t is None:
        return None
    if t is not like and (t.shape != like.shape or t.device != like.device):
        _raise_mismatch(t, like, like.shape)
    if t.dtype == like.dtype and (t.is_contiguous(memory_format=torch.channels_last) or is_channels_last(t)):
        return t
    return like.new_empty((t.shape[0], *t.shape[2:], t.shape[1])).movedim(-1, 1).copy_(t)


def contiguous(t: Tensor | None, like: Tensor, shape: Sequence[int] | None = None) -> Tensor | None:
    """`t` contiguous and in `like`'s dtype. It must have `shape`, by default that of `like`."""
    if t is None:
        return None
    shape = like.shape if shape is None else shape
    if t.shape != shape or t.device != like.device:
        _raise_mismatch(t, like, shape)
    return (t if t.dtype == like.dtype else t.to(like.dtype)).contiguous()


def _raise_mismatch(t: Tensor, like: Tensor, shape: Sequence[int]) -> NoReturn:
    needed, got = f"{tuple(shape)} on {like.device}", f"{tuple(t.shape)} on {t.device}"
    raise ValueError(f"a tangent or gradient must be {needed}, not {got}")
