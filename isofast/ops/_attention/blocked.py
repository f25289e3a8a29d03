"""Attention on torch's batched matmul, a block of whole score rows at a time.

This is the CPU's path, and the GPU's for heads too wide for the flash kernels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isofast._torch import is_fake, share_memory
from isofast.ops import _backend, _onednn
from isofast.ops._attention import rows
from isofast.ops._attention.definition import future
from isofast.ops._attention.layout import Problem, Result, Wanted
from isofast.ops._rule import Dual, Saved

_MIN_ROWS = 64  # thinner products run well below the matmul's peak
_CAUSAL_ROWS = 128  # thin enough to skip most of the hidden half


class _Block(NamedTuple):
    """Indices into tensors whose batch and head axes are merged."""

    heads: slice
    queries: slice
    keys: slice
    whole: bool = False  # the only block, which needs no slicing

    def of_queries(self, x: Any) -> Any:
        return x if self.whole else type(x)(*(t if t is None else t[self.heads, self.queries] for t in x))

    def of_keys(self, x: Any) -> Any:
        return x if self.whole else type(x)(*(t if t is None else t[self.heads, self.keys] for t in x))


class _Plan:
    """How one problem is cut into blocks, and its inputs as (batch·heads, length, width) operands."""

    def __init__(self, problem: Problem) -> None:
        q = problem.q.primal
        batch, self.heads, self.queries, width = q.shape
        self.problem, self.count, self.keys = problem, batch * self.heads, problem.k.primal.shape[2]
        on_gpu = _backend.select(q) == "triton"
        # float16 lacks the range for Ṗ and dS, and a CPU has no half product with a float32 result.
        self.dtype = q.dtype if on_gpu and q.dtype == torch.bfloat16 else torch.float32
        self.q, self.k, self.v = (self.operand(x) for x in problem[:3])
        self.softmax = _row_kernels(on_gpu, self.keys)

        # Scores not much larger than Q are cheaper to save than to compute again.
        self.small = self.keys <= 4 * width and self.queries * self.keys <= 2**18
        share = self.count * self.queries * self.keys // (1 if self.small else 16)
        least, most = (2**20, 2**25) if on_gpu else (2**18, 2**18 * torch.get_num_threads())
        size = min(max(share, least), most)
        self.rows = self.queries if self.small else min(self.queries, max(_MIN_ROWS, size // self.keys))
        if problem.causal and not (self.small or on_gpu):
            self.rows = min(self.rows, _CAUSAL_ROWS)
        # A block holds whole samples or an equal part of one, so that it is also a slice of the mask.
        fit = max(1, size // (self.rows * self.keys))
        self.step = fit - fit % self.heads or next(n for n in range(fit, 0, -1) if self.heads % n == 0)

    def operand(self, x: Dual) -> Dual:
        return x.map(lambda t: t.to(self.dtype).flatten(0, 1))

    def blocks(self) -> Iterator[_Block]:
        for head in range(0, self.count, self.step):
            for row in range(0, self.queries, self.rows):
                end = min(row + self.rows, self.queries)
                keys = min(end, self.keys) if self.problem.causal and not self.small else self.keys
                whole = self.step >= self.count and self.rows == self.queries and keys == self.keys
                heads = slice(head, min(head + self.step, self.count))
                yield _Block(heads, slice(row, end), slice(0, keys), whole)

    def scores(self, block: _Block, out: Dual | None = None) -> Dual:
        """The masked scores of a block, in float32."""
        scores = _inner(block.of_queries(self.q), block.of_keys(self.k), self.problem.scale, out)
        if self.problem.mask is not None:
            first, size = block.heads.start, block.heads.stop - block.heads.start
            samples = slice(first // self.heads, math.ceil(block.heads.stop / self.heads))
            heads = slice(first % self.heads, first % self.heads + size)
            parts = zip((samples, heads, block.queries, block.keys), self.problem.mask.shape, strict=True)
            mask = self.problem.mask[tuple(part if n > 1 else slice(None) for part, n in parts)]
            bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            scores.primal.unflatten(0, (-1, min(size, self.heads))).add_(bias)
        if self.problem.causal:
            diagonal = scores.primal[..., block.queries.start :]
            diagonal.masked_fill_(future(diagonal.shape[1], diagonal.shape[2], diagonal.device), -math.inf)
        return scores


def _row_kernels(on_gpu: bool, keys: int) -> Any:
    if not on_gpu:
        return rows
    from isofast.ops._attention import rows_triton  # Triton may not be installed

    return rows_triton if keys <= rows_triton.MAX_KEYS else rows


def _matmul(out: Tensor, a: Tensor, b: Tensor, alpha: float, add: bool) -> None:
    sides = *a.shape[1:], b.shape[2]
    if _onednn.WIDE and min(sides) >= 64 and math.prod(sides) >= 2**24 and _onednn.serves(a):
        _onednn.matmul(out, a, b, alpha, add)
    elif out.dtype == a.dtype:
        out.baddbmm_(a, b, beta=int(add), alpha=alpha)
    elif out.is_cuda:
        torch.baddbmm(out, a, b, out_dtype=out.dtype, beta=int(add), alpha=alpha, out=out)
    else:  # only CUDA has `out_dtype`
        out.baddbmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add), alpha=alpha)


def _product(out: Result | Dual, a: Dual, b: Dual, alpha: float = 1.0, add: Wanted = (False, False)) -> None:
    """Write alpha·ab and its tangent to `out`. `add` says for each whether it is added instead."""
    add_primal, add_tangent = add
    if out.primal is not None:
        _matmul(out.primal, a.primal, b.primal, alpha, add_primal)
    for x, y in ((a.tangent, b.primal), (a.primal, b.tangent)):
        if out.tangent is not None and x is not None and y is not None:
            _matmul(out.tangent, x, y, alpha, add_tangent)
            add_tangent = True


def _transpose(x: Dual) -> Dual:
    return x.map(lambda t: t.mT)


def _empty_inner(a: Dual, b: Dual) -> Dual:
    primal = a.primal.new_empty(*a.primal.shape[:2], b.primal.shape[1], dtype=torch.float32)
    return Dual(primal, None if a.tangent is None and b.tangent is None else torch.empty_like(primal))


def _inner(a: Dual, b: Dual, alpha: float = 1.0, out: Dual | None = None) -> Dual:
    """alpha·abᵀ in float32."""
    out = out or _empty_inner(a, b)
    _product(out, a, _transpose(b), alpha)
    return out


def _workspace(
    result: Result, dtype: torch.dtype, zero: bool = False, keep: Wanted = (False, False)
) -> Result:
    """Where the products for `result` go: its own memory, if its dtype and layout allow.

    The halves marked in `keep` start with their values in `result`.
    """

    def one(t: Tensor, is_kept: bool) -> Tensor:
        if t.dtype != dtype or not t.is_contiguous():
            t = t.new_empty(t.shape, dtype=dtype).copy_(t) if is_kept else t.new_empty(t.shape, dtype=dtype)
        return (t.zero_() if zero and not is_kept else t).flatten(0, 1)

    return Result(*(t if t is None else one(t, is_kept) for t, is_kept in zip(result, keep, strict=True)))


def _deliver(result: Result, workspace: Result) -> None:
    for target, source in zip(result, workspace, strict=True):
        if target is not None and source is not None and not share_memory(target, source):
            target.copy_(source.view(target.shape))


def forward(problem: Problem, out: Result, for_backward: bool) -> Saved:
    """Fill `out`. Returns the scores if they are small, and otherwise nothing."""
    plan, masked = _Plan(problem), problem.mask is not None
    kept = _empty_inner(plan.q, plan.k) if plan.small and for_backward else None
    work = _workspace(out, plan.dtype)
    for block in () if is_fake(problem.q.primal) else plan.blocks():
        p = plan.softmax.weights(plan.scores(block, kept and block.of_queries(kept)), masked, plan.dtype)
        _product(block.of_queries(work), p, block.of_keys(plan.v))
        del p
    _deliver(out, work)
    return tuple(t for t in kept or () if t is not None)


def backward(
    problem: Problem, saved: Saved, g: Dual, dq: Result, dk: Result, dv: Result, keep: Sequence[Wanted]
) -> None:
    """Fill `dq`, `dk` and `dv` with the VJP of `g` and its tangent, added to the halves marked in `keep`.

    If `dv` is `dk`, it gets the sum of both.
    """
    plan, masked = _Plan(problem), problem.mask is not None
    kept = Dual(*saved[: 1 + problem.scores_move]) if saved else None
    g = plan.operand(g)
    add = plan.rows < plan.queries or (problem.causal and not plan.small)  # no one block covers dK and dV
    work_q, dtype = _workspace(dq, plan.dtype, keep=keep[0]), torch.float32 if add else plan.dtype
    work_k = _workspace(dk, dtype, add, keep[1])
    work_v = work_k if dv is dk else _workspace(dv, dtype, add, keep[2])
    add_k, add_v = (True, True) if add else keep[1], (True, True) if add or dv is dk else keep[2]
    for block in plan.blocks():
        scores, g_block = block.of_queries(kept) if kept else plan.scores(block), block.of_queries(g)
        p, ds = plan.softmax.gradients(scores, _inner(g_block, block.of_keys(plan.v)), masked, plan.dtype)
        _product(block.of_queries(work_q), ds, block.of_keys(plan.k), problem.scale, keep[0])
        _product(block.of_keys(work_k), _transpose(ds), block.of_queries(plan.q), problem.scale, add_k)
        _product(block.of_keys(work_v), _transpose(p), g_block, 1.0, add_v)
        del scores, p, ds
    for result, work in ((dq, work_q), (dk, work_k), (dv, work_v))[: 2 if dv is dk else 3]:
        _deliver(result, work)
