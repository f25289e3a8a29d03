"""Launches the flash kernels."""

from typing import Any

import torch
from torch import Tensor

from isofast._torch import is_fake
from isofast.ops._attention import stored_weights, tiling
from isofast.ops._attention.flash_kernels import forward_kernel, key_kernel, query_kernel
from isofast.ops._attention.layout import Problem, Result
from isofast.ops._attention.tiling import Tile, serves
from isofast.ops._rule import Dual, Saved
from isofast.ops._tiles import LAUNCH_OPTIONS

__all__ = ["backward", "forward", "serves"]

_ABSENT = Result(None, None)
_KERNELS = {
    "forward": forward_kernel,
    **dict.fromkeys(("dq", "dq_store"), query_kernel),
    **dict.fromkeys(("dk", "dv", "dkv"), key_kernel),
    "products": stored_weights.product_kernel,
}


def _strides(x: Tensor) -> list[int]:
    # The stride of an axis of size 1 is arbitrary. As zero it broadcasts, and spoils no alignment.
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    """`x` as the kernels take it. It is copied only if its rows are not contiguous and aligned."""
    if x is None:
        return None
    batch, head, row, column = _strides(x)
    misaligned = x.shape[3] % 8 == 0 and ((batch | head | row) % 8 or x.data_ptr() % 16)
    if column != (x.shape[3] > 1) or misaligned or row >= tiling.MAX_ROW_STRIDE:
        x = x.clone(memory_format=torch.contiguous_format)
        batch, head, row, _ = _strides(x)
    return x, batch, head, row


def _views(*pairs: Dual | Result) -> list[Any]:
    return [_view(x) for pair in pairs for x in pair]


def _mask_view(mask: Tensor | None) -> tuple[Any, ...] | None:
    if mask is None:
        return None
    batch, head, query, key = _strides(mask)
    view = mask.view(torch.uint8) if mask.dtype == torch.bool else mask, batch, head, key
    return (*view, query) if query else view


def _launch(tile: Tile, sweep: str, problem: Problem, arguments: tuple[Any, ...], head_count: int) -> None:
    """Run one sweep on `head_count` heads, counted over all samples."""
    q = problem.q.primal
    (_, heads, queries, width), (keys, v_width) = q.shape, problem.v.primal.shape[2:]
    owned, walked = (queries, keys) if sweep in tiling.QUERY_SWEEPS else (keys, queries)
    _KERNELS[sweep][(head_count * -(-owned // tile.rows),)](
        *arguments,
        heads,
        queries,
        keys,
        problem.scale,
        WIDTH=width,
        V_WIDTH=v_width,
        CAUSAL=problem.causal,
        PRECISION=tiling.precision(q.dtype),
        RESCALE=q.dtype == torch.float16 and (sweep != "forward" or problem.scores_move),
        ROWS=tile.rows,
        STEP=tile.step,
        RAGGED=walked % tile.step != 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **LAUNCH_OPTIONS,
    )


def forward(problem: Problem, out: Result, for_backward: bool) -> Saved:
    """Fill `out`. Returns the softmax's statistics, then `out` in float32."""
    q = problem.q.primal
    stats = q.new_empty(*q.shape[:2], 3, q.shape[2], dtype=torch.float32) if for_backward else None
    exact = _ABSENT
    if for_backward and q.dtype != torch.float32:
        exact = Result(*(x if x is None else torch.empty_like(x, dtype=torch.float32) for x in out))
    if not is_fake(q):
        inputs = *_views(*problem[:3]), _mask_view(problem.mask)
        call = "forward", problem, (*inputs, *_views(out, exact), stats), q.shape[0] * q.shape[1]
        _launch(tiling.select_tile(_launch, *call), *call)
    return (
        () if stats is None else (stats, *(x for x in (out if exact is _ABSENT else exact) if x is not None))
    )


def backward(problem: Problem, saved: Saved, g: Dual, dq: Result, dk: Result, dv: Result) -> None:
    """Fill `dq`, `dk` and `dv` with the VJP of `g` and its tangent."""
    stats, out = saved[0], Dual(*saved[1 : 2 + problem.moves])
    delta = stats.new_empty(*stats.shape[:2], 2, stats.shape[3])
    shared = *_views(*problem[:3]), _mask_view(problem.mask), *_views(g), stats, delta
    needs = [x.primal is not None or x.tangent is not None for x in (dq, dk, dv)]
    call = problem, shared, _views(out, dq), _views(dk), _views(dv), needs
    _run_plan(tiling.select_plan(_run_plan, problem, all(needs), call), *call)


def _run_plan(
    plan: str, problem: Problem, shared: Any, out_and_dq: Any, dk: Any, dv: Any, needs: list[bool]
) -> None:
    """Run the sweeps of one of `tiling.select_plan`'s plans. The tensors are given as views."""
    q, (needs_dq, needs_dk, needs_dv) = problem.q.primal, needs
    head_count = q.shape[0] * q.shape[1]
    sweeps: list[tuple[str, tuple[Any, ...], int]] = []
    if plan == "stored":
        group_size = tiling.count_stored_heads(problem)
        p, ds = stored_weights.allocate_weights(problem, group_size)
        for first in range(0, head_count, group_size):
            count = min(group_size, head_count - first)
            sweeps.append(("dq_store", (*shared, *out_and_dq, p, ds, first), count))
            sweeps.append(("products", (p, ds, *shared[:2], *shared[7:9], *dk, *dv, first), count))
    else:
        if needs_dq or needs_dk:
            sweeps.append(("dq", (*shared, *out_and_dq, None, None, 0), head_count))
        if needs_dk and needs_dv and plan == "fused":
            sweeps.append(("dkv", (*shared, *dk, *dv), head_count))
        else:
            sweeps += [("dk", (*shared, *dk, None, None), head_count)] * needs_dk
            sweeps += [("dv", (*shared, None, None, *dv), head_count)] * needs_dv
    for sweep, arguments, count in sweeps:
        call = sweep, problem, arguments, count
        _launch(tiling.select_tile(_launch, *call), *call)
