"""Gives a model the fused blocks for good.

A block's class is changed to a subclass, so its weights, name and state stay as they are.
"""

from typing import Any

from torch import Tensor, nn

from isofast._torch import hooks_of
from isofast.patching._blocks import PATCHED, UNETS
from isofast.patching._blocks.parts import pays, to_channels_last


def patch[Module: nn.Module](model: Module) -> Module:
    """Give `model` the fused kernels for ordinary passes, in place, and return it.

    Outputs change by rounding alone, and the `state_dict` not at all.
    """
    for module in model.modules():
        unet: Any = module
        if type(module) in PATCHED:
            object.__setattr__(module, "__class__", PATCHED[type(module)])
        elif type(module) in UNETS and _after_conv_in not in hooks_of(unet.conv_in)[0].values():
            unet.conv_in.register_forward_hook(_after_conv_in)
            unet.conv_out.register_forward_hook(_after_conv_out)
    return model


def _before_conv_in(_: nn.Module, args: Any) -> None:
    """Pickles of patched models may name it."""


def _after_conv_in(_: nn.Module, args: Any, output: Tensor) -> Tensor:
    return to_channels_last(output) if pays(output) else output


def _after_conv_out(_: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.contiguous()
