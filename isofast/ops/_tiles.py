"""The steps that the norms' Triton kernels share. `_group_norm` derives them."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

# Compiler options of every kernel launch. Triton 3.10 stops fusing a multiply and an add by default.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


@triton.jit
def load(P, at, mask, ABSENT: tl.constexpr = 0.0):
    """Float32 values, zero outside the mask. An absent tensor is a constant, and takes no registers."""
    return tl.full((), ABSENT, tl.float32) if P is None else tl.load(P + at, mask, 0.0).to(tl.float32)


@triton.jit
def store(P, at, values, mask):
    if P is not None:
        tl.store(P + at, values, mask)


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def reciprocal_deviation(variance, eps):
    return tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)  # `maximum` would hide a NaN


@triton.jit
def elements(X, X_DOT, G, H, at, mask, coefficients, PAIR: tl.constexpr, SILU: tl.constexpr):
    """x̂, p, y, ẏ, A and B. The compiler drops those that the caller does not use."""
    center, rest, r, shift, slope, w, b, w_dot, b_dot = coefficients
    x, x_dot, g, h = load(X, at, mask), load(X_DOT, at, mask), load(G, at, mask), load(H, at, mask)
    xhat = (x - center) * r + rest
    p = x_dot * r + shift - slope * xhat
    z, z_dot = w * xhat + b, w * p + (w_dot * xhat + b_dot)
    if SILU:
        e = tl.exp(tl.minimum(-z, 50.0))
        s = 1 / (1 + e)
        ds = e * s * s  # s(1 - s) would cancel for large z
        first = s + z * ds
        g *= first
        if PAIR:
            g += h * ds * (2 + z * (1 - 2 * s)) * z_dot
        z, z_dot, h = z * s, first * z_dot, first * h
    return xhat, p, z, z_dot, g, h


@triton.jit
def input_gradients(xhat, p, a, b, coefficients, k1, k2, n1, n2, PAIR: tl.constexpr):
    """∇x and ∇ẋ."""
    r, slope, w, w_dot = coefficients[2], coefficients[4], coefficients[5], coefficients[7]
    d_x, d_x_dot = r * (w * a - k1 - xhat * k2), r * (w * b - n1 - xhat * n2)
    if PAIR:
        d_x += r * (w_dot * b - n2 * p) - slope * d_x_dot
    return d_x, d_x_dot
