"""Latents that remember that they came from `invert`.

Inversion undoes the sampler that does not clip, and most schedulers clip. So these latents turn clipping off
wherever they go, and `sample(model, invert(model, images))` gives the images back.
"""

from typing import Any

import torch
from torch import Tensor

from isofast._unpickling import MARK_ATTRIBUTE


class Inverted(Tensor):
    """An ordinary tensor with a mark. Results that are still latents of its shape keep the mark."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(func, (), args, kwargs)
        given = (*args, *(kwargs or {}).values())
        items = (item for arg in given for item in (arg if isinstance(arg, list | tuple) else [arg]))
        sources = [item for item in items if isinstance(item, cls)]

        def marked(value: Any) -> Any:
            if type(value) is not Tensor or not value.is_floating_point():
                return value
            fits = any(value.shape[-3:] == _shape(source)[-3:] for source in sources)
            return value.as_subclass(cls) if fits and func not in _UNMARKED else value

        return type(result)(map(marked, result)) if type(result) in (list, tuple) else marked(result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a plain tensor with the mark as an attribute, which `torch.load` reads without isofast."""
        tensor = plain(self)
        vars(tensor)[MARK_ATTRIBUTE] = type(self).__name__
        return tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class LegacyInverted(Inverted):
    """From releases up to 0.3.0, which read schedulers as behavior version 1 does."""


class StridedInverted(LegacyInverted):
    """From release 0.1.0, which took diffusers' whole stride however far short it fell."""


MARKS: dict[str, type[Inverted]] = {
    mark.__name__: mark for mark in (Inverted, LegacyInverted, StridedInverted)
}

# Fresh noise was not inverted, and such attributes as `.grad` must not be new views.
_UNMARKED = {torch.randn_like, *torch.overrides.get_default_nowrap_functions()}


def _shape(latents: Tensor) -> torch.Size:
    return Tensor.__torch_function__(Tensor.size, (), (latents,))


def plain(latents: Tensor) -> Tensor:
    return latents.as_subclass(Tensor) if isinstance(latents, Inverted) else latents


def marked_like(result: Tensor, *sources: Tensor) -> Tensor:
    """`result`, with the mark of the first source that has one."""
    return next((result.as_subclass(mark) for mark in map(_get_mark, sources) if mark), result)


def is_inverted(latents: Tensor) -> bool:
    return _get_mark(latents) is not None


def is_legacy(latents: Tensor) -> bool:
    return _get_mark(latents) in (LegacyInverted, StridedInverted)


def is_strided(latents: Tensor) -> bool:
    return _get_mark(latents) is StridedInverted


def _get_mark(latents: Tensor) -> type[Inverted] | None:
    return type(latents) if isinstance(latents, Inverted) else None
