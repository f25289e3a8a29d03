"""Every training option, defined once: the flags of `isofast train` are made from these fields."""

import dataclasses
import numbers
import os
from pathlib import Path
from typing import Any

from isofast.defaults import Default, DefaultCount, is_unset
from isofast.io import runs
from isofast.io.console import report
from isofast.io.files import expand

# The default of `lambda_iso`. Isometry's is from docs/paper.md, and the others are their authors'.
LAMBDAS = {"isometry": 1e-2, "path-length": 1e-6, "step-variation": 1.0, "none": 0.0}
CLEAN_LIFT = 0.3  # at 1, photographs gain texture: see docs/evidence.md
MAX_STEPS = 10**9 - 1  # a checkpoint's name has nine digits
MAX_BATCH = 2**16
MAX_SEED = 2**64 - 1
ALL, OWN = "all", "self"
EVERY = 4
PLACES = ("model", "base", "lora")  # binding options that may be paths


def _option(default: Any, kind: type, help: str, **rules: Any) -> Any:
    """Rules are `choices`; inclusive bounds `low` and `high`; `word`, a string allowed beside the numbers;
    `pair`, if it is two values; `free`, if it may change on resuming; and `loading`, if it goes to
    `isofast.load`. A new option also needs an entry in `runs.PREDATING`.
    """
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, **rules})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The options of `isofast.train`. The optimiser's defaults are the authors' for fine-tuning a DDPM."""

    model: str | None = _option(
        None,
        str,
        "hub id, diffusers folder, run, checkpoint, ADM .pt, or a UNet or DiT config .json to start from",
    )
    data: str | None = _option(
        None,
        str,
        f"folder of images, cifar10[:FOLDER], fashion-mnist[:FOLDER], lsun:FOLDER, hf:NAME, or {OWN} for the "
        "model's own samples",
        free=True,
    )
    output: str | None = _option(None, str, "folder for the trained model, checkpoints and logs", free=True)
    resume: bool = _option(False, bool, "continue the run in --output, if there is one", free=True)
    allow_changes: bool = _option(
        False, bool, "resume although the options, data or processes differ", free=True
    )
    behavior_version: int = _option(
        DefaultCount(2),
        int,
        "set when a run resumes: 1 if it began before isofast corrected its LoRA merging, scheduler options, "
        "SDXL sizes and dynamic shift",
        low=1,
        high=2,
    )

    steps: int | None = _option(None, int, "optimiser steps in all; replaces --epochs", low=1, free=True)
    epochs: int = _option(5, int, "passes over the data", low=1, free=True)
    batch_size: int = _option(32, int, "images in one forward pass of one process", low=1, high=MAX_BATCH)
    accumulation: int = _option(1, int, "forward passes in one optimiser step", low=1, high=4096)
    flip: bool = _option(True, bool, "mirror half of the images")
    resize: str = _option(
        "bicubic", str, "filter for --data; the authors use bilinear", choices=("bicubic", "bilinear")
    )
    seed: int = _option(
        0, int, "seed of the data order, noise, timesteps, probes and new weights", low=0, high=MAX_SEED
    )

    own_samples: int = _option(1024, int, f"how many samples --data {OWN} draws", low=1)
    target: str = _option(
        "auto",
        str,
        f"the drawn noise, or the frozen starting model's prediction; auto is frozen with --data {OWN}",
        choices=("auto", "drawn", "frozen"),
    )
    prompts: str | None = _option(
        None, str, f"file with a prompt on each line, for --data {OWN} and the sample grids", free=True
    )
    guidance: float | None = _option(
        None, float, f"guidance of --data {OWN} and the sample grids", low=0, free=True
    )
    condition_dropout: float | None = _option(
        None, float, "share of labels or captions left out, for guidance (default: 0.1)", low=0, high=1
    )
    lora_rank: int | None = _option(
        None, int, "train a LoRA of this rank, on a frozen base in the run's precision", low=1, high=1024
    )

    regularizer: str = _option("isometry", str, "the added loss", choices=tuple(LAMBDAS))
    features: str | None = _option(
        None, str, "clean, for the predicted clean image, or a submodule's name (default: the middle block)"
    )
    lambda_iso: float = _option(
        None,
        float,
        f"regulariser's weight (default: {LAMBDAS['isometry']:g}; path-length: {LAMBDAS['path-length']:g}; "
        f"step-variation: {LAMBDAS['step-variation']:g})",
        low=0,
    )
    gamma: float = _option(Default(0.5), float, "regularise noise levels from this upwards", low=0, high=1)
    window: tuple[float, float] | None = _option(
        None, float, "in place of --gamma, regularise between these two levels", low=0, high=1, pair=True
    )
    shared_timestep: bool | None = _option(
        None, bool, "noise the regularised samples anew, at one timestep (default: with --features clean)"
    )
    metric: str = _option("sphere", str, "the latent space's metric", choices=("sphere", "chart", "ambient"))
    lift: float | None = _option(
        None,
        float,
        f"share of the gradient that lifts small singular values (default: 1; on clean {CLEAN_LIFT})",
        low=0,
        high=1,
    )
    num_probes: int = _option(1, int, "random probes for each sample", low=1, high=1024)
    max_samples: int | str = _option(
        DefaultCount(8),
        int,
        "active samples regularised in a pass; the paper takes all",
        low=1,
        high=MAX_BATCH,
        word=ALL,
    )
    every: int = _option(
        DefaultCount(EVERY),
        int,
        "regularise every nth step, n times as much; 1 with --max-samples all or --features clean",
        low=1,
        high=1024,
    )
    every_pass: int = _option(
        None,
        int,
        "likewise every nth pass of such a step (default: about 8 samples a step; 1 with --max-samples)",
        low=1,
        high=4096,
    )

    latent_scale: float | None = _option(
        None, float, "LDM: replaces the autoencoder's scaling_factor", low=0, loading=True
    )
    base: str | None = _option(
        None, str, "LoRA or bare network: the pipeline with its other parts", loading=True
    )
    lora: str | None = _option(
        None, str, "a LoRA to merge into the model: file, folder or hub id", loading=True
    )
    lora_scale: float | None = _option(
        None, float, "the LoRA's strength (default: 1)", low=-100, high=100, loading=True
    )
    image_size: int | None = _option(
        None, int, ".pt or text model: pixels a side", low=1, high=2**13, loading=True
    )
    num_heads: int | None = _option(
        None, int, ".pt: num_heads, if it was trained with that", low=1, loading=True
    )
    head_width: int | None = _option(
        None, int, ".pt: num_head_channels, if it was trained with that", low=1, loading=True
    )
    noise_schedule: str | None = _option(
        None, str, ".pt or bare UNet: betas", choices=("linear", "cosine"), loading=True
    )
    attention_order: str | None = _option(
        None, str, ".pt: new for use_new_attention_order", choices=("legacy", "new"), loading=True
    )

    from_scratch: bool = _option(False, bool, "keep the model's architecture but draw new UNet weights")
    scheduler: str | None = _option(
        None,
        str,
        "train by flow matching, or as EDM does (default: as the model is)",
        choices=("flow", "edm"),
    )
    prediction_type: str | None = _option(
        None,
        str,
        "the UNet's target (default: the model's own)",
        choices=("epsilon", "sample", "v_prediction"),
    )
    beta_schedule: str | None = _option(
        None,
        str,
        "the noise schedule (default: the model's own)",
        choices=("linear", "scaled_linear", "squaredcos_cap_v2"),
    )

    lr: float = _option(1e-5, float, "AdamW's learning rate", low=0)
    lr_schedule: str = _option(
        "constant", str, "decay after the warm-up", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = _option(0, int, "steps over which the learning rate rises", low=0)
    beta1: float = _option(0.95, float, "AdamW's first decay rate", low=0, high=0.999999)
    beta2: float = _option(0.999, float, "AdamW's second decay rate", low=0, high=0.999999)
    weight_decay: float = _option(1e-6, float, "AdamW's weight decay", low=0)
    clip_norm: float = _option(1.0, float, "largest gradient norm; 0 turns clipping off", low=0)
    ema: float = _option(
        0.9999, float, "decay of the exported average; 0 exports the last weights", low=0, high=1
    )

    precision: str = _option(
        "auto",
        str,
        "auto is accelerate's setting, else bf16 on a GPU",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    gradient_checkpointing: bool = _option(False, bool, "recompute activations to save memory", free=True)
    compile: bool = _option(False, bool, "compile the regulariser with Inductor", free=True)
    cuda_graphs: bool = _option(True, bool, "on one GPU, replay the step as a CUDA graph", free=True)
    cache: bool = _option(True, bool, "keep latents and text embeddings in memory, if they fit", free=True)
    workers: int | None = _option(
        None,
        int,
        "loader processes for each device (default: up to 8 on a GPU, 0 on CPU)",
        low=0,
        high=256,
        free=True,
    )

    checkpoint_every: int = _option(
        1000, int, "steps between checkpoints; 0: only at the end", low=0, free=True
    )
    keep_checkpoints: int = _option(2, int, "how many of the latest checkpoints to keep", low=1, free=True)
    log_every: int = _option(20, int, "steps between log entries", low=1, free=True)
    ratio_every: int = _option(
        500, int, "steps between logs of the gradient ratio; 0: never", low=0, free=True
    )
    sample_every: int = _option(1000, int, "steps between sample grids; 0: never", low=0, free=True)
    held_out: str | None = _option(
        None,
        str,
        "images to measure quality on, named as for --data (default: the starting model's samples)",
        free=True,
    )
    eval_every: int | None = _option(
        None,
        int,
        "steps between logs of smoothness and quality; 0: never (default: every 32,000 images)",
        low=0,
        free=True,
    )
    eval_paths: int = _option(
        16, int, "interpolations in each such measurement", low=2, high=2**16, free=True
    )
    lpips_weights: str | None = _option(
        None,
        str,
        "its AlexNet or VGG16 weights: a file, or hf:OWNER/NAME (default: VGG16 from the hub)",
        free=True,
    )
    progress: bool = _option(True, bool, "show a progress bar", free=True)

    def __post_init__(self) -> None:
        weighted, strided = not is_unset(self.lambda_iso), not is_unset(self.every_pass)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if "word" in field.metadata and (value is None or value == field.metadata["word"]):
                object.__setattr__(self, field.name, field.metadata["word"])
            elif value is not None and field.metadata.get("pair"):
                object.__setattr__(self, field.name, _pair(field.name, value, field.metadata))
            elif not isinstance(value, Default | DefaultCount) and (
                value is not None or field.default is not None
            ):
                _check(field.name, value, **field.metadata)
                object.__setattr__(self, field.name, field.metadata["kind"](value))
        if not weighted:
            object.__setattr__(self, "lambda_iso", Default(LAMBDAS[self.regularizer]))
        if is_unset(self.every):  # so that `max_samples="all"` alone is the paper's recipe
            object.__setattr__(
                self, "every", DefaultCount(1 if self.max_samples == ALL or self.on_clean else EVERY)
            )
        if not strided:
            object.__setattr__(self, "every_pass", DefaultCount(self._usual_stride()))
        if self.every_pass > self.accumulation:
            raise ValueError(f"every_pass must be at most the accumulation, {self.accumulation}")
        if self.resume and not self.output:
            raise ValueError("resume needs the run's output folder")
        if self.window and self.has_gamma:
            raise ValueError("give gamma or window, not both: gamma is the window from gamma to 1")
        if self.features and self.regularizer == "step-variation":
            raise ValueError("step-variation is always on the predicted clean image: leave out features")
        if self.lora_rank and self.starts_anew:
            raise ValueError("a LoRA adapts trained weights: leave out lora_rank to train new ones")

    def _usual_stride(self) -> int:
        """So that the default regulariser costs the same however a step is cut into passes."""
        if not is_unset(self.max_samples):
            return 1
        low, high = (0, 1) if self.shares_timestep else self.window or (self.gamma, 1)
        most = int(self.max_samples)
        return max(1, int(self.accumulation * min(most, self.batch_size * (high - low)) / most))

    @property
    def is_legacy(self) -> bool:
        return self.behavior_version == 1

    @property
    def has_gamma(self) -> bool:
        return not is_unset(self.gamma)

    @property
    def on_clean(self) -> bool:
        return self.features == "clean"

    @property
    def shares_timestep(self) -> bool:
        return self.on_clean if self.shared_timestep is None else self.shared_timestep

    @property
    def on_own_samples(self) -> bool:
        return self.data == OWN and not os.path.isdir(OWN)

    @property
    def has_teacher(self) -> bool:
        return self.target == "frozen" or (self.target == "auto" and self.on_own_samples)

    @property
    def starts_anew(self) -> bool:
        """Whether the network's weights are drawn at random."""
        return self.from_scratch or (self.model or "").lower().endswith(".json")

    @property
    def changes_schedule(self) -> bool:
        return bool(self.scheduler or self.prediction_type or self.beta_schedule)

    def stored(self) -> dict[str, Any]:
        """As JSON. A gamma that was not given is left out, since the other options then choose the window."""
        return {
            name: value
            for name, value in dataclasses.asdict(self).items()
            if name != "gamma" or self.has_gamma
        }

    def anchored(self) -> "TrainConfig":
        """These options with absolute local paths, which mean the same from any working folder."""
        paths: dict[str, Any] = {
            name: _absolute(getattr(self, name)) for name in (*PLACES, "prompts", "lpips_weights")
        }
        return dataclasses.replace(
            self, **paths, data=_absolute_data(self.data), held_out=_absolute_data(self.held_out)
        )

    def binding(self) -> dict[str, Any]:
        """The options that a run must keep to arrive at the same weights."""
        fields = dataclasses.fields(self)
        options = {
            field.name: getattr(self, field.name) for field in fields if not field.metadata.get("free")
        }
        if not self.has_gamma and (self.on_clean or self.regularizer == "step-variation"):
            options["gamma"] = None  # they have windows of their own
        return options

    def as_begun(self, predated: dict[str, Any]) -> "TrainConfig":
        """These options for a run that is older than some of them. Its values replace their defaults."""
        kept = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            marked = is_unset(field.default)  # otherwise a default cannot be told from a choice
            unset = is_unset(value) if marked else value == field.default and not self.allow_changes
            if unset and predated.get(field.name, field.default) != field.default:
                kept[field.name] = predated[field.name]
        if kept:
            report(f"The run keeps what it began with: {', '.join(f'{k} {v}' for k, v in kept.items())}.")
        return dataclasses.replace(self, **kept)


