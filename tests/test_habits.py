"""What models do besides calling layers: their own Functions and checkpoints, no_grad, writes."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from bench.harness import peak_memory
from isofast import IsometryLoss, PathLengthLoss, second_order
from tests.adm import GuidedUNet
from tests.oracle import gradients
from tests.support import relative_error, small_unet

LOSSES = pytest.mark.parametrize("loss", [IsometryLoss, PathLengthLoss])


class Net(nn.Module):
    """`call(net, h)` between two layers."""

    def __init__(self, call=lambda net, h: net.inner(h)):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.first, self.last = call, nn.Linear(4, 6), nn.Linear(6, 3)
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Softmax(-1), nn.Linear(6, 6))

    def forward(self, x):
        return self.last(self.call(self, self.first(x).tanh()).sin())


def results(loss, model, weights=None):
    torch.manual_seed(1)
    value = loss(model, features=None)(torch.randn(3, 2, 4), generator=torch.Generator().manual_seed(0))
    return [value, *gradients(value, weights or model)]


class Recompute(torch.autograd.Function):
    """Checkpointing as guided-diffusion and CompVis do it: its backward has no derivative."""

    @staticmethod
    def forward(ctx, function, count, *tensors):
        ctx.function, ctx.inputs, ctx.weights = function, tensors[:count], tensors[count:]
        with torch.no_grad():
            return function(*ctx.inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [t.detach().requires_grad_() for t in ctx.inputs]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        return None, None, *torch.autograd.grad(output, [*inputs, *ctx.weights], grad, allow_unused=True)


def recomputed(module, forward, *inputs):
    return Recompute.apply(forward, len(inputs), *inputs, *module.parameters())


class Swish(torch.autograd.Function):
    """Its backward is right, but takes the sigmoid for a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.sigmoid())
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        x, s = ctx.saved_tensors
        return grad * (s + x * s * (1 - s))


def frozen(net, h):
    with torch.no_grad():
        extra = net.inner(h)
    return net.inner(h) + 3 * extra


def captured(net, h):
    other = h.cos()
    return checkpoint(lambda h: net.inner(h * other), h, use_reentrant=False)


def hidden(net, h):
    net.other = h.cos()
    return checkpoint(lambda h: net.inner(h * net.other), h, use_reentrant=False)


def several_outputs(call, net, h):
    a, (count, b) = call(lambda h, shift: (net.inner(h), (3, h[..., :1] + shift)), h, shift=1.0)
    return a * b * count


def dropping(call, net, h):
    return call(lambda h: F.dropout(net.inner(h), 0.3), h)


def nested(net, h):
    return checkpoint(lambda h: checkpoint(net.inner, h, use_reentrant=True) + h, h, use_reentrant=False)


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def tied(call, net, h):
    return call(lambda h: net.inner(h) @ next(net.inner.parameters()), h)


def also_in_an_object(call, net, h):
    return call(lambda h, state: net.inner(h).sin() + state.first, h, SimpleNamespace(first=h))


def added_to(call, net, h):
    h, skip = call(lambda h: (2 * h.sin(), 2 * h.cos()), h)
    h += skip
    return h


def tagged(call, net, h):
    net.inner[0].weight.gain = 3.0
    return call(lambda h: net.inner(h) * getattr(net.inner[0].weight, "gain", 1.0), h)


class Through(torch.autograd.Function):
    """A straight-through estimator that is given code, as a checkpoint is."""

    @staticmethod
    def forward(ctx, weight, quantize):
        return quantize(weight)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def quantized(net, h):
    return h @ Through.apply(net.inner[0].weight, lambda w: (8 * w).round() / 8)


def quantized_plainly(net, h):
    weight = net.inner[0].weight
    return h @ (weight + ((8 * weight).round() / 8 - weight).detach())


def entropy(h):
    return h * F.cross_entropy(h, torch.full_like(h, 1 / len(h[0])), reduction="none")[:, None]


