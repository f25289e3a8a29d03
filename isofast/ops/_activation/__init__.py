"""GELU and SiLU, alone or gating the other half of their input: y = a·f(z), where x = (a, z) or a = 1.

    ẏ = ȧf + af′ż        ∇ȧ = hf        ∇ż = haf′        ∇a = gf + hf′ż        ∇z = gaf′ + h(ȧf′ + af″ż)

for cotangents g of y and h of ẏ. Each f is z·S(z), with S the normal distribution function or a sigmoid, so
f′ = S + zS′ and f″ = 2S′ + zS″. Torch's own rules are right, but take a dozen passes over memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isofast._torch import is_fake, is_traced
from isofast.ops import _backend, _library, _native
from isofast.ops._autograd import apply
from isofast.ops._layout import contiguous
from isofast.ops._rule import Dual, Pending, Rule, Saved, Tensors, empty_pair

KINDS = GELU, GELU_TANH, SILU = range(3)


@dataclass
class Activation(Rule):
    """One input. If `gated`, the second half of its last axis is z."""

    kind: int
    gated: bool = False

    def definition(self, x: Tensor) -> Tensor:
        a, z = x.chunk(2, -1) if self.gated else (None, x)
        y = F.silu(z) if self.kind == SILU else F.gelu(z, approximate=("none", "tanh")[self.kind])
        return y if a is None else a * y


@_library.register("activation", inputs=1, saves=0)
class ActivationKernels(Activation):
    order = 2

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        x = inputs[0].contiguous()
        like = x.new_empty((*x.shape[:-1], x.shape[-1] // 2)) if self.gated else x
        y, y_dot = results = empty_pair(like, (primal, bool(tangents)), stacked=False)
        self._launch(x, tangents, (None, None), results)
        return y, y_dot, ()

    def postpones(self, inputs: Any, tangents: Tensors, grad_dot: Tensor, needs: Sequence[bool]) -> bool:
        return _backend.select(inputs[0]) == "triton" and not is_traced()

    def backward(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        grad: Any,
        grad_dot: Any,
        needs: Sequence[bool],
        pending: Pending | None = None,
    ) -> Tensors:
        x = inputs[0].contiguous()
        results = empty_pair(x, (needs[0], bool(tangents) and needs[1]))
        postponed = pending.pairs.pop() if pending and pending.pairs else None
        self._launch(x, tangents, (grad, grad_dot), results, postponed)
        return results[: len(needs)]

    def _launch(
        self, x: Tensor, tangents: Any, cotangents: Tensors, results: Tensors, postponed: Any = None
    ) -> None:
        width = x.shape[-1] // 2 if self.gated else x.numel()
        shape = (*x.shape[:-1], width) if self.gated else x.shape
        x_dot = contiguous(tangents[0], x) if tangents else None
        streams = x, x_dot, *(contiguous(g, x, shape) for g in cotangents), *results
        if is_fake(x):
            return
        flags = self.kind, self.gated, bool(tangents), any(g is not None for g in cotangents)
        size = x.numel() // (1 + self.gated)
        if _backend.select(x) == "triton":
            from isofast.ops._activation.kernels import launch  # Triton may not be installed

            (x_dot2,), _, h2 = postponed or ((None,), (), None)
            launch((*streams, contiguous(x_dot2, x), contiguous(h2, x, shape)), size, width, *flags)
        else:
            dtype, addresses = _backend.KERNEL_DTYPES.index(x.dtype), _native.addresses(streams)
            _native.cpu.activation(dtype, size, width, addresses, *flags, torch.get_num_threads())


def activation(x: Dual, kind: int, gated: bool = False) -> Dual:
    """One of `KINDS` on a pair. The kernels' result is contiguous."""
    fused = _backend.select(x.primal) != "plain" and x.primal.ndim > 0
    if gated and x.primal.shape[-1] % 2:
        raise ValueError(f"a gated activation needs an even width, not {x.primal.shape[-1]}")
    return apply((ActivationKernels if fused else Activation)(kind, gated), x)
