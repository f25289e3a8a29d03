"""Reads a call to a torch function by the schema of its ATen op, so that every spelling means the same."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from isofast._torch import schema

# The other names that torch's argument parser takes, after numpy.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "self", "a": "self", "input": "self"}
_REQUIRED = object()


def bind(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """All of `op`'s arguments in order, as plain Python values; None if the call does not fit it."""
    names, defaults, readers = _signature(op)
    if len(args) > len(names):
        return None
    values = [*args, *defaults[len(args) :]]
    for key, value in kwargs.items():
        if key == "out" and value is None:
            continue
        key = key if key in names else _ALIASES.get(key, key)
        key = "input" if key == "self" and key not in names else key
        if key not in names or names.index(key) < len(args):
            return None
        values[names.index(key)] = value
    try:
        return [read(value) for read, value in zip(readers, values, strict=True)]
    except TypeError:
        return None


@cache
def _signature(op: Any) -> tuple[list[str], list[Any], list[Callable[[Any], Any]]]:
    arguments = schema(op).arguments
    defaults = [a.default_value if a.has_default_value() else _REQUIRED for a in arguments]
    return [a.name for a in arguments], defaults, [_reader(a.real_type, a.N) for a in arguments]


def _reader(kind: Any, length: int | None) -> Callable[[Any], Any]:
    """A function that converts a value of this type, and raises TypeError for any other."""
    if kind.kind() == "OptionalType":
        read = _reader(kind.getElementType(), length)
        return lambda value: None if value is None else read(value)
    if kind.kind() == "ListType":

        def integers(value: Any) -> tuple[int, ...]:
            values = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
            return values * length if length and len(values) == 1 else values

        return integers
    classes = {"TensorType": Tensor, "StringType": str, "ScalarTypeType": torch.dtype}
    if kind.kind() in classes:
        return partial(_instance, classes[kind.kind()])
    return {"IntType": operator.index, "SymIntType": operator.index, "FloatType": float}.get(
        kind.kind(), _flag
    )


def _instance(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _flag(value: Any) -> bool:
    if value is _REQUIRED:
        raise TypeError
    return bool(value)
