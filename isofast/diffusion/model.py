"""One adapter over every kind of diffusion model, which hides their differences from the tools."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from diffusers import DDIMScheduler
from diffusers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor, nn

from isofast.defaults import Default, is_unset
from isofast.diffusion import autoencoders, export
from isofast.diffusion.conditions import Condition, Labels, as_list, names_in, predict
from isofast.diffusion.given import condition_for
from isofast.diffusion.networks import Flux, Inputs, Network, network_of, stock_class
from isofast.diffusion.parts import public
from isofast.diffusion.schedulers import convert_scheduler, first_order
from isofast.diffusion.text import PIPELINES, Text
from isofast.diffusion.validation import validate_autoencoder_class, validate_components, validate_model
from isofast.io.files import Name, Writer, expand
from isofast.patching import FeatureChoice, Features
from isofast.schedules import AMBIGUOUS_TIME_DIRECTION, Betas, Flow, Schedule, has_time_direction, schedule_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for the duration. Each submodule gets its own mode back."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


@dataclass(eq=False, repr=False)
class Model:
    """A denoising network, its scheduler and, for a latent model, its VQ or KL autoencoder.

    The scheduler is replaced by a first-order one, usually a `DDIMScheduler` or Euler's.
    The network's latents are the autoencoder's times `latent_scale`, which defaults to the `scaling_factor`
    that the autoencoder states.

    A module of your own is called as `unet(x, t)` or `unet(x, t, labels)`. It needs the latents' `shape`, and
    if it is class-conditional its `labels`: their number, or their names. The next number means no label.
    `features` says where h is, as for the losses.
    """

    unet: Any
    scheduler: Any
    autoencoder: Any = None
    latent_scale: float = Default(1)
    _: KW_ONLY
    shape: tuple[int, int, int] | None = None
    labels: Any = None  # a `Labels` from here on, or None
    features: FeatureChoice = ""  # which stands for the network's default
    text: Text | None = None
    # What `given` was told, and what it made of that.
    asked: dict[str, Any] | None = None
    condition: Condition | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.unet, nn.Module):
            raise ValueError(f"the network must be a torch.nn.Module, not {type(self.unet).__name__}")
        self.labels, self.origin = Labels.of(self.unet, self.labels), None
        if self.scheduler.config.get("num_train_timesteps") == 1 and not has_time_direction(self.scheduler):
            raise ValueError(AMBIGUOUS_TIME_DIRECTION)
        self.scheduler = convert_scheduler(self.scheduler, has_text=self.text is not None)
        validate_autoencoder_class(self.autoencoder, has_text=self.text is not None)
        table = getattr(self.unet, "time_proj", None)
        if isinstance(table, nn.Embedding):
            if not isinstance(self.scheduler, DDIMScheduler):
                raise ValueError("a UNet with a learned table of timesteps needs a scheduler with betas")
            if table.num_embeddings < len(self.scheduler):
                raise ValueError(
                    f"the UNet embeds {table.num_embeddings} timesteps, not all {len(self.scheduler)}"
                )
        kind = stock_class(self.unet)
        if self.text is None and kind is not None and any(kind.__name__ == p[0] for p in PIPELINES.values()):
            raise ValueError(f"a {kind.__name__} needs its text encoders: use Model.from_pipeline")
        if self.shape is not None and (len(self.shape) != 3 or not all(n > 0 for n in self.shape)):
            raise ValueError(f"shape must be the latents' (channels, height, width), not {self.shape}")
        if is_unset(self.latent_scale):
            self.latent_scale = Default(
                1 if self.autoencoder is None else autoencoders.stated_scale(self.autoencoder)
            )
        # The stock pipelines of these networks would pass over a shift.
        shifts = autoencoders.SHIFTS if kind and self.text is None else ()
        for key in (*shifts, "lookup_from_codebook"):
            if self.autoencoder is not None and self.autoencoder.config.get(key):
                raise ValueError(f"an autoencoder that sets {key} is not supported")
        if not 0 < self.latent_scale < float("inf"):
            raise ValueError(f"latent_scale must be a positive number, not {self.latent_scale}")

    @classmethod
    def from_pipeline(cls, pipeline: Any) -> "Model":
        """A model on the parts of a diffusers pipeline of a kind that `isofast.load` opens."""
        parts, names = pipeline.components, [kind.__name__ for kind in type(pipeline).__mro__]
        kind = next((name for name in names if name in PIPELINES), None)
        network = parts.get("unet") or parts.get("transformer")
        if stock_class(network) is None or (kind is None and "text_encoder" in parts):
            raise ValueError(
                f"a {names[0]} is not supported: pass a {', '.join(PIPELINES)}, or a pipeline of a "
                "UNet2DModel or DiT. diffusers' from_pipe converts between pipelines"
            )
        validate_components(names[0], parts)
        text = Text.of(kind, parts, pipeline.config, network) if kind else None
        labels = (
            names_in(pipeline.labels, network.config.num_embeds_ada_norm)
            if getattr(pipeline, "labels", None)
            else None
        )
        autoencoder = parts.get("vae") or parts.get("vqvae")
        if text and autoencoder.config.get("force_upcast") and autoencoder.dtype == torch.float16:
            autoencoder = copy.deepcopy(autoencoder).float()  # see `_autoencoding`
        model = cls(network, parts["scheduler"], autoencoder, text=text, labels=labels)
        validate_model(model, f"this {names[0]}")
        return model

    def given(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        negative_prompt: str | Sequence[str] | None = None,
        label: Any = None,
        negative_label: Any = None,
        guidance: float | None = None,
    ) -> "Model":
        """This model, on the same weights, told what to draw. What is left out stays as it was given before.

        A label is a number or a name. With a list of prompts or labels, sample n takes entry n modulo its
        length. `guidance` is diffusers' `guidance_scale`: by default 1, which is none, and for Flux 3.5.
        """
        now = {"prompt": prompt, "negative_prompt": negative_prompt, "guidance": guidance}
        now |= {"label": label, "negative_label": negative_label}
        asked = (self.asked or {}) | {name: value for name, value in now.items() if value is not None}
        asked |= {name: as_list(name, value) for name, value in asked.items() if name != "guidance"}
        return self.under(condition_for(self, asked), asked or None)

    def under(self, condition: Condition | None, asked: dict[str, Any] | None) -> "Model":
        model = copy.copy(self)
        model.condition, model.asked, model.origin = condition, asked, self.origin or self  # type: ignore[assignment]
        return model

    def at(self, samples: Sequence[int]) -> "Model":
        """The model whose samples 0, 1, … have the prompts or labels that these numbers have here."""
        if self.condition is None or self.condition.rows == 1:
            return self
        asked = {
            name: [value[n % len(value)] for n in samples] if isinstance(value, list) else value
            for name, value in (self.asked or {}).items()
        }
        return self.under(self.condition.at(samples), asked)

    def unguided(self) -> "Model":
        """With the same prompts or labels, and the network's own prediction for them."""
        if self.condition is None or len(self.condition.weights) == 1:
            return self
        asked = {name: value for name, value in (self.asked or {}).items() if name == self.takes}
        return self.under(Condition.guided({k: v[-1] for k, v in self.condition.inputs.items()}), asked)

    @property
    def takes(self) -> str | None:
        """Which of "prompt" and "label" the model must be given, if either."""
        return "prompt" if self.text else "label" if self.labels else None

    @property
    def can_be_guided(self) -> bool:
        """Whether guidance compares the prediction with one for no prompt or label."""
        if self.text is not None:
            return not (isinstance(self.network, Flux) or self.text.guidance_embedding_dim)
        return self.labels is not None and self.labels.null is not None

    def inputs(self, values: Sequence[Any] | None) -> Inputs:
        """What the network is given for these prompts or labels; with None, one row that stands for none."""
        if self.text is not None:
            return self.text.null(self) if values is None else self.text.inputs(self, values)
        if values is None and self.labels.null is None:
            raise ValueError(
                "this model does not say which label stands for none, and guidance needs one: "
                "give it as negative_label (--negative-label)"
            )
        return self.labels.inputs([self.labels.null] if values is None else values, self.device)

    def conditions_of(self, data: Any) -> list[Any] | None:
        """The caption or label of each image of an `ImageDataset`, if the model takes either."""
        if self.takes != "label":
            return data.captions() if self.takes else None
        numbers, classes = data.require_labels()
        labels = {number: self.labels.number(classes[number]) for number in numbers.unique().tolist()}
        return [labels[number] for number in numbers.tolist()]

    def conditions(self, count: int, start: int = 0) -> Condition | None:
        """A row for each of `count` samples, numbered from `start`, on the model's device."""
        if self.condition is not None:
            return self.condition.map(lambda t: t.to(self.device)).at(range(start, start + count))
        if kind := self.takes:
            raise ValueError(f"this model needs a {kind}: use model.given({kind}=…), or --{kind}")
        return None

    def predict(self, x: Tensor, t: Tensor) -> Tensor:
        """The network's guided prediction, in its present mode. `t` has one entry, or one for each sample."""
        return predict(self.network, self.unet, x.to(self.weight_dtype), t, self.conditions(len(x)))

    def encoder(self, x: Tensor, t: Tensor) -> Tensor:
        """h, without guidance. The pass ends there."""
        args, kwargs = self.arguments(x, t)
        return self.feature_reader().encode(self.unet, *args, **kwargs)

    def arguments(self, x: Tensor, t: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to call the network, or a loss on it, with. There is no guidance in them."""
        condition = self.conditions(len(x))
        inputs = {key: value[-1] for key, value in condition.inputs.items()} if condition else {}
        return self.network.arguments(x.to(self.weight_dtype), t.expand(len(x)), inputs)

    @property
    def feature_choice(self) -> FeatureChoice:
        """Where h is, as the losses' `features`."""
        return self.network.features(self.unet) if self.features == "" else self.features

    def feature_reader(self) -> Features:
        if self.feature_choice == "mid_block" and getattr(self.unet, "mid_block", 1) is None:
            raise ValueError("this UNet has no mid block: give the Model its features=")
        return Features(self.feature_choice)

    def frozen_parts(self) -> list[nn.Module]:
        """The autoencoder and the text encoders, where it has them."""
        return [
            *([] if self.autoencoder is None else [self.autoencoder]),
            *(self.text.encoders if self.text else ()),
        ]

    @property
    def network(self) -> Network:
        return network_of(self.unet)

    @property
    def schedule(self) -> Schedule:
        schedule = schedule_of(self.scheduler)
        if not (isinstance(schedule, Flow) and schedule.config.get("use_dynamic_shifting")):
            return schedule
        token_count = math.prod(self.latent_shape[1:]) // self.network.patch_size(self.unet) ** 2
        return Flow(self.scheduler, token_count)

    @property
    def weight_dtype(self) -> torch.dtype:
        return next(self.unet.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.unet.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of latents and images: float32 even when the weights are in half precision."""
        return torch.promote_types(self.weight_dtype, torch.float32)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.shape or self.network.shape(self.unet)
        return channels, height, width

    @property
    def image_shape(self) -> tuple[int, int, int]:
        if self.autoencoder is None:
            return self.latent_shape
        _, height, width = self.latent_shape
        factor = 2 ** (len(self.autoencoder.config.block_out_channels) - 1)
        return self.autoencoder.config.in_channels, height * factor, width * factor

    def encode(self, images: Tensor) -> Tensor:
        """Clean latents of images in [-1, 1]: a KL autoencoder's mean, a VQ one's before the quantiser."""
        if self.autoencoder is None:
            return images
        with self._autoencoding():
            return autoencoders.encode(self.autoencoder, images, self.latent_scale, self.dtype)

    def decode(self, latents: Tensor, quantize: bool = True) -> Tensor:
        """Images of clean latents, not clamped. `quantize=False` skips a VQ codebook, whose slope is zero."""
        if self.autoencoder is None:
            return latents
        with self._autoencoding():
            return autoencoders.decode(self.autoencoder, latents, self.latent_scale, quantize).to(self.dtype)

    @contextmanager
    def _autoencoding(self) -> Iterator[None]:
        """SDXL's autoencoder gives NaN in float16, and its config says so."""
        device = self.device.type
        unsafe = self.text and self.autoencoder.config.get("force_upcast")
        is_half = torch.get_autocast_dtype(device) == torch.float16
        with (
            evaluating(self.autoencoder),
            torch.autocast(device, enabled=False) if unsafe and is_half else nullcontext(),
        ):
            yield

    def with_schedule(self, prediction_type: str | None, beta_schedule: str | None) -> "Model":
        """A model on the same weights, with those of the two settings that are given."""
        changes: dict[str, Any] = {"prediction_type": prediction_type} if prediction_type else {}
        if beta_schedule:
            changes |= {"beta_schedule": beta_schedule, "trained_betas": None}
        if not changes:
            return self
        if not isinstance(self.schedule, Betas):
            raise ValueError(
                f"{next(iter(changes))} is for a schedule of betas, not for flow matching or EDM"
            )
        config = public(self.scheduler.config) | changes
        return replace(self, scheduler=first_order(config, type(self.scheduler).__name__, keep_euler=True))

    def save(self, folder: Name, writer: Writer | None = None) -> None:
        """Write a pipeline's folder for stock diffusers, or the state dict of a module of your own.

        Adapters are merged into the weights, and a UNet's learned variance is left out. Each file replaces
        its namesake atomically; other files stay, except the index of a part's earlier shards.
        """
        with (writer or Writer()).folder(folder) as staging:
            export.write(self, staging)
            whole = [file.relative_to(staging) for file in staging.glob(f"*/{SAFETENSORS_WEIGHTS_NAME}")]
        for file in whole:  # diffusers would prefer the shards of an earlier model
            (expand(folder) / file).with_name(SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
