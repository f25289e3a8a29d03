"""Stopping between two steps, on every rank at once, so that there is a state to save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interruption(contextlib.ExitStack):
    """While entered, Ctrl-C, SIGTERM and SIGHUP set `reason`, to be raised once the run is saved."""

    def __init__(self, distributed: bool) -> None:
        super().__init__()
        self.reason: BaseException | None = None
        self._group: Any = dist.new_group(backend="gloo") if distributed else None  # NCCL waits for the GPU

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in SIGNALS[:-1] if nohup else SIGNALS:
                previous = signal.signal(number, self._on_signal)
                self.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        return self

    @contextlib.contextmanager
    def on_error(self) -> Iterator[None]:
        """Around work beside the training, such as logging: its failure stops the run as a signal does."""
        try:
            yield
        except Exception as error:
            self.reason = self.reason or error

    def agreed(self) -> bool:
        """Whether any rank has a reason to stop. All ranks must call this together."""
        if self._group is None:
            return self.reason is not None
        votes = torch.tensor(int(self.reason is not None))
        dist.all_reduce(votes, group=self._group)
        if votes and self.reason is None:
            self.reason = InterruptedError("another process stopped the run")
        return bool(votes)

    def _on_signal(self, number: int, _frame: Any) -> None:
        # Launchers pass a signal on to their ranks, so there a second one is no sign of impatience.
        if number == signal.SIGINT and isinstance(self.reason, KeyboardInterrupt) and self._group is None:
            raise KeyboardInterrupt
        self.reason = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
