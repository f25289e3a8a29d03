"""The losses on the predicted clean image, against that image written out and stock double backward."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from diffusers import DDPMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isofast import IsometryLoss, PathLengthLoss, StepVariationLoss
from isofast.regularizer import _compiled
from tests.oracle import gradients, ratio, stock_traces
from tests.support import DEVICE, relative_error, tiny_unet

pytestmark = pytest.mark.filterwarnings("error::isofast.regularizer.EagerWarning")

SIGNAL = DDPMScheduler().alphas_cumprod.double()
WINDOW = (0.2, 0.7)


def edm(x, output, t):
    sigma = (4 * t).exp()
    return EDMEulerScheduler().precondition_outputs(x * (sigma**2 + 0.25).sqrt(), output, sigma)


def betas(formula):
    return lambda x, output, t: formula(x, output, SIGNAL[t].sqrt(), (1 - SIGNAL[t]).sqrt())


STEPS = [300, 900, 600]
# name: (the scheduler, timesteps of which the second is outside WINDOW, the clean image)
KINDS = {
    "epsilon": (DDPMScheduler(), STEPS, betas(lambda x, output, alpha, sigma: (x - sigma * output) / alpha)),
    "v_prediction": (
        DDPMScheduler(prediction_type="v_prediction"),
        STEPS,
        betas(lambda x, output, alpha, sigma: alpha * x - sigma * output),
    ),
    "sample": (DDPMScheduler(prediction_type="sample"), STEPS, lambda x, output, t: output),
    "flow": (FlowMatchEulerDiscreteScheduler(), [300.5, 900.5, 600.5], lambda x, v, t: x - t / 1000 * v),
    "sit": (
        FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, invert_sigmas=True),
        [0.75, 0.125, 0.375],
        lambda x, v, t: x + (1 - t) * v,
    ),
    "edm": (EDMEulerScheduler(), [-0.25, 1.0, 0.25], edm),
}
ACTIVE = torch.tensor([True, False, True])


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.first, self.norm, self.last = (
            nn.Conv2d(2, 4, 1),
            nn.GroupNorm(2, 4),
            nn.Conv2d(4, outputs, 3, 1, 1),
        )

    def forward(self, x, t):
        return self.last((self.norm(self.first(x)) + t.to(x.dtype).sin().view(-1, 1, 1, 1)).tanh())


def layer_norm(x, shape, weight, bias, eps):
    """Torch's own has a wrong third derivative, which the double-backward trick needs."""
    x = (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + eps).rsqrt()
    return x if weight is None else x * weight + bias


class Clean(nn.Module):
    """A float64 copy of `model` on the CPU that returns the clean image."""

    def __init__(self, model, formula):
        super().__init__()
        self.model, self.formula = copy.deepcopy(model).cpu().double(), formula

    def forward(self, x, t, **kwargs):
        with sdpa_kernel(SDPBackend.MATH), mock.patch("torch.nn.functional.layer_norm", layer_norm):
            output = self.model(x, timestep=t, **kwargs) if kwargs else self.model(x, t)
        output = getattr(output, "sample", output)[:, : x.shape[1]]
        return self.formula(x, output, t.view(-1, *[1] * (x.ndim - 1)))

    def traces(self, x, t, probes, **kwargs):
        traces = [stock_traces(lambda x: self(x, t, **kwargs), x, v.cpu().double()) for v in probes]
        return torch.stack(traces).mean(0)


def wide(t):
    return t.detach().cpu().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t.cpu()


def results(value, model, *inputs):
    return [value, *gradients(value, model, *(t for t in inputs if t.requires_grad))]


def expected(model, formula, x, t, probes, active=ACTIVE, **kwargs):
    clean, x, t = Clean(model, formula), wide(x), wide(t)
    value = ratio(clean.traces(x, t, probes, **{k: wide(v) for k, v in kwargs.items()}), active)
    return results(value, clean, x, t)


def error(actual, reference):
    """Of the value and of the gradient, each on its own scale."""
    return max(relative_error(actual[0], reference[0]), relative_error(actual[1:], reference[1:]))


def case(kind, model=None, shape=(2, 4, 4), num_probes=1, dtype=torch.float32, **options):
    """The loss, the model, its inputs and the formula."""
    scheduler, t, formula = KINDS[kind]
    model, t = (model or Net()).to(DEVICE, dtype), torch.tensor(t, device=DEVICE)
    x = torch.randn(len(t), *shape, dtype=dtype, device=DEVICE, requires_grad=True)
    probes = torch.randn(num_probes, len(t), x[0].numel() - 1, dtype=dtype, device=DEVICE)
    options = {"features": "clean", "scheduler": scheduler, "window": WINDOW} | options
    t = t.to(dtype) if t.is_floating_point() else t
    return IsometryLoss(model, num_probes=num_probes, **options), model, x, t, probes, formula


