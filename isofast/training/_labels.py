"""Fits the classes of a data set to a class-conditional model."""

from collections.abc import Sequence

from isofast.diffusion import Labels, Model, label_rows
from isofast.io.console import report
from isofast.training._config import TrainConfig


def fit_labels(config: TrainConfig, model: Model, classes: Sequence[str], by_name: bool = True) -> list[int]:
    """Return the model's label for each of `classes`, and set `model.labels` to their meaning after training.

    Classes are matched to the model's own names if `by_name`, or else by their names as numbers. If the model
    knows none of them, they take its first labels in their order.
    """
    known: Labels = model.labels
    free = [label for label in range(_count_rows(model)) if label != known.null]
    is_new = config.starts_anew
    count, names = known.count, known.names
    if by_name and not is_new and any(map(known.find, classes)):
        labels = [known.number(name) for name in classes]
    elif all(name.isdecimal() for name in classes) and {*map(int, classes)} <= {*free}:
        labels = [*map(int, classes)]
        count, names = (max(labels) + 1, ()) if is_new else (count, names)
    elif len(classes) > len(free):
        raise ValueError(f"the data has {len(classes)} classes, but the model has room for {len(free)}")
    else:
        labels, count, names = [*range(len(classes))], len(classes), tuple(classes)
        if known.null in labels:
            raise ValueError(
                f"label {known.null} stands for none, so the model cannot take {count} new classes"
            )
        if not is_new:
            report(f"The model knows none of the classes by name, so they take its labels 0 to {count - 1}.")
    reserve_null_label(config, model, labels, Labels(count, known.null, names))
    return labels


def reserve_null_label(config: TrainConfig, model: Model, used_labels: Sequence[int], labels: Labels) -> None:
    """Set `model.labels` to `labels`, with the last embedding as the null label if it is unused."""
    row_count, null = _count_rows(model), labels.null
    is_implied = config.starts_anew or len(set(used_labels)) == row_count - 1
    if null is None and max(used_labels) < row_count - 1 and (config.condition_dropout or is_implied):
        null = None if config.condition_dropout == 0 else row_count - 1
    if null is None and config.condition_dropout is None:
        report(
            "The model has no spare label to stand for none: it trains without dropout, and has no guidance."
        )
    model.labels = Labels(min(labels.count, row_count - (null == row_count - 1)), null, labels.names)
    for label in set(used_labels):
        model.labels.number(label)  # raises now, and not at the first batch with this label


def _count_rows(model: Model) -> int:
    return label_rows(model.unet) or model.labels.count + 1
