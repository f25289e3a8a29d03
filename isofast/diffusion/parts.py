"""Builds diffusers modules from their configs, and brings a module back to the form that its config gives."""

import contextlib
import copy
import inspect
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import DiTTransformer2DModel, UNet2DModel
from diffusers.models.attention_processor import Attention
from torch import nn

from isofast.diffusion.networks import unwrapped
from isofast.diffusion.projections import has_fused_projections, unfuse_projections
from isofast.diffusion.unmerged import is_unmerged, merge_updates
from isofast.io.files import read_json_object
from isofast.io.weights import Weights

MAX_SIZES = {"sample_size": 2**13, "layers_per_block": 32, "block_out_channels": 2**14, "num_layers": 256}
MAX_LEVELS = 16
_NULLABLE = ("attention_head_dim", "mid_block_type", "norm_num_groups")
_OUR_ENTRIES = ("return_H", "null_label", "label_names")  # the authors' and an export's
MAX_PARAMETERS = 4 * 10**9
# No config of diffusers gives layers of different widths one number of heads, as guided-diffusion's
# `num_heads` does. An export holds this as its `attention_head_dim`, so that diffusers cannot misread it.
COUNTED_HEADS = "set by num_heads: open this folder with isofast.load"


def public(config: Any) -> dict[str, Any]:
    """A diffusers config without its bookkeeping, which would put changed entries back to their defaults."""
    return {key: value for key, value in config.items() if not key.startswith("_")}


def stated(part: Any) -> dict[str, Any]:
    """The config of a module or a scheduler, as its JSON file would hold it."""
    return public(json.loads(part.to_json_string()))


