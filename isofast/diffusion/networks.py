"""How each kind of denoiser is called. Latents are (batch, C, H, W) everywhere else."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel, UNet2DConditionModel, UNet2DModel
from torch import Tensor

from isofast.patching import FeatureChoice
from isofast.schedules import prediction

# A row for each sample of "labels", or of "text" and what else the pipeline derives from a prompt.
Inputs = dict[str, Tensor]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Network:
    """A user's module: `module(x, t)` or `module(x, t, labels)` gives a tensor, or an object's `sample`."""

    part = "unet"  # its name in a pipeline
    even_sigmas, timestep_for_each = False, True

    def arguments(self, x: Tensor, t: Tensor, inputs: Inputs) -> Arguments:
        """Their first is the sample, in the network's own layout."""
        return (x, t, *inputs.values()), {}

    def prediction(self, output: Any, x: Tensor) -> Tensor:
        output = output[0] if isinstance(output, tuple) else getattr(output, "sample", output)
        if not isinstance(output, Tensor) or (found := prediction(output, x)).shape != x.shape:
            what = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(f"the network must return a prediction of shape {tuple(x.shape)}, not {what}")
        return found

    def predict(self, module: Callable[..., Any], x: Tensor, t: Tensor, inputs: Inputs) -> Tensor:
        args, kwargs = self.arguments(x, t.expand(len(x)) if self.timestep_for_each else t, inputs)
        return self.prediction(module(*args, **kwargs), x)

    def shape(self, module: Any) -> tuple[int, int, int]:
        if (size := getattr(getattr(module, "config", None), "sample_size", None)) is None:
            raise ValueError(f"{type(module).__name__} states no sample_size: give the Model its shape=")
        height, width = (size, size) if isinstance(size, int) else size
        return module.config.in_channels, height, width

    def features(self, module: Any) -> FeatureChoice:
        return "mid_block" if hasattr(module, "mid_block") else None

    def spacing(self, steps: int, config: Any) -> dict[str, Any]:
        """What the stock pipeline adds to the arguments of a flow scheduler's `set_timesteps`."""
        # With time from 0 to 1, the scheduler's own steps would end at once, at 1 / num_train_timesteps.
        even = self.even_sigmas or config.num_train_timesteps == 1
        return {"sigmas": np.linspace(1, 1 / steps, steps)} if even else {}

    def patch_size(self, module: Any) -> int:
        return getattr(getattr(module, "config", None), "patch_size", 1)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


class UNet(Network):
    timestep_for_each = False

    def arguments(self, x: Tensor, t: Tensor, inputs: Inputs) -> Arguments:
        kwargs: dict[str, Any] = {"class_labels": inputs["labels"]} if "labels" in inputs else {}
        if "text" in inputs:
            kwargs["encoder_hidden_states"] = inputs["text"].to(x.dtype)
        if "guidance_embedding" in inputs:
            kwargs["timestep_cond"] = inputs["guidance_embedding"].to(x.dtype)
        if "pooled" in inputs:
            added = {"text_embeds": inputs["pooled"].to(x.dtype), "time_ids": inputs["sizes"]}
            kwargs["added_cond_kwargs"] = added
        return (x, t), kwargs


class DiT(UNet):
    part, timestep_for_each = "transformer", True

    def features(self, module: Any) -> FeatureChoice:
        return f"transformer_blocks.{(len(module.transformer_blocks) - 1) // 2}"


class SD3(DiT):
    def arguments(self, x: Tensor, t: Tensor, inputs: Inputs) -> Arguments:
        text, pooled = inputs["text"].to(x.dtype), inputs["pooled"].to(x.dtype)
        return (x,), {"timestep": t, "encoder_hidden_states": text, "pooled_projections": pooled}

    def features(self, module: Any) -> FeatureChoice:
        return str(super().features(module)), 1  # after the text's tokens


class Flux(SD3):
    """It takes patches of 2 by 2 as tokens, their positions, and sigmas."""

    even_sigmas = True

    def arguments(self, x: Tensor, t: Tensor, inputs: Inputs) -> Arguments:
        patches = F.pixel_unshuffle(x, 2)
        axes = (torch.arange(n, device=x.device, dtype=torch.float32) for n in (1, *patches.shape[2:]))
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(-1, 3)
        kwargs = super().arguments(x, t / 1000, inputs)[1] | {"guidance": inputs.get("guidance")}
        kwargs |= {"img_ids": places, "txt_ids": places.new_zeros(inputs["text"].shape[1], 3)}
        return (patches.flatten(2).mT.contiguous(),), kwargs

    def prediction(self, output: Any, x: Tensor) -> Tensor:
        return F.pixel_shuffle(output.sample.mT.unflatten(2, (x.shape[2] // 2, -1)), 2)

    def shape(self, module: Any) -> tuple[int, int, int]:
        size = module.config.get("sample_size", 128)
        return module.config.in_channels // 4, size, size

    def features(self, module: Any) -> FeatureChoice:
        return f"transformer_blocks.{len(module.transformer_blocks) - 1}", 1  # the last with two streams

    def patch_size(self, module: Any) -> int:
        return 2


# By name, since importing the larger transformers takes a while.
KINDS: dict[str, Network] = {
    UNet2DModel.__name__: UNet(),
    UNet2DConditionModel.__name__: UNet(),
    DiTTransformer2DModel.__name__: DiT(),
    "SD3Transformer2DModel": SD3(),
    "FluxTransformer2DModel": Flux(),
}


def unwrapped(module: Any) -> Any:
    """What `torch.compile` and peft have wrapped."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def stock_class(module: Any) -> Any:
    """The class of diffusers that `module` is, or None for a user's own."""
    bases = type(unwrapped(module)).__mro__
    return next((c for c in bases if c.__name__ in KINDS and c.__module__.startswith("diffusers.")), None)


def network_of(module: Any) -> Network:
    kind = stock_class(module)
    return Network() if kind is None else KINDS[kind.__name__]
