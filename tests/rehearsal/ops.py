"""Runs each op twice: through torch's CUDA code, which checks and allocates, and on the CPU for values."""

import atexit
import threading

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.rehearsal import values, work
from tests.rehearsal.runtime import HAS_VALUES, allow_pinned_uploads

aten = torch.ops.aten

# Ops that have no values to fill in, or that get them by a plain copy from the device.
_TRACER = torch._C._TorchDispatchModeKey.PROXY
_NO_KERNEL = (
    *("empty", "new_empty", "_efficientzerotensor", "_unsafe_view", "set_", "resize_", "record_stream"),
    *("_local_scalar_dense", "is_", "_has_same_storage", "sym_"),
)
# Ops whose host code reads the device's results, besides those whose output's shape depends on values.
_READ_BACK = ("equal", "allclose", "linalg_", "_linalg_", "cholesky", "histc")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def _tensors(tree):
    return [x for x in work.leaves(tree) if isinstance(x, torch.Tensor)]


def _reads_back(op, name, args):
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
        fills = name != "index" and len(args[1]) == 1 and args[2].is_cpu and args[2].numel() == 1
        return bool(masks) and not fills  # `x[mask] = 0` is a masked fill
    if name in ("linalg_vector_norm", "linalg_cross"):
        return False
    return name.startswith(_READ_BACK) or torch.Tag.dynamic_output_shape in op.tags


def _after_a_wait(op, args, kwargs):
    torch.cuda.current_stream().synchronize()
    inputs, options = work.on_host((args, kwargs))
    result = op(*inputs, **options)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, lambda x: x.contiguous().cuda(), result)


def _cudnn_results(op, args):
    """cuDNN's ops are not run. This checks and allocates as they do."""
    tensors = _tensors(args)
    if len({(x.device, x.dtype) for x in tensors}) > 1:
        raise RuntimeError(f"{op} got tensors of several devices or dtypes")
    x, weight = tensors[1:3] if op is aten.convolution_backward.default else tensors[:2]
    layout = torch._C._conv_determine_backend_memory_format(x, weight, torch._C._ConvBackend.Cudnn)

    def laid_out(t):
        return layout if t.ndim == x.ndim > 3 else torch.contiguous_format

    operands = [t.contiguous(memory_format=laid_out(t)) for t in tensors]  # copies, which take memory
    shapes = op(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args))
    device = operands[0].device
    return tree_map_only(
        torch.Tensor, lambda t: torch.empty_like(t, device=device, memory_format=laid_out(t)), shapes
    )


def _job(op, args, kwargs):
    """Runs the op's CUDA code, and returns its result and the job that fills it in."""
    if op in (aten.convolution.default, aten.convolution_backward.default):
        result = _cudnn_results(op, args)
    elif op is aten._foreach_norm.Scalar:
        # It uploads chunk offsets. They depend only on shapes, so a replay reads no stale value.
        with allow_pinned_uploads():
            result = op(*args, **kwargs)
    else:
        result = op(*args, **kwargs)
    # Without values, single numbers are still right: counters and flags steer the code.
    if not HAS_VALUES and any(x.numel() > 1 for x in _tensors((args, kwargs, result))):
        return result, None
    if "generator" in kwargs:
        kwargs = kwargs | {"generator": None}
    formula, (inputs, options, outputs) = values.formula(op), work.on_host((args, kwargs, result))

    def fill():
        for target, value in zip(
            work.leaves(outputs), work.leaves(formula(*inputs, **options)), strict=False
        ):
            if target is not None and value is not None and target.data_ptr() != value.data_ptr():
                target.copy_(value.reshape(target.shape))

    return result, fill


class Rehearsal(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if tracer := torch._C._get_dispatch_mode(_TRACER):  # torch would put it beneath the stand-in GPU
            torch._C._unset_dispatch_mode(_TRACER)
            try:
                with self:
                    return tracer.__torch_dispatch__(op, types, args, kwargs or {})
            finally:
                torch._C._set_dispatch_mode(tracer)
        kwargs = kwargs or {}
        places = (getattr(x, "device", x) for x in work.leaves((args, kwargs)))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass unwraps itself first
        if not any(isinstance(p, torch.device) and p.type == "cuda" for p in places):
            return op(*args, **kwargs)
        name, has = op.overloadpacket.__name__, op.has_kernel_for_dispatch_key
        if has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CUDA):
            with self:  # in inference mode these arrive whole
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.namespace not in ("aten", "prims"):
            with self:  # a custom op is made of other ops and kernels
                return op.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(_NO_KERNEL):
            return op(*args, **kwargs)
        if name.startswith("cudnn_batch_norm"):
            with self:
                return _batch_norm(op, *args)
        if _reads_back(op, name, args):
            return _after_a_wait(op, args, kwargs)
        generator = None
        if HAS_VALUES and torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            generator = kwargs.get("generator") or torch.cuda.default_generators[0]
        seed = generator and work.seeding(generator)  # before the op moves it on
        result, job = _job(op, args, kwargs)
        if job:
            work.submit(seed(job) if seed else job)
        return result


def _batch_norm(op, x, *rest):
    """Torch's own kernels in place of cuDNN's."""
    if op is aten.cudnn_batch_norm.default:
        return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)
    grad, *state, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, *state, True, eps, [True] * 3)


def _drain_autograd():
    """Its thread needs Python to let go of the mode, and aborts the process if Python has shut down."""
    with torch._C._DisableTorchDispatch(), torch.enable_grad():
        torch.ones((), device="cuda", requires_grad=True).clone().backward()


def intercept():
    """From now on, in this thread and in new ones. Autograd's threads inherit the mode."""
    Rehearsal().__enter__()
    atexit.register(_drain_autograd)
    start, describe = threading.Thread._bootstrap_inner, torch._tensor_str._str

    def describe_on_host(x, **options):  # printing turns modes off, and would read values that nobody made
        return f"cuda {describe(work.on_host(x), **options)}" if x.is_cuda else describe(x, **options)

    def start_rehearsing(thread):
        torch._C._push_on_torch_dispatch_stack(Rehearsal())
        try:
            start(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_rehearsing
    torch._tensor_str._str = describe_on_host
