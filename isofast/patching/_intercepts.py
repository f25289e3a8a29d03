"""The entry points that are replaced while a scope is open. In a thread without one, each does as before."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.parallel import DistributedDataParallel

from isofast import _torch, ops
from isofast.patching import _inline
from isofast.patching._blocks import IMAGE_BLOCKS, TRANSFORMER_BLOCKS, UNETS
from isofast.patching._blocks.parts import has_hooked_descendant, is_bare
from isofast.patching._checkpoint import can_checkpoint, checkpoint
from isofast.patching._flex_attention import compute_flex_attention
from isofast.patching._fsdp import is_fsdp2_class, run_sharded
from isofast.patching._mode import copy_of
from isofast.patching._scope import CALLS, LOOKUPS, Patch, Scope, local


def _call_target(*args: Any, **kwargs: Any) -> Any:
    target: Any = "target"
    return target(*args, **kwargs)


def _call_resolved_target(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The target returns before the call that it selects, so it adds no frame for each nested module."""
    target: Any = "target"
    return target(module)(module, *args, **kwargs)


def _redirected(function: Any, replacement: Callable[..., Any], trampoline: Any = _call_target) -> Patch:
    """Send `function`'s calls to `replacement(stock, ...)`, by changing its code to that of `trampoline`.

    That reaches modules which imported it by name. For a method, it spares Python updating every subclass.
    """
    target, code = partial(replacement, copy_of(function)), trampoline.__code__
    constants: Any = tuple(target if value == "target" else value for value in code.co_consts)
    return function, "__code__", code.replace(co_consts=constants, co_freevars=function.__code__.co_freevars)


_MODULE_CALL, _MODULE_ATTRIBUTE = nn.Module.__call__, nn.Module.__getattr__


@CALLS.add
def _modules() -> Iterator[Patch]:
    yield _redirected(_MODULE_CALL, _resolve_call, _call_resolved_target)


def _resolve_call(stock: Any, module: nn.Module) -> Any:
    """Return the function of (module, *args, **kwargs) that runs `module` in this thread's scope."""
    if (scope := local.scope) is None:
        return stock
    module_class: type = type(module)
    run = stock
    if scope.mode is not None:
        scope.mode.enter(module)
        if is_fsdp2_class(module_class):
            run = partial(run_sharded, stock)
    if scope.on_call is not None:
        scope.on_call(module)
    if scope.fuse:
        has_fused_form = module_class in IMAGE_BLOCKS or (
            module_class in TRANSFORMER_BLOCKS and scope.mode is not None
        )
        if has_fused_form and is_bare(module):
            run = partial(_run_fused, stock, scope)
        elif module_class in UNETS and scope.unet is None:
            run = partial(_run_unet, stock, scope)
    if (special := scope.special.get(id(module))) is not None:
        return lambda *args, **kwargs: special(partial(run, *args, **kwargs))
    return run


