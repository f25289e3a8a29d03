"""Tells whether anything that a model's Python reads has changed, so that no replay is ever stale.

A trace or a CUDA graph runs no Python. So one real pass is watched for the code that it runs, and the guard
then holds every value that this code could reach by the names in it: attributes of modules and other objects,
hooks, containers, closures and globals. Of a tensor it holds the place and form, since a replay reads the
values afresh.
"""

import gc
import operator
import os
import random
import sys
import weakref
from argparse import Namespace
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from itertools import compress, repeat
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from isofast import _torch
from isofast.regularizer._native import CACHED_FUNCTION_CLASS, WRAPPER_CLASSES, is_heap_type, is_opaque

Result = TypeVar("Result")

# Their globals and functions are taken to stay as they are. Their objects are watched like any others.
_FIXED_CLASSES = {"torch", *sys.stdlib_module_names} - {"__main__"}
_LIBRARIES = _FIXED_CLASSES | {
    "diffusers",
    "transformers",
    "peft",
    "accelerate",
    "isofast",
    "numpy",
    "triton",
}
_VALUES = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = object()
_TENSOR_METADATA = operator.attrgetter("requires_grad", "shape", "dtype"), Tensor.stride


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _python_randomness() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position  # type: ignore[arg-type]


class Guard:
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self._code: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._sizes: list[int] = []
        self._keys: list[Any] = []
        self.draws_random_numbers = False  # from Python's or numpy's generator
        self.opaque_class: type | None = None  # of a reachable object whose changes cannot be detected

    def watch(self, work: Callable[[], Result], roots: Iterable[Any]) -> Result:
        """`work()`, after which the guard holds for the state that it left."""

        def on_call(frame: FrameType, *_: Any) -> None:
            self._code[frame.f_code] = frame.f_globals

        tracer, before, collecting = sys.gettrace(), _python_randomness(), gc.isenabled()
        try:
            gc.disable()  # finalisers and the collector's callbacks are not the model's code
            sys.settrace(on_call)  # type: ignore[arg-type]
            result = work()
        finally:
            sys.settrace(tracer)
            if collecting:
                gc.enable()
        self.draws_random_numbers = before != _python_randomness()
        self._collect(roots)
        return result

    def is_valid(self) -> bool:
        for read, owners, keys, values in self._entries:
            try:
                current = _read_all(read, owners, keys)
            except (IndexError, ValueError):  # a list has shrunk, or a closure's cell was emptied
                return False
            if any(is_replaced := list(map(operator.is_not, current, values))):
                if not all(map(_same, compress(current, is_replaced), compress(values, is_replaced))):
                    return False
                values[:] = current
        if list(map(len, self._namespaces)) != self._sizes:
            if [names.keys() & self._names for names in self._namespaces] != self._keys:
                return False
            self._sizes = list(map(len, self._namespaces))
        return all(list(map(read, owners)) == values for read, owners, values in self._forms)

    def _collect(self, roots: Iterable[Any]) -> None:
        own = {code: scope for code, scope in self._code.items() if not _is_library(scope.get("__name__"))}
        constants = _torch.tree_leaves([code.co_consts for code in self._code])
        self._names = {n for code in self._code for n in code.co_names} | {
            n for n in constants if type(n) is str
        }
        self._names |= {code.co_name for code in self._code}
        self._dynamic = any({"getattr", "vars", "__dict__"} & set(code.co_names) for code in own)
        self._slots: dict[Any, list[tuple[Any, Any]]] = {}
        self._measures: dict[Any, list[Any]] = {}
        self._namespaces: list[Any] = []
        self._pending = [*roots, *_torch.GLOBAL_HOOKS]
        for code, scope in own.items():
            for name in scope.keys() & set(code.co_names):
                self._hold(dict.get, scope, name)
            self._pending += map(sys.modules.get, code.co_names)  # which it may import as it runs
            if {"environ", "getenv"} & set(code.co_names):
                self._measure(dict, os.environ)
        seen: dict[int, Any] = {}
        while self._pending:
            value = self._pending.pop()
            if not isinstance(value, _VALUES) and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)

        self._entries = []
        for read, pairs in self._slots.items():
            owners, keys = zip(*pairs, strict=True)
            self._entries.append((read, owners, keys, _read_all(read, owners, keys)))
        self._forms = [(read, owners, list(map(read, owners))) for read, owners in self._measures.items()]
        self._sizes = list(map(len, self._namespaces))
        self._keys = [names.keys() & self._names for names in self._namespaces]
        del self._code, self._slots, self._measures

    def _hold(self, read: Any, owner: Any, key: Any, follow: bool = True) -> None:
        self._slots.setdefault(read, []).append((owner, key))
        if follow:
            self._pending += _read_all(read, [owner], [key])

    def _measure(self, read: Any, owner: Any) -> None:
        self._measures.setdefault(read, []).append(owner)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            for read in _TENSOR_METADATA + (Tensor.data_ptr,) * _torch.are_plain([value]):
                self._measure(read, value)
            self._namespace(dict.get, vars(value))
            if self.on_gpu and value.is_cpu and value.ndim == 0:  # a kernel gets it as a number
                self._measure(Tensor.item, value)
        elif isinstance(value, ContextVar):
            self._hold(lambda variable, _, default: variable.get(default), value, None)
        elif isinstance(value, np.ndarray):
            self._measure(np.ndarray.tobytes, value)
            self._pending += value.flat if value.dtype == object else ()
        elif isinstance(value, bytearray | memoryview | array):
            self._measure(bytes, value)
        elif isinstance(value, set):
            self._measure(frozenset, value)
            self._pending += value
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif isinstance(value, BuiltinFunctionType):  # which may be a container's method
            self._pending += [value.__self__] * (not _is_library(value.__module__))
        elif isinstance(value, WRAPPER_CLASSES):
            self._pending += gc.get_referents(value)
        elif isinstance(value, list | deque):
            self._measure(len, value)
            for i in range(len(value)):
                self._hold(operator.getitem, value, i)
        elif isinstance(value, partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, MethodType):
            self._pending += value.__self__, value.__func__
        elif isinstance(value, CACHED_FUNCTION_CLASS):
            self._measure(_get_referent_ids, value)
            self._pending += gc.get_referents(value)
        elif isinstance(value, FunctionType):
            self._namespace(dict.get, vars(value))
            if value.__code__ in self._code:
                self._pending += value.__defaults__, value.__kwdefaults__
                for cell in value.__closure__ or ():
                    if cell != CellType():
                        self._hold(getattr, cell, "cell_contents")
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            if str(value.__module__).partition(".")[0] not in _FIXED_CLASSES:
                self._pending += value.__bases__
                self._namespace(MappingProxyType.get, vars(value))
        elif not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            self._object(value)
            return
        if is_heap_type(type(value)) and not isinstance(value, Tensor | type | ModuleType):
            self._visit_attributes(value)  # of a container's subclass

    def _object(self, value: Any) -> None:
        if isinstance(value, dict):
            self._measure(list if len(value) > 1 else len, value)
            for key in value:
                self._hold(dict.get, value, key)
        elif str(type(value).__module__) == "logging":
            return
        elif is_opaque(value):
            self.opaque_class = type(value)
        self._visit_attributes(value)

    def _visit_attributes(self, value: Any) -> None:
        if type(value).__module__ not in ("builtins", "collections"):
            self._measure(type, value)
            self._pending.append(type(value))
        elif isinstance(value, dict):
            return
        everything = self._dynamic and _is_data(value)
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            self._namespace(dict.get, attributes, everything)
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, MemberDescriptorType) and (everything or name in self._names):
                    self._hold(getattr, value, name)

    def _namespace(self, read: Any, names: Any, everything: bool = False) -> None:
        self._namespaces.append(names)
        for name in names:
            if everything or name in self._names:
                self._hold(read, names, name)


def _is_data(value: Any) -> bool:
    """Whether a user's code may read any of its attributes by a computed name."""
    return isinstance(value, nn.Module | SimpleNamespace | Namespace) or not (
        isinstance(value, ModuleType) or _is_library(type(value).__module__)
    )


def _read_all(read: Any, owners: Any, keys: Any) -> list[Any]:
    """With a `read` that is written in C, this makes no Python call for each key."""
    defaults = () if read is operator.getitem else (repeat(_ABSENT),)
    return list(map(read, owners, keys, *defaults))


def _get_referent_ids(value: Any) -> set[int]:
    return set(map(id, gc.get_referents(value)))


def _same(now: Any, before: Any) -> bool:
    """diffusers scales a LoRA's weight and back on each call, which leaves an equal float."""
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_same, now, before))
    return isinstance(now, _VALUES) and now == before
