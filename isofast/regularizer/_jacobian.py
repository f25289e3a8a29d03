"""One pass of the user's model up to its features, with the Jacobian products that a loss asks for."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from isofast._torch import no_autocast, no_torch_function
from isofast.ops.pairs import Dual
from isofast.patching import current
from isofast.regularizer._inputs import ModelInputs, ProbeSource
from isofast.regularizer._model import ModelProperties, UserModel
from isofast.regularizer._snapshot import ModelSnapshot
from isofast.regularizer._watch import Watch
from isofast.schedules import Mix, along_batch, prediction

# In float16 the products are linear in their vector, so it is scaled to where they and their gradients fit.
_HALF_TANGENT_SCALE = 1 / 16


class FeatureJacobian:
    """The map x → h at one batch. Call `features` or `jvp` once, then `vjp`. h has one row for each sample.

    With `snapshot` this is the regularizer's own pass, which ends at h. Without, it is the trainer's too: it
    goes on past h, on the same primal and without tangents, and `output` is the model's output.
    """

    def __init__(
        self,
        model: UserModel,
        properties: ModelProperties,
        call: ModelInputs,
        probes: ProbeSource,
        snapshot: ModelSnapshot | None,
        differentiable: bool = True,
    ) -> None:
        self.model, self.properties, self.call, self.probes = model, properties, call, probes
        self.snapshot, self.differentiable, self.uses_float16 = (
            snapshot,
            differentiable,
            properties.uses_float16,
        )
        # A node of its own, so that the VJP misses other arguments made from x.
        self.point = (call.x if call.x.requires_grad else call.x.detach().requires_grad_()).clone()
        self.output: Any = None
        if model.clean and model.clock is not None:
            # How much of each sample is noise. Read now, since the model may change its timestep in place.
            self.mix: Mix = model.clock.mix(call)

    def features(self) -> Tensor:
        return self._forward(None).primal

    def jvp(self, u: Tensor) -> Tensor:
        """J u"""
        u = u * _HALF_TANGENT_SCALE if self.uses_float16 else u
        try:
            b = self._transposed(u) if self.properties.lacks_forward_mode else self._forward(u).tangent
        except NotImplementedError as error:
            if "jvp function for custom" in str(error):
                raise NotImplementedError(
                    "the model has a custom op or an autograd.Function with no forward-mode derivative. "
                    "isofast can look inside a Function that is called as `TheClass.apply(...)`, not through "
                    "a name bound earlier. Otherwise give it a `jvp` method, or write it in ordinary ops"
                ) from error
            if "Trying to use forward AD with" not in str(error) or self.snapshot is None:
                raise
            self.properties.lacks_forward_mode = True
            b = self._transposed(u)
        if b is None:
            raise ValueError(
                "the features have no tangent: the model detaches its input on the way, or uses no_grad"
            )
        return b.float() / _HALF_TANGENT_SCALE if self.uses_float16 else b

    def vjp(self, y: Tensor) -> Tensor:
        """Jᵀ y"""
        if not self.uses_float16:
            return self._backward(y, self.differentiable)
        norm = y.detach().flatten(1).norm(dim=1).clamp(min=1e-20)
        c = self._backward(y / norm.view(-1, *[1] * (y.ndim - 1)), self.differentiable)
        return c.float() * norm.view(-1, *[1] * (c.ndim - 1))

    def _transposed(self, u: Tensor) -> Tensor | None:
        """J u as the gradient of ⟨Jᵀy, u⟩ for y, which needs no forward mode."""
        y = torch.ones_like(self.features(), requires_grad=True)
        c = self._backward(y, True)
        with no_autocast():
            return torch.autograd.grad(c, y, u, create_graph=True)[0] if c.requires_grad else None

    def _forward(self, u: Tensor | None) -> Dual:
        shared, batch = self.snapshot is None, len(self.point)
        watch = Watch(self.model, self.properties, self.point, self.snapshot)
        scope = current().but(fuse=True, mode=watch)

        def found(h: Tensor) -> None:
            watch.note(h)
            with no_torch_function():
                self.h = Dual.unpack(h).map(Tensor.clone) if shared else Dual.unpack(h)  # safe from `h += …`
            scope.end_second_order(close=u is not None)

        run = self.model.features.watch(self.model.core, scope, found, shared)
        module = self.model.wrapped if shared else self.model.core

        def work() -> None:
            x, call = self.point.clone(), self.call  # the model may change its arguments in place
            if shared or self.model.stock:
                call = call.copy_containers()
            else:
                call = call._replace(x=None).map_tensors(lambda t: t.clone() if type(t) is Tensor else t)  # type: ignore[arg-type]
            x = x if u is None else forward_ad.make_dual(x, u.clone())
            self.output = run(module, x, *call.args, **call.kwargs)

        scope.run(work) if u is None else scope.run_forward_mode(work)
        if self.model.clean:
            self.h = self._clean(self.h, u)
        shape = self.h.primal.shape
        if not shape or shape[0] % batch or not shape[0]:
            raise ValueError(
                f"the features {tuple(shape)} do not start with the batch of {batch}, or a multiple"
            )
        frames = self.properties.frame_counts.setdefault(self.point.shape[1:], shape[0] // batch)
        if shape[0] != frames * batch:
            raise ValueError(
                f"the features have {shape[0]} rows for {batch} samples, but had {frames} for each before. "
                "If the model holds something with a row for each sample, pass that as an argument instead"
            )
        if shape[0] > batch or len(shape) == 1:  # as a video model folds its frames into the batch
            self.h = self.h.map(lambda t: t.unflatten(0, (batch, -1)))
        return self.h

    def _clean(self, output: Dual, u: Tensor | None) -> Dual:
        """x̂₀ is linear in x and the output, and its tangent in theirs."""
        x, shape = self.point, tuple(output.primal.shape)
        if shape not in (x.shape, (len(x), 2 * x.shape[1], *x.shape[2:])):  # with a learned variance
            raise ValueError(f"the model maps {tuple(x.shape)} to {shape}, which gives no clean image")
        p, q = (along_batch(factor, x) for factor in self.mix.clean())
        clean = p * x + q * prediction(output.primal, x)
        if u is None or output.tangent is None:
            return Dual(clean, None)
        return Dual(clean, p * u + q * prediction(output.tangent, x))

    def _backward(self, y: Tensor, differentiable: bool) -> Tensor:
        h, c = self.h.primal, None
        if h.requires_grad:
            with no_autocast():
                [c] = torch.autograd.grad(
                    h, self.point, y.to(h.dtype), create_graph=differentiable, allow_unused=True
                )
        if c is None:
            raise ValueError("the features have no gradient for the input: is the model run under no_grad?")
        return c
