"""What the model's second argument means, given the scheduler that it was trained with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from isofast.regularizer._inputs import ModelInputs
from isofast.schedules import (
    AMBIGUOUS_TIME_DIRECTION,
    EDM,
    TIME_DIRECTION_ADVICE,
    Betas,
    Flow,
    Mix,
    Schedule,
    has_time_direction,
    schedule_of,
)

CLEAN = "clean"  # as `features`: the predicted clean image
# Its default window, as ratios of noise to signal, so that it means the same in every schedule.
_CLEAN_RATIOS = 0.72, 2.63

IDLE_SAMPLES = 2048  # so many timesteps, all on one side of the window, show that it is never reached

_SIGMA_NAMES = frozenset({"sigma", "sigmas"})

Window = tuple[float, float]


def clean_window(schedule: Schedule) -> Window:
    return schedule.level(_CLEAN_RATIOS[0]), schedule.level(_CLEAN_RATIOS[1])


def check_window(window: Sequence[float]) -> Window:
    if not isinstance(window, tuple | list) or len(window) != 2 or not 0 <= window[0] < window[1] <= 1:
        raise ValueError(
            f"window must be two noise levels with 0 <= low < high <= 1, not {window!r}. "
            "0 is clean and 1 is pure noise, whatever the model's own timesteps are"
        )
    return float(window[0]), float(window[1])


class Clock:
    """`sigmas` says whether the model is given the scheduler's sigmas in place of its timesteps."""

    def __init__(self, scheduler: Any, sigmas: bool | None, model: nn.Module, names: list[str]) -> None:
        self.schedule, self.sigmas, self.names = schedule_of(scheduler), sigmas, names
        is_flux = any(type(m).__name__.startswith("FluxTransformer") for m in model.modules())
        if sigmas is None and is_flux:
            self.sigmas = True
        # Timesteps up to 1,000 and arguments named sigma rise with the noise. A time from 0 to 1 may not.
        is_unit_time = scheduler.config.get("num_train_timesteps") == 1 or (
            bool(sigmas) and not _SIGMA_NAMES.intersection(names[:1])
        )
        self._is_direction_ambiguous = is_unit_time and not is_flux and not has_time_direction(scheduler)
        self.count, self.least, self.most = 0, math.inf, -math.inf  # of the values so far

    def is_sigma(self, call: ModelInputs) -> bool:
        if self.sigmas is not None:
            return self.sigmas
        place = call.timestep_key
        name = self.names[place] if isinstance(place, int) and place < len(self.names) else place
        return name in _SIGMA_NAMES

    def inside(self, t: Any, is_sigma: bool, window: Window) -> Any:
        """Whether `t`, a number or a tensor, has a level from the window's start up to its end."""
        self._validate_direction()
        sign, low, high = self._edges(is_sigma, window)
        return (sign * t >= low) & (sign * t < high)

    def _validate_direction(self) -> None:
        if self._is_direction_ambiguous:
            raise ValueError(AMBIGUOUS_TIME_DIRECTION)

    def _edges(self, is_sigma: bool, window: Window) -> tuple[int, float, float]:
        """The sign that makes the model's values rise with the noise, and the window's ends with it."""
        value = self.schedule.sigma if is_sigma else self.schedule.timestep
        sign = -1 if self.schedule.falling else 1
        low = -math.inf if window[0] == 0 else sign * value(window[0]) if window[0] < 1 else math.inf
        return sign, low, sign * value(window[1]) if window[1] < 1 else math.inf

    def review(self, is_sigma: bool, window: Window, values: list[float]) -> None:
        """Refuse values in other units, on which the gate would be silently shut or open.

        What is only unlikely is judged with all earlier values, so that no rare draw ends a long run.
        """
        schedule, distinct = self.schedule, len(set(values))
        count, least, most = self.count + distinct, min(self.least, *values), max(self.most, *values)
        low, high = sorted(map(schedule.sigma if is_sigma else schedule.timestep, (0, 1)))
        if not isinstance(schedule, EDM):
            whole = isinstance(schedule, Betas) and not is_sigma and isinstance(values[0], int)
            low, limit = 0, high - 1 if whole else 1.01 * high  # a float may have been rounded up
            fits = all(0 <= value <= limit for value in values)
            if not is_sigma and high >= 100 and most <= 1 and any(value % 1 for value in values):
                fits = fits and distinct < 3 and count < 8
        elif is_sigma:  # EDM trains on a log-normal, which has no ends
            fits = least >= 0 and (most <= 10 * high or any(0 < value < 1 for value in (least, *values)))
        else:
            fits = least < 0 or most <= high + 0.6
        if not fits:
            units, other = ("sigmas", "timesteps") if is_sigma else ("timesteps", "sigmas")
            is_unit_flow = isinstance(schedule, Flow) and not is_sigma and max(values) <= 1
            raise ValueError(
                f"the model was given {min(values):g} to {max(values):g}, but the scheduler's {units} run "
                f"from {low:g} to {high:g}. If those are {other}, give the loss sigmas={not is_sigma}. "
                "Otherwise check the scheduler, and its num_train_timesteps"
                + (f". With either fix, {TIME_DIRECTION_ADVICE}" if is_unit_flow else "")
            )
        sign, start, end = self._edges(is_sigma, window)
        cleanest, noisiest = sorted((sign * least, sign * most))
        if count >= IDLE_SAMPLES and window[0] < 1 and (noisiest < start or cleanest >= end):
            raise ValueError(
                f"all {count} timesteps so far, from {least:g} to {most:g}, were too "
                f"{'clean' if noisiest < start else 'noisy'} for the noise levels from {window[0]:g} to "
                f"{window[1]:g}. Check the loss's gamma or window, its scheduler, and sigmas="
            )
        self.count, self.least, self.most = count, least, most

    def mix(self, call: ModelInputs) -> Mix:
        if call.timestep is None:
            raise ValueError(f"features={CLEAN!r} needs the timestep: pass it second")
        self._validate_direction()
        t, dtype = call.timestep, torch.promote_types(call.x.dtype, torch.float32)
        if isinstance(t, int | float):
            t = torch.full((1,), t, dtype=dtype, device=call.x.device)
        t = torch.as_tensor(t, device=call.x.device).reshape(-1)
        if not self.is_sigma(call):
            return self.schedule.mix(t, dtype)
        if not isinstance(self.schedule, Flow):
            raise ValueError(
                "a model that takes sigmas does its own preconditioning, which the scheduler does not "
                "describe. If it returns the clean image, use features=None with a window"
            )
        return self.schedule.at_sigma(t.to(dtype, copy=True))
