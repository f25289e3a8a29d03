"""Maps a layer's path in a LoRA file to the model's layers, for each trainer's naming convention.

The tables are built from the model, so a path that the model lacks is never resolved. Paths are compared with
dots replaced by underscores, as kohya's trainer writes them.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from isofast.diffusion.adm import OUTER_LAYERS, RESNET_LAYERS, iterate_blocks
from isofast.diffusion.lora.files import PEFT_PREFIX
from isofast.diffusion.model import Model

_NETWORK_PREFIXES = (
    *("unet", "transformer", "diffusion_model", "model_diffusion_model"),
    *("lora_unet", "lora_transformer", "lycoris"),
)
_ENCODER_PREFIXES = {
    "text_encoder": (
        "lora_te",
        "lora_te1",
        "text_encoders_clip_l_transformer",
        "text_encoders_clip_h_transformer",
    ),
    "text_encoder_2": ("lora_te2", "text_encoders_clip_g_transformer"),
    "text_encoder_3": (),
}
_T5_PREFIXES = ("lora_te3", "text_encoders_t5xxl_transformer")  # T5 is Flux's second encoder and SD3's third.

# From the original name to diffusers' names. A fused layer lists its parts in the order of its rows.
_IMAGE_QKV, _TEXT_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL_LAYER = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}
_FLUX_LAYERS = {
    "": _FINAL_LAYER
    | {"img_in": "x_embedder", "txt_in": "context_embedder"}
    | {
        f"{original}_in.{side}_layer": f"time_text_embed.{name}_embedder.linear_{number}"
        for original, name in {"time": "timestep", "vector": "text", "guidance": "guidance"}.items()
        for number, side in enumerate(("in", "out"), 1)
    },
    "double_blocks": {
        "img_mod.lin": "norm1.linear",
        "img_attn.qkv": _IMAGE_QKV,
        "img_attn.norm.query_norm": "attn.norm_q",
        "img_attn.norm.key_norm": "attn.norm_k",
        "img_attn.proj": "attn.to_out.0",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mod.lin": "norm1_context.linear",
        "txt_attn.qkv": _TEXT_QKV,
        "txt_attn.norm.query_norm": "attn.norm_added_q",
        "txt_attn.norm.key_norm": "attn.norm_added_k",
        "txt_attn.proj": "attn.to_add_out",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
        # XLabs
        "qkv1": _IMAGE_QKV,
        "qkv2": _TEXT_QKV,
        "proj1": "attn.to_out.0",
        "proj2": "attn.to_add_out",
    },
    "single_blocks": {
        "modulation.lin": "norm.linear",
        "linear1": f"{_IMAGE_QKV} proj_mlp",
        "norm.query_norm": "attn.norm_q",
        "norm.key_norm": "attn.norm_k",
        "linear2": "proj_out",
        # XLabs
        "qkv": _IMAGE_QKV,
        "proj": "proj_out",
    },
}
_SD3_LAYERS = {
    "": _FINAL_LAYER
    | {"x_embedder.proj": "pos_embed.proj"}
    | {
        f"{original}_embedder.mlp.{index}": f"time_text_embed.{name}_embedder.linear_{number}"
        for original, name in {"t": "timestep", "y": "text"}.items()
        for number, index in enumerate((0, 2), 1)
    },
    "joint_blocks": {
        "x_block.adaLN_modulation.1": "norm1.linear",
        "x_block.attn.qkv": _IMAGE_QKV,
        "x_block.attn.ln_q": "attn.norm_q",
        "x_block.attn.ln_k": "attn.norm_k",
        "x_block.attn.proj": "attn.to_out.0",
        "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
        "x_block.attn2.ln_q": "attn2.norm_q",
        "x_block.attn2.ln_k": "attn2.norm_k",
        "x_block.attn2.proj": "attn2.to_out.0",
        "x_block.mlp.fc1": "ff.net.0.proj",
        "x_block.mlp.fc2": "ff.net.2",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
        "context_block.attn.qkv": _TEXT_QKV,
        "context_block.attn.ln_q": "attn.norm_added_q",
        "context_block.attn.ln_k": "attn.norm_added_k",
        "context_block.attn.proj": "attn.to_add_out",
        "context_block.mlp.fc1": "ff_context.net.0.proj",
        "context_block.mlp.fc2": "ff_context.net.2",
    },
}
_TRANSFORMER_LAYERS = {"FluxTransformer2DModel": _FLUX_LAYERS, "SD3Transformer2DModel": _SD3_LAYERS}


class Target(NamedTuple):
    """The layers that one entry of a file updates. Its rows are theirs, concatenated.

    `swaps_halves` is set where the file's rows are (shift, scale) and diffusers' are (scale, shift).
    """

    component: str
    names: tuple[str, ...]
    layers: tuple[Any, ...]
    swaps_halves: bool = False


class Layout:
    """The names under which LoRA files refer to the layers of `model`."""

    def __init__(self, model: Model) -> None:
        self._tables = {model.network.part: _build_table(model.network.part, model.unet)}
        self._prefixes = dict.fromkeys(_NETWORK_PREFIXES, model.network.part)
        encoders = model.text.parts if model.text else {}
        for component, prefixes in _ENCODER_PREFIXES.items():
            if (encoder := encoders.get(component)) is not None:
                self._tables[component] = _build_table(component, encoder)
                t5_prefixes = _T5_PREFIXES if encoder.config.model_type == "t5" else ()
                self._prefixes |= dict.fromkeys((component, *prefixes, *t5_prefixes), component)

    def find_targets(self, path: str) -> set[Target]:
        """Return every reading of `path`. Without a component's prefix, it may have several."""
        name = _flatten(path.replace(PEFT_PREFIX, "").replace("_orig_mod.", "").removeprefix("module."))
        candidates = [table.get(name) for table in self._tables.values()]
        candidates += [
            self._tables[component].get(name.removeprefix(f"{prefix}_"))
            for prefix, component in self._prefixes.items()
            if name.startswith(f"{prefix}_")
        ]
        return {target for target in candidates if target is not None}


