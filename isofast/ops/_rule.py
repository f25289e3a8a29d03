"""What an op must supply to be differentiated twice. `_autograd.py` does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from isofast._torch import is_traced, make_dual, share_memory, unpack_dual

Tensors = Sequence[Tensor | None]
Saved = tuple[Tensor, ...]


class Dual(NamedTuple):
    """A value with its directional derivative. A tangent of None is zero."""

    primal: Tensor
    tangent: Tensor | None = None

    @staticmethod
    def unpack(x: Tensor) -> "Dual":
        """Take apart a tensor that may carry a forward-mode tangent."""
        if type(x) is not Parameter:
            primal, tangent = unpack_dual(x)
            if tangent is not None:
                return Dual(primal, tangent if tangent.dtype == primal.dtype else tangent.to(primal.dtype))
        return Dual(x)

    def pack(self) -> Tensor:
        """Torch copies a tangent that does not lie in memory as the primal does, such as a stacked one."""
        return self.primal if self.tangent is None else make_dual(self.primal, self.tangent, 0)

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Dual":
        """Apply a linear function, such as a reshape or a cast, to both halves."""
        return Dual(linear(self.primal), None if self.tangent is None else linear(self.tangent))


@dataclass
class Pending:
    """Terms of a node's gradients that other nodes stored on it. A rule removes those that it adds."""

    addends: dict[int, Tensor]  # by index among the inputs and tangents
    pairs: list[tuple[Tensors, Saved, Tensor]]  # (tangents, saved, grad_dot) of postponed pair backwards

    def clear(self) -> None:
        self.addends.clear()
        self.pairs.clear()


class Rule:
    """An op y = f(*inputs), with its settings fixed, and the kernels for its derivatives.

    `forward` without tangents is the value, and with them the pair (y, ẏ). `backward` without tangents is
    the VJP, and with them the pair's backward, which holds the second-order term. Both get plain tensors of
    any strides, run with autograd and autocast off, and must not write to their arguments. None stands for
    an absent input, or for a tangent or gradient that is zero.
    """

    # How many derivatives the kernels give: -1 if there are none, 0 for the value alone, 1 with the VJP, and
    # 2 with the pair and its backward. Autograd takes the rest from the definition.
    order: ClassVar[int] = -1
    # The value and the backward as `torch.library` ops, if a tracer could not follow them: see `_library.py`.
    ops: ClassVar[Any] = None
    # Whether `backward` overwrites its addends, and returns gradients that nothing else references.
    in_place: ClassVar[bool] = False
    # The input whose gradient `chain_gradients` can move to another node.
    source_index: ClassVar[int] = 0

    def definition(self, *inputs: Any) -> Tensor:
        """The op in plain PyTorch: the tests' oracle, and the path where no kernel applies."""
        raise NotImplementedError

    def forward(
        self, inputs: Tensors, tangents: Tensors | None, primal: bool
    ) -> tuple[Tensor | None, Tensor | None, Saved]:
        """Return y, ẏ and whatever `backward` needs besides the inputs and tangents.

        `tangents` is None, or holds at least one tensor. y may be left out when `primal` is false.
        """
        raise NotImplementedError

    def backward(
        self,
        inputs: Tensors,
        tangents: Tensors | None,
        saved: Saved,
        grad: Tensor | None,
        grad_dot: Tensor | None,
        needs: Sequence[bool],
    ) -> Tensors:
        """Return the gradients of ⟨grad, y⟩ + ⟨grad_dot, ẏ⟩ for the inputs, then for the tangents.

        Either `grad` is given and `tangents` and `grad_dot` are None (the VJP, which may be handed what a
        pair saved), or those two are given and `grad` is optional. The result is as long as `needs`, with
        one entry per input and, for a pair, one more per tangent; an entry that is not needed may be None.
        """
        raise NotImplementedError

    def postpones(self, inputs: Tensors, tangents: Tensors, grad_dot: Tensor, needs: Sequence[bool]) -> bool:
        """Whether this pair's backward is cheaper as part of a later `backward` on the same inputs.

        If so, that call gets a further argument, a `Pending` with this one among its `pairs`.
        """
        return False

    def accumulates(self, x: Tensor) -> bool:
        """Whether `backward` for the first input `x` takes a `Pending`, and adds addends faster than ATen."""
        return False


def empty_pair(like: Tensor, wanted: Sequence[bool], stacked: bool = True) -> Sequence[Any]:
    """Buffers like the dense, batch-major `like`. Two `stacked` ones lie back to back."""
    if not (stacked and wanted[0] and wanted[1]):
        return [torch.empty_like(like) if wanted[0] else None, torch.empty_like(like) if wanted[1] else None]
    batch, *rest = like.shape
    strides = (like.numel() // batch, *like.stride()[1:])
    return halves(like.new_empty_strided((2 * batch, *rest), strides))


def halves(both: Tensor) -> Sequence[Tensor]:
    """Undo `stack`. Outside a tracer these are not views in autograd's eyes, which saves detaching them."""
    size = both.shape[0] // 2
    return both.split_with_sizes((size, size)) if is_traced() else both.unsafe_split_with_sizes((size, size))


def stack(a: Tensor, b: Tensor) -> Tensor | None:
    """`torch.cat([a, b])` as a view, or None if they do not lie back to back."""
    size = a.numel()
    if b.storage_offset() != a.storage_offset() + size or not share_memory(a, b):
        return None
    (batch, *rest), strides = a.shape, a.stride()
    if strides != b.stride() or (batch > 1 and strides[0] * batch != size):
        return None
    return a.as_strided((2 * batch, *rest), (size // batch, *strides[1:]))
