"""Scaled dot-product attention with forward mode, double backward, and backward through a tangent."""

import torch
from torch import Tensor

from isofast._torch import dense_mask, is_followed, no_autocast
from isofast.ops import _backend
from isofast.ops._attention import arguments
from isofast.ops._attention.definition import definition, softmax
from isofast.ops._attention.rule import Attention
from isofast.ops._autograd import apply
from isofast.ops._rule import Dual

__all__ = ["attend", "attention", "softmax"]


@torch.compiler.allow_in_graph
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` with two derivatives, in any mix of forward and reverse mode.

    Shapes are (..., L, D), (..., S, D) and (..., S, E), giving (..., L, E). `attn_mask` broadcasts to
    (..., L, S), and is either boolean (True: attend) or added to the scores. A query that sees no key gives
    zero. Memory is linear in length, except with dropout, a mask that is itself differentiated, float64 or
    `vmap`, which run in plain PyTorch.
    """
    if isinstance(dropout_p, bool):
        raise ValueError("as in SDPA, the argument after attn_mask is dropout_p: pass is_causal= by name")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie in [0, 1], got {dropout_p}")
    if enable_gqa:
        key, value = arguments.share_heads(key, query), arguments.share_heads(value, query)
    batch = arguments.batch_shape(query, key, value)
    if attn_mask is not None:
        attn_mask = dense_mask(attn_mask, query.device)
        attn_mask = arguments.broadcast_mask(attn_mask, (*batch, query.shape[-2], key.shape[-2]))
        attn_mask = arguments.fold_mask(attn_mask, batch)
    q, k, v = (Dual.unpack(x).map(lambda t: arguments.fold(t, batch)) for x in (query, key, value))
    y = attend(q, k, v, attn_mask, is_causal, scale, dropout_p=dropout_p, stacked=False)
    return (y if len(batch) == 2 else y.map(lambda t: t.reshape(*batch, *t.shape[2:]))).pack()


def attend(
    q: Dual,
    k: Dual,
    v: Dual | None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
    stacked: bool = True,
) -> Dual:
    """Attention on explicit (batch, heads, length, width) pairs.

    If an input is a view of a (batch, length, heads·width) projection, so is its gradient; the result
    follows the query. A `v` of None is `k`, whose two gradients are then summed by the products.
    """
    q, k, values = (x and x.map(_autocast) for x in (q, k, v))  # type: ignore[assignment]
    v = values or k
    mask = None if attn_mask is None else _autocast(attn_mask)
    shapes = [tuple(x.primal.shape) for x in (q, k, v)]
    if any(len(shape) != 4 or shape[:2] != shapes[0][:2] for shape in shapes):
        raise ValueError(
            f"attend needs (batch, heads, length, width) with equal batch and heads, got {shapes}"
        )
    arguments.check(q.primal, k.primal, v.primal, mask)
    if mask is not None:
        mask = arguments.broadcast_mask(mask, (*shapes[0][:3], shapes[1][2]))
    scale = max(shapes[0][3], 1) ** -0.5 if scale is None else float(scale)

    no_kernel = any(_backend.select(x.primal) == "plain" for x in (q, v))
    if no_kernel or dropout_p or (mask is not None and is_followed(mask)):
        with no_autocast():
            return Dual.unpack(definition(q.pack(), k.pack(), v.pack(), mask, is_causal, scale, dropout_p))
    rule = Attention(bool(is_causal), scale, torch.is_grad_enabled(), stacked)
    return apply(rule, q, k, values, None if mask is None else Dual(mask))


def _autocast(x: Tensor) -> Tensor:
    dtype = _backend.autocast_dtype(x)
    return x if x.dtype == dtype else x.to(dtype)
