"""The top eigenvectors of a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_ITERATIONS = 100


def top_eigenvectors(
    multiply: Callable[[Tensor], Tensor], start: Tensor, count: int, normal: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Block Lanczos for a positive semi-definite A, restricted to the plane orthogonal to the unit `normal`.

    Vectors are rows, in float64. `multiply` applies A to a block of them, and `start` is the first block.
    Returns the `count` largest eigenvalues θ, in descending order, and their vectors v, once every
    ‖Av − θv‖ ≤ tolerance·θ. That bounds the relative error of θ by `tolerance`; it is usually far smaller.
    """
    known = normal[None]  # orthonormal: the normal, then the Krylov basis
    products = start[:0]
    fresh = start
    for _ in range(_MOST_ITERATIONS):
        block = _orthonormal(fresh[: len(normal) - len(known)], known)
        known = torch.cat([known, block])
        products = torch.cat([products, multiply(block)])
        if not products.isfinite().all():
            raise FloatingPointError("a product with the Jacobian gave NaN or infinity")

        projected = products @ known[1:].T
        values, mixtures = torch.linalg.eigh((projected + projected.T) / 2)
        values, mixtures = values.flip(0)[:count].clamp_min(0), mixtures.T.flip(0)[:count]

        # Only the newest products leave the basis. Judging by them alone keeps the rounding of the earlier
        # ones (TF32, say) from putting a floor under the residual.
        fresh = _outside(products[-len(block) :], known)
        residuals = (mixtures[:, -len(block) :] @ fresh).norm(dim=1)
        # The second term lets a matrix of low rank finish.
        if (residuals <= tolerance * values + 1e-7 * values[0]).all() or len(known) == len(normal):
            return values, mixtures @ known[1:]
    raise FloatingPointError(f"no convergence to tolerance {tolerance} in {_MOST_ITERATIONS} iterations")


def _outside(vectors: Tensor, basis: Tensor) -> Tensor:
    return vectors - (vectors @ basis.T) @ basis


def _orthonormal(vectors: Tensor, basis: Tensor) -> Tensor:
    """Twice, because QR fills a rank-deficient block with vectors that know nothing of `basis`."""
    for _ in range(2):
        vectors = torch.linalg.qr(_outside(vectors, basis).T).Q.T
    return vectors
