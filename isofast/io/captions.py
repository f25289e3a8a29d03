"""Captions in metadata tables and text files, and lists of prompts, as people and spreadsheets save them."""

import collections
import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from isofast.io.console import report
from isofast.io.files import MAX_TEXT_BYTES, Name, expand, read_text

METADATA = ("metadata.csv", "metadata.jsonl")
COLUMNS = ("text", "caption", "prompt")
_FILE_COLUMNS = ("file_name", "filename", "image_file_name")
_HEADER_LINES = 20  # a title or Excel's `sep=` may stand above the header
_NOT_WORDS = re.compile(r"[-+\d\s.,:/%]*(e[-+]?\d+)?|true|false", re.IGNORECASE)

Row = dict[str, Any]


def read_prompts(path: Name) -> list[str]:
    """The lines of a text file that are not blank."""
    if prompts := [prompt for line in _read(expand(path)).split("\n") if (prompt := _clean(line))]:
        return prompts
    raise ValueError(f"{path} holds no prompts: write one on each line")


def folder_captions(root: str, names: list[str]) -> list[str]:
    """The caption of each of the images `names`, from every metadata table and text file that gives one."""
    paths = [os.path.join(root, name) for name in names]
    by_path, by_stem = _finder(paths), _finder(os.path.splitext(path)[0] for path in paths)
    found: dict[int, tuple[str, str]] = {}
    conflicts: dict[int, str] = {}
    absent: list[str] = []
    advice = f"Give them in {' or '.join(METADATA)}, or in a .txt file beside each image"

    def add(images: list[int], caption: str | None, place: str) -> None:
        for image in images:
            if caption is not None and (first := found.setdefault(image, (caption, place)))[0] != caption:
                conflicts.setdefault(image, f"{first[1]} and {place}")

    for file in _files_around(root, names):
        if file.name.lower() in METADATA:
            entries = _entries(file)
            if isinstance(entries, str):  # it may serve another purpose, beside text files
                advice = entries
                continue
            for place, name, caption in entries:
                path = os.path.normpath(os.path.join(file.parent, name.replace("\\", "/")))
                add(images := by_path(path), caption, place)
                if not images and not os.path.isfile(path):
                    absent.append(f"{name!r} ({place})")
        elif images := by_stem(os.path.splitext(file)[0]):
            add(images, _clean(_read(file)), str(file))
    if absent:
        report(f"Left out: {len(absent)} rows of captions for files that do not exist, such as {absent[0]}")
    if conflicts:
        raise ValueError(
            f"{len(conflicts)} of the {len(names)} images in {root} have two different captions, "
            f"such as {names[min(conflicts)]}: see {conflicts[min(conflicts)]}"
        )
    captions = [found[i][0] if i in found else None for i in range(len(names))]
    return complete(captions, root, names.__getitem__, advice)


def complete(captions: list[str | None], data: str, name: Callable[[int], str], advice: str) -> list[str]:
    """`captions`, if no image lacks one."""
    if missing := captions.count(None):
        raise ValueError(
            f"{missing} of the {len(captions)} images in {data} have no caption, "
            f"such as {name(captions.index(None))}. {advice}"
        )
    return [caption for caption in captions if caption is not None]


def caption_column(columns: Iterable[str], holds_text: Callable[[str], bool], data: object) -> str | None:
    """The column with one of the usual names, or else the only one of text."""
    columns = list(columns)
    named = [column for column in columns if _heading(column) in COLUMNS]
    choices = named or list(filter(holds_text, columns))
    if len(choices) > 1:
        raise ValueError(
            f"{data} has several columns that could hold the captions: {', '.join(choices)}. "
            f"Exactly one must be called {' or '.join(COLUMNS)}"
        )
    if choices and not named:
        report(f"Taking the column {choices[0]!r} of {data} as the captions")
    return choices[0] if choices else None


def cell_caption(cell: Any, place: str) -> str | None:
    """A list gives its first caption. A null or an empty list gives none."""
    if (cell := _first(cell)) is None:
        return None
    if not isinstance(cell, str) or re.search("[\0\ud800-\udfff]", cell):  # a NUL, or half a character
        raise ValueError(f"{place}: the caption {cell!r:.80} is not text")
    return _clean(cell)


def _first(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) else cell


def _read(path: Path) -> str:
    return _unix_lines(read_text(path, exact=True))


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _clean(text: str) -> str:
    """Joining files leaves their byte order marks inside the text, and pasting brings no-break spaces."""
    text = _unix_lines(text).replace("\ufeff", "").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text.strip())


def _heading(text: str) -> str:
    return re.sub(r"[\s-]+", "_", _clean(text).lower())


