"""Runs a metric over its inputs a batch at a time, on one process or shared between several."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from isofast._torch import set_ieee_precision
from isofast.diffusion import Model, check_batch, evaluating, noise
from isofast.io.images import as_image, check_range
from isofast.io.unreadable import ImageReader


@dataclass(frozen=True)
class Noise:
    """Stands for `noise(model, count, seed, start)`, but draws each slice when it is asked for."""

    model: Model
    count: int
    seed: int = 0
    start: int = 0

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> Tensor:
        span = range(self.count)[rows]
        return noise(self.model, len(span), self.seed, self.start + span.start)


Inputs = Tensor | Noise


class Options(TypedDict, total=False):
    """The keywords that every metric takes. None of them changes the result beyond rounding."""

    batch_size: int
    process_group: Any  # given: all its ranks make the same call, share the work and get the same result
    progress: bool


def batches(
    count: int, title: str, batch_size: int = 16, process_group: Any = None, progress: bool = False
) -> Iterator[slice]:
    """This rank's share of `range(count)`. The shares are consecutive."""
    at_least(1, batch_size=batch_size, **{f"the number of samples for {title}": count})
    rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
    first, last = count * rank // ranks, count * (rank + 1) // ranks
    with tqdm(total=last - first, desc=title, leave=False, disable=not progress or rank > 0) as bar:
        for start in range(first, last, batch_size):
            stop = min(start + batch_size, last)
            yield slice(start, stop)
            bar.update(stop - start)


def per_sample(measure: Callable[[slice], Tensor], count: int, title: str, options: Options) -> Tensor:
    """The rows that `measure` gives for every batch on every rank, in order, in float64 on the CPU."""
    with torch.inference_mode(False), torch.no_grad():  # inference mode would drop every derivative
        parts = [measure(rows).detach().cpu().double() for rows in batches(count, title, **options)]
    if (group := options.get("process_group")) is not None:
        shares: list[Any] = [None] * group.size()
        dist.all_gather_object(shares, parts, group)
        parts = [part for share in shares for part in share]
    return finite(torch.cat(parts), title)


def finite(values: Tensor, title: str) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError(f"{title} met values that are not finite: check the inputs and the weights")
    return values


def at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")


def same_length(start: Inputs, end: Inputs) -> int:
    if len(start) != len(end):
        raise ValueError(f"start and end must pair up, but hold {len(start)} and {len(end)} latents")
    return len(start)


def take_latents(model: Model, latents: Inputs, rows: slice) -> Tensor:
    x = latents[rows]
    check_batch(x, "latents", model.latent_shape)
    return x.detach().to(model.device, model.dtype, copy=x.is_inference())


def take_images(images: Any, rows: slice, reader: ImageReader | None = None) -> Tensor:
    """A batch from a tensor or a data set of images. One `reader` for all batches counts the unreadable."""
    if isinstance(images, Tensor):
        batch = as_image(images[rows])
    elif not len(batch := (reader or ImageReader(images)).stack(range(rows.start, rows.stop))):
        return batch
    if batch.dim() != 4:
        raise ValueError(f"images must have shape (count, channels, height, width), not {tuple(batch.shape)}")
    check_range(batch, 1.001)
    return batch


def readable(rows: slice, reader: ImageReader) -> list[int]:
    """The numbers of the images that `take_images` gave for these rows."""
    return [number for number in range(rows.start, rows.stop) if number not in reader.faults]


def for_rows(model: Model, rows: slice, copies: int = 1) -> Model:
    """The model with the prompts or labels of these samples, each for `copies` samples in a row."""
    return model.at([number for number in range(rows.start, rows.stop) for _ in range(copies)])


def device_of(network: Any, default: torch.device) -> torch.device:
    """Where a network's weights are. A plain function takes its input where it already is."""
    weights = network.parameters() if isinstance(network, torch.nn.Module) else ()
    return next((weight.device for weight in weights), default)


def without_dropout(network: Any) -> contextlib.AbstractContextManager[None]:
    return evaluating(network) if isinstance(network, torch.nn.Module) else contextlib.nullcontext()


@contextlib.contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, whose mantissa is that of fp16. cuDNN uses TF32 unless told not to."""
    with _IEEE_PRECISION.enable(), torch.autocast(device.type, enabled=False):
        yield


class _IeeePrecision:
    """The settings belong to the process, so the last of several overlapping calls restores them."""

    def __init__(self) -> None:
        self._lock, self._call_count = threading.Lock(), 0
        self._restore: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def enable(self) -> Iterator[None]:
        with self._lock:
            if not self._call_count:
                self._restore = set_ieee_precision()
            self._call_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._call_count -= 1
                if not self._call_count:
                    self._restore()


_IEEE_PRECISION = _IeeePrecision()
