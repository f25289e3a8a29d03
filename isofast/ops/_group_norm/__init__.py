"""GroupNorm, with an offset o before it and an activation σ (SiLU or none) after it.

With μ and r the mean and reciprocal deviation of x + o in a group, and ⟨·⟩ the mean over a group:

    x̂ = r(x + o − μ)        p = r(ẋ + ȯ − m₁ − x̂m₂)        m₁ = ⟨ẋ + ȯ⟩,  m₂ = ⟨x̂(ẋ + ȯ)⟩
    z = wx̂ + b              ż = wp + ẇx̂ + ḃ                y = σ(z),  ẏ = σ′ż

Cotangents g of y and h of ẏ give A = gσ′ + hσ″ż for z and B = hσ′ for ż. Summed over a channel's pixels:

    ∇b = ΣA        ∇w = Σ(Ax̂ + Bp)        ∇ḃ = ΣB        ∇ẇ = ΣBx̂

The map from ẋ to p is symmetric, so ∇ẋ is the same map applied to wB. ∇x is that map applied to x̂'s
cotangent, plus the terms from differentiating the map's own r and x̂:

    ∇ẋ = r(wB − n₁ − x̂n₂)                             n₁ = ⟨wB⟩,  n₂ = ⟨wBx̂⟩
    ∇x = r(wA + ẇB − k₁ − x̂k₂ − n₂p − m₂∇ẋ)          k₁ = ⟨wA + ẇB⟩,  k₂ = ⟨w(Ax̂ + Bp) + ẇBx̂⟩

The four group means follow from the four channel sums, so every rule is one pass that sums and one that maps.
∇o = Σ∇x and ∇ȯ = Σ∇ẋ need no third pass, given the channel means of x̂ and p. The value and the VJP are the
same formulas with the dotted terms and h left out.

The forward pass saves seven numbers per sample and channel: center, rest and r, such that
x̂ = (x − center)·r + rest, where rest is what rounding μ − o to float32 would lose; the channel mean of x̂;
shift and slope, such that p = rẋ + shift − slope·x̂; and the channel mean of p.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isofast._torch import is_fake
from isofast.ops import _backend, _library, _native
from isofast.ops._accumulation import AccumulatingNorm
from isofast.ops._autograd import apply
from isofast.ops._layout import channels_last
from isofast.ops._rule import Dual, Rule, Saved, Tensors, empty_pair

Operand = Dual | Tensor | None

_STATISTICS = 7
_TRITON_GROUP_CHANNELS = 8192  # one program holds a whole group's channel sums in registers


def standardize(x: Tensor, axes: int, eps: float) -> Tensor:
    """Zero mean and unit variance over the last `axes` axes, in ops whose derivatives torch gets right."""
    dims = tuple(range(-axes, 0))
    x = x - x.detach().mean(dims, keepdim=True)  # the mean of what is left is not lost to rounding
    x = x - x.mean(dims, keepdim=True)
    return x * torch.rsqrt((x * x).mean(dims, keepdim=True) + eps)


@dataclass
class GroupNorm(Rule):
    """Inputs (x, weight, bias, offset). Each of the last three is None, (C,), (1, C) or (N, C)."""

    groups: int
    eps: float
    silu: bool = False
    stacked: bool = False

    def definition(self, x: Tensor, weight: Any, bias: Any, offset: Any) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)

        def spread(t: Tensor) -> Tensor:
            return t.to(dtype).reshape(*t.shape, *[1] * (x.ndim - 2))

        z = x.to(dtype) if offset is None else x.to(dtype) + spread(offset)
        z = z.unflatten(1, (self.groups, x.shape[1] // self.groups))
        z = standardize(z, x.ndim - 1, self.eps).flatten(1, 2)
        z = z if weight is None else z * spread(weight)
        z = z if bias is None else z + spread(bias)
        return (F.silu(z) if self.silu else z).to(x.dtype)


@_library.register("group_norm", inputs=4, saves=1)
class GroupNormKernels(GroupNorm, AccumulatingNorm):
    order = 2

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        x = inputs[0]
        stats = x.new_empty((x.shape[0], _STATISTICS, x.shape[1]), dtype=torch.float32)
        y, y_dot = self._run(inputs, tangents, None, None, stats, None, (primal, bool(tangents)))
        return y, y_dot, (stats,)

    def compute_gradients(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        cotangents: Tensors,
        needs: Sequence[bool],
        addends: Tensors,
        prior: Tensor | None,
    ) -> Tensors:
        asked, sums = (*needs[1:4], *needs[5:]), None
        stats = saved[0].contiguous()  # a saved-tensor hook may have changed the strides
        if True in asked:
            sums = stats.new_empty((stats.shape[0], len(asked), stats.shape[2]))
        wanted = needs[0], bool(tangents) and needs[4]
        g, h = cotangents
        return *self._run(inputs, tangents, g, h, stats, sums, wanted, addends, prior), sums

    def reduce_sums(self, sums: Tensor, operands: Tensors, needs: Sequence[bool]) -> list[Any]:
        grads: list[Any] = [None] * 6
        totals = None
        for i, operand in enumerate(operands):
            if operand is None or not needs[i]:
                continue
            if operand.ndim == 2 and operand.shape[0] == sums.shape[0]:
                grad = sums[:, i]
            else:
                totals = sums.sum(0) if totals is None else totals
                grad = totals[i] if operand.ndim == 1 else totals[i : i + 1]
            grads[i] = grad if operand.dtype == torch.float32 else grad.to(operand.dtype)
        return grads

    def _run(
        self,
        inputs: Any,
        tangents: Any,
        g: Any,
        h: Any,
        stats: Tensor,
        sums: Any,
        wanted: Sequence[bool],
        addends: Tensors = (None, None),
        prior: Tensor | None = None,
    ) -> Tensors:
        """Run one rule on channels-last data, and return its two large results in x's layout."""
        x, x_dot = inputs[0], tangents[0] if tangents else None
        rows = (*inputs[1:], *tangents[1:]) if tangents else (*inputs[1:], None, None, None)
        sources = [None if t is None else channels_last(t, x) for t in (x, x_dot, g, h)]
        stacked = self.stacked or g is not None or h is not None
        results = empty_pair(sources[0], wanted, stacked)  # type: ignore[arg-type]
        if not is_fake(x):
            settings = self.groups, self.eps, bool(tangents), g is not None or h is not None, self.silu
            if _backend.select(x) == "triton":
                streams = [*sources, *results, *(channels_last(t, x) for t in addends)]
                _launch_triton(streams, rows, stats, sums, *settings, prior)
            else:
                _launch_cpp([*sources, *results], rows, stats, sums, *settings)
        if sources[0] is x or x.stride(1) == 1:
            return results
        copies = empty_pair(x.new_empty(x.shape), wanted, stacked)
        return [None if t is None else copy.copy_(t) for copy, t in zip(copies, results, strict=True)]


