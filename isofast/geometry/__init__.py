"""The local geometry of a diffusion model's latent space."""

from isofast.geometry.basis import Basis, edit, encoder_jacobian, local_basis, move
from isofast.geometry.jacobian import Jacobian

__all__ = ["Basis", "Jacobian", "edit", "encoder_jacobian", "local_basis", "move"]
