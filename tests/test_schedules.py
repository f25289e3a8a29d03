"""`Mix` and the noise levels against diffusers' own schedulers, and the gate that reads them."""

import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    ScoreSdeVeScheduler,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from isofast import IsometryLoss
from isofast.diffusion import Model
from isofast.regularizer import clean_window
from isofast.schedules import along_batch, schedule_of
from tests.support import relative_error

BETAS, FLOW, EDM = DDPMScheduler(), FlowMatchEulerDiscreteScheduler(shift=3.0), EDMEulerScheduler()
FORWARD_FLOW = FlowMatchEulerDiscreteScheduler(invert_sigmas=False)
SIT = FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, invert_sigmas=True)
KINDS = st.sampled_from(["epsilon", "v_prediction", "sample"])
SHAPES = st.sampled_from(["linear", "scaled_linear", "squaredcos_cap_v2"])


def draw():
    return torch.randn(3, 1, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def combine(factors, x, output):
    return along_batch(factors[0], x) * x + along_batch(factors[1], x) * output


def assert_inverts(mix, clean, noise):
    x, target = mix.diffuse(clean, noise)
    assert relative_error(combine(mix.clean(), x, target), clean) < 1e-9
    assert relative_error(combine(mix.noise(), x, target), noise) < 1e-9


@given(KINDS, SHAPES, st.integers(0, 999))
def test_betas_mix_as_diffusers_does(kind, shape, step):
    scheduler = DDIMScheduler(prediction_type=kind, beta_schedule=shape, clip_sample=False)
    scheduler.set_timesteps(1000)
    scheduler.alphas_cumprod = scheduler.alphas_cumprod.double()
    (clean, noise, output), t, schedule = draw(), torch.tensor([step]), schedule_of(scheduler)
    targets = {"epsilon": noise, "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise, t)}
    for mix in schedule.mix(t, torch.float64), schedule.mix(t.float(), torch.float64):
        x, target = mix.diffuse(clean, noise)
        assert relative_error([x, target], [scheduler.add_noise(clean, noise, t), targets[kind]]) < 1e-10
        expected = scheduler.step(output, step, x).pred_original_sample
        assert relative_error(combine(mix.clean(), x, output), expected) < 1e-9
        assert_inverts(mix, clean, noise)


@given(KINDS, st.integers(0, 6))
def test_betas_mix_between_timesteps_and_at_sigmas_as_euler_does(kind, index):
    scheduler = EulerDiscreteScheduler(prediction_type=kind)
    scheduler.set_timesteps(8)  # at timesteps that are not whole
    (clean, noise, output), t, schedule = draw(), scheduler.timesteps[index], schedule_of(scheduler)
    noised = scheduler.add_noise(clean, noise, t[None])
    x = scheduler.scale_model_input(noised, t)
    expected = scheduler.step(output, t, noised).pred_original_sample
    for mix in schedule.mix(t), schedule.at_sigma(scheduler.sigmas[index]):
        assert relative_error(mix.diffuse(clean, noise)[0], x) < 1e-4
        assert relative_error(combine(mix.clean(), x, output), expected) < 1e-4


@given(st.sampled_from([1, 1000]), st.booleans(), st.floats(1, 5), st.integers(0, 4))
def test_a_flow_mixes_as_diffusers_steps(total, reversed_time, shift, index):
    scheduler = FlowMatchEulerDiscreteScheduler(total, shift=shift, invert_sigmas=reversed_time)
    scheduler.set_timesteps(sigmas=[1, 0.8, 0.6, 0.4, 0.2])
    (clean, noise, output), schedule = draw(), schedule_of(scheduler)
    times = scheduler.timesteps[index:]
    mix = schedule.mix(times[0], torch.float64)
    x, target = mix.diffuse(clean, noise)
    if not reversed_time:
        assert relative_error(x, scheduler.scale_noise(clean, times[:1], noise)) < 1e-5
    assert index or relative_error(x, noise) < 1e-6
    # A constant velocity leads to the image that it predicts.
    ends, velocities = torch.cat([x, x]), torch.cat([target, output])
    for t in times:
        ends = scheduler.step(velocities, t, ends).prev_sample
    assert relative_error(ends, torch.cat([clean, combine(mix.clean(), x, output)])) < 1e-5
    assert_inverts(mix, clean, noise)


@given(
    st.sampled_from(["epsilon", "v_prediction"]),
    st.sampled_from(["karras", "exponential"]),
    st.floats(0.25, 1),
    st.integers(0, 10),
)
def test_edm_mixes_as_diffusers_preconditions(kind, ramp, sigma_data, index):
    scheduler = EDMEulerScheduler(sigma_data=sigma_data, sigma_schedule=ramp, prediction_type=kind)
    scheduler.set_timesteps(11)
    (clean, noise, output), schedule = draw(), schedule_of(scheduler)
    t, sigma = scheduler.timesteps[index], scheduler.sigmas[index].double()
    noised, mix = scheduler.add_noise(clean, noise, t[None]), schedule.mix(t, torch.float64)
    x, target = mix.diffuse(clean, noise)
    assert relative_error(x, scheduler.precondition_inputs(noised, sigma)) < 1e-5
    assert relative_error(scheduler.precondition_outputs(noised, target, sigma), clean) < 1e-5
    expected = scheduler.precondition_outputs(noised, output, sigma)
    assert relative_error(combine(mix.clean(), x, output), expected) < 1e-5
    assert schedule.timestep(1 - index / 10) == pytest.approx(float(t), abs=1e-5)
    assert_inverts(mix, clean, noise)


@given(st.sampled_from([BETAS, FLOW, SIT, EDM]), st.floats(0.2, 20))
def test_a_level_has_its_ratio_of_noise_to_signal(scheduler, ratio):
    schedule = schedule_of(scheduler)
    mix = schedule.mix(torch.tensor(schedule.timestep(schedule.level(ratio))))
    assert float(mix.sigma / mix.alpha) == pytest.approx(ratio, rel=0.02)  # betas come in steps


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, t):
        return self.layer(x).tanh()


class Preconditioned(Timed):
    def forward(self, x, sigma):
        return super().forward(x, sigma)


def measured(loss, t):
    """Which samples the loss depends on."""
    x = torch.randn(len(t), 3, requires_grad=True)
    return torch.autograd.grad(loss(x, t), x, materialize_grads=True)[0].any(1).tolist()


LEVELS = torch.tensor([0.0, 0.1, 0.3, 0.45, 0.55, 0.9, 0.999])
KARRAS = (0.002 ** (1 / 7) + LEVELS * (80 ** (1 / 7) - 0.002 ** (1 / 7))) ** 7
RATIOS = (1 / BETAS.alphas_cumprod - 1).sqrt()
# What each kind of model is given at those levels.
CLOCKS = {
    "whole": (Timed, {"scheduler": BETAS}, (LEVELS * 1000).long()),
    "no scheduler": (Timed, {}, (LEVELS * 1000).long()),
    "float": (Timed, {"scheduler": BETAS}, LEVELS * 1000 + 0.5),
    "bfloat16": (Timed, {"scheduler": BETAS}, (LEVELS * 1000).bfloat16()),
    "sigmas of betas": (Preconditioned, {"scheduler": BETAS}, RATIOS[(LEVELS * 1000).long()]),
    "flow": (Timed, {"scheduler": FLOW}, LEVELS * 1000),
    "multistep flow": (
        Timed,
        {"scheduler": DPMSolverMultistepScheduler(use_flow_sigmas=True)},
        LEVELS * 1000,
    ),
    "sigmas of a flow": (Timed, {"scheduler": FORWARD_FLOW, "sigmas": True}, LEVELS),
    "argument named sigma": (Preconditioned, {"scheduler": FLOW}, LEVELS),
    "sit": (Timed, {"scheduler": SIT}, 1 - LEVELS),
    "c_noise": (Timed, {"scheduler": EDM}, KARRAS.log() / 4),
    "misnamed c_noise": (Preconditioned, {"scheduler": EDM, "sigmas": False}, KARRAS.log() / 4),
    "sigmas of edm": (Preconditioned, {"scheduler": EDM}, KARRAS),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_the_gate_reads_noise_levels(name):
    model, options, t = CLOCKS[name]
    for choice, (low, high) in [
        ({}, (0.5, 1)),
        ({"gamma": 0}, (0, 1)),
        ({"gamma": 1}, (1, 1)),
        ({"window": (0.2, 0.5)}, (0.2, 0.5)),
        ({"window": [0, 0.2]}, (0, 0.2)),
    ]:
        loss = IsometryLoss(model(), features=None, **options, **choice)
        assert measured(loss, t) == ((low <= LEVELS) & (high > LEVELS)).tolist(), choice


@pytest.mark.parametrize("choice", [{"features": None}, {"features": "clean", "gamma": 0}])
@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": FlowMatchEulerDiscreteScheduler(num_train_timesteps=1)},
        {"scheduler": DPMSolverMultistepScheduler(use_flow_sigmas=True), "sigmas": True},
        {"scheduler": FLOW, "sigmas": True},
    ],
)
def test_time_from_0_to_1_requires_its_direction(options, choice):
    x, t = torch.randn(2, 3), torch.tensor([0.05, 0.95])
    with pytest.raises(ValueError, match="invert_sigmas=True.*invert_sigmas=False"):
        IsometryLoss(Timed(), **options, **choice)(x, t)
    assert IsometryLoss(Timed(), features=None, gamma=0, **options)(x, t) > 0  # every level is active


