"""`second_order` as Dynamo traces it: a function mode without a scope, which changes nothing in the process.

Each call that has a stand-in becomes one node of Dynamo's graph, and AOTAutograd traces that node through the
eager stand-in. What this mode cannot serve is a graph break, and Dynamo then runs the whole block eagerly.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isofast import _torch
from isofast.patching._functions import STAND_INS
from isofast.patching._mode import OPENED, SecondOrder

# The compiler fuses these with their neighbors, and torch's derivatives of them are correct.
_LEFT_TO_COMPILER = {"gelu", "silu"}


def _list_functions() -> list[Any]:
    """Return every spelling of the ops that have a stand-in."""
    names = sorted({*OPENED, *(op.overloadpacket.__name__ for op in STAND_INS)} - _LEFT_TO_COMPILER)
    namespaces = torch, F, Tensor, torch.special, torch.ops.aten
    functions = [getattr(space, name) for space in namespaces for name in names if hasattr(space, name)]
    return [*dict.fromkeys([*functions, *STAND_INS])]


_FUNCTIONS = _list_functions()
_INDICES = {function: index for index, function in enumerate(_FUNCTIONS)}


class _UnscopedMode(SecondOrder):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, types, args, kwargs or {})


@torch.compiler.allow_in_graph
def _call_stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
    return _UnscopedMode().handle(_FUNCTIONS[index], (), args, kwargs)


class TracedSecondOrder(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, _torch.HigherOrderOperator):
            _torch.break_graph(
                "second_order cannot reach the body of a checkpoint or another higher-order op"
            )
        if func in _INDICES:
            if not _torch.in_dual_level():
                _torch.break_graph(
                    "second_order compiles only forward mode: AOTAutograd has no double backward"
                )
            return _call_stand_in(_INDICES[func], *args, **kwargs or {})
        if isinstance(func, (_torch.OpOverload, _torch.OpOverloadPacket)):
            _torch.break_graph("second_order checks eagerly that a torch.ops call keeps its tangents")
        return func(*args, **kwargs or {})