@pytest.mark.parametrize("outputs, num_probes", [(2, 1), (4, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_value_and_every_gradient_are_exact(kind, outputs, num_probes):
    loss, model, x, t, probes, formula = case(kind, Net(outputs), num_probes=num_probes, dtype=torch.float64)
    t.requires_grad_(t.is_floating_point())
    actual = results(loss(x, t, probes=probes), model, x, t)
    assert error(actual, expected(model, formula, x, t, probes)) < 1e-9
    traces = Clean(model, formula).traces(wide(x), wide(t), probes)
    assert relative_error(loss.traces(x, t, probes=probes), traces) < 1e-9


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("window", [WINDOW, (0, 1)])
def test_with_output_on_a_unet_with_a_learned_variance(window, checkpointing):
    unet = tiny_unet(add_attention=True, out_channels=6)
    loss, unet, x, t, probes, formula = case("v_prediction", unet, (3, 4, 4), window=window)
    reference = expected(unet, formula, x, t, probes, ACTIVE if window == WINDOW else None)
    denoising = results(unet(x, t).sample.square().mean(), unet, x)
    if checkpointing:
        unet.enable_gradient_checkpointing()
    assert error(results(loss(x, t, probes=probes), unet, x), reference) < 1e-4
    output, reg = loss.with_output(x, t, probes=probes)
    both = results(1e-3 * output.sample.square().mean() + reg, unet, x)
    assert error(both, [1e-3 * wide(a) + b for a, b in zip(denoising, reference, strict=True)]) < 1e-4


def test_flux_is_measured_on_its_packed_tokens_and_sigmas():
    from tests.pipelines import WIDTH, small_pipeline

    flux = small_pipeline("flux").transformer
    loss, flux, x, t, probes, _ = case("flow", flux, (4, 16))
    inputs = {"encoder_hidden_states": torch.randn(3, 2, WIDTH), "pooled_projections": torch.randn(3, WIDTH)}
    inputs |= {"img_ids": torch.rand(4, 3), "txt_ids": torch.zeros(2, 3), "guidance": torch.zeros(3)}
    inputs, sigmas = {name: value.to(DEVICE) for name, value in inputs.items()}, t / 1000
    actual = results(loss(x, timestep=sigmas, probes=probes, **inputs), flux, x)
    assert (
        error(actual, expected(flux, lambda x, v, sigma: x - sigma * v, x, sigmas, probes, **inputs)) < 2e-4
    )
    with pytest.raises(ValueError, match="sigmas run from 0 to 1"):
        loss(x, timestep=t, **inputs)


@pytest.mark.parametrize("kind", ["epsilon", "sit"])
def test_a_drawn_sample_keeps_its_own_timestep(kind):
    loss, model, x, t, probes, formula = case(kind, num_probes=2, max_samples=1)
    drawn = set()
    for _ in range(8):
        actual = results(loss(x, t, probes=probes), model, x)
        chosen = actual[-1].flatten(1).any(1).cpu()
        drawn.add(tuple(chosen.nonzero().flatten().tolist()))
        assert error(actual, [2 * v for v in expected(model, formula, x, t, probes, chosen)]) < 1e-4
    assert drawn == {(0,), (2,)}


@pytest.mark.parametrize("kind", ["epsilon", "flow"])
def test_one_timestep_may_serve_all_samples(kind):
    class Lenient(Net):
        def forward(self, x, t):
            return super().forward(x, torch.as_tensor(t, dtype=x.dtype, device=x.device))

    loss, model, x, t, probes, formula = case(kind, Lenient(), dtype=torch.float64)
    reference = expected(model, formula, x, t[:1], probes, None)
    for shared in t[:1], t[0], t[0].item():
        assert error(results(loss(x, shared, probes=probes), model, x), reference) < 1e-9


def test_a_model_may_change_its_timestep_in_place():
    class Scaling(Net):
        def forward(self, x, t):
            return super().forward(x, t.mul_(4))

    loss, model, x, t, probes, _ = case("sit", Scaling(), window=(0, 1))
    reference = results(loss(x, t.clone(), probes=probes), model, x)
    assert error(results(loss.with_output(x, t.clone(), probes=probes)[1], model, x), reference) < 1e-5


@pytest.mark.parametrize("kind", ["epsilon", "edm"])
def test_float16_keeps_the_gradient_of_a_small_weight(kind):
    loss, model, x, t, probes, formula = case(kind)
    with torch.autocast(DEVICE, torch.float16):
        value = 1e-6 * loss(x, t, probes=probes)
    assert error(results(value, model, x), [1e-6 * v for v in expected(model, formula, x, t, probes)]) < 1e-2


def follow_changing_timesteps(kind, **options):
    loss, model, x, t, probes, formula = case(kind, max_samples=2, **options)
    x.requires_grad_("cuda_graph" not in options)  # or no graph would be replayed
    for order in [0, 1, 2], [2, 1, 0], [1, 0, 0], [2, 2, 1], [1, 1, 2], [0, 2, 1]:
        actual = results(loss(x, t[order], probes=probes), model, x)
        assert error(actual, expected(model, formula, x, t[order], probes, ACTIVE[order])) < 1e-4
    return loss


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["epsilon", "flow", "edm"])
def test_one_compiled_trace_follows_the_timestep(kind, monkeypatch):
    halves = []
    monkeypatch.setattr(_compiled, "backend", lambda half, _: halves.append(half) or half)
    follow_changing_timesteps(kind, compile=True)
    assert len(halves) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["epsilon", "sit", "edm"])
def test_one_cuda_graph_follows_the_timestep(kind):
    assert follow_changing_timesteps(kind, cuda_graph=True)._plans.graph_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("active", [None, ACTIVE])
def test_other_units_are_refused_on_a_gpu_without_waiting(active):
    loss, _, x, t, _, _ = case("flow", max_samples=2)
    loss(x, t / 1000, active=active)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="sigmas=True"):
        loss(x, t / 1000, active=active)