CHECKPOINT = partial(checkpoint, use_reentrant=False)
# name: (the habit, the same function without it)
HABITS = {
    "its own checkpoint": (lambda net, h: recomputed(net.inner, net.inner, h), lambda net, h: net.inner(h)),
    "its own activation": (lambda net, h: Swish.apply(h), lambda net, h: F.silu(h)),
    "no_grad": (frozen, lambda net, h: net.inner(h) + 3 * net.inner(h).detach()),
    "a checkpoint's closure": (captured, lambda net, h: net.inner(h * h.cos())),
    "a checkpoint's side input": (hidden, lambda net, h: net.inner(h * h.cos())),
    "a checkpoint's outputs": (partial(several_outputs, CHECKPOINT), partial(several_outputs, plainly)),
    "a checkpoint's dropout": (partial(dropping, CHECKPOINT), partial(dropping, plainly)),
    **{
        f"a checkpoint, {use.__name__}": (partial(use, CHECKPOINT), partial(use, plainly))
        for use in (tied, also_in_an_object, added_to, tagged)
    },
    "a straight-through weight": (quantized, quantized_plainly),
    "a softmax inside an op": (lambda net, h: entropy(h), lambda net, h: -h * h.log_softmax(1).mean(1, True)),
    "nested checkpoints": (nested, lambda net, h: net.inner(h) + h),
    "ATen's norm": (
        lambda net, h: torch.ops.aten.native_layer_norm.default(h, [6], None, None, 1e-5)[0],
        lambda net, h: F.layer_norm(h, [6]),
    ),
}


@LOSSES
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_changes_no_gradient(name, loss):
    actual, expected = (results(loss, Net(call)) for call in HABITS[name])
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.skipif(torch.__version__ < "2.14", reason="there grid_sample has no double backward either")
def test_an_op_without_forward_mode_is_differentiated_in_reverse():
    def sample(net, h, grid_sample):
        centers = (torch.arange(6) + 0.5) / 3 - 1
        grid = torch.stack(torch.meshgrid(centers, torch.tensor([-0.5, 0.5]), indexing="xy"), -1)
        return grid_sample(h[:, None], grid.expand(len(h), -1, -1, -1), align_corners=False)[:, 0]

    actual = results(IsometryLoss, Net(partial(sample, grid_sample=F.grid_sample)))
    assert relative_error(actual, results(IsometryLoss, Net(lambda net, h: h))) < 1e-4


@LOSSES
def test_guided_diffusions_unet(loss):
    plain, x, t = GuidedUNet(), torch.randn(2, 3, 8, 8), torch.tensor([900, 700])
    model = copy.deepcopy(plain)
    for block in (m for m in model.modules() if hasattr(m, "qkv")):
        block.forward = partial(recomputed, block, block.forward)

    def gradient(model):
        torch.manual_seed(0)
        return gradients(loss(model, features="middle_block.1")(x, t), model)

    assert relative_error(gradient(model), gradient(plain)) < 1e-4


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class Opaque(torch.autograd.Function):
    """As a kernel from an extension is."""

    forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.numpy()))
    backward = staticmethod(lambda ctx, grad: torch.from_numpy(2 * grad.detach().numpy()))


class WrongTangent(Swish):
    jvp = staticmethod(lambda ctx, tangent: tangent)


class ConstantTangent(torch.autograd.Function):
    """Its tangent is right, but has no gradient for x."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = 5 * (5 * x).cos()
        return (5 * x).sin()

    jvp = staticmethod(lambda ctx, tangent: tangent * ctx.slope)
    backward = staticmethod(lambda ctx, grad: grad * 5 * (5 * ctx.saved_tensors[0]).cos())


def reversed_gradient(net, h):
    h = h * 1
    h.register_hook(torch.neg)
    return h


@pytest.mark.parametrize(
    "loss, call, message",
    [
        (IsometryLoss, lambda net, h: h + Rounded.apply(h), "Rounded has no `jvp`"),
        (IsometryLoss, lambda net, h: h + Opaque.apply(h), "Opaque has no `jvp`"),
        (IsometryLoss, lambda net, h, swish=Swish.apply: swish(h), "TheClass.apply"),
        (PathLengthLoss, lambda net, h: h + Opaque.apply(h), "its own backward differ"),
        (IsometryLoss, lambda net, h: WrongTangent.apply(h), "forward mode and backward differ"),
        (IsometryLoss, lambda net, h: ConstantTangent.apply(h), "second derivatives differ"),
        (IsometryLoss, reversed_gradient, "forward mode and backward differ"),
    ],
)
def test_derivatives_that_disagree_are_refused(loss, call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        results(loss, Net(call))


class Tower(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)
        self.call, self.blocks = call, nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def by_loss(model, x):
    return IsometryLoss(model, features=None)(x, probes=x.flatten(1)[None, :, 1:])


def by_func(model, x):
    with second_order(model):
        return torch.func.jvp(model, (x,), (x.cos(),))[1].square().mean()


@pytest.mark.parametrize("objective", [by_loss, by_func])
@pytest.mark.parametrize(
    "call",
    [CHECKPOINT, partial(checkpoint, use_reentrant=True), lambda block, x: recomputed(block, block, x)],
)
def test_a_models_own_checkpoints_halve_the_memory(call, objective):
    x, peaks, grads = torch.randn(8, 64, 16), [], []
    for model in Tower(call), Tower(plainly):
        peaks.append(peak_memory(lambda model=model: grads.append(gradients(objective(model, x), model))))
    assert peaks[0] < peaks[1] / 2 and relative_error(*grads) < 1e-4


class Normalized(nn.Linear):
    """EDM2's layer, which writes its weight back at unit length in each training pass."""

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.weight.copy_(F.normalize(self.weight))
        return F.linear(x, F.normalize(self.weight), self.bias)


