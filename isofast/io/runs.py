"""What a training run keeps in its folder, and how to read the runs of earlier releases."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from isofast import __version__
from isofast.io.files import read_json_object

RUN_CONFIG = "train_config.json"
# What a finished run exports: a pipeline, a LoRA under diffusers' name for it, or a user's module's weights.
PIPELINE_INDEX, LORA_FILE, OWN_WEIGHTS = (
    "model_index.json",
    "pytorch_lora_weights.safetensors",
    "weights.safetensors",
)
FORMAT = 1  # of checkpoints

# Each training option that came after release 0.1.0, with its value in the runs that were stored without it.
# Such a run resumes with this value, whatever the option's default has become.
PREDATING: dict[str, Any] = {
    "resize": "bicubic",
    "base": None,
    "num_heads": None,
    "max_samples": "all",
    "every": 1,
    "every_pass": 1,
    "compile": False,
    "own_samples": 1024,
    "target": "auto",
    "cache": True,
    "eval_paths": 16,
    "behavior_version": 1,
    **dict.fromkeys(("features", "window", "shared_timestep", "scheduler", "condition_dropout", "lora_rank")),
    **dict.fromkeys(
        ("lift", "lora", "lora_scale", "prompts", "guidance", "held_out", "eval_every", "lpips_weights")
    ),
}
# Release 0.1.0 assumed these for a guided-diffusion file, and took the image size from the count of levels.
_ASSUMED_FOR_ADM = {"head_width": 64, "noise_schedule": "linear", "attention_order": "legacy"}
# It passed over images with these names, and its runs go on doing so.
UNREAD_BY_FIRST_RELEASE = (".heic", ".heif", ".hif", ".jp2", ".jpe", ".pbm", ".pnm", ".tga")


class Header(NamedTuple):
    """A checkpoint without its tensors' values."""

    step: int
    settings: dict[str, Any]  # what must stay the same when the run resumes
    predated: dict[str, Any]  # the values, among the settings, that the file does not state
    metadata: dict[str, str]


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:09d}.safetensors"


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("checkpoints/step-" + "[0-9]" * 9 + ".safetensors"))


def damaged(path: Path, cause: object) -> OSError:
    return OSError(f"{path} is damaged ({cause}); remove it to use the checkpoint before it")


def read_header(path: Path) -> Header:
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
        if metadata["format"] != str(FORMAT):
            raise ValueError(
                f"{path} has checkpoint format {metadata['format']}, and isofast {__version__} reads "
                f"format {FORMAT}: if a newer isofast wrote it, upgrade"
            )
        step, settings = json.loads(metadata["step"]), json.loads(metadata["settings"])
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise damaged(path, error) from error
    predated = _predated(settings)
    if _is_early_adm(settings) and not settings.get("image_size"):
        levels = {name.split(".")[2] for name in names if name.startswith("unet.down_blocks.")}
        predated["image_size"] = 4 << len(levels)
    return Header(step, settings | predated, predated, metadata)


def began_in_first_release(predated: dict[str, Any]) -> bool:
    return "resize" in predated


def _predated(options: dict[str, Any]) -> dict[str, Any]:
    found = {name: value for name, value in PREDATING.items() if name not in options}
    if _is_early_adm(options):
        found |= {name: value for name, value in _ASSUMED_FOR_ADM.items() if options.get(name) is None}
    return found


def _is_early_adm(options: dict[str, Any]) -> bool:
    """Release 0.1.0 took every file but a UNet config for guided-diffusion's."""
    model = str(options.get("model") or "")
    is_file = model.endswith((".pt", ".pth", ".ckpt", ".bin")) or os.path.isfile(model)
    return "num_heads" not in options and is_file and not model.lower().endswith(".json")


def read_record(folder: Path) -> dict[str, Any]:
    """The content of the folder's `RUN_CONFIG`; empty if it is absent, damaged or another tool's."""
    try:
        record = read_json_object(folder / RUN_CONFIG, finite=False)  # DPM-Solver's config holds -Infinity.
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return record if "isofast" in record and isinstance(record.get("options"), dict) else {}


def is_run(folder: Path) -> bool:
    if not (folder / RUN_CONFIG).is_file():
        return False
    return bool(read_record(folder) or latest_header(folder))


def latest_header(folder: Path) -> Header | None:
    """Of the newest checkpoint whose header can be read."""
    for path in reversed(checkpoints(folder)):
        with contextlib.suppress(OSError, ValueError):
            return read_header(path)
    return None


def predated_options(folder: Path) -> dict[str, Any]:
    """The options that did not exist when the run in `folder` began, with the values that it has used."""
    record, header = read_record(folder), latest_header(folder)
    carried = record.get("predated")
    found = header.predated if header else _predated(record["options"]) if record else {}
    return found | (carried if isinstance(carried, dict) else {})


def newer_than_export(folder: Path) -> Path | None:
    """The run's latest checkpoint, unless the model in `folder` is known to be at least as recent."""
    if not (found := checkpoints(folder)):
        return None
    step = read_record(folder).get("exported_step")
    exported = isinstance(step, int) and checkpoint_path(folder, step) >= found[-1]
    return None if exported and has_export(folder) else found[-1]


def has_export(folder: Path) -> bool:
    return any((folder / name).exists() for name in (PIPELINE_INDEX, LORA_FILE, OWN_WEIGHTS))
