"""Whatever works in stock torch gives the same inside `second_order`."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from isofast import IsometryLoss, second_order
from isofast.patching import _functions
from tests.oracle import gradients
from tests.support import relative_error

OPS = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear gelu silu glu
hardsigmoid scaled_dot_product_attention multi_head_attention_forward group_norm layer_norm rms_norm
instance_norm batch_norm softmin softmax log_softmax logsumexp native_layer_norm native_batch_norm
_native_batch_norm_legit""".split()  # noqa: SIM905


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def run(op, leaves, structure):
    """The op on copies, since it may update statistics. Returns its float results, and those copies."""
    leaves = [t.clone() if is_float(t) else t for t in leaves]
    args, kwargs = tree_unflatten(leaves, structure)
    return [t for t in tree_leaves(op(*args, **kwargs)) if is_float(t)], list(filter(is_float, leaves))


def check_second_derivatives(op, leaves, structure):
    """Forward mode, backward through it, and double backward, against differences of stock torch."""
    moving = [i for i, t in enumerate(leaves) if is_float(t) and t.requires_grad and t.numel()]
    point, directions = [leaves[i] for i in moving], [torch.randn_like(leaves[i]) for i in moving]

    def f(*tensors):
        given = dict(zip(moving, tensors, strict=True))
        y = run(op, [given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)[0][0]
        return (y * torch.arange(y.numel()).view(y.shape).cos()).sum()

    def gradient(tensors, **options):
        return torch.autograd.grad(f(*tensors), tensors, materialize_grads=True, **options)

    def along(vectors):
        return sum((v * d).sum() for v, d in zip(vectors, directions, strict=True))

    def pulled(value):
        return torch.autograd.grad(value, point, materialize_grads=True) if value.requires_grad else None

    if not moving or not f(*point).requires_grad or not f(*point).isfinite():
        return
    ends = [
        gradient([t + step * d for t, d in zip(point, directions, strict=True)]) for step in (1e-7, -1e-7)
    ]
    slope, curve = along(gradient(point)), [(a - b) / 2e-7 for a, b in zip(*ends, strict=True)]
    with second_order():
        slopes = (
            torch.func.jvp(f, tuple(point), tuple(directions))[1],
            along(gradient(point, create_graph=True)),
        )
    scale = max(1.0, *(float(t.abs().max()) for t in (*curve, *ends[0])))
    for ours in slopes:
        torch.testing.assert_close(ours, slope, rtol=1e-8, atol=1e-8 * scale)
        found = pulled(ours) or [torch.zeros_like(t) for t in point]
        torch.testing.assert_close(list(found), curve, rtol=0, atol=1e-5 * scale)


def samples_of(name, dtype):
    """Each op of this name in torch's own table, with its samples. Dropout is off, since its masks differ."""
    with mock.patch.object(torch.backends, "disable_global_flags"):  # which the import calls
        from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if info.name in (name, f"nn.functional.{name}"):
            for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
                args, kwargs = [sample.input, *sample.args], dict(sample.kwargs)
                if name == "multi_head_attention_forward":
                    args[10] = 0.0
                kwargs.pop("dropout_p", None)
                yield info.op, *tree_flatten((args, kwargs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize("name", OPS)
def test_torchs_own_samples(name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(_functions, "_FEW", 0)
    samples = list(samples_of(name, dtype))
    assert samples
    for sample in samples:
        expected = run(*sample)
        with second_order():
            actual = run(*sample)
        size = max([1.0, *(float(t.nan_to_num(0, 0, 0).abs().max()) for t in expected[0] if t.numel())])
        torch.testing.assert_close(actual, expected, rtol=0, atol=size * tolerance, equal_nan=True)
        if all(t.dtype == torch.float64 for t in (*expected[0], *expected[1])):
            check_second_derivatives(*sample)


X, W = torch.randn(2, 4, 5, 5), torch.randn(3, 4, 3, 3)
Q, K = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func in (F.linear, F.layer_norm) else result


SPELLINGS = {
    "axis": lambda: torch.softmax(X, axis=-1),
    "keepdims": lambda: X.logsumexp(axis=1, keepdims=True),
    "out": lambda: torch.softmax(X, 1, out=torch.empty_like(X)),
    "numpy integers": lambda: F.conv2d(X, W, padding=np.int64(1), stride=[np.int32(2)]),
    "all by name": lambda: torch.conv2d(weight=W, input=X, bias=None, groups=1),
    "a tensor for a number": lambda: F.group_norm(X, torch.tensor(2), eps=torch.tensor(0.5)),
    "an integer for a shape": lambda: torch.layer_norm(X, [5], eps=1),
    "unbatched": lambda: F.conv2d(X[0], W),
    "integer convolution": lambda: F.conv2d(X.long(), W.long()),
    "complex": lambda: F.linear(X.cfloat(), X[0, 0].cfloat()),
    "sparse": lambda: F.linear(X[0, 0], X[0, 1].to_sparse()),
    "SDPA by position": lambda: F.scaled_dot_product_attention(Q, K, K, None, 0.0, True),
    "lower right mask": lambda: F.scaled_dot_product_attention(Q, K, K, causal_lower_right(3, 7)),
    "upper left mask": lambda: F.scaled_dot_product_attention(Q, K, K, causal_upper_left(3, 7)),
    "subclass weight": lambda: F.linear(X, X[0, 0].as_subclass(Doubling)),
    "subclass input": lambda: F.layer_norm(X.as_subclass(Doubling), (5,)),
    "ATen packet": lambda: torch.ops.aten.softmax(X, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name):
    with second_order():
        actual = SPELLINGS[name]()
    expected = SPELLINGS[name]()
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def exported(module, x, decompose):
    program = torch.export.export(module, (x,))
    return (program.run_decompositions() if decompose else program).module()


@pytest.mark.parametrize("decompose", [False, True])
def test_norms_in_an_exported_module(decompose):
    norms = nn.LayerNorm(5), nn.Linear(5, 5), nn.InstanceNorm2d(4), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)
    model, v = nn.Sequential(nn.Linear(5, 5), *norms, nn.Tanh()).double(), torch.randn(1, 2, 99)
    forms = model, exported(model, X.double(), decompose)
    found = [gradients(IsometryLoss(m, features=None)(X.double(), probes=v), m) for m in forms]
    assert relative_error(*found) < 1e-9


def test_a_part_that_was_exported_for_the_active_samples_alone():
    class Timed(nn.Sequential):
        def forward(self, x, t):
            return super().forward(x)

    layer, x, t, v = nn.Linear(5, 5), torch.randn(4, 5), torch.tensor([900, 1, 800, 2]), torch.randn(1, 4, 4)
    models = Timed(layer, nn.Tanh()), Timed(exported(layer, x[:2], False), nn.Tanh())
    assert relative_error(*(IsometryLoss(m, features=None)(x, t, probes=v) for m in models)) < 1e-6
