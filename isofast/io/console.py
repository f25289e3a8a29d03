"""Messages for the user, whose loss must never cost any work."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm


def report(message: str) -> None:
    """A line on standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def forgiving_stderr() -> contextlib.AbstractContextManager[Any]:
    """Within this, writing to standard error cannot fail.

    Ctrl-C on `isofast train 2>&1 | tee log` ends tee first, so the next progress bar meets a broken pipe.
    """
    stream: Any = _Forgiving(sys.stderr)
    return contextlib.redirect_stderr(stream)


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self._stream.flush())

    def _attempt(self, action: Callable[[], Any]) -> None:
        with contextlib.suppress(OSError):  # a closed terminal, or a log on a full disk
            try:
                if self._stream is not None:
                    action()
            except BrokenPipeError:  # for good; and Python's last flush would change the exit status
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
