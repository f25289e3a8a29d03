"""Each GroupNorm+SiLU rule, beside a copy of the bytes that its two passes must move, and stock torch."""

import pytest
import torch
import torch.nn.functional as F

from bench.harness import DEVICE, ON_GPU, TINY, autocast
from isofast.ops._group_norm import GroupNormKernels

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
GROUPS, EPS = 32, 1e-5
SHAPES = (
    [(8, 128, 256, 256), (1, 128, 256, 256), (128, 128, 32, 32), (16, 224, 64, 64), (2, 1280, 8, 8)]
    if ON_GPU
    else [(1, 128, 256, 256), (4, 128, 32, 32), (2, 224, 64, 64), (4, 256, 8, 8)]
)
# Tensors the size of x that a rule moves: both passes read every input, and the second writes the results.
TENSORS_MOVED = {"value": 3, "vjp": 5, "pair": 6, "pair backward": 10}
CALLS = 10 if ON_GPU else 1  # replayed as one CUDA graph, so that Python's share is not timed


def fused(rule, x, x_dot, g, h, weight, bias):
    op, inputs = GroupNormKernels(GROUPS, EPS, silu=True), (x, weight, bias, None)
    tangents = (x_dot, None, None, None) if rule.startswith("pair") else None
    if rule in ("value", "pair"):
        return lambda: op.forward(inputs, tangents, primal=True)[:2]
    saved = op.forward(inputs, tangents, primal=True)[2]
    needs = [t is not None for t in (*inputs, *(tangents or ()))]
    return lambda: op.backward(inputs, tangents, saved, g, tangents and h, needs)


def stock(rule, *tensors):
    """On contiguous tensors, for which torch has all four derivatives."""
    x, x_dot, g, h, weight, bias = (t.clone(memory_format=torch.contiguous_format) for t in tensors)

    def value(x):
        with autocast():
            return F.silu(F.group_norm(x, GROUPS, weight, bias, EPS)).to(DTYPE)

    def forward():
        return torch.func.jvp(value, (x,), (x_dot,)) if rule.startswith("pair") else (value(x),)

    if rule in ("value", "pair"):
        return forward
    leaves = [t.requires_grad_() for t in (x, weight, bias, x_dot)][: 4 if rule == "pair backward" else 3]
    outputs = forward()
    return lambda: torch.autograd.grad(outputs, leaves, (g, h)[: len(outputs)], retain_graph=True)


def copy(rule, x, *_):
    source = x.new_ones(TENSORS_MOVED[rule] * x.numel() // 2)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def repeated(call, capture):
    def run():
        for _ in range(CALLS):
            call()

    if not (ON_GPU and capture):
        return run
    call()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


@pytest.mark.parametrize("method", [fused, copy, stock])
@pytest.mark.parametrize("rule", TENSORS_MOVED)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_group_norm(measure, shape, rule, method):
    torch.manual_seed(0)
    shape = (1, shape[1], 8, 8) if TINY else shape
    images = [
        torch.randn(shape, dtype=DTYPE, device=DEVICE).to(memory_format=torch.channels_last) for _ in "xxgh"
    ]
    tensors = (*images, *torch.randn(2, shape[1], device=DEVICE))
    call = method(rule, *tensors)
    if method is stock:
        ours = [t for t in fused(rule, *tensors)() if t is not None]
        for mine, theirs in zip(ours, call(), strict=True):
            assert (mine - theirs).float().norm() <= (2e-2 if ON_GPU else 1e-3) * theirs.float().norm()
    moved = TENSORS_MOVED[rule] * images[0].nbytes
    group = f"GroupNorm+SiLU {rule} {shape}"
    result = measure(
        repeated(call, capture=method is not stock), group, memory=False, calls=CALLS, bytes=moved
    )
    if result.stats:
        result.extra_info["gb_per_s"] = round(CALLS * moved / result.stats["median"] / 1e9, 1)
