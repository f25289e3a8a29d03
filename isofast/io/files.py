"""Reading small files, and the one way in which isofast writes any file."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

STAGING = ".saving-"  # begins the name of a folder of unfinished files
MAX_TEXT_BYTES = 2**28

Name = str | os.PathLike[str]


def expand(name: Name) -> Path:
    """A shell leaves the tilde in `--output=~/x`. `Path.expanduser` would raise on an unknown user."""
    return Path(os.path.expanduser(name))


def digest(parts: Iterable[Any]) -> str:
    """A short hash of a series of byte buffers."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
        state.update(b"\0")
    return state.hexdigest()[:16]


def read_text(path: Path, exact: bool = False) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    Other bytes become U+FFFD, which does no harm in a title or a note. With `exact` they are an error.
    """
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    try:
        text = content.decode(json.detect_encoding(content), errors="strict" if exact else "replace")
        if exact and "\0" in text:
            raise ValueError("it holds a null character")
    except ValueError as error:
        raise ValueError(f"{path} is not Unicode text: save it as UTF-8 ({error})") from error
    return text


def read_json_object(path: Path, finite: bool = True) -> dict[str, Any]:
    """`finite=False` admits NaN and Infinity, which diffusers writes into some configs."""

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    def entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if twice := [key for key, value in pairs if value is not found[key] and value != found[key]]:
            raise ValueError(f"it gives {twice[0]} two values")
        return found

    text = read_text(path)
    try:
        content = json.loads(text, parse_constant=refuse if finite else None, object_pairs_hook=entries)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: Any) -> None:
    """For a path that a `Writer` gave."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class Writer:
    """Files are written in a hidden folder, and take their names once all of them are whole.

    After a failure or a crash each file is the old one or the new one. Without `overwrite`, the writer
    replaces only what it wrote itself, however late another file has appeared.
    """

    def __init__(self, overwrite: bool = True) -> None:
        self.overwrite = overwrite
        self._own: dict[Path, tuple[int, ...] | None] = {}

    def check(self, target: Path, advice: str = "choose another name") -> None:
        """Raise, before any work is done, if `target` could not be written."""
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder")
        if self._is_taken(target):
            raise FileExistsError(f"{target} exists: {advice}")
        with _naming(target):
            nearest = next(folder for folder in target.absolute().parents if os.path.lexists(folder))
            tempfile.TemporaryFile(dir=nearest).close()

    def adopt(self, target: Path) -> None:
        """Allow `target` to be replaced in its present state, as if this writer had written it."""
        self._own[target] = _stamp(target)

    @contextlib.contextmanager
    def file(self, target: Name) -> Iterator[Path]:
        """The path at which to write what becomes `target`."""
        target = expand(target)
        with self._staging(target.parent, target) as staging:
            yield staging / target.name

    def folder(self, target: Name) -> contextlib.AbstractContextManager[Path]:
        """A folder whose files go to the same places in `target`. Other files there stay."""
        return self._staging(expand(target), expand(target))

    @contextlib.contextmanager
    def _staging(self, folder: Path, name: Path) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            with _naming(name):
                folder.mkdir(parents=True, exist_ok=True)
                hidden = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=STAGING, dir=folder)))
                staging = hidden / hidden.name.replace(STAGING, "kept-")
                staging.mkdir()
                yield staging
                taken = self._publish(staging, folder)
                kept = taken and staging.rename(folder / staging.name)
            if taken:
                raise FileExistsError(
                    f"{taken} appeared meanwhile and was left alone. The result is in {kept}"
                )

    def _publish(self, staging: Path, folder: Path) -> Path | None:
        """Move the files into place, or return the name that somebody else has taken."""
        # The top level goes last: without its index, an interrupted first save does not look like a model.
        files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: (-len(file.parts), file))
        targets = [folder / file.relative_to(staging) for file in files]
        for file in files:
            with contextlib.suppress(OSError):  # some file systems have no modes
                file.chmod(staging.stat().st_mode & 0o666)  # the user's umask; safetensors sets 0600
            _sync(file)
        if taken := next(filter(self._is_taken, targets), None):
            return taken
        for file, target in zip(files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            if self.overwrite or target in self._own:
                os.replace(file, target)
            elif not _move_to_new(file, target):
                return target
            if not self.overwrite:
                self._own[target] = _stamp(target)
        for changed in {folder, *(target.parent for target in targets)}:
            _sync(changed)
        return None

    def _is_taken(self, target: Path) -> bool:
        return not self.overwrite and _stamp(target) not in (None, self._own.get(target))


@contextlib.contextmanager
def _naming(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error


def _move_to_new(file: Path, target: Path) -> bool:
    """Take a name in one step, unless it exists."""
    try:
        try:
            os.link(file, target)
        except OSError:  # no hard links here, as on exFAT; or the name exists, which `touch` finds too
            target.touch(exist_ok=False)
            os.replace(file, target)
    except FileExistsError:
        return False
    return True


def _stamp(path: Path) -> tuple[int, ...] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
