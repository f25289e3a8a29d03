"""Models in diffusers' layout: pipelines and bare networks, the paper's own among them."""

import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import UNet2DModel

from isofast.defaults import Default
from isofast.diffusion import hub, legacy
from isofast.diffusion.adm import convert_adm, named_scheduler
from isofast.diffusion.hub import file_name, stored_form
from isofast.diffusion.model import Model
from isofast.diffusion.networks import KINDS
from isofast.diffusion.parts import (
    COUNTED_HEADS,
    check_sizes,
    check_unquoted,
    count_heads,
    extra_entries,
    refusing,
    trial_network,
)
from isofast.diffusion.schedulers import convert_config
from isofast.diffusion.text import PIPELINES, Text, require
from isofast.diffusion.validation import TEXT_AUTOENCODERS, UNUSED_COMPONENTS, validate_model
from isofast.io.files import Name, read_json_object
from isofast.io.weights import convert_legacy_bins, read_weights

# The authors' `_H` is a UNet2DModel that also returns h. Their `_G` is guided-diffusion's UNet.
_UNETS = ("UNet2DModel", "UNet2DModel_H", "UNet2DModel_G")
_DITS = ("DiTTransformer2DModel", "Transformer2DModel")  # the published DiTs have the older name
_TEXT_PART = re.compile("CLIPTextModel(WithProjection)?|T5EncoderModel|(CLIP|T5)Tokenizer(Fast)?")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")
_LDM_WIDTHS = [224, 448, 672, 896]  # of the one LDM that the authors fine-tune


def find(name: Name) -> Path:
    """A file or folder here, or else the copy of a hub repository."""
    return hub.find(name, _weight_homes)


def folder_of(weights: Path) -> Path:
    """The folder that a diffusers weights file stands for."""
    if weights.name != (chosen := file_name(*stored_form(weights.parent))):
        raise ValueError(
            f"{weights} opens only as part of its folder, which reads {chosen}: "
            "copy it under such a name into a new folder, with config.json"
        )
    return weights.parent


def is_bare_unet(folder: Path) -> bool:
    return not (folder / "model_index.json").exists()


def load_folder(
    folder: Path,
    dtype: torch.dtype = torch.float32,
    base: Name | None = None,
    noise_schedule: str | None = None,
    is_legacy: bool = False,
) -> Model:
    """A pipeline, or a bare network with the other parts of the pipeline `base`."""
    home = _unet_home(folder)
    config = read_json_object(home / "config.json")
    pipeline = find(base) if base else _own_pipeline(folder)
    convert = legacy.convert_config if is_legacy else convert_config
    scheduler = (
        named_scheduler(noise_schedule) if noise_schedule else _scheduler(pipeline or folder, config, convert)
    )
    if config.get("_class_name") == "UNet2DModel_G":
        scheduler.register_to_config(use_clipped_model_output=True)
        return Model(_authors_adm(home, config), scheduler)

    parts, index = (
        ({}, {}) if pipeline is None else (_parts(pipeline), read_json_object(pipeline / "model_index.json"))
    )
    name = parts.get("unet") or parts.get("transformer") or config["_class_name"]
    kind = getattr(diffusers, "UNet2DModel" if name in _UNETS else _DITS[0] if name in _DITS else name)
    unet, autoencoder, text = _load_module(kind, home, dtype), None, None
    if pipeline:
        for name, part in parts.items():
            if part in ("VQModel", *TEXT_AUTOENCODERS):
                autoencoder = _load_module(getattr(diffusers, part), pipeline / name)
        text = _text(pipeline, index, unet, dtype) if index.get("_class_name") in PIPELINES else None
    if isinstance(names := index.get("id2label"), dict) and names and not config.get("label_names"):
        count = unet.config.get("num_embeds_ada_norm", 0)
        unet.register_to_config(label_names=[names.get(str(number), str(number)) for number in range(count)])
    # The authors train on unscaled latents, and save the 0.18215 that diffusers fills in.
    scale = 1.0 if index.get("_class_name") == "LDMPipeline_H" else Default()
    model = Model(unet, scheduler, autoencoder, scale, text=text)
    _validate_sample_size(model, folder)
    if not is_legacy:
        validate_model(model, str(folder))
    if text is None:
        trial_network(home / "config.json", kind, unet.config)
    else:  # Stable Diffusion's pipeline mends the scheduler of an old checkpoint
        model.scheduler = text.pipeline(model).scheduler
        model.scheduler.is_updated_by_pipeline = True  # for `legacy.restore_model`
    return model


def _unet_home(folder: Path) -> Path:
    """The authors' checkpoint folders hold the average beside the raw weights."""
    if not is_bare_unet(folder):
        return _home(folder, "transformer" if "transformer" in _parts(folder) else "unet")
    for home in (folder / "unet_ema", folder / "unet", folder):
        if (home / "config.json").is_file():
            if (kind := read_json_object(home / "config.json").get("_class_name")) not in (*_UNETS, *KINDS):
                raise ValueError(f"{home} holds a {kind}, and isofast.load needs one of {', '.join(KINDS)}")
            return home
    raise FileNotFoundError(f"{folder} holds no model: it has no model_index.json, and no UNet's config.json")


def _own_pipeline(folder: Path) -> Path | None:
    """The pipeline that `folder` is, or lies in as `unet` or as `checkpoint-N/unet_ema`."""
    folder = Path(os.path.abspath(folder))
    while is_bare_unet(folder):
        if not re.fullmatch(r"unet(_ema)?|transformer|checkpoint-\d+", folder.name):
            return None
        folder = folder.parent
    return folder


