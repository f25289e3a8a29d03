"""Rejects the second derivatives that FSDP2 does not support, where torch's errors would not name it."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.patching._mode import tangents_in


@cache
def is_fsdp2_class(module_class: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in module_class.__mro__)


def run_sharded(stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call an FSDP2 `module`, with a check on each input that requires a gradient."""
    leaves = _torch.tree_leaves((args, kwargs))
    if torch.is_grad_enabled() and any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
        args, kwargs = _torch.tree_map_only(Tensor, partial(_guard_input, module), (args, kwargs))
    return stock(module, *args, **kwargs)


def _guard_input(module: nn.Module, tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    in_transform = _torch.in_transform()
    if not in_transform and any(tangents_in(tensor)):
        raise ValueError(
            "FSDP2 does not support torch.autograd.forward_ad on an input that requires a gradient: "
            "use torch.func.jvp, or run forward_ad under torch.no_grad()"
        )

    def guard_gradient(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not gradient.requires_grad:
            return gradient
        # Under torch.func.vjp, FSDP's hooks see only the first backward pass, and would reduce no gradient.
        if not in_transform and _torch.keeps_fsdp_weights(module):
            return gradient
        return _RejectBackward.apply(gradient)

    alias = tensor.view_as(tensor)  # a hook on `tensor` would also see the gradients of its other uses
    alias.register_hook(guard_gradient)
    return alias


class _RejectBackward(torch.autograd.Function):
    """The identity, on a gradient whose graph refers to weights that FSDP has freed."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise ValueError(
            "double backward through an FSDP2 module needs the weights that its first backward pass freed. "
            "Use torch.func.jvp, or call model.set_reshard_after_backward(False) before "
            "torch.autograd.grad(create_graph=True), and set it to True after that call"
        )
