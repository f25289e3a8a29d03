"""Makes the sampler's step fast: fused kernels, weights cast once, and a CUDA graph.

Autocast would cast every weight at every step, and cuDNN transpose it. So the step runs on a twin of the
UNet, which has working copies of the conv and linear weights and shares the rest. The UNet is not touched.

The copies and the graphs belong to the call. They pass to the `Model`, for its next call, only if that is
the second or later on the same weights: a model that is being trained gets its memory back.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.diffusion.conditions import Condition, predict
from isofast.diffusion.model import DTYPES, Model, evaluating
from isofast.diffusion.networks import Network
from isofast.diffusion.residuals import attach_residuals, compute_residual, find_split_layers
from isofast.diffusion.schedule import Clip, Step, advance
from isofast.diffusion.unmerged import set_update
from isofast.graphs import Graphed, with_room
from isofast.patching import fusing, runs_only

Denoise = Callable[[Tensor, Step, Clip | None, Condition | None], Tensor]


class _Stepper:
    """The working copies and the graphs of one UNet in one precision. One call uses it at a time."""

    def __init__(
        self, weights: list[Tensor], split_weights: list[Tensor], dtype: torch.dtype | None, key: Any
    ) -> None:
        self.key = key
        with torch.inference_mode(False):  # a later call may refill them outside it
            self.copies, self.residuals = (
                [
                    nn.Parameter(
                        torch.empty_like(w, dtype=dtype, memory_format=_layout(w)), requires_grad=False
                    )
                    for w in group
                ]
                for group in (weights, split_weights)
            )
        self.graphed = Graphed(_step)


@dataclass
class _History:
    """What a model's earlier calls have left."""

    fingerprint: bytes
    trained: bool = False
    stepper: _Stepper | None = None


_HISTORY: weakref.WeakKeyDictionary[Model, _History] = weakref.WeakKeyDictionary()
_HISTORY_LOCK = threading.Lock()
_IN_PLACE: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()  # a lock for each UNet


@contextmanager
def stepping(model: Model, precision: str | None) -> Iterator[Denoise]:
    """Yields the function that takes one step. Use it under `no_grad`. The model is left as it was."""
    layers, dtype = list(model.unet.modules()), _autocast_dtype(model, precision)
    with ExitStack() as stack:
        run = stack.enter_context((_on_a_twin if _has_a_twin(layers) else _in_place)(model, layers, dtype))
        stack.enter_context(torch.autocast(model.device.type, dtype, enabled=dtype is not None))
        parts = [*layers, *(model.autoencoder.modules() if model.autoencoder is not None else ())]
        if not any(map(_torch.is_compiled, parts)):
            # On a GPU, a graph would go on reading what an earlier call had made of the weights.
            stack.enter_context(fusing(model.device.type == "cpu" and runs_only(parts)))
        yield lambda x, step, clip, condition: run(x, step.t, condition, step.weights, clip)


def _step(
    network: Network,
    unet: Callable[[], Any],
    dtype: torch.dtype,
    x: Tensor,
    t: Tensor,
    condition: Any,
    *update: Any,
) -> Tensor:
    return advance(x, predict(network, unet(), x.to(dtype), t, condition), *update)


def _has_a_twin(layers: list[nn.Module]) -> bool:
    """Hooks, wrapped `forward`s and a user's own layers may rely on the very modules that they were given."""
    wrapped = any(vars(layer).get("forward") or _torch.is_compiled(layer) for layer in layers)
    return not wrapped and runs_only(layers, "peft")


@contextmanager
def _in_place(model: Model, layers: list[nn.Module], dtype: torch.dtype | None) -> Iterator[Any]:
    """The step on the UNet itself, with its own weights. Threads take turns."""
    unet = model.unet
    with _HISTORY_LOCK:
        _HISTORY.pop(model.origin or model, None)
        turn = _IN_PLACE.setdefault(unet, threading.RLock())
    with turn, evaluating(unet), attach_residuals(unet, dtype):
        yield partial(with_room, _step, model.network, lambda: unet, dtype or model.weight_dtype)


