"""CelebA's table of attributes, as published and as spreadsheets save it."""

import collections
import csv
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from isofast.io.data import ImageDataset
from isofast.io.files import Name, expand, read_text
from isofast.io.folders import EXTENSIONS

_OTHER = 2


class _Values(dict[str, int]):
    """1 for present, 0 for absent, and `_OTHER`. Each spelling of a value is looked at once."""

    def __missing__(self, cell: str) -> int:
        text = unicodedata.normalize("NFKC", cell).lower().replace("−", "-").replace(",", ".")
        try:
            value = {1.0: 1, 0.0: 0, -1.0: 0}.get(float(text), _OTHER)
        except ValueError:
            value = {"true": 1, "false": 0}.get(text, _OTHER)
        return value if value == _OTHER else self.setdefault(cell, value)


def read_attributes(file: Name, dataset: ImageDataset) -> Tensor:
    """An int64 table of zeros and ones, with a row for each image and a column for each attribute.

    Each row of `file` holds an image's file name and its attributes: 1, or else -1 or 0. Names match
    whatever their folder and extension. Rows of images that the folder lacks are ignored.
    """
    if dataset.names is None:
        raise ValueError(f"{file} names image files, so the data must be a folder of images")
    stems = [_stem(name) for name in dataset.names]
    stem, count = collections.Counter(stems).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} images are called {stem}, so {file} cannot tell them apart")
    table = _table(expand(file))
    if missing := [name for name, stem in zip(dataset.names, stems, strict=True) if stem not in table]:
        raise ValueError(
            f"{file} has no row for {len(missing)} of the {len(stems)} images, such as {missing[0]}"
        )
    rows = np.frombuffer(b"".join(table[stem] for stem in stems), np.uint8)
    return torch.from_numpy(rows.astype(np.int64)).view(len(stems), -1)


def _stem(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name


def _table(path: Path) -> dict[str, bytes]:
    values, headings, names, lines = _Values(), [], [], []
    rows: list[bytes] = []
    for line, cells in _rows(path):
        named = next((i for i, cell in enumerate(cells) if cell.lower().endswith(EXTENSIONS)), None)
        name = cells.pop(next(i for i, cell in enumerate(cells) if cell) if named is None else named)
        row = bytes(map(values.__getitem__, cells))
        if named is None and set(row) <= {_OTHER} and (not rows or cells in headings):
            headings.append(cells)  # the count of images, a title or the attributes' names
        else:
            names.append(name)
            lines.append(line)
            rows.append(row)
    width = max(map(len, rows), default=0)
    flat_grid = np.frombuffer(b"".join(row.ljust(width, bytes([_OTHER])) for row in rows), np.uint8)
    grid = flat_grid.reshape(len(rows), width)
    columns = np.flatnonzero(2 * (grid != _OTHER).sum(0) >= len(rows))  # the others are notes, or an index
    if not len(columns):
        raise ValueError(f"{path} has no rows of an image's name and its attributes, each 1, -1 or 0")
    for i, j in np.argwhere(grid[:, columns] == _OTHER)[:1]:
        raise ValueError(f"{path}, line {lines[i]}: attribute {j + 1} of {names[i]} is not 1, -1 or 0")
    table: dict[str, bytes] = {}
    for name, line, attributes in zip(names, lines, grid[:, columns], strict=True):
        if table.setdefault(_stem(name), attributes.tobytes()) != attributes.tobytes():
            raise ValueError(f"{path}, line {line}: {name} already has a row, with other attributes")
    return table


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    lines = read_text(path).replace("\xa0", " ").splitlines()
    middle = "".join(lines[len(lines) // 2 :][:20])
    delimiter = max(" ,;\t|", key=lambda mark: (mark != " " and mark in middle, middle.count(mark), mark))
    reader = csv.reader(
        map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
