"""The private names of torch that isofast needs, because they have no public form.

When a new torch breaks one, this is the file to mend.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, _weights_only_unpickler, nn
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C: Any = torch._C

# Nested arguments.

TreeSpec = _pytree.TreeSpec
tree_flatten, tree_unflatten, tree_leaves = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only

# Kernels that act on lists, and those behind softmax and oneDNN.

foreach_copy_: Any = torch._foreach_copy_
foreach_mul: Any = torch._foreach_mul
foreach_mul_: Any = torch._foreach_mul_
foreach_norm: Any = torch._foreach_norm
im2col_convolution: Any = _C._nn.thnn_conv2d
im2col_convolution_backward: Any = torch.ops.aten._slow_conv2d_backward.output_mask
softmax, softmax_backward = torch._softmax, torch._softmax_backward_data


def sleep_on_device(cycle_count: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for `cycle_count` clock cycles."""
    torch.cuda._sleep(cycle_count)


def onednn(name: str) -> Any:
    """One of the ops by which Inductor calls oneDNN."""
    return getattr(torch.ops.mkldnn, f"_{name}").default


def schema(op: Any) -> Any:
    return op._schema


def decomposition(op: Any) -> Callable[..., Any]:
    """`op` in simpler ops."""
    from torch._decomp import decomposition_table

    return decomposition_table[op]


OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator


def set_ieee_precision() -> Callable[[], None]:
    """Disable TF32 and bf16 in float32 matmuls and convolutions, and return a function that undoes this.

    Reading `fp32_precision` gives the inherited value, and writing that back would end the inheritance.
    """
    keys = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]
    get_precision, set_precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    has_raw_access = hasattr(torch.backends, "_get_fp32_precision_state")  # torch 2.11 has none
    options = {"raw": True} if has_raw_access else {}
    saved = {key: get_precision(*key, **options) for key in keys if get_precision(*key) != "ieee"}
    for key in saved:
        set_precision(*key, "ieee")

    def restore() -> None:
        for key, precision in saved.items():
            set_precision(*key, "none")
            if has_raw_access or get_precision(*key) != precision:
                set_precision(*key, precision, **options)

    return restore


# Switches, each for a `with` block. They are written in C, so Ctrl-C cannot leave one half set.

no_autocast = _C._DisableAutocast
no_torch_function, torch_function = _C.DisableTorchFunction, _C._EnableTorchFunction
no_tracing = _C._DisableTorchDispatch
below_autograd_ops = _C._AutoDispatchBelowADInplaceOrView
below_autograd = _C._AutoDispatchBelowAutograd
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled

# Tensors.

version: Callable[[Tensor], int] = operator.attrgetter("_version")
is_view, is_symbolic_zero = Tensor._is_view, Tensor._is_zerotensor
SYMBOLIC_ZEROS = torch.ops.aten._efficientzerotensor.default
DATA = vars(_C.TensorBase)["data"]  # whose `__set__` a function mode sees for `t.data = …`
share_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
_has_storage, _Parameter = _C._has_storage, nn.Parameter


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each tensor is memory and nothing more, so that a kernel may read it."""
    for t in tensors:
        if t is None or (kind := type(t)) is _Parameter:
            continue
        if kind is not Tensor or not _has_storage(t) or t._is_zerotensor() or t.is_neg():
            return False
    return True


def is_ordinary(t: Tensor) -> bool:
    """Whether `t` is plain once `unwrapped` and `materialized`, or is a tracer's stand-in for such a one."""
    t = unwrapped(t)
    return type(t) in (Tensor, _Parameter, FakeTensor, FunctionalTensor) and _has_storage(t)


def materialized(t: Tensor) -> Tensor:
    """Autograd's symbolic zeros, and lazy negations, have no memory that holds their values."""
    return t.clone() if t._is_zerotensor() or t.is_neg() else t


def is_mask_object(kind: type) -> bool:
    return kind.__name__ == "CausalBias" and kind.__module__ == "torch.nn.attention.bias"


def dense_mask(mask: Any, device: torch.device) -> Tensor:
    """The values of an attention mask. Those in the memory of torch's causal masks mean nothing."""
    return mask._materialize(device) if is_mask_object(type(mask)) else mask


def is_fake(t: Tensor) -> bool:
    return type(t) is FakeTensor or t.is_meta