@contextmanager
def _on_a_twin(model: Model, layers: list[nn.Module], dtype: torch.dtype | None) -> Iterator[Any]:
    held = [(layer, p) for layer in layers for p in _torch.parameters_of(layer).values() if p is not None]
    weights: list[Tensor] = [p for layer, p in held if _needs_copy(layer, p, dtype)]
    split_layers = find_split_layers(layers, dtype)
    # A graph holds addresses, so it ends with any move or replacement of a tensor that it reads.
    read = [p for _, p in held] + [b for layer in layers for b in layer.buffers(recurse=False)]
    key = dtype, [(t.data_ptr(), t.stride(), t.dtype) for t in read], [id(layer) for layer in split_layers]
    history, stepper = _take_over(model, [p for _, p in held], key)
    stepper = stepper or with_room(_Stepper, weights, [layer.weight for layer in split_layers], dtype, key)
    if weights:
        _torch.foreach_copy_(stepper.copies, weights)
    copies = dict(zip(weights, stepper.copies, strict=True))
    residuals = dict(zip(split_layers, stepper.residuals, strict=True))
    for layer, residual in residuals.items():
        residual.copy_(compute_residual(layer.weight, dtype))
    twin = cache(partial(_twin, model.unet, copies, residuals))  # made on demand, since a replay needs none
    step = stepper.graphed.fn = partial(_step, model.network, twin, dtype or model.weight_dtype)
    try:
        # A replay runs no Python, so it would miss a LoRA adapter being turned off.
        yield stepper.graphed if runs_only(layers) else partial(with_room, step)
    finally:
        stepper.graphed.fn = _step  # lets go of the model
    if history is None:
        stepper.graphed.clear()
    else:
        history.stepper = stepper


def _take_over(model: Model, parameters: list[Any], key: Any) -> tuple[_History | None, _Stepper | None]:
    """Where to leave the stepper afterwards, if anywhere, and the one left there if it still fits."""
    # Values, because fused optimisers and moving averages leave no trace in a tensor's version.
    norms = with_room(lambda: torch.stack(_torch.foreach_norm(parameters)).cpu())
    fingerprint = norms.double().numpy().tobytes()
    learning = model.unet.training or any(p.grad is not None for p in parameters)
    with _HISTORY_LOCK:  # what `given` returns shares the history of the model that it came from
        if (history := _HISTORY.get(model.origin or model)) is None:
            _HISTORY[model.origin or model] = _History(fingerprint)
            return None, None
        history.trained |= history.fingerprint != fingerprint
        stepper, history.stepper = history.stepper, None
    return (
        None if learning or history.trained else history,
        stepper if stepper and stepper.key == key else None,
    )


def _twin(
    module: nn.Module, copies: dict[Tensor, nn.Parameter], residuals: dict[nn.Module, nn.Parameter]
) -> nn.Module:
    """A module like this one in eval mode, on `copies` where there are any and else on the same tensors."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module), training=False)
    state["_parameters"] = {name: copies.get(p, p) for name, p in state["_parameters"].items()}
    state["_modules"] = {
        name: m if m is None else _twin(m, copies, residuals) for name, m in state["_modules"].items()
    }
    if module in residuals:
        set_update(twin, None, residuals[module])
    return twin


def _autocast_dtype(model: Model, precision: str | None) -> torch.dtype | None:
    if precision is not None and precision not in DTYPES:
        raise ValueError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}")
    if model.dtype == torch.float64:  # autocast leaves it alone
        return None
    if precision is None:
        device = model.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return None if precision == "fp32" else DTYPES[precision]


def _layout(weight: Tensor) -> torch.memory_format:
    return torch.channels_last if weight.ndim == 4 else torch.contiguous_format


def _needs_copy(layer: nn.Module, weight: Tensor, dtype: torch.dtype | None) -> bool:
    ready = dtype in (None, weight.dtype) and weight.is_contiguous(memory_format=_layout(weight))
    return isinstance(layer, nn.Conv2d | nn.Linear) and not ready
