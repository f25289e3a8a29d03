"""The images, conditions and timesteps of each step, which do not depend on who loads them or when."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from isofast._torch import tree_leaves
from isofast.diffusion import Model
from isofast.io.images import as_image
from isofast.io.unreadable import ImageReader
from isofast.training._config import TrainConfig
from isofast.training._examples import Examples
from isofast.training._objective import get_training_schedule, regularized_rows
from isofast.training._pairs import get_condition
from isofast.training._random import Stream, rng, timesteps
from isofast.training._sizes import SizedCaptions, SizedImages, needs_sizes
from isofast.training._stop import SIGNALS

DROPOUT = 0.1  # of labels and captions, by default


class Batch(NamedTuple):
    images: Tensor  # (accumulation, batch, channels, height, width)
    timesteps: Tensor  # (accumulation, batch) rows of the schedule's table, falling within each pass
    skipped: tuple[str, ...] = ()  # why images were replaced
    # Labels as (accumulation, batch), a flat list of captions with None for none, or `SizedCaptions`.
    conditions: Any = None
    keys: Sequence[int] = ()  # the same for the same image, flipped alike
    shared: Tensor | None = None  # (accumulation,) rows for the regulariser


class Batches(Dataset):
    """Item `step` is one rank's batch, or the error that prevented it.

    The run reads one endless sequence of shuffled epochs, so every batch is full and no image is left out.
    """

    def __init__(
        self, examples: Examples, config: TrainConfig, model: Model, rank: int = 0, world: int = 1
    ) -> None:
        self.examples, self.data, self.config = examples, examples.data, config
        if needs_sizes(config, model, examples.data):
            self.data = SizedImages(examples.data)
        self.num_timesteps, self.takes, self.labels = len(model.schedule.table()), model.takes, model.labels
        self.window = regularized_rows(config, get_training_schedule(config, model))
        self.dropout = (
            DROPOUT * model.can_be_guided if config.condition_dropout is None else config.condition_dropout
        )
        if self.dropout and self.labels and self.labels.null is None:
            raise ValueError(
                "condition_dropout needs a label that stands for none: give the network one more than the "
                "data has classes"
            )
        self.rank, self.world = rank, world
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, step: int) -> Batch | Exception:
        config = self.config
        shape = (config.accumulation, config.batch_size)
        count = shape[0] * shape[1]
        start = (step * self.world + self.rank) * count
        skipped: list[str] = []
        reader = ImageReader(self.data, skipped.append)
        try:
            items = [self._read(position, reader) for position in range(start, start + count)]
            images = torch.stack([as_image(item).to("cpu", torch.float32) for _, item in items])
            conditions = self._conditions(step, items)
        except (OSError, ValueError) as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        # The mirror image of a latent is not the latent of the mirror image, nor a sample of the model's.
        share = 0.5 if config.flip and not self.examples.own else 0
        flip = torch.from_numpy(rng(config.seed, Stream.FLIPS, step, self.rank).random(count) < share)
        images[flip] = images[flip].flip(-1)
        keys = [2 * index + flipped for (index, _), flipped in zip(items, flip.tolist(), strict=True)]
        passes = range(step * shape[0], (step + 1) * shape[0])
        rows = [timesteps(config.seed, i, self.rank, shape[1], self.num_timesteps) for i in passes]
        rows.sort(key=lambda row: -row[0])  # fewer patterns of active counts, so fewer CUDA graphs
        shared = None
        if config.shares_timestep and self.window:  # the same on all ranks, which pool their samples
            draw = rng(config.seed, Stream.WINDOW, step).integers(
                self.window.start, self.window.stop, shape[0]
            )
            shared = torch.from_numpy(draw)
        times = torch.from_numpy(np.stack(rows))
        return Batch(images.unflatten(0, shape), times, tuple(skipped), conditions, keys, shared)

    def _conditions(self, step: int, items: list[tuple[int, Any]]) -> Any:
        if self.takes is None:
            return None
        known = self.examples.conditions
        values = [get_condition(item) if known is None else known[index] for index, item in items]
        kept = rng(self.config.seed, Stream.CONDITIONS, step, self.rank).random(len(items)) >= self.dropout
        if self.takes == "prompt":
            if wrong := [value for value in values if not isinstance(value, str)]:
                raise ValueError(f"this model trains on captions, but the data set gives {wrong[0]!r}")
            captions = [value if keep else None for value, keep in zip(values, kept, strict=True)]
            if isinstance(self.data, SizedImages):
                return SizedCaptions(captions, torch.stack([sizes for _, (_, sizes) in items]))
            return captions
        labels = [
            self.labels.number(value) if keep else self.labels.null
            for value, keep in zip(values, kept, strict=True)
        ]
        return torch.tensor(labels).view(self.config.accumulation, -1)

    def _read(self, position: int, reader: ImageReader) -> tuple[int, Any]:
        size = len(self.data)
        epoch, place = divmod(position, size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, rng(self.config.seed, Stream.ORDER, epoch).permutation(size)
        following = (int(self._order[(place + ahead) % size]) for ahead in range(size))
        return reader.first_item(following)

    def _is_on_a_gpu(self) -> bool:
        try:
            parts = tree_leaves(self.data[0]) if torch.cuda.is_initialized() else []  # a label counts too
            return any(isinstance(part, Tensor) and not part.is_cpu for part in parts)
        except OSError:  # a damaged file, which `_read` reports
            return False

    @contextlib.contextmanager
    def load(self, steps: range, device: torch.device) -> Iterator[Iterator[Batch | Exception]]:
        """The batches of `steps` in order, read ahead by worker processes."""
        workers = self.config.workers
        if workers is None:
            share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = max(1, min(8, share - 1)) if device.type == "cuda" else 0
        if workers and self._is_on_a_gpu():
            workers = 0  # a forked process cannot use CUDA
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context="fork" if workers else None,  # open databases cannot be pickled
        )
        batches: Any = iter(loader)
        try:
            yield _errors_as_items(batches)
        finally:
            if workers:  # Python's own clean-up at exit is a SIGTERM, which they ignore
                batches._shutdown_workers()


def _errors_as_items(batches: Iterator[Batch | Exception]) -> Iterator[Batch | Exception]:
    """Whatever goes wrong with the data, the loop gets to save the run first."""
    try:
        yield from batches
    except Exception as error:
        yield error


def _ignore_stop_signals(_worker: int) -> None:
    # Terminals and job schedulers signal every process. A worker's death would abort the trainer mid-step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