# Serialization.


def unpickle_weights(file: Any, get_storage: Callable[[Any], Any]) -> Any:
    """Read the next pickle in `file` with the restricted unpickler behind `weights_only=True`."""
    unpickler: Any = _weights_only_unpickler.Unpickler(file, encoding="utf-8")
    unpickler.persistent_load = get_storage
    return unpickler.load()


def wrap_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """Return `storage` in the form from which an unpickler rebuilds a tensor."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Forward mode. It has one level, 0. A compiled graph opens it without telling `forward_ad`.

make_dual, _unpack_dual, _is_batched = torch._make_dual, torch._unpack_dual, _functorch.is_batchedtensor
is_forward_grad_enabled, set_forward_grad_enabled = _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled
set_grad_enabled = _C._set_grad_enabled  # what `no_grad` calls, and a function mode sees


@functools.cache
def load_jvp_decompositions() -> None:
    """Register torch's JVP decompositions without the TorchScript warnings of a first `make_dual`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        forward_ad._maybe_load_decompositions()


def unpack_dual(t: Tensor) -> tuple[Tensor, Tensor | None]:
    """Under `vmap` a tangent lies beneath the batch, out of reach, and stays with `t`."""
    return (t, None) if _is_batched(t) else _unpack_dual(t, 0)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def close_dual_level() -> None:
    """Safe to repeat, wherever an earlier attempt to open or close the level was interrupted."""
    try:
        _C._exit_dual_level(level=0)
    except RuntimeError:
        pass
    finally:
        forward_ad._current_level = -1


# The autograd engine.

graph_task: Callable[[], int] = _C._current_graph_task_id
is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # no `inputs` were named
after_backward = torch.autograd.Variable._execution_engine.queue_callback
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
is_graph_retained: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def has_saved_tensor_hooks() -> bool:
    """Whether a checkpoint or an offloading context intercepts the tensors that autograd saves."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def will_run(node: Any) -> bool:
    """Whether the backward pass in progress goes through `node`."""
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # the engine's answer for a leaf whose gradient `autograd.grad` returns
        return True


def will_accumulate(leaf: Any) -> bool:
    """Whether the backward pass in progress adds to the `.grad` of the leaf with this node."""
    try:
        return _C._will_engine_execute_node(leaf)
    except RuntimeError:
        return False


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python around it, which serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# torch.func.

in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack
is_wrapped, unwrapped_if_dead = _functorch.is_functorch_wrapped_tensor, _functorch.unwrap_if_dead


def transforms() -> list[str]:
    """The open transforms, outermost first: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [level.key().name for level in _functorch.get_interpreter_stack() or ()]


def unwrapped(t: Tensor) -> Tensor:
    while is_wrapped(t):
        t = _functorch.get_unwrapped(t)
    return t


def is_followed(t: Tensor) -> bool:
    """Whether autograd, forward mode or any enclosing transform follows `t`."""
    if not t.is_floating_point():
        return False
    if _is_batched(t) or (t.requires_grad and torch.is_grad_enabled()):
        return True
    if not in_transform():
        return unpack_dual(t)[1] is not None
    transform = pyfunctorch.retrieve_current_functorch_interpreter()
    if transform.key() == _functorch.TransformType.Jvp and unpack_dual(t)[1] is not None:
        return True
    with transform.lower():
        return is_followed(_functorch._unwrap_for_grad(t, transform.level()))


# Tracers and modes.

_dispatch_modes, _Key = _C._len_torch_dispatch_stack, _C._TorchDispatchModeKey
_is_jit_tracing, _is_included, _PRE_DISPATCH = (
    _C._is_tracing,
    _C._dispatch_tls_is_dispatch_key_included,
    _C.DispatchKey.PreDispatch,
)
count_dispatch_modes: Callable[[], int] = _dispatch_modes
function_mode_count, pop_function_mode = _C._len_torch_function_stack, _C._pop_torch_function_stack
push_function_mode = _C._push_on_torch_function_stack
POP_MODE_TEMPORARILY = "_pop_mode_temporarily"  # in `torch.overrides`


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(function_mode_count())]


def has_dispatch_mode() -> bool:
    """Whether any `TorchDispatchMode` is active, such as a tracer's or `FlopCounterMode`."""
    return _dispatch_modes() > 0


