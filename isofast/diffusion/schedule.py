"""The sampler's step as a table of numbers, one row per step.

With x = α·x₀ + σ·ε at this step and (α′, σ′) at the next, every prediction type is

    x₀ = p·x + q·output      ε = r·x + s·output      x′ = α′·clip(x₀) + √(σ′² − τ²)·ε + τ·z

where τ is eta times the deviation of DDPM's step, and z is fresh noise. On betas this is DDIM, and on a flow
or on EDM's sigmas it is Euler's method. guided-diffusion takes
ε = (x − α·clip(x₀)) / σ instead, which changes only the numbers in the row. So does a latent consistency
model's boundary condition, where τ is eta times σ′.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, LCMScheduler, TCDScheduler
from torch import Tensor

from isofast.diffusion.inverted import is_inverted
from isofast.diffusion.model import Model
from isofast.schedules import EDM, Betas, Flow, Mix

MAX_STEPS = 10**4  # where time is continuous
_LCM_SIGMA_DATA = 0.5  # fixed in diffusers' LCMScheduler


class Step(NamedTuple):
    timestep: Any  # an int on betas, and otherwise a float
    # What the kernels read, on the device: the timestep again, and p, q and the factors of clip(x₀), x and
    # the output.
    t: Tensor
    weights: Tensor
    noise: float  # τ
    gain: float  # roughly the inverse of the step's slope, for inversion
    stream: int  # of its fresh noise
    entry: float = 1.0  # the factor from a unit Gaussian to the first step's x


class Clip(NamedTuple):
    """Clamps x₀ to ±limit or, given a quantile, thresholds it dynamically as Imagen does."""

    limit: float
    quantile: float | None = None

    def __call__(self, clean: Tensor) -> Tensor:
        if self.quantile is None:
            return clean.clamp(-self.limit, self.limit)
        ordered = clean.flatten(1).abs().sort().values
        rank = self.quantile * (ordered.shape[1] - 1)
        bound = ordered[:, math.floor(rank)].lerp(ordered[:, math.ceil(rank)], rank % 1)
        bound = bound.clamp(1, self.limit).view(-1, 1, 1, 1)
        return clean.clamp(-bound, bound) / bound


def clipping(model: Model, clip: bool | None) -> Clip | None:
    """The scheduler's way of clipping, if `clip` or, by default, the scheduler turns it on."""
    config = model.scheduler.config
    # Euler's schedulers pass over these entries, which a config keeps from the scheduler it was made from.
    can_clip = isinstance(model.scheduler, DDIMScheduler | LCMScheduler | DPMSolverMultistepScheduler)
    stated = can_clip and (config.get("clip_sample") or config.thresholding)
    if not (stated if clip is None else clip):
        return None
    if config.get("thresholding"):
        return Clip(config.sample_max_value, config.dynamic_thresholding_ratio)
    return Clip(config.get("clip_sample_range", 1.0))


def get_default_eta(model: Model, latents: Tensor) -> float:
    """A consistency model is trained to sample with fresh noise between steps. Inversion undoes eta = 0."""
    return 1.0 if isinstance(model.scheduler, LCMScheduler) and not is_inverted(latents) else 0.0


