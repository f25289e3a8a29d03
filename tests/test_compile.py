"""`compile=True` gives the eager loss and gradient, and never replays a stale trace."""

import builtins
import contextlib
import functools
import gc
import io
import itertools
import os
import random
import sys
import warnings
from array import array
from collections import OrderedDict, deque
from contextvars import ContextVar
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isofast import IsometryLoss, PathLengthLoss
from isofast.patching import fusing
from isofast.regularizer import EagerWarning, _compiled
from tests import support
from tests.oracle import gradients
from tests.support import relative_error
from tests.test_habits import Net

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::isofast.regularizer.EagerWarning")]


@pytest.fixture
def traces(monkeypatch):
    """Runs each half of a trace as it is, which Inductor would take minutes to compile, and lists them."""
    found = []
    monkeypatch.setattr(_compiled, "backend", lambda half, _: found.append(half) or half)
    return found


def results(loss, model, x, *args, **kwargs):
    torch.manual_seed(1)
    value = loss(x, *args, generator=torch.Generator().manual_seed(2), **kwargs)
    return [value, *gradients(value, model, *[x] * x.requires_grad)]


def tiny_unet(**changes):
    return support.tiny_unet(add_attention=True, **changes)


def test_inductor_compiles_the_loss_and_keeps_it_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1), nn.Dropout(0.2)
    )
    x, counters = torch.randn(2, 2, 4, 4), torch._dynamo.utils.counters
    expected = results(IsometryLoss(model, features=None), model, x)
    for hits in 0, 2:
        counters.clear()
        compiled = IsometryLoss(model, features=None, compile=True)
        assert relative_error(results(compiled, model, x), expected) < 1e-4
        assert counters["inductor"]["fxgraph_cache_hit"] == hits


def lora(unet):
    config = peft.LoraConfig(r=2, target_modules=["to_q", "conv1"], init_lora_weights=False)
    return peft.get_peft_model(unet, config)


def checkpointed(unet):
    unet.enable_gradient_checkpointing()
    return unet


@pytest.mark.parametrize(
    "loss, wrap, precision, tolerance",
    [
        (IsometryLoss, lambda unet: unet, None, 1e-4),
        (PathLengthLoss, lambda unet: unet, None, 1e-4),
        (IsometryLoss, lora, torch.bfloat16, 1e-4),
        (IsometryLoss, checkpointed, torch.float16, 1e-2),
    ],
)
def test_one_trace_serves_every_step(traces, loss, wrap, precision, tolerance):
    model = wrap(tiny_unet(dropout=0.2))
    eager, compiled = loss(model, max_samples=2), loss(model, max_samples=2, compile=True)
    for t in [900, 600, 700, 3], [1, 500, 2, 800], [900, 800, 700, 600]:
        x, t = torch.randn(4, 3, 4, 4, requires_grad=True), torch.tensor(t)
        with torch.autocast("cpu", precision, enabled=precision is not None), fusing():  # as in the trainer
            expected, actual = results(eager, model, x, t), results(compiled, model, x, t)
        assert relative_error(actual, expected) < tolerance
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.01 * torch.randn_like(weight)
    assert len(traces) == 2


GAIN = 1.0


class Changeable(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 3)
        self.shift, self.options, self.mask = 0.0, SimpleNamespace(gains=[1.0, {"outer": 1.0}]), torch.ones(6)
        self.register_buffer("offset", torch.zeros(6))
        scale = 1.0

        def set_scale(value):
            nonlocal scale
            scale = value

        self.set_scale, self.scaled = set_scale, lambda h: h * scale
        self.steps = 0  # which the forward pass does not read

    def forward(self, x, bend=1.0):
        h = self.first(x) * self.options.gains[0] * self.options.gains[1]["outer"] * GAIN * bend
        h = self.scaled(h + self.shift + self.offset).tanh() ** self.power
        return self.last(self.drop(h) * self.mask)


def replace_data(model):
    model.first.weight.data = torch.randn(6, 4)