def is_traced() -> bool:
    """Whether `make_fx`, AOTAutograd or a fake mode must see each kernel as an op."""
    return _dispatch_modes() > 0 and any(
        _C._get_dispatch_mode(key) for key in (_Key.PROXY, _Key.FAKE, _Key.FUNCTIONAL)
    )


def is_recorded() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is recording a program to be differentiated later."""
    return _is_jit_tracing() or _is_included(_PRE_DISPATCH)


def pause_compiler() -> Any:
    """Stop Dynamo from compiling this thread's frames. Returns what `resume_compiler` needs."""
    return _C._dynamo.eval_frame.set_eval_frame(None)


resume_compiler = _C._dynamo.eval_frame.set_eval_frame


def compile_only_inlined(function: Any) -> Any:
    """Let Dynamo trace `function` as part of a caller, and never compile it as a frame of its own."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def break_graph(reason: str) -> None:
    """Make Dynamo stop tracing here. With `fullgraph=True` it raises an error that quotes `reason`."""
    torch._dynamo.graph_break(msg=reason)


def compiler_stance() -> tuple[Any, str, Any]:
    """Where `torch.compiler.set_stance` keeps its setting, and the value for "force_eager"."""
    from torch._dynamo import eval_frame

    return eval_frame, "_stance", eval_frame.DynamoStance("force_eager")


def inductor(module: Any, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """A graph of ATen ops, compiled for tensors like `inputs`, through Inductor's caches on disk."""
    from torch._inductor import standalone_compile

    return standalone_compile(
        module, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


def compiled_module() -> type[nn.Module]:
    """The class of `torch.compile(module)`."""
    from torch._dynamo import OptimizedModule

    return OptimizedModule


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` came from `torch.compile`, or has had its own `compile` called."""
    return vars(module).get("_compiled_call_impl") is not None or "_orig_mod" in children_of(module)


# The CUDA caching allocator.


def redirect_pool(pool: Any, stream: torch.cuda.Stream) -> None:
    """Make the capture's memory `pool` serve `stream` in place of the stream that is capturing."""
    index = stream.device.index
    _C._cuda_endAllocateToPool(index, pool)
    with torch.cuda.stream(stream):
        _C._cuda_beginAllocateCurrentStreamToPool(index, pool)
    _C._cuda_releasePool(index, pool)  # the reference that the previous call added


def create_borrowed_view(t: Tensor) -> Tensor:
    """A tensor on the memory of `t` that does not keep that memory allocated."""
    storage = t.untyped_storage()
    borrowed = _C._construct_storage_from_data_pointer(storage.data_ptr(), t.device, storage.nbytes())
    return t.new_empty(0).set_(borrowed, t.storage_offset(), t.shape, t.stride())


# Modules. Going to their tables directly is ten times as fast as `nn.Module.__getattr__`.

parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
BatchNorm = nn.modules.batchnorm._BatchNorm
GLOBAL_HOOKS = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
hooks_of: Callable[[nn.Module], tuple[dict[int, Any], ...]] = operator.attrgetter(*HOOK_TABLES)
DDP_PRE_FORWARD = "_pre_forward"
DDP_BUILD_REDUCER = "_ddp_init_helper"


def gradient_hooks(t: Tensor) -> dict[int, Any]:
    return t._backward_hooks or {}


def set_versions(tensors: Iterable[Tensor], versions: Iterable[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def checkpoint_body() -> tuple[Any, bool]:
    """The function behind `torch.utils.checkpoint.checkpoint`, and whether it takes its arguments packed."""
    module: Any = torch.utils.checkpoint
    body = getattr(module, "_checkpoint_impl", None)
    return body or module.checkpoint.__wrapped__, body is not None


def has_setup_context(function: Any) -> bool:
    return torch.autograd.function._is_setup_context_defined(function.setup_context)


SCRIPT_CALLABLES = _C.ScriptMethod, _C.ScriptFunction


def keeps_fsdp_weights(module: Any) -> bool:
    """Whether an FSDP2 module leaves its weights gathered after a backward pass."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return not any(group and group.reshard_after_backward for group in groups)


def is_reducing(ddp: Any) -> bool:
    """Whether DDP's reducer has begun to average this backward pass's gradients, and not finished."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False
