"""Products with a Jacobian that is never built."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Jacobian:
    """The Jacobian of `fn` at one sample `x`, which is given as a batch of one.

    `fn` maps a batch to a batch, each sample on its own. It runs once, on `width` copies of `x`, and its
    graph is kept: memory is that of one training pass at batch `width`, and each product costs one pass
    over the graph per `width` vectors. To have it on the fused kernels, construct it inside
    `isofast.second_order`. Results are detached, and no gradient reaches the weights.
    """

    def __init__(self, fn: Callable[[Tensor], Tensor], x: Tensor, width: int) -> None:
        if len(x) != 1 or width < 1:
            raise ValueError(
                f"a Jacobian needs a batch of one and a positive width, not {len(x)} and {width}"
            )
        with _recording():
            self._x = x.detach().expand(width, *x.shape[1:]).clone().requires_grad_()
            self._y = fn(self._x)
        self._transposed: tuple[Tensor, Tensor] | None = None

    @property
    def output(self) -> Tensor:
        """`fn(x)`."""
        return self._y[:1].detach()

    def vjp(self, cotangents: Tensor) -> Tensor:
        """Jᵀg for each g in a batch shaped like `fn`'s outputs, or flattened."""
        return _pull_back(self._y, self._x, cotangents)

    def jvp(self, tangents: Tensor) -> Tensor:
        """Ju for each u in a batch shaped like `fn`'s inputs, or flattened."""
        if self._transposed is None:
            # Jᵀg is linear in g, so its own VJP is the JVP, and needs no second primal pass.
            with _recording():
                g = torch.zeros_like(self._y, requires_grad=True)
                self._transposed = torch.autograd.grad(self._y, self._x, g, create_graph=True)[0], g
        return _pull_back(*self._transposed, tangents)


def _pull_back(outputs: Tensor, inputs: Tensor, vectors: Tensor) -> Tensor:
    if vectors.ndim < 2 or vectors.shape[1:].numel() != outputs.shape[1:].numel():
        raise ValueError(f"expected a batch of {tuple(outputs.shape[1:])}, not {tuple(vectors.shape)}")
    width, products = len(outputs), []
    with _recording(), torch.autocast(outputs.device.type, enabled=False):
        for chunk in vectors.detach().flatten(1).split(width):
            full = F.pad(chunk.to(outputs), (0, 0, 0, width - len(chunk))).reshape(outputs.shape)
            products.append(torch.autograd.grad(outputs, inputs, full, retain_graph=True)[0][: len(chunk)])
    return torch.cat(products)
