"""Selects a launch configuration by timing a few candidates on the user's GPU. docs/tuning.md has the rules.

`triton.autotune` times one kernel at a time, has no overall budget, and would run inside a graph capture.
"""

import contextlib
import functools
import hashlib
import os
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from isofast._torch import is_traced, sleep_on_device
from isofast.io.console import forgiving_stderr, report

# No compilation starts after this many seconds of tuning, so that the last one ends within a minute.
BUDGET_SECONDS = 45.0
_MIN_SECONDS = 15e-6  # a shorter launch is mostly latency, so a compilation would gain nothing
_MIN_SPEEDUP = 1.03  # of a candidate over the default; less is noise
_ROUND_COUNT = 5
_SLEEP_CYCLES = 1_000_000  # about 0.5 ms


class _Budget:
    """The time that this process has spent on tuning."""

    def __init__(self) -> None:
        self.spent_seconds, self.is_announced = 0.0, False

    def is_exhausted(self) -> bool:
        return self.spent_seconds >= BUDGET_SECONDS

    def charge[Value](self, function: Callable[..., Value], *args: Any) -> Value:
        """Call `function`, and count its duration once even if it tunes other kernels."""
        if not self.is_announced:
            self.is_announced = True
            with forgiving_stderr():
                report(
                    "isofast: tuning kernels for this GPU, for at most a minute. The results are cached on "
                    "disk. Set ISOFAST_AUTOTUNE=0 to use the fixed configurations."
                )
        offset = self.spent_seconds - time.perf_counter()
        try:
            return function(*args)
        finally:
            self.spent_seconds = max(self.spent_seconds, offset + time.perf_counter())


_budget = _Budget()


def is_enabled() -> bool:
    """False selects the fixed configurations, with which results repeat from run to run."""
    value = os.environ.get("ISOFAST_AUTOTUNE") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"ISOFAST_AUTOTUNE must be 0 or 1; got {value!r}")
    return value == "1" and not torch.are_deterministic_algorithms_enabled()


def measure_device_seconds(launch: Callable[[], Any]) -> float:
    """The GPU time of `launch`. It is queued behind a delay, so that the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    sleep_on_device(_SLEEP_CYCLES)
    start.record()
    launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _get_device_name(device: torch.device) -> str | None:
    """None for Triton's interpreter. The multiprocessor count tells a MIG slice from the whole GPU."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.multi_processor_count} multiprocessors"


def _can_synchronize() -> bool:
    return not (torch.compiler.is_compiling() or is_traced() or torch.cuda.is_current_stream_capturing())


class Tuner[Config]:
    """The configurations of one operation.

    Args:
        list_candidates: Maps the items of a key to a few configurations. The first is the fixed default, and
            `repr` identifies each one on disk.
        source_directory: The directory of the operation's Python files. An edit invalidates stored choices.
        measure_seconds: Times one call of its argument.
    """

    def __init__(
        self,
        list_candidates: Callable[..., Sequence[Config]],
        source_directory: Path,
        measure_seconds: Callable[[Callable[[], Any]], float] = measure_device_seconds,
    ) -> None:
        self.list_candidates = functools.cache(list_candidates)
        self.source_directory, self.measure_seconds = source_directory, measure_seconds
        self._choices: dict[Hashable, Config] = {}

    def select(
        self, device: torch.device, key: tuple[Any, ...], launch: Callable[..., Any], *args: Any
    ) -> Config:
        """The configuration for `key`, which holds the flags and the bucketed sizes that affect speed.

        The first call for a key may run `launch(config, *args)` many times. So `launch` must overwrite its
        outputs: it may neither add to them nor modify its inputs.
        """
        if not is_enabled():
            return self.list_candidates(*key)[0]
        choice = self._choices.get((device, key))
        return self._resolve(device, key, launch, args) if choice is None else choice

    def _resolve(
        self, device: torch.device, key: tuple[Any, ...], launch: Callable[..., Any], args: tuple[Any, ...]
    ) -> Config:
        candidates, device_name = self.list_candidates(*key), _get_device_name(device)
        choice: Config | None = candidates[0]
        if len(candidates) > 1 and device_name is not None:
            filename = _compute_digest(repr((device_name, key)).encode())
            if (choice := self._load_choice(filename, candidates)) is None:
                if not _can_synchronize():
                    return candidates[0]
                index, is_final = self._find_fastest(
                    [functools.partial(launch, c, *args) for c in candidates]
                )
                choice = candidates[index]
                if is_final:
                    with contextlib.suppress(OSError):  # a read-only or full disk
                        self._open_cache().put(repr(choice).encode(), filename)
        assert choice is not None
        return self._choices.setdefault((device, key), choice)

    def _find_fastest(self, launches: Sequence[Callable[[], Any]]) -> tuple[int, bool]:
        """The index of the fastest launch, and whether all of them had their chance."""
        from triton import OutOfResources

        if _budget.is_exhausted():
            return 0, False
        timings: dict[int, list[float]] = {}
        is_final = True
        for index, launch in enumerate(launches):
            if _budget.is_exhausted():
                is_final = False
                break
            try:
                if index == 0:
                    launch()  # the caller would compile the default anyway
                    if _budget.charge(self.measure_seconds, launch) < _MIN_SECONDS:
                        return 0, True
                else:
                    _budget.charge(launch)
                timings[index] = []
            except OutOfResources:  # too much shared memory for this GPU
                continue
            except torch.OutOfMemoryError:
                is_final = False
        # The candidates take turns, so that a drifting clock affects them alike.
        for _ in range(_ROUND_COUNT):
            for index, seconds in timings.items():
                seconds.append(_budget.charge(self.measure_seconds, launches[index]))
            if _budget.is_exhausted():
                break
        scores = {i: statistics.median(s) * (_MIN_SPEEDUP if i else 1) for i, s in timings.items()}
        return min(scores, key=scores.__getitem__, default=0), is_final

    def _load_choice(self, filename: str, candidates: Sequence[Config]) -> Config | None:
        """None if the file is missing, unreadable or names no candidate."""
        with contextlib.suppress(OSError):
            if path := self._open_cache().get_file(filename):
                return {repr(c).encode(): c for c in candidates}.get(Path(path).read_bytes())
        return None

    def _open_cache(self) -> Any:
        """A directory in Triton's cache. Each choice is one file, which is replaced atomically."""
        from triton.runtime.cache import get_cache_manager

        return get_cache_manager(self._version_digest)

    @functools.cached_property
    def _version_digest(self) -> str:
        import triton

        paths = *sorted(self.source_directory.glob("*.py")), Path(__file__).with_name("_tiles.py")
        versions = f"{triton.__version__} {torch.__version__}".encode()
        return _compute_digest(b"".join([versions, *map(Path.read_bytes, paths)]))


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