@pytest.mark.parametrize("order", ["output first", "loss first", "with_output"])
def test_weights_that_are_normalized_in_place(order):
    model = nn.Sequential(Normalized(4, 6), nn.Tanh(), Normalized(6, 3))
    x, options = (
        torch.randn(3, 4),
        {"probes": torch.randn(1, 3, 3), "active": torch.tensor([True, False, True])},
    )
    iso, before = IsometryLoss(model, features=None), copy.deepcopy(model.state_dict())
    iso(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if order == "with_output":
        output, reg = iso.with_output(x, **options)
    elif order == "loss first":
        reg, output = iso(x, **options), model(x)
    else:
        output, reg = model(x), iso(x, **options)
    actual = gradients(output.square().mean() + reg, model)
    expected = gradients(model.eval()(x).square().mean() + iso(x, **options), model)
    assert relative_error(actual, expected) < 1e-4


def test_a_call_leaves_buffers_as_they_were():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 4, 1)),
        nn.InstanceNorm1d(4, track_running_stats=True),
    )
    model[0].parametrizations.weight.original.data.normal_()  # so that its power iteration has work to do
    before = copy.deepcopy(model.state_dict())
    IsometryLoss(model, features=None)(torch.randn(3, 2, 5)).backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def fills_a_table(net, h):
    if not net.filled:
        net.table[:], net.filled = torch.arange(6.0).cos(), True
    return h * net.table


def averages(net, h):
    net.table = 0.9 * net.table
    net.table += h.detach().mean()
    net.balance = h.square().mean()
    return h


def assigns_data(net, h):
    net.inner[0].weight.data = 3 * F.normalize(net.inner[0].weight.data)
    return net.inner(h)


def renormalizes(net, h):
    return h + F.embedding(torch.tensor(1), net.inner[0].weight, max_norm=0.1)


def sets_and_recomputes(net, h):
    net.filled = len(h)
    return CHECKPOINT(lambda h: net.inner(h.view(net.filled, -1, 6)), h)


@pytest.mark.parametrize("habit", [fills_a_table, averages, assigns_data, renormalizes, sets_and_recomputes])
def test_a_call_leaves_attributes_and_tensors_as_they_were(habit):
    model = Net(habit)
    model.register_buffer("table", torch.zeros(6))
    model.filled = False
    before, attributes = copy.deepcopy(model), dict(vars(model))
    actual = results(IsometryLoss, model)
    assert vars(model) == attributes
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    torch.manual_seed(1)
    x, generator = torch.randn(3, 2, 4), torch.Generator().manual_seed(0)
    value = IsometryLoss(before, features=None).with_output(x, generator=generator)[1]
    assert relative_error(actual, [value, *gradients(value, before)]) < 1e-4


def test_an_argument_is_written_only_by_the_models_own_pass():
    class Scaling(Net):
        def forward(self, x, t, condition):
            return super().forward(x * condition.mul_(2))

    condition, t = torch.ones(3, 4), torch.tensor([900, 1, 2])
    IsometryLoss(Scaling(), features=None).with_output(torch.randn(3, 4), t, condition)
    assert (condition == 2).all()


