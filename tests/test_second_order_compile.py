"""`second_order` inside a function that `torch.compile` traces."""

import pytest
import torch
from torch import func, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from isofast import _torch, second_order
from isofast.patching._scope import local
from tests.oracle import gradients
from tests.support import DEVICE, relative_error
from tests.test_transformers import dit


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    yield
    assert local.scope is None and not _torch.function_modes()


def compute_func_jvp(function, x):
    return func.jvp(function, (x,), (x.cos(),))


def compute_dual_jvp(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def assert_compiled_matches_eager(objective, model, x, **options):
    """Return the number of graphs that Dynamo compiled."""
    counter = CompileCounterWithBackend("aot_eager")
    actual, expected = torch.compile(objective, backend=counter, **options)(x), objective(x)
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(gradients(actual, model), gradients(expected, model)) < 1e-4
    return counter.frame_count


@pytest.mark.slow
def test_stock_transformer_compiles_as_one_graph():
    model, _, shape, kwargs = dit()
    del model.transformer_blocks[0]  # tracing takes seconds for each block
    model.eval().to(DEVICE)
    kwargs = {name: t.to(DEVICE) for name, t in (kwargs | {"timestep": torch.ones(2)}).items()}

    def compute_objective(x):
        with second_order(model):
            y, y_dot = compute_func_jvp(lambda x: model(x, **kwargs).sample, x)
        return (y * y_dot).mean() + y_dot.square().mean()

    x = torch.randn(shape, device=DEVICE)
    assert assert_compiled_matches_eager(compute_objective, model, x, fullgraph=True) == 1


def test_dual_level_inside_block_compiles():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(-1))

    def compute_objective(x):
        with second_order(model):
            return compute_dual_jvp(model, x)[1].square().sum()

    assert assert_compiled_matches_eager(compute_objective, model, torch.randn(3, 4), fullgraph=True) == 1


class Round(torch.autograd.Function):
    """A straight-through estimator, whose tangent Dynamo would replace by zero."""

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


class Quantizer(nn.Module):
    def forward(self, x):
        return Round.apply(x)


def run_checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def run_with_graph_break(model, x):
    x = model(x)
    torch._dynamo.graph_break()
    return model(x)


@pytest.mark.parametrize("compute_jvp", [compute_func_jvp, compute_dual_jvp])
@pytest.mark.parametrize(
    ("layer", "run_model"),
    [(nn.Tanh(), run_with_graph_break), (nn.Tanh(), run_checkpointed), (Quantizer(), nn.Module.__call__)],
)
@pytest.mark.slow
def test_untraceable_block_runs_eagerly(layer, run_model, compute_jvp):
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.LayerNorm(4), nn.Linear(4, 4))

    def compute_objective(x):
        with second_order(model):
            return compute_jvp(lambda x: run_model(model, x), x)[1].square().sum()

    assert assert_compiled_matches_eager(compute_objective, model, torch.randn(3, 4)) == 0


def test_dual_input_keeps_its_tangent():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).requires_grad_(False)

    def run_block(x):
        with second_order(model):
            return model(x)

    x, compiled = torch.randn(3, 4), torch.compile(run_block, backend="aot_eager")
    torch.testing.assert_close(compute_dual_jvp(compiled, x), compute_dual_jvp(run_block, x))


def test_fullgraph_error_names_the_cause():
    model = Quantizer()

    def compute_objective(x):
        with second_order(model):
            return compute_func_jvp(model, x)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="torch, diffusers and peft code"):
        torch.compile(compute_objective, fullgraph=True)(torch.ones(2))
