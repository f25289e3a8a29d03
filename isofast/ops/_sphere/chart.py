"""The stereographic chart of a sphere from its north pole (0, …, 0, r). Points lie along the last axis."""

import torch
from torch import Tensor


def chart(x: Tensor) -> Tensor:
    """The coordinates z = r·x[:-1] / (r − x[-1]) of each point on the sphere through it, where r = ‖x‖.

    (..., n) → (..., n − 1). The north pole and the origin have no coordinates, and give NaN.
    """
    unit, radius = polar(x)
    return (unit[..., :-1] / pole_gap(unit) * radius).to(x.dtype)


def chart_inverse(z: Tensor, radius: float | Tensor) -> Tensor:
    """The point x = (2r²z, r(‖z‖² − r²)) / (‖z‖² + r²) of the sphere. (..., n − 1) → (..., n).

    `radius` is a number, or a tensor with one entry for each point.
    """
    w, r = _over_radius(z, radius)
    gap = 2 / (1 + w.square().sum(-1, keepdim=True))
    return (r * torch.cat([gap * w, 1 - gap], -1)).to(z.dtype)


def chart_metric(z: Tensor, radius: float | Tensor) -> Tensor:
    """The factor g = 4r⁴ / (‖z‖² + r²)² of the sphere's metric G = g·I. (..., n − 1) → (...)."""
    w, _ = _over_radius(z, radius)
    return (2 / (1 + w.square().sum(-1))).square().to(z.dtype)


def widen(x: Tensor) -> Tensor:
    """`x` in float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def polar(x: Tensor) -> tuple[Tensor, Tensor]:
    """x̂ and ‖x‖ in float32 at least, with no overflow or underflow in the squares."""
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] < 2:
        raise ValueError(
            f"a point on a sphere needs at least 2 floats, not {x.dtype} of shape {tuple(x.shape)}"
        )
    x = widen(x)
    largest = x.detach().abs().amax(-1, keepdim=True)
    x = x / largest
    norm = x.square().sum(-1, keepdim=True).sqrt()
    return x / norm, norm * largest


def pole_gap(unit: Tensor) -> Tensor:
    """1 − x̂[-1], which in the northern half is ‖x̂[:-1]‖² / (1 + x̂[-1]) without the cancellation."""
    last = unit[..., -1:]
    return torch.where(last > 0, unit[..., :-1].square().sum(-1, keepdim=True) / (1 + last.abs()), 1 - last)


def _over_radius(z: Tensor, radius: float | Tensor) -> tuple[Tensor, Tensor]:
    if not z.is_floating_point() or z.ndim == 0:
        raise ValueError(
            f"chart coordinates must be a vector of floats, not {z.dtype} of shape {tuple(z.shape)}"
        )
    if not isinstance(radius, Tensor) and not 0 < radius < float("inf"):
        raise ValueError(f"radius must be positive and finite, not {radius}")
    z = widen(z)
    r = torch.as_tensor(radius, dtype=z.dtype, device=z.device)
    if r.shape == (*z.shape[:-1], 1):  # as `norm(dim=-1, keepdim=True)` gives it
        return z / r, r
    if r.shape not in ((), z.shape[:-1]):
        raise ValueError(
            f"radius must be one number or have shape {tuple(z.shape[:-1])}, not {tuple(r.shape)}"
        )
    return z / r[..., None], r[..., None]
