"""A model against its baseline, in two plain sentences."""

import math
from typing import NamedTuple

from isofast.metrics._score import ROUNDING, Score, change, find_domain_difference, in_percent

Scores = dict[str, Score]

SMOOTHNESS = ("largest step", "PPL", "ISTD")  # the first that is there decides
LOSS, CHANCE = "denoising loss", "loss at chance"
BAND = 0.9, 1.15  # of the baseline's contrast and edges
# A model has learnt to denoise if, on this share of the noised images, its loss is under this much of chance.
LEARNT_SHARE, LEARNT_LOSS = 0.25, 0.8


class Shift(NamedTuple):
    """The log ratio of a score to the baseline's."""

    name: str
    value: float
    error: float
    margin: float = 0  # that noise could explain

    def above(self, ratio: float = 1) -> bool:
        return self.value - self.margin > math.log(ratio)

    def below(self, ratio: float = 1) -> bool:
        return self.value + self.margin < math.log(ratio)

    def __str__(self) -> str:
        return f"{self.name} {in_percent(self.value, self.error)}"


def verdicts(scores: Scores, baseline: Scores, is_complete: bool = True) -> list[str]:
    """One sentence on smoothness and one on quality: better, worse, or within noise.

    Both are withheld if `is_complete` is False, or if only one of the two models has the denoising loss.
    """
    if not is_complete or (LOSS in scores) != (LOSS in baseline):
        cause = "cannot be judged, since a score that it depends on is missing."
        return [f"Smoothness {cause}", f"Quality {cause}"]

    def shifts(*names: str) -> list[Shift]:
        pairs = [(scores[name], baseline[name]) for name in names if name in scores and name in baseline]
        return [_shift(*pair) for pair in pairs if not find_domain_difference(*pair)]

    smooth, measures = shifts(*SMOOTHNESS)[:1], shifts(LOSS, "FID")
    diversity, looks = shifts("diversity"), shifts("contrast", "edges")
    altered = [shift for shift in looks if shift.below(BAND[0]) or shift.above(BAND[1])]
    faults = [shift for shift in diversity if shift.below()] + altered
    unlearnt = [who for who, own in (("the baseline", baseline), ("this model", scores)) if _unlearnt(own)]

    if unlearnt:  # its images are no standard of contrast or diversity, and their smoothness is worth nothing
        cause = f"{'neither model has' if unlearnt[1:] else unlearnt[0] + ' has not'} learnt to denoise"
        state = "cannot be judged" if unlearnt[1:] else "is worse" if _unlearnt(scores) else "is better"
        quality = f"{state}, since {cause} these images"
        return [
            _sentence("Smoothness", f"cannot be judged, since {cause}", smooth),
            _sentence("Quality", quality, measures) if measures else f"Quality {quality}.",
        ]
    shown = measures + faults if measures else faults or diversity + looks
    quality = "is worse" if faults else _state(measures, shown)
    smoothness = _state(smooth, smooth)
    if smoothness in ("is better", "is worse") and altered:
        smoothness += ", but the images differ too much for that to count"
    elif smoothness == "is better" and quality == "is worse":
        smoothness += ", but at a cost in quality"
    if not measures:
        quality += ", if the baseline's images are good" if faults else ", by the frames alone"
    return [_sentence("Smoothness", smoothness, smooth), _sentence("Quality", quality, shown)]


def _shift(score: Score, baseline: Score) -> Shift:
    name = f"{score.name} on {score.settings['on']}" if "on" in score.settings else score.name
    if score.value > 0 and baseline.value > 0:
        found = change(score, baseline)
        margin = found.error * _errors_needed(len(found.influence))
        return Shift(name, found.value, found.error, max(margin, ROUNDING))
    gap = score.value - baseline.value  # blank images have no contrast
    return Shift(name, math.copysign(math.inf, gap) if gap else 0, 0)


def _errors_needed(count: int) -> float:
    """Student's t that chance exceeds as often as two known standard errors, by Wallace's approximation."""
    free = max(1, count - 1)
    return math.sqrt(free * math.expm1((2 * (8 * free + 3) / (8 * free + 1)) ** 2 / free))


def _unlearnt(scores: Scores) -> bool:
    if LOSS not in scores or CHANCE not in scores:
        return False
    return float((scores[LOSS].samples < LEARNT_LOSS * scores[CHANCE].samples).double().mean()) < LEARNT_SHARE


def _state(lower_is_better: list[Shift], shown: list[Shift]) -> str:
    if any(shift.above() for shift in lower_is_better):
        return "is worse"
    if any(math.isnan(shift.error) for shift in shown):
        return "cannot be told from noise with one sample"
    return "is better" if any(shift.below() for shift in lower_is_better) else "is within noise"


def _sentence(subject: str, state: str, shifts: list[Shift]) -> str:
    return f"{subject} {state}: {', '.join(map(str, shifts))}." if shifts else f"{subject} was not measured."
