"""Opens a model, whatever holds it: the hub, a folder, a training run, a checkpoint or an ADM's file."""

import functools
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DDIMScheduler
from safetensors import SafetensorError, safe_open

from isofast.diffusion import adapters, hub, legacy
from isofast.diffusion.adm import load_adm
from isofast.diffusion.checkpoint import from_checkpoint, scheduler_in, under
from isofast.diffusion.conditions import Labels
from isofast.diffusion.lora import (
    FILE_NAMES,
    PEFT_CONFIG,
    Lora,
    apply_lora,
    find_weight_files,
    is_lora,
    read_lora,
)
from isofast.diffusion.model import DTYPES, Model
from isofast.diffusion.parts import MAX_SIZES, new_network
from isofast.diffusion.pipelines import find, folder_of, is_bare_unet, load_folder
from isofast.diffusion.provenance import find_changed_components
from isofast.diffusion.residuals import mark_small_updates
from isofast.io import runs
from isofast.io.files import Name, expand
from isofast.io.runs import LORA_FILE, OWN_WEIGHTS
from isofast.io.weights import read_checkpoint

ADM_OPTIONS = ("image_size", "head_width", "num_heads", "noise_schedule", "attention_order")
_AS_LOADED = ("latent_scale", "base", "lora", "lora_scale", *ADM_OPTIONS)  # a run's settings for its model


def load(
    name_or_path: Name,
    device: str | torch.device | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    lora: Name | None = None,
    lora_scale: float | None = None,
    latent_scale: float | None = None,
    **options: Any,
) -> Model:
    """Open a model in eval mode. No pickled code is run.

    It may be a diffusers pipeline (hub id or folder), a training run (its latest state), one of a run's
    checkpoints, a bare network's folder, a LoRA file or a guided-diffusion `.pt` file. `device` defaults to
    CUDA where there is one. `dtype` is that of the network and the text encoders: by default "fp32". `lora`
    is applied to the weights, times `lora_scale`. `latent_scale` overrides an autoencoder's config.

    `options` say what the files cannot: `ADM_OPTIONS` for guided-diffusion, the `base` pipeline of a LoRA or
    a bare network, or the latter's `noise_schedule`. A text model also takes an `image_size`.
    """
    options |= {"lora": lora, "lora_scale": lora_scale, "latent_scale": latent_scale}
    return _load_model(False, name_or_path, device, dtype=dtype, **options)


def _load_model(
    is_legacy: bool,
    name_or_path: Name,
    device: str | torch.device | None,
    /,
    dtype: str | torch.dtype | None,
    lora: Name | None = None,
    lora_scale: float | None = None,
    latent_scale: float | None = None,
    **options: Any,
) -> Model:
    """`load`. With `is_legacy`, the result is the starting model of a run of behavior version 1."""
    dtype = dtype if isinstance(dtype, torch.dtype) else DTYPES.get(dtype or "fp32", dtype)
    if not isinstance(dtype, torch.dtype) or dtype not in (*DTYPES.values(), torch.float64):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    device, path = usable_device(device), _resolve(name_or_path, lora_scale is not None and not lora)
    options = {name: value for name, value in options.items() if value is not None}
    known = load_options(path)
    size = None if "image_size" in known else options.pop("image_size", None)
    if unused := sorted(options.keys() - set(known)):
        raise ValueError(
            f"{', '.join(unused)}: not for {name_or_path}. Such settings are only for guided-diffusion "
            "files, LoRAs and bare UNet folders, which do not record them"
        )
    if lora_scale is not None and not (lora or _is_adapter(path)):
        raise ValueError(f"lora_scale needs a LoRA, and {name_or_path} is a whole model: give lora (--lora)")
    if not math.isfinite(scale := 1.0 if lora_scale is None else lora_scale):
        raise ValueError(f"lora_scale must be a finite number, not {lora_scale}")
    lora_path = _find_lora(lora) if lora else None
    is_run = runs.is_run(expand(name_or_path))
    model = _open(path, dtype, 1.0 if lora else scale, options, is_run, is_legacy)
    if lora_path:
        _apply_lora_file(model, lora_path, scale, dtype, is_legacy)
    if size is not None:
        _resize(model, size, name_or_path)
    if latent_scale is not None and model.autoencoder is None:
        raise ValueError(f"latent_scale is only for LDMs, and {name_or_path} has no autoencoder")
    model = replace(model, latent_scale=float(model.latent_scale if latent_scale is None else latent_scale))
    _cast_network(model, dtype)
    mark_small_updates(model.unet)
    model.unet.to(device).eval()
    if model.autoencoder is not None:
        model.autoencoder.float()
    for part in model.frozen_parts():
        part.to(device).eval().requires_grad_(False)
    return model


