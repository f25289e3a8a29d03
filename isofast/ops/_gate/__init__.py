"""A gated residual connection, y = x + a·h, with a row of the gate a for each sample.

    ẏ = ẋ + aḣ + ȧh        ∇h = ag + ȧġ        ∇ḣ = aġ        ∇a = Σ(gh + ġḣ)        ∇ȧ = Σġh

for cotangents g of y and ġ of ẏ, which are also ∇x and ∇ẋ. Σ sums a sample's tokens. A CPU runs the formulas
in ATen, and so does a compiler, which fuses them with their neighbors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isofast._torch import is_fake, is_traced
from isofast.ops import _backend, _library
from isofast.ops._autograd import apply
from isofast.ops._layout import contiguous
from isofast.ops._rule import Dual, Rule, Saved, Tensors, empty_pair

_TOKENS_PER_PROGRAM = 64  # of the backward, each of which writes a row of partial sums


def _sum_products(total: Tensor | None, *factors: Tensors) -> Tensor | None:
    """Return `total` plus the product of each pair in `factors`. None stands for zero."""
    for a, b in factors:
        if a is not None and b is not None:
            total = a * b if total is None else torch.addcmul(total, a, b)
    return total


@dataclass
class GatedResidual(Rule):
    """Inputs (x, h, gate). x and h are (N, L, C), and the gate is (N, C). The result has x's dtype."""

    order = 2

    def definition(self, x: Tensor, h: Tensor, gate: Tensor) -> Tensor:
        return (x + gate[:, None] * h).to(x.dtype)

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        (x, h, gate), (x_dot, h_dot, gate_dot) = inputs, tangents or (None,) * 3
        a, a_dot = (None if t is None else t.to(x.dtype)[:, None] for t in (gate, gate_dot))
        y_dot = _sum_products(x_dot, (a, h_dot), (a_dot, h))
        if y_dot is not None and y_dot is x_dot:
            y_dot = y_dot.clone()
        return _sum_products(x, (a, h)) if primal else None, y_dot, ()

    def backward(
        self,
        inputs: Any,
        tangents: Tensors | None,
        saved: Saved,
        grad: Any,
        grad_dot: Any,
        needs: Sequence[bool],
    ) -> Tensors:
        (_, h, gate), (_, h_dot, gate_dot) = inputs, tangents or (None,) * 3
        needs, count = (*needs, False, False, False)[:6], len(needs)
        d_h, d_gate, d_h_dot, d_gate_dot = self.compute_branch_gradients(
            inputs[0], Dual(h, h_dot), Dual(gate, gate_dot), grad, grad_dot, (*needs[1:3], *needs[4:])
        )
        d_x, d_x_dot = (None if g is None else g.view_as(g) for g in (grad, grad_dot))
        return (d_x, d_h, d_gate, d_x_dot, d_h_dot, d_gate_dot)[:count]

    def compute_branch_gradients(
        self, x: Tensor, h_pair: Dual, gate_pair: Dual, grad: Any, grad_dot: Any, needs: Sequence[bool]
    ) -> Tensors:
        """Return those of ∇h, ∇a, ∇ḣ and ∇ȧ that `needs` marks."""
        (h, h_dot), (a, a_dot) = h_pair, gate_pair.map(lambda t: t.to(x.dtype)[:, None])
        factors: Any = [(a, grad), (a_dot, grad_dot)], [(grad, h), (grad_dot, h_dot)]
        factors += [(a, grad_dot)], [(grad_dot, h)]
        grads = [
            _sum_products(None, *pairs) if need else None for pairs, need in zip(factors, needs, strict=True)
        ]
        grads[0::2] = (None if g is None else g.to(h.dtype) for g in grads[0::2])
        grads[1::2] = (None if g is None else g.sum(1).to(gate_pair.primal.dtype) for g in grads[1::2])
        return grads


@_library.register("gated_residual", inputs=3, saves=0)
class GatedResidualKernels(GatedResidual):
    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        x, h, gate = (t.contiguous() for t in inputs)
        x_dot, h_dot, gate_dot = map(contiguous, tangents or (None,) * 3, (x, h, gate))
        y, y_dot = empty_pair(x, (primal, bool(tangents)), stacked=False)
        if not is_fake(x):
            from isofast.ops._gate.kernels import launch_forward  # Triton may not be installed

            sources = x if primal else None, h if primal or gate_dot is not None else None, gate
            launch_forward((*sources, x_dot, h_dot, gate_dot, y, y_dot), x.shape)
        return y, y_dot, ()

    def compute_branch_gradients(
        self, x: Tensor, h_pair: Dual, gate_pair: Dual, grad: Any, grad_dot: Any, needs: Sequence[bool]
    ) -> Tensors:
        (h, h_dot), (gate, gate_dot) = h_pair.map(Tensor.contiguous), gate_pair.map(Tensor.contiguous)
        grad, grad_dot = contiguous(grad, x), contiguous(grad_dot, x)
        for_h, for_gate, for_h_dot, for_gate_dot = needs
        reaches_h = grad is not None or gate_dot is not None
        d_h, d_h_dot = empty_pair(h, (for_h and reaches_h, for_h_dot))
        (batch, length, width), sums = x.shape, None
        if for_gate or for_gate_dot:
            shape = 1 + for_gate_dot, batch, -(-length // _TOKENS_PER_PROGRAM), width
            sums = x.new_empty(shape, dtype=torch.float32)
        if not is_fake(x) and any(t is not None for t in (d_h, d_h_dot, sums)):
            from isofast.ops._gate.kernels import launch_backward

            reads_h = for_gate_dot or (for_gate and grad is not None)
            sources = h if reads_h else None, gate, h_dot if for_gate else None, gate_dot, grad, grad_dot
            partial_sums = (*(() if sums is None else sums), None, None)[:2]
            launch_backward((*sources, d_h, d_h_dot, *partial_sums), x.shape, _TOKENS_PER_PROGRAM)
        d_gate, d_gate_dot = (*(() if sums is None else sums.sum(2).to(gate.dtype)), None, None)[:2]
        return d_h, d_gate, d_h_dot, d_gate_dot


def add_gated(x: Dual, h: Dual, gate: Tensor) -> Dual:
    """Return x + gate·h for (N, L, C) pairs and an (N, C) `gate`, in the dtype of x + h."""
    shape, dtype = x.primal.shape, torch.promote_types(x.primal.dtype, h.primal.dtype)
    if len(shape) != 3 or h.primal.shape != shape or gate.shape != shape[::2]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x.primal, h.primal, gate))
        raise ValueError(f"x, h and gate must be (N, L, C), (N, L, C) and (N, C); got {shapes}")
    if x.primal.dtype != dtype:
        x = x.map(lambda t: t.to(dtype))
    has_kernel = all(_backend.select(t) == "triton" for t in (x.primal, h.primal, gate)) and not is_traced()
    has_kernel = has_kernel and x.primal.device == h.primal.device == gate.device
    return apply(GatedResidualKernels() if has_kernel else GatedResidual(), x, h, gate)
