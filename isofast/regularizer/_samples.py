"""Choosing the samples that one call measures, and splitting and merging tensors along the batch."""

import math
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isofast._torch import tree_map

Mask = tuple[bool, ...]

_OFFSET_RATE = (math.sqrt(5) - 1) / 4


class Samples(NamedTuple):
    """`rows` is a mask on the host or indices on the device. `weights` is how many active samples each row
    stands for, or None for one each."""

    rows: Mask | Tensor
    weights: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.rows) if isinstance(self.rows, Tensor) else sum(self.rows)

    @property
    def is_everything(self) -> bool:
        return not isinstance(self.rows, Tensor) and all(self.rows)

    def select_rows(self, values: Any, copies: int = 1) -> Any:
        """These rows of a tensor, an array or a list, `copies` times over."""
        rows = self.rows
        if not isinstance(values, Tensor):
            chosen = rows.tolist() if isinstance(rows, Tensor) else [i for i, on in enumerate(rows) if on]
            if isinstance(values, np.ndarray):
                return values[chosen * copies]
            return type(values)([values[i] for i in chosen] * copies)
        if isinstance(rows, Tensor):
            values = values.to(rows.device, non_blocking=True).index_select(0, rows)
            return values if copies == 1 else torch.cat([values] * copies)
        if copies == 1 and all(rows):
            return values
        # Slices need no index on the device, so this neither waits for the GPU nor spoils a CUDA graph.
        runs = _runs(rows)
        pieces = values.split([size for _, size in runs])
        return torch.cat([piece for piece, (keep, _) in zip(pieces, runs, strict=True) if keep] * copies)

    def expand_to_batch(self, x: Tensor) -> "Samples":
        """The same choice as weights on all samples."""
        if not isinstance(self.rows, Tensor):
            return Samples((True,) * len(x), None if all(self.rows) else _on_device(self.rows, x).float())
        assert self.weights is not None
        return Samples(
            (True,) * len(x), self.weights.new_zeros(len(x)).index_add_(0, self.rows, self.weights)
        )


def is_call_measured(call_index: int, every: int) -> bool:
    """True for one call in each block of `every` calls.

    Its offset in the block advances at an irrational rate. A fixed offset would never reach some of the calls
    in a loop that makes several in each step.
    """
    block_index, offset = divmod(call_index, every)
    return offset == int(block_index * _OFFSET_RATE) % every


def select_samples(
    active: Mask | Tensor, count: int | None, x: Tensor, generator: Any, for_replay: bool
) -> Samples:
    """The active samples, or `count` rows drawn uniformly from them, padded with repeats of no weight.

    `for_replay` asks for weights even where each is one, so that all calls look alike to a graph.
    """
    if count is None:
        assert not isinstance(active, Tensor)
        return Samples(active)
    if not isinstance(active, Tensor):
        if sum(active) == count and not for_replay:
            return Samples(active)
        draws = sum(active) > count
        active = torch.tensor(active).to(x.device, non_blocking=True) if for_replay else _on_device(active, x)
    else:
        draws = count < len(active)
    scores = active.float()
    if draws:
        device = x.device if generator is None else generator.device
        scores = scores * (1 + torch.rand(len(active), generator=generator, device=device).to(x.device))
    top, rows = scores.topk(count, sorted=False)
    chosen = top > 0
    rows = torch.where(chosen, rows, scores.argmax())
    return Samples(rows, chosen * (active.sum() / chosen.sum().clamp(min=1)))


def sanitize_padding(x: Tensor, weights: Tensor) -> Tensor:
    """`x`, with other values in any row of no weight that is zero or not finite, which would give NaN."""
    size = torch.linalg.vector_norm(x.detach().flatten(1), math.inf, 1)
    kept = (weights > 0).repeat(len(x) // len(weights)) | ((size > 0) & (size < math.inf))
    other = torch.arange(x[0].numel(), device=x.device).cos().view(x.shape[1:]).to(x.dtype)
    return torch.where(kept.view(-1, *[1] * (x.ndim - 1)), x, other)


def _on_device(mask: Mask, x: Tensor) -> Tensor:
    """Filled run by run, since a copy from the host cannot be part of a CUDA graph."""
    return torch.cat([x.new_full((size,), value, dtype=torch.bool) for value, size in _runs(mask)])


def _runs(mask: Mask) -> list[tuple[bool, int]]:
    return [(value, len(list(run))) for value, run in groupby(mask)]


def merge(mask: Mask, active: Any, inactive: Any) -> Any:
    """Interleave the rows of two trees of tensors. Of `active`, the first copy is used."""
    runs, merged = _runs(mask), {}

    def rows(*parts: Tensor) -> Tensor:
        if id(parts[0]) not in merged:  # a block may return one tensor twice
            pieces = {}
            for side, x in zip((True, False), parts, strict=False):
                sizes = [size for value, size in runs if value == side]
                x = x if len(x) == sum(sizes) else x[: sum(sizes)]
                pieces[side] = iter(x.split(sizes) if len(sizes) > 1 else [x])
            merged[id(parts[0])] = torch.cat([next(pieces[value]) for value, _ in runs])
        return merged[id(parts[0])]

    return tree_map(rows, active) if all(mask) else tree_map(rows, active, inactive)