def _open(
    path: Path, dtype: torch.dtype, scale: float, options: dict[str, Any], is_run: bool, is_legacy: bool
) -> Model:
    if _is_checkpoint(path):
        return _load_checkpoint(path, dtype, scale, options.get("base"), is_legacy)
    if not _is_adapter(path):
        return (
            _load_directory(path, dtype, options, is_legacy) if path.is_dir() else load_adm(path, **options)
        )
    if is_run and (record := runs.read_record(path.parent)):  # a LoRA run whose checkpoints were removed
        settings = record["options"] | record
        model = _base_of_run(path, settings, dtype, options.get("base"))
        _apply_lora_file(model, path, scale, dtype, is_legacy)
        return _restore_run_config(model, settings)
    if "base" not in options:
        raise ValueError(f"{path} is a LoRA: give base (--base), the model that it adapts")
    return _load_model(is_legacy, options["base"], "cpu", dtype, lora=path, lora_scale=scale)


def _load_directory(path: Path, dtype: torch.dtype, options: dict[str, Any], is_legacy: bool) -> Model:
    record = runs.read_record(path)
    settings = record.get("options")
    options = options | {"is_legacy": is_legacy or bool(settings and legacy.is_legacy_run(settings))}
    has_merged_lora = settings and settings.get("lora_rank") and (path / LORA_FILE).exists()
    if is_legacy or not has_merged_lora or dtype.itemsize > 2:
        return load_folder(path, dtype, **options)
    # A cast of the exported weights would round the run's LoRA away: subtract it, cast, and apply it again.
    model = load_folder(path, torch.float32, **options)
    _apply_lora_file(model, path / LORA_FILE, -1.0, torch.float32, False)
    if DTYPES.get(record.get("precision", "")) == dtype:
        # The base was in `dtype`, so any other rounding error is the update of the run's own `lora`.
        adapted_weights = {
            name: weight
            for name, weight in model.unet.state_dict().items()
            if (weight - weight.to(dtype)).norm() > 4 * torch.finfo(torch.float32).eps * weight.norm()
        }
        _apply_lora(model, Lora(adapted_weights, {}), 1.0, dtype, path)
    _apply_lora_file(model, path / LORA_FILE, 1.0, dtype, False)
    return model


def _cast_network(model: Model, dtype: torch.dtype) -> None:
    if model.weight_dtype != dtype:
        torch.nn.Module.to(model.unet, dtype)  # diffusers' own `to` logs a warning for every model


def _apply_lora_file(model: Model, path: Path, scale: float, dtype: torch.dtype, is_legacy: bool) -> None:
    if is_legacy:
        legacy.merge_file(model, path, scale)
    else:
        _apply_lora(model, read_lora(path), scale, dtype, path)


def _apply_lora(model: Model, lora: Lora, scale: float, dtype: torch.dtype, path: Path) -> None:
    _cast_network(model, dtype)  # First, because a later cast would round the update.
    try:
        apply_lora(model, lora, scale)
    except ValueError as error:
        raise ValueError(f"the LoRA in {path} does not fit the model: {error}") from error


