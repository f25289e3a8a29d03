"""Which samples are active: those whose noise level lies in the window, by default from γ upwards."""

import inspect
import math
import numbers
import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isofast.regularizer._clock import IDLE_SAMPLES, Clock, Window
from isofast.regularizer._inputs import ModelInputs
from isofast.regularizer._samples import Mask

DEFAULT_TIMESTEPS = 1000
_NAMES = {"t", "ts", "time", "times", "timestep", "timesteps", "time_step", "time_steps", "sigma", "sigmas"}
_LIKELY = re.compile("time|step|sigma|noise_?level|(^|_)(t|ts|tau)\\d?($|_)", re.IGNORECASE)
# Evidence that a model does not have the default number of timesteps: IDLE_SAMPLES and none active, or
# this many different timesteps and none in the last tenth.
_DISTINCT = 256

Review = Callable[[list[Any]], None]


def _first_at(level: float, num_train_timesteps: int) -> int:
    return math.ceil(round(level * num_train_timesteps, 9))  # 0.07 * 100 is a little over 7


def _inside(window: Window, num_train_timesteps: int, t: Any) -> Any:
    first, last = (_first_at(level, num_train_timesteps) for level in window)
    return t >= first if window[1] == 1 else (t >= first) & (t < last)


def _timesteps(call: ModelInputs) -> Tensor:
    t, batch = call.timestep, len(call.x)
    t = torch.as_tensor(t, dtype=torch.float64 if isinstance(t, float) else None)
    if t.numel() not in (1, batch) or t.numel() != math.prod(t.shape[:1]):
        raise ValueError(f"t must hold one timestep or one for each of {batch} samples, not {tuple(t.shape)}")
    return t.detach().reshape(-1).expand(batch)


def _likely(values: Mapping[Any, Any]) -> list[str]:
    """The names, also in nested dicts, that sound like a timestep's."""
    found = [name for name, value in values.items() if value is not None and _LIKELY.search(str(name))]
    return found + [
        name for value in values.values() if isinstance(value, Mapping) for name in _likely(value)
    ]


class TimestepFilter:
    def __init__(self, model: nn.Module, scheduler: Any, sigmas: bool | None) -> None:
        parameters = [*inspect.signature(model.forward).parameters.values()][1:]
        self.names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.clock = None if scheduler is None else Clock(scheduler, sigmas, model, self.names)
        self.seen: set[int] | None = set()  # None once they have shown the default to be plausible
        self.count = 0
        self.pending: deque[tuple[Tensor, Any, Review]] = deque()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pending": deque()}

    def find_timestep_key(self, call: ModelInputs, needed: bool) -> int | str | None:
        """The position or the name of the timestep among the model's arguments."""
        if call.kwargs.get("timestep") is not None:
            return "timestep"
        named: list[Any] = [i for i, name in enumerate(self.names[: len(call.args)]) if name in _NAMES]
        named = [i for i in named if call.args[i] is not None]
        named += [name for name, value in call.kwargs.items() if name in _NAMES and value is not None]
        second = bool(call.args) and call.args[0] is not None
        if second and (0 in named or not self.names or (not named and _LIKELY.search(self.names[0]))):
            return 0
        if len(named) == 1:
            return named[0]
        given = dict(zip(self.names, call.args, strict=False)) | call.kwargs
        maybe = named or _likely(given)
        if second and not (maybe and needed):
            return 0
        if not needed:
            return None
        maybe = maybe or [name for name, value in call.kwargs.items() if self._might_be(name, value, call.x)]
        if maybe:
            names = " or ".join(f"{self.names[key] if isinstance(key, int) else key}=" for key in maybe)
            raise ValueError(
                f"cannot tell whether {names} is the timestep. Pass the timestep second, or say which "
                "samples to regularise: active= takes a bool mask, and gamma=0 means all"
            )
        return None

    def _might_be(self, name: str, value: Any, x: Tensor) -> bool:
        if isinstance(value, Tensor):
            return value.dtype != torch.bool and (value.numel() == 1 or value.numel() == len(value) == len(x))
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and name in self.names[:1]

    def compute_mask(
        self, call: ModelInputs, given: Any, window: Window, total: int | None, may_wait: bool
    ) -> Mask | Tensor:
        """A mask on the host or, if that would need a wait that is not allowed, on the GPU."""
        batch = len(call.x)
        if given is not None:
            mask = torch.as_tensor(given)
            if mask.dtype != torch.bool or mask.shape != (batch,):
                found = f"{mask.dtype} of shape {tuple(mask.shape)}"
                raise ValueError(f"active must be a bool mask of shape ({batch},), not {found}")
            return tuple(mask.tolist()) if may_wait or mask.is_cpu else mask
        if call.timestep is None or (self.clock is not None and window == (0, 1)):
            return (True,) * batch
        if self.clock is None and torch.as_tensor(call.timestep).is_floating_point():
            if window == (0, 1):
                return (True,) * batch
            raise ValueError(
                "the gate needs integer timesteps: with float ones, give the loss its scheduler=, or pass "
                "active=, a bool mask of the samples to regularise"
            )
        inside: Callable[[Any], Any]
        if self.clock is None:
            inside = partial(_inside, window, total or DEFAULT_TIMESTEPS)
            review = partial(self._review, window, total)
        else:
            is_sigma = self.clock.is_sigma(call)
            inside = partial(self.clock.inside, is_sigma=is_sigma, window=window)
            review = partial(self.clock.review, is_sigma, window)
        t = _timesteps(call)
        if may_wait or not t.is_cuda:
            review(steps := t.tolist())
            return tuple(inside(np.array(steps)).tolist())
        self._without_waiting(review, t)
        return inside(t)

    def check_units(self, call: ModelInputs) -> None:
        """For a call that the gate does not judge, but whose noise levels the features depend on."""
        if self.clock is not None and call.timestep is not None:
            review = partial(self.clock.review, self.clock.is_sigma(call), (0, 1))
            self._without_waiting(review, _timesteps(call))

    def _without_waiting(self, review: Review, t: Tensor) -> None:
        """From a GPU, the timesteps are reviewed once they have reached the host, a call or two later."""
        if not t.is_cuda:
            review(t.tolist())
        elif not torch.cuda.is_current_stream_capturing():
            while self.pending and self.pending[0][1].query():
                steps, _, earlier = self.pending.popleft()
                earlier(steps.tolist())
            copy = t.to("cpu", non_blocking=True)
            self.pending.append((copy, torch.cuda.current_stream(t.device).record_event(), review))

    def _review(self, window: Window, total: int | None, steps: list[int]) -> None:
        limit = total or DEFAULT_TIMESTEPS
        if min(steps) < 0 or max(steps) >= limit:
            raise ValueError(
                f"timesteps run from {min(steps)} to {max(steps)}, but num_train_timesteps={limit} allows "
                f"0 to {limit - 1}"
            )
        if total is not None or self.seen is None or window in ((0, 1), (1, 1)):
            return
        self.seen.update(steps)
        self.count += len(steps)
        if (top := max(self.seen)) >= 0.9 * limit:
            self.seen = None
        elif len(self.seen) >= _DISTINCT or (self.count >= IDLE_SAMPLES and top < window[0] * limit):
            raise ValueError(
                f"the largest of {self.count} timesteps was {top}, so the model seems not to have {limit} of "
                "them. Give the loss its num_train_timesteps"
            )
