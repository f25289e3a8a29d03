"""The files at the top of a sweep's directory. A sweep replaces only files that a sweep wrote."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from isofast import __version__
from isofast.io.files import Writer, digest, read_json_object, write_json

PLAN = "sweep.json"  # the weights, and the digests of the result files
PLOT = "sweep.png"
RESULT_FILES = ("results.json", "results.md", PLOT)


def read_plan(directory: Path) -> dict[str, Any]:
    """Return the content of `PLAN`, or an empty dict if it is absent or no sweep wrote it."""
    plan = _read_json(directory / PLAN)
    weights = plan.get("weights")
    if not isinstance(weights, list) or not all(type(weight) in (int, float) for weight in weights):
        return {}
    is_current = plan.keys() == {"isofast", "weights", "files"} and isinstance(plan["files"], dict)
    is_from_release_0_3 = plan.keys() == {"weights"} and (directory / "none").is_dir()
    return plan if is_current or is_from_release_0_3 else {}


class SweepFiles:
    """Writes the plan and the results. The constructor raises if that would replace another file."""

    def __init__(self, directory: Path, weights: Sequence[float], resume: bool) -> None:
        self._directory, self._weights, self._writer = (
            directory,
            sorted(set(weights)),
            Writer(overwrite=False),
        )
        plan = read_plan(directory)
        self._digests: dict[str, list[str]] = {}
        if plan:
            self._writer.adopt(directory / PLAN)
        for name in (PLAN, *RESULT_FILES):
            advice = "no sweep wrote this version of it, so move it or choose another --output"
            if name != PLAN and (path := directory / name).is_file() and _is_sweep_result(path, plan):
                advice = "add --resume to continue the sweep, or choose another --output"
                if resume:
                    self._writer.adopt(path)
                    self._digests[name] = [_compute_digest(path)]
            self._writer.check(directory / name, advice)

    def write_plan(self) -> None:
        with self._writer.file(self._directory / PLAN) as path:
            write_json(path, {"isofast": __version__, "weights": self._weights, "files": self._digests})

    @contextlib.contextmanager
    def stage_results(self) -> Iterator[Path]:
        """Yield a directory whose files then replace the results."""
        with self._writer.folder(self._directory) as staging:
            yield staging
            # The plan lists both versions before any is replaced, so it is valid after a crash at any point.
            for path in staging.iterdir():
                self._digests[path.name] = [*self._digests.get(path.name, [])[-1:], _compute_digest(path)]
            with contextlib.suppress(FileExistsError):  # the results are still published
                self.write_plan()


def _is_sweep_result(path: Path, plan: dict[str, Any]) -> bool:
    if "files" in plan:
        return _compute_digest(path) in plan["files"].get(path.name, [])
    # Release 0.3.0 recorded no digests, so its files are recognized by their content.
    training = _read_json(path.with_name("results.json")).get("training")
    if not isinstance(training, dict) or not isinstance(training.get("lambda_iso"), list):
        return False
    signature = {"results.md": b"| no regulariser", PLOT: b"Matplotlib"}.get(path.name, b"")
    with path.open("rb") as file:
        return signature in file.read(256)


def _compute_digest(path: Path) -> str:
    return digest([path.read_bytes()])


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return read_json_object(path)
    except (OSError, ValueError):
        return {}