def test_model_with_time_from_0_to_1_requires_its_direction():
    with pytest.raises(ValueError, match="invert_sigmas"):
        Model(Timed(), FlowMatchEulerDiscreteScheduler(num_train_timesteps=1), shape=(3, 1, 1))
    scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, invert_sigmas=False)
    model = Model(Timed(), scheduler, shape=(3, 1, 1))
    loss = IsometryLoss(model.unet, features=None, scheduler=model.scheduler)
    assert measured(loss, LEVELS) == (LEVELS >= 0.5).tolist()


def feed(loss, batches):
    for t in batches:
        loss._select_samples(torch.ones(len(t), 3), t, (), {}, None)  # the gate alone


def log_normal(*shape, mean=-1.2, deviation=1.2):
    return (mean + deviation * torch.randn(shape)).exp()


@pytest.mark.parametrize(
    "model, scheduler, values, message",
    [
        (Timed, BETAS, lambda: torch.rand(1, 4), "sigmas=True"),
        (Timed, BETAS, lambda: torch.tensor([[1, 1000]]), "num_train_timesteps"),
        (Timed, BETAS, lambda: log_normal(1, 4).log() / 4, "from 0 to 1000"),
        (Timed, BETAS, lambda: torch.randint(50, (128, 32)), "too clean"),
        (Timed, BETAS, lambda: 14.6 * torch.rand(64, 32), "too clean"),
        (Preconditioned, BETAS, lambda: 1000 * torch.rand(1, 4), "sigmas=False"),
        (Timed, FLOW, lambda: torch.rand(8, 1), "sigmas=True.*invert_sigmas=True"),
        (Timed, FLOW, lambda: torch.full((8, 4), 0.7), "sigmas=True"),
        (Timed, FLOW, lambda: torch.tensor([[torch.nan]]), "nan"),
        (Preconditioned, FLOW, lambda: 1000 * torch.rand(1, 1), "sigmas=False"),
        (Timed, SIT, lambda: 1000 * torch.rand(1, 1), "num_train_timesteps"),
        (Timed, SIT, lambda: 0.6 + 0.4 * torch.rand(64, 32), "too clean"),
        (Timed, EDM, lambda: log_normal(8, 8), "sigmas=True"),
        (Timed, EDM, lambda: torch.randint(1000, (1, 2)), "timesteps run from"),
        (Preconditioned, EDM, lambda: log_normal(1, 4).log() / 4, "sigmas=False"),
        (Preconditioned, EDM, lambda: torch.randint(1000, (4, 8)), "sigmas run from"),
    ],
)
def test_values_in_other_units_are_refused(model, scheduler, values, message):
    with pytest.raises(ValueError, match=message):
        feed(IsometryLoss(model(), features=None, scheduler=scheduler), values())


