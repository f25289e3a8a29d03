"""Higher derivatives of a replayed call, whose graphs give only the first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.patching import current
from isofast.regularizer._check import compute_relative_error
from isofast.regularizer._cuda_graph import get_default_generator, get_replay_tolerance
from isofast.regularizer._executors import EagerExecutor
from isofast.regularizer._gradients import Source
from isofast.regularizer._guard import Guard
from isofast.regularizer._reduction import Reduction
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot


class Recomputation:
    """Repeats a call eagerly, with its autocast setting and its random numbers. Create it before the call."""

    value: Tensor  # the call's result

    def __init__(self, executor: EagerExecutor, guard: Guard, request: Request, reduction: Reduction) -> None:
        self.executor, self.guard, self.request, self.reduction = executor, guard, request, reduction
        self.properties = executor.model.get_properties(request.x)
        self.autocast_settings = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        self.random_state = get_default_generator(request.x).get_state()

    def restore_random_state(self) -> None:
        get_default_generator(self.request.x).set_state(self.random_state)

    def __call__(self, cotangent: Tensor, sources: Sequence[Source]) -> Sequence[Tensor | None]:
        """The gradients for `sources`, with an autograd graph."""
        # Differentiating for views omits the paths between the sources, which the caller's pass follows.
        inputs = [t.view_as(t) for t in self.request.get_tensors()]
        views = {id(s): s.view_as(s) for s in sources if isinstance(s, nn.Parameter)}

        def get_view(_: Any, weight: Any) -> Any:
            return views.get(id(weight), weight)

        request, model = self.request.replace_tensors(inputs), self.executor.model
        is_unchanged = self.guard.is_valid()
        with (
            torch.random.fork_rng([request.x.device]),
            torch.autocast("cuda", *self.autocast_settings),
            ModelSnapshot(model, self.properties) as snapshot,
        ):
            self.restore_random_state()
            scope = current().but(lookup=get_view)
            statistics = scope.run(lambda: self.executor.compute_statistics(request, snapshot))
            value = self.reduction.reduce_statistics(statistics).value
        error = compute_relative_error([value.detach()], [self.value])
        if not is_unchanged or error > get_replay_tolerance(snapshot):
            raise RuntimeError(
                "create_graph=True repeats the loss's forward pass, but the model or an argument has changed "
                "since the call. Run the backward pass before the change, or give the loss cuda_graph=False"
            )
        targets = [inputs[s] if isinstance(s, int) else views.get(id(s), s) for s in sources]
        with _torch.no_autocast():
            return (
                torch.autograd.grad(value, targets, cotangent, create_graph=True, allow_unused=True)
                if targets
                else ()
            )
