"""Which problems the flash kernels take, and the plans and tiles among which the tuner selects.

A *plan* names the sweeps of a backward, after the one for dQ:

    fused     dK and dV in one sweep
    split     in one sweep each, where four accumulators would not fit in registers
    stored    as matrix products of the P and dS that the first sweep stores: see `stored_weights.py`

The first entry of each list is the fixed default. No plan uses atomics, so each one repeats its results.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from isofast.ops._attention import stored_weights
from isofast.ops._attention.layout import Problem
from isofast.ops._tuner import Tuner


class Card(NamedTuple):
    arch: int
    shared: int  # bytes a block
    processor_count: int = 132


class Tile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


class _Variant(NamedTuple):
    """What determines the candidates for a problem."""

    card: Card
    dtype: torch.dtype
    width: int  # the larger head width, rounded up to a multiple of 16
    has_tangent: bool
    mask_bytes: int  # of an element, if the mask differs between queries; otherwise 0


QUERY_SWEEPS = ("forward", "dq", "dq_store")  # whose programs own queries; the others' own keys
MAX_ROW_STRIDE = 2**23
_FULL_GRID = 128 * 128  # rows that give each multiprocessor of a large card about one program of 128
_MAX_STORED_RATIO, _MAX_STORED_BYTES = 24, 2**30  # of the stored weights: over Q's size, and in all

# (with tangents, largest head width) → sweep → tiles, for half precision.
# fmt: off
_Table = dict[str, list[tuple[int, int, int, int]]]
_HOPPER: dict[tuple[bool, int], _Table] = {
    (False, 32): {"forward": [(128, 64, 4, 3)], "dq": [(64, 64, 4, 3)], "dkv": [(64, 64, 4, 3)]},
    (False, 64): {
        "forward": [(128, 64, 8, 3), (128, 128, 8, 3)],
        "dq": [(128, 64, 8, 3), (64, 64, 4, 2)],
        "dkv": [(64, 64, 4, 3), (128, 64, 8, 3)],
    },
    (False, 128): {
        "forward": [(128, 64, 8, 3), (128, 128, 8, 3)],
        "dq": [(128, 64, 8, 3), (64, 64, 4, 2)],
        "dkv": [(64, 32, 4, 3), (128, 64, 8, 3)],
    },
    (False, 160): {"forward": [(128, 64, 8, 3)], "dq": [(128, 32, 8, 3)], "dkv": [(64, 16, 4, 3)]},
    (True, 32): {
        "forward": [(64, 64, 4, 3), (128, 64, 8, 3)],
        "dq": [(64, 64, 4, 3), (64, 32, 4, 3)],
        "dkv": [(64, 32, 4, 3), (64, 64, 4, 3)],
    },
    (True, 64): {
        "forward": [(128, 64, 8, 3), (64, 64, 4, 2)],
        "dq": [(64, 64, 4, 2), (128, 64, 8, 3)],
        "dkv": [(128, 32, 8, 3), (64, 32, 4, 3)],
    },
    (True, 96): {
        "forward": [(128, 32, 8, 3), (128, 64, 8, 3), (64, 32, 4, 3)],
        "dq": [(128, 32, 8, 3), (64, 32, 4, 2)],
        "dk": [(128, 32, 8, 3), (64, 32, 4, 2)],
        "dv": [(128, 32, 8, 3), (64, 32, 4, 3)],
        "dkv": [(64, 16, 4, 3)],
    },
    (True, 128): {
        "forward": [(128, 32, 8, 3), (128, 64, 8, 2), (64, 32, 4, 2)],
        "dq": [(128, 32, 8, 3)],
        "dk": [(128, 32, 8, 2)],
        "dv": [(128, 32, 8, 3), (128, 64, 8, 2)],
    },
    (True, 160): {
        "forward": [(128, 16, 8, 3), (64, 32, 4, 2)],
        "dq": [(128, 16, 8, 3), (64, 16, 4, 3)],
        "dk": [(128, 16, 8, 3), (64, 16, 4, 3)],
        "dv": [(128, 16, 8, 3), (64, 32, 4, 2)],
    },
}
_OTHERS: dict[tuple[bool, int], _Table] = {
    (False, 32): {"forward": [(128, 64, 4, 3)], "dq": [(64, 64, 4, 3)], "dkv": [(64, 64, 4, 3)]},
    (False, 64): {
        "forward": [(128, 64, 8, 3), (128, 64, 4, 3)],
        "dq": [(64, 64, 4, 3), (128, 32, 4, 3)],
        "dkv": [(64, 32, 4, 3), (128, 64, 8, 2)],
    },
    (False, 128): {
        "forward": [(128, 32, 8, 3), (128, 64, 8, 3)],
        "dq": [(128, 32, 8, 3), (64, 32, 4, 2)],
        "dkv": [(64, 32, 4, 3), (128, 32, 8, 2)],
    },
    (True, 32): {
        "forward": [(64, 64, 4, 3), (128, 32, 4, 3)],
        "dq": [(64, 32, 4, 3), (64, 64, 4, 2)],
        "dkv": [(64, 32, 4, 3), (128, 32, 8, 2)],
    },
    (True, 64): {
        "forward": [(64, 32, 4, 3), (128, 64, 8, 2)],
        "dq": [(64, 32, 4, 2), (128, 32, 8, 3)],
        "dkv": [(64, 16, 4, 3), (128, 16, 8, 3)],
    },
    (True, 128): dict.fromkeys(("forward", "dq", "dk", "dv"), [(32, 32, 4, 2), (64, 16, 4, 2)]),
}
# fmt: on
# Three TF32 products make one of float32, and each operand is held as two halves.
_FLOAT32: dict[bool, _Table] = {
    False: dict.fromkeys(("forward", "dq", "dkv"), [(64, 32, 4, 2)]),
    True: dict.fromkeys(("forward", "dq", "dk", "dv"), [(64, 16, 4, 2)]),
}
_STORED: _Table = {"dq_store": [(128, stored_weights.BLOCK_KEYS.value, 8, 3)], "products": [(128, 32, 8, 5)]}


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(90, 232_448)
    if torch.version.hip:
        return Card(0, 0)
    properties: Any = torch.cuda.get_device_properties(device)
    arch = 10 * properties.major + properties.minor
    return Card(arch, properties.shared_memory_per_block_optin, properties.multi_processor_count)


def _width(problem: Problem) -> int:
    return (max(problem.q.primal.shape[3], problem.v.primal.shape[3]) + 15) // 16 * 16


def serves(problem: Problem) -> bool:
    """Wider heads would spill their accumulators, and run better as batched matmuls."""
    q = problem.q.primal
    arch = card(q.device).arch
    half_limit, float32_limit = (160, 64) if arch == 90 else (128, 32)
    limit = float32_limit if q.dtype == torch.float32 else half_limit
    return arch >= 80 and _width(problem) <= limit and _offsets_fit(problem)


def _offsets_fit(problem: Problem) -> bool:
    """Offsets have 64 bits, except inside a tile and inside one head's mask, where that costs registers."""
    mask = problem.mask
    reach = 0 if mask is None else sum((mask.shape[axis] - 1) * mask.stride(axis) for axis in (2, 3))
    return reach < 2**31 and problem.q.primal.shape[1] * _width(problem) < MAX_ROW_STRIDE