@contextlib.contextmanager
def refusing(message: str) -> Iterator[None]:
    """diffusers checks few entries of a config, so a wrong one can raise anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message}: {' '.join(str(error).split())[:300]}") from error


@contextlib.contextmanager
def extra_entries() -> Iterator[None]:
    """diffusers keeps the entries of a config that it does not know, but logs that they will be ignored."""
    logger = logging.getLogger("diffusers.configuration_utils")

    def is_news(record: logging.LogRecord) -> bool:
        return "are not expected" not in record.getMessage()

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def check_sizes(config: dict[str, Any]) -> None:
    for key, limit in MAX_SIZES.items():
        values = config.get(key) or []
        values = values if isinstance(values, list | tuple) else [values]
        if len(values) > MAX_LEVELS or not all(isinstance(n, int) and 0 < n <= limit for n in values):
            raise ValueError(f"{key} takes whole numbers from 1 to {limit}, and at most {MAX_LEVELS} of them")


def count_heads(module: Any) -> Any:
    """Give each attention layer the config's `num_heads`, if it has that entry."""
    if heads := module.config.get("num_heads"):
        for layer in module.modules():
            if isinstance(layer, Attention):
                layer.heads, layer.scale = heads, (layer.inner_dim // heads) ** -0.5
    return module


def build(kind: Any, config: Any) -> Any:
    """A module with new weights. Entries that `kind` does not take stay in its config."""
    config = public(config)
    check_sizes(config)
    known = inspect.signature(kind.__init__).parameters
    module = kind(**{key: value for key, value in config.items() if key in known})
    module.register_to_config(**{key: value for key, value in config.items() if key not in known})
    return count_heads(module)


def assemble(kind: Any, config: Any, weights: Weights) -> Any:
    """A module that shares `weights`, which must be exactly those of its config."""
    with torch.device("meta"):
        module = build(kind, config)
    if {name for name, _ in module.named_buffers()} - module.state_dict().keys():  # such as DiT's positions
        with torch.random.fork_rng(devices=[]):
            module = build(kind, config)
    module.load_state_dict(weights, assign=True)
    return module


def without_variance(weights: Weights, channels: int) -> Weights:
    """A UNet's weights, less those behind the output channels past `channels`."""
    return weights | {key: weights[key][:channels].clone() for key in ("conv_out.weight", "conv_out.bias")}


def merged(unet: Any) -> Any:
    """`unet` itself, or an equivalent copy without adapters, unmerged updates and fused projections."""
    has_adapters = any(hasattr(layer, "get_base_layer") or is_unmerged(layer) for layer in unet.modules())
    if not (has_adapters or has_fused_projections(unet)):
        return unet
    unet = unwrapped(copy.deepcopy(unet, {} if has_adapters else {id(p): p for p in unet.parameters()}))
    merge_updates(unet)
    _absorb(unet)
    unfuse_projections(unet)
    for name in ("peft_config", "_hf_peft_config_loaded"):  # transformers would save the adapter alone
        vars(unet).pop(name, None)
    return unet


def _absorb(module: nn.Module) -> None:
    layer: Any
    for name, layer in module.named_children():
        if hasattr(layer, "get_base_layer"):
            if not layer.disable_adapters and not layer.merged:
                if any(weight.dtype == torch.float32 for weight in layer.parameters()):
                    layer.float()  # a base in half precision would round a small change away
                layer.merge()
            setattr(module, name, layer.get_base_layer())
        elif hasattr(layer, "modules_to_save") and hasattr(layer, "original_module"):
            copies = [] if layer.disable_adapters else layer.active_adapters
            setattr(module, name, layer.modules_to_save[copies[0]] if copies else layer.original_module)
        _absorb(getattr(module, name))


def exportable(unet: Any) -> Any:
    """The same function as a network that its config describes: no adapters, and in a UNet no variance."""
    unet = merged(getattr(unet, "_orig_mod", unet))  # torch.compile's wrapper
    with refusing("the UNet cannot be saved, because its layers are not those of its config"):
        if not isinstance(unet, UNet2DModel):
            return assemble(type(unet), unet.config, unet.state_dict())
        channels = unet.config.in_channels
        weights = without_variance(unet.state_dict(), channels)
        return assemble(type(unet), {**unet.config, "out_channels": channels}, weights)


def new_network(path: Path) -> Any:
    """A network with random weights, from a JSON file of the arguments of diffusers' UNet2DModel or DiT."""
    content = read_json_object(path)
    name = content.get("_class_name", "UNet2DModel")
    if name not in ("UNet2DModel", "UNet2DModel_H", "DiTTransformer2DModel"):
        raise ValueError(f"{path} is the config of a {name}, not of a UNet2DModel or DiTTransformer2DModel")
    kind = DiTTransformer2DModel if name == "DiTTransformer2DModel" else UNet2DModel
    options = {key: _whole(value) for key, value in public(content).items() if key not in _OUR_ENTRIES}
    _check_entries(path, kind, options)
    trial = trial_network(path, kind, options)
    if trial.config.get("time_embedding_type") == "fourier":
        raise ValueError(f"{path} has a Fourier time embedding, which takes noise levels and not timesteps")
    if (count := sum(weight.numel() for weight in trial.parameters())) > MAX_PARAMETERS:
        raise ValueError(f"{path} has {count:,} parameters, over the limit of {MAX_PARAMETERS:,}")
    return build(kind, options)


def trial_network(path: Path, kind: Any, config: Any) -> Any:
    """A UNet or DiT without weights that has run once, since diffusers reads many entries only then."""
    with refusing(f"{path} does not describe a UNet that runs at its sample_size"), torch.device("meta"):
        trial, size = build(kind, config), config["sample_size"]
        height, width = [size] * 2 if isinstance(size, int) else size
        x = torch.zeros(1, trial.config.in_channels, height, width)
        has_labels = kind is DiTTransformer2DModel or trial.config.num_class_embeds is not None
        indices = torch.zeros(1, dtype=torch.long)  # A learned time embedding takes only integer timesteps.
        output = trial(x, indices, indices if has_labels else None).sample
    if output.shape[2:] != x.shape[2:] or output.shape[1] not in (x.shape[1], 2 * x.shape[1]):
        raise ValueError(f"{path} maps {tuple(x.shape[1:])} to {tuple(output.shape[1:])}: check out_channels")
    return trial


def check_unquoted(kind: Any, config: Any) -> None:
    """diffusers would take a quoted "false" for true."""
    for key, parameter in inspect.signature(kind.__init__).parameters.items():
        if isinstance(config.get(key), str) and isinstance(parameter.default, int | float):
            raise ValueError(f"{key} must not be in quotes, but is {config[key]!r}")


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and some tools write 32 as 32.0."""
    if isinstance(value, list):
        return [_whole(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_entries(path: Path, kind: Any, options: dict[str, Any]) -> None:
    """diffusers would build its default in place of a misspelt key."""
    known = inspect.signature(kind.__init__).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise ValueError(f"{path} has keys that {kind.__name__} does not know: {', '.join(unknown)}")
    if not options.get("sample_size"):
        raise ValueError(f"{path} must give the sample_size")
    with refusing(str(path)):
        check_unquoted(kind, options)
    for key, value in options.items():
        default = known[key].default
        if value is None and default is not None and key not in _NULLABLE:
            raise ValueError(f"{path}: {key} must not be null; leave it out for its default, {default!r}")
