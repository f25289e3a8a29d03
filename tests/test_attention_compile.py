"""Attention's Triton kernels compile for real cards, within their shared memory and registers."""

from unittest import mock

import pytest
import torch

from isofast.ops._attention import attend, flash_kernels, rows_triton, tile_ops, tiling
from isofast.ops._rule import Dual
from tests import triton_compile
from tests.support import backend
from tests.test_attention_kernels import force_plan

pytestmark = pytest.mark.slow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def launch(target, dtype, width, tangents="qkv", queries=1024, keys=1024, mask=None, causal=False):
    """Forward and backward, on views of projections as a UNet has them."""
    heads = 1 if width > 160 else 16

    def leaf(length):
        return torch.empty(1, length, heads, width, dtype=dtype, requires_grad=True).transpose(1, 2)

    lengths = {"q": queries, "k": keys, "v": keys}
    pairs = [Dual(leaf(n), leaf(n) if name in tangents else None) for name, n in lengths.items()]
    with backend("triton"), mock.patch.object(tiling, "card", lambda device: tiling.Card(*target)):
        outputs = [y for y in attend(*pairs, mask, causal) if y is not None]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def launches(target):
    for width in (32, 64, 128):  # the default tiles
        launch(target, BF16, width)
        launch(target, BF16, width, tangents="")
    if target.arch == 90:
        launch(target, BF16, 160)
        with force_plan("stored"):
            launch(target, BF16, 128)
    launch(target, FP16, 40, keys=77, mask=torch.ones(77, dtype=torch.bool))
    launch(target, BF16, 80, mask=torch.zeros(1024, 1024), causal=True)  # the most shared memory
    launch(target, BF16, 8, tangents="v", queries=1, keys=1)
    launch(target, FP32, 32)
    launch(target, BF16, 256, queries=16, keys=256)
    launch(target, FP16, 512, tangents="", queries=16, keys=16)


def test_kernels_compile_without_heavy_spills():
    compiled = triton_compile.compile_launches(launches)
    triton_compile.check(compiled, flash_kernels, rows_triton, tile_ops)
    assert "product_kernel" in {c.kernel for c in compiled}
    assert [c for c in compiled if c.spilled > 256] == []
