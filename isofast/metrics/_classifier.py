"""A small classifier, fitted on a labelled data set, for those who have no attribute classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import trange

from isofast.io.images import check_range
from isofast.io.unreadable import ImageReader, first_image
from isofast.metrics._stream import at_least

MAX_ATTRIBUTES = 1000
HELD_OUT = 1000  # at most, and at most a tenth of the data


class Classifier(nn.Module):
    """Images in [-1, 1] to one logit for each attribute. `body` gives the last 128 hidden features."""

    def __init__(self, channels: int, side: int, attributes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for level in range(max(1, ((side - 1) // 4).bit_length())):  # halve the image down to 4 pixels
            width = min(32 << level, 128)
            layers += [nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.GroupNorm(8, width), nn.SiLU()]
            channels = width
        pooled = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, 128), nn.SiLU()]
        self.body = nn.Sequential(*layers, *pooled)
        self.head = nn.Linear(128, attributes)
        self.accuracy = float("nan")

    @property
    def stand_in(self) -> str:
        return f"a small classifier fitted on the data, {self.accuracy:.1%} right on held-out images"

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


def fit_classifier(
    dataset: Any,
    labels: Tensor | None = None,
    steps: int = 1000,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = False,
) -> Classifier:
    """Fit a `Classifier` to a tensor or data set of images. `labels` defaults to `dataset.labels`.

    Labels are class numbers, each class becoming one attribute, or a table with a column for each attribute
    that is positive where it is present.
    """
    at_least(1, steps=steps)
    labels = getattr(dataset, "labels", None) if labels is None else labels
    targets = attribute_table(labels, len(dataset)).to(device)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(dataset), generator=generator)
    held_out, training = order.tensor_split([min(HELD_OUT, len(order) // 10)])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        check_range(example := first_image(dataset))
        channels, *sides = example.shape
        net = Classifier(channels, min(sides), targets.shape[1]).to(device)

    reader = ImageReader(dataset)

    def predict(indices: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the targets of the readable images among `indices`."""
        images = reader.stack(indices.tolist()).to(device, torch.float32)
        wanted = targets[[i for i in indices.tolist() if i not in reader.faults]]
        return net(images) if len(images) else wanted, wanted

    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with torch.enable_grad():
        for _ in trange(steps, desc="classifier", leave=False, disable=not progress):
            batch = training[torch.randint(len(training), (64,), generator=generator)]
            F.binary_cross_entropy_with_logits(*predict(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    net.requires_grad_(False).eval()
    logits, truth = map(torch.cat, zip(*map(predict, held_out.split(64)), strict=True))
    one_of_many = truth.shape[1] > 1 and bool((targets.sum(1) == 1).all())
    right = logits.argmax(1) == truth.argmax(1) if one_of_many else (logits > 0) == truth.bool()
    net.accuracy = float(right.float().mean())
    return net


def attribute_table(labels: Tensor | None, count: int) -> Tensor:
    """Labels as zeros and ones, of shape (count, attributes)."""
    if labels is None:
        raise ValueError("the data set has no labels to fit a classifier on")
    at_least(20, **{"the number of labelled images": count})
    if len(labels) != count or labels.dim() > 2:
        raise ValueError(f"{count} images need as many labels or rows of them, not {tuple(labels.shape)}")
    if labels.dim() == 2:
        return (labels > 0).float()
    classes = labels.unique()
    if not 2 <= len(classes) <= MAX_ATTRIBUTES:
        raise ValueError(
            f"a classifier needs 2 to {MAX_ATTRIBUTES} classes, and the labels hold {len(classes)}"
        )
    # Two classes are one attribute: counting both would square LS.
    return (labels[:, None] == (classes[1:] if len(classes) == 2 else classes)).float()
