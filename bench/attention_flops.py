"""Counts the matrix FLOPs of attention's pair and its backward, as the kernels run in Triton's interpreter.

python -m bench.attention_flops    # each plan of a Hopper GPU, over the minimum of 21 tile products
"""

import os
import sys
from unittest import mock

import torch

WIDTHS = range(40, 161, 8)
LENGTH = 128  # a multiple of every tile
MIN_PRODUCT_COUNT = 6 + 15


def count_min_flops(batch, heads, queries, keys, width):
    return MIN_PRODUCT_COUNT * 2 * batch * heads * queries * keys * width


def compute_flop_ratio(width, plan=None):
    """The FLOPs of every `tl.dot` that runs, over the minimum. `plan` replaces the fixed one."""
    from triton.runtime.interpreter import InterpreterBuilder

    from isofast.ops._attention import attend, tiling
    from isofast.ops._rule import Dual
    from tests.support import backend

    flops, create_dot, select_plan = [], InterpreterBuilder.create_dot, tiling.select_plan

    def count_dot(self, a, b, *rest):
        flops.append(2 * a.data.size * b.data.shape[1])
        return create_dot(self, a, b, *rest)

    tensors = torch.randn(6, 1, 1, LENGTH, width, dtype=torch.bfloat16).requires_grad_()
    with (
        backend("triton"),
        mock.patch.object(InterpreterBuilder, "create_dot", count_dot),
        mock.patch.object(tiling, "select_plan", lambda *args: plan or select_plan(*args)),
        mock.patch.object(tiling, "count_stored_heads", lambda problem: int(plan == "stored")),
    ):
        outputs = attend(*map(Dual, tensors[:3], tensors[3:]))
        torch.autograd.backward(outputs, outputs)
    return sum(flops) / count_min_flops(1, 1, LENGTH, LENGTH, width)


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import triton_interpreter

    triton_interpreter.mend()
    for width in map(int, sys.argv[1:] or WIDTHS):
        plans = [None] + ["fused"] * (64 < width <= 96) + ["stored"] * (64 < width <= 128)
        ratios = (f"{plan or 'fixed'} {compute_flop_ratio(width, plan):.2f}" for plan in plans)
        print(f"width {width:3}:", ", ".join(ratios), flush=True)


if __name__ == "__main__":
    main()
