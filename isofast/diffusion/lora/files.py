"""Finds and reads the files of a LoRA, with the peft configs that hold its alphas."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from isofast.diffusion.header import search_header
from isofast.diffusion.lora.keys import has_lora_keys
from isofast.io.files import read_json_object
from isofast.io.runs import LORA_FILE
from isofast.io.weights import Weights, read_weights

# In order of preference.
FILE_NAMES = (LORA_FILE, "adapter_model.safetensors", "pytorch_lora_weights.bin", "adapter_model.bin")
PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
COMPONENT_NAMES = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")

# Other initializations, such as PiSSA, subtract their starting point from the base weights.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGEABLE_VARIANTS = (
    "use_dora",
    "use_rslora",
    "use_effective_conv2d",
    "eva_config",
    "megatron_config",
    "runtime_config",
)
_VARIANT_OPTION = re.compile(r"use_\w+|\w+_config|alora_\w+|layer_replication|target_parameters")
_PICKLED_KEYS = rb"\.lora_(A|down|linear_layer|layer)|lora\d?\.down|\.(hada|lokr)_w1"


class Lora(NamedTuple):
    """`configs` maps a component's name to its peft config. The name "" applies to every component."""

    tensors: Weights
    configs: dict[str, dict[str, Any]]


def find_weight_files(directory: Path) -> dict[str, Path]:
    """Map "" to the LoRA file in `directory`, or else each component to the file in its subdirectory."""
    files = {
        name: file
        for name in ("", *COMPONENT_NAMES)
        for file_name in reversed(FILE_NAMES)
        if (file := directory / name / file_name).is_file()
    }
    return {"": files[""]} if "" in files else files


def is_lora(path: Path) -> bool:
    """Whether `path` is a LoRA file or a directory of peft adapters. No tensor's values are read."""
    if path.is_dir():
        return bool(find_weight_files(path))
    if path.suffix != ".safetensors":
        return search_header(path, _PICKLED_KEYS)
    with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
        return has_lora_keys(file.keys())
    return False


def read_lora(path: Path) -> Lora:
    """Read a LoRA file, or a directory with a peft adapter for each component."""
    tensors: Weights = {}
    configs = {}
    for component, file in (find_weight_files(path) if path.is_dir() else {"": path}).items():
        weights = read_weights(file)
        if not has_lora_keys(weights):
            raise ValueError(f"{file} holds no LoRA; its first key is {next(iter(weights), None)}")
        tensors |= {f"{component}.{key}" if component else key: value for key, value in weights.items()}
        for name, config in _read_configs(file, weights).items():
            _validate_config(config, file)
            configs[name or component] = config
    return Lora(tensors, configs)


def _read_configs(file: Path, weights: Weights) -> dict[str, dict[str, Any]]:
    is_peft_file, config_path = file.stem == "adapter_model", file.with_name(PEFT_CONFIG)
    if config_path.is_file() and (is_peft_file or any(key.startswith(PEFT_PREFIX) for key in weights)):
        return {"": read_json_object(config_path)}
    entries = _read_metadata(file)
    if is_peft_file and not entries:
        raise ValueError(f"{file} needs its {PEFT_CONFIG}, which holds lora_alpha, in the same directory")
    configs: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        component, _, option = key.rpartition(".")
        configs.setdefault(component, {})[option] = value
    return configs


def _read_metadata(file: Path) -> dict[str, Any]:
    """Return the peft options that diffusers stores in a safetensors header."""
    if file.suffix != ".safetensors":
        return {}
    with safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get("lora_adapter_metadata", "{}")
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(entries := json.loads(text), dict):
            return entries
    raise ValueError(f"lora_adapter_metadata in {file} is not a JSON object: save the LoRA again")


def _validate_config(config: dict[str, Any], file: Path) -> None:
    for option, value in config.items():
        if option == "init_lora_weights" and value not in _INITIALIZATIONS:
            remedy = (
                "it changes the base weights. Save the adapter with path_initial_model_for_weight_conversion"
            )
        elif (option == "peft_type" and value not in ("LORA", "LOHA", "LOKR")) or (
            value and _VARIANT_OPTION.fullmatch(option) and option not in _MERGEABLE_VARIANTS
        ):
            remedy = "load the adapter with peft, and pass the pipeline to Model.from_pipeline"
        else:
            continue
        raise ValueError(f"the config of {file} has {option}={value!r}, which cannot be merged: {remedy}")
