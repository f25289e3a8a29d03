"""DDIM throughput beside diffusers, eager and compiled, and the error of inversion on photographs."""

import pytest
import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler

import isofast
from bench.harness import DEVICE, ON_GPU, TINY, autocast, build, pretrained
from isofast.diffusion import Model, noise

STEPS = 3 if TINY else 20
BATCHES = (
    {"cifar": (1, 256), "ddpm256": (1, 16), "ldm": (1, 32), "adm": (1, 16)} if ON_GPU else {"cifar": (1, 8)}
)
COMPILED = ("cifar", "ddpm256")  # the others take too long to build
CASES = [
    pytest.param(name, batch, peer, marks=[pytest.mark.headline] * (name == "cifar" and peer != "compiled"))
    for name, batches in BATCHES.items()
    for batch in batches
    for peer in ("isofast", "eager", "compiled")
    if peer != "compiled" or name in COMPILED
]


@torch.no_grad()
def stock_loop(unet, scheduler, x, steps):
    """Only the UNet runs in its weights' dtype, and the scheduler gets host timesteps, so it never waits."""
    scheduler.set_timesteps(steps)
    dtype = next(unet.parameters()).dtype
    for t, on_device in zip(scheduler.timesteps.tolist(), scheduler.timesteps.to(x.device), strict=True):
        output = unet(x.to(dtype, memory_format=torch.channels_last), on_device).sample
        x = scheduler.step(output[:, : x.shape[1]].float(), t, x).prev_sample
    return x


@pytest.mark.parametrize(("name", "batch", "peer"), CASES)
def test_sampling(measure, name, batch, peer):
    model = Model(build(name).eval(), DDIMScheduler())
    latents = noise(model, batch)

    def ours(steps=STEPS):
        with autocast():
            return isofast.sample(model, latents, steps, batch_size=batch)

    run = ours
    if peer != "isofast":
        # The peers' best settings: weights already in bf16, which beats autocast, and channels-last.
        unet = (
            build(name)
            .eval()
            .to(torch.bfloat16 if ON_GPU else torch.float32, memory_format=torch.channels_last)
        )
        if peer == "compiled":
            torch.compiler.reset()
            unet = torch.compile(unet, mode="reduce-overhead" if ON_GPU else None, dynamic=False)

        def run(steps=STEPS):
            return stock_loop(unet, model.scheduler, latents, steps).clamp(-1, 1)

        # Two steps, because random weights magnify rounding at each one.
        assert (run(2) - ours(2)).square().mean().sqrt() < (5e-2 if ON_GPU else 1e-4)

    result = measure(
        run, f"sample {name} batch {batch}", rounds=5, warmup=2, peer=peer, images=batch, steps=STEPS
    )
    if result.stats:
        result.extra_info["images_per_second"] = batch / result.stats["median"]


@pytest.mark.parametrize(
    ("peer", "steps", "refine"),
    [("diffusers", 20, 0), *[("isofast", *case) for case in [(20, 0), (20, 1), (20, 3), (50, 0), (80, 0)]]],
)
def test_inversion(measure, peer, steps, refine):
    """Prints the mean squared error, in [-1, 1], of an unclipped round trip on the CIFAR-10 DDPM."""
    from PIL import Image
    from skimage import data

    from isofast.images import read_image

    model = pretrained()
    photographs = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
    size = model.image_shape[1:]
    images = torch.stack([read_image(Image.fromarray(pixels), size) for pixels in photographs]).to(DEVICE)
    errors = []

    def round_trip():
        if peer == "isofast":
            latents = isofast.invert(model, images, steps, refine=refine)
            again = isofast.sample(model, latents, steps, clip=False)
        else:
            config = dict(model.scheduler.config, clip_sample=False)
            latents = stock_loop(model.unet, DDIMInverseScheduler.from_config(config), images, steps)
            again = stock_loop(model.unet, DDIMScheduler.from_config(config), latents, steps).clamp(-1, 1)
        errors[:] = (again - images).square().mean((1, 2, 3)).tolist()

    result = measure(round_trip, "inversion", rounds=1, warmup=int(ON_GPU), memory=False, peer=peer)
    result.extra_info.update(unet_calls=steps * (2 + refine), mse=sum(errors) / len(errors), each=errors)
    print(f"\n{steps} steps, refine {refine}: {result.extra_info}")
