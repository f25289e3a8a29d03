"""Linear separability: how much of each attribute a hyperplane in the latent space leaves unexplained."""

import math
import warnings
from collections.abc import Callable
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from isofast.diffusion import Model, plain, sample
from isofast.metrics._score import Score
from isofast.metrics._stream import (
    Inputs,
    Options,
    at_least,
    device_of,
    per_sample,
    take_latents,
    without_dropout,
)
from isofast.metrics._weights import extra

FOLDS = 3
MAX_ENTRIES = 2**29  # of the matrix that the SVMs are fitted on


def linear_separability(
    model: Model,
    latents: Inputs,
    classifier: Callable[[Tensor], Tensor],
    steps: int = 20,
    *,
    precision: str = "fp32",
    side: int | None = None,
    **options: Unpack[Options],
) -> Score:
    """2^Σ H(label | SVM's prediction) over the attributes; 1 when hyperplanes separate all of them.

    `classifier` maps images in [-1, 1] to one logit for each binary attribute, positive when it is
    present. `score["LS at chance"]` is the value for latents that say nothing about the labels.

    It takes at least as many latents as each has numbers. With `side`, the SVMs see the latents averaged down
    to `side` by `side` positions, so fewer are enough.
    """
    extra("sklearn")
    check_size(len(latents), model.latent_shape, side)

    def measure(rows: slice) -> Tensor:
        x = take_latents(model, latents, rows)
        images = sample(model, x, steps, eta=0, start=rows.start, batch_size=len(x), precision=precision)
        return classify(classifier, images)

    logits = per_sample(measure, len(latents), "LS", options)
    points = _coordinates(latents, side)
    # For each sample: its share of the entropies, given the SVM and given nothing, and their influence.
    shares = torch.zeros(2, len(points), dtype=torch.float64)
    influence, scored = torch.zeros_like(shares), 0
    for attribute in logits.T:
        if (kept := _confident_half(attribute)) is None:
            continue
        labels = (attribute[kept] > 0).long()
        guesses = _held_out_predictions(points[kept], labels), torch.zeros_like(labels)
        bits = torch.stack([_surprise(labels, guess) for guess in guesses])
        shares[:, kept] += bits / len(kept)
        influence[:, kept] += (bits - bits.mean(1, keepdim=True)) * len(points) / len(kept)
        scored += 1
    if not scored:
        raise ValueError(
            f"no attribute is present in {2 * FOLDS} samples and absent from {2 * FOLDS}: "
            "use more latents, and check that the classifier returns logits, not probabilities"
        )

    settings = {
        "samples": len(points),
        "steps": steps,
        "precision": precision,
        "attributes": f"{scored} of {logits.shape[1]}",
    }
    if side:
        settings["latents averaged to side"] = side
    stand_in = getattr(classifier, "stand_in", None)

    def score(name: str, row: int, *others: Score) -> Score:
        value = 2 ** float(shares[row].sum())
        scaled = influence[row] * math.log(2) * value
        return Score(name, value, scaled, logits, settings, stand_in, others=others)

    return score("LS", 0, score("LS at chance", 1))


def classify(classifier: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    with torch.no_grad(), without_dropout(classifier):
        logits = classifier(images.to(device_of(classifier, images.device)))
    if not isinstance(logits, Tensor) or logits.dim() not in (1, 2) or len(logits) != len(images):
        raise ValueError("the classifier must return a tensor of logits, of shape (images, attributes)")
    return logits.reshape(len(images), -1)


def check_size(count: int, shape: tuple[int, int, int], side: int | None = None) -> None:
    """With fewer points than dimensions, held-out points are near chance even for an exact hyperplane."""
    at_least(4 * FOLDS, **{"the number of latents for LS": count})
    if side is not None and not 1 <= side <= min(shape[1:]):
        raise ValueError(f"side must be between 1 and the latents' {min(shape[1:])}, not {side}")
    size = math.prod(shape) if side is None else shape[0] * side**2
    if count < size:
        more = f"use at least {size:,} latents, or " if size**2 <= MAX_ENTRIES else ""
        raise ValueError(
            f"{count:,} latents cannot place a hyperplane among {size:,} numbers, so LS would stay near "
            f"chance: {more}average them down to a side (--ls-side) "
            f"of {math.isqrt(count // shape[0])} or less"
        )
    if count * size > MAX_ENTRIES:
        raise ValueError(f"LS takes at most {MAX_ENTRIES:,} numbers, not {count:,} latents of {size:,}")


def _confident_half(logits: Tensor) -> Tensor | None:
    """The more confident half of each label. Over both at once, a rare attribute would lose positives."""
    order = logits.abs().argsort(descending=True, stable=True)
    sides = order[logits[order] > 0], order[logits[order] <= 0]
    if min(map(len, sides)) < 2 * FOLDS:
        return None
    return torch.cat([side[: len(side) // 2] for side in sides]).sort().values


def _held_out_predictions(points: Tensor, labels: Tensor) -> Tensor:
    """With few points almost any labelling separates, so no SVM predicts a point it has seen."""
    svm = extra("sklearn.svm").LinearSVC(dual="auto", random_state=0)
    predict = extra("sklearn.model_selection").cross_val_predict
    with warnings.catch_warnings(action="ignore", category=extra("sklearn.exceptions").ConvergenceWarning):
        return torch.from_numpy(predict(svm, points.numpy(), labels.numpy(), cv=FOLDS))


def _surprise(labels: Tensor, guesses: Tensor) -> Tensor:
    """−log₂ p(label | guess) for each point. Its mean is the conditional entropy."""
    table = torch.bincount(2 * guesses + labels, minlength=4).view(2, 2).double()
    return (table.sum(1)[guesses] / table[guesses, labels]).log2()


def _coordinates(latents: Inputs, side: int | None) -> Tensor:
    """A row for each latent. Averages get the latents' variance back, since it sets the SVM's margin."""
    rows = []
    for start in range(0, len(latents), 256):
        x = plain(latents[start : start + 256]).detach()
        if side:
            x = F.adaptive_avg_pool2d(x, side) * math.sqrt(x.shape[2] * x.shape[3]) / side
        rows.append(x.flatten(1).cpu().double())
    return torch.cat(rows)
