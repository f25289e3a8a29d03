"""The result of every metric, and paired comparisons between two of them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isofast.metrics._loss_domain import LossDomain

ROUNDING = 1e-5  # a smaller relative change is float32's, however many samples agree on it


class Curve(NamedTuple):
    """A metric at each sampling step, noisiest first."""

    timesteps: list[Any]
    values: list[float]
    errors: list[float]


@dataclass(frozen=True, eq=False)
class Score:
    """A metric's value with its standard error. `float(score)` is the value.

    To first order, an estimate's sampling error is the mean of one term per sample: its `influence`. For
    a plain mean that is the sample's own value. Holding these terms gives every metric, mean or not, a
    standard error and a paired comparison by the same two formulas.
    """

    name: str
    value: float
    influence: Tensor = field(repr=False)
    samples: Tensor = field(repr=False)  # what was measured, one row per sample
    settings: dict[str, Any]
    stand_in: str | None = None  # says which network took the place of the paper's
    curve: Curve | None = field(default=None, repr=False)
    others: tuple["Score", ...] = ()  # scores that came out of the same work
    domain: LossDomain | None = field(default=None, repr=False)  # of a denoising loss

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            raise FloatingPointError(f"{self.name} is not a number: the model gave non-finite values")

    @property
    def error(self) -> float:
        """The standard error; NaN when there are too few samples to know it."""
        return float(standard_error(self.influence))

    def __float__(self) -> float:
        return self.value

    def __getitem__(self, name: str) -> "Score":
        """This score or one of `others`, by name in any case."""
        return {score.name.lower(): score for score in (self, *self.others)}[name.lower()]

    def noting(self, **settings: Any) -> "Score":
        """With further settings, here and in `others`."""
        others = tuple(other.noting(**settings) for other in self.others)
        return replace(self, settings=self.settings | settings, others=others)

    def __str__(self) -> str:
        label = f" (stand-in: {self.stand_in})" if self.stand_in else ""
        return f"{self.name} {with_error(self.value, self.error)}{label}"


def mean_score(name: str, samples: Tensor, settings: dict[str, Any], **rest: Any) -> Score:
    return Score(name, float(samples.mean()), samples, samples, settings, **rest)


def geometric_score(name: str, samples: Tensor, settings: dict[str, Any], **rest: Any) -> Score:
    value = float(samples.log().mean().exp())
    return Score(name, value, value * samples.log(), samples, settings, **rest)


def difference(score: Score, baseline: Score) -> Score:
    """`score` minus `baseline`, with the standard error of the pair. Both must come from the same inputs."""
    _check_paired(score, baseline)
    value = score.value - baseline.value
    influence = score.influence - baseline.influence
    return Score(score.name, value, influence, influence, score.settings, score.stand_in)


def change(score: Score, baseline: Score) -> Score:
    """log(`score` / `baseline`), with the standard error of the pair. Both must come from the same inputs."""
    _check_paired(score, baseline)
    if not (score.value > 0 and baseline.value > 0):
        raise ValueError(f"a log ratio needs positive scores, not {score.value:g} and {baseline.value:g}")
    value = math.log(score.value / baseline.value)
    influence = score.influence / score.value - baseline.influence / baseline.value
    return Score(score.name, value, influence, influence, score.settings, score.stand_in)


def _check_paired(score: Score, baseline: Score) -> None:
    mine, theirs = (
        (
            s.name,
            len(s.influence),
            s.stand_in,
            *(s.settings[k] for k in ("network", "frames") if k in s.settings),
        )
        for s in (score, baseline)
    )
    if mine != theirs:
        raise ValueError(f"a paired difference needs one metric, count and network; got {mine} and {theirs}")
    if cause := find_domain_difference(score, baseline):
        raise ValueError(f"the two models differ in their {cause}, so {score.name} does not compare: use fid")


def find_domain_difference(score: Score, baseline: Score) -> str | None:
    """Return the name of what keeps the two scores from comparing, or None."""
    return score.domain.find_difference(baseline.domain) if score.domain and baseline.domain else None


def standard_error(influence: Tensor) -> Tensor:
    count = len(influence)
    return ((influence - influence.mean(0)).square().sum(0) / torch.tensor(count * (count - 1))).sqrt()


def in_percent(log_ratio: float, error: float) -> str:
    """A `change` in percent, with its error to first order."""
    if abs(log_ratio) < ROUNDING and error < ROUNDING:
        return "0%"
    percent = 100 * math.expm1(log_ratio)
    return with_error(percent, (100 + percent) * error, "+").replace(" ±", "% ±") + "%"


def with_error(value: float, error: float, sign: str = "") -> str:
    """The value, down to the second significant digit of its error."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:{sign}.4g}" + (" ± 0" if error == 0 else "")
    places = max(0, 1 - math.floor(math.log10(error)))
    if places > 6:
        return f"{value:{sign}.4g} ± {error:.2g}"
    return f"{value:{sign}.{places}f} ± {error:.{places}f}"
