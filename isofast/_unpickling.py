"""Restores the class of unpickled latents, from the moment that both isofast and torch are imported.

`torch.load` refuses an unknown subclass, so inverted latents are pickled as a plain tensor with an attribute.
A copy, such as `.cuda()`, has no attributes: the class must be restored before the caller gets the tensor.
"""

import gc
import sys
from typing import Any

MARK_ATTRIBUTE = "_isofast_mark"


def install_mark_setter() -> None:
    """Add the setter to `torch.Tensor` now, or during torch's import, which this does not start."""
    if not _add_setter():
        sys.meta_path.insert(0, _TorchImportObserver())
        return
    tensor_class = _get_tensor_class()
    for tensor in gc.get_objects():  # those that were loaded before isofast's import, and their views
        if type(tensor) is tensor_class:
            for source in (tensor, tensor._base):
                if name := getattr(source, "__dict__", {}).get(MARK_ATTRIBUTE):
                    _restore_class(tensor, name)


class _TorchImportObserver:
    """A finder that finds no module. torch imports many modules after it has defined `Tensor`."""

    has_added_setter = False

    def find_spec(self, *_: Any) -> None:
        self.has_added_setter = self.has_added_setter or _add_setter()


def _add_setter() -> bool:
    """Return False if `torch.Tensor` does not exist yet."""
    if tensor_class := _get_tensor_class():
        setattr(tensor_class, MARK_ATTRIBUTE, property(fset=_restore_class))
    return tensor_class is not None


def _get_tensor_class() -> Any:
    return getattr(sys.modules.get("torch"), "__dict__", {}).get("Tensor")


def _restore_class(tensor: Any, name: str) -> None:
    from isofast.diffusion.inverted import MARKS

    if type(tensor) is _get_tensor_class() and name in MARKS:
        tensor.__class__ = MARKS[name]