def precision(dtype: torch.dtype) -> str:
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


def _describe_variant(problem: Problem) -> _Variant:
    q, mask = problem.q.primal, problem.mask
    mask_bytes = mask.element_size() if mask is not None and mask.shape[2] > 1 else 0
    return _Variant(card(q.device), q.dtype, _width(problem), problem.moves, mask_bytes)


def _bucket_problem(problem: Problem) -> tuple[int, ...]:
    """What else affects the speed, with the sizes rounded to powers of two."""
    batch, heads, queries, _ = problem.q.primal.shape
    keys = problem.k.primal.shape[2]
    return (batch * heads).bit_length(), queries.bit_length(), keys.bit_length(), problem.causal


def _get_table(variant: _Variant) -> _Table:
    if variant.dtype == torch.float32:
        return _FLOAT32[variant.has_tangent]
    tables = _HOPPER if variant.card.arch == 90 else _OTHERS
    return tables[min(k for k in tables if k[0] == variant.has_tangent and k[1] >= variant.width)]


def _list_tiles(variant: _Variant, sweep: str, is_small_grid: bool, *_: Any) -> list[Tile]:
    """The table's tiles, adapted to the grid, the registers and the shared memory."""
    table, (arch, shared, _count) = _get_table(variant) | _STORED, variant.card
    row_bytes = variant.width * variant.dtype.itemsize * (1 + variant.has_tangent)
    tiles: list[Tile] = []
    for rows, step, warps, stages in table.get(sweep) or table["dkv"]:
        if rows == 128 and is_small_grid and variant.width <= 128:  # wider heads would spill
            rows, warps = 64, 4
        if variant.mask_bytes or variant.dtype == torch.float16 and variant.has_tangent:
            step = min(step, 32)  # both need more registers
        if sweep == "products":
            fixed, stage_bytes = 0, step * (row_bytes + 4 * rows)
        else:
            fixed = rows * row_bytes * (1 if sweep in ("forward", "dv") else 2) + 3072
            stage_bytes = 2 * step * row_bytes + rows * step * variant.mask_bytes
        buffers = (shared - fixed) // stage_bytes  # before Hopper, one of the stages lives in registers
        stages = max(1, min(stages, buffers + (arch not in range(90, 120))))
        if buffers > 0 or not tiles:
            tiles.append(Tile(rows, step, warps, stages))
    return list(dict.fromkeys(tiles))