def _stride_falls_short(total: int, steps: int) -> bool:
    """diffusers descends by `total // steps`, so 600 steps cover only 600 of 1,000 timesteps."""
    return total % steps > max(total // steps, total / 20)


def _spaced(model: Model, steps: int) -> Any:
    """A copy of the scheduler with its steps set, as the model's stock pipeline sets them."""
    scheduler, options = copy.copy(model.scheduler), {}
    if isinstance(schedule := model.schedule, Flow):
        options = model.network.spacing(steps, scheduler.config) | {"mu": schedule.mu}
    scheduler.set_timesteps(steps, **options)
    return scheduler


def timesteps(model: Model, steps: int, depth: int | None = None, strided: bool = False) -> list[Any]:
    """The last `depth` (by default all) of the `steps` timesteps, noisiest first.

    They are the scheduler's, unless its whole stride would leave out the noisiest. `strided` keeps them even
    then, for latents that were inverted on them.
    """
    config = model.scheduler.config
    most = len(model.schedule.signal) if isinstance(model.schedule, Betas) else MAX_STEPS
    if not 1 <= steps <= most:
        raise ValueError(f"steps must be between 1 and the model's {most} timesteps, not {steps}")
    if depth is not None and not 1 <= depth <= steps:
        raise ValueError(f"depth must be between 1 and the {steps} steps, not {depth}")
    # For some counts, rounding makes the "trailing" spacing add a step at -1.
    times = _spaced(model, steps).timesteps[:steps].tolist()
    if not isinstance(model.scheduler, DDIMScheduler):
        return times[-(depth or steps) :]
    if config.timestep_spacing == "leading" and _stride_falls_short(most, steps) and not strided:
        times = [i * most // steps + config.steps_offset for i in reversed(range(steps))]
    if times[0] >= most or times[-1] < 0:
        raise ValueError(f"with steps_offset {config.steps_offset}, {steps} steps leave the schedule")
    return times[-(depth or steps) :]


def plan(
    model: Model,
    steps: int,
    depth: int | None = None,
    eta: float = 0.0,
    clip: Clip | None = None,
    strided: bool = False,
) -> list[Step]:
    """The sampler's steps, noisiest first. Looping over them copies nothing to or from the device."""
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be between 0 and 1, not {eta}")
    times, scheduler, schedule = timesteps(model, steps, depth, strided), model.scheduler, model.schedule
    is_ddim = isinstance(scheduler, DDIMScheduler)
    is_discrete = isinstance(scheduler, DDIMScheduler | LCMScheduler | TCDScheduler)
    here, there, entry = _on_betas(model, times, steps, strided) if is_discrete else _on_sigmas(model, steps)
    rederive = clip is not None and (
        isinstance(scheduler, DPMSolverMultistepScheduler)
        or scheduler.config.get("use_clipped_model_output", False)
    )
    mixes = [[Mix(*row) for row in torch.stack(mix, 1).tolist()[-len(times) :]] for mix in (here, there)]
    rows = [_row(mix, after, eta, rederive) for mix, after in zip(*mixes, strict=True)]
    if isinstance(scheduler, LCMScheduler):
        rows = [
            _compute_lcm_row(mix, after, time * scheduler.config.timestep_scaling, eta)
            for mix, after, time in zip(mixes[0], mixes[1], times, strict=True)
        ]
    t = torch.tensor(times, dtype=None if is_ddim else model.dtype, device=model.device).unsqueeze(1)
    weights = torch.tensor([row for row, _ in rows], dtype=model.dtype, device=model.device)
    return [
        Step(
            time,
            t[i],
            weights[i],
            rows[i][1],
            _gain(schedule, mixes[0][i], mixes[1][i]),
            stream=1 + time if is_ddim else len(times) - i,
            entry=entry if len(times) - i == steps else 1.0,
        )
        for i, time in enumerate(times)
    ]


def _on_betas(model: Model, times: list[int], steps: int, strided: bool) -> tuple[Mix, Mix, float]:
    """Where each step starts and ends, and the first one's `entry`."""
    schedule: Any = model.schedule
    levels, final = schedule.signal.tolist(), float(model.scheduler.final_alpha_cumprod)
    if isinstance(model.scheduler, LCMScheduler | TCDScheduler):
        ends, final = [*times[1:], -1], levels[0] if isinstance(model.scheduler, TCDScheduler) else 1.0
    elif _stride_falls_short(len(levels), steps) and not strided:
        ends = [*times[1:], -1]
    else:  # as in diffusers, even where uneven timesteps are a little further apart
        ends = [t - len(levels) // steps for t in times]
    signals = torch.tensor(
        [[levels[t] if t >= 0 else final for t in row] for row in (times, ends)], dtype=torch.float64
    )
    return schedule.at_signal(signals[0]), schedule.at_signal(signals[1]), 1.0


def _on_sigmas(model: Model, steps: int) -> tuple[Mix, Mix, float]:
    scheduler, schedule = _spaced(model, steps), model.schedule
    sigmas = scheduler.sigmas[: steps + 1].double()
    here, there = schedule.at_sigma(sigmas[:-1]), schedule.at_sigma(sigmas[1:])
    if isinstance(schedule, Flow) or isinstance(scheduler, DPMSolverMultistepScheduler):
        return here, there, 1.0
    # These schedulers hold x₀ + sigma·ε, which is scaled for the network alone: the last step ends unscaled.
    there.alpha[-1], there.sigma[-1] = 1, sigmas[-1]
    return here, there, float(scheduler.init_noise_sigma) * float(here.alpha[0])


def _gain(schedule: Any, mix: Mix, after: Mix) -> float:
    if isinstance(schedule, Flow):
        return 1.0
    if isinstance(schedule, Betas) and schedule.kind == "epsilon" and mix.sigma:
        return mix.alpha / after.alpha
    # On Gaussian data the slope is the cosine of the step's angle. The floor matters only past 60 degrees.
    variance = schedule.config.sigma_data**2 if isinstance(schedule, EDM) else 1
    return 1 / max(variance * mix.alpha * after.alpha + mix.sigma * after.sigma, 0.5)


def _row(mix: Mix, after: Mix, eta: float, rederive: bool) -> tuple[tuple[float, ...], float]:
    if mix.sigma == 0:  # betas that start at 0 have added no noise yet
        return (1 / mix.alpha, 0.0, after.alpha, 0.0, 0.0), 0.0
    if mix.alpha == mix.a == 0:
        raise ValueError("a model that predicts the noise cannot start from zero signal (zero terminal SNR)")
    (p, q), (r, s) = mix.clean(), mix.noise()
    carried = mix.alpha * after.sigma / (after.alpha * mix.sigma) if after.alpha else 1
    noise = eta * after.sigma * math.sqrt(max(1 - carried**2, 0))
    kept = math.sqrt(max(after.sigma**2 - noise**2, 0))
    if rederive:
        return (p, q, after.alpha - kept * mix.alpha / mix.sigma, kept / mix.sigma, 0.0), noise
    return (p, q, after.alpha, r * kept, s * kept), noise


def _compute_lcm_row(mix: Mix, after: Mix, scaled_time: float, eta: float) -> tuple[tuple[float, ...], float]:
    """The estimate of x₀ is c_out·clip(x₀) + c_skip·x. At eta = 1, this is diffusers' step."""
    p, q, _, _, _ = _row(mix, after, 0.0, False)[0]
    (r, s), norm = mix.noise(), math.hypot(scaled_time, _LCM_SIGMA_DATA)
    c_out, c_skip = scaled_time / norm, (_LCM_SIGMA_DATA / norm) ** 2
    kept = after.sigma * math.sqrt(1 - eta**2)
    return (p, q, after.alpha * c_out, after.alpha * c_skip + r * kept, s * kept), eta * after.sigma


def advance(x: Tensor, output: Tensor, weights: Tensor, clip: Clip | None) -> Tensor:
    """One step without its fresh noise."""
    output = output.to(x.dtype)
    p, q, next_alpha, r, s = weights.unbind()
    clean = torch.addcmul(p * x, q, output)
    return torch.addcmul(r * x, s, output).addcmul(next_alpha, clip(clean) if clip else clean)