def _launch_triton(streams: Sequence[Any], rows: Tensors, *rest: Any) -> None:
    from isofast.ops._group_norm import launch  # Triton may not be installed

    def as_rows(operand: Tensor) -> Tensor:
        """(N, C) with adjacent channels; a shared operand has a batch stride of 0."""
        _check_device(operand, streams[0])
        return (operand if operand.stride(-1) == 1 else operand.contiguous()).expand(streams[0].shape[:2])

    launch.launch(streams, [None if t is None else as_rows(t) for t in rows], *rest)


def _launch_cpp(
    streams: Sequence[Any],
    rows: Tensors,
    stats: Tensor,
    grads: Tensor | None,
    groups: int,
    eps: float,
    pair: bool,
    backward: bool,
    silu: bool,
) -> None:
    x, operands, steps, alive = streams[0], [0] * 6, [0] * 6, []
    for i, t in enumerate(rows):
        if t is not None:
            if not t.is_cpu:
                _check_device(t, x)
            if t.dtype != torch.float32 or t.stride(-1) != 1:
                alive.append(t := t.float().contiguous())
            operands[i] = t.data_ptr()
            steps[i] = t.stride(0) if t.ndim == 2 and t.shape[0] > 1 else 0
    batch, channels = stats.shape[::2]
    _native.cpu.group_norm(
        *(
            _backend.KERNEL_DTYPES.index(x.dtype),
            batch,
            x.numel() // (batch * channels),
            channels,
            groups,
            eps,
        ),
        *(_native.addresses(streams), operands, steps, stats.data_ptr()),
        *(0 if grads is None else grads.data_ptr(), pair, backward, silu, torch.get_num_threads()),
    )


def _check_device(operand: Tensor, x: Tensor) -> None:
    if operand.device != x.device:
        raise ValueError(f"group norm got an input on {x.device} and another on {operand.device}")


def group_norm(
    x: Dual,
    groups: int,
    weight: Operand,
    bias: Operand,
    eps: float,
    *,
    silu: bool = False,
    offset: Operand = None,
    stacked: bool = False,
) -> Dual:
    """act(normalize(x + offset) * weight + bias), in x's dtype, and channels-last if x is.

    With `stacked`, the kernels write the result and its tangent back to back.
    """
    shape = x.primal.shape
    if len(shape) < 2 or not x.primal.is_floating_point():
        raise ValueError(
            f"group norm needs floats of shape (N, C, ...), not {x.primal.dtype} of {tuple(shape)}"
        )
    batch, channels = shape[:2]
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels cannot be split into {groups} equal groups")
    for name, operand in ("weight", weight), ("bias", bias), ("offset", offset):
        t = operand.primal if isinstance(operand, Dual) else operand
        if t is not None and t.shape not in ((channels,), (batch, channels), (1, channels)):
            raise ValueError(f"{name} must be ({channels},) or ({batch}, {channels}), not {tuple(t.shape)}")
        if t is not None and t.device != x.primal.device:
            raise ValueError(f"{name} is on {t.device}, but x is on {x.primal.device}")
    backend = _backend.select(x.primal)
    fused = backend == "cpp" or backend == "triton" and channels // groups <= _TRITON_GROUP_CHANNELS
    return apply(
        (GroupNormKernels if fused else GroupNorm)(groups, float(eps), silu, stacked), x, weight, bias, offset
    )


@torch.compiler.allow_in_graph
def group_norm_silu(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.silu(F.group_norm(x, num_groups, weight, bias, eps))` as one op, in x's dtype.

    Forward mode, reverse mode and any two of them in a row run on the kernels. `weight` and `bias` are (C,),
    or (N, C) for one row per sample. It is fastest on channels-last input; other layouts are converted and
    back.
    """
    return group_norm(Dual.unpack(x), num_groups, weight, bias, eps, silu=True).pack()
