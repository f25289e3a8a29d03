"""Turns any supported diffusers scheduler into the first-order one that isofast samples with."""

import copy
from typing import Any

import diffusers
from diffusers import DDIMScheduler

from isofast.diffusion.options import (
    HONORED_OPTIONS,
    SOLVER_OPTIONS,
    find_changed_options,
    get_defaults,
    validate_options,
)
from isofast.diffusion.parts import check_unquoted, extra_entries, refusing

MAX_TIMESTEPS = 10**6
_DDIM, _EULER, _DPM = "DDIMScheduler", "EulerDiscreteScheduler", "DPMSolverMultistepScheduler"
CONTINUOUS_CLASSES = {
    "FlowMatchEulerDiscreteScheduler": "FlowMatchEulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler": "FlowMatchEulerDiscreteScheduler",
    "EDMEulerScheduler": "EDMEulerScheduler",
    "EDMDPMSolverMultistepScheduler": "EDMEulerScheduler",
}
# Each supported class, and the first-order class that can reproduce its noise levels.
_FIRST_ORDER_CLASSES = CONTINUOUS_CLASSES | {
    f"{name}Scheduler": target
    for target, names in {
        _DDIM: "DDIM DDIMParallel DDPM DDPMParallel PNDM RePaint",
        _DPM: "DPMSolverMultistep DPMSolverSinglestep UniPCMultistep DEISMultistep SASolver",
        _EULER: """EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete
            KDPM2AncestralDiscrete DPMSolverSDE""",
        "LCMScheduler": "LCM",
        "TCDScheduler": "TCD",
    }.items()
    for name in names.split()
}


def convert_scheduler(scheduler: Any, has_text: bool) -> Any:
    """Return the scheduler that isofast samples with in place of `scheduler`."""
    if isinstance(scheduler, DDIMScheduler) or getattr(scheduler, "_is_first_order", False):
        return scheduler
    names = [base.__name__ for base in type(scheduler).__mro__]
    name = next((name for name in names if name in _FIRST_ORDER_CLASSES), names[0])
    return convert_config(scheduler.config, name, has_text)


def convert_config(config: Any, name: str, has_text: bool = False) -> Any:
    """Build the scheduler that isofast samples with, from the config of the scheduler class `name`.

    Only the options that the class reads count. A ValueError names one that isofast cannot honor.
    """
    if name == _DDIM:
        return build_ddim(config, name)
    scheduler = _build_replacement(config, name, has_text)
    scheduler.source_config = dict(config), name  # for `legacy.restore_model`
    return scheduler


def _build_replacement(config: Any, name: str, has_text: bool) -> Any:
    if name not in _FIRST_ORDER_CLASSES:
        raise ValueError(
            f"{name} is not supported. Replace it with one of {', '.join(sorted(_FIRST_ORDER_CLASSES))}, "
            "if the model was trained on such a schedule"
        )
    # Without torchsde, DPMSolverSDEScheduler is a placeholder. KDPM2 has the same options and defaults.
    defaults = get_defaults(getattr(diffusers, name.replace("DPMSolverSDE", "KDPM2Discrete")))
    target = _select_class(name, config, defaults, has_text)
    validate_options(name, config, defaults, HONORED_OPTIONS[target] | SOLVER_OPTIONS)
    options = defaults | {key: config[key] for key in defaults if key in config}
    if target in (_DPM, _EULER):  # diffusers reads these two even where the class does not declare them.
        options |= {key: config[key] for key in ("sigma_min", "sigma_max") if key in config}
    if target in (_DPM, _DDIM) and name in ("DEISMultistepScheduler", "SASolverScheduler"):
        options["final_sigmas_type"] = "sigma_min"
    if target == _DPM:
        options |= {"solver_order": 1, "algorithm_type": "dpmsolver++", "solver_type": "midpoint"}
    if target != _DDIM:
        return first_order(options, target, keep_euler=True)
    options.setdefault("set_alpha_to_one", options.get("final_sigmas_type") != "sigma_min")
    if "timestep_spacing" not in config or "timestep_spacing" in config.get("_use_default_values", ()):
        options.pop("timestep_spacing", None)  # as in DDIMScheduler.from_config
    if "beta_schedule" not in config:
        del options["beta_schedule"]
    return build_ddim(options, name)


def _select_class(name: str, config: Any, defaults: dict[str, Any], has_text: bool) -> str:
    """Prefer DDIM on betas, unless an option needs noise levels that it lacks."""
    target = _FIRST_ORDER_CLASSES[name]
    if has_text and name in (_EULER, "EulerAncestralDiscreteScheduler"):
        return _EULER
    changed = find_changed_options(config, defaults).keys()
    needs_own_levels = changed & (HONORED_OPTIONS[target] - HONORED_OPTIONS[_DDIM])
    return _DDIM if target in (_DPM, _EULER) and not needs_own_levels else target


def first_order(config: Any, name: str, keep_euler: bool = False) -> Any:
    """Build a scheduler of the first-order class `name`, from a config whose options were already checked.

    Without `keep_euler`, an `EulerDiscreteScheduler` becomes a `DDIMScheduler`.
    """
    if name == _DDIM or (name == _EULER and not keep_euler):
        return build_ddim(config, name)
    _get_timestep_count(config)
    scheduler_class = getattr(diffusers, name)
    with refusing(f"this {name} is not supported"), extra_entries():
        check_unquoted(scheduler_class, config)
        scheduler = scheduler_class.from_config(dict(config))
    scheduler._is_first_order = True
    return scheduler


def _get_timestep_count(config: Any) -> int:
    count = config.get("num_train_timesteps", 1000)
    if not isinstance(count, int) or not 1 <= count <= MAX_TIMESTEPS:
        raise ValueError(f"num_train_timesteps must be between 1 and {MAX_TIMESTEPS:,}, not {count!r}")
    return count


def build_ddim(config: Any, name: str) -> DDIMScheduler:
    """Build a `DDIMScheduler` from the config of the scheduler class `name`."""
    count = _get_timestep_count(config)
    if (
        "beta_schedule" not in config
        or config.get("use_flow_sigmas")
        or config.get("timestep_type") == "continuous"
    ):
        raise ValueError(
            f"{name} is not supported: isofast takes a discrete schedule of betas, a "
            "FlowMatchEulerDiscreteScheduler or an EDMEulerScheduler"
        )
    if config["beta_schedule"] == "sigmoid" and config.get("trained_betas") is None:  # DDIMScheduler lacks it
        config = {**config, "trained_betas": diffusers.DDPMScheduler.from_config(config).betas.tolist()}
        config["_use_default_values"] = set(config.get("_use_default_values", ())) - {"trained_betas"}
    # Of the schedulers that have no such entry, none clips.
    clips = config.get("clip_sample", name in ("DDPMScheduler", "DDIMScheduler"))
    with refusing(f"this schedule of the kind {config['beta_schedule']!r} is not supported"), extra_entries():
        check_unquoted(DDIMScheduler, config)
        scheduler = DDIMScheduler.from_config(dict(config), clip_sample=clips)
        if len(scheduler.betas) != count or not ((scheduler.betas >= 0) & (scheduler.betas <= 1)).all():
            raise ValueError(f"it needs {count} betas between 0 and 1")
        copy.copy(scheduler).set_timesteps(1)
        if not min(scheduler.config.clip_sample_range, scheduler.config.sample_max_value) > 0:
            raise ValueError("its range of clipping must be positive")
        if not 0 <= scheduler.config.dynamic_thresholding_ratio <= 1:
            raise ValueError("its dynamic_thresholding_ratio must be between 0 and 1")
    return scheduler
