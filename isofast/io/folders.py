"""Finds the images below a folder."""

import collections
import os
from pathlib import Path

from isofast.io.console import report
from isofast.io.runs import RUN_CONFIG, is_run

EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_UNSUPPORTED = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".3fr", ".crw", ".iiq", ".nrw", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
    *(".apng", ".dcm", ".dds", ".dib", ".exr", ".fits", ".hdr", ".heics", ".ico", ".j2k", ".jif", ".jpf"),
    *(".jpx", ".jxl", ".jxr", ".mpo", ".pam", ".pcx", ".pfm", ".psb", ".psd", ".qoi", ".svg", ".xcf"),
)
_JUNK = ("__MACOSX", "@eaDir", "lost+found")


def list_images(root: str) -> list[str]:
    """Sorted relative paths. Each folder is read once: under its own name if it has one below `root`."""
    names: list[str] = []
    unsupported: collections.Counter[str] = collections.Counter()
    seen, waiting = set(), collections.deque([""])
    above_root = Path(root).resolve().parents
    while waiting:
        prefix = waiting.popleft()
        folder = Path(root, prefix).resolve()
        if folder in seen:
            continue
        seen.add(folder)
        with os.scandir(folder) as listing:
            entries = {e.name: e for e in listing if not e.name.startswith(".") and e.name not in _JUNK}
        if prefix and RUN_CONFIG in entries and is_run(folder):  # its sample grids are not data
            continue
        for name, entry in sorted(entries.items()):
            suffix = os.path.splitext(name)[1].lower()
            if entry.is_dir(follow_symlinks=False):
                waiting.appendleft(prefix + name + os.sep)
            elif entry.is_symlink() and os.path.isdir(entry):
                # A link upwards is a loop, which would also bring in the neighbours of `root`.
                if Path(entry).resolve() not in (*folder.parents, *above_root):
                    waiting.append(prefix + name + os.sep)
            elif suffix in EXTENSIONS and (entry.is_symlink() or entry.is_file()):  # a pipe would block
                names.append(prefix + name)
            elif suffix in _UNSUPPORTED:
                unsupported[suffix] += 1
            elif entry.is_symlink() and not os.path.exists(entry):  # as to a disk that is not mounted
                report(f"Left out of {root}: {prefix + name} links to {os.readlink(entry)}, which is missing")
    if unsupported:
        counts = ", ".join(f"{count} {suffix}" for suffix, count in sorted(unsupported.items()))
        report(
            f"Left out of {root}, in formats that isofast cannot read: {counts}. Convert them to PNG or JPEG."
        )
    return sorted(names)