def _finder(paths: Iterable[str]) -> Callable[[str], list[int]]:
    """Looks a path up as it is spelt or, if that leaves no doubt, whatever its case and Unicode form."""

    def fold(path: str) -> str:
        return unicodedata.normalize("NFC", path).lower()

    spellings: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
    for index, path in enumerate(paths):
        spellings[fold(path)].setdefault(path, []).append(index)

    def find(path: str) -> list[int]:
        alike = spellings.get(fold(path), {})
        return next(iter(alike.values())) if len(alike) == 1 else alike.get(path, [])

    return find


def _files_around(root: str, names: list[str]) -> Iterator[Path]:
    """The tables and text files in the images' folders, and in those above them up to `root`."""
    folders = set(map(Path, set(map(os.path.dirname, names))))
    for folder in sorted(folders.union(*(folder.parents for folder in folders))):
        for name in sorted(os.listdir(Path(root, folder))):
            wanted = name.lower() in METADATA or name.lower().endswith(".txt")
            if wanted and (file := Path(root, folder, name)).is_file():
                yield file


def _entries(path: Path) -> list[tuple[str, str, str | None]] | str:
    """Each row's place, file name and caption; or why the table holds no captions."""
    rows = dict((_csv_rows if path.suffix.lower() == ".csv" else _json_rows)(path))
    columns = dict.fromkeys(column for row in rows.values() for column in row)
    key = next((column for column in _FILE_COLUMNS if column in columns), None)
    if key is None:
        return f"{path} has no rows with a file_name column"

    def holds_text(column: str) -> bool:
        cells = (_first(row.get(column)) for row in rows.values())
        return column != key and any(
            isinstance(c, str) and not _NOT_WORDS.fullmatch(c.strip()) for c in cells
        )

    if (column := caption_column(columns, holds_text, path)) is None:
        return f"{path} has no column called {' or '.join(COLUMNS)}, only {', '.join(columns)}"
    return [
        (place, str(row.get(key) or "").strip(), cell_caption(row.get(column), place))
        for place, row in rows.items()
    ]


def _row(cells: Iterable[tuple[str, Any]], headings: dict[str, str]) -> Row:
    """`headings` remembers the spellings that earlier rows had."""
    row: Row = {}
    for text, cell in cells:
        column = headings.get(text) or headings.setdefault(text, _heading(text))
        if column and row.setdefault(column, cell) != cell:
            raise ValueError(f"it has two columns called {column}")
    return row


def _json_rows(path: Path) -> Iterator[tuple[str, Row]]:
    headings: dict[str, str] = {}
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: _row(pairs, headings),
        parse_int=str,
        parse_float=str,
        parse_constant=lambda _: None,
        strict=False,
    )
    for number, line in enumerate(_read(path).split("\n"), 1):  # `splitlines` would also cut at U+2028
        if line := line.lstrip("\ufeff").strip():
            try:
                if not isinstance(row := decoder.decode(line), dict):
                    raise ValueError("it holds another kind of value")
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise ValueError(f"{path}, line {number} must be one whole JSON object: {reason}") from error
            yield f"{path}, line {number}", row


def _csv_rows(path: Path) -> Iterator[tuple[str, Row]]:
    text = _read(path)
    if (start := _find_header(text)) is None:
        return
    above, mark = start
    # `csv` takes spaces before a quoted cell, but not after it.
    quoted = rf'(?:^|(?<=[{mark}]))( *(?:"[^"]*")+) *(?=[{mark}]|$)'
    text = re.sub(quoted, r"\1", text.split("\n", above)[-1], flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True, strict=True)
    headings: dict[str, str] = {}
    line, size_limit = above + 1, csv.field_size_limit(MAX_TEXT_BYTES)  # the limit belongs to the process
    try:
        header = next(reader)
        width = max((i + 1 for i, cell in enumerate(header) if cell.strip()), default=0)
        line = above + reader.line_num + 1
        for cells in reader:
            if "".join(cells[width:]).strip():
                raise csv.Error("it has more cells than the header")
            if "".join(cells).strip() and cells != header:
                yield f"{path}, line {line}", _row(zip(header, cells, strict=False), headings)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}. A cell that holds {mark!r} or a quotation mark must stand in "
            "quotation marks, with its own doubled"
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}, line {line}: {error}") from error
    finally:
        csv.field_size_limit(size_limit)


def _find_header(text: str) -> tuple[int, str] | None:
    """The number of lines above the header, and the mark that sets its file_name column apart."""
    for above, line in enumerate(text.split("\n", _HEADER_LINES)[:_HEADER_LINES]):
        for mark in ",;\t|":
            if any(_heading(cell.replace('"', "")) in _FILE_COLUMNS for cell in line.split(mark)):
                return above, mark
    return None
