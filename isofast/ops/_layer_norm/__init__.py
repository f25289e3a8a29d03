"""LayerNorm and RMSNorm: `_group_norm`'s formulas with each row as a group, and for RMSNorm without μ, m₁, k₁
and n₁. With a weight and a bias for each sample, it is also adaLN's modulation.

Torch's LayerNorm has a wrong gradient through its tangent, so the definition is written out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isofast._torch import is_fake
from isofast.ops import _backend, _library, _native
from isofast.ops._accumulation import AccumulatingNorm
from isofast.ops._autograd import apply
from isofast.ops._group_norm import standardize
from isofast.ops._layout import contiguous
from isofast.ops._rule import Dual, Rule, Saved, Tensors, empty_pair

_CPU_SHARE = 64  # rows whose weight gradients are summed together


@dataclass
class LayerNorm(Rule):
    """Inputs (x, weight, bias), over x's last axis. Weight and bias are each None, (C,) or (N, C)."""

    eps: float
    rms: bool = False

    def definition(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        def spread(t: Tensor) -> Tensor:
            return t if t.ndim == 1 else t.view(t.shape[0], *[1] * (x.ndim - 2), -1)

        y = x.to(torch.promote_types(x.dtype, torch.float32))
        y = (
            y * ((y * y).mean(-1, keepdim=True) + self.eps).rsqrt()
            if self.rms
            else standardize(y, 1, self.eps)
        )
        y = y if weight is None else y * spread(weight)
        return (y if bias is None else y + spread(bias)).to(x.dtype)


@_library.register("layer_norm", inputs=3, saves=1)
class LayerNormKernels(LayerNorm, AccumulatingNorm):
    order = 2

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        x, x_dot, operands, samples = _arrange(inputs, tangents)
        y, y_dot = results = empty_pair(x, (primal, bool(tangents)), stacked=False)
        if _backend.select(x) != "triton":
            self._launch_cpp((x, x_dot, None, None, *results), operands, samples, None, bool(tangents), False)
            return y, y_dot, ()  # a row is in cache, where its statistics cost little to find again
        stats = x.new_empty((x.numel() // x.shape[-1], 5), dtype=torch.float32)
        if not is_fake(x):
            from isofast.ops._layer_norm.kernels import forward  # Triton may not be installed

            forward(
                (x, x_dot),
                operands,
                results,
                stats,
                samples,
                _get_rotation(inputs),
                self.eps,
                self.rms,
                bool(tangents),
            )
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
        (x, x_dot, operands, samples), pair = _arrange(inputs, tangents), bool(tangents)
        sources = x, x_dot, contiguous(cotangents[0], x), contiguous(cotangents[1], x)
        dots = needs[len(inputs) :]
        results, asked = empty_pair(x, (needs[0], pair and dots[0])), (*needs[1:3], *dots[1:3])
        if _backend.select(x) == "triton" and not is_fake(x):
            from isofast.ops._layer_norm.kernels import backward

            outputs, stats = (*results, *(contiguous(t, x) for t in addends)), saved[0].contiguous()
            settings = samples, _get_rotation(inputs), self.rms, pair
            sums = backward(sources, operands, stats, outputs, any(asked), prior, *settings)
        else:
            parts = -(-x.numel() // (samples * x.shape[-1] * _CPU_SHARE))
            shape = samples, parts, len(asked), x.shape[-1]
            sums = x.new_empty(shape, dtype=torch.float32) if any(asked) else None
            self._launch_cpp((*sources, *results), operands, samples, sums, pair, True)
        return *results, sums

    def reduce_sums(self, sums: Tensor, operands: Tensors, needs: Sequence[bool]) -> list[Any]:
        grads: list[Any] = [None] * 4
        sums = sums.sum(1)
        for i, like in enumerate(operands):
            if like is not None and needs[i]:
                own = len(sums) == 1 or like.ndim == 2 and like.shape[0] == len(sums)
                grads[i] = (sums[:, i] if own else sums[:, i].sum(0)).reshape(like.shape).to(like.dtype)
        return grads

    def _launch_cpp(self, streams: Any, operands: Any, samples: int, sums: Any, *flags: bool) -> None:
        x, width = streams[0], streams[0].shape[-1]
        if not is_fake(x):
            operands = [None if t is None else t.float().contiguous() for t in operands]
            steps = [width if t is not None and t.numel() > width else 0 for t in operands]
            sizes = samples, x.numel() // (samples * width), width, _CPU_SHARE
            where = _native.addresses(streams), _native.addresses(operands), steps, *_native.addresses([sums])
            dtype, threads = _backend.KERNEL_DTYPES.index(x.dtype), torch.get_num_threads()
            _native.cpu.layer_norm(dtype, *sizes, self.eps, *where, self.rms, *flags, threads)


def _arrange(inputs: Any, tangents: Any) -> tuple[Tensor, Tensor | None, list[Any], int]:
    """x, ẋ and (w, b, ẇ, ḃ), all contiguous, and into how many samples their weights divide the rows."""
    x, (x_dot, *dots) = inputs[0].contiguous(), tangents or (None,) * 3
    operands = [None if t is None else t.contiguous() for t in (*inputs[1:3], *dots[:2])]
    for t in operands:
        if t is not None and t.device != x.device:
            raise ValueError(f"layer norm got an input on {x.device} and another on {t.device}")
    samples = max((t.shape[0] for t in operands if t is not None and t.ndim == 2), default=1)
    return x, contiguous(x_dot, x), operands, samples


def _get_rotation(inputs: Any) -> tuple[Any, Any, int, int]:
    """Return the kernels' COS, SIN, `length` and `heads`, which only `rotary.py`'s inputs have."""
    if len(inputs) == 3:
        return None, None, 0, 0
    return inputs[3].contiguous(), inputs[4].contiguous(), *inputs[0].shape[1:3]


def row_norm(x: Dual, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool = False) -> Dual:
    """The rule on a pair, in x's dtype."""
    shape = x.primal.shape
    for name, t in ("weight", weight), ("bias", bias):
        if t is not None and t.shape not in (shape[-1:], (1, *shape[-1:]), (*shape[:-1][:1], *shape[-1:])):
            raise ValueError(f"a {name} of {tuple(t.shape)} does not suit an input of {tuple(shape)}")
    rule = LayerNorm if _backend.select(x.primal) == "plain" else LayerNormKernels
    return apply(rule(float(eps), rms), x, weight, bias)


def _over_shape(x: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float, rms: bool) -> Tensor:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or x.shape[-len(shape) :] != shape or not x.is_floating_point():
        raise ValueError(
            f"layer norm needs floats whose shape ends in {shape}, not {x.dtype} of {tuple(x.shape)}"
        )
    for name, t in (("weight", weight), ("bias", bias)):
        if t is not None and (t.shape != shape or t.device != x.device):
            raise ValueError(f"{name} must be {shape} on {x.device}, not {tuple(t.shape)} on {t.device}")
    if len(shape) == 1:
        return row_norm(Dual.unpack(x), weight, bias, eps, rms).pack()
    weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    return row_norm(Dual.unpack(x.flatten(-len(shape))), weight, bias, eps, rms).pack().view(x.shape)


@torch.compiler.allow_in_graph
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm`, with float32 statistics and a result in x's dtype, under autocast too.

    Forward mode, reverse mode and any two of them in a row run on the kernels.
    """
    return _over_shape(x, normalized_shape, weight, bias, eps, rms=False)


@torch.compiler.allow_in_graph
def rms_norm(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`F.rms_norm`, in the same way as `layer_norm`."""
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _over_shape(x, normalized_shape, weight, None, eps, rms=True)
