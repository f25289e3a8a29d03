"""What a run shows: the progress bar, TensorBoard logs, sample grids, and its smoothness and quality."""

import contextlib
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from isofast.diffusion import noise, sample
from isofast.graphs import with_room
from isofast.io.console import report
from isofast.io.files import Writer
from isofast.io.pictures import sheet
from isofast.metrics.report import verdicts
from isofast.training._batches import Batch
from isofast.training._examples import told
from isofast.training._judge import Judge
from isofast.training._setup import resolve_precision
from isofast.training._step import STATISTICS, Trainer

_COMPILING_STEPS = 2  # by which both counts of active samples have usually come up


class Monitor(contextlib.ExitStack):
    """The view from rank 0. Statistics stay on the device until they are logged.

    `shown` holds the prompts or labels of the sample grids.
    """

    def __init__(
        self,
        trainer: Trainer,
        folder: Path | None,
        start: int,
        steps: int,
        images_per_step: int,
        shown: Sequence[Any] | None = None,
        judge: Judge | None = None,
    ) -> None:
        super().__init__()
        self.trainer, self.config, self.folder = trainer, trainer.config, folder
        self.steps, self.images_per_step, self.shown = steps, images_per_step, shown
        self.judge = judge
        self.bar = self.enter_context(
            tqdm(desc="train", initial=start, total=steps, unit="step", disable=not self.config.progress)
        )
        if trainer.device.type == "cuda":
            self.bar.set_postfix_str("the first steps compile GPU kernels, which can take a minute")
        self.writer = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard reads its files in the order of their names, which hold the time in whole seconds.
            if any(folder.glob(f"logs/events.out.tfevents.{int(time.time())}.*")):
                time.sleep(1 - time.time() % 1)
            # purge_step hides what an interrupted run logged after its last checkpoint.
            self.writer = self.enter_context(SummaryWriter(str(folder / "logs"), purge_step=start + 1))
            options = json.dumps(self.config.stored(), indent=2)
            self.writer.add_text("config", "    " + options.replace("\n", "\n    "), start)  # as a code block
        self._rows: list[Tensor] = []
        self._logged = False
        self._since = time.perf_counter()
        self._ratio_due, self._ratio = self.config.ratio_every > 0, math.nan

    def before_step(self, index: int, batch: Batch) -> None:
        """Measure the gradient ratio, when it is due, on the next batch with an active sample."""
        if (self.writer is None and not self.config.progress) or self.trainer.regularizer is None:
            return
        self._ratio_due |= due(index, self.config.ratio_every)
        # Until the weights have moved from their teacher's, the denoising loss has no gradient.
        if self.trainer.objective.teacher is not None and index < min(self.config.log_every, self.steps // 2):
            return
        if not self._ratio_due:
            return
        try:
            ratio = self.trainer.gradient_ratio(index, batch)
        except torch.OutOfMemoryError:  # it keeps the activations for a second backward pass
            report("Not enough memory to measure the gradient ratio; --ratio-every 0 stops the attempts.")
            ratio = math.nan
        except Exception as error:  # as for evaluation and sample grids: a diagnostic must not end the run
            report(f"No gradient ratio at step {index + 1}: {error}")
            ratio = math.nan
        if ratio is not None:
            self._ratio_due, self._ratio = False, ratio
            self._write({"gradient/ratio": ratio}, index + 1)

    def after_step(self, done: int, statistics: Tensor, lr: float) -> None:
        self._rows.append(statistics)
        self.bar.update()
        if len(self._rows) == _COMPILING_STEPS and not self._logged:
            self.bar.set_postfix_str("")
        if due(done, self.config.log_every, self.steps):
            self._log(done, lr)
        if (
            self.folder is not None
            and self.config.sample_every
            and due(done, self.config.sample_every, self.steps)
        ):
            self._sample(done, self.folder / "samples")
        if self.judge is not None and due(done, self.judge.every, self.steps):
            self._evaluate(done, self.judge)

    def _evaluate(self, done: int, judge: Judge) -> None:
        began, precision = time.perf_counter(), resolve_precision(self.config.precision, self.trainer.device)
        try:
            scores = with_room(lambda: judge.scores(self.trainer.averaged(), precision))
            summary = " ".join(verdicts(scores, judge.baseline)) if judge.baseline else None
        except Exception as error:
            report(f"No smoothness and quality at step {done}: {error}")
        else:
            for step, found in ((0, judge.baseline if done <= judge.every else None), (done, scores)):
                self._write({f"held_out/{name}": float(score) for name, score in (found or {}).items()}, step)
            if summary and self.config.progress:
                report(f"Step {done}, against the starting model. {summary}")
        self._since += time.perf_counter() - began

    def _log(self, done: int, lr: float) -> None:
        rows = with_room(torch.stack, self._rows).cpu()
        now = time.perf_counter()
        applied = rows[rows[:, -1].isfinite()]
        values = dict(zip(STATISTICS, applied.nanmean(0).tolist(), strict=True))
        values |= {
            "images_per_second": len(rows) * self.images_per_step / (now - self._since),
            "learning_rate": lr,
            "skipped_steps": done - int(self.trainer.update.applied),
        }
        if self.trainer.update.scaled:
            values["loss_scale"] = float(self.trainer.update.scale)
        elif len(applied) < len(rows):
            report(f"Skipped {len(rows) - len(applied)} non-finite steps before step {done}.")
        if done == self.steps and values["skipped_steps"]:
            report(f"{values['skipped_steps']} of the {done} steps were not finite and changed no weight.")
        self._write(values, done)
        losses = {name: values[f"loss/{name}"] for name in ("denoising", "regularizer")}
        losses["gradient ratio"] = self._ratio
        self.bar.set_postfix(
            {name: value for name, value in losses.items() if math.isfinite(value)}, refresh=False
        )
        self._rows, self._since, self._logged = [], now, True

    def _write(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            if self.writer is not None and math.isfinite(value):
                self.writer.add_scalar(name, value, step)

    def _sample(self, done: int, folder: Path) -> None:
        assert self.writer is not None
        began = time.perf_counter()
        try:
            picture = sheet(with_room(self._images), f"Averaged weights after step {done}")
            with Writer().file(folder / f"step-{done:09d}.png") as path:
                picture.save(path)
            self.writer.add_image("samples", np.asarray(picture), done, dataformats="HWC")
        except Exception as error:
            report(f"No sample grid at step {done}: {error}")
        self._since += time.perf_counter() - began

    def _images(self) -> Tensor:
        model = told(self.trainer.averaged(), self.config, self.shown, range(16))
        with self.trainer.autocast():
            return sample(model, noise(model, 16, self.config.seed), batch_size=self.config.batch_size).cpu()


def due(step: int, every: int, last: int | None = None) -> bool:
    return step == last or (every > 0 and step % every == 0)