def test_other_units_are_refused_where_no_gate_reads_them():
    model, x, t = Net(), torch.randn(3, 2, 4, 4), torch.rand(3)
    for use in (
        lambda loss: loss(x, t, active=ACTIVE),
        lambda loss: loss.traces(x, t),
        lambda loss: StepVariationLoss(model, KINDS["flow"][0])(x, t),
    ):
        with pytest.raises(ValueError, match="sigmas=True"):
            use(IsometryLoss(model, features="clean", scheduler=KINDS["flow"][0]))


def test_what_gives_no_clean_image_is_refused():
    class Labelled(Net):
        def forward(self, x, labels, noise_level):
            return super().forward(x, noise_level)

    x, t, (scheduler, _, _) = torch.randn(3, 2, 4, 4), torch.tensor(STEPS), KINDS["epsilon"]
    for model, args, options, message in [
        (Net(3), (t,), {}, "gives no clean image"),
        (Net(), (), {}, "needs the timestep"),
        (Net(), (t / 100,), {"sigmas": True}, "its own preconditioning"),
        (Labelled(), (torch.arange(3), t), {}, "whether noise_level= is the timestep"),
    ]:
        with pytest.raises(ValueError, match=message):
            IsometryLoss(model, gamma=0, features="clean", scheduler=scheduler, **options)(x, *args)


def test_a_submodule_named_clean_counts_only_without_a_scheduler():
    model = Net()
    model.clean = model.first
    loss, model, x, t, probes, formula = case("epsilon", model)
    assert error(results(loss(x, t, probes=probes), model, x), expected(model, formula, x, t, probes)) < 1e-4
    named, first = (IsometryLoss(model, features=name)(x, t, probes=probes) for name in ("clean", "first"))
    assert named == first


def smooth_diffusion(clean, images, noise, t, y, mean, scaled=True):
    """The penalty and the new mean. Unless `scaled`, it is the plain path length for the noised sample."""
    noise = noise.clone().requires_grad_()
    scheduler = DDPMScheduler()
    scheduler.alphas_cumprod = SIGNAL
    x = scheduler.add_noise(images, noise, t)
    if scaled:
        y = y * (1 - SIGNAL[t]).sqrt().view(-1, 1, 1, 1) / y[0].numel() ** 0.5
    [grad] = torch.autograd.grad((clean(x, t) * y).sum(), noise if scaled else x, create_graph=True)
    lengths = grad.flatten(1).norm(dim=1)
    mean = mean + (0.01 if scaled else 1) * (lengths.mean() - mean)
    return x.detach(), (lengths - mean).square().mean(), mean.detach()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_step_variation_is_smooth_diffusions_penalty(kind, compile, monkeypatch):
    monkeypatch.setattr(_compiled, "backend", lambda half, _: half)
    (scheduler, _, formula), model, mean = KINDS[kind], Net(4), 0
    loss, clean = StepVariationLoss(model, scheduler, compile=compile), Clean(model, formula)
    for t in torch.tensor([[0, 400, 999], [20, 700, 300], [500, 500, 100]]):
        images, noise, y = torch.randn(3, 3, 2, 4, 4, dtype=torch.float64)
        x, penalty, mean = smooth_diffusion(clean, images, noise, t, y, mean)
        actual = results(loss(x.float(), t, probes=y.flatten(1)[None]), model)
        assert error(actual, results(penalty, clean)) < 1e-4
        assert relative_error(loss.running_mean, mean) < 1e-5


def test_path_length_of_the_clean_image():
    (scheduler, t, formula), model = KINDS["epsilon"], Net()
    (images, noise, y), t = torch.randn(3, 3, 2, 4, 4, dtype=torch.float64), torch.tensor(t)
    clean = Clean(model, formula)
    penalty = smooth_diffusion(clean, images[ACTIVE], noise[ACTIVE], t[ACTIVE], y[ACTIVE], 0, False)[1]
    loss = PathLengthLoss(model, features="clean", scheduler=scheduler, window=WINDOW)
    value = loss(scheduler.add_noise(images, noise, t).float(), t, probes=y.flatten(1)[None])
    assert error(results(value, model), results(penalty * 2 / 3, clean)) < 1e-4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("kind", ["v_prediction", "sit", "edm"])
def test_a_copy_gives_the_same_loss(kind, duplicate):
    loss, model, x, t, probes, _ = case(kind)
    reference = results(loss(x, t, probes=probes), model, x)
    loss, model = duplicate((loss, model))
    assert error(results(loss(x, t, probes=probes), model, x), reference) < 1e-6
