"""The torch function mode that sends a model's calls to the stand-ins."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isofast import _torch
from isofast.ops.pairs import Dual
from isofast.patching._binding import bind
from isofast.patching._functions import STAND_INS
from isofast.patching._scope import local

Handler = Callable[["SecondOrder", Any, Any, Any, dict[str, Any]], Any]

# A mode is handed these Python functions whole. Copies that skip the hand-over let it see the ops inside.
OPENED = """batch_norm glu group_norm gumbel_softmax hardsigmoid instance_norm layer_norm log_softmax
multi_head_attention_forward rms_norm silu softmax softmin""".split()  # noqa: SIM905
_NO_HAND_OVER = vars(F) | {
    f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")
}

_SET_DATA = inspect.getattr_static(Tensor, "data").__set__

_OVERLOADS: dict[str, list[Any]] = {}
for _op in STAND_INS:
    _OVERLOADS.setdefault(_op.overloadpacket.__name__, []).append(_op)


def copy_of(function: Any, namespace: dict[str, Any] | None = None, closure: Any = None) -> Any:
    namespace, closure = namespace or function.__globals__, closure or function.__closure__
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class SecondOrder(TorchFunctionMode):
    """It acts for as long as it is its thread's scope's mode."""

    strict = False  # whether to look inside a model's own `autograd.Function` that has no tangent

    def is_active(self) -> bool:
        return self in _torch.function_modes()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (scope := local.scope) is None or scope.mode is not self:
            return func(*args, **kwargs or {})
        return self.handle(func, types, args, kwargs or {})

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        handler = _handler(func)
        return func(*args, **kwargs) if handler is None else handler(self, func, types, args, kwargs)

    def stand_in(self, op: Any, values: list[Any]) -> Any:
        """The result of the ATen op `op` on all of its arguments, or NotImplemented."""
        x = values[0]
        if not x.is_floating_point() or x.layout != torch.strided or x.is_nested:
            return NotImplemented
        if any(isinstance(t, Tensor) and t.layout != torch.strided for t in values[1:3]):
            return NotImplemented
        return STAND_INS[op](*values)

    def enter(self, module: nn.Module) -> None:
        """Called before each module runs."""

    def note_checkpoint(self) -> None:
        """Called when a part of the model may be run again by the backward pass."""

    def note(self, result: Any) -> None:
        """Called with the result of each fused block."""


@cache
def _handler(func: Any) -> Handler | None:
    name = getattr(func, "__name__", "")
    if func == _SET_DATA:
        return _set_data
    if isinstance(func, _torch.OpOverload | _torch.OpOverloadPacket):
        overloads = [op for op in STAND_INS if func in (op, op.overloadpacket)]
        if not str(func).startswith("aten."):
            return _keeping_tangents
    elif isinstance(func, BuiltinFunctionType | MethodDescriptorType):
        overloads = _OVERLOADS.get(name, [])
    else:
        return (
            partial(_open, copy_of(func, _NO_HAND_OVER))
            if name in OPENED and func is getattr(F, name)
            else None
        )
    if overloads:
        return partial(_replace, overloads)
    return _in_place if name.endswith("_") and not name.endswith("__") or name == "__iadd__" else None


def _has_subclass(types: Any) -> bool:
    return any(kind is not Tensor and not _torch.is_mask_object(kind) for kind in types)


def _open(copy: Any, mode: SecondOrder, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if _has_subclass(types):
        return NotImplemented  # torch then asks the subclass, with this mode on again
    with mode:
        return copy(*args, **kwargs)


def _replace(overloads: list[Any], mode: SecondOrder, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if _has_subclass(types):
        return NotImplemented
    for op in overloads:
        if (values := bind(op, args, kwargs)) is not None:
            if (result := mode.stand_in(op, values)) is not NotImplemented:
                return result
            break
    return func(*args, **kwargs)


def _in_place(mode: SecondOrder, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """`torch.func` refuses writes to a module's own state, such as BatchNorm's count of batches."""
    if _torch.in_transform():
        tensors = [t for t in _torch.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if not any(_torch.is_wrapped(t) or t.is_floating_point() for t in tensors):
            with _torch.outside_transforms():
                return func(*args, **kwargs)
    return func(*args, **kwargs)


def _set_data(mode: SecondOrder, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Refuse the assignments to `Tensor.data` that would crash the process or break the backward pass."""
    target, value = args
    if target.is_floating_point() and target.itemsize == 1 and value.dtype != target.dtype:
        if _torch.is_wrapped(value) or torch.is_grad_enabled():
            raise ValueError(
                f"second derivatives do not support layerwise casting of {target.dtype} weights: load the "
                "model in its compute dtype, without enable_layerwise_casting"
            )
    elif _torch.is_wrapped(value) and not _torch.is_wrapped(target):  # a wrapper has no storage
        raise ValueError(
            "torch.func does not support a model that assigns to `.data` in its forward pass, as layerwise "
            "casting, offloading and Module.to do: disable those, or assign outside the transform"
        )
    return func(*args, **kwargs)


def _keeping_tangents(mode: SecondOrder, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a `torch.library` op, which torch lets drop a tangent without a word."""
    result = op(*args, **kwargs)
    outputs = tangents_in(result)
    if outputs and not any(outputs) and any(tangents_in((args, kwargs))):
        raise NotImplementedError(f"the custom op {op} has no forward-mode derivative")
    return result


def tangents_in(tree: Any) -> list[bool]:
    """For each float tensor in `tree`, whether it has a tangent."""
    floats = (t for t in _torch.tree_leaves(tree) if isinstance(t, Tensor) and t.is_floating_point())
    return [Dual.unpack(t).tangent is not None for t in floats]
