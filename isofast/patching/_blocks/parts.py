"""What the fused blocks share: when they apply, and their layout."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from isofast import _torch
from isofast.ops import _backend
from isofast.ops.pairs import Dual
from isofast.patching._blocks import threshold
from isofast.patching._scope import local

# Elements of an input from which a fused block wins an ordinary pass. Below, its Python costs more than its
# kernels save. `bench/test_patch.py` checks them; on a GPU, `threshold` measures its own where it can.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**16, 2**20
_TENSORS = (nn.Parameter, Tensor, type(None))


def pays(x: Any) -> bool:
    """Whether a patched block should run fused on `x`. Under `torch.compile`, the compiler fuses."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    if x.is_cpu:
        return x.numel() >= _CPU_ELEMENTS
    # Code that warms up or captures a CUDA graph disables autocast's cache. A replay takes no host time, so
    # an eager measurement does not apply to it. Global hooks would see the probe.
    is_eager = torch.is_autocast_cache_enabled() and not any(_torch.GLOBAL_HOOKS)
    if is_eager and x.numel() in threshold.MEASURED_SIZES and _backend.select(x) == "triton":
        return threshold.is_fusion_faster(x, _GPU_ELEMENTS)
    return x.numel() >= _GPU_ELEMENTS


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's original `forward` and nothing else."""
    is_hooked = any(_torch.hooks_of(module)) or "forward" in module.__dict__ or any(_torch.GLOBAL_HOOKS)
    return not is_hooked and _is_library_function(type(module).forward)


def has_hooked_descendant(module: nn.Module, special: Container[int]) -> bool:
    """Whether any module below `module` has a hook, a `forward` on its instance, or its id in `special`."""
    modules = [*_torch.children_of(module).values()]
    for child in modules:
        if child is not None:
            if any(_torch.hooks_of(child)) or "forward" in child.__dict__ or id(child) in special:
                return True
            modules += _torch.children_of(child).values()
    return False


def has_processor(layer: Any, *classes: type) -> bool:
    """Whether the attention `layer` has a processor of exactly one of `classes`, with its own `__call__`."""
    return type(layer.processor) in classes and _is_library_function(type(layer.processor).__call__)


@lru_cache(maxsize=256)
def _is_library_function(function: Any) -> bool:
    """False for a monkey patch, also one that copied the original's `__module__` with `functools.wraps`."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in ("torch", "diffusers", "isofast")


def is_part(module: Any, *classes: type) -> bool:
    """Whether `module` is exactly one of `classes`, with nothing attached that a fused block would skip."""
    if type(module) not in classes or not is_bare(module):
        return False
    if (scope := local.scope) is not None and id(module) in scope.special:
        return False
    for weight in _torch.parameters_of(module).values():
        if type(weight) not in _TENSORS:
            return False
    return module.__dict__.get("padding_mode", "zeros") == "zeros"


def is_batch(x: Any, axes: int) -> bool:
    return type(x) is Tensor and x.ndim == axes and x.numel() > 0


def runs_only(modules: Iterable[nn.Module], *also: str) -> bool:
    """Whether `modules` have no one's hooks, and only code from torch, diffusers, isofast or `also`."""
    hooks = [hook for table in _torch.GLOBAL_HOOKS for hook in table.values()]
    code: set[Any] = set()
    for module in modules:
        code.update((type(module), type(module).forward))
        code.update(vars(module)[name] for name in ("forward", "processor") if name in vars(module))
        for name in _torch.HOOK_TABLES:  # Dynamo traces this function, and cannot trace `hooks_of`
            hooks.extend(getattr(module, name).values())
    return _get_packages(hooks) <= {"isofast"} and _get_packages(code) <= {
        "torch",
        "diffusers",
        "isofast",
        *also,
    }


def _get_packages(callables: Iterable[Any]) -> set[str]:
    return {str(getattr(getattr(c, "func", c), "__module__", "")).partition(".")[0] for c in callables}


def to_channels_last(x: Tensor) -> Tensor:
    if _torch.in_transform() and "Vmap" in _torch.transforms():  # which has no memory formats
        return x
    return x.contiguous(memory_format=torch.channels_last)


def laid_out_as(y: Dual, x: Tensor) -> Tensor:
    """Results keep the memory layout of the input, except inside a UNet that a scope runs."""
    free = (scope := local.scope) is not None and scope.unet is not None
    return (y.map(Tensor.contiguous) if not free and x.is_contiguous() else y).pack()


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + b
