"""Takes back what a loss's own pass does to the model, as EDM2's normalisation or a cache of its own does.

The trainer's graph of its own pass holds those tensors, and needs them as they were. Attributes go back
together with tensors, since one may describe the other.
"""

import operator
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from isofast import _torch
from isofast.ops.pairs import constant
from isofast.regularizer._model import ModelProperties, UserModel


class _PropertiesChanged(Exception):
    pass


class ModelSnapshot:
    """Restores the model when its `with` block ends.

    The block ends early, without an error, if `validate_properties` fails. The caller then repeats it.
    With `is_replay`, the block runs none of the model's Python code.
    """

    def __init__(self, model: UserModel, properties: ModelProperties, is_replay: bool = False) -> None:
        self.model, self.properties = model, properties
        self.before: dict[Hashable, tuple[Tensor, Tensor, int]] = {}
        modified = properties.modified_tensors
        modules = () if model.stock or (is_replay and not modified) else model.core.modules()
        tables = ((m, table) for m in modules for table in (vars(m), _torch.buffers_of(m)))
        self.tables = [(m, type(m), table, table.copy()) for m, table in tables if isinstance(table, dict)]
        # The model may have replaced some.
        properties.modified_tensors = {k: t for k, t in modified.items() if _address(t) in self._storages}
        self.initial_key = properties.get_key()

    def __enter__(self) -> "ModelSnapshot":
        for key, target in self.properties.modified_tensors.items():
            self.before[key] = target, target.clone(), _torch.version(target)
        return self

    def __exit__(self, error_class: Any, *_: Any) -> bool:
        self.restore_tensors()
        self.before.clear()
        self.restore_attributes()
        return error_class is _PropertiesChanged

    def restore_tensors(self) -> None:
        for target, old, version in reversed(self.before.values()):
            target.copy_(old)
            _torch.set_versions([target], [version])

    def restore_attributes(self) -> None:
        for table, old_table in self._changed():
            table.clear()
            table.update(old_table)

    def validate_properties(self) -> None:
        """End the block if the pass has found a property that it had to know at its start."""
        if self.properties.has_checkpoints and not self.properties.sets_attributes:
            self._changed()
        if self.properties.get_key() != self.initial_key:
            raise _PropertiesChanged

    def note(self, target: Any) -> bool:
        """`target` is about to be written to. Is it the model's?"""
        if not isinstance(target, Tensor) or not _torch.are_plain([target]) or target.is_inference():
            return False
        if (target.grad_fn is not None and torch.is_grad_enabled()) or _address(target) not in self._storages:
            return False
        constant.forget()
        key = target.data_ptr(), target.shape, target.stride()
        if key not in self.before and not _torch.is_traced():
            target = self.properties.modified_tensors[key] = target.detach()
            self.before[key] = target, target.clone(), _torch.version(target)
        return True

    def assign(self, target: Tensor, value: Tensor) -> bool:
        """Carry out `target.data = value` as a write that can be taken back, if that is possible."""
        fits = (target.shape, target.dtype, target.device) == (value.shape, value.dtype, value.device)
        if fits := fits and self.note(target):
            target.data.copy_(value.detach())
        return fits

    def _changed(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """A lazy module that has taken its final class stays as it has become."""
        changed = [
            (table, old)
            for module, kind, table, old in self.tables
            if (len(table) != len(old) or not all(map(operator.is_, table.values(), old.values())))
            and type(module) is kind
        ]
        self.properties.sets_attributes |= bool(changed)
        return changed

    @cached_property
    def _storages(self) -> set[int]:
        held = [*self.model.core.parameters(), *(v for *_, old in self.tables for v in old.values())]
        held += self.model.core.buffers() if not self.tables else ()
        return {_address(t) for t in held if isinstance(t, Tensor) and _torch.are_plain([t])} - {0}


def run_with_snapshot[Result](model: UserModel, x: Tensor, work: Callable[[ModelSnapshot], Result]) -> Result:
    """`work(snapshot)` with no lasting writes to the model, repeated if it changes the model's properties."""
    while True:
        with ModelSnapshot(model, model.get_properties(x)) as snapshot:
            result = work(snapshot)
            snapshot.validate_properties()
            return result


def _address(t: Tensor) -> int:
    return t.untyped_storage().data_ptr()
