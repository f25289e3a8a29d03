"""Metrics of the encoder at each sampling step: the relative trajectory length and the isometry ratio."""

from typing import Any, Unpack

import torch
from torch import Tensor

from isofast.diffusion import (
    Model,
    evaluating,
    gaussian,
    is_strided,
    restore_sampler,
    slerp,
    timesteps,
    trajectory,
)
from isofast.diffusion.schedule import plan
from isofast.loss import IsometryLoss
from isofast.metrics._score import Curve, Score, standard_error
from isofast.metrics._stream import Inputs, Options, at_least, for_rows, per_sample, same_length, take_latents
from isofast.patching import second_order

MAX_POINTS = 1024  # all of a path pass through the network at once


def check_points(points: int) -> None:
    if not 3 <= points <= MAX_POINTS:
        raise ValueError(f"points must be at least 3 and at most {MAX_POINTS}, not {points}")


def mrtl(
    model: Model, start: Inputs, end: Inputs, steps: int = 20, points: int = 11, **options: Unpack[Options]
) -> Score:
    """The length in h of a slerp of `points` latents, over its chord, averaged over pairs and steps.

    `score.curve` holds each step's mean. A batch holds whole paths: at least one, whatever `batch_size` is.
    """
    count = same_length(start, end)
    check_points(points)
    at_least(1, batch_size=options.get("batch_size", 1))

    def measure(rows: slice) -> Tensor:
        a, b = take_latents(model, start, rows), take_latents(model, end, rows)
        if (a == b).flatten(1).all(1).any():
            raise ValueError("mRTL needs distinct ends, but a latent of start equals its latent of end")
        path = torch.stack([slerp(a, b, i / (points - 1)) for i in range(points)], dim=1).flatten(0, 1)
        ratios = []
        with second_order(model.unet):
            for point in trajectory(for_rows(model, rows, points), path, steps):
                h = point.h.reshape(len(a), points, -1).double()
                ratios.append(h.diff(dim=1).norm(dim=2).sum(1) / (h[:, -1] - h[:, 0]).norm(dim=1))
        return torch.stack(ratios, dim=1)

    in_pairs = options.copy()
    in_pairs["batch_size"] = max(1, options.get("batch_size", 16) // points)
    samples = per_sample(measure, count, "mRTL", in_pairs)
    settings = {"pairs": count, "steps": steps, "points": points}
    return _over_steps("mRTL", timesteps(model, steps), samples.mean(0), samples, samples, settings)


def isometry_ratio(
    model: Model, latents: Inputs, steps: int = 20, *, seed: int = 0, **options: Unpack[Options]
) -> Score:
    """The regulariser's E[Tr R²] / E[Tr R]² at each step from `latents`, averaged over the steps.

    `score.curve` holds each step's ratio, whose inverse is the effective rank of R. A sample has one probe
    at each step, which depends on `seed`, the step and the sample's number.
    """
    loss = IsometryLoss(model.unet, 0, features=model.feature_choice, scheduler=model.scheduler)

    def measure(rows: slice) -> Tensor:
        told, x, traces = for_rows(model, rows), take_latents(model, latents, rows), []
        schedule = plan(restore_sampler(model, x), steps, strided=is_strided(x))
        for point, step in zip(trajectory(told, x, steps), schedule, strict=True):
            probes = gaussian(model, (len(x), x[0].numel() - 1), seed, rows.start, step.stream)
            args, kwargs = told.arguments(point.x, step.t)
            traces.append(torch.stack(loss.traces(*args, **kwargs, probes=probes[None]), dim=1))
        return torch.stack(traces, dim=1)

    with evaluating(model.unet):
        samples = per_sample(measure, len(latents), "ratio", options)
    trace, trace_squared = samples.unbind(2)
    ratio = trace_squared.mean(0) / trace.mean(0).square()
    influence = ratio * (trace_squared / trace_squared.mean(0) - 2 * trace / trace.mean(0))
    settings = {"samples": len(latents), "steps": steps}
    return _over_steps("ratio", timesteps(model, steps), ratio, influence, samples, settings)


def _over_steps(
    name: str, times: list[Any], values: Tensor, influence: Tensor, samples: Tensor, settings: dict[str, Any]
) -> Score:
    curve = Curve(times, values.tolist(), standard_error(influence).tolist())
    return Score(name, float(values.mean()), influence.mean(1), samples, settings, curve=curve)
