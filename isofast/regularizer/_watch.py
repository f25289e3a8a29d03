"""The function mode of a loss's pass. Beyond `SecondOrder`, it watches for what would spoil the Jacobian."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofast import _torch
from isofast.ops.pairs import Dual
from isofast.patching import SecondOrder, nodes
from isofast.regularizer._model import ModelProperties, UserModel, refuse_sharding
from isofast.regularizer._snapshot import ModelSnapshot

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "equal"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_KINDS: dict[Any, str] = {_torch.set_grad_enabled: "grad", F.embedding: "embed", F.embedding_bag: "embed"}
_KINDS |= dict.fromkeys([torch.tensor, torch.as_tensor], "gather")


class Watch(SecondOrder):
    """`point` is the input of the pass. Without `snapshot`, it is the model's own pass, whose writes stay."""

    strict = True

    def __init__(
        self, model: UserModel, properties: ModelProperties, point: Tensor, snapshot: ModelSnapshot | None
    ) -> None:
        super().__init__()
        self.model, self.properties, self.point, self.snapshot = model, properties, point.grad_fn, snapshot
        self.batch = len(point)

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = _kind(func)
        if kind == "grad":
            # What the VJP does not see, the JVP must not see either.
            _torch.set_forward_grad_enabled(args[0])
        elif kind == "read":
            self.properties.reads_values = True
        elif kind == "gather":
            self.properties.reads_values |= (
                bool(args) and not isinstance(args[0], Tensor) and _holds_tensor(args[0])
            )
        elif self.snapshot is not None and kind == "embed" and kwargs.get("max_norm") is not None:
            self.snapshot.note(args[1])
        elif self.snapshot is not None and kind == "rebind" and self.snapshot.assign(*args):
            return None
        elif self.snapshot is not None and (kind == "write" or "out" in kwargs):
            for target in _torch.tree_leaves(kwargs.get("out", args[:1])):
                self.snapshot.note(target)
        result = super().handle(func, types, args, kwargs)
        self.note(result)
        return result

    def note(self, result: Any) -> None:
        if type(result) is Tensor:
            with _torch.no_torch_function():
                dtype = result.dtype
            if dtype is torch.float16 or dtype is torch.bfloat16:
                self.properties.uses_half_precision = True
                self.properties.uses_float16 |= dtype is torch.float16

    def note_checkpoint(self) -> None:
        self.properties.has_checkpoints = True

    def enter(self, module: nn.Module) -> None:
        refuse_sharding(module)
        if isinstance(module, _torch.BatchNorm) and (module.training or module.running_mean is None):
            name = next((name for name, other in self.model.core.named_modules() if other is module), "")
            _refuse_batch_norm(f"{type(module).__name__} {name!r}")

    def stand_in(self, op: Any, values: list[Any]) -> Any:
        name = op.overloadpacket.__name__
        if "batch_norm" in name and any(value is True for value in values[3:6]):
            # Weight standardisation uses it too, on no sample.
            tracks = any(isinstance(value, Tensor) for value in values[3:5])
            apart = len(values[0]) == 1 < self.batch  # as torch decomposes instance norm
            moves = Dual.unpack(values[0]).tangent is not None or self.point in nodes(values[:1])
            if tracks or (moves and not apart):
                _refuse_batch_norm("a call to batch_norm")
        elif name == "instance_norm" and values[5] and self.snapshot is not None:
            values[3:5] = None, None
        return super().stand_in(op, values)


@cache
def _kind(func: Any) -> str:
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    if name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
        return "write"
    if name == "__set__" and func.__self__ is _torch.DATA:
        return "rebind"
    return _KINDS.get(func, "read" if name in _READS else "")


def _holds_tensor(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(tree))


def _refuse_batch_norm(what: str) -> None:
    raise ValueError(
        f"{what} uses batch statistics, which couple the samples, so a sample has no Jacobian of its own. "
        "Put BatchNorm in eval mode with running statistics, or use GroupNorm"
    )