# Every command with a --model makes its flags from these.
LOAD_OPTIONS = tuple(field.name for field in dataclasses.fields(TrainConfig) if field.metadata.get("loading"))


def _absolute(name: str | None) -> str | None:
    path = os.path.expanduser(name or "")
    return str(Path(path).absolute()) if os.path.exists(path) else name


def _absolute_data(data: str | None) -> str | None:
    data = data if os.path.isfile(data or "") else _absolute(data)
    if not data or os.path.isabs(data):
        return data
    kind, colon, place = data.partition(":")
    return f"{kind}{colon}{_absolute(place)}"


def _pair(name: str, values: Any, rules: Any) -> tuple[float, float]:
    if not isinstance(values, tuple | list) or len(values) != 2:
        raise ValueError(f"{name} must be two numbers, but is {values!r}")
    for value in values:
        _check(name, value, **rules)
    if not values[0] < values[1]:
        raise ValueError(f"{name} must go from a lower number to a higher one, but is {values!r}")
    return float(values[0]), float(values[1])


def _check(
    name: str,
    value: Any,
    kind: type,
    choices: tuple[str, ...] = (),
    low: float = 0,
    high: float | None = None,
    word: str = "",
    **_: Any,
) -> None:
    accepted: Any = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)  # numpy's too
    if not isinstance(value, accepted):
        other = f" or {word!r}" if word else ""
        raise ValueError(f"{name} must be of type {kind.__name__}{other}, but is {value!r}")
    if choices and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}")
    if high is None:
        high = MAX_STEPS if kind is int else 1e30  # well inside float32
    if kind in (int, float) and not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high:,}, but is {value}")


def saved_options(output: str) -> dict[str, Any]:
    """The options of the run in `output`, less those that belong to one launch; empty if it has none."""
    if not (record := runs.read_record(expand(output))):
        return {}
    saved = record["options"]
    saved |= {
        name: value
        for name, value in runs.predated_options(expand(output)).items()
        if saved.get(name) is None
    }
    names = {field.name for field in dataclasses.fields(TrainConfig)} - {"output", "resume", "allow_changes"}
    return {name: value for name, value in saved.items() if name in names}
