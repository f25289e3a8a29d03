"""The local basis of a latent, and edits along it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from isofast.diffusion import (
    Model,
    check_batch,
    evaluating,
    is_strided,
    marked_like,
    plain,
    restore_sampler,
    sample,
    timesteps,
)
from isofast.geometry.jacobian import Jacobian
from isofast.geometry.lanczos import top_eigenvectors
from isofast.patching import second_order
from isofast.schedules import Betas

_MOST_DIRECTIONS = 256
_SMALLEST_BLOCK = 4


class Basis(NamedTuple):
    """Singular values, largest first, and their orthonormal directions as (count, C, H, W)."""

    values: Tensor
    directions: Tensor

    def matched(self, other: "Basis") -> "Basis":
        """With each direction on the side of its namesake in `other`, such as another model's basis."""
        if self.directions.shape != other.directions.shape:
            shapes = " and ".join(str(tuple(basis.directions.shape)) for basis in (self, other))
            raise ValueError(f"only bases of one shape can be matched, not {shapes}")
        cosines = (self.directions * other.directions.to(self.directions)).sum((1, 2, 3), keepdim=True)
        return Basis(self.values, torch.where(cosines < 0, -self.directions, self.directions))


def local_basis(
    model: Model,
    latent: Tensor,
    count: int = 8,
    *,
    timestep: float | None = None,
    tolerance: float = 1e-2,
    batch_size: int = 8,
    progress: bool = False,
) -> Basis:
    """The directions along the sphere through `latent` in which the encoder's output h changes fastest.

    They are the top right singular vectors of J(I − x̂x̂ᵀ), with J the Jacobian of h at `timestep`: by
    default the first of 20 steps. The search ends when each value is within `tolerance`/2 (relative)
    of a singular value. `batch_size` vectors pass through the encoder at once, which sets the memory.
    """
    x = _one(model, latent)
    timestep = timesteps(model, 20)[0] if timestep is None else timestep
    model.schedule.check(timestep)
    if not 1 <= count <= (most := min(_MOST_DIRECTIONS, x.numel() - 1)):
        raise ValueError(f"the basis can have 1 to {most} directions, not {count}")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}")

    # A fixed start, drawn on the CPU, gives the same search on every run and device.
    fixed = torch.Generator().manual_seed(0)
    signs, start = (
        torch.randn(rows, x.numel(), generator=fixed).to(x.device, torch.float64)
        for rows in (1, max(count, _SMALLEST_BLOCK))
    )
    jacobian = encoder_jacobian(model, x, timestep, min(batch_size, len(start)))
    with tqdm(desc="local basis", unit=" iterations", disable=not progress, leave=False) as bar:

        def multiply(block: Tensor) -> Tensor:
            bar.update()
            return jacobian.vjp(jacobian.jvp(block)).flatten(1).double()

        values, vectors = top_eigenvectors(
            multiply, start, count, F.normalize(x.flatten(1).double())[0], tolerance
        )
    # Each direction points to the side of one fixed vector. The sign of its largest entry would be a toss-up
    # for an antisymmetric pattern.
    vectors = torch.where(vectors @ signs.T < 0, -vectors, vectors)
    return Basis(values.sqrt().to(x.dtype), vectors.to(x.dtype).reshape(count, *x.shape[1:]))


def encoder_jacobian(model: Model, x: Tensor, timestep: float, width: int) -> Jacobian:
    """The Jacobian of h at the batch of one `x`, on the fused kernels and in eval mode."""
    whole = isinstance(model.schedule, Betas) and timestep == int(timestep)
    if not whole and isinstance(getattr(model.unet, "time_proj", None), nn.Embedding):
        raise ValueError(f"this UNet has a learned table of whole timesteps, without {timestep}")
    model, t = (
        model.at([0]),
        torch.full((1,), timestep, dtype=torch.long if whole else x.dtype, device=x.device),
    )
    with evaluating(model.unet), second_order(model.unet):
        return Jacobian(lambda batch: model.encoder(batch, t), x, width)


def move(latent: Tensor, tangents: Tensor) -> Tensor:
    """Follow a great circle from one latent along each of a batch of tangents, as far as the tangent is long.

    A tangent's radial part is dropped.
    """
    x, rows = latent.reshape(1, -1), tangents.flatten(1)
    rows = rows - (rows * x).sum(1, keepdim=True) * x / x.square().sum()
    angles = rows.norm(dim=1, keepdim=True) / x.norm()
    return marked_like((angles.cos() * x + torch.sinc(angles / torch.pi) * rows).view_as(tangents), latent)


def edit(
    model: Model,
    latent: Tensor,
    directions: Tensor | Sequence[int] = (0,),
    distances: Sequence[float] = (-1.5, -1, -0.5, 0, 0.5, 1, 1.5),
    **sampling: Any,
) -> Tensor:
    """Images of `latent` moved on its sphere by each of `distances` along one direction, or two.

    `directions` are unit tensors from `local_basis`, or their numbers in the basis where sampling starts.
    One gives (distances, C, H, W); two give (distances, distances, C, H, W), with the first along each row.
    Distances are arc lengths, so 1 is one standard deviation of the noise. Other arguments go to `sample`.
    """
    x, model = _one(model, latent), restore_sampler(model.at([0]), latent)
    if isinstance(directions, Tensor) and directions.ndim == 3:
        directions = directions[None]
    if len(directions) not in (1, 2) or len(distances) == 0:
        raise ValueError("an edit needs one or two directions, and at least one distance")
    if not isinstance(directions, Tensor):
        if min(directions) < 0:
            raise ValueError(f"directions are numbered from 0, and got {min(directions)}")
        first = timesteps(model, sampling.get("steps", 20), sampling.get("depth"), is_strided(latent))[0]
        basis = local_basis(
            model, x, max(directions) + 1, timestep=first, progress=sampling.get("progress", False)
        )
        directions = basis.directions[list(directions)]
    check_batch(directions, "directions", model.latent_shape)

    lengths = torch.as_tensor(distances).to(x).view(-1, 1, 1, 1)
    tangents = lengths * directions[0].to(x)
    if len(directions) == 2:
        tangents = tangents + (lengths * directions[1].to(x)).unsqueeze(1)
    sampling.setdefault("eta", 0.0)
    images = sample(model, marked_like(move(x, tangents.flatten(0, -4)), latent), **sampling)
    return images.unflatten(0, tangents.shape[:-3])


def _one(model: Model, latent: Tensor) -> Tensor:
    x = latent[None] if latent.ndim == 3 else latent
    check_batch(x, "latents", model.latent_shape)
    if len(x) != 1:
        raise ValueError(f"the local basis belongs to one latent, and got {len(x)}")
    if not 0 < x.norm() < torch.inf:
        raise ValueError("the latent is zero or not finite, so it lies on no sphere")
    return plain(x).detach().to(model.device, model.dtype)
