"""From the statistics of the measured rows to the loss. It runs outside every trace and CUDA graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class LossValue(NamedTuple):
    value: Tensor
    means: Tensor  # of the two statistics, detached; NaN if no sample was active


@dataclass
class Reduction:
    """The reduction of one call. It may be repeated, and then communicates only the first time."""

    combine_means: Callable[..., Tensor]
    state: tuple[Tensor, ...]  # further arguments of `combine_means`
    batch_size: int
    probe_count: int
    dtype: torch.dtype
    process_group: Any
    weights: Tensor | None = None  # as in `Samples`
    _pooled: Tensor | None = None

    def reduce_statistics(self, statistics: Tensor) -> LossValue:
        """`statistics` has the shape (2, probe_count * rows)."""
        active_count: Any = statistics.shape[1] // self.probe_count
        batch_size: Any = self.batch_size
        if self.weights is not None:
            statistics, active_count = statistics * self.weights.repeat(self.probe_count), self.weights.sum()
        sums = statistics.sum(1) if self.probe_count == 1 else statistics.sum(1) / self.probe_count
        if self.process_group is not None:
            sums, active_count, batch_size = self._pool_ranks(sums.double(), active_count)
        if isinstance(active_count, Tensor):
            value = self.combine_means(sums / active_count.clamp(min=1), *self.state)
            value, means = value * (active_count / batch_size), sums.detach() / active_count
        elif active_count:
            means = sums / active_count
            value = self.combine_means(means, *self.state) * (active_count / batch_size)
        else:
            value, means = sums.sum(), torch.full_like(sums, math.nan)
        return LossValue(value.to(self.dtype), means.detach().to(self.dtype))

    def _pool_ranks(self, sums: Tensor, active_count: Any) -> tuple[Tensor, Tensor, Tensor]:
        if self._pooled is None:
            is_tensor = isinstance(active_count, Tensor)
            count = active_count.to(sums).view(1) if is_tensor else sums.new_full((1,), active_count)
            self._pooled = torch.cat([sums.detach(), count, sums.new_full((1,), self.batch_size)])
            dist.all_reduce(self._pooled, group=self.process_group)
        # DDP averages the ranks' gradients, so each counts its own part once for every rank.
        local_part = dist.get_world_size(self.process_group) * (sums - sums.detach())
        return self._pooled[:2] + local_part, self._pooled[2], self._pooled[3]
