"""Attention as a `Rule`, and the choice between its two paths.

With S = s·QKᵀ, P = softmax S and O = PV, the VJP of a cotangent G is

    dP = GVᵀ      δ = Σ P∘dP = Σ G∘O      dS = P∘(dP − δ)      dQ = s·dS K      dK = s·dSᵀQ      dV = PᵀG

where Σ sums each row. The pair is the value in dual numbers, with Ṗ = P∘(Ṡ − Σ P∘Ṡ). The pair's backward
is the VJP in dual numbers, with the cotangent of Ȯ as G and that of O as Ġ: its primal results are the
gradients of the tangents, and its tangent results those of the inputs. So each path has one forward and one
backward, in which an absent tangent drops its terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from isofast._torch import is_fake
from isofast.ops import _backend, _library
from isofast.ops._attention import blocked
from isofast.ops._attention.definition import definition
from isofast.ops._attention.layout import Problem, Result, allocate
from isofast.ops._rule import Dual, Pending, Rule, Saved, Tensors

_CONSTANT_MASK = "the attention kernels do not differentiate the mask"


@_library.register("attention", inputs=4, saves=3)
@dataclass
class Attention(Rule):
    """Inputs (q, k, v, mask), each with four axes. The mask is a constant. A v of None is k."""

    causal: bool
    scale: float
    for_backward: bool = True  # False: save nothing
    stacked: bool = True  # False: give the result and its tangent memory of their own
    order = 2
    in_place = True
    source_index = 1

    def accumulates(self, x: Tensor) -> bool:
        return _backend.select(x) == "triton"

    def definition(self, q: Tensor, k: Tensor, v: Tensor | None, mask: Tensor | None) -> Tensor:
        return definition(q, k, k if v is None else v, mask, self.causal, self.scale)

    def forward(self, inputs: Any, tangents: Tensors | None, primal: bool) -> tuple[Any, Any, Saved]:
        problem = self._problem(inputs, tangents)
        new = partial(allocate, inputs[0], problem.v.primal.shape[3])
        apart = problem.moves and not self.stacked
        out = Result(new((True, False))[0], new((False, True))[1]) if apart else new((True, problem.moves))
        saved = _path(problem).forward(problem, out, self.for_backward)
        return out.primal, out.tangent, tuple(t.detach() for t in saved)  # the result may be among them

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
        if any(needs[3::4]):
            raise NotImplementedError(_CONSTANT_MASK)
        problem, pair = self._problem(inputs, tangents), tangents is not None
        wanted = [(needs[i + 4], needs[i]) if pair else (needs[i], False) for i in range(3)]
        if pair and grad is None and not problem.scores_move:  # then Ȯ = PV̇, which does not depend on V
            wanted[2] = (needs[6], False)
        path, results, keep = _path(problem), [], []
        for index, (x, halves) in enumerate(zip(problem[:3], wanted, strict=True)):
            # The input's gradient is the tangent of a pair's result. Its addend serves as its buffer.
            is_kept = pending is not None and path is blocked and halves[pair] and index in pending.addends
            keep.append((is_kept and not pair, is_kept and pair))
            is_new = halves[0] and not keep[-1][0], halves[1] and not keep[-1][1]
            buffers = [*allocate(x.primal, x.primal.shape[3], is_new, True)]
            if is_kept:
                buffers[pair] = pending.addends.pop(index)  # type: ignore[union-attr]
            results.append(Result(*buffers))
        dq, dk, dv = results
        if not is_fake(inputs[0]):
            g, is_shared = Dual(grad_dot, grad) if pair else Dual(grad), inputs[2] is None
            if path is blocked:
                blocked.backward(problem, saved, g, dq, dk, dk if is_shared else dv, keep)
            else:
                terms = allocate(inputs[1], inputs[1].shape[3], wanted[1]) if is_shared else dv
                path.backward(problem, saved, g, dq, dk, terms)
                for total, term in zip(dk, terms, strict=True) if is_shared else ():
                    if total is not None and term is not None:
                        total.add_(term)
        vjp = dq.primal, dk.primal, dv.primal, None
        return (dq.tangent, dk.tangent, dv.tangent, None, *vjp) if pair else vjp

    def _problem(self, inputs: Any, tangents: Tensors | None) -> Problem:
        *dots, mask_dot = tangents or [None] * 4
        if mask_dot is not None:
            raise NotImplementedError(_CONSTANT_MASK)
        q, k, v = map(Dual, inputs[:3], dots)
        return Problem(q, k, k if inputs[2] is None else v, inputs[3], self.causal, self.scale)


def _path(problem: Problem) -> Any:
    if _backend.select(problem.q.primal) != "triton":
        return blocked
    from isofast.ops._attention import flash  # Triton may not be installed

    return flash if flash.serves(problem) else blocked