@pytest.mark.parametrize(
    "model, scheduler, values",
    [
        (Timed, BETAS, lambda: [*torch.tensor([[0, 1]] * 9), *torch.arange(1000)[:, None].expand(-1, 4)]),
        (Timed, BETAS, lambda: 1000 * torch.rand(64, 64)),
        (Timed, FLOW, lambda: [torch.full((8,), 0.5), torch.tensor([1000.0]), *torch.rand(9, 4)]),
        (Timed, FLOW, lambda: (1000 * torch.rand(64, 1)).expand(-1, 512)),
        (Timed, SIT, lambda: [torch.tensor([0.0, 1.0]), *torch.rand(64, 64)]),
        (Timed, EDM, lambda: [*log_normal(64, 64).log() / 4, torch.tensor([2.5])]),
        (Preconditioned, EDM, lambda: [*log_normal(64, 64), torch.tensor([2e4])]),
    ],
)
def test_rare_but_rightful_values_pass(model, scheduler, values):
    for choice in {}, {"window": (0.3, 0.3001)}, {"gamma": 1}:
        loss = IsometryLoss(model(), features=None, scheduler=scheduler, **choice)
        feed(loss, batches := values())
        assert loss.calls == len(batches)


def test_a_window_that_is_never_reached_is_refused():
    loss = IsometryLoss(Timed(), features=None, scheduler=SIT, window=(0, 0.3))
    with pytest.raises(ValueError, match="too noisy for the noise levels from 0 to 0.3"):
        feed(loss, 0.3 * torch.rand(64, 32))  # the window's numbers, taken for the model's own time


@pytest.mark.parametrize("scheduler", [BETAS, FLOW, SIT, EDM])
def test_only_the_clean_image_has_a_default_window(scheduler):
    def window(**options):
        return IsometryLoss(Timed(), scheduler=scheduler, **options).window

    assert window(features="clean") == clean_window(schedule_of(scheduler))
    assert window(features="clean", gamma=0.5) == window(features=None) == (0.5, 1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"window": (100, 350)}, "0 is clean and 1 is pure noise"),
        ({"window": (0.9, 0.5), "scheduler": SIT}, "low < high"),
        ({"window": 0.5}, "two noise levels"),
        ({"window": (0.1, 0.2), "gamma": 0.5}, "not both"),
        ({"sigmas": True}, "needs scheduler="),
        ({"features": "clean"}, "needs scheduler="),
        ({"scheduler": BETAS, "num_train_timesteps": 100}, "the scheduler has 1000"),
        ({"scheduler": ScoreSdeVeScheduler()}, "ScoreSdeVeScheduler is not supported"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        IsometryLoss(Timed(), **{"features": None} | options)