CHANGES = {
    "train mode": lambda model: model.train(),
    "an attribute": lambda model: setattr(model, "shift", 0.5),
    "an attribute that hides the class's": lambda model: setattr(model, "power", 2),
    "the class's attribute": lambda model: setattr(type(model), "power", 2),
    "a list": lambda model: model.options.gains.__setitem__(0, 2.0),
    "a nested dict": lambda model: model.options.gains[1].update(outer=2.0),
    "a closure": lambda model: model.set_scale(2.0),
    "a global": lambda model: globals().update(GAIN=2.0),
    "a tensor": lambda model: setattr(model, "mask", torch.rand(6)),
    "a tensor's values": lambda model: model.mask.uniform_(),
    "a buffer's values": lambda model: model.offset.uniform_(),
    "a parameter": lambda model: setattr(model.first, "weight", nn.Parameter(torch.randn(6, 4))),
    "a parameter's data": replace_data,
    "a frozen weight": lambda model: model.first.bias.requires_grad_(False),
    "a thawed weight": lambda model: model.last.requires_grad_(True),
    "a layer": lambda model: setattr(model, "drop", nn.Tanh()),
    "a class": lambda model: setattr(model.drop, "__class__", nn.Tanh),
    "a forward": lambda model: setattr(model.drop, "forward", torch.sin),
    "a hook": lambda model: model.first.register_forward_hook(lambda _, __, h: h.sin()),
    "a gradient hook": lambda model: model.first.weight.register_hook(lambda grad: 2 * grad),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_never_missed(traces, name, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    monkeypatch.setattr(Changeable, "power", 1)
    model, x = Changeable().eval(), torch.randn(3, 4)
    model.last.requires_grad_(False)
    eager, compiled = (IsometryLoss(model, features=None, compile=on) for on in (False, True))
    before = results(compiled, model, x)
    CHANGES[name](model)
    expected = results(eager, model, x)
    assert len(before) != len(expected) or relative_error(before, expected) > 1e-2
    assert relative_error(results(compiled, model, x), expected) < 1e-5


def by_names(model, h):
    for name in ("inner", "outer"):
        h = h * getattr(model.held, name)
    return h


def imported(model, h):
    import flags_of_a_user

    return h * flags_of_a_user.gain


def in_order(model, h):
    return functools.reduce(lambda h, f: f(h), model.held.values(), h)


class PrivateSlot:
    __slots__ = "__gain"

    def __init__(self):
        self.__gain = 1.0

    def get_gain(self):
        return self.__gain

    def double_gain(self):
        self.__gain *= 2


# name: (what the model holds, how it uses that, a change to it)
HIDDEN = {
    "computed names": (
        lambda: SimpleNamespace(inner=1.0, outer=1.0),
        by_names,
        lambda held: setattr(held, "inner", 2.0),
    ),
    "vars": (
        lambda: SimpleNamespace(max_val=1.0),
        lambda m, h: F.hardtanh(h, **vars(m.held)),
        lambda held: setattr(held, "max_val", 0.1),
    ),
    "an import": (lambda: sys.modules["flags_of_a_user"], imported, lambda held: setattr(held, "gain", 2.0)),
    "a frozendict": (
        lambda: getattr(builtins, "frozendict", MappingProxyType)({"gains": [1.0]}),
        lambda m, h: h * m.held["gains"][0],
        lambda held: held["gains"].insert(0, 2.0),
    ),
    "a dict's view": (
        lambda: {"gains": [1.0]}.values(),
        lambda m, h: h * next(iter(m.held))[0],
        lambda held: next(iter(held)).insert(0, 2.0),
    ),
    "a dict's method": (
        lambda: {"gain": 1.0}.get,
        lambda m, h: h * m.held("gain"),
        lambda held: held.__self__.update(gain=2.0),
    ),
    "an array": (lambda: array("d", [1]), lambda m, h: h * m.held[0], lambda held: held.insert(0, 2)),
    "a list's attribute": (
        type("Gains", (list,), {"gain": 1.0}),
        lambda m, h: h * m.held.gain,
        lambda held: setattr(held, "gain", 2.0),
    ),
    "a function's attribute": (
        lambda: lambda: None,
        lambda m, h: h * getattr(m.held, "gain", 1.0),
        lambda held: setattr(held, "gain", 2.0),
    ),
    "a private slot": (PrivateSlot, lambda m, h: h * m.held.get_gain(), PrivateSlot.double_gain),
    "a cached function's result": (
        lambda: functools.cache(lambda: {"gain": 1.0}),
        lambda m, h: h * m.held()["gain"],
        lambda held: held().update(gain=2.0),
    ),
    "a deque": (lambda: deque([1.0]), lambda m, h: h * m.held[-1], lambda held: held.append(2.0)),
    "a dict's order": (
        lambda: OrderedDict(a=torch.sin, b=torch.exp),
        in_order,
        lambda held: held.move_to_end("a"),
    ),
    "a context": (lambda: ContextVar("gain"), lambda m, h: h * m.held.get(1.0), lambda held: held.set(2.0)),
    "the environment": (
        dict,
        lambda m, h: h * float(os.environ["GAIN"]),
        lambda _: os.environ.update(GAIN="2"),
    ),
    "a tag": (
        lambda: nn.Parameter(torch.ones(6)),
        lambda m, h: h * getattr(m.held, "gain", 1.0),
        lambda held: setattr(held, "gain", 2.0),
    ),
    "a fill value": (
        lambda: torch.ones(()),
        lambda m, h: h * torch.full((6,), m.held),
        lambda held: held.fill_(2),
    ),
    "a list of tensors": (
        lambda: torch.ones(()),
        lambda m, h: h * torch.tensor([m.held]),
        lambda held: held.fill_(2),
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_nor_is_a_change_that_the_model_reads_indirectly(traces, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "flags_of_a_user", flags := ModuleType("flags_of_a_user"))
    monkeypatch.setenv("GAIN", "1")
    (make, use, change), flags.gain = HIDDEN[name], 1.0
    model, x = Net(use), torch.randn(3, 4)
    model.held = make()
    eager, compiled = (IsometryLoss(model, features=None, compile=on) for on in (False, True))
    reads = type(model.held) is torch.Tensor
    with pytest.warns(EagerWarning, match="reads the values") if reads else contextlib.nullcontext():
        before = results(compiled, model, x)
    change(model.held)
    assert relative_error(before, expected := results(eager, model, x)) > 1e-2
    assert relative_error(results(compiled, model, x), expected) < 1e-5


@pytest.mark.parametrize("held", [io.StringIO(), itertools.count(), np.random.default_rng(0)])
def test_a_model_that_reaches_native_state_runs_eagerly(held):
    model = Net(lambda net, h: h * (net.held is not None))
    model.held = held
    with pytest.warns(EagerWarning, match="whose state is opaque"):
        IsometryLoss(model, features=None, compile=True)(torch.randn(3, 4))


def test_a_weight_that_is_also_an_argument(traces):
    class Null(Net):
        def forward(self, x, condition):
            return self.last((self.first(x) * condition + self.first.bias).tanh())

    model, x = Null(), torch.randn(3, 4)
    losses = (IsometryLoss(model, features=None, compile=on) for on in (True, False))
    assert relative_error(*(results(loss, model, x, condition=model.first.bias) for loss in losses)) < 1e-5


def test_a_buffer_that_changes_before_backward_is_noticed(traces):
    model = Net(lambda net, h: h * net.gain)
    model.register_buffer("gain", torch.rand(6))
    value = IsometryLoss(model, features=None, compile=True)(torch.randn(3, 4))
    model.gain.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_padding_is_harmless_to_a_model_that_divides_by_its_inputs_spread(traces):
    class Standardizing(Net):
        def forward(self, x, t):
            return super().forward(x / x.std(1, keepdim=True))

    model, x, t = Standardizing(), torch.randn(8, 4), torch.tensor([1, 2, 900, 3, 4, 5, 6, 7])
    x[0] = torch.nan
    losses = (IsometryLoss(model, features=None, compile=on) for on in (True, False))
    assert relative_error(*(results(loss, model, x, t) for loss in losses)) < 1e-5


def test_only_a_change_that_matters_is_traced_again(traces):
    model, x = Changeable(), torch.randn(3, 4)
    eager, compiled = (IsometryLoss(model, features=None, gamma=0, compile=on) for on in (False, True))
    for model.steps, training, bend in [(0, True, 1.0), (1, False, 1.0), (2, True, 2.0), (3, True, 1.0)]:
        model.train(training).remark = model.steps
        assert relative_error(*(results(loss, model, x, bend=bend) for loss in (compiled, eager))) < 1e-5
    assert len(traces) == 2 * 3


COLLECTIONS = []


def test_the_garbage_collector_is_not_taken_for_the_model(traces):
    model, x = tiny_unet(), torch.randn(1, 3, 4, 4)
    iso = IsometryLoss(model, compile=True)
    gc.callbacks.append(lambda phase, _: COLLECTIONS.append(phase))
    try:
        for _ in range(2):
            iso(x, 700), gc.collect(0)
    finally:
        gc.callbacks.pop()
    assert len(traces) == 2


def test_adapters_can_be_switched(traces):
    model, x = lora(tiny_unet()), torch.randn(1, 3, 4, 4, requires_grad=True)
    eager, compiled = IsometryLoss(model), IsometryLoss(model, compile=True)
    with_adapter = compiled(x, 700, probes=torch.ones(1, 1, 47))
    with model.disable_adapter():
        assert relative_error(results(compiled, model, x, 700), results(eager, model, x, 700)) < 1e-4
    assert compiled(x, 700, probes=torch.ones(1, 1, 47)) == with_adapter and len(traces) == 4


def counts(model, h):
    COLLECTIONS.append(None)
    return h


@pytest.mark.parametrize(
    "habit, reason",
    [
        (counts, "changes Python state"),
        (lambda model, h: h + 0 * random.random(), "random numbers"),
        (lambda model, h: h * (1 + model.offset.sum().item()), "reads the values"),
        (lambda model, h: h * h[:, model.offset < 0.5].sum(1, keepdim=True).cos(), "depends on values"),
    ],
)
def test_a_model_that_cannot_be_replayed_runs_eagerly(habit, reason):
    model, x = Changeable().eval(), torch.randn(3, 4)
    model.first.register_forward_hook(lambda _, __, h: habit(model, h))
    compiled = IsometryLoss(model, features=None, compile=True)
    with pytest.warns(EagerWarning, match=reason):
        compiled(x)
    model.offset += 1
    with warnings.catch_warnings(action="error", category=EagerWarning):
        actual = results(compiled, model, x)
    assert relative_error(actual, results(IsometryLoss(model, features=None), model, x)) < 1e-5


def test_a_wrong_compilation_is_not_used(monkeypatch):
    def wrong(half, _):
        return lambda *inputs: [t * 1.1 if i == 0 else t for i, t in enumerate(half(*inputs))]

    monkeypatch.setattr(_compiled, "backend", wrong)
    model, x = Changeable().eval(), torch.randn(3, 4)
    with pytest.warns(EagerWarning, match="from the eager one"):
        actual = results(IsometryLoss(model, features=None, compile=True), model, x)
    assert relative_error(actual, results(IsometryLoss(model, features=None), model, x)) < 1e-6
