"""Direct calls to torch's oneDNN, where its own dispatch leaves CPU time unused."""

from typing import Any

import torch
from torch import Tensor

from isofast._torch import are_plain, is_traced, onednn
from isofast.ops._backend import autocast_dtype
from isofast.ops._constant import is_constant, once

# MKL does not use AVX-512 on AMD processors, so there oneDNN's products are twice as fast. With AVX2, MKL's
# are the faster.
WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"


def serves(x: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return x.is_cpu and autocast_dtype(x) == x.dtype == torch.float32 and usable


def matmul(out: Tensor, a: Tensor, b: Tensor, alpha: float, add: bool) -> None:
    """A batch of large products, for `WIDE` processors."""
    for target, left, right in zip(out, a, b.mT, strict=True):
        right = right if right.T.is_contiguous() else right.contiguous()
        product = onednn("linear_pointwise")(left, right, None, "none", [], "")
        if add:
            target.add_(product, alpha=alpha)
        else:
            torch.mul(product, alpha, out=target)


def can_pack(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` applies, given that no derivative is needed."""
    plain = is_constant(weight) and are_plain([x]) and not is_traced()
    return plain and x.ndim == 4 and x.dtype == weight.dtype and serves(x)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Keeps oneDNN's layout of the weight: reordering it on every call takes long at a small batch.

    `settings` are the padding, stride, dilation and groups.
    """
    pack = onednn("reorder_convolution_weight")
    packed = once(weight, ("packed", str(settings)), lambda: pack(weight, *settings, x.shape))
    return onednn("convolution_pointwise")(x, packed, bias, *settings, "none", [], "")