def _list_plans(variant: _Variant, can_store: bool, *_: Any) -> list[str]:
    table = _get_table(variant)
    return ["split"] * ("dk" in table) + ["fused"] * ("dkv" in table) + ["stored"] * can_store


_tile_tuner, _plan_tuner = (Tuner[Any](f, Path(__file__).parent) for f in (_list_tiles, _list_plans))


def select_tile(launch: Callable[..., None], sweep: str, problem: Problem, *args: Any) -> Tile:
    """The tile for `launch(tile, sweep, problem, *args)`, which may be called to time the candidates."""
    q = problem.q.primal
    batch, heads, owned, _ = (q if sweep in QUERY_SWEEPS else problem.k.primal).shape
    is_small_grid = owned <= 64 or batch * heads * owned < _FULL_GRID
    key = _describe_variant(problem), sweep, is_small_grid, _bucket_problem(problem)
    return _tile_tuner.select(q.device, key, launch, sweep, problem, *args)


def select_plan(run: Callable[..., None], problem: Problem, needs_all: bool, args: tuple[Any, ...]) -> str:
    """The plan for `run(plan, *args)`. `needs_all` says that dQ, dK and dV are all requested."""
    variant = _describe_variant(problem)
    if not needs_all:
        return _list_plans(variant, False)[0]
    key = variant, count_stored_heads(problem) > 0, _bucket_problem(problem)
    return _plan_tuner.select(problem.q.primal.device, key, run, *args)


def count_stored_heads(problem: Problem) -> int:
    """For how many heads at a time the stored plan holds P and dS, or 0 if that plan does not apply.

    Each group of heads must fill the GPU, in memory that is linear in the length. Only bfloat16 has the
    range for unscaled weights, and narrow heads recompute the weights faster than they could read them.
    """
    q, gpu = problem.q.primal, card(problem.q.primal.device)
    if q.dtype != torch.bfloat16 or problem.causal or not problem.scores_move or gpu.arch != 90:
        return 0
    if not 64 < _width(problem) <= 128 or problem.mask is not None and problem.mask.shape[2] > 1:
        return 0
    batch, heads, queries, _ = q.shape
    max_bytes = min(_MAX_STORED_RATIO * 2 * q.numel(), _MAX_STORED_BYTES)
    head_bytes = stored_weights.count_head_bytes(queries, problem.k.primal.shape[2])
    max_count = min(batch * heads, max_bytes // head_bytes)
    return _find_group_size(max_count, -(-queries // 128), gpu.processor_count)


@functools.lru_cache(maxsize=1024)
def _find_group_size(max_count: int, programs_per_head: int, processor_count: int) -> int:
    """The head count whose last wave of programs leaves the fewest multiprocessors idle, or 0 if many are."""

    def compute_utilization(count: int) -> float:
        program_count = count * programs_per_head
        return program_count / (program_count + -program_count % processor_count)

    best = max(range(max_count, 0, -1), key=compute_utilization, default=0)
    return best if best and compute_utilization(best) >= 0.7 else 0