def _flatten(path: str) -> str:
    return path.replace(".", "_")


def _build_table(component: str, module: nn.Module) -> dict[str, Target]:
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(getattr(layer, "weight", None), nn.Parameter)
    }
    table = {}
    for alias, names in _iterate_aliases(module):
        if all(name in layers for name in names):
            parent = module.get_submodule(names[0].rpartition(".")[0])
            swaps_halves = type(parent).__name__ == "AdaLayerNormContinuous"
            table[_flatten(alias)] = Target(component, names, tuple(map(layers.get, names)), swaps_halves)
    for name, layer in layers.items():
        # transformers 5 dropped CLIP's `text_model` level. Early diffusers named each projection `to_*`.
        short_name = name.removeprefix("text_model.")
        processor_name = re.sub(r"(?<=self_attn\.)(\w+)_proj$|to_(out)\.0$", r"to_\1\2", short_name)
        for alias in (short_name, processor_name):
            for prefix in ("", "text_model."):
                table[_flatten(prefix + alias)] = Target(component, (name,), (layer,))
    return table


def _iterate_aliases(module: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each layer's name in the original implementation, with its parts' names in diffusers."""
    if type(module).__name__ == "UNet2DConditionModel":
        yield from ((alias, (name,)) for alias, name in _iterate_unet_aliases(module))
    for group, layers in _TRANSFORMER_LAYERS.get(type(module).__name__, {}).items():
        if not group:
            yield from ((alias, (name,)) for alias, name in layers.items())
            continue
        blocks = "single_transformer_blocks" if group == "single_blocks" else "transformer_blocks"
        for index in range(len(getattr(module, blocks))):
            for alias, names in layers.items():
                yield f"{group}.{index}.{alias}", tuple(f"{blocks}.{index}.{name}" for name in names.split())


def _iterate_unet_aliases(unet: Any) -> Iterator[tuple[str, str]]:
    """Stability's UNet numbers its blocks as guided-diffusion's does."""
    yield from ((alias, name) for name, alias in OUTER_LAYERS.items())
    yield from (("label_emb.0.0", "add_embedding.linear_1"), ("label_emb.0.2", "add_embedding.linear_2"))
    names = {module: name for name, module in unet.named_modules()}
    for block_name, block in iterate_blocks(unet):
        renamed = RESNET_LAYERS | ({"conv": "op"} if block_name.startswith("input") else {})
        for index, module in enumerate(block):
            for name, _ in module.named_modules():
                yield f"{block_name}.{index}.{renamed.get(name, name)}", f"{names[module]}.{name}"
