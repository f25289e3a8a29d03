"""The norms' and activations' Triton kernels compile for real cards without spilling registers."""

from importlib import import_module

import pytest
import torch

from isofast.ops._activation import KINDS, ActivationKernels
from isofast.ops._gate import GatedResidualKernels
from isofast.ops._group_norm import GroupNormKernels
from isofast.ops._layer_norm import LayerNormKernels
from isofast.ops._layer_norm.rotary import RotaryNormKernels
from isofast.ops._residual import residual_add
from isofast.ops._rule import Dual, Pending
from tests.support import backend
from tests.triton_compile import check, compile_launches

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

OPS = "group_norm", "layer_norm", "residual", "activation", "gate"


def run(rule, inputs, tangents):
    """A pair's backward also gets addends, since that variant needs the most registers and shared memory."""
    y, _, saved = rule.forward(inputs, tangents, primal=True)
    needs = [t is not None for t in (*inputs, *(tangents or ()))]
    pending = [Pending({0: y, len(inputs): y}, [])] if tangents and rule.accumulates(y) else []
    if isinstance(rule, ActivationKernels):
        pending = [Pending({}, [(tangents, (), y)])]
    rule.backward(inputs, tangents, saved, y, tangents and y, needs, *pending)


def image(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def launches(target):
    """Every kernel on each card: the pair rules in half precision on one, value and VJP on the other."""
    hopper = target.arch == 90
    with backend("triton"):
        for size in (8, 64):
            x = image(
                2, 128 if hopper else 224, size, size, dtype=torch.bfloat16 if hopper else torch.float32
            )
            weight, offset = torch.empty(x.shape[1]), x.new_empty(x.shape[:2])
            inputs, rule = (x, weight, weight, offset), GroupNormKernels(32, 1e-5, silu=True)
            run(rule, inputs, (x, None, None, None) if hopper else None)
        residual_add(Dual(x, x), Dual(x, x if hopper else None), weight if hopper else None, 0.5)
        for width in (320, 5000) if hopper else (8192,):
            x, weight = torch.empty(64, width, dtype=torch.float16), torch.empty(width)
            run(LayerNormKernels(1e-5), (x, weight, weight), (x, None, None) if hopper else None)
        x, rows = torch.empty(4, 64, 384, dtype=torch.bfloat16), torch.empty(4, 384)
        run(LayerNormKernels(1e-5, rms=not hopper), (x, rows, rows), (x, None, None))
        run(GatedResidualKernels(), (x, x, rows), (x, x, None))
        heads, weight, table = x.view(4, 64, 3, 128), torch.empty(128), torch.empty(64, 128)
        run(RotaryNormKernels(1e-6, rms=True), (heads, weight, None, table, table), (heads, *[None] * 4))
        for kind in KINDS:
            run(ActivationKernels(kind, gated=(kind == 0) == hopper), (x,), (x,))


def test_kernels_compile():
    modules = [import_module(f"isofast.ops._{op}.kernels") for op in OPS]
    compiled = compile_launches(launches)
    check(compiled, *modules)
    assert not [kernel for kernel in compiled if kernel.spilled]
