"""The matrix-free Jacobian and local basis against dense ones, and edits along the basis."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from isofast.diffusion import noise, sample
from isofast.geometry import edit, encoder_jacobian, lanczos, local_basis, move
from isofast.patching import encode
from tests.models import small_model
from tests.support import DEVICE, relative_error


@pytest.fixture(scope="module")
def case():
    """A model, a latent, and the encoder's Jacobian there from stock autograd in float64."""
    model, unet = small_model(), small_model().unet.double()
    x = noise(model, 1)
    copies = x.double().repeat(256, 1, 1, 1).requires_grad_()  # one for each entry of h
    (dense,) = torch.autograd.grad(encode(unet, copies, 950).flatten(1), copies, torch.eye(256).double())
    model.unet.to(DEVICE)
    return model, x.to(DEVICE), dense.flatten(1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products_share_one_pass_and_match_the_dense_jacobian(case, mode):
    model, x, dense = case
    calls = []
    with mode(), model.unet.mid_block.register_forward_pre_hook(lambda *_: calls.append(1)):
        jacobian = encoder_jacobian(model, x.clone(), 950, width=3)
        u, g = torch.randn(7, 3, 8, 8), torch.randn(2, len(dense))
        assert relative_error(jacobian.jvp(u), u.flatten(1).double() @ dense.T) < 1e-4
        assert relative_error(jacobian.vjp(g), g.double() @ dense) < 1e-4
        assert jacobian.jvp(u[:1]).shape == jacobian.output.shape
    assert len(calls) == 1
    assert all(weight.grad is None for weight in model.unet.parameters())
    with pytest.raises(ValueError, match="expected a batch"):
        jacobian.vjp(u)


def test_the_basis_is_the_dense_svd_on_the_tangent_space(case):
    model, x, dense = case
    normal = F.normalize(x.flatten(1).double().cpu())
    _, values, vectors = torch.linalg.svd(dense - dense @ normal.T @ normal)
    basis = local_basis(model, x)
    found = basis.directions.flatten(1).double().cpu()
    assert (basis.values.cpu() / values[:8] - 1).abs().max() < 1e-3
    assert (found * vectors[:8]).sum(1).abs().min() > 0.99
    together = torch.cat([normal, found])
    assert torch.allclose(together @ together.T, torch.eye(9).double(), atol=1e-5)


def test_signs_and_order_do_not_depend_on_how_the_basis_is_asked_for(case):
    model, x, _ = case
    first = local_basis(model, x, 5, tolerance=1e-3)
    torch.manual_seed(7)
    second = local_basis(model, x[0], 3, tolerance=1e-3, batch_size=3)
    assert relative_error(second.directions, first.directions[:3]) < 0.02


@given(seed=st.integers(0, 99), size=st.integers(9, 60), rank=st.integers(0, 60), ties=st.booleans())
def test_lanczos_on_low_rank_and_repeated_eigenvalues(seed, size, rank, ties):
    torch.manual_seed(seed)
    factor = torch.randn(size, min(rank, size)).double()
    factor = torch.linalg.qr(factor).Q if ties else factor
    matrix, normal = factor @ factor.T, F.normalize(torch.randn(size).double(), dim=0)
    values, vectors = lanczos.top_eigenvectors(
        lambda v: v @ matrix, torch.randn(8, size).double(), 8, normal, 1e-6
    )
    projector = torch.eye(size) - normal.outer(normal)
    assert torch.allclose(
        values, torch.linalg.eigvalsh(projector @ matrix @ projector).flip(0)[:8], atol=1e-6
    )
    together = torch.cat([normal[None], vectors])
    assert torch.allclose(together @ together.T, torch.eye(9).double(), atol=1e-6)


def test_a_search_that_has_not_converged_raises(case, monkeypatch):
    monkeypatch.setattr(lanczos, "_MOST_ITERATIONS", 2)
    with pytest.raises(FloatingPointError, match="no convergence"):
        local_basis(*case[:2])


def test_moves_stay_on_the_sphere_and_go_the_distance():
    x = torch.tensor([[2.0, 0, 0]])
    moved = move(x, torch.tensor([[0, 0, 0], [5, torch.pi, 0], [0, 0, -2 * torch.pi]]))
    assert torch.allclose(moved, torch.tensor([[2.0, 0, 0], [0, 2, 0], [-2, 0, 0]]), atol=1e-6)


def test_a_grid_holds_the_strips_of_its_two_directions(case):
    model, x, _ = case
    distances, options = [-2, 0, 1], {"steps": 4, "depth": 2}
    directions = local_basis(model, x, 2, timestep=250).directions
    grid = edit(model, x, [1, 0], distances, **options)
    assert grid.shape == (3, 3, 3, 8, 8)
    assert relative_error(grid[1], edit(model, x, directions[1], distances, **options)) < 1e-3
    assert relative_error(grid[:, 1], edit(model, x, directions[:1], distances, **options)) < 1e-3
    assert (
        relative_error(grid[1, :2], sample(model, torch.cat([move(x, -2 * directions[1:]), x]), **options))
        < 1e-3
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: local_basis(m, 0 * x), "zero"),
        (lambda m, x: local_basis(m, torch.cat([x, x])), "one latent"),
        (lambda m, x: local_basis(m, x, 192), "1 to 191"),
        (lambda m, x: local_basis(m, x, timestep=1000), "timestep"),
        (lambda m, x: edit(m, x, [0, 1, 2]), "one or two"),
        (lambda m, x: edit(m, x, [-1, 1]), "numbered from 0"),
    ],
)
def test_bad_arguments_are_named(case, call, message):
    with pytest.raises(ValueError, match=message):
        call(*case[:2])
