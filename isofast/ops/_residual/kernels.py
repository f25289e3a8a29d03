"""(h + skip + bias) * scale and its tangent in one launch, on dense tensors. A bias needs channels-last."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from isofast.ops._tiles import LAUNCH_OPTIONS, load, store

_BLOCK = 1024


@triton.jit
def add_residual(H, SKIP, BIAS, H_DOT, SKIP_DOT, Y, Y_DOT, scale, size, channels, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    mask = at < size
    channel = ((start % channels).to(tl.int32) + tl.arange(0, BLOCK)) % channels  # 64-bit division is slow
    y = load(H, at, mask) + load(SKIP, at, mask) + load(BIAS, channel, mask)
    y_dot = load(H_DOT, at, mask) + load(SKIP_DOT, at, mask)
    store(Y, at, y * scale, mask)
    store(Y_DOT, at, y_dot * scale, mask)


def launch(h: Tensor, *tensors: Tensor | None, scale: float) -> None:
    """`tensors` are skip, bias, the two tangents, y and ẏ."""
    size = h.numel()
    add_residual[(triton.cdiv(size, _BLOCK),)](
        h, *tensors, float(scale), size, h.shape[1], BLOCK=_BLOCK, **LAUNCH_OPTIONS
    )
