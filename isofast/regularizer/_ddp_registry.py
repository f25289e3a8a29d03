"""Finds the DistributedDataParallel wrappers of a module, which has no reference to them.

Each wrapper is registered when it builds its reducer: on construction, copying or unpickling. Those that
exist before this module is imported are listed once, at import.
"""

import functools
import gc
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from isofast import _torch

# The ids of the parameters that each live wrapper reduces, oldest wrapper first.
_PARAMETER_IDS: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]] = weakref.WeakKeyDictionary()
_CACHE: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def find_wrappers(module: nn.Module) -> list[DistributedDataParallel]:
    """Return the newest wrapper of each parameter of `module`, without duplicates."""
    if (references := _CACHE.get(module)) is not None:
        wrappers = [reference() for reference in references]
        if None not in wrappers:
            return wrappers  # type: ignore[return-value]
    remaining_ids, matches = set(map(id, module.parameters())), []
    for wrapper, parameter_ids in reversed(list(_PARAMETER_IDS.items())):
        if not remaining_ids.isdisjoint(parameter_ids):
            remaining_ids -= parameter_ids
            matches.append(wrapper)
    _CACHE[module] = [*map(weakref.ref, matches)]
    return matches


def get_reduced_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    ignored_names = wrapper.parameters_to_ignore
    return [
        p for name, p in wrapper.module.named_parameters() if p.requires_grad and name not in ignored_names
    ]


def _register_wrapper(wrapper: DistributedDataParallel) -> None:
    _PARAMETER_IDS.pop(wrapper, None)
    _PARAMETER_IDS[wrapper] = set(map(id, get_reduced_parameters(wrapper)))
    _CACHE.clear()


def _register_future_wrappers() -> None:
    build_reducer = getattr(DistributedDataParallel, _torch.DDP_BUILD_REDUCER)

    @functools.wraps(build_reducer)
    def build_and_register(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        build_reducer(wrapper, *args, **kwargs)
        _register_wrapper(wrapper)

    setattr(DistributedDataParallel, _torch.DDP_BUILD_REDUCER, build_and_register)


def _register_existing_wrappers() -> None:
    was_frozen = gc.get_freeze_count() > 0  # `get_objects` omits what `gc.freeze` has frozen
    gc.unfreeze()
    gc.collect()  # so that every rank has dropped the same discarded wrappers
    for instance in gc.get_objects():
        if issubclass(type(instance), DistributedDataParallel) and "reducer" in vars(instance):
            _register_wrapper(instance)
    if was_frozen:
        gc.freeze()


_register_future_wrappers()
if dist.is_available() and dist.is_initialized():
    _register_existing_wrappers()
