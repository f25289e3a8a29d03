"""A run's folder. Whenever the process dies, each file in it is either whole and old or whole and new."""

import contextlib
import errno
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from isofast import __version__
from isofast.io import runs
from isofast.io.files import STAGING, Writer, expand, read_json_object, write_json
from isofast.io.runs import RUN_CONFIG, checkpoint_path, checkpoints
from isofast.io.weights import Weights, read_checkpoint, write_checkpoint
from isofast.training._config import PLACES, TrainConfig

DIVERGED = "diverged.txt"  # holds the cause, until the run saves its next checkpoint
REMEDIES = ("lr", "lambda_iso", "precision")  # which a diverged run may change


class Output:
    """`facts` is whatever else, besides the options, must stay the same when the run resumes.

    `comparable_checksums` replace those of `facts` in that comparison, if the run's precision has changed.
    """

    def __init__(
        self, config: TrainConfig, facts: dict[str, Any], comparable_checksums: dict[str, Any] | None = None
    ) -> None:
        assert config.output
        self.comparable_checksums = comparable_checksums or {}
        self.config, self.facts = config.anchored(), facts
        self.folder = expand(config.output)
        predated = runs.predated_options(self.folder) if config.resume else {}
        self.predated = {name: old for name, old in predated.items() if getattr(config, name, None) == old}
        self.settings = json.loads(json.dumps(self.config.binding() | facts))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Refuse a folder that holds anything but the run to resume, and keep other trainers out of it."""
        check_output(self.config)
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / ".lock", "a") as lock:
            try:  # the lock ends with the process, and loader workers get no share of it
                os.lockf(lock.fileno(), os.F_TLOCK, 0)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # some cluster file systems have no locks
                    raise OSError(f"another process is training in {self.folder}") from error
            check_output(self.config)  # another run may have ended just before the lock was taken
            for leftover in [*self.folder.glob(f"{STAGING}*"), *self.folder.glob(f"*/{STAGING}*")]:
                shutil.rmtree(leftover)  # of a save that was killed
            yield

    def save_config(self, steps: int, exported: bool = False) -> None:
        """`exported` says that the model in the folder is that of the last of the `steps`."""
        record: dict[str, Any] = {
            "options": self.config.stored(),
            "isofast": __version__,
            "torch": torch.__version__,
        }
        record |= {
            "total_steps": steps,
            "exported_step": steps if exported else None,
            "predated": self.predated,
        }
        with Writer().file(self.folder / RUN_CONFIG) as path:
            write_json(path, record | self.facts)

    def save_checkpoint(self, step: int, state: Weights) -> None:
        write_checkpoint(checkpoint_path(self.folder, step), state, step=step, settings=self.settings)
        (self.folder / DIVERGED).unlink(missing_ok=True)

    def prune(self, applied: int | None = None) -> None:
        """Remove old checkpoints. Given the count of updates, keep one that has led to a finite step."""
        found = checkpoints(self.folder)
        if old := found[: -self.config.keep_checkpoints]:
            proven = (path for path in reversed(found) if applied is not None and _applied(path) < applied)
            for path in set(old) - {next(proven, None)}:
                path.unlink()

    def roll_back(self, cause: str, start: int, applied: int) -> str:
        """Drop this launch's checkpoints of the weights that failed, and say how to go on."""
        for path in checkpoints(self.folder):
            if path > checkpoint_path(self.folder, start) and _applied(path) == applied:
                path.unlink()
        with Writer().file(self.folder / DIVERGED) as note:
            note.write_text(cause + "\n", encoding="utf-8")
        if found := checkpoints(self.folder):
            return f"The last healthy checkpoint is {found[-1]}: --resume with a lower --lr continues from it"
        return "There is no checkpoint from before: --resume with a lower --lr starts again"

    def restore(self, state: Weights) -> int:
        """Copy the latest checkpoint into `state` and return its step; 0 if there is none."""
        if not (found := checkpoints(self.folder)):
            return 0
        header, saved = read_checkpoint(found[-1])
        self._check({"architecture": self._exported_architecture()} | header.settings)
        for name in sorted({*state, *(name for name in saved if name.startswith("unet."))}):
            if name.startswith(("regularizer.", "fp16.")) and name not in saved:
                continue  # turned on since, with --allow-changes
            if name not in saved or name not in state or saved[name].shape != state[name].shape:
                raise ValueError(f"{found[-1]} is of another architecture: {name} does not match")
            state[name].copy_(saved[name])
        return header.step

    def _exported_architecture(self) -> dict[str, Any]:
        """All that a run of release 0.1.0 recorded of its model's configs."""
        found = {}
        for part, name in {"unet": "config.json", "scheduler": "scheduler_config.json"}.items():
            with contextlib.suppress(OSError, ValueError):
                found[part] = read_json_object(self.folder / part / name, finite=False)
        return found

    def _check(self, before: dict[str, Any]) -> None:
        free: tuple[str, ...] = REMEDIES if (self.folder / DIVERGED).exists() else ()
        settings = self.settings | self.comparable_checksums
        changes = list(_changes(before, {key: value for key, value in settings.items() if key not in free}))
        if changes and not self.config.allow_changes:
            raise ValueError(
                f"the run in {self.folder} would change: {'; '.join(changes)}. "
                "Add --allow-changes if you mean it"
            )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Only the entries of both are compared: a newer diffusers adds some to every config."""
    for key in (key for key in now if key in before):
        old, new = before[key], now[key]
        if isinstance(old, dict) and isinstance(new, dict):
            yield from (
                change if key == "architecture" else f"{key}'s {change}" for change in _changes(old, new)
            )
        elif old != new and not (key in PLACES and old and new and _same_place(old, new)):
            yield f"{key} from {str(old)[:200]} to {str(new)[:200]}"


def _same_place(first: str, second: str) -> bool:
    return expand(first).resolve() == expand(second).resolve()


def _applied(checkpoint: Path) -> float:
    """How many updates its weights have had. Infinite for a damaged file, so that nothing relies on it."""
    try:
        with safe_open(checkpoint, "pt") as file:
            return int(file.get_tensor("applied"))
    except SafetensorError:
        return math.inf


def check_output(config: TrainConfig) -> None:
    """Raise if training in `config.output` would overwrite something."""
    assert config.output
    folder = expand(config.output)
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    names = {name for name in names - {".lock", ".DS_Store"} if not name.startswith(STAGING)}
    if not names:
        return
    if not runs.is_run(folder):
        raise FileExistsError(f"{folder} is not empty and holds no run: choose a new or empty folder")
    saved_nothing = names <= {RUN_CONFIG, DIVERGED, "logs", "checkpoints"} and not checkpoints(folder)
    if not config.resume and not saved_nothing:
        raise FileExistsError(
            f"{folder} already holds a run: add --resume to continue it, or choose another folder"
        )
    if runs.has_export(folder) and not checkpoints(folder):
        raise FileExistsError(
            f"{folder} has a trained model but no checkpoint: give it as --model to a new run"
        )