def _scheduler(folder: Path, unet: dict[str, Any], convert: Callable[[Any, str, bool], Any]) -> Any:
    file = _home(folder, "scheduler") / "scheduler_config.json"
    if not is_bare_unet(folder):
        parts = _parts(folder)
        has_text = any(name.startswith("text_encoder") for name in parts)
        return convert(read_json_object(file, finite=False), parts["scheduler"], has_text)
    if file.exists():
        config = read_json_object(file, finite=False)
        return convert(config, str(config.get("_class_name")), False)
    if unet.get("_class_name") in _UNETS[1:] and unet.get("block_out_channels") != _LDM_WIDTHS:
        return named_scheduler("linear")  # which the authors' scripts sample their pixel models with
    raise ValueError(
        f"{folder} is a bare UNet, which does not record its noise schedule. Give base (--base), the "
        "pipeline that it was trained from, or else noise_schedule (--noise-schedule linear or cosine)"
    )


def _authors_adm(home: Path, config: dict[str, Any]) -> UNet2DModel:
    width, heads = config.get("num_head_channels", 64), config.get("num_heads", 4)
    if width == -1 and config.get("num_heads_upsample", -1) not in (-1, heads):
        raise ValueError(f"{home} is not supported: its decoder has another number of heads than its encoder")
    return convert_adm(
        read_weights(home / file_name(*stored_form(home))),
        home,
        image_size=config.get("sample_size"),
        noise_schedule="linear",
        attention_order="new" if config.get("use_new_attention_order") else "legacy",
        **({"num_heads": heads} if width == -1 else {"head_width": width}),
    ).unet


def _weight_homes(folder: Path) -> list[Path]:
    if is_bare_unet(folder):
        return [_unet_home(folder)]
    return [_home(folder, name) for name in _parts(folder) if not name.startswith(("scheduler", "tokenizer"))]


def _parts(folder: Path) -> dict[str, str]:
    """The class of each component of a supported pipeline, less those that only check or take images."""
    if not (folder / "model_index.json").is_file():
        raise FileNotFoundError(f"{folder} is not a diffusers pipeline: it has no model_index.json")
    index = read_json_object(folder / "model_index.json")
    parts = {
        name: str(entry[-1])
        for name, entry in index.items()
        if isinstance(entry, list) and entry and all(entry) and name not in UNUSED_COMPONENTS
    }
    kind, network = str(index.get("_class_name")), parts.get("unet") or parts.get("transformer")
    others = sorted(part for name, part in parts.items() if name not in ("unet", "transformer", "scheduler"))
    if kind in PIPELINES:
        fits = network == PIPELINES[kind][0] and parts.get("vae") in TEXT_AUTOENCODERS
        fits = fits and all(_TEXT_PART.fullmatch(part) for part in others if part not in TEXT_AUTOENCODERS)
    else:
        fits = network in (*_UNETS, *_DITS) and others in ([], ["VQModel"], ["AutoencoderKL"])
    if not fits or "scheduler" not in parts:
        raise ValueError(
            f"{kind} ({', '.join(parts.values())}) is not supported: isofast.load needs a UNet2DModel or a "
            f"DiT with a scheduler and at most a VQModel or AutoencoderKL, or else a {', '.join(PIPELINES)}"
        )
    return parts


def _home(folder: Path, part: str) -> Path:
    """Early pipelines, such as google/ddpm-cifar10-32, keep their files at the top."""
    return folder / part if (folder / part).is_dir() else folder


def _load_module(kind: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    config = read_json_object(folder / "config.json")  # diffusers takes a missing folder for a hub id
    variant, suffix = stored_form(folder)
    changes: dict[str, Any] = {"torch_dtype": dtype}
    if config.get("attention_head_dim") == COUNTED_HEADS:
        changes["attention_head_dim"] = None
    is_text = not kind.__module__.startswith("diffusers.")
    with refusing(f"cannot load {folder}"), extra_entries():
        if is_text:
            changes = {"dtype": dtype}
        else:
            check_sizes(config)
            check_unquoted(kind, config | changes)
        # Both libraries read .bin files with torch.load(weights_only=True).
        with convert_legacy_bins(folder) if suffix == "bin" else nullcontext(folder) as source:
            module, report = kind.from_pretrained(
                source, variant=variant, use_safetensors=suffix != "bin", output_loading_info=True, **changes
            )
        if not is_text:
            count_heads(module)
    if wrong := [*report["missing_keys"], *([] if is_text else report["unexpected_keys"])]:
        raise ValueError(f"the weights in {folder} do not fit its config: {', '.join(sorted(wrong)[:3])}")
    return module


def _text(folder: Path, index: dict[str, Any], network: Any, dtype: torch.dtype) -> Text:
    require("transformers", index["_class_name"])
    import transformers

    parts = {}
    for name, kind in _parts(folder).items():
        if name.startswith("text_encoder"):
            parts[name] = _load_module(getattr(transformers, kind), folder / name, dtype)
        elif name.startswith("tokenizer"):
            if not any((folder / name / file).is_file() for file in _VOCABULARIES):  # it would load empty
                raise FileNotFoundError(f"{folder / name} holds none of {', '.join(_VOCABULARIES)}")
            with refusing(f"cannot load {folder / name}"):
                parts[name] = getattr(transformers, kind).from_pretrained(folder / name)
    return Text.of(index["_class_name"], parts, index, network)


def _validate_sample_size(model: Model, directory: Path) -> None:
    config = model.unet.config
    if config.get("sample_size", 1) is None:
        raise ValueError(f"{directory} is not supported: its UNet has no sample_size")
    if isinstance(model.unet, UNet2DModel):
        multiple = 2 ** (len(config.block_out_channels) - 1)
        if np.any(np.mod(config.sample_size, multiple)):
            raise ValueError(
                f"{directory} is not supported: its UNet's sample_size is not a multiple of {multiple}"
            )
