"""A net under every fault that makes a model's derivatives disagree, for the first call on it.

For any u and y, forward mode and backward must agree on ⟨y, Ju⟩, on its gradient for y, which is Ju again,
and on its gradient for x. And a sample's features must not depend on another sample.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from isofast._torch import no_autocast
from isofast.regularizer._jacobian import FeatureJacobian

_CAUSES = (
    "Usual causes are an autograd.Function or a custom op with a wrong or incomplete derivative, and a "
    "gradient hook on an activation. Write that part in ordinary PyTorch ops"
)


def check_derivatives(jacobian: FeatureJacobian, forward_mode: bool, limit: Callable[[], float]) -> None:
    """`forward_mode` says whether the loss takes JVPs. `limit` gives the tolerance after the pass."""
    x = jacobian.point
    u = torch.randn_like(x) * (x.detach().square().mean().sqrt().clamp(min=1e-3))
    b = jacobian.jvp(u) if forward_mode else None
    y = (torch.randn_like(jacobian.features()) if b is None else b.detach().clone()).requires_grad_()
    c, tolerance = jacobian.vjp(y), limit()

    if len(x) > 1:
        first = jacobian.vjp(torch.cat([y[:1], torch.zeros_like(y[1:])]).detach())
        if _norm(first[1:]) > 1e-3 * _norm(first[:1]):
            raise ValueError(
                "the features of one sample depend on the other samples, so a sample has no Jacobian of its "
                "own. The model must treat samples apart, and the features must have the batch on their "
                "first axis"
            )

    u = c.detach() if b is None else u
    pushed, bend = _gradients(c, u, y, x)
    if b is None:
        _compare("J's transpose and its own backward", _dot(pushed, y), _dot(c, u), tolerance)
        return
    _compare("forward mode and backward", _dot(c, u), _dot(b, y), tolerance)
    _compare("forward mode and double backward", pushed, b, tolerance)
    # A model that is nearly linear has a second derivative made of rounding.
    floor = _norm(c) * _norm(u) / _norm(x)
    _compare("the two second derivatives", _gradients(b, y.detach(), x)[0], bend, 2 * tolerance, floor)


def compute_norm(tensors: Sequence[Tensor]) -> float:
    """The Euclidean norm of all elements. It waits for the device."""
    return float(torch.nn.utils.get_total_norm([t.float() for t in tensors]))


def compute_relative_error(actual: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> float:
    """The distance between two lists over the norm of `expected`. None stands for zero."""
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if e is not None]
    distance = compute_norm([e if a is None else a - e for a, e in pairs])
    return distance / max(compute_norm([e for _, e in pairs]), 1e-30)


def _gradients(output: Tensor, seed: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not output.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    with no_autocast():
        seed = seed.to(output.dtype)
        return torch.autograd.grad(output, inputs, seed, retain_graph=True, materialize_grads=True)


def _norm(t: Tensor) -> float:
    return float(t.detach().cpu().double().norm())


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.detach().cpu().double() * b.detach().cpu().double()).flatten(1).sum(1)


def _compare(what: str, a: Tensor, b: Tensor, tolerance: float, floor: float = 0.0) -> None:
    size, gap = max(_norm(a), _norm(b), floor), _norm(a - b)
    if gap > tolerance * size:  # false for an overflow, which the loss then shows by itself
        raise ValueError(
            f"the model's derivatives disagree, so the loss's gradient would be wrong: {what} differ by "
            f"{gap / size:.0%}. {_CAUSES}"
        )
