"""The calling convention that the regularisers share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.defaults import is_unset
from isofast.ops.pairs import constant
from isofast.patching import FeatureChoice, current
from isofast.regularizer import _sharing
from isofast.regularizer._analysis import compute_features, is_capturing, validate_derivatives
from isofast.regularizer._arguments import Arguments
from isofast.regularizer._clock import CLEAN, Window, check_window, clean_window
from isofast.regularizer._ddp import disarm, synchronized
from isofast.regularizer._inputs import ModelInputs, Probes
from isofast.regularizer._jacobian import FeatureJacobian
from isofast.regularizer._model import UserModel
from isofast.regularizer._plans import PlanCache
from isofast.regularizer._reduction import LossValue, Reduction
from isofast.regularizer._request import Request
from isofast.regularizer._samples import Samples, is_call_measured, sanitize_padding, select_samples
from isofast.regularizer._snapshot import ModelSnapshot, run_with_snapshot
from isofast.regularizer._timesteps import TimestepFilter

# Without `max_samples`, the count of active samples is rounded up so that it takes this many values.
_COMPILED_SIZE_COUNT, _REPLAYED_SIZE_COUNT = 4, 16

Splitter = Callable[[Samples, int], ModelInputs]


class _Selection(NamedTuple):
    """One call, once its samples are selected."""

    call: ModelInputs
    probes: Probes
    samples: Samples
    multiplier: int = 1  # how many calls it counts for; 0 if `every` skips it
    replayed_samples: Samples | None = None  # the same, padded to a size that a CUDA graph serves


class Regularizer(nn.Module):
    """A loss on the Jacobian of a model's features, defined by `compute_statistics` and `combine_means`.

    A call takes one of two paths: a pass of its own (`_plans.py`), or for `with_output` one that it shares.
    """

    uses_jvp = True  # whether `compute_statistics` takes JVPs
    checks_units = True  # of timesteps that no gate reads; on a GPU, that copies them to the host

    def __init__(
        self,
        model: nn.Module,
        gamma: float,
        num_train_timesteps: int | None,
        num_probes: int,
        features: FeatureChoice,
        process_group: Any,
        max_samples: int | None,
        every: int,
        compile: bool,
        scheduler: Any,
        window: Window | None,
        sigmas: bool | None,
        cuda_graph: bool | None,
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie in [0, 1], not {gamma}")
        if window is not None and not is_unset(gamma):
            raise ValueError("give gamma or window, not both: gamma is the window (gamma, 1)")
        if scheduler is None and sigmas is not None:
            raise ValueError("sigmas says how to read the scheduler's noise levels, so it needs scheduler=")
        self.process_group = process_group
        self.num_probes, self.every = _count("num_probes", num_probes), _count("every", every)
        self.max_samples = None if max_samples is None else _count("max_samples", max_samples)
        self.num_train_timesteps = num_train_timesteps
        if num_train_timesteps is not None:
            self.num_train_timesteps = _count("num_train_timesteps", num_train_timesteps)
        self.calls = 0  # in train mode with gradients on
        self.last_means = torch.full((2,), math.nan)
        self._model = UserModel(model, features, scheduler is not None)
        self._timestep_filter, self._arguments = (
            TimestepFilter(self._model.core, scheduler, sigmas),
            Arguments(),
        )
        clock = self._model.clock = self._timestep_filter.clock
        if clock and num_train_timesteps not in (None, total := scheduler.config.num_train_timesteps):
            raise ValueError(f"num_train_timesteps is {num_train_timesteps}, but the scheduler has {total}")
        if self._model.clean:
            if clock is None:
                raise ValueError(f"features={CLEAN!r} needs scheduler=, which says what the model predicts")
            # Refuses an unknown prediction type, and takes the schedule's table to the device in time.
            clock.schedule.mix(torch.zeros(1, device=next(model.parameters(), torch.empty(0)).device))
            if window is None and is_unset(gamma):
                window = clean_window(clock.schedule)
        self.gamma, self.ceiling = (float(gamma), 1.0) if window is None else check_window(window)
        self._plans = PlanCache(self._model, compile, None if cuda_graph is None else bool(cuda_graph))
        self._shared_casts = constant.Casts()
        self.register_state_dict_post_hook(_save_calls)
        self.register_load_state_dict_pre_hook(_load_calls)

    @property
    def window(self) -> Window:
        """A sample is active if its noise level is at least the first of these, and below the second."""
        return self.gamma, self.ceiling

    @property
    def replay_count(self) -> int:
        """How many calls have been replayed from a CUDA graph."""
        return self._plans.replay_count

    def compute_statistics(self, x: Tensor, jacobian: FeatureJacobian, *state: Tensor) -> Tensor:
        """Two numbers for each sample: (2, len(x)). `state` is from `copy_state`."""
        raise NotImplementedError

    def combine_means(self, means: Tensor, *state: Tensor) -> Tensor:
        """The loss, from the means of those two numbers."""
        raise NotImplementedError

    def copy_state(self) -> tuple[Tensor, ...]:
        """Copies of the changing tensors that a call reads."""
        return ()

    def update_state(self, means: Tensor) -> None:
        """Record a training call's means, which are NaN if no sample was active."""

    def get_probe_width(self, x: Tensor) -> int | None:
        """The length of one probe, if it is known before the model runs."""
        return None

    def get_settings(self) -> Any:
        """The other attributes that `compute_statistics` reads, as a key."""
        return None

    def validate_samples(self, x: Tensor) -> None:
        """Reject invalid active samples. Runs on the CPU only: on a GPU they give a loss of NaN."""
        if not x.isfinite().all():
            raise ValueError("an active sample is not finite: it holds NaN or infinity")

    @torch.compiler.disable
    def forward(self, x: Tensor, t: Any = None, *args: Any, active: Any = None, **kwargs: Any) -> Tensor:
        """The regularizer at the noised samples `x` with timesteps `t`.

        Other arguments go to the model, except for three keywords. `active` is a bool mask that replaces the
        gate on `t`. `probes` has the shape (num_probes, batch, width); without it, `generator` draws them.
        """
        selection = self._select_samples(x, t, args, kwargs, active)
        return self._finish_call(selection, self._run_own_pass(selection))

    def with_output(
        self, x: Tensor, t: Any = None, *args: Any, active: Any = None, **kwargs: Any
    ) -> tuple[Any, Tensor]:
        """The model's output and the regularizer, from one primal pass where that is possible and faster."""
        call, output, value = self._run_with_output(x, t, args, kwargs, active)
        # Last, so that what the model's hooks keep is from its own pass. It may change its input in place.
        return output[0] if output else call.call_model(self._model.wrapped, x.clone()), value

    @torch.compiler.disable
    def compute_sample_statistics(self, x: Tensor, t: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """The two statistics of every sample, averaged over its probes, without a gradient."""
        call, probes = self._parse_arguments(x, t, args, kwargs, gated=False)
        if x.is_cpu:
            self.validate_samples(x.detach())
        with torch.inference_mode(False), torch.enable_grad():
            request = self._create_request(
                _Selection(call, probes, Samples((True,) * len(x))), self._create_reduction(x)
            )[0]
            compute = partial(self._plans.eager.compute_statistics, request, differentiable=False)
            statistics = run_with_snapshot(self._model, x, compute)
        return statistics.detach().view(2, -1, len(x)).mean(1).to(torch.promote_types(x.dtype, torch.float32))

    def _parse_arguments(
        self, x: Tensor, t: Any, args: Any, kwargs: dict[str, Any], gated: bool
    ) -> tuple[ModelInputs, Probes]:
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or x.numel() == 0:
            found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be a non-empty batch of float samples, not {found}")
        if _torch.is_traced() or _torch.is_recorded() or {"Jvp", "Vmap"} & set(_torch.transforms()):
            raise ValueError(
                "the loss cannot be traced, exported, or put under `jvp` or `vmap`. Call it outside, and "
                "give it compile=True for speed"
            )
        disarm(self._model)
        probes = Probes(kwargs.pop("probes", None), kwargs.pop("generator", None), self.num_probes, x)
        call = ModelInputs(x, (t, *args) if t is not None or args else (), kwargs)
        gated = gated and self.window != (0, 1)
        key = self._timestep_filter.find_timestep_key(call, needed=gated or self._model.clean)
        call = call._replace(timestep_key=key)
        if self.checks_units and self._model.clean and not gated:
            self._timestep_filter.check_units(call)
        return call, probes

    def _select_samples(
        self, x: Tensor, t: Any, args: Any, kwargs: dict[str, Any], mask: Any, is_shared: bool = False
    ) -> _Selection:
        call, probes = self._parse_arguments(x, t, args, kwargs, gated=mask is None)
        multiplier, batch_size, max_count = 1, len(x), self.max_samples
        if self.training and torch.is_grad_enabled():
            multiplier, self.calls = self.every * is_call_measured(self.calls, self.every), self.calls + 1
        if not multiplier:
            return _Selection(call, probes, Samples(()), multiplier)
        active = self._timestep_filter.compute_mask(
            call, mask, self.window, self.num_train_timesteps, may_wait=max_count is None
        )
        count = None if max_count is None else min(max_count, batch_size)
        # By default, `with_output` prefers a shared pass, which needs every active sample and no padding.
        is_shared &= not (
            isinstance(active, Tensor) or sum(active) > (count or batch_size) or self._plans.cuda_graph
        )
        may_replay = torch.is_grad_enabled() and not is_shared and self._plans.may_replay(x)
        padded_count = count
        if not isinstance(active, Tensor):
            if not (active_count := sum(active)):
                return _Selection(call, probes, Samples(active), multiplier)
            if x.is_cpu:
                self.validate_samples(Samples(active).select_rows(x.detach()))
            stride = math.ceil(
                batch_size / (_COMPILED_SIZE_COUNT if self._plans.compile else _REPLAYED_SIZE_COUNT)
            )
            padded_count = min(count or batch_size, math.ceil(active_count / stride) * stride)
            if self._plans.compile:
                count = padded_count = count or padded_count
            elif active_count <= (count or batch_size):
                count = None
        if (width := self.get_probe_width(x)) is not None:
            probes.get_all(width)  # drawn first, so that they do not depend on `max_samples`
        padded = select_samples(active, padded_count, x, probes.generator, True) if may_replay else None
        # A call that is not replayed takes no more memory than with `cuda_graph=False`.
        samples = padded if padded and count else select_samples(active, count, x, probes.generator, False)
        return _Selection(call, probes, samples, multiplier, padded)

    def _create_request(self, selection: _Selection, reduction: Reduction) -> tuple[Request, Splitter | None]:
        """The request for the selected samples, and the function that split the batch, if any.

        It gives `reduction` the weights of the request's rows.
        """
        call, samples, model, split = selection.call, selection.samples, self._model, None
        call = call.map_tensors(_clone_if_inference) if _may_hold_inference_tensor(call) else call
        if not model.get_properties(call.x).checked_sample_count:
            model.review()
        if not (samples.is_everything and self.num_probes == 1):
            split = self._create_splitter(call)
        if split is None:
            samples = samples.expand_to_batch(call.x)
            calls = [call] * self.num_probes
        else:
            calls = [split(samples, self.num_probes)]
        if samples.weights is not None:
            calls = [calls[0]._replace(x=sanitize_padding(calls[0].x, samples.weights))] * len(calls)
        validate_derivatives(model, calls[0].x, partial(self._select_first_two, calls[0]), self.uses_jvp)
        request = Request(self, calls, partial(selection.probes.select_rows, samples), reduction.state)
        reduction.weights = samples.weights
        return request, split

    def _create_splitter(self, call: ModelInputs) -> Splitter | None:
        probe = None if is_capturing(call.x) else partial(compute_features, self._model)
        return self._arguments.splitter(call, probe, self._model.stock)

    def _select_first_two(self, call: ModelInputs) -> ModelInputs:
        split = len(call.x) > 2 and self._create_splitter(call)
        return split(Samples((True, True) + (False,) * (len(call.x) - 2)), 1) if split else call

    def _create_reduction(self, x: Tensor) -> Reduction:
        dtype, state = torch.promote_types(x.dtype, torch.float32), self.copy_state()
        return Reduction(self.combine_means, state, len(x), self.num_probes, dtype, self.process_group)

    def _run_own_pass(self, selection: _Selection) -> LossValue:
        x, grad = selection.call.x, torch.is_grad_enabled()
        if not selection.multiplier:
            zero = x.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32), requires_grad=True)
            return LossValue(zero.clone(), zero.new_full((2,), math.nan))
        # The VJP needs a graph even if the caller does not.
        with torch.inference_mode(False), torch.enable_grad():
            reduction = self._create_reduction(x)
            if not selection.samples.size:
                return reduction.reduce_statistics(x.new_zeros(2, 0, requires_grad=True))
            if selection.replayed_samples is not None:
                request = self._create_request(
                    selection._replace(samples=selection.replayed_samples), reduction
                )[0]
                if loss := self._plans.replay_loss(request, reduction):
                    return loss
            return self._plans.compute_loss(self._create_request(selection, reduction)[0], reduction, grad)

    @torch.compiler.disable
    def _run_with_output(
        self, x: Tensor, t: Any, args: Any, kwargs: dict[str, Any], mask: Any
    ) -> tuple[ModelInputs, list[Any], Tensor]:
        """The call, a list that holds the model's output if a pass could be shared, and the loss."""
        selection = self._select_samples(x, t, args, kwargs, mask, is_shared=True)
        output, loss = self._run_shared_pass(selection) or ([], self._run_own_pass(selection))
        return selection.call, output, self._finish_call(selection, loss)

    def _run_shared_pass(self, selection: _Selection) -> tuple[list[Any], LossValue] | None:
        call, mask, model = selection.call, selection.samples.rows, self._model
        properties = model.get_properties(call.x)
        if isinstance(mask, Tensor) or not any(mask) or not torch.is_grad_enabled():
            return None
        if model.replicated or model.features.function or self._plans.needs_own_pass(properties):
            return None
        reduction = self._create_reduction(call.x)
        request, split = self._create_request(selection, reduction)
        if self._plans.needs_own_pass(properties) or reduction.weights is not None or len(request.calls) > 1:
            return None  # as a first call may find
        scope, probes = current().but(fuse=True, constant=self._shared_casts), partial(request.get_probes, 0)
        if split is None:
            jacobian = FeatureJacobian(model, properties, call, probes, None)
            statistics = scope.run(partial(self.compute_statistics, call.x, jacobian, *request.state))
            output = jacobian.output
        elif blocks := _sharing.encoder_blocks(model, call):
            snapshot = ModelSnapshot(model, properties)
            jacobian = FeatureJacobian(model, properties, request.calls[0], probes, snapshot)
            rest = None if all(mask) else split(Samples(tuple(not is_active for is_active in mask)), 1)
            compute = partial(self.compute_statistics, request.x, jacobian, *request.state)
            output, statistics = scope.run(partial(_sharing.shared, model, blocks, call, mask, compute, rest))
        else:
            return None
        if self._plans.needs_own_pass(properties):
            return [output], self._run_own_pass(selection)
        return [output], reduction.reduce_statistics(statistics)

    def _finish_call(self, selection: _Selection, loss: LossValue) -> Tensor:
        (value, self.last_means), multiplier = loss, selection.multiplier
        if not torch.is_grad_enabled():
            return value.detach()
        if self.training and multiplier:
            self.update_state(loss.means)
        return synchronized(value * multiplier if multiplier > 1 else value, self._model)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool | str) or not 1 <= value < math.inf or value != int(value):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _may_hold_inference_tensor(call: ModelInputs) -> bool:
    simple = all(isinstance(value, Tensor | int | None) for value in (*call.args, *call.kwargs.values()))
    values = (call.x, *call.args, *call.kwargs.values())
    return not simple or any(isinstance(value, Tensor) and value.is_inference() for value in values)


def _clone_if_inference(t: Tensor) -> Tensor:
    return t.clone() if t.is_inference() else t


def _save_calls(loss: Regularizer, state: dict[str, Any], prefix: str, _: Any) -> None:
    """With `every`, a resumed run must know whose turn it is."""
    if loss.every > 1:
        state[f"{prefix}calls"] = torch.tensor(loss.calls)


def _load_calls(loss: Regularizer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    loss.calls = int(state.pop(f"{prefix}calls", loss.calls))