def _resize(model: Model, size: int, name: Name) -> None:
    if model.text is None:
        raise ValueError(f"image_size: not for {name}. It is for text models and guided-diffusion files")
    factor = model.image_shape[1] // model.latent_shape[1]
    multiple = factor * model.network.patch_size(model.unet)
    if not isinstance(size, int) or size % multiple or not 0 < size <= MAX_SIZES["sample_size"]:
        raise ValueError(
            f"image_size must be a multiple of {multiple}, up to {MAX_SIZES['sample_size']}, not {size}"
        )
    # Stable Diffusion's pipeline sets a size under 64 back to 64, in a config as old as version 1.5's.
    model.unet.register_to_config(sample_size=size // factor, _diffusers_version=diffusers.__version__)


def _find_lora(name: Name) -> Path:
    """Return a LoRA's file, or its directory if that has a peft adapter for each component."""
    if not os.path.exists(path := expand(name)):
        path = _download_lora(os.fspath(name))
    elif not path.is_dir():
        return path
    if runs.newer_than_export(path):
        raise ValueError(f"the run in {path} has not exported its latest LoRA: give the run as the model")
    if known_files := find_weight_files(path):
        return known_files.get("", path)
    if len(files := sorted(path.glob("*.safetensors"))) != 1:
        raise ValueError(f"{path} holds {len(files)} .safetensors files: name the LoRA's file itself")
    return files[0]


def _download_lora(repository: str) -> Path:
    """Fetch the first of the usual file names that exists, or else every safetensors file."""
    revision = None
    for file_name in (*FILE_NAMES, "*.safetensors"):
        patterns = [
            f"{directory}{each}"
            for directory in ("", "unet/", "transformer/", "text_encoder*/")
            for each in (file_name, PEFT_CONFIG)
        ]
        path = hub.fetch(repository, [file_name] if "*" in file_name else patterns, revision)
        if find_weight_files(path):
            break
        revision = path.name
    return path


def load_options(name: Name, scaled: bool = False) -> tuple[str, ...]:
    """The keywords of `load` that apply to a model on this machine, and not to every one of its kind.

    `scaled` says that there is a `lora_scale` for the model itself, if it is a LoRA.
    """
    if not os.path.exists(expand(name)):
        return ()
    path = _resolve(name, scaled)
    if _is_adapter(path):
        return ("base", "lora_scale") if scaled else ("base",)
    if path.is_dir():
        return ("base", "noise_schedule") if is_bare_unet(path) else ()
    if _is_checkpoint(path):
        return ("base",) if _leans_on_base(runs.read_header(path).settings) else ()
    return ADM_OPTIONS


def starting_model(
    name: str, dtype: torch.dtype | None = None, is_legacy: bool = False, **options: Any
) -> Model:
    """What `load` opens, on the CPU; or a new network from a .json config, with 1,000 linear betas."""
    if not name.lower().endswith(".json"):
        return _load_model(is_legacy, name, "cpu", dtype, **options)
    if given := [key for key, value in options.items() if value is not None]:
        raise ValueError(f"{', '.join(given)}: only for a model that is loaded from saved weights")
    return Model(new_network(expand(name)), DDIMScheduler())


def _resolve(name: Name, unmerged: bool = False) -> Path:
    """The one file or folder with the weights that `name` means. `unmerged` prefers a run's LoRA."""
    path = find(name)
    if not path.is_dir():
        is_part = path.name.startswith(hub.WEIGHTS) and path.with_name("config.json").exists()
        return folder_of(path) if is_part else path
    run = path.absolute().parent if path.absolute().name == "checkpoints" else path
    has_pipeline = (run / "model_index.json").exists() and not (unmerged and (run / LORA_FILE).exists())
    if (found := runs.checkpoints(run)) and (not has_pipeline or runs.newer_than_export(run)):
        return found[-1]
    if (run / LORA_FILE).exists() and not has_pipeline:
        return run / LORA_FILE
    if not runs.is_run(run):
        return find_weight_files(path).get("", path) if _is_adapter(path) else path
    if (run / OWN_WEIGHTS).exists():
        raise ValueError(
            f"{run} is the run of a module that isofast cannot build: load its {OWN_WEIGHTS} into it"
        )
    if not has_pipeline:
        raise FileNotFoundError(f"the run in {run} has saved no checkpoint yet")
    return run


def _is_checkpoint(path: Path) -> bool:
    if path.suffix != ".safetensors" or path.is_dir():
        return False
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return path.name.startswith("step-")
    if metadata.get("format") == "isofast-latents":
        raise ValueError(f"{path} holds latents, not a model: give it as --latents")
    return "settings" in metadata


def _is_adapter(path: Path) -> bool:
    """Whether `path` is a LoRA, or the checkpoint of one."""
    if path.is_dir():
        has_model = any(
            (path / name).exists() for name in ("model_index.json", "config.json", "unet/config.json")
        )
        return not has_model and is_lora(path)
    if _is_checkpoint(path):
        return bool(runs.read_header(path).settings.get("lora_rank"))
    return is_lora(path)


def _leans_on_base(settings: dict[str, Any]) -> bool:
    return bool(settings.get("lora_rank") or settings.get("text pipeline"))


def _load_checkpoint(
    path: Path, dtype: torch.dtype, scale: float, base: Name | None, is_legacy: bool
) -> Model:
    header, tensors = read_checkpoint(path)
    settings = header.settings
    if not _leans_on_base(settings):
        return from_checkpoint(path, header, tensors, lambda: _model_of_early_run(path, settings))
    model = _base_of_run(path, settings, dtype, base)
    if not settings.get("lora_rank"):
        return from_checkpoint(path, header, tensors, lambda: model)
    weights = adapters.adapter_weights(model, under(tensors, "ema."))
    if is_legacy:
        legacy.merge(model, weights, scale)
    else:
        _apply_lora(model, Lora(weights, {}), scale, dtype, path)
    return _restore_run_config(model, settings)


def _restore_run_config(model: Model, settings: dict[str, Any]) -> Model:
    """Give a LoRA run's base model the labels and the scheduler that the run was trained with."""
    parts = settings["architecture"]
    model.unet.register_to_config(
        **{key: parts["unet"][key] for key in Labels(1).stated() if key in parts["unet"]}
    )
    return replace(model, scheduler=scheduler_in(parts), labels=None)


def _base_of_run(path: Path, settings: dict[str, Any], dtype: torch.dtype, base: Name | None) -> Model:
    """Load the model that a run started from, and verify it against the run's checksums."""
    name, options = base or settings.get("model"), {key: settings.get(key) for key in _AS_LOADED}
    candidates = [(name, options)] if name else []
    if base and "base" not in load_options(base):
        candidates = [(base, options | {"base": None})]
        # If the run's own model is a LoRA or a bare network, `base` may be the pipeline beneath that.
        if settings.get("model") and "base" in load_options(settings["model"]):
            candidates.append((settings["model"], options | {"base": base}))
    changed_names: list[str] = []
    load_error: Exception = ValueError("the run was given it in memory")
    for candidate_name, candidate_options in candidates:
        load_base = functools.partial(
            _load_model, legacy.is_legacy_run(settings), candidate_name, "cpu", **candidate_options
        )
        try:
            model = load_base(dtype=dtype)
        except (ValueError, OSError) as error:
            load_error = error
            continue
        if not (changed_names := find_changed_components(model, settings, load_base)):
            autoencoder_config = settings["architecture"].get("autoencoder", {})
            return replace(model, latent_scale=autoencoder_config.get("scaling_factor", model.latent_scale))
    if not changed_names:
        raise ValueError(
            f"{path} holds only what its run trained, and the rest of the model cannot be opened: "
            f"{load_error}. Say where it is with base (--base)"
        ) from load_error
    remedy = "Set base (--base) to the model that the run was trained with"
    if settings.get("lora_rank"):
        remedy += ", or apply the exported LoRA to another model with lora (--lora)"
    raise ValueError(
        f"{name} has changed since the run of {path} was trained, or is another model: "
        f"it differs in its {', '.join(changed_names)}. {remedy}"
    )


def _model_of_early_run(path: Path, settings: dict[str, Any]) -> Model:
    """Release 0.1.0 stored no configs in a checkpoint. They are in its run's export, or in its base model."""
    run = path.absolute().parent.parent
    try:
        if path.absolute() in runs.checkpoints(run) and (run / "model_index.json").exists():
            return load_folder(run, is_legacy=True)
        if not settings.get("model"):
            raise ValueError("its run was given a model in memory")
        with torch.random.fork_rng(devices=[]):
            model = starting_model(
                settings["model"],
                is_legacy=True,
                **{k: settings.get(k) for k in ("latent_scale", *ADM_OPTIONS)},
            )
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{path} is from isofast 0.1.0, which stored no architecture, and that cannot be found: {error}. "
            "Resume the run with its own model, and with `steps` set to this checkpoint's, to export it"
        ) from error
    return model.with_schedule(settings.get("prediction_type"), settings.get("beta_schedule"))


def usable_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts that it was built with CUDA
        raise ValueError(f"cannot use device {str(name)!r}: {str(error).splitlines()[0]}") from error
    return probe.device
