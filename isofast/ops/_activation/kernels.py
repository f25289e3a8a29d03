"""The activations in Triton: one kernel for all four rules. A pointer of None is an absent tensor."""

# mypy: allow-untyped-defs
# The formatter would give each of a kernel's many arguments a line.
# fmt: off

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from isofast.ops._tiles import LAUNCH_OPTIONS, load, store
from isofast.ops._tuner import Tuner


@triton.jit
def _derivatives(z, KIND: tl.constexpr):
    """f, f′ and f″. Far from zero S′ vanishes, so z is clamped where it would overflow beside it."""
    LIMIT: tl.constexpr = 50.0 if KIND == 2 else 10.0
    near = tl.where(z > LIMIT, LIMIT, tl.where(z < -LIMIT, -LIMIT, z))
    if KIND == 0:
        s, slope = 0.5 + 0.5 * tl.erf(near * 0.7071067812), 0.3989422804 * tl.exp(-0.5 * near * near)
        curve = -near * slope
    else:
        LINEAR: tl.constexpr = 1.0 if KIND == 2 else 1.5957691216
        CUBIC: tl.constexpr = 0.0 if KIND == 2 else 0.0713548163
        e = tl.exp(tl.minimum(-near * (LINEAR + CUBIC * near * near), 50.0))
        s, rate = 1 / (1 + e), LINEAR + 3 * CUBIC * near * near
        ds = e * s * s  # s(1 - s) would cancel for large z
        slope, curve = ds * rate, ds * ((1 - 2 * s) * rate * rate + 6 * CUBIC * near)
    return tl.where(z < -LIMIT, 0.0, z * s), s + near * slope, 2 * slope + near * curve


@triton.jit(do_not_specialize=["total", "units"])
def activate(
    X, X_DOT, G, H, OUT, OUT_DOT, X_DOT2, H2, total, units, VEC: tl.constexpr,
    KIND: tl.constexpr, GATED: tl.constexpr, PAIR: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
):
    """`total` and `units` count y's elements and a row's in VECs, so that accesses are seen to be aligned.

    X_DOT2 and H2 are the tangent and the cotangent of a second pair backward, whose ∇x is added.
    """
    start, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    at = start + lane
    mask = at < total.to(tl.int64) * VEC
    if GATED:
        width = units * VEC
        row = start // width + ((start % width).to(tl.int32) + lane) // width  # 64-bit division is slow
        a_at = at + row * width
        z_at = a_at + width
        a, a_dot = load(X, a_at, mask), load(X_DOT, a_at, mask)
    else:
        z_at, a, a_dot = at, 1.0, 0.0
    z_dot = load(X_DOT, z_at, mask)
    f, first, second = _derivatives(load(X, z_at, mask), KIND)
    if BACKWARD:
        g, h = load(G, at, mask), load(H, at, mask)
        d_a, d_z = g * f, g * a * first
        if PAIR:
            d_a, d_z = d_a + h * first * z_dot, d_z + h * (a_dot * first + a * second * z_dot)
        if H2 is not None:
            h2, z_dot2 = load(H2, at, mask), load(X_DOT2, z_at, mask)
            d_a, d_z = d_a + h2 * first * z_dot2, d_z + h2 * a * second * z_dot2
            if GATED:
                d_z += h2 * load(X_DOT2, a_at, mask) * first
        store(OUT, z_at, d_z, mask)
        store(OUT_DOT, z_at, h * a * first, mask)
        if GATED:
            store(OUT, a_at, d_a, mask)
            store(OUT_DOT, a_at, h * f, mask)
    else:
        store(OUT, at, a * f, mask)
        store(OUT_DOT, at, a_dot * f + a * first * z_dot, mask)


# fmt: on
def _list_configs(*_: Any) -> list[tuple[int, int]]:
    """(elements, warps) of a program."""
    return [(1024, 4), (2048, 4), (4096, 8)]


_tuner = Tuner(_list_configs, Path(__file__).parent)


def _launch_config(
    config: tuple[int, int], streams: Sequence[Any], size: int, width: int, flags: Any
) -> None:
    (block, warps), vec = config, math.gcd(width, 8)
    activate[(-(-size // block),)](
        *streams, size // vec, width // vec, vec, *flags, block, num_warps=warps, **LAUNCH_OPTIONS
    )


def launch(streams: Sequence[Any], size: int, width: int, *flags: int) -> None:
    """`streams` are `activate`'s pointers, in order. y has `size` elements, in rows of `width`."""
    x, args = streams[0], (streams, size, width, flags)
    key = size.bit_length(), math.gcd(width, 8), x.dtype, flags
    _launch_config(_tuner.select(x.device, key, _launch_config, *args), *args)
