"""Extra passes that find out how a model behaves. None changes the model or the random state."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isofast._torch import TorchDispatchMode
from isofast.regularizer._check import check_derivatives
from isofast.regularizer._executors import EagerExecutor
from isofast.regularizer._inputs import ModelInputs
from isofast.regularizer._jacobian import FeatureJacobian
from isofast.regularizer._model import ModelProperties, UserModel, get_compute_dtype
from isofast.regularizer._request import Request
from isofast.regularizer._snapshot import ModelSnapshot, run_with_snapshot


def preserve_random_state(x: Tensor) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([x.device] if x.is_cuda else [])


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def get_tolerance(x: Tensor, properties: ModelProperties) -> float:
    """Well beyond what rounding explains, with TF32 counted as float32."""
    return 0.25 if properties.uses_half_precision or get_compute_dtype(x).itemsize < 4 else 1e-2


def compute_features(model: UserModel, call: ModelInputs) -> tuple[Tensor, bool]:
    """h from an ordinary pass, and whether that pass drew random numbers."""
    x = call.x

    def get_random_states() -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(x.device)] if x.is_cuda else [])]

    def run_pass(snapshot: ModelSnapshot) -> tuple[Tensor, bool]:
        with preserve_random_state(x):
            initial_states, detached = get_random_states(), call.map_tensors(Tensor.detach)
            jacobian = FeatureJacobian(model, snapshot.properties, detached, lambda _: x, snapshot)
            with torch.no_grad():
                h = jacobian.features()
            return h, not all(map(torch.equal, initial_states, get_random_states()))

    return run_with_snapshot(model, x, run_pass)


def validate_derivatives(
    model: UserModel, x: Tensor, get_call: Callable[[], ModelInputs], uses_jvp: bool
) -> None:
    """Check the model's derivatives on `get_call()`, up to two samples of `x`, unless that is done."""
    properties, sample_count = model.get_properties(x), min(2, len(x))
    if properties.checked_sample_count >= sample_count or is_capturing(x):
        return

    def run_pass(snapshot: ModelSnapshot) -> None:
        used_float16 = properties.uses_float16
        with preserve_random_state(x):
            jacobian = FeatureJacobian(model, properties, call, lambda _: x, snapshot)
            try:
                check_derivatives(jacobian, uses_jvp, partial(get_tolerance, x, properties))
            except ValueError:
                if properties.uses_float16 == used_float16:
                    raise
            except RuntimeError as error:
                # Some of torch's forward-mode rules overwrite what backward through them needs.
                if properties.lacks_forward_mode or "modified by an inplace operation" not in str(error):
                    raise
                properties.lacks_forward_mode = True

    if not model.stock:
        call = get_call().map_tensors(Tensor.detach)
        run_with_snapshot(model, x, run_pass)
    properties.checked_sample_count = sample_count


class PassObserver(TorchDispatchMode):
    """Watches the ops of consecutive trial passes."""

    def __init__(self, properties: ModelProperties) -> None:
        super().__init__()
        self.properties = properties
        self.passes: list[weakref.WeakValueDictionary[int, Tensor]] = []  # the arguments of each pass's ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # C++ can read a value too, as in `torch.full(shape, tensor)`.
        self.properties.reads_values |= torch.Tag.data_dependent_output in op.tags
        for argument in args:
            for t in argument if isinstance(argument, list) else (argument,):
                if isinstance(t, Tensor):
                    self.passes[-1][id(t)] = t
        return op(*args, **kwargs or {})

    def get_persistent_tensors(self, request: Request) -> list[Tensor]:
        """The tensors that both of two passes read, other than the request's."""
        (first, second), inputs = self.passes, set(map(id, request.get_tensors()))
        return [t for key, t in second.items() if first.get(key) is t and key not in inputs]


def run_trial_pass(executor: EagerExecutor, request: Request, observer: PassObserver) -> int:
    """Run `request` on probes of ones, and return their width."""
    observer.passes.append(weakref.WeakValueDictionary())
    x, widths = request.x, []

    def create_probes(width: int) -> Tensor:
        widths.append(width)
        return x.new_ones(len(x), width, dtype=torch.promote_types(x.dtype, torch.float32))

    with preserve_random_state(x), observer:
        trial = request._replace(probes=create_probes)
        run_with_snapshot(executor.model, x, partial(executor.compute_statistics, trial))
    return widths[-1]