def test_float16_reaches_a_subclass_of_parameter():
    class Special(nn.Parameter):
        pass

    model = Net(lambda net, h: h @ net.matrix / len(net.matrix))
    model.matrix = Special(torch.randn(6, 6))
    with torch.autocast("cpu", torch.float16):
        actual = results(IsometryLoss, model)
    assert relative_error(actual, results(IsometryLoss, model)) < 0.02


def test_a_functions_backward_is_checked_for_each_setting():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, factor):
            ctx.factor = factor
            return h.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    results(IsometryLoss, Net(lambda net, h: Scale.apply(h, 1.0)))
    with pytest.raises(NotImplementedError, match="Scale has no `jvp`"):
        results(IsometryLoss, Net(lambda net, h: Scale.apply(h, 0.1)))


def test_a_checkpoint_that_cannot_replace_a_tensor_says_so():
    def twice(net, h):
        state = SimpleNamespace(first=h)
        return CHECKPOINT(lambda y: net.inner(y * h) + state.first, h.cos())

    with pytest.raises(ValueError, match="to `checkpoint` directly"):
        results(PathLengthLoss, Net(twice))


def test_a_tracer_around_the_loss_is_refused():
    with pytest.raises(ValueError, match="compile=True"):
        make_fx(lambda x: IsometryLoss(Net(), features=None)(x))(torch.randn(2, 4))


def test_weight_standardization_by_batch_norm():
    def conv(standardize, net, h):
        return F.linear(h, standardize(net.inner[0].weight[None])[0])

    by_batch_norm = partial(conv, lambda w: F.batch_norm(w, None, None, training=True))
    by_layer_norm = partial(conv, lambda w: F.layer_norm(w, [6]))
    for loss in IsometryLoss, PathLengthLoss:
        assert relative_error(results(loss, Net(by_batch_norm)), results(loss, Net(by_layer_norm))) < 1e-4
        with pytest.raises(ValueError, match="batch statistics"):
            results(loss, Net(lambda net, h: F.batch_norm(h, None, None, training=True)))


class Half(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = small_unet()
        self.unet.mid_block.resnets[1] = self.unet.mid_block.resnets[0]

    def forward(self, x, t):
        with torch.autocast("cpu", torch.float16):
            return self.unet(x, t)


@pytest.mark.parametrize("shared", [False, True])
def test_float16_inside_a_model_with_a_module_under_two_names(shared):
    model, x, v = Half(), torch.randn(2, 3, 8, 8), torch.randn(1, 2, 191)
    weights, iso = list(model.parameters()), IsometryLoss(model, features="unet.mid_block")
    reg = iso.with_output(x, 700, probes=v)[1] if shared else iso(x, 700, probes=v)
    expected = gradients(1e-6 * IsometryLoss(model.unet)(x, 700, probes=v), model)
    assert relative_error(gradients(1e-6 * reg, model), expected) < 0.02
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


def collects(unet, kept):
    return unet.mid_block.resnets[0].register_forward_hook(lambda _, __, h: kept.append(h))


def edits_in_place(unet, kept):
    return unet.mid_block.register_forward_hook(lambda _, __, h: h.add_(1))


def on_the_unet(unet, kept):
    return unet.register_forward_pre_hook(lambda _, args: (args[0] - args[0].detach().mean(), *args[1:]))


def everywhere(unet, kept):
    def halve(module, _, h):
        return h / 2 if type(module) is nn.Conv2d else None

    return nn.modules.module.register_module_forward_hook(halve)


@pytest.mark.parametrize("hook", [collects, edits_in_place, on_the_unet, everywhere])
@pytest.mark.parametrize("t", [[900, 1, 600], [900, 800, 700]])
def test_with_output_is_the_models_own_pass_under_hooks(hook, t):
    unet, kept = small_unet(), [torch.zeros(())]
    x, t, v = torch.randn(3, 3, 4, 4), torch.tensor(t), torch.randn(1, 3, 47)
    iso = IsometryLoss(unet)
    with hook(unet, kept):
        output, reg = iso.with_output(x, t, probes=v)
        actual = gradients(output.sample.square().mean() + reg + kept[-1].square().mean(), unet)
        reg, output = iso(x, t, probes=v), unet(x, t)
        expected = gradients(output.sample.square().mean() + reg + kept[-1].square().mean(), unet)
    assert relative_error(actual, expected) < 1e-4
