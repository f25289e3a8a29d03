"""What the tests share: the device, one table of tolerances, and a small UNet."""

import contextlib
import gc
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Largest relative error, in the Euclidean norm, of one op against float64.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def flat(tensors):
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return torch.cat([t.detach().double().cpu().flatten() for t in tensors])


def relative_error(actual, expected):
    """The distance between two tensors, or two lists of them, over the norm of the second. Sums are float64.

    Lists are also compared pair by pair, so that a wrong bias cannot hide among the weights. The worst of
    many pairs may be off by three times as much as the whole. Some gradients are zero but for rounding, so a
    tensor counts as if its entries were at least 3% of the root mean square of its list.
    """
    if isinstance(actual, torch.Tensor) or isinstance(expected, torch.Tensor):
        actual, expected = [flat(actual)], [flat(expected)]
    pairs = [(flat(a) - flat(e), flat(e)) for a, e in zip(actual, expected, strict=True)]
    gap, whole = map(flat, zip(*pairs, strict=True))
    least = 0.03 * whole.square().mean().sqrt().nan_to_num().clamp_min(1e-300)
    parts = [d.norm() / e.norm().maximum(least * max(len(e), 1) ** 0.5) / 3 for d, e in pairs]
    return float(torch.stack([gap.norm() / whole.norm().clamp_min(1e-300), *parts]).max())


@contextlib.contextmanager
def backend(name):
    """Send every op to "triton" (interpreted when there is no GPU) or "cpp"; yields the device to use."""
    from isofast.ops import _backend

    select = _backend.select
    with mock.patch.object(_backend, "select", lambda x: "plain" if select(x) == "plain" else name):
        yield DEVICE if name == "triton" else "cpu"


@contextlib.contextmanager
def gpu_memory(size):
    """Inside, torch may reserve `size` bytes more than it needs for the tensors that it holds now."""
    from isofast.graphs._capture import run_products

    run_products()  # or cuBLAS's workspaces would count against whichever test came first
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def tiny_unet(**overrides):
    """One level and no attention, for tests that take many steps."""
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return small_unet(**blocks | {"block_out_channels": (8,), "add_attention": False} | overrides)


def small_unet(**overrides):
    """A DDPM-style UNet on 8 by 8 images, with the same weights on every call."""
    from diffusers import UNet2DModel

    config = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": None,
        "downsample_padding": 0,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return UNet2DModel(**config | overrides)
