"""Attention beside math SDPA, `jvp-flash-attention` and, for first derivatives, flash, cuDNN and xformers.

pytest bench/test_attention.py                 # everything; on a CPU, small batches and few long shapes
pytest bench/test_attention.py -m headline     # lengths 1024 and 4096
"""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.attention_flops import count_min_flops
from bench.harness import DEVICE, ON_GPU, TINY
from isofast.ops._attention import attention

DTYPE = torch.bfloat16 if ON_GPU else torch.float32

# name: (batch on a GPU, batch on a CPU or 0 to skip, heads, queries, keys, width)
LONG = {
    "1024x32": (4, 1, 8, 1024, 1024, 32),
    "1024x64": (4, 0, 8, 1024, 1024, 64),
    "1024x128": (4, 0, 8, 1024, 1024, 128),
    "4096x32": (1, 0, 8, 4096, 4096, 32),
    "4096x64": (1, 1, 8 if ON_GPU else 1, 4096, 4096, 64),
    "4096x128": (1, 0, 8, 4096, 4096, 128),
}
UNETS = {
    "cifar-256": (128, 4, 1, 256, 256, 256),
    "cifar-16": (128, 4, 1, 16, 16, 256),
    "ddpm256-256": (8, 1, 1, 256, 256, 512),
    "ddpm256-64": (8, 1, 1, 64, 64, 512),
    "ldm-1024": (16, 0, 14, 1024, 1024, 32),
    "ldm-256": (16, 1, 21, 256, 256, 32),
    "ldm-64": (16, 1, 28, 64, 64, 32),
    "adm-256": (4, 1, 8, 256, 256, 64),
    "adm-64": (4, 1, 8, 64, 64, 64),
    "sd15-4096": (2, 0, 8, 4096, 4096, 40),
    "sd15-4096-text": (2, 1, 8, 4096, 77, 40),
    "sd15-1024": (2, 0, 8, 1024, 1024, 80),
    "sd15-1024-text": (2, 1, 8, 1024, 77, 80),
    "sd15-256": (2, 1, 8, 256, 256, 160),
    "sd15-256-text": (2, 1, 8, 256, 77, 160),
    "sd15-64": (2, 1, 8, 64, 64, 160),
}
TRANSFORMERS = {
    "flux": (1, 0, 24, 4096, 4096, 128),
    "dit-xl": (32, 1, 16, 256, 256, 72),
    "2048x96": (1, 0, 16, 2048, 2048, 96),
}
SHAPES = {name: shape for name, shape in (LONG | UNETS | TRANSFORMERS).items() if ON_GPU or shape[1]}


def math_sdpa(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


def fused_sdpa(q, k, v):
    backend = SDPBackend.EFFICIENT_ATTENTION if ON_GPU and q.shape[3] > 256 else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


def cudnn_sdpa(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v)


def xformers(q, k, v):
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def jvp_flash(q, k, v):
    from jvp_flash_attention.jvp_attention import JVPAttn

    return JVPAttn.fwd_dual(q, k, v)


def backward(f, qkv, tangents, grads):
    y = f(*qkv)
    return y, *torch.autograd.grad(y, qkv, grads[0])


def pair(f, qkv, tangents):
    if f is math_sdpa:  # torch cannot run backward through its softmax's tangent under raw forward mode
        return torch.func.jvp(f, qkv, tangents)
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, qkv, tangents))))


@torch.no_grad()
def jvp(f, qkv, tangents, grads):
    return pair(f, qkv, tangents)


def jvp_backward(f, qkv, tangents, grads):
    ys = pair(f, qkv, tangents)
    return *ys, *torch.autograd.grad(ys, (*qkv, *tangents), grads)


CONTESTS = {
    backward: [attention, math_sdpa, fused_sdpa, cudnn_sdpa, xformers],
    jvp: [attention, math_sdpa, jvp_flash],
    jvp_backward: [attention, math_sdpa],
}
OPTIONAL = {xformers: "xformers.ops", jvp_flash: "jvp_flash_attention.jvp_attention"}
GPU_ONLY = {cudnn_sdpa, *OPTIONAL}


def draw(name, contiguous):
    """Inputs, tangents and cotangents. A UNet's are views of (batch, length, heads·width) projections."""
    gpu_batch, cpu_batch, heads, queries, keys, width = SHAPES[name]
    if TINY:
        gpu_batch, cpu_batch, heads, queries, keys = 1, 1, 1, min(queries, 128), min(keys, 128)
    torch.manual_seed(0)

    def tensor(length):
        x = torch.randn(gpu_batch if ON_GPU else cpu_batch, length, heads, width, device=DEVICE, dtype=DTYPE)
        return x.transpose(1, 2).contiguous() if contiguous else x.transpose(1, 2)

    qkv, tangents = (tuple(tensor(n).requires_grad_() for n in (queries, keys, keys)) for _ in range(2))
    return qkv, tangents, (tensor(queries), tensor(queries))


@pytest.mark.parametrize(
    ("work", "f"),
    [(work, f) for work, peers in CONTESTS.items() for f in peers if ON_GPU or f not in GPU_ONLY],
    ids=lambda f: "isofast" if f is attention else f.__name__,
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.headline] * (n in LONG)) for n in SHAPES]
)
def test_attention(measure, record_property, name, work, f):
    if f is jvp_flash and name not in LONG:
        pytest.skip("jvp-flash-attention takes only contiguous self-attention of certain widths")
    if f in OPTIONAL:
        pytest.importorskip(OPTIONAL[f])
    data = draw(name, contiguous=name in LONG)
    if f is cudnn_sdpa and not can_use_cudnn_attention(SDPAParams(*data[0], None, 0.0, False, False)):
        pytest.skip(f"cuDNN attention is disabled, or does not support the shape {name}")
    if f is not math_sdpa:
        for actual, expected in zip(work(f, *data), work(math_sdpa, *data), strict=True):
            error = (actual.float() - expected.float()).norm() / expected.float().norm()
            assert error < (2e-2 if ON_GPU else 2e-5)
    long_on_cpu = name in LONG and not ON_GPU
    result = measure(
        lambda: work(f, *data),
        group=f"attention {name} {work.__name__}",
        rounds=3 if long_on_cpu else None,
        warmup=1 if long_on_cpu else None,
        shape=list(data[0][0].shape),
        keys=data[0][1].shape[2],
    )
    if work is jvp_backward and result.stats:
        batch, heads, queries, width = data[0][0].shape
        flops = count_min_flops(batch, heads, queries, data[0][1].shape[2], width)
        result.extra_info["min_tflop_per_s"] = round(flops / result.stats["median"] / 1e12, 1)
        record_property("min_tflop_per_s", result.extra_info["min_tflop_per_s"])
