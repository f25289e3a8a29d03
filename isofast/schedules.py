"""What a diffusers scheduler says about noise, in one form for DDPM's betas, flow matching and EDM.

The network is given x = α·x₀ + σ·ε and predicts a·x₀ + b·ε. Those four numbers are all that the loss, the
trainer and the sampler need of a timestep. Its *level* says how noisy it is: 0 is clean and 1 is pure noise.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

ROWS = 1000  # timesteps that the trainer draws from, where time is continuous
TIME_DIRECTION_ADVICE = (
    "give FlowMatchEulerDiscreteScheduler invert_sigmas=True if time 0 is the noise, as in SiT, or "
    "invert_sigmas=False if time 0 is the image, as in Flux"
)
AMBIGUOUS_TIME_DIRECTION = f"a flow's time from 0 to 1 can run in either direction: {TIME_DIRECTION_ADVICE}"


class Mix(NamedTuple):
    """Numbers, or tensors with one entry for each sample."""

    alpha: Any
    sigma: Any
    a: Any
    b: Any

    def clean(self) -> tuple[Any, Any]:
        """p and q in x̂₀ = p·x + q·prediction."""
        determinant = self.alpha * self.b - self.sigma * self.a
        return self.b / determinant, -self.sigma / determinant

    def noise(self) -> tuple[Any, Any]:
        """r and s in ε̂ = r·x + s·prediction."""
        determinant = self.alpha * self.b - self.sigma * self.a
        return -self.a / determinant, self.alpha / determinant

    def diffuse(self, clean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input and its target."""
        alpha, sigma, a, b = (along_batch(value, clean) for value in self)
        return alpha * clean + sigma * noise, a * clean + b * noise

    def weight(self) -> Tensor:
        """From a squared error of the prediction to that of x̂₀ plus that of ε̂, at most 300.

        An error in the noise hardly shows at high levels, and yet it sets the image's contrast.
        """
        return (self.clean()[1] ** 2 + self.noise()[1] ** 2).nan_to_num(300).clamp(max=300)


def along_batch(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 1))


def prediction(output: Tensor, x: Tensor) -> Tensor:
    """The channels of a network's output that predict something of `x`. Any others are a learned variance."""
    return output[:, : x.shape[1]]


class Schedule:
    """A scheduler's `sigmas` are in its own convention, which is not always the σ of `Mix`."""

    falling = False  # whether timesteps fall as the noise rises

    def __init__(self, scheduler: Any) -> None:
        self.config = scheduler.config

    def timestep(self, level: float) -> float:
        raise NotImplementedError

    def sigma(self, level: float) -> float:
        raise NotImplementedError

    def level(self, ratio: float) -> float:
        """The level at which σ / α is `ratio`."""
        raise NotImplementedError

    def mix(self, t: Tensor, dtype: torch.dtype = torch.float32) -> Mix:
        raise NotImplementedError

    def at_sigma(self, sigma: Tensor) -> Mix:
        raise NotImplementedError

    def table(self) -> Tensor:
        """The timesteps that training draws from, cleanest first."""
        return torch.tensor([self.timestep((row + 0.5) / ROWS) for row in range(ROWS)])

    def rows_below(self, level: float) -> int:
        """How many rows of `table` are cleaner than `level`."""
        table, edge = self.table(), self.timestep(level)
        return len(table) if level >= 1 else int((table > edge if self.falling else table < edge).sum())

    @property
    def noisiest(self) -> float:
        return self.timestep(1)

    def check(self, t: float) -> None:
        low, high = sorted((self.timestep(0), self.noisiest))
        if not low - 1e-4 <= t <= high + 1e-4:
            raise ValueError(f"timestep must be between {low:g} and {high:g}, not {t}")


