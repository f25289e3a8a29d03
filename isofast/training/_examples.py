"""What a run trains on: the user's images or the model's own samples, each with its label or caption."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Subset
from tqdm.auto import tqdm

from isofast.diffusion import Model, noise, sample
from isofast.io.captions import read_prompts
from isofast.io.data import ImageDataset, open_dataset
from isofast.io.files import digest, expand
from isofast.io.images import as_image, check_range, from_uint8
from isofast.io.unreadable import first_image
from isofast.training._config import OWN, TrainConfig
from isofast.training._labels import fit_labels, reserve_null_label
from isofast.training._pairs import IN_MEMORY_TYPES, LabeledPairs, get_condition, read_captions
from isofast.training._random import Stream, rng, torch_seed

MAX_STEP_BYTES = 2**33  # of the images that one process loads for one step
MAX_OWN_BYTES = 2**34  # of the model's own samples
OWN_STEPS = 20
FITTED_CONDITIONS = "fitted conditions"  # the stored setting for `Examples.is_fitted`


class Examples(NamedTuple):
    data: Any
    # A label or caption for each, or None: the model takes neither, or they are the items' second entries.
    conditions: Sequence[Any] | None = None
    own: bool = False  # the data are the model's own samples, as clean latents
    is_fitted: bool = False  # the conditions of a tensor or of pairs were processed as a directory's are


def requested(config: TrainConfig, model: Model) -> list[Any] | None:
    """The prompts or labels that the user has named, for samples."""
    if config.prompts is None:
        return (model.asked or {}).get(model.takes or "")
    if model.takes != "prompt":
        raise ValueError("prompts: this model is not text-conditional")
    return read_prompts(expand(config.prompts))


def told(model: Model, config: TrainConfig, values: Sequence[Any] | None, numbers: range) -> Model:
    """The model for the samples of these numbers, which take `values` in turn."""
    if model.takes is None or values is None:
        return model
    asked: dict[str, Any] = (model.asked or {}) | {model.takes: values}
    guidance = asked.pop("guidance", None)
    chosen: dict[str, Any] = {name: [each[n % len(each)] for n in numbers] for name, each in asked.items()}
    return model.under(None, None).given(
        **chosen, guidance=guidance if config.guidance is None else config.guidance
    )


def showcase(config: TrainConfig, model: Model, examples: Examples | None = None) -> Sequence[Any] | None:
    """The prompts or labels that samples take in turn: those requested, or else those of the data."""
    if model.takes is None:
        return None
    if named := requested(config, model):
        return named
    if examples is None and model.takes == "prompt":
        raise ValueError(f"--data {OWN} on a text model needs --prompts, a file with a prompt on each line")
    if examples is None:
        return range(model.labels.count)
    if isinstance(examples.data, LabeledPairs):
        return sorted(set(examples.data.label_map.values()))
    values = examples.conditions or [
        get_condition(examples.data[i]) for i in range(min(16, len(examples.data)))
    ]
    return (
        list(dict.fromkeys(values))
        if model.takes == "prompt"
        else sorted({*map(model.labels.number, values)})
    )


def own_examples(
    config: TrainConfig, model: Model, numbers: range, values: Sequence[Any] | None, group: Any = None
) -> Examples:
    """Samples of the starting model. Each rank of `group` draws its share of the batches."""
    if (size := 4 * len(numbers) * math.prod(model.latent_shape)) > MAX_OWN_BYTES:
        raise ValueError(f"own_samples would take {size >> 30} GiB, over the limit of {MAX_OWN_BYTES >> 30}")
    seed, size = torch_seed(config.seed, Stream.OWN), config.batch_size
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    steps, parts = min(OWN_STEPS, len(model.schedule.table())), {}
    starts = range(0, len(numbers), size)[rank::world]
    for start in tqdm(
        starts, desc="own samples", unit="batch", leave=False, disable=not config.progress or rank > 0
    ):
        batch = numbers[start : start + size]
        latents = noise(model, len(batch), seed, batch.start)
        parts[start] = sample(
            told(model, config, values, batch), latents, steps, batch_size=size, decode=False
        ).cpu()
    if group is not None:
        shares: list[Any] = [None] * world
        dist.all_gather_object(shares, parts, group)
        parts = {start: part for share in shares for start, part in share.items()}
    conditions = None if values is None else [values[number % len(values)] for number in numbers]
    return Examples(torch.cat([parts[start] for start in sorted(parts)]), conditions, own=True)


def open_examples(
    config: TrainConfig, given: Any, model: Model, ignore: tuple[str, ...] = (), fit_given: bool = True
) -> Examples:
    """Images that suit `model`, whose `labels` may change to those of the data.

    `fit_given` is False for a resumed run that began without fitting the labels of a tensor or of pairs.
    """
    data = _open_images(config, given, model, ignore)
    if model.takes is None:
        return Examples(data)
    if isinstance(data, ImageDataset):
        if model.takes == "prompt":
            return Examples(data, data.captions())
        class_indices, classes = data.require_labels()
        labels = fit_labels(config, model, classes)
        return Examples(data, [labels[index] for index in class_indices.tolist()])
    if not isinstance(data, Tensor):
        if fit_given and model.takes == "label":
            return Examples(LabeledPairs(data, config, model), is_fitted=True)
        if fit_given and type(data) in IN_MEMORY_TYPES:
            return Examples(data, read_captions(data), is_fitted=True)
        get_condition(data[0])
        return Examples(data)
    if (values := (model.asked or {}).get(model.takes)) is None or len(values) not in (1, len(data)):
        raise ValueError(
            f"a tensor of images has no {model.takes}s: pass model.given({model.takes}=…) with one, or one "
            "for each image, or else a data set of pairs"
        )
    if fit_given and model.takes == "label":
        reserve_null_label(config, model, [*map(model.labels.number, values)], model.labels)
    return Examples(data, values * (len(data) // len(values)), is_fitted=fit_given)


def held_out_examples(config: TrainConfig, model: Model, count: int) -> Examples:
    """Some of `config.held_out`, from all over it: the first images of a folder are of one class."""
    data = _open_images(dataclasses.replace(config, data=config.held_out), None, model, ())
    chosen = rng(config.seed, Stream.PATHS).permutation(len(data))[:count].tolist()
    conditions = model.conditions_of(data)
    return Examples(Subset(data, chosen), conditions and [conditions[i] for i in chosen])


def _open_images(config: TrainConfig, given: Any, model: Model, ignore: tuple[str, ...]) -> Any:
    channels, height, width = model.image_shape
    if (size := 4 * config.batch_size * config.accumulation * math.prod(model.image_shape)) > MAX_STEP_BYTES:
        raise ValueError(
            f"a step's images would take {size >> 30} GiB, over the limit of {MAX_STEP_BYTES >> 30}: "
            "lower batch_size or accumulation"
        )
    data = (
        given
        if config.data is None
        else open_dataset(config.data, (height, width), channels, config.resize, ignore)
    )
    if not hasattr(data, "__getitem__") or isinstance(data, str) or len(data) == 0:
        raise ValueError("`data=` takes a tensor of images or a map-style data set, and it must not be empty")
    if isinstance(data, Tensor):
        data = (from_uint8(data) if data.dtype == torch.uint8 else data).detach().cpu()

    shape: tuple[int, ...]
    if isinstance(data, ImageDataset):
        shape = data.channels, *data.size
    else:
        known = as_image(data) if isinstance(data, Tensor) else first_image(data)[None]
        check_range(known)
        shape = tuple(known.shape[1:])
    if shape != model.image_shape:
        raise ValueError(f"the model needs images of shape {model.image_shape}, but the data has {shape}")
    return data


def data_facts(examples: Examples) -> dict[str, str]:
    """Descriptions that change when the images do, or their labels or captions."""
    data, conditions = examples.data, examples.conditions
    if isinstance(data, LabeledPairs):
        data, conditions = data.source, data.labels

    def content(images: Any) -> str:
        return digest(as_image(item).cpu().float().contiguous().numpy() for item in images)

    # Of a foreign data set only the length is sure to repeat: its items may be augmented at random.
    fingerprint, facts = "in memory", {}
    if examples.own:  # they follow from the options and the starting model
        fingerprint = "the model's own"
    elif isinstance(data, ImageDataset):
        fingerprint, facts = data.fingerprint, {"images' checksum": data.checksum()}
    elif isinstance(data, Tensor):
        fingerprint = content([data])
    elif type(data) in IN_MEMORY_TYPES:
        facts = {"images' checksum": content(data)}
    if conditions is not None:
        facts["labels' or captions' checksum"] = digest(str(value).encode() for value in conditions)
    if examples.is_fitted:
        facts[FITTED_CONDITIONS] = "yes"
    return {"dataset": f"{len(data)} images ({fingerprint})"} | facts
