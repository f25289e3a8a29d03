"""From the arguments of `Model.given` to a `Condition`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from isofast.diffusion.conditions import Condition, as_list
from isofast.diffusion.networks import Flux
from isofast.io.console import report

if TYPE_CHECKING:
    from isofast.diffusion.model import Model


def condition_for(model: "Model", asked: dict[str, Any]) -> Condition | None:
    """`asked` holds the arguments that were given. None means that the model still lacks its main one."""
    kind = model.takes
    if unfit := [
        name for name in asked if kind is None or name not in (kind, f"negative_{kind}", "guidance")
    ]:
        what = {None: "unconditional", "label": "class-conditional", "prompt": "text-conditional"}[kind]
        raise ValueError(f"{unfit[0]}={asked[unfit[0]]!r}: this model is {what}, and takes no {unfit[0]}")
    guidance = asked.get("guidance", 1.0)
    if not isinstance(guidance, float | int | np.number) or not 0 <= guidance < math.inf:
        raise ValueError(f"guidance must be a number from 0 upwards, not {guidance!r}")
    if kind not in asked:
        return None
    values, negative = as_list(kind, asked[kind]), asked.get(f"negative_{kind}")
    if kind == "prompt" and not model.can_be_guided:
        return _embedded(model, values, asked)
    if negative is not None:
        if len(negative := as_list(f"negative_{kind}", negative)) not in (1, len(values)):
            raise ValueError(f"give one negative_{kind}, or one for each of the {len(values)} {kind}s")
        if "guidance" not in asked:
            raise ValueError(f"a negative_{kind} acts through guidance: give a guidance over 1 as well")
    inputs = model.inputs(values)
    if guidance <= 1:  # as in diffusers
        return Condition.guided(inputs)
    return Condition.guided(inputs, model.inputs(negative), float(guidance))


def _embedded(model: "Model", prompts: list[str], asked: dict[str, Any]) -> Condition:
    assert model.text is not None
    if "negative_prompt" in asked:
        raise ValueError("this model takes its guidance as an input, and so has no use for a negative_prompt")
    guidance = float(asked["guidance"]) if "guidance" in asked else None
    if (guidance or 0) > 1 and isinstance(model.network, Flux) and not model.unet.config.guidance_embeds:
        report("This Flux has no input for guidance, which has no effect on it.")
    return Condition.guided(model.text.inputs(model, prompts, guidance))
