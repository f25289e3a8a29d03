"""Which kernels serve a tensor, and in which precision."""

from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["triton", "cpp", "plain"]

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HAS_TRITON = find_spec("triton") is not None


def select(x: Tensor) -> Backend:
    """Triton on a GPU, C++ on a CPU, and the op's plain definition for anything else."""
    if x.dtype not in KERNEL_DTYPES or x.numel() == 0:
        return "plain"
    if x.is_cuda and _HAS_TRITON:
        return "triton"
    return "cpp" if x.is_cpu else "plain"


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which torch would run a matrix product on `x` here."""
    device = x.device.type
    if (
        x.dtype in KERNEL_DTYPES
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        return torch.get_autocast_dtype(device)
    return x.dtype
