"""How GroupNorm's Triton kernels are tiled and launched."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from isofast.ops._group_norm.kernels import finish, map_pixels, sum_pixels, whole_image
from isofast.ops._rule import Tensors
from isofast.ops._tiles import LAUNCH_OPTIONS
from isofast.ops._tuner import Tuner

_STREAMS = ("X", "X_DOT", "G", "H", "OUT", "OUT_DOT", "ADD", "ADD_DOT")
_OPERANDS = ("W", "B", "OFF", "W_DOT", "B_DOT", "OFF_DOT")
_STEPS = tuple(f"{name.lower()}_step" for name in _OPERANDS)

_SLAB = 64  # channels: one 128-byte line in half precision
_PROCESSORS = 128  # about those of a large card
_MEMBERS = 32  # of the usual groups at most. They share a tile, since each size is a compilation of each rule

Plan = list[tuple[Any, int, dict[str, int]]]  # each launch's kernel, program count and sizes


class Config(NamedTuple):
    """The choices that the tuner makes. None leaves one to the sizes."""

    single_launch: bool | None = None
    tile_count: int | None = None  # for each program, in three launches
    slab: int = _SLAB
    warps: int = 4  # doubled in a single launch on all but tiny images


def _list_configs(batch_bits: int, pixel_bits: int, channels: int, *_: Any) -> list[Config]:
    configs = [Config(), Config(False, 8), Config(False, 64)]  # the tile count needs no compilation
    if channels % (2 * _SLAB) == 0:
        configs.append(Config(False, slab=2 * _SLAB, warps=8))
    if pixel_bits <= 13:
        configs.append(Config(True, slab=_SLAB // 2))
    return configs


_tuner = Tuner(_list_configs, Path(__file__).parent)


@lru_cache(maxsize=1024)
def _plan(config: Config, batch: int, pixels: int, channels: int, groups: int, pair: bool) -> Plan:
    """By default, one launch where whole images keep the card busy, or are tiny anyway; otherwise three."""
    vec, members = math.gcd(channels, 8), channels // groups
    per_warp = 256 if pair else 512  # elements of a tile; a pair needs twice the registers for each
    sizes = {"pixels": pixels, "units": channels // vec, "members": members, "VEC": vec}
    block_m = next_power_of_2(members)

    unit = math.lcm(members, vec)
    slab = min(channels, unit * max(1, config.slab // unit))
    block_c, programs = next_power_of_2(slab), batch * cdiv(channels, slab)
    is_small = pixels * block_c <= (1 << 16 if programs >= _PROCESSORS else 1 << 14)
    if block_c <= 4 * _SLAB and (is_small if config.single_launch is None else config.single_launch):
        warps, block_g = (
            config.warps if pixels * block_c <= 4096 else 2 * config.warps,
            next_power_of_2(slab // members),
        )
        if block_g <= 2 * warps and block_m <= _MEMBERS:  # two elements a thread
            block_g, block_m = 2 * warps, _MEMBERS
        sizes |= {"chunk": pixels, "splits": 1, "slab_units": slab // vec, "span": slab // members}
        sizes |= {"BLOCK_P": warps * per_warp // block_c, "BLOCK_C": block_c, "num_warps": warps}
        return [(whole_image, programs, sizes | {"BLOCK_G": block_g, "BLOCK_M": block_m})]

    slab = min(config.slab, next_power_of_2(channels))
    block_p, programs = config.warps * per_warp // slab, batch * cdiv(channels, slab)
    tiles = config.tile_count or min(max(programs * cdiv(pixels, block_p) // (4 * _PROCESSORS), 4), 32)
    splits, block_m = cdiv(pixels, tiles * block_p), max(8, block_m)
    sizes |= {"chunk": tiles * block_p, "splits": splits, "slab_units": slab // vec, "span": 1}
    sizes |= {"BLOCK_P": block_p, "BLOCK_C": slab, "REVERSE": True, "num_warps": config.warps}
    finishing = {"BLOCK_G": 1, "BLOCK_M": block_m, "BLOCK_S": max(1, 512 // block_m)}
    finishing["num_warps"] = 4 if block_m <= 512 else 16
    return [
        (sum_pixels, programs * splits, sizes),
        (finish, batch * groups, sizes | finishing),
        (map_pixels, programs * splits, sizes),
    ]


def launch(
    streams: Sequence[Any],
    rows: Tensors,
    stats: Tensor,
    grads: Tensor | None,
    groups: int,
    eps: float,
    pair: bool,
    backward: bool,
    silu: bool,
    prior: Tensor | None,
) -> None:
    """Run one rule. `streams` are channels-last and `rows` are (N, C), in the order of the names above."""
    x = streams[0]
    batch, channels = x.shape[:2]
    pixels = x.numel() // (batch * channels)
    steps = [0 if t is None else t.stride(0) for t in rows]
    given = dict(zip((*_STREAMS, *_OPERANDS, *_STEPS), (*streams, *rows, *steps), strict=True))
    # An absent OFF, GRADS or PRIOR is never read or written, so any float32 tensor can stand in for it.
    has_off, has_grads = given["OFF"] is not None, grads is not None
    given |= {"OFF": given["OFF"] if has_off else stats, "has_off": int(has_off)}
    given |= {"GRADS": grads if has_grads else stats, "has_grads": has_grads + (prior is not None)}
    given |= {"PRIOR": stats if prior is None else prior}
    given |= {"STATS": stats, "eps": eps}
    given |= {"PAIR": pair, "BACKWARD": backward, "SILU": silu, "STAGES": 4 if x.element_size() == 2 else 3}
    args = given, (batch, pixels, channels, groups, pair)
    absent = tuple([t is None for t in streams])  # each stream takes shared memory and bandwidth
    key = batch.bit_length(), pixels.bit_length(), channels, groups, x.dtype, absent, pair, silu
    _launch_config(_tuner.select(x.device, key, _launch_config, *args), *args)


def _launch_config(config: Config, given: dict[str, Any], shape: tuple[Any, ...]) -> None:
    plan = _plan(config, *shape)
    dtype = torch.float32 if given["BACKWARD"] else torch.float64
    given["SUMS"] = given["X"].new_empty((shape[0], plan[0][2]["splits"] + 1, 4, shape[2]), dtype=dtype)
    for kernel, programs, sizes in plan:
        if kernel is map_pixels and given["OUT"] is None and given["OUT_DOT"] is None:
            break
        named = given | sizes
        arguments = {name: named[name] for name in kernel.arg_names}
        kernel[(programs,)](**arguments, num_warps=sizes["num_warps"], **LAUNCH_OPTIONS)
