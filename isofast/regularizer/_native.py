"""Which objects of native classes the guard can read. A model that reaches any other is never replayed."""

import builtins
import collections
import datetime
import decimal
import functools
import operator
import re
import threading
import types
from typing import Any

import numpy as np

_HEAP_TYPE = 1 << 9  # in `type.__flags__`

# Immutable, but the objects that they refer to may change.
WRAPPER_CLASSES: Any = (
    getattr(builtins, "frozendict", types.MappingProxyType),
    *(types.MappingProxyType, types.MethodWrapperType, slice, operator.attrgetter, operator.itemgetter),
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
_STATELESS_CLASSES: Any = (
    getattr(builtins, "sentinel", types.EllipsisType),
    *(types.CodeType, types.EllipsisType, types.GenericAlias, types.NotImplementedType, types.UnionType),
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    *(range, re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta, np.generic, np.dtype, np.ufunc),
    *map(type, (np.sum, threading.Lock(), threading.RLock(), collections.namedtuple("Pair", "first").first)),  # type: ignore[attr-defined, name-match]
)
CACHED_FUNCTION_CLASS: Any = type(functools.cache(len))
# All their state is in attributes.
_ATTRIBUTE_CLASSES = {object, types.SimpleNamespace, types.ModuleType, threading.local}


def is_heap_type(cls: type) -> bool:
    """Whether `cls` was created at run time, as by a class statement."""
    return bool(cls.__flags__ & _HEAP_TYPE)


def is_opaque(value: Any) -> bool:
    """Whether `value` may have mutable state in native code. Torch's own objects count as constant."""
    base = next(cls for cls in type(value).__mro__ if _is_native(cls))
    if base in _ATTRIBUTE_CLASSES or isinstance(value, _STATELESS_CLASSES):
        return False
    return str(type(value).__module__).partition(".")[0] != "torch"


def _is_native(cls: type) -> bool:
    return not is_heap_type(cls) or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
