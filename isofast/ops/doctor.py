"""Finds the back end that each op takes on this machine, and checks it against the op's definition."""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

import isofast
from isofast import ops
from isofast._torch import load_jvp_decompositions
from isofast.graphs import WARM_UP_CALLS, Graphed
from isofast.ops import _backend, _native, _residual, _sphere
from isofast.ops._activation import GELU, Activation, activation
from isofast.ops._attention import rule as attention_rule
from isofast.ops._bilinear import Conv, linear
from isofast.ops._group_norm import GroupNorm
from isofast.ops._layer_norm import LayerNorm, row_norm
from isofast.ops._rule import Dual

TOLERANCE = {"float32": 2e-5, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 2e-2}
PLAIN = "plain PyTorch"

Function = Callable[..., Tensor]


class Result(NamedTuple):
    op: str
    dtype: str
    backend: str
    errors: Sequence[float] = ()  # of the value, the first derivatives and the second
    failure: str = ""


class Check(NamedTuple):
    op: Function
    definition: Function
    shapes: Sequence[tuple[int, ...]]
    backend: Callable[[Function, list[Tensor]], str]


def environment() -> dict[str, str]:
    def version(package: str) -> str:
        return next((found.version for found in metadata.distributions(name=package)), "not installed")

    threads = (
        f"OpenMP, threads: {torch.get_num_threads()}" if _native.cpu.openmp else "one thread (no OpenMP)"
    )
    return {
        "isofast": f"{isofast.__version__} in {Path(isofast.__file__).parent}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, GPUs: {torch.accelerator.device_count()}",
        **{package: version(package) for package in ("triton", "diffusers", "accelerate")},
        "C++ kernels": threads,
        "CUDA kernels": "built" if _native.cuda else "not built (no nvcc at install time)",
    }


def devices(only: str | None = None) -> list[torch.device]:
    """Every device here, or the one with this name."""
    found, kind = [torch.device("cpu")], torch.accelerator.current_accelerator(check_available=True)
    if kind is not None:
        found += [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]
    chosen = [device for device in found if only in (None, device.type, str(device))]
    if not chosen:
        raise ValueError(f"there is no device {only!r} here, only {', '.join(map(str, found))}")
    return chosen


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def examine(device: torch.device) -> Iterator[Result]:
    """Check every op in float32 and in the device's half precision, and then CUDA graphs.

    Where torch's default is to run float32 convolutions in TF32, that is checked too.
    """
    cuda = device.type == "cuda"
    ampere = cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    half = "float16" if cuda and not ampere else "bfloat16"
    for name, check in CHECKS.items():
        for precision in ("float32", "tf32", half) if ampere and name == "conv" else ("float32", half):
            yield _judge(name, precision, partial(_check_op, check, device))
    if cuda:
        yield _judge("CUDA graphs", half, partial(_check_graphs, device))
    else:
        yield Result("CUDA graphs", "", "not used")


def _judge(name: str, precision: str, measure: Callable[[torch.dtype], tuple[str, list[float]]]) -> Result:
    tf32, limit = precision == "tf32", TOLERANCE[precision]
    try:
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=tf32):
            backend, errors = measure(torch.float32 if tf32 else getattr(torch, precision))
    except Exception as error:  # one broken op should not hide the state of the others
        return Result(name, precision, "?", failure=f"{type(error).__name__}: {error}")
    passed = all(error <= limit for error in errors)
    return Result(name, precision, backend, errors, "" if passed else f"the limit is {limit:.0e}")


def _check_op(check: Check, device: torch.device, dtype: torch.dtype) -> tuple[str, list[float]]:
    inputs = _inputs(check, device, dtype, seed=0)
    exact = [t.cpu().double() for t in inputs]
    actual, expected = _derivatives(check.op, inputs), _derivatives(check.definition, exact)
    return check.backend(check.op, inputs), list(map(_error, actual, expected))


def _check_graphs(device: torch.device, dtype: torch.dtype) -> tuple[str, list[float]]:
    """A replay on new inputs, against the definition."""
    check = CHECKS["GroupNorm+SiLU"]
    graphed = Graphed(partial(_derivatives, check.op))
    for seed in range(WARM_UP_CALLS + 2):
        inputs = _inputs(check, device, dtype, seed)
        actual = graphed(inputs)
    if not graphed.num_graphs:
        raise RuntimeError("nothing was captured")
    expected = _derivatives(check.definition, [t.cpu().double() for t in inputs])
    return "captured", list(map(_error, actual, expected))


