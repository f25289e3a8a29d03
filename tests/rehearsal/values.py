"""What an ATen op gives on a GPU, from CPU tensors."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
# A GPU works these out in float32. The CPU is slow at them in half precision, or wants other dtypes.
_WIDENED = (
    "native_layer_norm",
    "native_group_norm",
    "native_batch_norm",
    "_softmax",
    "_log_softmax",
    "avg_pool",
)


def _widen(x):
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _to_tf32(x):
    """Float32 rounded to ten bits of mantissa, as a tensor core reads it."""
    if x.dtype != torch.float32:
        return x
    return torch.where(x.isfinite(), ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), x)


def _named(op, args, kwargs):
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def _product(op, tf32, *args, **kwargs):
    given = _named(op, args, kwargs)
    given.pop("out_dtype", None), given.pop("out", None)
    operands = [given.pop(name) for name in list(given) if isinstance(given[name], torch.Tensor)]
    operands[-2:] = map(_to_tf32, operands[-2:]) if tf32 else operands[-2:]
    return getattr(aten, op.overloadpacket.__name__.rstrip("_"))(*map(_widen, operands), **given)


def _convolution(op, tf32, *args):
    def operand(x):
        return _widen(_to_tf32(x) if tf32 and x.ndim > 1 else x)

    return op(*tree_map_only(torch.Tensor, operand, args))


def _widened(op, *args, **kwargs):
    args = tree_map_only(torch.Tensor, _widen, args)
    if op in (aten._softmax.default, aten._log_softmax.default):
        args = (*args[:2], False)  # half_to_float
    return op(*(torch.float32 if x in (torch.float16, torch.bfloat16) else x for x in args), **kwargs)


def _attention(op, *args, **kwargs):
    """Any of the fused kernels, or its backward. That needs the inputs alone, so only `out` is filled."""
    given = tree_map_only(torch.Tensor, lambda x: _widen(x).contiguous(), _named(op, args, kwargs))
    if given.get("dropout_p") or given.get("grad_input_mask", [False])[-1]:
        raise NotImplementedError("fused attention is not rehearsed with dropout or with a learned mask")
    qkv, plain = (given["query"], given["key"], given["value"]), (0.0, given.get("is_causal", False))
    options = {"attn_mask": given.get("attn_bias"), "scale": given.get("scale")}
    results = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, *plain, **options)
    if "backward" not in op.__name__:
        return results[0]
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        _widen(args[0]), *qkv, *results, *plain, **options
    )


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dims = tuple(range(-len(shape), 0))
    rstd = rstd.view(*x.shape[: -len(shape)], *[1] * len(shape))
    unit, scaled = x * rstd, _widen(grad) if weight is None else _widen(grad) * weight
    return rstd * (scaled - unit * (scaled * unit).mean(dims, keepdim=True)), (grad * unit).sum_to_size(shape)


def formula(op):
    """A function of the op's arguments. Torch's TF32 settings count as they are now, as in a graph."""
    name = op.overloadpacket.__name__
    if name.rstrip("_") in _PRODUCTS:
        return partial(_product, op, torch.backends.cuda.matmul.fp32_precision == "tf32")
    if name in _CONVOLUTIONS:
        return partial(_convolution, op, torch.backends.cudnn.conv.fp32_precision == "tf32")
    if name.startswith("_scaled_dot_product"):
        return partial(_attention, op)
    if name == "_fused_rms_norm_backward":
        return _rms_norm_backward
    if name.startswith(_WIDENED) and not op._schema.is_mutable:
        return partial(_widened, op)
    return op
