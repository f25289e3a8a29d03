"""Checksums of the components that a run does not store, and verification of a base model against them."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from isofast.diffusion.autoencoders import SHIFTS
from isofast.diffusion.model import DTYPES, Model
from isofast.io.files import digest
from isofast.io.weights import checksum

# Keys of a run's stored settings.
BASE_CHECKSUM = "base model's checksum"
TEXT_CHECKSUMS = "text encoders' checksums"
_AUTOENCODER_CHECKSUM = "autoencoder's checksum"
_TOKENIZER_CHECKSUMS = "tokenizers' checksums"
_TEXT_PIPELINE = "text pipeline"


def compute_frozen_checksums(model: Model, stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that identify the autoencoder, text encoders and tokenizers of `model`.

    An encoder keeps its checksum from `stored_settings` if only the names of its weights have changed.
    """
    settings: dict[str, Any] = {}
    if model.autoencoder is not None:
        settings[_AUTOENCODER_CHECKSUM] = checksum(model.autoencoder.state_dict())
    if model.text is not None:
        settings[_TEXT_PIPELINE] = model.text.kind
        stored_checksums, settings[TEXT_CHECKSUMS] = stored_settings.get(TEXT_CHECKSUMS, ()), []
        for encoder in model.text.encoders:
            checksums = _generate_checksums(encoder, [])
            if (value := next(checksums)) not in stored_checksums and stored_checksums:
                value = next((other for other in checksums if other in stored_checksums), value)
            settings[TEXT_CHECKSUMS].append(value)
        settings[_TOKENIZER_CHECKSUMS] = _compute_tokenizer_checksums(model)
    return settings


def find_changed_components(base: Model, settings: dict[str, Any], reload: Callable[..., Model]) -> list[str]:
    """Return the names of the components of `base` that differ from those that a run was trained with.

    Args:
        base: The candidate base model, in any dtype.
        settings: The run's stored settings.
        reload: Loads `base` again in a given `dtype`. It is called only after a mismatch, because a cast of
            `base` cannot undo rounding, nor reproduce a LoRA that was merged in another dtype.
    """
    if (base.text and base.text.kind) != settings.get(_TEXT_PIPELINE):
        return ["pipeline class"]
    if settings.get("model"):
        dtypes = [DTYPES[settings["precision"]] if settings.get("lora_rank") else torch.float32]
    else:  # The run received a Model, whose components could have any dtype.
        dtypes = list(DTYPES.values())
    changed_names = _find_changed_weights(base, settings, dtypes)
    for dtype in dtypes:
        if changed_names and dtype != base.weight_dtype:
            changed_names &= _find_changed_weights(reload(dtype=dtype), settings, [dtype])
    return sorted(changed_names | set(_find_changed_configs(base, settings)))


def _find_changed_weights(base: Model, settings: dict[str, Any], dtypes: list[torch.dtype]) -> set[str]:
    modules = {} if base.autoencoder is None else {"autoencoder": base.autoencoder}
    expected = {"autoencoder": settings[_AUTOENCODER_CHECKSUM]} if _AUTOENCODER_CHECKSUM in settings else {}
    if base.text is not None:
        encoders = {name: part for name, part in base.text.parts.items() if isinstance(part, nn.Module)}
        if len(encoders) != len(settings[TEXT_CHECKSUMS]):
            return {"number of text encoders"}
        modules |= encoders
        expected |= zip(encoders, settings[TEXT_CHECKSUMS], strict=True)
    changed_names = {
        name
        for name in modules.keys() | expected.keys()
        if name not in modules or expected.get(name, "") not in _generate_checksums(modules[name], dtypes)
    }
    if settings.get("lora_rank"):  # Other runs store the network themselves.
        training_dtype = DTYPES[settings["precision"]]
        if settings[BASE_CHECKSUM] != checksum(base.unet.state_dict(), dtype=training_dtype):
            changed_names.add(base.network.part)
    return changed_names


def _generate_checksums(module: nn.Module, dtypes: list[torch.dtype]) -> Iterator[str]:
    """Yield each checksum that a run may have stored for these weights."""
    weights = module.state_dict()
    layouts = [weights]
    if type(module).__name__ == "CLIPTextModel":  # Only older transformers releases use this prefix.
        prefix = "text_model."
        has_prefix = all(name.startswith(prefix) for name in weights)
        layouts.append({n.removeprefix(prefix) if has_prefix else prefix + n: w for n, w in weights.items()})
    for layout in layouts:
        yield checksum(layout)
        for dtype in dtypes:
            yield checksum(layout, dtype=dtype)
            if dtype != torch.float32:  # Weights that were loaded in half precision and then upcast.
                rounded = {n: w.to(dtype) if w.is_floating_point() else w for n, w in layout.items()}
                yield checksum(rounded, dtype=torch.float32)


def _find_changed_configs(base: Model, settings: dict[str, Any]) -> Iterator[str]:
    if base.autoencoder is not None and (config := settings["architecture"].get("autoencoder")):
        for key in SHIFTS:
            if json.dumps(base.autoencoder.config.get(key)) != json.dumps(config.get(key)):
                yield f"autoencoder's {key}"
    if _TOKENIZER_CHECKSUMS in settings:
        actual = _compute_tokenizer_checksums(base)
        yield from (
            name for name, value in settings[_TOKENIZER_CHECKSUMS].items() if actual.get(name) != value
        )


def _compute_tokenizer_checksums(model: Model) -> dict[str, str]:
    return {
        name: digest([json.dumps(sorted(tokenizer.get_vocab().items())).encode()])
        for name, tokenizer in (model.text.parts if model.text else {}).items()
        if name.startswith("tokenizer") and tokenizer is not None
    }
