"""The scopes that a `with` block opens."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from isofast import _torch
from isofast.ops.pairs import constant
from isofast.patching._blocks import runs_only
from isofast.patching._dynamo import TracedSecondOrder
from isofast.patching._mode import SecondOrder
from isofast.patching._scope import current


@torch.compiler.disable
def _create_eager_block(model: nn.Module | None) -> AbstractContextManager[None]:
    scope = current()
    return scope.but(fuse=scope.fuse or model is not None, mode=scope.mode or SecondOrder()).block()


class _SecondOrderBlock:
    """Dynamo either traces a whole block of this class or runs all of it eagerly."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model

    @_torch.compile_only_inlined
    def __enter__(self) -> None:
        self.block: AbstractContextManager[None] | None = None
        if not torch.compiler.is_dynamo_compiling():
            self.block = _create_eager_block(self.model)
            self.block.__enter__()
        elif _torch.in_dual_level():  # a graph would drop the tangents of its inputs and outputs
            _torch.break_graph("second_order compiles only with the whole JVP inside the block")
        elif self.model is not None and runs_only(self.model.modules(), "peft"):
            _torch.push_function_mode(TracedSecondOrder())
        else:  # other code may call an autograd.Function, whose tangent Dynamo would drop
            _torch.break_graph("second_order compiles only a model of torch, diffusers and peft code")

    @_torch.compile_only_inlined
    def __exit__(self, *exception: Any) -> None:
        if self.block is None:
            _torch.pop_function_mode()
        else:
            self.block.__exit__(*exception)


@_torch.compile_only_inlined
def second_order(model: nn.Module | None = None) -> AbstractContextManager[None]:
    """Send attention, norm, conv and linear calls to ops that have two derivatives.

    Forward passes made inside are right under forward mode, backward through a JVP and double backward;
    the backward pass itself may come later. Given a `model`, diffusers' blocks are fused too.

    `torch.compile` traces a block that holds a whole JVP of a `model` of torch, diffusers and peft code. It
    runs any other block eagerly.
    """
    return _SecondOrderBlock(model)


def fusing(weights: constant.Casts | bool | None = None, always: bool = True) -> AbstractContextManager[None]:
    """Run diffusers' blocks fused at any size, for ordinary passes whose launches a CUDA graph replays.

    `weights` is True if they stay constant meanwhile, or a `Casts` to have them cast in batches as well.
    Without `always`, that is all, and only a patched model's blocks are fused.
    """
    scope = current()
    return scope.but(fuse=scope.fuse or always, constant=weights).block()
