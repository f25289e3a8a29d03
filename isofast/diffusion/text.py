"""The text side of a Stable Diffusion or Flux pipeline, which encodes prompts with diffusers' own code."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import diffusers
import torch
from torch import nn

from isofast.diffusion.networks import Inputs, unwrapped

if TYPE_CHECKING:
    from isofast.diffusion.model import Model

# Each pipeline's network, what `encode_prompt` is given, and the places of the text and its pooled form.
_UNGUIDED = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
PIPELINES: dict[str, tuple[str, dict[str, Any], dict[str, int]]] = {
    "StableDiffusionPipeline": ("UNet2DConditionModel", _UNGUIDED, {"text": 0}),
    "LatentConsistencyModelPipeline": ("UNet2DConditionModel", _UNGUIDED, {"text": 0}),
    "StableDiffusionXLPipeline": ("UNet2DConditionModel", _UNGUIDED, {"text": 0, "pooled": 2}),
    "StableDiffusion3Pipeline": (
        "SD3Transformer2DModel",
        _UNGUIDED | {"prompt_2": None, "prompt_3": None},
        {"text": 0, "pooled": 2},
    ),
    "FluxPipeline": ("FluxTransformer2DModel", {"prompt_2": None}, {"text": 0, "pooled": 1}),
}
EMBEDDED_GUIDANCE = 3.5  # of a Flux that takes it as an input, in diffusers' pipeline and training script
_BATCH = 32


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise ImportError(f"{purpose} needs {module}: pip install '.[text]' in isofast's checkout")


@dataclass(frozen=True, eq=False)
class Text:
    """`parts` are the arguments of the pipeline class `kind`, less its network, autoencoder and scheduler."""

    kind: str
    parts: dict[str, Any]
    guidance_embedding_dim: int | None = None  # a latent consistency UNet's `time_cond_proj_dim`

    @classmethod
    def of(cls, kind: str, components: dict[str, Any], config: Any, network: Any) -> "Text":
        names = getattr(diffusers, kind)._get_signature_types()
        parts = {
            name: components.get(name) if name.startswith(("text_encoder", "tokenizer")) else None
            for name in names
            if name not in ("unet", "transformer", "vae", "scheduler")
        }
        settings = {"requires_safety_checker": False, "add_watermarker": False}
        settings["force_zeros_for_empty_prompt"] = config.get("force_zeros_for_empty_prompt", True)
        parts |= {name: value for name, value in settings.items() if name in parts}
        return cls(kind, parts, unwrapped(network).config.get("time_cond_proj_dim"))

    def __deepcopy__(self, _: Any) -> "Text":
        return self  # the encoders are frozen, and large

    def on(self, device: torch.device) -> "Text":
        """This, or else a copy, with its encoders on `device`."""
        if all(next(part.parameters()).device == device for part in self.encoders):
            return self
        moved = {
            name: copy.deepcopy(part).to(device)
            for name, part in self.parts.items()
            if isinstance(part, nn.Module)
        }
        return replace(self, parts=self.parts | moved)

    @property
    def encoders(self) -> list[nn.Module]:
        return [part for part in self.parts.values() if isinstance(part, nn.Module)]

    def pipeline(self, model: "Model", **others: Any) -> Any:
        """The stock pipeline on the model's own parts, or on `others` in their place."""
        own = {model.network.part: unwrapped(model.unet), "vae": model.autoencoder}
        own["scheduler"] = copy.copy(model.scheduler)
        return getattr(diffusers, self.kind)(**self.parts | own | others)

    @torch.no_grad()
    def inputs(self, model: "Model", prompts: Sequence[str], guidance: float | None = None) -> Inputs:
        """`guidance` is for a network that takes it as an input."""
        if wrong := [prompt for prompt in prompts if not isinstance(prompt, str)]:
            raise ValueError(f"a prompt must be a string, not {wrong[0]!r}")
        (_, options, places), pipeline, device = PIPELINES[self.kind], self.pipeline(model), model.device
        distinct = list(dict.fromkeys(prompts))
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            batches = [
                pipeline.encode_prompt(prompt=distinct[i : i + _BATCH], device=device, **options)
                for i in range(0, len(distinct), _BATCH)
            ]
        inputs = {name: torch.cat([batch[place] for batch in batches]) for name, place in places.items()}
        if len(distinct) < len(prompts):
            row = {prompt: i for i, prompt in enumerate(distinct)}
            inputs = {name: value[[row[prompt] for prompt in prompts]] for name, value in inputs.items()}
        numbers: dict[str, Any] = {}
        if self.kind == "StableDiffusionXLPipeline":  # the whole image, at its own size
            numbers["sizes"] = [(*model.image_shape[1:], 0, 0, *model.image_shape[1:])] * len(prompts)
        if model.unet.config.get("guidance_embeds"):
            numbers["guidance"] = [EMBEDDED_GUIDANCE if guidance is None else guidance] * len(prompts)
        if self.guidance_embedding_dim:
            weights = torch.tensor([0.0 if guidance is None else guidance - 1] * len(prompts))
            embedding = pipeline.get_guidance_scale_embedding(weights, self.guidance_embedding_dim)
            inputs["guidance_embedding"] = embedding.to(device, non_blocking=True)
        return inputs | {
            name: torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
            for name, values in numbers.items()
        }

    def null(self, model: "Model") -> Inputs:
        """What stands for no prompt, in guidance and in training."""
        inputs = self.inputs(model, [""])
        if self.parts.get("force_zeros_for_empty_prompt"):
            inputs |= {name: torch.zeros_like(inputs[name]) for name in ("text", "pooled")}
        return inputs
