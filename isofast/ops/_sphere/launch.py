"""Launches csrc/sphere.h. The kernels read raw memory, so every check of dtype, device and layout is here."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isofast._torch import is_fake
from isofast.ops import _backend, _native

# A sample is cut into slices by its size alone, so its result does not depend on the batch or the threads.
_SLICE, _MOST_SLICES = 2048, 128


@functools.cache
def cuda_obstacle(device: torch.device) -> str:
    """Why the CUDA kernels cannot run on `device`; empty if they can."""
    if _native.cuda is None:
        return "isofast was built without nvcc"
    with torch.cuda.device(device):
        obstacle = _native.cuda.obstacle(torch.cuda.current_device())
    if obstacle:
        warnings.warn(f"isofast's probe and traces use plain PyTorch on {device}: {obstacle}", stacklevel=2)
    return obstacle


def accept(*tensors: Tensor) -> bool:
    """Whether there are kernels for the dtypes of these tensors, and for the device that they share."""
    readable = all(_backend.select(t) != "plain" for t in tensors)
    return readable and (tensors[0].is_cpu or not cuda_obstacle(tensors[0].device))


def probe(x: Tensor, v: Tensor) -> Tensor:
    x, v = x.contiguous(), v.contiguous()
    u, sums = torch.empty_like(x), _new_sums(x)
    if not is_fake(x):
        _launch("probe", sums, _rows(x), _rows(v), _rows(u))
    return u


def arrange(x: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each sample one stretch of memory, in the same order for x and c.

    Which order does not matter, because the pole's entry comes last in all of them.
    """
    b = b if _is_packed(b) else b.contiguous()
    if not (_is_packed(c) and x.stride() == c.stride()):
        x, c = x.contiguous(), c.contiguous()
    return x, b, c


def traces(x: Tensor, b: Tensor, c: Tensor, metric: int) -> tuple[Tensor, Tensor]:
    """The traces of tensors from `arrange`, and the sums that their gradient needs."""
    out, sums = x.new_empty(2, len(x), dtype=torch.float64), _new_sums(x, b)
    if not is_fake(x):
        _launch("traces", sums, _rows(x), _rows(b), _rows(c), metric, out.data_ptr())
    return out, sums


def traces_backward(
    inputs: Sequence[Tensor], metric: int, sums: Tensor, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    # Hooks on saved tensors, such as `save_on_cpu`, may hand them back in another layout.
    sums, grad = sums.contiguous(), grad.double().contiguous()
    grads = [torch.empty_like(t) if need else None for t, need in zip(inputs, needs, strict=True)]
    if not is_fake(grad):
        _launch("traces_backward", sums, *map(_rows, inputs), metric, grad.data_ptr(), *map(_rows, grads))
    return grads


def _is_packed(t: Tensor) -> bool:
    order = sorted(range(1, t.ndim), key=t.stride, reverse=True)
    return t.permute(0, *order).is_contiguous()


def _rows(t: Tensor | None) -> tuple[int, int, int]:
    return (
        (0, 0, 0) if t is None else (t.data_ptr(), _backend.KERNEL_DTYPES.index(t.dtype), t.numel() // len(t))
    )


def _new_sums(*tensors: Tensor) -> Tensor:
    batch = len(tensors[0])
    slices = -(-max(t.numel() for t in tensors) // (batch * _SLICE))
    return tensors[0].new_empty(batch, min(slices, _MOST_SLICES), 4, dtype=torch.float64)


def _launch(name: str, sums: Tensor, *args: Any) -> None:
    args = (*args, (sums.data_ptr(), *sums.shape[:2]))
    if sums.is_cpu:
        getattr(_native.cpu, name)(*args, torch.get_num_threads())
    else:
        with torch.cuda.device(sums.device):
            getattr(_native.cuda, name)(*args, (sums.device.index, torch.cuda.current_stream().cuda_stream))
