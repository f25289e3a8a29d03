"""A user's data set of (image, label or caption) pairs, with its labels fitted to the model."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset, TensorDataset
from tqdm.auto import tqdm

from isofast.diffusion import Model
from isofast.training._config import TrainConfig
from isofast.training._labels import fit_labels

IN_MEMORY_TYPES = (list, tuple, TensorDataset)  # their items are the same at each access
_PROBE_COUNT = 16  # items that are read to test whether a list of labels describes a data set

Label = int | str


def get_condition(item: Any) -> Any:
    """Return the label or caption of one item."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ValueError(
            "this model is conditional, so the data set must give (image, label or caption) pairs"
        )
    is_scalar_array = hasattr(item[1], "item") and math.prod(item[1].shape) == 1
    return item[1].item() if is_scalar_array else item[1]


def read_captions(data: Any) -> list[str]:
    captions = [get_condition(data[index]) for index in range(len(data))]
    for index, caption in enumerate(captions):
        if not isinstance(caption, str):
            raise ValueError(
                f"this model trains on captions, but item {index} of the data has {caption!r:.80}"
            )
    return captions


class LabeledPairs:
    """`source`, with each label replaced by the model's. The constructor sets `model.labels`.

    Labels are translated at each access, because a data set may choose its item or its label at random.

    Attributes:
        label_map: The model's label for each label of `source`.
        labels: The model's label for each item, or None if `source` does not repeat them.
    """

    def __init__(self, source: Any, config: TrainConfig, model: Model) -> None:
        self.source = source
        values = _get_declared_labels(source)
        if values is None or not _matches_items(values, source):
            indices = tqdm(range(len(source)), "labels", leave=False, delay=2, disable=not config.progress)
            values = [_read_label(source, index) for index in indices]
        self.label_map = _build_label_map(set(values) - {None}, _get_class_names(source), config, model)
        is_repeatable = _matches_items(values, source)
        self.labels = [self.label_map.get(value) for value in values] if is_repeatable else None
        self._model_labels = model.labels
        self._is_identity = all(value == label for value, label in self.label_map.items())

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        item = self.source[index]
        if (value := _validate_label(get_condition(item), index)) in self.label_map:
            return item[0], self.label_map[value]
        if self._is_identity and (value != self._model_labels.null or self.labels is None):
            return item[0], self._model_labels.number(value)
        raise ValueError(f"item {index} has the label {value!r}, which no item had when the run began")


def _build_label_map(
    values: set[Any], class_names: list[str] | None, config: TrainConfig, model: Model
) -> dict[Any, int]:
    known, is_numeric = model.labels, all(isinstance(value, int) for value in values)
    if is_numeric and class_names and max(values) < len(class_names):
        has_known_name = not config.starts_anew and any(known.find(class_names[i]) for i in values)
        # Absent classes are kept where possible, so that a subset's labels keep their numbers.
        indices = sorted(
            values if has_known_name or len(class_names) > known.count else range(len(class_names))
        )
        return dict(zip(indices, fit_labels(config, model, [class_names[i] for i in indices]), strict=True))
    # Integers are names only for a model that has all of them as names, from a run on such data.
    by_name = not is_numeric or all(known.find(str(value)) for value in values)
    # A data set that yields the null label does its own dropout, unless that number is one of its classes.
    has_null_class = is_numeric and (by_name or values == set(range(1, known.count + 1)))
    label_map = {known.null: known.null} if known.null in values and not has_null_class else {}
    if classes := sorted(values - label_map.keys(), key=None if is_numeric else str):
        label_map |= zip(classes, fit_labels(config, model, [*map(str, classes)], by_name), strict=True)
    return label_map


def _get_declared_labels(data: Any) -> list[Any] | None:
    """Return the labels without reading an image, if `data` lists them as torchvision's data sets do."""
    if type(data) is Subset:
        labels = _get_declared_labels(data.dataset)
        return labels and [labels[index] for index in data.indices]
    if type(data) is ConcatDataset:
        parts = [_get_declared_labels(part) for part in data.datasets]
        return [label for part in parts if part for label in part] if all(parts) else None
    targets = getattr(data, "targets", None)
    labels = targets.tolist() if targets is not None and hasattr(targets, "tolist") else targets
    if not isinstance(labels, list | tuple) or len(labels) != len(data) or _transforms_labels(data):
        return None
    return list(labels) if all(type(label) is int and label >= 0 for label in labels) else None


def _get_class_names(data: Any) -> list[str] | None:
    if type(data) is Subset:
        return _get_class_names(data.dataset)
    if type(data) is ConcatDataset:
        first, *others = map(_get_class_names, data.datasets)
        return first if all(names == first for names in others) else None
    names = getattr(data, "classes", None)
    if not isinstance(names, list | tuple) or _transforms_labels(data):
        return None
    return list(names) if all(isinstance(name, str) for name in names) else None


def _transforms_labels(data: Any) -> bool:
    return getattr(data, "target_transform", None) is not None


def _matches_items(labels: Sequence[Any], data: Any) -> bool:
    indices = range(0, len(data), max(1, len(data) // _PROBE_COUNT))
    return all(_read_label(data, index) in (labels[index], None) for index in indices)


def _read_label(data: Any, index: int) -> Label | None:
    try:
        item = data[index]
    except OSError:  # an unreadable image, which the trainer reports and skips
        return None
    return _validate_label(get_condition(item), index)


def _validate_label(value: Any, index: int) -> Label:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(
        f"item {index} of the data has the label {value!r:.80}: a label is a class name or an integer from 0"
    )
