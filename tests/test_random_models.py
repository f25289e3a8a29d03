"""Both losses on random models, made of torch's layers, wrappers and styles of argument."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from isofast import IsometryLoss, PathLengthLoss
from tests.oracle import features_of, slope
from tests.test_habits import recomputed
from tests.test_layers import LAYERS, Apply

BATCH = 4  # like every other axis, so that no length tells what an argument is
KINKED = "Hardshrink", "Softshrink"  # their jumps defeat finite differences

WRAPPERS = {
    "plain": lambda layer: layer,
    "checkpoint": partial(Apply, lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "reentrant checkpoint": partial(Apply, lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
    "own checkpoint": partial(Apply, lambda layer, x: recomputed(layer, layer, x)),
    "in place": partial(Apply, lambda layer, x: layer(x).clone().mul_(0.5)),
    "channels last": partial(
        Apply, lambda layer, x: layer(x.contiguous(memory_format=torch.channels_last).contiguous())
    ),
}

# From a (4, 4) tensor: the argument, and how the model reads it as something to add to (batch, 4).
STYLES = {
    "none": (lambda c: None, lambda _: 0),
    "per sample": (lambda c: c, lambda c: c),
    "shared": (lambda c: c, lambda c: c.sum(0)),
    "list of samples": (list, torch.stack),
    "list of layers": (list, sum),
    "nested": (
        lambda c: {"own": c, "more": [c.sin(), 2.0]},
        lambda c: c["own"] + c["more"][0][1] * c["more"][1],
    ),
    "labels": (lambda c: c[:, 0].argsort(), lambda c: c[:, None].double().sin()),
}


class Random(nn.Module):
    def __init__(self, parts, read):
        super().__init__()
        self.read, self.first, self.blocks = read, nn.Linear(4, 4), nn.ModuleList()
        for name, wrapper in parts:
            layer = LAYERS[name]()
            size = copy.deepcopy(layer)(torch.ones(1, 4, 4, 4)).numel()
            self.blocks.append(nn.Sequential(WRAPPERS[wrapper](layer), nn.Flatten(), nn.Linear(size, 64)))
        self.mid_block = nn.Tanh()

    def forward(self, x, timestep, condition=None):
        h = self.first(x) + (self.read(condition) + timestep[:, None] / 1e3)[:, None, None]
        for block in self.blocks:
            h = h.sin() + block(h).view_as(h)
        return self.mid_block(h).square()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40)
@given(
    parts=st.lists(
        st.tuples(st.sampled_from([n for n in LAYERS if n not in KINKED]), st.sampled_from(list(WRAPPERS))),
        min_size=1,
        max_size=3,
    ),
    style=st.sampled_from(list(STYLES)),
    active=st.lists(st.booleans(), min_size=BATCH, max_size=BATCH).filter(any),
    by_name=st.booleans(),
    shared=st.booleans(),
    count=st.integers(1, 2),
    loss=st.sampled_from([partial(IsometryLoss, metric="ambient"), PathLengthLoss]),
    seed=st.integers(0, 2**16),
)
def test_value_and_gradient_equal_finite_differences(
    parts, style, active, by_name, shared, count, loss, seed
):
    torch.manual_seed(seed)
    write, read = STYLES[style]
    model, condition = Random(parts, read).double(), write(torch.randn(4, 4).double())
    x, v = torch.randn(BATCH, 4, 4, 4).double(), torch.randn(count, BATCH, 64).double()
    t = torch.tensor(active) * 500 + torch.randint(500, (BATCH,))
    args, kwargs = ((), {"timestep": t, "condition": condition}) if by_name else ((t, condition), {})
    regularizer = loss(model, num_probes=count).eval()

    def value():
        if shared:
            return regularizer.with_output(x, *args, probes=v, **kwargs)[1]
        return regularizer(x, *args, probes=v, **kwargs)

    exact, numerical = slope(value, model, 1e-7)
    assert exact == pytest.approx(numerical, rel=1e-4, abs=1e-7 * value().item())

    with torch.no_grad():  # the Jacobians, on the whole batch and in stock torch
        encoder, steps = features_of(model), 1e-6 * torch.eye(64).double().view(64, 4, 4, 4)
        columns = [encoder(x + step, t, condition) - encoder(x - step, t, condition) for step in steps]
    jacobians, probes = (torch.stack(columns, -1).view(BATCH, 64, 64) / 2e-6)[active], v[:, active, :, None]
    if loss is PathLengthLoss:
        expected = (jacobians.mT @ probes).norm(dim=2).var(correction=0)
    else:
        b = jacobians @ probes
        expected = (jacobians.mT @ b).square().sum(2).mean() / b.square().sum(2).mean() ** 2
    assert value().item() == pytest.approx(expected.item() * sum(active) / BATCH, rel=1e-5, abs=1e-7)
