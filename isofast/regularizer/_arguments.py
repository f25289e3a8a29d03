"""Finds out which of a model's other arguments hold one entry for each sample.

Their length does not say: a shared mask, or a list with an entry for each layer, may be as long as the batch.
So the model is asked, once for each kind of call. An argument is per-sample if changing one entry
changes the features of that sample alone. Where that leaves doubt, the batch is not split at all.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isofast._torch import tree_flatten, tree_map, tree_unflatten
from isofast.regularizer._inputs import ModelInputs
from isofast.regularizer._samples import Samples

# For an argument, whether it is per-sample; or for a shared list, the same for each of its leaves.
Verdict = bool | tuple[bool, ...]
# The features of a call, with the same random state each time, and whether any randomness was used.
Probe = Callable[[ModelInputs], tuple[Tensor, bool]]

_SIMPLE = (type(None), bool, int, float, str)
# What cannot hide an entry for each sample from us, or be changed to hold one.
_OPEN = (
    *_SIMPLE,
    Tensor,
    np.generic,
    Enum,
    torch.dtype,
    torch.device,
    torch.Generator,
    nn.Module,
    FunctionType,
)


class _Doubt(Exception):
    """An argument has no effect as yet, as behind a gate that starts at zero."""


class Arguments:
    def __init__(self) -> None:
        self.known: dict[Hashable, list[Verdict] | None] = {}
        self.doubts: Counter[Hashable] = Counter()

    def __reduce__(self) -> Any:
        return Arguments, ()

    def splitter(
        self, call: ModelInputs, probe: Probe | None, stock: bool
    ) -> Callable[[Samples, int], ModelInputs] | None:
        """A function that gives the call on some samples, so many times over; None if none is safe.

        A `stock` model is known to keep nothing for each sample itself.
        """
        leaves, structure = _flatten(call)
        if not all(isinstance(leaf, _OPEN) for leaf in tree_flatten(leaves)[0]):
            return None
        if len(call.x) == 1 or (stock and all(isinstance(leaf, _SIMPLE) for leaf in leaves)):
            verdicts: Any = [_has_rows(leaf, len(call.x)) and isinstance(leaf, Tensor) for leaf in leaves]
            if not all(isinstance(leaf, (*_SIMPLE, Tensor)) for leaf in leaves):
                return None
        else:
            key = structure, *(_kind(leaf, len(call.x)) for leaf in leaves)
            if key not in self.known and probe is not None:
                self.doubts[key] += 1
                if self.doubts[key].bit_count() == 1:  # so ever more seldom
                    with suppress(_Doubt):
                        self.known[key] = _investigate(call, probe)
            if (verdicts := self.known.get(key)) is None:
                return None
        return lambda samples, copies: _part(call, leaves, structure, verdicts, samples, copies)


def _has_rows(value: Any, batch: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[:1] == (batch,)
    return type(value) in (list, tuple) and len(value) == batch


def _kind(leaf: Any, batch: int) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.ndim, _has_rows(leaf, batch)
    if not _has_rows(leaf, batch):
        return type(leaf)
    inner, structure = tree_flatten(leaf[0])
    return len(leaf) if any(isinstance(t, Tensor) for t in inner) else 0, *(_kind(t, batch) for t in inner)


def _flatten(call: ModelInputs) -> tuple[list[Any], Any]:
    """The arguments but the timestep, with each list that is as long as the batch kept whole."""
    call, batch = call.replace_timestep(None), len(call.x)
    return tree_flatten(
        {"args": dict(enumerate(call.args)), "kwargs": call.kwargs}, lambda v: _has_rows(v, batch)
    )


def _unflatten(call: ModelInputs, leaves: list[Any], structure: Any, x: Tensor, t: Any) -> ModelInputs:
    tree = tree_unflatten(leaves, structure)
    return ModelInputs(x, tuple(tree["args"].values()), tree["kwargs"], call.timestep_key).replace_timestep(t)


def _part(
    call: ModelInputs, leaves: Any, structure: Any, verdicts: Any, samples: Samples, copies: int
) -> ModelInputs:
    def cut(leaf: Any, verdict: Verdict) -> Any:
        if isinstance(verdict, tuple):
            inner, shape = tree_flatten(leaf)
            return tree_unflatten(list(map(cut, inner, verdict)), shape)
        return samples.select_rows(leaf, copies) if verdict else leaf

    t = cut(call.timestep, _has_rows(call.timestep, len(call.x)))
    return _unflatten(
        call, list(map(cut, leaves, verdicts)), structure, samples.select_rows(call.x, copies), t
    )


def _investigate(call: ModelInputs, probe: Probe) -> list[Verdict] | None:
    (leaves, structure), batch = _flatten(call), len(call.x)

    def is_per_sample(i: int, value: Any, put: Callable[[Any], Any] = lambda altered: altered) -> bool:
        if not _has_rows(value, batch):
            return False

        def moved_by(altered: Any) -> list[int] | None:
            """The samples whose features change, or None if the model refuses."""
            try:
                changed = [*leaves[:i], put(altered), *leaves[i + 1 :]]
                h = probe(_unflatten(call, changed, structure, call.x, call.timestep))[0]
                same = torch.isclose(h, whole, 0, 0, equal_nan=True).reshape(batch, -1).all(1)
                return [row for row, kept in enumerate(same.tolist()) if not kept]
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return None

        for row in 0, batch - 1:
            moved = moved_by(_altered(value, [row])[0])
            if moved or (moved is None and not isinstance(value, Tensor)):  # such as a list of sizes
                return moved == [row]
        # Nothing has moved. Either the features do not use it, or there is no telling yet.
        altered, decisive = _altered(value, list(range(batch)))
        if moved_by(altered if decisive else object()) != []:
            raise _Doubt
        return isinstance(value, Tensor)

    def verdict(i: int, leaf: Any) -> Verdict:
        if (found := is_per_sample(i, leaf)) or not isinstance(leaf, list | tuple):
            return found
        inner, shape = tree_flatten(leaf)

        def put(j: int, altered: Any) -> Any:
            return tree_unflatten([*inner[:j], altered, *inner[j + 1 :]], shape)

        return tuple(is_per_sample(i, value, partial(put, j)) for j, value in enumerate(inner))

    try:
        whole, random = probe(call)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model needs gradients in its forward pass, or was exported for fewer samples
        return [False] * len(leaves) if all(isinstance(leaf, _SIMPLE) for leaf in leaves) else None
    try:
        verdicts = [verdict(i, leaf) for i, leaf in enumerate(leaves)]
        last = Samples((False,) * (batch - 1) + (True,))
        alone, expected = probe(_part(call, leaves, structure, verdicts, last, 1))[0], whole.chunk(batch)[-1]
    except (torch.OutOfMemoryError, _Doubt):
        raise
    except Exception:
        return None
    if alone.shape != expected.shape:
        return None
    differs = (alone - expected).double().norm() > 0.1 * expected.double().norm()
    return None if differs and not random else verdicts


def _altered(value: Any, rows: list[int]) -> tuple[Any, bool]:
    """`value` with other entries at `rows`, and whether they are NaN, which shows behind zero weights."""
    if isinstance(value, Tensor):
        value, before = value.detach().clone(), value.detach()
        if value.is_floating_point():
            value[rows] = math.nan
        elif value.dtype == torch.bool:
            many = value[0].numel() > 8
            value[rows] ^= torch.rand(value.shape[1:], device=value.device) < 0.5 if many else True
        else:  # zero and the other rows' values are valid indices
            for row in rows:
                value[row] = 0 if before[row].any() else before.amax(0)
        return value, value.is_floating_point()

    def poison(leaf: Any) -> Any:
        is_float = leaf.is_floating_point() if isinstance(leaf, Tensor) else isinstance(leaf, float)
        return leaf * math.nan if is_float else leaf

    entries, decisive = list(value), True
    for row in rows:
        entries[row] = tree_map(poison, value[row])
        if all(map(operator.is_, tree_flatten(entries[row])[0], tree_flatten(value[row])[0])):
            others = (
                v for v in (*value[row + 1 :], *value[:row]) if not isinstance(v, _SIMPLE) or v != value[row]
            )
            entries[row], decisive = next(others, value[row]), False
    return type(value)(entries), decisive
