"""The interface of the executors, which run the model for a loss, and the eager one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.ops.pairs import constant
from isofast.patching import current, nodes
from isofast.regularizer._gradients import ScaledGradients, Source, WeightAliases, differentiate_reduction
from isofast.regularizer._jacobian import FeatureJacobian
from isofast.regularizer._model import UserModel
from isofast.regularizer._reduction import Reduction
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot


class Executor:
    def __init__(self, aliases: WeightAliases) -> None:
        self.aliases = aliases

    def compute_statistics(self, request: Request, snapshot: ModelSnapshot) -> Tensor:
        """The loss's two statistics for every row, with an autograd graph: (2, rows)."""
        raise NotImplementedError

    def compute_gradients(
        self, request: Request, snapshot: ModelSnapshot, reduction: Reduction
    ) -> ScaledGradients:
        """The loss together with its gradients, for `attach_gradients`."""
        with self.aliases:
            forward = DetachedPass(self, request, snapshot)
            snapshot.validate_properties()  # before the ranks pool their statistics
            loss, scale, cotangent = differentiate_reduction(reduction, forward.statistics)
            gradients = forward.compute_gradients(cotangent)
        return ScaledGradients(loss, scale, gradients, forward.sources)


class EagerExecutor(Executor):
    def __init__(self, model: UserModel) -> None:
        super().__init__(WeightAliases())
        self.model, self.casts = model, constant.Casts()

    def compute_statistics(
        self, request: Request, snapshot: ModelSnapshot, differentiable: bool = True
    ) -> Tensor:
        parts = []
        for index, call in enumerate(request.calls):
            probes = partial(request.get_probes, index)
            jacobian = FeatureJacobian(
                self.model, snapshot.properties, call, probes, snapshot, differentiable
            )
            compute = partial(request.loss.compute_statistics, call.x, jacobian, *request.state)
            parts.append(current().but(constant=self.casts).run(compute))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class DetachedPass:
    """An executor's forward pass on aliases of the inputs and the weights, outside the caller's graph.

    Use it inside a `with executor.aliases` block.
    """

    def __init__(self, executor: Executor, request: Request, snapshot: ModelSnapshot) -> None:
        inputs = [t.detach().requires_grad_(t.requires_grad) for t in request.get_tensors()]
        indices = {id(t): index if t.requires_grad else None for index, t in enumerate(inputs)}
        request = request.replace_tensors(inputs)
        for call in request.calls:
            call.x.requires_grad_()  # so that the VJP's point descends from a known leaf
        scope = current().but(lookup=executor.aliases)
        self.statistics = scope.run(partial(executor.compute_statistics, request, snapshot))

        self.leaves: list[Tensor] = []
        self.sources: list[Source] = []
        self._has_external_leaves = False
        for leaf in (node.variable for node in nodes([self.statistics]) if hasattr(node, "variable")):
            source: Any = indices.get(id(leaf), executor.aliases.weights.get(id(leaf), leaf))
            if source is leaf and _torch.gradient_hooks(leaf):
                raise ValueError(
                    f"the model uses a tensor of shape {tuple(leaf.shape)} that has a gradient hook but "
                    "is neither its parameter nor an argument; float16 and cuda_graph need it to be one"
                )
            self._has_external_leaves |= source is leaf
            if source is not None:
                self.leaves.append(leaf)
                self.sources.append(source)

    def compute_gradients(self, cotangent: Tensor) -> Sequence[Tensor]:
        """Run the backward pass, once. Afterwards `sources` lists only those that have a gradient."""
        if not self.leaves:
            return []
        with _torch.no_autocast():  # the caller may need the graph above an external leaf again
            gradients = torch.autograd.grad(
                self.statistics, self.leaves, cotangent, self._has_external_leaves, allow_unused=True
            )
        self.sources[:] = [s for s, g in zip(self.sources, gradients, strict=True) if g is not None]
        return [gradient for gradient in gradients if gradient is not None]