class Betas(Schedule):
    """DDPM's variance-preserving process. Timestep t has the level t / T."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self.signal = scheduler.alphas_cumprod.cpu()
        self.kind = self.config.get("prediction_type", "epsilon")
        self._copies: dict[Any, Tensor] = {}

    def timestep(self, level: float) -> float:
        return round(level * len(self.signal), 9)  # 0.07 * 100 is a little over 7

    def sigma(self, level: float) -> float:
        return float(np.interp(self.timestep(level), np.arange(len(self.signal)), self._ratios()))

    def level(self, ratio: float) -> float:
        return int(np.searchsorted(self._ratios(), ratio)) / len(self.signal)

    def _ratios(self) -> np.ndarray:
        return (1 / self.signal.double() - 1).sqrt().numpy()

    def mix(self, t: Tensor, dtype: torch.dtype = torch.float32) -> Mix:
        if (t.device, dtype) not in self._copies:  # a CUDA graph cannot copy from the host
            with torch.inference_mode(False):
                self._copies[t.device, dtype] = self.signal.to(t.device, dtype, copy=True)
        signal = self._copies[t.device, dtype]
        if not t.is_floating_point():
            return self.at_signal(signal[t.long()])
        t = t.to(dtype).clamp(0, len(signal) - 1)
        return self.at_signal(signal[t.floor().long()].lerp(signal[t.ceil().long()], t.frac()))

    def at_sigma(self, sigma: Tensor) -> Mix:
        return self.at_signal(1 / (1 + sigma.square()))

    def at_signal(self, signal: Tensor) -> Mix:
        alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
        if self.kind == "v_prediction":
            return Mix(alpha, sigma, -sigma, alpha)
        if self.kind not in ("epsilon", "sample"):
            raise ValueError(f"prediction_type must be epsilon, sample or v_prediction, not {self.kind!r}")
        zero, one = torch.zeros_like(alpha), torch.ones_like(alpha)
        return Mix(alpha, sigma, zero, one) if self.kind == "epsilon" else Mix(alpha, sigma, one, zero)

    def table(self) -> Tensor:
        return torch.arange(len(self.signal))

    @property
    def noisiest(self) -> int:
        return len(self.signal) - 1


class Flow(Schedule):
    """The straight line from the image to noise, whose velocity the network predicts. The level is σ.

    With `invert_sigmas`, time runs from the noise at 0 to the image, as in SiT. With `use_dynamic_shifting`,
    the shift follows from an image's `token_count`, and is 1 if that is None.
    """

    def __init__(self, scheduler: Any, token_count: int | None = None) -> None:
        super().__init__(scheduler)
        config, self.falling = self.config, bool(self.config.get("invert_sigmas"))
        self.mu: float | None = None
        self.shift = 1 if config.get("use_dynamic_shifting") else config.get("shift", 1)
        if config.get("use_dynamic_shifting") and token_count is not None:
            slope = (config.max_shift - config.base_shift) / (
                config.max_image_seq_len - config.base_image_seq_len
            )
            self.mu = mu = config.base_shift + slope * (token_count - config.base_image_seq_len)
            self.shift = mu if config.get("time_shift_type") == "linear" else math.exp(mu)

    def timestep(self, level: float) -> float:
        return round(self.sigma(level) * self.config.num_train_timesteps, 9)

    def sigma(self, level: float) -> float:
        return 1 - level if self.falling else level

    def level(self, ratio: float) -> float:
        return ratio / (1 + ratio)

    def mix(self, t: Tensor, dtype: torch.dtype = torch.float32) -> Mix:
        return self.at_sigma(t.to(dtype) / self.config.num_train_timesteps)

    def at_sigma(self, sigma: Tensor) -> Mix:
        one = torch.ones_like(sigma)
        return Mix(sigma, 1 - sigma, one, -one) if self.falling else Mix(1 - sigma, sigma, -one, one)

    def table(self) -> Tensor:
        shift = self.shift
        even = (torch.arange(ROWS, dtype=torch.float64) + 0.5) / ROWS
        return torch.tensor([*map(self.timestep, (shift * even / (1 + (shift - 1) * even)).tolist())])


class EDM(Schedule):
    """Karras et al.'s preconditioning, seen from the network inside it: x is already scaled by c_in, and the
    timestep is ¼·log σ. The level is the place on the scheduler's ramp from `sigma_min` to `sigma_max`."""

    def _warp(self, sigma: float) -> float:
        return (
            math.log(sigma) if self.config.sigma_schedule == "exponential" else sigma ** (1 / self.config.rho)
        )

    def timestep(self, level: float) -> float:
        return math.log(self.sigma(level)) / 4

    def sigma(self, level: float) -> float:
        warped = (1 - level) * self._warp(self.config.sigma_min) + level * self._warp(self.config.sigma_max)
        return math.exp(warped) if self.config.sigma_schedule == "exponential" else warped**self.config.rho

    def level(self, ratio: float) -> float:
        low, high = self._warp(self.config.sigma_min), self._warp(self.config.sigma_max)
        return min(max((self._warp(ratio) - low) / (high - low), 0), 1)

    def mix(self, t: Tensor, dtype: torch.dtype = torch.float32) -> Mix:
        return self.at_sigma((4 * t.to(dtype)).exp())

    def at_sigma(self, sigma: Tensor) -> Mix:
        data, kind = self.config.sigma_data, self.config.prediction_type
        if kind not in ("epsilon", "v_prediction"):
            raise ValueError(f"EDM's prediction_type must be epsilon or v_prediction, not {kind!r}")
        alpha, sign = (sigma.square() + data**2).rsqrt(), 1 if kind == "epsilon" else -1
        return Mix(alpha, sigma * alpha, sign * sigma * alpha / data, -sign * alpha * data)


def schedule_of(scheduler: Any) -> Schedule:
    name, config = type(scheduler).__name__, getattr(scheduler, "config", {})
    if name in ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler"):
        return Flow(scheduler)
    if config.get("use_flow_sigmas"):
        return Flow(scheduler)
    if name in ("EDMEulerScheduler", "EDMDPMSolverMultistepScheduler"):
        return EDM(scheduler)
    if hasattr(scheduler, "alphas_cumprod") and config.get("timestep_type") != "continuous":
        return Betas(scheduler)
    raise ValueError(
        f"{name} is not supported: isofast takes a diffusers scheduler with betas, a "
        "FlowMatchEulerDiscreteScheduler or an EDMEulerScheduler"
    )


def has_time_direction(scheduler: Any) -> bool:
    """Return False for a flow scheduler that was not told whether its time 0 is the image or the noise."""
    if not isinstance(schedule_of(scheduler), Flow):
        return True
    config = scheduler.config
    is_default = "invert_sigmas" in config.get("_use_default_values", ())
    return bool(config.get("invert_sigmas")) or ("invert_sigmas" in config and not is_default)
