"""How a picture names its sampler and its prompts or labels."""

from collections.abc import Sequence
from typing import Any

from isofast.diffusion import Model
from isofast.io.pictures import shortened

_LONGEST_PROMPT = 120
_METHODS = {"DDIM": "DDIM", "LCM": "LCM", "TCD": "TCD", "DPMSolver": "DPM-Solver"}


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def steps(model: Model, count: int, depth: int | None = None) -> str:
    class_name = type(model.scheduler).__name__
    method = next((name for prefix, name in _METHODS.items() if prefix in class_name), "Euler")
    return f"{'' if depth in (None, count) else f'{depth} of '}{count} {method} step{'s' * (count > 1)}"


def condition(model: Model, number: int = 0) -> str:
    """The prompt or label of this sample, if any."""
    asked = model.asked or {}
    values = (asked.get(name) for name in (f"{model.takes}", f"negative_{model.takes}"))
    return " against ".join(_named(model, each[number % len(each)]) for each in values if each)


def conditions(model: Model, numbers: Sequence[int]) -> tuple[str, list[str]]:
    """What these samples share, for a title; and a caption for each where they differ."""
    each = [condition(model, number) for number in numbers]
    return (joined(each[0], guidance(model)), []) if len(set(each)) == 1 else (guidance(model), each)


def guidance(model: Model) -> str:
    return f"guidance {model.asked['guidance']:g}" if model.asked and "guidance" in model.asked else ""


def _named(model: Model, value: Any) -> str:
    if model.takes == "prompt":
        return f"“{shortened(value, _LONGEST_PROMPT)}”"
    number, names = model.labels.number(value), model.labels.names
    if number < len(names):
        return names[number].split(",")[0]  # the first of its synonyms
    return "no label" if number == model.labels.null else f"label {number}"
