"""Flags that several commands share, and what they mean."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from isofast.io.files import expand
from isofast.training import LOAD_OPTIONS, MAX_BATCH, MAX_SEED, TrainConfig

if TYPE_CHECKING:
    from isofast.diffusion import Model

MAX_COUNT = 10**7
CONDITION = ("prompt", "negative_prompt", "label", "negative_label", "guidance")
_FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
PRECISIONS = [name for name in _FIELDS["precision"].metadata["choices"] if name != "auto"]


def _integers(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {text}")
        return int(text)

    return integer


positive, natural, path = _integers(1), _integers(0), expand


def check_limits(args: argparse.Namespace) -> None:
    """Refuse a number that no machine could finish with. `TrainConfig` has limits of its own."""
    limits = {"batch_size": MAX_BATCH} | dict.fromkeys(
        ("seed", "seeds", "start", "index", "indices"), MAX_SEED
    )
    for name, value in vars(args).items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int) and number > (limit := limits.get(name, MAX_COUNT)):
                raise ValueError(f"--{name.replace('_', '-')} must be at most {limit:,}, not {number}")


def unicode(text: str) -> str:
    """Bytes in another encoding reach Python as surrogates, which no tokenizer takes."""
    return text.encode().decode()


def _number_or_word(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdecimal() else text


def add_field(parser: Any, name: str, **how: Any) -> None:
    """The flag for a field of `TrainConfig`."""
    field = _FIELDS[name]
    kind, choices = field.metadata["kind"], field.metadata.get("choices")
    shown = "" if field.default is None or field.default is False else f" (default: {field.default})"
    if "word" in field.metadata:
        kind = _number_or_word
    usual = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind, "choices": choices}
    if field.metadata.get("pair"):
        usual |= {"nargs": 2, "metavar": ("LOW", "HIGH")}
    parser.add_argument(
        "--" + name.replace("_", "-"), **{"help": field.metadata["help"] + shown} | usual | how
    )


def add_model(
    parser: argparse.ArgumentParser,
    several: bool = False,
    required: bool = True,
    device_help: str = "such as cpu or cuda:1 (default: cuda if there is one)",
) -> None:
    """`--model`, and the flags that `load_model` reads."""
    group = parser.add_argument_group("model")
    kinds = "a hub id such as google/ddpm-cifar10-32, a pipeline, a run, a checkpoint, a LoRA or an ADM .pt"
    if several:
        group.add_argument("--model", required=required, nargs="+", action="extend", help=f"each one {kinds}")
    else:
        group.add_argument("--model", required=required, help=kinds)
    group.add_argument("--device", help=device_help)
    group.add_argument("--dtype", choices=PRECISIONS, help="of the network and text encoders (default: fp32)")
    for name in LOAD_OPTIONS:
        add_field(group, name)


def load_model(args: argparse.Namespace, name: str) -> "Model":
    """Open one of the models in `--model`. A flag that another of them needs passes over this one."""
    from isofast.diffusion import load, load_options
    from isofast.launcher import launched_on_cpu

    scaled = args.lora_scale is not None and not args.lora
    names = args.model if isinstance(args.model, list) else [args.model]
    for_others = {key for other in names for key in load_options(other, scaled)} - {
        *load_options(name, scaled)
    }
    options = {key: getattr(args, key) for key in LOAD_OPTIONS if key not in for_others}
    TrainConfig(**options)  # checks their ranges
    return load(name, args.device or ("cpu" if launched_on_cpu() else None), dtype=args.dtype, **options)


def add_condition(
    parser: argparse.ArgumentParser, lists: str = "The images take several values in turn."
) -> None:
    """The flags that `conditioned` reads."""
    group = parser.add_argument_group("condition", lists)
    kind = group.add_mutually_exclusive_group()
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "type": unicode}
    kind.add_argument("--prompt", **several, help="what a text model draws; quote each prompt")
    kind.add_argument("--label", **several, help="classes, by number or name; `all` is every one in turn")
    group.add_argument("--negative-prompt", **several, help="what guidance moves away from (default: none)")
    group.add_argument("--negative-label", **several, help="likewise (default: the label for no class)")
    group.add_argument("--guidance", type=float, help="as in diffusers (default: 1, which is none; Flux 3.5)")


def condition_flags(args: argparse.Namespace, model: "Model") -> dict[str, Any]:
    """The arguments for `model.given` that the flags hold."""
    asked = {name: value for name in CONDITION if (value := getattr(args, name)) is not None}
    if model.labels and args.label:
        every = range(model.labels.count)
        asked["label"] = [each for label in args.label for each in (every if label == "all" else [label])]
        for label in (*asked["label"], *asked.get("negative_label", ())):  # even one that no image reaches
            model.labels.number(label)
    return asked


def told(model: "Model", asked: dict[str, Any]) -> "Model":
    """`model.given`, ready to sample."""
    model = model.given(**asked)
    if model.takes == "prompt" and model.condition is None:
        raise ValueError('this model needs a prompt: give --prompt, which may be ""')
    if model.takes == "label" and model.condition is None:
        raise ValueError(f"this model needs a label: give --label, from 0 to {model.labels.count - 1} or all")
    return model


def conditioned(args: argparse.Namespace, model: "Model") -> "Model":
    """The model under the flags' prompts or labels. One that is missing or does not fit is an error."""
    return told(model, condition_flags(args, model))


def add_output(parser: argparse.ArgumentParser, default: str, kinds: str, parse: Any = path) -> None:
    parser.add_argument("--output", type=parse, default=default, help=f"{kinds} (default: {default})")
    parser.add_argument("--overwrite", action="store_true", help="replace files that already exist")
