"""The one owner of all that isofast changes in the process.

A model is never changed. Instead a few of torch's entry points are replaced for as long as any thread has a
`Scope` open, and each replacement acts only in a thread whose scope asks for it. So threads may overlap in
any order. Leaving a scope can be repeated safely, and is, if Ctrl-C interrupts it.
"""

import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad

from isofast import _torch
from isofast.ops.pairs import constant

Result = TypeVar("Result")
Patch = tuple[Any, str, Any]  # an object, the name of one of its attributes, and the value to put there


class Patches:
    """Changes that are in place from when the first holder comes until the last one leaves."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Iterable[Patch]]] = []
        self._lock, self._complete = threading.RLock(), False
        self._holders: set[object] = set()
        self._undo: list[tuple[Patch, Any]] = []  # each with what it displaced

    def add(self, source: Callable[[], Iterable[Patch]]) -> None:
        self.sources.append(source)

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if not self._complete:
                for patch in (patch for source in self.sources for patch in source()):
                    self._undo.append((patch, _held(*patch[:2])))
                    setattr(*patch)
                self._complete = True

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            while self._undo and not self._holders:
                self._complete = False
                (owner, name, value), displaced = self._undo[-1]
                if _held(owner, name) is value:  # else someone has set their own since
                    setattr(owner, name, displaced)
                self._undo.pop()


def _held(owner: Any, name: str) -> Any:
    return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)


CALLS, LOOKUPS = Patches(), Patches()  # the second slows every module's attributes, so it is held apart
_DUAL_LEVEL = threading.RLock()  # the process has only one


@dataclass
class Scope:
    """How this thread runs models. A scope opened inside another starts from `current().but(...)`."""

    fuse: bool = False  # known blocks run their fused forward passes
    mode: Any = None  # the torch function mode that serves second derivatives
    # By a module's id, a function that takes the module's call as a thunk and is run in its place.
    special: dict[int, Callable[[Callable[[], Any]], Any]] = field(default_factory=dict)
    lookup: Callable[[nn.Module, Any], Any] | None = None  # replaces the weights and parts that modules hold
    on_call: Callable[[nn.Module], None] | None = None  # called before each module runs
    # True or a `Casts` promises that the weights are constant, False takes that back, and None leaves it.
    constant: Any = None
    unet: Any = None  # the one that is running: fused blocks keep its activations in channels-last
    checkpointing: bool = False  # the UNet asks for it, and no checkpoint is open

    def but(self, **changes: Any) -> "Scope":
        changes.setdefault("constant", None)
        return replace(self, **changes)

    def run(self, work: Callable[[], Result]) -> Result:
        """`work()` in this scope. Unlike a `with` block, this leaves no gap for an interrupt."""
        steps = self._steps()
        try:
            next(steps)
            result = work()
            self._learn()
            return result
        finally:
            steps.close()

    def run_forward_mode(self, work: Callable[[], Result], share: bool = False) -> Result:
        """The same inside a dual level, which `end_second_order` may close early. Threads take turns.

        With `share`, a level that the caller has open will do.
        """
        with _DUAL_LEVEL:
            _torch.load_jvp_decompositions()
            if _torch.in_dual_level():
                if share:
                    return self.run(work)
                raise ValueError(
                    "the loss needs forward mode for itself: call it outside `dual_level` and `jvp`"
                )
            try:
                forward_ad.enter_dual_level()
                return self.run(work)
            finally:
                try:
                    _torch.close_dual_level()
                except BaseException:
                    _torch.close_dual_level()
                    raise

    def end_second_order(self, close: bool) -> None:
        """From here on this pass is an ordinary one. `close` says that it opened the dual level."""
        self.mode = current().mode = None  # a checkpoint may be open
        if close:
            _torch.close_dual_level()

    def block(self) -> AbstractContextManager[None]:
        """This scope for a `with` block."""
        return contextmanager(self._steps)()

    def _learn(self) -> None:
        if isinstance(self.constant, constant.Casts):
            self.constant.learn(list(constant.state.requests.values()))

    def _steps(self) -> Generator[None, None, None]:
        holder, outer, weights = object(), local.scope, dict(vars(constant.state))
        modes, compiler = _torch.function_modes(), None
        grad, forward_grad = torch.is_grad_enabled(), _torch.is_forward_grad_enabled()

        def leave() -> None:
            while _torch.function_mode_count():
                _torch.pop_function_mode()
            for mode in modes:
                _torch.push_function_mode(mode)
            local.scope = outer
            vars(constant.state).update(_NO_PROMISE | weights)
            LOOKUPS.release(holder)
            CALLS.release(holder)
            if compiler is not None:
                _torch.resume_compiler(compiler)

        try:
            compiler = _torch.pause_compiler()  # compiled code drops tangents
            CALLS.hold(holder)
            if self.lookup is not None:
                LOOKUPS.hold(holder)
            if self.constant is not None:
                casts = self.constant if isinstance(self.constant, constant.Casts) else None
                constant.promise(casts, enabled=self.constant is not False)
            local.scope = self
            if self.mode is not None and not self.mode.is_active():
                self.mode.__enter__()
            yield
            self._learn()
        except GeneratorExit:  # from `run`, where a pass may have stopped inside a `no_grad` block
            with _torch.no_torch_function():
                _torch.set_grad_enabled(grad)
                _torch.set_forward_grad_enabled(forward_grad)
        finally:
            try:
                leave()
            except BaseException:
                leave()
                raise


_NO_PROMISE = {"made": None, "casts": None}


class _Local(threading.local):
    scope: Scope | None = None


local = _Local()


def current() -> Scope:
    """This thread's scope, or one that changes nothing."""
    return local.scope or Scope()
