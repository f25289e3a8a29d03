"""What the benchmarks share: the device, the workloads, and how memory is measured."""

import contextlib
import itertools
import os

import diffusers
import torch

from isofast.benchmark.workloads import CIFAR_CONFIG

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TINY = bool(os.environ.get("BENCH_TINY"))  # every case at a toy size, to check the code and not to time it


def _levels(widths, attention_at, down="DownBlock2D", up="UpBlock2D"):
    levels = range(len(widths))
    return {
        "block_out_channels": widths,
        "down_block_types": ["AttnDownBlock2D" if i == attention_at else down for i in levels],
        "up_block_types": ["AttnUpBlock2D" if i == attention_at else up for i in reversed(levels)],
    }


_WIDE = (128, 128, 256, 256, 512, 512)
CONFIGS = {
    "cifar": CIFAR_CONFIG,
    "ddpm256": {**CIFAR_CONFIG, "sample_size": 256, **_levels(_WIDE, 4)},
    "ldm": {"sample_size": 64, "attention_head_dim": 32},
    "adm": {
        "sample_size": 256,
        "out_channels": 6,
        "layers_per_block": 1,
        **_levels(_WIDE, 4, "ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D"),
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "resnet_time_scale_shift": "scale_shift",
        "attention_head_dim": 64,
        "attn_norm_num_groups": 32,
    },
    "sd15": {"sample_size": 64 if ON_GPU else 32, "cross_attention_dim": 768},
    # The depth of `cifar` on almost no data, so that the time is the host's, as on a GPU at small batches.
    "tiny": {**CIFAR_CONFIG, "sample_size": 8, **_levels((8, 16, 16, 16), 1), "norm_num_groups": 4},
    "dit": {"sample_size": 32, "num_layers": 12, "num_attention_heads": 6, "attention_head_dim": 64},  # S/2
    "dit-xl": {"sample_size": 32, "num_layers": 28, "num_attention_heads": 16, "attention_head_dim": 72},
    "flux": {"num_layers": 1, "num_single_layers": 2},  # three blocks at full width
}
_CLASSES = {
    "sd15": "UNet2DConditionModel",
    "dit": "DiTTransformer2DModel",
    "dit-xl": "DiTTransformer2DModel",
    "flux": "FluxTransformer2DModel",
}


def _shrunk(config):
    """One narrow level and the mid block, on 4 by 4 pixels."""
    if "num_single_layers" in config:
        sizes = {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 8}
        return config | sizes | {"num_attention_heads": 1, "num_single_layers": 1}
    if "num_layers" in config:
        return config | {"sample_size": 4, "num_layers": 2, "num_attention_heads": 1}
    heads = {"attention_head_dim": 1} if "cross_attention_dim" in config else {}  # there, their number
    return config | heads | _levels((32,), None) | {"sample_size": 4, "layers_per_block": 1}


def build(name, device=DEVICE, **overrides):
    """One of the models, with the same random weights on every call."""
    torch.manual_seed(0)
    config = CONFIGS[name] | overrides
    with torch.device(device):
        model = getattr(diffusers, _CLASSES.get(name, "UNet2DModel"))(**(_shrunk(config) if TINY else config))
    return model.train(not name.startswith("dit"))  # which would drop labels at random


def build_inputs(name, model, batch):
    """Seeded samples, timesteps and probes, and the model's keyword arguments, on its device."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if name == "flux":
        token_count, text_count = (8, 4) if TINY else (4096, 512)
        shape = (token_count, config.in_channels)
    else:
        shape = (config.in_channels, config.sample_size, config.sample_size)
    x = torch.randn(batch, *shape, generator=generator)
    probes = torch.randn(batch, x[0].numel() - 1, generator=generator)
    t = torch.randint(500, 1000, (batch,), generator=generator)
    kwargs = {"class_labels": t} if name.startswith("dit") else {}
    if name == "sd15":
        kwargs["encoder_hidden_states"] = torch.randn(batch, 77, 768, generator=generator)
    if name == "flux":
        t = torch.full((batch,), 0.5)  # which Flux multiplies by 1,000 in bf16 without rounding
        kwargs = {
            "encoder_hidden_states": torch.randn(
                batch, text_count, config.joint_attention_dim, generator=generator
            ),
            "pooled_projections": torch.randn(batch, config.pooled_projection_dim, generator=generator),
            "img_ids": torch.randint(64, (token_count, 3), generator=generator).float(),
            "txt_ids": torch.zeros(text_count, 3),
        }
    return [a.to(model.device) for a in (x, t, probes)], {k: v.to(model.device) for k, v in kwargs.items()}


def features(model):
    """The name of the block in the middle, or None for the output of the few Flux blocks."""
    if hasattr(model, "single_transformer_blocks"):
        return None
    blocks = getattr(model, "transformer_blocks", None)
    return "mid_block" if blocks is None else f"transformer_blocks.{len(blocks) // 2 - 1}"


def pretrained():
    import isofast

    if TINY:
        return isofast.Model(build("cifar").eval(), diffusers.DDIMScheduler())
    return isofast.load("google/ddpm-cifar10-32", DEVICE)


def autocast():
    """bf16 on a GPU, float32 on a CPU."""
    return torch.autocast("cuda", torch.bfloat16) if DEVICE.type == "cuda" else contextlib.nullcontext()


def training(unet, loss):
    """A function that runs `loss()` and its backward pass, and returns the value."""

    def run():
        unet.zero_grad()
        with autocast():
            value = loss()
        value.backward()
        return value.detach()

    return run


@contextlib.contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def synchronize():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def peak_memory(fn):
    """The most bytes of tensors that `fn` holds at once, beyond those that were there before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        fn()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def hardware():
    return {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu",
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "diffusers": diffusers.__version__,
    }
