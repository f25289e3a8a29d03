"""Sampling, inversion and interpolation: DDIM, which on a flow or on EDM's sigmas is Euler's method."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from isofast.diffusion.conditions import predict
from isofast.diffusion.inverted import Inverted, is_inverted, is_strided, plain
from isofast.diffusion.latents import gaussian, lerp, slerp
from isofast.diffusion.legacy import restore_sampler
from isofast.diffusion.model import Model, evaluating
from isofast.diffusion.schedule import Clip, Step, advance, clipping, get_default_eta, plan
from isofast.diffusion.stepper import stepping
from isofast.graphs import with_room
from isofast.io.images import check_range

MAX_REFINE = 1000
MAX_FRAMES = 2**16


@torch.no_grad()
def sample(
    model: Model,
    latents: Tensor,
    steps: int = 20,
    *,
    eta: float | None = None,
    clip: bool | None = None,
    depth: int | None = None,
    seed: int = 0,
    start: int = 0,
    batch_size: int = 64,
    precision: str | None = None,
    progress: bool = False,
    decode: bool = True,
) -> Tensor:
    """Images in [-1, 1] of a batch of latents, on the model's device.

    `clip` says whether each step clips its estimate of the image. It defaults to False for latents from
    `invert`, and otherwise to the scheduler's setting. With `depth`, only that many of the last steps run.
    `eta` defaults to 0, or to 1 with an `LCMScheduler` unless the latents are from `invert`.
    The noise that `eta` adds to a sample depends on `seed` and the sample's number, counted from `start`.
    So does its entry in a list of prompts or labels. Without `decode`, the result is the clean latents.
    `precision` is "fp32", "bf16" or "fp16"; by default the surrounding autocast, if any, applies.
    """
    batches = _batches(model, latents, "latents", model.latent_shape, batch_size)
    model = restore_sampler(model, latents)
    eta = get_default_eta(model, latents) if eta is None else eta
    schedule, clipper = _sampler(model, latents, steps, depth, clip, eta)
    images = []
    with stepping(model, precision) as denoise, _bar("sample", len(latents) * len(schedule), progress) as bar:
        for x in batches:
            x, condition = _scaled(x, schedule[0].entry), model.conditions(len(x), start)
            for step in schedule:
                x = denoise(x, step, clipper, condition)
                if step.noise:
                    x = x + step.noise * gaussian(model, x.shape, seed, start, step.stream)
                bar.update(len(x))
            images.append(with_room(model.decode, x) if decode else x)
            start += len(x)
    result = _finite(images, "sampling")
    return result.clamp(-1, 1) if decode or model.autoencoder is None else result


@torch.no_grad()
def invert(
    model: Model,
    images: Tensor,
    steps: int = 20,
    *,
    refine: int = 0,
    depth: int | None = None,
    batch_size: int = 64,
    precision: str | None = None,
    progress: bool = False,
) -> Tensor:
    """Latents that `sample(model, latents, steps, depth=depth)` takes back to `images`.

    Each step looks for the x that the sampler sends to the previous point, by fixed-point iteration from
    that point. The first iteration is plain DDIM inversion, and `refine` adds more, at a UNet call each.
    """
    batches = _batches(model, images, "images", model.image_shape, batch_size)
    check_range(images)
    if not 0 <= refine <= MAX_REFINE:
        raise ValueError(f"refine must be between 0 and {MAX_REFINE}, not {refine}")
    schedule = plan(model, steps, depth)
    latents: list[Tensor] = []
    with stepping(model, precision) as denoise, _bar("invert", len(images) * len(schedule), progress) as bar:
        for batch in batches:
            condition = model.conditions(len(batch), batch_size * len(latents))
            x = with_room(model.encode, batch)
            for step in reversed(schedule):
                target = x
                for _ in range(1 + refine):
                    x = x + step.gain * (target - denoise(x, step, None, condition))
                bar.update(len(x))
            latents.append(_scaled(x, 1 / schedule[0].entry))
    return _finite(latents, "inversion").as_subclass(Inverted)


def interpolate(
    model: Model,
    start: Tensor,
    end: Tensor,
    frames: int = 9,
    *,
    method: str = "slerp",
    to: Model | None = None,
    **sampling: Any,
) -> Tensor:
    """Images along the path from each latent of `start` to that of `end`, as (pairs, frames, C, H, W).

    `method` is "slerp" or "lerp". `to` is the same model, given the prompt or label at which the paths end.
    With a list of them, each pair takes one entry. Other arguments, such as `steps`, go to `sample`,
    with `eta` 0 by default.
    """
    if method not in ("slerp", "lerp"):
        raise ValueError(f"method must be 'slerp' or 'lerp', not {method!r}")
    if not 2 <= frames <= MAX_FRAMES:
        raise ValueError(f"a path needs 2 to {MAX_FRAMES} frames, not {frames}")
    between = slerp if method == "slerp" else lerp
    start, end = start.to(model.device), end.to(model.device)
    path = torch.stack([between(start, end, i / (frames - 1)) for i in range(frames)], dim=1)
    numbers = [pair for pair in range(len(path)) for _ in range(frames)]
    model = model.at(numbers)
    if to is not None:
        first, last = (each.conditions(len(numbers)) for each in (model, to.at(numbers)))
        if first is None or last is None or to.unet is not model.unet:
            raise ValueError("`to` must be the same conditional model, given another prompt or label")
        fractions = torch.linspace(0, 1, frames, dtype=torch.float64).repeat(len(path))
        model = model.under(first.towards(last, fractions), None)
    sampling.setdefault("eta", 0.0)
    return sample(model, path.flatten(0, 1), **sampling).unflatten(0, path.shape[:2])


class Point(NamedTuple):
    """One step of a trajectory: the network's input, its features h there, and the step's result."""

    timestep: Any
    x: Tensor
    h: Tensor
    next: Tensor


def trajectory(
    model: Model, latents: Tensor, steps: int = 20, *, clip: bool | None = None, depth: int | None = None
) -> Iterator[Point]:
    """The steps of `sample` at eta = 0, one by one. `model.decode` of the last `next` is the image.

    This is ordinary differentiable PyTorch under the caller's grad mode and autocast. For forward-mode
    tangents, iterate inside `isofast.second_order(model.unet)`.
    """
    check_batch(latents, "latents", model.latent_shape)
    model = restore_sampler(model, latents)
    reader, network, condition = model.feature_reader(), model.network, model.conditions(len(latents))
    schedule, clipper = _sampler(model, latents, steps, depth, clip)
    x = _scaled(plain(latents).to(model.device, model.dtype), schedule[0].entry)
    features: list[Tensor] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        output, h = reader.with_output(model.unet, *args, **kwargs)
        features.append(h[-len(latents) :])  # the branch without guidance
        return output

    for step in schedule:
        # Entered per step, so that a generator left half way leaves nothing on the model.
        with evaluating(model.unet):
            output = predict(network, run, x.to(model.weight_dtype), step.t, condition)
        point = Point(step.timestep, x, features.pop(), advance(x, output, step.weights, clipper))
        yield point
        x = point.next


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _sampler(
    model: Model, latents: Tensor, steps: int, depth: int | None, clip: bool | None, eta: float = 0.0
) -> tuple[list[Step], Clip | None]:
    clipper = clipping(model, False if clip is None and is_inverted(latents) else clip)
    return plan(model, steps, depth, eta, clipper, is_strided(latents)), clipper


def check_batch(batch: Tensor, name: str, shape: tuple[int, ...]) -> None:
    if batch.shape[1:] != shape or len(batch) == 0 or not batch.is_floating_point():
        raise ValueError(
            f"this model needs floating-point {name} of shape (batch, {', '.join(map(str, shape))}), "
            f"not {batch.dtype} of shape {tuple(batch.shape)}"
        )


def _batches(model: Model, whole: Tensor, name: str, shape: tuple[int, ...], size: int) -> Iterator[Tensor]:
    check_batch(whole, name, shape)
    if not whole.isfinite().all():
        raise ValueError(f"the {name} hold NaN or infinity")
    if size < 1:
        raise ValueError(f"batch_size must be at least 1, not {size}")
    return (batch.to(model.device, model.dtype) for batch in plain(whole).split(min(size, len(whole))))


def _finite(batches: list[Tensor], work: str) -> Tensor:
    whole = torch.cat(batches).contiguous()
    if not whole.isfinite().all():
        raise FloatingPointError(f"{work} gave NaN or infinity: check the weights, or try precision fp32")
    return whole


def _bar(name: str, total: int, shown: bool) -> tqdm:
    return tqdm(desc=name, total=total, unit=" image steps", disable=not shown, leave=False)
