"""The two ends of the isometry loss: the probe that goes into the encoder, and the traces that come out.

The chart, the metric's scaling and the inverse chart's derivative collapse into one Householder reflection,
which takes the north pole e_n to x̂ and the probe (v, 0) to a tangent u. With b = Ju and c = Jᵀb,

    Tr R ≈ ‖b‖²        Tr R² ≈ ‖c‖² − (x̂·c)²

The kernels give the values and the traces' gradient. Every other derivative comes from the definitions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isofast.ops import _library
from isofast.ops._autograd import call
from isofast.ops._rule import Rule, Saved, Tensors
from isofast.ops._sphere import launch as kernels
from isofast.ops._sphere.chart import polar, pole_gap, widen

METRICS = ("sphere", "chart", "ambient")

# Below this 1 − x̂[-1], about 1e-12 radians, a sample is at the pole. The reflection has no limit there, and
# its derivative would leave float32's range.
POLE_GAP = 2.0**-80


def probe(x: Tensor, v: Tensor, metric: str) -> Tensor:
    """The tangent u at each sample of `x`, with the shape and dtype of `x`.

    `v` is (batch, n − 1) in the order of `x.flatten(1)`. A zero or non-finite sample gives NaN. For
    "ambient", `v` is (batch, n) and u is `v` itself.
    """
    width = _sample_size(x, metric, v) - (metric != "ambient")
    if v.shape != (len(x), width):
        raise ValueError(f"metric {metric!r} needs probes of shape {(len(x), width)}, not {tuple(v.shape)}")
    if metric == "ambient" or not kernels.accept(x, v):
        return probe_definition(x, v, metric)
    return call(ProbeKernel(), x, v)


def traces(x: Tensor, b: Tensor, c: Tensor, metric: str) -> Tensor:
    """The estimates of Tr R and Tr R² for each sample: (2, batch), in float64 where the device has it.

    A non-finite sample gives NaN, and so does a zero one unless the metric is "ambient".
    """
    _sample_size(x, metric, b, c)
    if c.shape != x.shape or b.shape[:1] != x.shape[:1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, b, c))
        raise ValueError(f"b needs the batch size of x, and c its shape, but x, b and c are {shapes}")
    if not kernels.accept(x, b, c):
        return traces_definition(x, b, c, metric)
    return call(TracesKernels(METRICS.index(metric)), x, b, c)


def probe_definition(x: Tensor, v: Tensor, metric: str) -> Tensor:
    u = v.to(torch.promote_types(widen(x).dtype, v.dtype))
    if metric != "ambient":
        unit, _ = polar(x.flatten(1).to(u.dtype))
        gap = pole_gap(unit)
        at_pole = gap < POLE_GAP
        # x̂ − e_n has the squared length 2·gap.
        normal = torch.cat([unit[:, :-1], -gap], 1) / gap.masked_fill(at_pole, 1).sqrt()
        normal, u = normal.masked_fill(at_pole, 0), F.pad(u, (0, 1))
        u = u - normal * (normal * u).sum(1, keepdim=True)
    return u.to(x.dtype).reshape(x.shape)


def traces_definition(x: Tensor, b: Tensor, c: Tensor, metric: str) -> Tensor:
    dtype = torch.float32 if x.is_mps else torch.float64
    x, b, c = (t.to(dtype).reshape(len(t), math.prod(t.shape[1:])) for t in (x, b, c))
    if metric != "ambient":
        x, _ = polar(x)
        c = c - x * (x * c).sum(1, keepdim=True)
    if metric == "chart":
        gap = pole_gap(x)
        b, c = b * gap, c * gap.square()
    return torch.stack([b.square().sum(1), c.square().sum(1)]).masked_fill(~x.isfinite().all(1), math.nan)


def _sample_size(x: Tensor, metric: str, *others: Tensor) -> int:
    if metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
    size, least = math.prod(x.shape[1:]), 1 if metric == "ambient" else 2
    if x.ndim < 2 or size < least or not x.is_floating_point():
        raise ValueError(
            f"metric {metric!r} needs a batch of samples of at least {least} floats each, "
            f"not {x.dtype} of shape {tuple(x.shape)}"
        )
    for other in others:
        if other.device != x.device:
            raise ValueError(f"the samples are on {x.device}, but a probe or its image is on {other.device}")
    return size


@_library.register("probe", inputs=2, saves=0)
@dataclass
class ProbeKernel(Rule):
    """Inputs (x, v)."""

    order = 0

    def definition(self, x: Tensor, v: Tensor) -> Tensor:
        return probe_definition(x, v, "sphere")

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        return kernels.probe(*inputs), None, ()


@_library.register("traces", inputs=3, saves=1)
@dataclass
class TracesKernels(Rule):
    """Inputs (x, b, c). `metric` is its place in METRICS."""

    metric: int
    order = 1

    def definition(self, x: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return traces_definition(x, b, c, METRICS[self.metric])

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        out, sums = kernels.traces(*kernels.arrange(*inputs), self.metric)
        return out, None, (sums,)

    def backward(
        self, inputs: Any, tangents: Any, saved: Saved, grad: Any, grad_dot: Any, needs: Sequence[bool]
    ) -> Tensors:
        return kernels.traces_backward(kernels.arrange(*inputs), self.metric, saved[0], grad, needs)
