"""The user's model, seen through the wrappers that trainers put around it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from isofast._torch import compiled_module
from isofast.patching import UNETS, FeatureChoice, Features, runs_only
from isofast.regularizer._clock import CLEAN, Clock

_SHARDED = {"FullyShardedDataParallel": "FSDP", "FSDPModule": "FSDP", "DeepSpeedEngine": "DeepSpeed"}


@dataclass
class ModelProperties:
    """What passes have shown about a model, in one mode and precision."""

    uses_float16: bool
    uses_half_precision: bool = False  # float16 or bfloat16
    modified_tensors: dict[Hashable, Tensor] = field(default_factory=dict)  # weights that it changes in place
    lacks_forward_mode: bool = False  # one of its ops has no forward-mode derivative
    reads_values: bool = False  # its Python code reads the values of tensors
    sets_attributes: bool = False  # of its modules
    has_checkpoints: bool = False
    frame_counts: dict[torch.Size, int] = field(default_factory=dict)  # rows of h per sample, by sample shape
    checked_sample_count: int = 0  # on how many samples its derivatives have been checked

    def get_key(self) -> Hashable:
        """The properties that a pass must know before it starts."""
        return self.uses_float16, self.needs_modified_state, self.lacks_forward_mode

    @property
    def needs_modified_state(self) -> bool:
        """Whether the backward pass needs the model as the forward pass left it."""
        return bool(self.modified_tensors) or (self.sets_attributes and self.has_checkpoints)


class UserModel:
    """Not a module, so that a loss which holds it does not own the model.

    `wrapped` is what the user gave. `core` has no DDP or compiler around it, so calling it syncs nothing.
    """

    def __init__(self, wrapped: nn.Module, features: FeatureChoice, has_scheduler: bool) -> None:
        if not isinstance(wrapped, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(wrapped).__name__}")
        self.wrapped = self.core = wrapped
        self.replicated = self.clean = False  # `clean`: h is the predicted clean image
        self.clock: Clock | None = None
        self.ddp: DistributedDataParallel | None = None
        while isinstance(self.core, compiled_module() | DistributedDataParallel | nn.DataParallel):
            self.replicated |= isinstance(self.core, nn.DataParallel)
            self.ddp = self.core if isinstance(self.core, DistributedDataParallel) else self.ddp
            self.core = next(self.core.children())
        if isinstance(self.core, torch.jit.ScriptModule):
            raise TypeError("isofast does not support TorchScript: model must be the original nn.Module")
        for module in self.core.modules():
            refuse_sharding(module)
            if isinstance(module, DistributedDataParallel):
                raise ValueError("the model holds a DistributedDataParallel module: pass that module itself")
        if isinstance(features, str) and features == CLEAN:  # without a scheduler, it may name a submodule
            self.clean = has_scheduler or not isinstance(getattr(self.core, CLEAN, None), nn.Module)
        self.features = Features(None if self.clean else features)
        self.features.module(self.core)
        # Whether its code is all diffusers' UNet, which needs no checks.
        usual = self.clean or features == "mid_block"
        self.stock = type(self.core) in UNETS and usual and runs_only(self.core.modules())
        self._properties: dict[Hashable, ModelProperties] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_properties": {}}

    def review(self) -> None:
        """Hooks and layers may have been added since the loss was made."""
        self.stock = self.stock and runs_only(self.core.modules())

    def is_library_code(self) -> bool:
        """Whether a pass runs only code of torch, diffusers and peft, with no hooks and no offloading."""
        if self.features.function is not None or callable(self.features.output):
            return False
        if str(type(self.core).__module__).partition(".")[0] not in ("torch", "diffusers", "peft"):
            return False  # without walking the modules
        modules = list(self.core.modules())
        if any("_hf_hook" in vars(module) or "_diffusers_hook" in vars(module) for module in modules):
            return False
        return runs_only(modules, "peft", "accelerate")  # accelerate wraps `forward` in autocast

    def get_properties(self, x: Tensor) -> ModelProperties:
        precision = get_compute_dtype(x)
        key = self.core.training, precision, x.device
        if key not in self._properties:
            self._properties[key] = ModelProperties(uses_float16=precision == torch.float16)
        return self._properties[key]


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a model that is called here on `x` would compute, unless it sets its own."""
    device = x.device.type
    cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if cast and x.dtype != torch.float64 else x.dtype


def refuse_sharding(module: nn.Module) -> None:
    for base in type(module).__mro__:
        if base.__name__ in _SHARDED:
            raise ValueError(
                f"{_SHARDED[base.__name__]} ({base.__name__}) is not supported: it frees the weights "
                "that a second derivative needs. Use DistributedDataParallel"
            )
