"""What an executor needs to know about one call."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from isofast._torch import tree_flatten, tree_unflatten
from isofast.regularizer._inputs import ModelInputs, ProbeSource
from isofast.regularizer._jacobian import FeatureJacobian


class Loss(Protocol):
    uses_jvp: bool

    def compute_statistics(self, x: Tensor, jacobian: FeatureJacobian, *state: Tensor) -> Tensor: ...
    def get_settings(self) -> Any: ...


class Request(NamedTuple):
    loss: Loss
    calls: list[ModelInputs]  # the selected rows once for each probe, in one model call or in several
    probes: Tensor | ProbeSource
    state: tuple[Tensor, ...]  # further arguments of `loss.compute_statistics`

    @property
    def x(self) -> Tensor:
        return self.calls[0].x

    def get_probes(self, call_index: int, width: int) -> Tensor:
        probes = self.probes if isinstance(self.probes, Tensor) else self.probes(width)
        return probes if len(self.calls) == 1 else probes.chunk(len(self.calls))[call_index]

    def get_tensors(self) -> list[Tensor]:
        """Every tensor in the request, with `x` first."""
        return [leaf for leaf in tree_flatten(self)[0] if isinstance(leaf, Tensor)]

    def replace_tensors(self, tensors: Iterable[Tensor]) -> "Request":
        """The same request on other tensors, in the order of `get_tensors`."""
        (leaves, structure), remaining = tree_flatten(self), iter(tensors)
        return tree_unflatten([next(remaining) if isinstance(v, Tensor) else v for v in leaves], structure)