def _run_fused(stock: Any, scope: Scope, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = scope.mode
    if (run_image_block := IMAGE_BLOCKS.get(type(module))) is None:
        # A fused block passes each submodule its own view of a shared input. A hook that differentiates with
        # respect to that view would get the gradient of one consumer only. A submodule that returns the
        # features closes the dual level while the block still holds tangents.
        is_hooked = has_hooked_descendant(module, scope.special)
        output = None if is_hooked else TRANSFORMER_BLOCKS[type(module)](module, *args, **kwargs)
    elif scope.checkpointing and isinstance(module, Attention) and can_checkpoint():
        return checkpoint(module, args, kwargs)  # which diffusers leaves out
    else:
        with _torch.no_torch_function():
            output = run_image_block(module, *args, **kwargs)
    if output is None:
        return stock(module, *args, **kwargs)
    if mode is not None:
        mode.note(output)
    return output


def _run_unet(stock: Any, scope: Scope, unet: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With channels-last activations inside."""
    try:
        scope.unet, scope.checkpointing = unet, vars(unet.down_blocks[0]).get("gradient_checkpointing", False)
        output = stock(unet, *args, **kwargs)
    finally:
        scope.unet, scope.checkpointing = None, False
    return _torch.tree_map_only(Tensor, Tensor.contiguous, output)


@LOOKUPS.add
def _weights() -> Iterator[Patch]:
    def attribute(stock: Any, module: nn.Module, name: str) -> Any:
        value, scope = stock(module, name), local.scope
        if scope is not None and scope.lookup is not None:
            return scope.lookup(module, value)
        return value

    yield _redirected(_MODULE_ATTRIBUTE, attribute)


@CALLS.add
def _compiled_code() -> Iterator[Patch]:
    """It would drop tangents. Torch has this setting for the whole process only."""
    yield _torch.compiler_stance()


@CALLS.add
def _checkpoints() -> Iterator[Patch]:
    """Torch's would recompute outside the scope: on other ops, and without tangents."""
    body, packed = _torch.checkpoint_body()
    options = set(body.__kwdefaults__ or ())

    def replacement(stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := local.scope) is None or not (scope.fuse or scope.mode or scope.lookup):
            return stock(function, *args, **kwargs)
        return checkpoint(
            function, *(args if packed else (args, {k: kwargs[k] for k in kwargs.keys() - options}))
        )

    yield _redirected(body, replacement)


@CALLS.add
def _functions() -> Iterator[Patch]:
    stock = vars(torch.autograd.Function)["apply"]

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = stock.__get__(None, function)
        if (scope := local.scope) is None or scope.mode is None:
            return own(*args, **kwargs)
        return _inline.apply(function, own, scope, args, kwargs)

    yield torch.autograd.Function, "apply", classmethod(apply)


@CALLS.add
def _xformers() -> Iterator[Patch]:
    def replacement(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours = local.scope is not None and local.scope.mode is not None
        return (_xformers_attention if ours else stock)(*args, **kwargs)

    if (module := sys.modules.get("xformers.ops")) and hasattr(module, "memory_efficient_attention"):
        yield _redirected(module.memory_efficient_attention, replacement)


@CALLS.add
def _replace_flex_attention() -> Iterator[Patch]:
    def replacement(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_second_order = local.scope is not None and local.scope.mode is not None
        return (compute_flex_attention if is_second_order else stock)(*args, **kwargs)

    yield _redirected(flex_attention, replacement)


def _xformers_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`xformers.ops.memory_efficient_attention`, which has its tokens on axis 1 and its heads after them."""
    q, k, v = (t.movedim(1, -2) for t in (query, key, value))
    if attn_bias is not None and type(attn_bias) not in (Tensor, nn.Parameter):
        attn_bias = attn_bias.materialize((*q.shape[:-1], k.shape[-2]), q.dtype, q.device)
    output = ops.attention(q, k, v, attn_bias, p, scale=scale)
    return output.movedim(-2, 1).to(output_dtype or output.dtype).contiguous()


@CALLS.add
def _distributed() -> Iterator[Patch]:
    """DDP allocates its buckets in a forward pass. Made under `torch.func`, they would have no memory."""
    stock = vars(DistributedDataParallel)[_torch.DDP_PRE_FORWARD]

    def pre_forward(*args: Any, **kwargs: Any) -> Any:
        if local.scope is None or not _torch.in_transform():
            return stock(*args, **kwargs)
        with _torch.outside_transforms():
            return stock(*args, **kwargs)

    yield DistributedDataParallel, _torch.DDP_PRE_FORWARD, pre_forward


class _PoppedMode:
    """Pops the top function mode for a `with` block. After an interrupt, the scope restores the stack."""

    def __enter__(self) -> Any:
        self.mode = _torch.pop_function_mode()
        return self.mode

    def __exit__(self, *_: object) -> None:
        _torch.push_function_mode(self.mode)


@CALLS.add
def _replace_mode_pop() -> Iterator[Patch]:
    """Torch's is a generator. Left suspended by Ctrl-C, it would push the mode after the scope has closed."""
    stock = getattr(torch.overrides, _torch.POP_MODE_TEMPORARILY)

    def pop_mode() -> Any:
        return stock() if local.scope is None else _PoppedMode()

    yield torch.overrides, _torch.POP_MODE_TEMPORARILY, pop_mode


@CALLS.add
def _reject_torchscript() -> Iterator[Patch]:
    """TorchScript bypasses the function mode, so a norm's second derivative would be silently wrong."""

    def wrap_call(stock: Any) -> Any:
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if local.scope is not None:
                raise TypeError(
                    f"isofast does not support TorchScript, but the model calls scripted {script.name!r}. "
                    "Use the original nn.Module or function"
                )
            return stock(script, *args, **kwargs)

        return call

    for script_class in _torch.SCRIPT_CALLABLES:
        yield script_class, "__call__", wrap_call(script_class.__call__)
