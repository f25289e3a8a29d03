"""Chooses the executor of each call. Every fallback to the eager executor is decided here."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.graphs import (
    WARM_UP_CALLS,
    CaptureWarning,
    EvictionError,
    get_backend_settings,
    is_out_of_memory,
)
from isofast.ops.pairs import is_tuning_enabled
from isofast.regularizer._analysis import (
    PassObserver,
    get_tolerance,
    is_capturing,
    preserve_random_state,
    run_trial_pass,
)
from isofast.regularizer._cuda_graph import CaptureError, CudaGraphExecutor, PassProfile, profile_pass
from isofast.regularizer._executors import EagerExecutor, Executor
from isofast.regularizer._gradients import attach_gradients
from isofast.regularizer._guard import Guard
from isofast.regularizer._model import ModelProperties, UserModel, get_compute_dtype
from isofast.regularizer._recompute import Recomputation
from isofast.regularizer._reduction import LossValue, Reduction
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot, run_with_snapshot

_MAX_PLANS = 64
_MAX_SIGNATURES = 1024
_MAX_UNUSED_PLANS = 4  # consecutive plans whose model had changed again by its next call
_MIN_HOST_SHARE = 0.5  # of a pass's time, from which the pass counts as host-bound
_MIN_USEFUL_REPLAYS = 16  # after fewer, an eviction doubles the delay before the next capture
# A replayed call holds its gradients until backward, where an eager call holds its activations. They may
# be larger by this share of the card's memory.
_MAX_EXTRA_MEMORY_SHARE = 0.001

_logger = logging.getLogger("isofast")


class EagerWarning(UserWarning):
    """`compile=True` or `cuda_graph=True` does not apply to this model, whose loss runs eagerly."""


class _PlanningError(Exception):
    """The model can be neither traced nor captured."""


@dataclass(eq=False)
class ExecutionPlan:
    """How to run the calls of one signature, on one state of the model."""

    guard: Guard
    probe_width: int
    executor: Executor  # eager or compiled
    persistent_tensors: list[Tensor]  # kept allocated for the graphs, even if a library's cache drops them
    graph_executor: CudaGraphExecutor | None = None
    profile: PassProfile | None = None
    calls_until_capture: float = 0  # infinite if replay does not suit this plan
    retry_delay: int = 0

    def postpone_capture(self) -> None:
        """Drop the graphs, with exponential backoff while they do not last."""
        replay_count = 0 if self.graph_executor is None else self.graph_executor.replay_count
        self.retry_delay = 0 if replay_count >= _MIN_USEFUL_REPLAYS else 2 * self.retry_delay + 1
        self.graph_executor, self.calls_until_capture = None, self.retry_delay - 1

    def reject_capture(self, reason: str) -> bool:
        _logger.info("The loss runs calls of this shape without a CUDA graph, because %s.", reason)
        self.calls_until_capture = math.inf
        return False


class PlanCache:
    def __init__(self, model: UserModel, compile: bool, cuda_graph: bool | None) -> None:
        self.model, self.compile, self.cuda_graph = model, compile, cuda_graph
        self.eager = EagerExecutor(model)
        self.plans: dict[Hashable, list[ExecutionPlan]] = {}
        self.call_counts: Counter[Hashable] = Counter()
        self.creates_plans, self.captures = True, cuda_graph is not False
        self.is_library_code = False  # at the last check
        self.unused_plan_count = self.replay_count = 0

    def __reduce__(self) -> Any:
        return PlanCache, (self.model, self.compile, self.cuda_graph)

    @property
    def graph_count(self) -> int:
        """How many plans have a captured forward and backward pass."""
        return sum(plan.graph_executor is not None for plans in self.plans.values() for plan in plans)

    def needs_own_pass(self, properties: ModelProperties) -> bool:
        """Whether the loss cannot share the caller's forward pass."""
        return bool(self.compile or self.cuda_graph or properties.uses_float16 or properties.modified_tensors)

    def may_replay(self, x: Tensor) -> bool:
        """Whether a call on `x` in the present context counts toward a CUDA graph, or uses one."""
        if not (x.is_cuda and (self.captures or self.graph_count) and (self.creates_plans or self.plans)):
            return False
        if is_capturing(x):
            return False
        if _torch.in_transform() or _torch.in_dual_level() or _torch.has_saved_tensor_hooks():
            return False  # each needs to see the ops, or the same saved tensors in every call
        if self.cuda_graph:
            return True
        if torch.are_deterministic_algorithms_enabled() or torch.is_anomaly_enabled():
            return False  # the choice depends on a timing, and anomaly mode checks every op
        self.is_library_code = self.is_library_code or self.model.is_library_code()
        return self.is_library_code

    def compute_loss(self, request: Request, reduction: Reduction, grad: bool) -> LossValue:
        """The loss for `request` without a CUDA graph. `grad` says that it needs a gradient."""
        executor: Executor = self.eager
        if grad and self.compile and (bound := self._bind_plan(request)):
            executor, request = bound[0].executor, bound[1]
        properties = self.model.get_properties(request.x)
        while True:
            with ModelSnapshot(self.model, properties) as snapshot:
                if grad and (properties.uses_float16 or properties.needs_modified_state):
                    gradients = executor.compute_gradients(request, snapshot, reduction)
                    return attach_gradients(gradients, request.get_tensors())
                if grad:
                    statistics = executor.compute_statistics(request, snapshot)
                else:
                    statistics = self.eager.compute_statistics(request, snapshot, differentiable=False)
                snapshot.validate_properties()  # before the ranks pool their statistics
                return reduction.reduce_statistics(statistics)

    def _bind_plan(self, request: Request) -> tuple[ExecutionPlan, Request] | None:
        """The plan for `request`, and the request with its probes and with every tensor on the device."""
        if len(request.calls) > 1:
            return None
        state = tuple(t.to(request.x.device) for t in request.state)
        request = request._replace(calls=[request.calls[0].move_to_device()], state=state)
        if (plan := self._get_plan(request)) is None:
            return None
        return plan, request._replace(probes=request.get_probes(0, plan.probe_width).contiguous())

    def _get_plan(self, request: Request) -> ExecutionPlan | None:
        key = self._get_signature(request)
        for plan in self.plans.get(key, ()):
            if plan.guard.is_valid():
                self.unused_plan_count = 0
                return plan
        if not self.creates_plans or not (self.compile or self.captures) or is_capturing(request.x):
            return None
        if not self.compile:
            if len(self.call_counts) >= _MAX_SIGNATURES:
                self.call_counts.clear()
            self.call_counts[key] += 1
            if self.call_counts[key] <= WARM_UP_CALLS:
                return None
        if self.cuda_graph is None and request.x.is_cuda:
            self.is_library_code = self.model.is_library_code()
            if not (self.is_library_code or self.compile):
                return None
        try:
            plan = self._create_plan(request, replaces_plan=key in self.plans)
        except _PlanningError as error:
            self._stop_planning(str(error))
        except Exception as error:
            if is_out_of_memory(error) and not self.compile:
                return None
            if self.compile or self.cuda_graph:
                raise
            # By default, only the eager pass on the caller's own arguments may raise.
            self._stop_planning(f"a trial pass raised {error!r}")
        else:
            self.unused_plan_count += key in self.plans
            self.plans.setdefault(self._get_signature(request), []).insert(0, plan)
            return plan
        return None

    def _get_signature(self, request: Request) -> Hashable:
        properties = self.model.get_properties(request.x)
        leaves, structure = _torch.tree_flatten((request.calls[0], request.state))
        context = get_compute_dtype(request.x), _torch.count_dispatch_modes(), get_backend_settings()
        stream = (
            torch.cuda.current_stream(request.x.device)
            if request.x.is_cuda and self.cuda_graph is not False
            else None
        )
        model_key = properties.get_key(), len(properties.modified_tensors)
        return (
            request.loss.get_settings(),
            context,
            stream,
            model_key,
            structure,
            *map(_describe_leaf, leaves),
        )

    def _create_plan(self, request: Request, replaces_plan: bool) -> ExecutionPlan:
        if replaces_plan and self.unused_plan_count >= _MAX_UNUSED_PLANS:
            raise _PlanningError(f"its Python state changed between {_MAX_UNUSED_PLANS} consecutive calls")
        if sum(map(len, self.plans.values())) >= _MAX_PLANS and not self._drop_stale_plans():
            raise _PlanningError(f"it has been called with {_MAX_PLANS} different signatures")
        x, model, guard = request.x, self.model, Guard(on_gpu=request.x.is_cuda)
        arguments = [leaf for leaf in _torch.tree_leaves(request.calls[0]) if not isinstance(leaf, Tensor)]
        observer = PassObserver(model.get_properties(x))
        run_trial = partial(run_trial_pass, self.eager, request, observer)
        width = guard.watch(run_trial, [model.core, model.features, *arguments])
        run_trial()  # the first pass may have filled caches, but a second must change nothing
        if guard.opaque_class is not None:
            raise _PlanningError(f"it holds a {guard.opaque_class.__qualname__}, whose state is opaque")
        if guard.draws_random_numbers or not guard.is_valid():
            raise _PlanningError("its forward pass changes Python state, or draws Python's random numbers")
        if model.get_properties(x).reads_values:
            self.plans.clear()
            raise _PlanningError("its Python code reads the values of tensors")
        plan = ExecutionPlan(guard, width, self.eager, observer.get_persistent_tensors(request))
        if self.compile:
            plan.executor, plan.calls_until_capture = self._compile(request, width), WARM_UP_CALLS
        return plan

    def _drop_stale_plans(self) -> bool:
        """Drop the plans for other states of the model. True if there were any."""
        initial_count = sum(map(len, self.plans.values()))
        for plans in self.plans.values():
            plans[:] = [plan for plan in plans if plan.guard.is_valid()]
        return sum(map(len, self.plans.values())) < initial_count

    def _compile(self, request: Request, probe_width: int) -> Executor:
        from isofast.regularizer._compiled import CompiledExecutor  # which imports the tracer

        x = request.x
        with preserve_random_state(x):
            probes = torch.randn(
                len(x), probe_width, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device
            )
        tolerance = get_tolerance(x, self.model.get_properties(x))
        try:
            create = partial(
                CompiledExecutor, self.eager, request._replace(probes=probes), tolerance=tolerance
            )
            return run_with_snapshot(self.model, x, create)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._stop_planning(f"it did not compile: {str(error).strip().splitlines()[0]}")
            self.compile = False
            return self.eager

    def replay_loss(self, request: Request, reduction: Reduction) -> LossValue | None:
        """The loss from CUDA graphs, which this call may capture, or None if it has to use `compute_loss`."""
        if (bound := self._bind_plan(request)) is None:
            return None
        plan, request = bound
        graph_executor, properties = plan.graph_executor, self.model.get_properties(request.x)
        if graph_executor is None and (plan.calls_until_capture > 0 or not self.captures):
            plan.calls_until_capture -= 1
            return None
        recompute = Recomputation(self.eager, plan.guard, request, reduction)
        is_replay = graph_executor is not None
        try:
            if graph_executor is None:
                if not (self.cuda_graph or self._is_capture_useful(plan, request)):
                    return None
                graph_executor = CudaGraphExecutor(plan.executor)
            with ModelSnapshot(self.model, properties, is_replay) as snapshot:
                result = graph_executor.compute_gradients(request, snapshot, reduction)
                plan.graph_executor = graph_executor if graph_executor.graphs else None
                self.replay_count += is_replay
                recompute.value = result.loss.value
                is_differentiable = not (properties.uses_float16 or properties.needs_modified_state)
                return attach_gradients(
                    result, request.get_tensors(), recompute if is_differentiable else None
                )
        except CaptureError as error:
            self._stop_capturing(str(error))
        except (EvictionError, RuntimeError) as error:
            if not (isinstance(error, EvictionError) or is_out_of_memory(error)):
                raise
            plan.postpone_capture()
        recompute.restore_random_state()
        return None

    def _is_capture_useful(self, plan: ExecutionPlan, request: Request) -> bool:
        """The conditions of `cuda_graph=None`."""
        if not self.is_library_code or torch.cuda.get_sync_debug_mode():  # a capture waits for the GPU
            return False
        if self.model.get_properties(request.x).has_checkpoints:
            return plan.reject_capture("it uses gradient checkpointing")
        if plan.profile is None:
            profile = partial(profile_pass, plan.executor, request)
            plan.profile = run_with_snapshot(self.model, request.x, profile)
        host_share, activation_bytes, gradient_bytes = plan.profile
        free_bytes, total_bytes = torch.cuda.mem_get_info(request.x.device)
        if host_share < _MIN_HOST_SHARE and is_tuning_enabled():
            return plan.reject_capture(f"it is bound by the GPU: the host takes {host_share:.0%} of its time")
        if gradient_bytes > activation_bytes + _MAX_EXTRA_MEMORY_SHARE * total_bytes:
            return plan.reject_capture("its gradients take more memory than its activations")
        if activation_bytes + gradient_bytes > free_bytes:
            plan.postpone_capture()
            return False
        return True

    def _stop_planning(self, reason: str) -> None:
        self.creates_plans = False
        message = f"The loss runs this model eagerly, because {reason}."
        if self.compile or self.cuda_graph:
            warnings.warn(message, EagerWarning, stacklevel=2)
        else:
            _logger.info(message)

    def _stop_capturing(self, reason: str) -> None:
        self.captures = False
        message = f"The loss runs this model without a CUDA graph, because {reason}."
        if self.cuda_graph:
            warnings.warn(message, CaptureWarning, stacklevel=2)
        else:
            _logger.info(message)


def _describe_leaf(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    return type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)