def _inputs(check: Check, device: torch.device, dtype: torch.dtype, seed: int) -> list[Tensor]:
    """The op's inputs, their tangents, and a cotangent."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [*check.shapes, *check.shapes, check.definition(*map(torch.ones, check.shapes)).shape]
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    images = len(check.shapes[0]) == 4 and check.backend is not _attention_backend
    return [t.contiguous(memory_format=torch.channels_last) if images and t.ndim == 4 else t for t in tensors]


def _derivatives(f: Function, tensors: list[Tensor]) -> list[list[Tensor]]:
    """The value; the VJP and the JVP; backward through the JVP, and double backward."""
    count = len(tensors) // 2
    value = f(*tensors[:count])
    leaves = [t.detach().requires_grad_() for t in (*tensors[:-1], tensors[-1].to(value.dtype))]
    inputs, tangents, cotangent = leaves[:count], leaves[count:-1], leaves[-1]
    grad = partial(torch.autograd.grad, materialize_grads=True)
    load_jvp_decompositions()
    with forward_ad.dual_level():
        tangent: Any = forward_ad.unpack_dual(f(*map(forward_ad.make_dual, inputs, tangents))).tangent
    first = [*grad(f(*inputs), inputs, cotangent), tangent]
    second = grad(tangent, [*inputs, *tangents], cotangent)
    second += grad(grad(f(*inputs), inputs, cotangent, create_graph=True), [*inputs, cotangent], tangents)
    return [[t.detach() for t in order] for order in ([value], first, second)]


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The worst of the tensors, so that a small wrong one does not hide behind a large right one."""
    pairs = [(a.cpu().double(), e) for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack([(a - e).norm() / (e.norm() + 1e-6) for a, e in pairs]).max())


def _kernel_node(op: Function, tensors: list[Tensor]) -> Any:
    """The autograd node of the kernel that made the op's result; None if the op ran its definition."""
    nodes = [op(*(t.detach().requires_grad_() for t in tensors[: len(tensors) // 2])).grad_fn]
    for node in nodes:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return node
        nodes += [child for child, _ in node.next_functions] if node else []
    return None


def _sphere_backend(op: Function, tensors: list[Tensor]) -> str:
    return PLAIN if not _sphere.kernels.accept(tensors[0]) else "CUDA C++" if tensors[0].is_cuda else "C++"


def _kernel_backend(op: Function, tensors: list[Tensor]) -> str:
    if _kernel_node(op, tensors) is None:
        return PLAIN
    return "Triton" if _backend.select(tensors[0]) == "triton" else "C++"


def _attention_backend(op: Function, tensors: list[Tensor]) -> str:
    if (node := _kernel_node(op, tensors)) is None:
        return PLAIN
    if attention_rule._path(node.call[0]._problem([*tensors[:3], None], None)) is not attention_rule.blocked:
        return "Triton flash"
    return "matmul + Triton" if _backend.select(tensors[0]) == "triton" else "blocked matmul"


def _library_backend(on_gpu: str, op: Function, tensors: list[Tensor]) -> str:
    if _kernel_node(op, tensors) is None:
        return PLAIN
    return on_gpu if tensors[0].is_cuda else "torch's kernels"


def _attention_check(heads: int, length: int, width: int) -> Check:
    definition = partial(attention_rule.Attention(False, width**-0.5).definition, mask=None)
    return Check(ops.attention, definition, [(2, heads, length, width)] * 3, _attention_backend)


_IMAGE, _CONV = (2, 64, 9, 7), Conv((1, 1), (1, 1), (1, 1), output_padding=(0, 0))

CHECKS = {
    "probe": Check(
        partial(_sphere.probe, metric="sphere"),
        partial(_sphere.probe_definition, metric="sphere"),
        [(2, 3, 32, 32), (2, 3071)],
        _sphere_backend,
    ),
    "traces": Check(
        partial(_sphere.traces, metric="chart"),
        partial(_sphere.traces_definition, metric="chart"),
        [(2, 3, 32, 32), _IMAGE, (2, 3, 32, 32)],
        _sphere_backend,
    ),
    "GroupNorm+SiLU": Check(
        lambda x, weight, bias: ops.group_norm_silu(x, 8, weight, bias, 1e-5),
        partial(GroupNorm(8, 1e-5, silu=True).definition, offset=None),
        [_IMAGE, (64,), (64,)],
        _kernel_backend,
    ),
    "LayerNorm": Check(
        lambda x, weight, bias: ops.layer_norm(x, 320, weight, bias, 1e-5),
        LayerNorm(1e-5).definition,
        [(2, 9, 320), (320,), (320,)],
        _kernel_backend,
    ),
    "RMSNorm, modulated": Check(
        lambda x, weight, bias: row_norm(Dual.unpack(x), weight, bias, 1e-5, rms=True).pack(),
        LayerNorm(1e-5, rms=True).definition,
        [(2, 9, 320), (2, 320), (2, 320)],
        _kernel_backend,
    ),
    "gated GELU": Check(
        lambda x: activation(Dual.unpack(x), GELU, gated=True).pack(),
        Activation(GELU, gated=True).definition,
        [(2, 9, 640)],
        _kernel_backend,
    ),
    "attention, narrow": _attention_check(heads=2, length=300, width=64),
    "attention, wide": _attention_check(heads=1, length=64, width=512),
    "conv": Check(
        lambda x, weight, bias: _CONV(Dual.unpack(x), weight, bias).pack(),
        partial(F.conv2d, padding=1),
        [_IMAGE, (16, 64, 3, 3), (16,)],
        partial(_library_backend, "cuDNN"),
    ),
    "linear": Check(
        lambda x, weight, bias: linear(Dual.unpack(x), weight, bias).pack(),
        F.linear,
        [(2, 9, 64), (32, 64), (32,)],
        partial(_library_backend, "cuBLAS"),
    ),
    "residual add": Check(
        lambda h, skip, bias: _residual.residual_add(Dual.unpack(h), Dual.unpack(skip), bias, 0.75).pack(),
        lambda h, skip, bias: (h + skip + bias[:, None, None]) * 0.75,
        [_IMAGE, _IMAGE, (64,)],
        _kernel_backend,
    ),
}
