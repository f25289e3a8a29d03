"""Checks a rule's kernels against the derivatives that autograd finds for its definition in float64."""

import contextlib
from unittest import mock

import torch
from hypothesis import strategies as st

from isofast.ops._rule import Dual
from tests.support import TOLERANCE

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def channels_last_randn(shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1).to(device, dtype)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def poisoned():
    """Fill every `empty` tensor with NaN, so that an element which no kernel writes is seen."""

    def poison(empty):
        return lambda *args, **kwargs: empty(*args, **kwargs).fill_(torch.nan)

    with (
        mock.patch.object(torch, "empty_like", poison(torch.empty_like)),
        mock.patch.object(torch, "empty_strided", poison(torch.empty_strided)),
        mock.patch.object(torch.Tensor, "new_empty", poison(torch.Tensor.new_empty)),
    ):
        yield


def _leaves(tensors, convert):
    return [None if t is None else convert(t).detach().requires_grad_() for t in tensors]


def _gradients(outputs, cotangents, leaves, **options):
    pairs = [(y, g.to(y)) for y, g in zip(outputs, cotangents, strict=True) if g is not None]
    total = sum((y * g).sum() for y, g in pairs if y.requires_grad)
    leaves = [t for t in leaves if t is not None]
    if not torch.is_tensor(total):
        return [torch.zeros_like(t) for t in leaves]
    return torch.autograd.grad(total, leaves, materialize_grads=True, retain_graph=True, **options)


def _derivatives(push, inputs, tangents, g, h):
    """`push(inputs, tangents)` is (y, ẏ). Returns the results of all four rules, and of double backward."""
    y, _ = push(inputs, [None] * len(inputs))
    vjp = _gradients([y], [g], inputs, create_graph=True)
    directions = [t for x, t in zip(inputs, tangents, strict=True) if x is not None]
    pair = push(inputs, tangents)
    return {
        "value": [y],
        "vjp": vjp,
        "pair": pair,
        "pair backward": _gradients(pair, [g, h], [*inputs, *tangents]),
        "double backward": _gradients(vjp, [t if t is None else t.detach() for t in directions], inputs),
    }


def check_rule(op, definition, inputs, tangents, slack=1.0):
    """`op` takes a `Dual` or None for each input and returns a `Dual`; `definition` takes tensors.

    Every result is checked on its own. Its error counts against its norm, or against a hundredth of the
    largest norm among its rule's results, since some gradients are zero but for rounding.
    """

    def fused(inputs, tangents):
        return op(*(None if x is None else Dual(x, t) for x, t in zip(inputs, tangents, strict=True)))

    def plain(inputs, tangents):
        y = definition(*inputs)
        moving = [(x, t) for x, t in zip(inputs, tangents, strict=True) if t is not None]
        if not moving:
            return y, None
        seed = torch.zeros_like(y, requires_grad=True)
        pulled = torch.autograd.grad(y, [x for x, _ in moving], seed, create_graph=True)
        return y, torch.autograd.grad(pulled, seed, [t for _, t in moving], create_graph=True)[0]

    shape = definition(*(None if t is None else t.detach().cpu().double() for t in inputs)).shape
    g, h = torch.randn(2, *shape, device=inputs[0].device).to(inputs[0].dtype)
    with poisoned():
        actual = _derivatives(fused, _leaves(inputs, torch.detach), _leaves(tangents, torch.detach), g, h)
    exact = [_leaves(tensors, lambda t: t.double().cpu().contiguous()) for tensors in (inputs, tangents)]
    tolerance = slack * max(TOLERANCE[t.dtype] for t in inputs if t is not None)
    for name, expected in _derivatives(plain, *exact, g, h).items():
        floor = max(float(t.detach().norm()) for t in expected) / 100
        for i, (got, want) in enumerate(zip(actual[name], expected, strict=True)):
            assert got.shape == want.shape
            error, norm = float((got.detach().cpu() - want.detach()).norm()), float(want.detach().norm())
            assert error <= tolerance * max(norm, floor), f"{name} {i}: off by {error:.2g} of {norm:.2g}"
