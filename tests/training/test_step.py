"""The trainer's step against a loop on stock PyTorch and diffusers."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.models.attention_processor import Attention, AttnProcessor

from isofast.diffusion import Model
from isofast.training import TrainConfig, train
from isofast.training._batches import Batch
from isofast.training._random import Stream, torch_seed
from isofast.training._step import Trainer
from tests.models import small_model
from tests.support import flat, relative_error, small_unet, tiny_unet
from tests.training.support import IMAGES, batches_of, config, weights


def stock_regularizer(unet, x, t, probes):
    """The ratio by double backward, with the paper's chart and metric written out."""
    features = []
    radius = x.flatten(1).norm(dim=1, keepdim=True)
    z = (radius * x.flatten(1)[:, :-1] / (radius - x.flatten(1)[:, -1:])).requires_grad_()
    square = z.square().sum(1, keepdim=True)
    point = torch.cat([2 * radius**2 * z, radius * (square - radius**2)], 1) / (square + radius**2)
    metric = (4 * radius**4 / (square + radius**2) ** 2).detach()
    with unet.mid_block.register_forward_hook(lambda _m, _x, h: features.append(h)):
        unet(point.view_as(x), t)
    dummy = torch.zeros_like(features[0], requires_grad=True)
    (pulled,) = torch.autograd.grad(features[0], z, dummy, create_graph=True)
    (b,) = torch.autograd.grad(pulled, dummy, probes / metric.sqrt(), create_graph=True)
    (c,) = torch.autograd.grad(features[0], z, b, create_graph=True)
    return (c.square() / metric).sum(1).mean() / b.square().flatten(1).sum(1).mean() ** 2


class FixedProbes:
    """Gives the trainer's loss probes that the stock loop can use too."""

    def __init__(self, trainer):
        self.with_output, trainer.regularizer.with_output = trainer.regularizer.with_output, self
        self.used = []

    def __call__(self, x, t, active, generator):
        self.used.append(torch.randn(1, len(x), x[0].numel() - 1, generator=generator))
        return self.with_output(x, t, active=active, probes=self.used[-1])


def both_loops(options, **schedule):
    """Loss curves and final averaged weights: the trainer's, then the stock loop's."""
    trainer, unet, scheduler = (
        Trainer(small_model(**schedule), options),
        small_unet(),
        DDPMScheduler(**schedule),
    )
    for module in unet.modules():
        if isinstance(module, Attention):
            module.set_processor(AttnProcessor())  # fused SDPA has no double backward
    optimizer = torch.optim.AdamW(
        unet.parameters(), options.lr, (0.95, 0.999), weight_decay=options.weight_decay
    )
    average = [p.detach().clone() for p in unet.parameters()]
    batches, probes = batches_of(IMAGES, options), FixedProbes(trainer)
    ours, theirs = [], []
    for step in range(options.steps):
        batch = batches[step]
        ours.append(trainer.step(step, batch, options.lr)[:2])
        generator = torch.Generator().manual_seed(torch_seed(options.seed, Stream.NOISE, step))
        noises, losses = torch.randn(batch.images.shape, generator=generator), []
        for clean, noise, t in zip(batch.images, noises, batch.timesteps, strict=True):
            x, active = scheduler.add_noise(clean, noise, t), t >= 500
            targets = {
                "epsilon": noise,
                "sample": clean,
                "v_prediction": scheduler.get_velocity(clean, noise, t),
            }
            denoising = F.mse_loss(unet(x, t).sample, targets[scheduler.config.prediction_type])
            penalty = stock_regularizer(unet, x[active], t[active], probes.used.pop(0)[0, active])
            losses.append(torch.stack([denoising, penalty * active.float().mean()]))
        mean = torch.stack(losses).mean(0)
        (mean[0] + options.lambda_iso * mean[1]).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), options.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        for old, new in zip(average, unet.parameters(), strict=True):
            old.lerp_(new.detach(), 1 - min(options.ema, step / (step + 9)))
        theirs.append(mean.detach())
    return (torch.stack(ours), weights(trainer.averaged())), (torch.stack(theirs), average)


def change_error(actual, expected):
    """The error of what training did to the weights.

    Biases are left out: some have a gradient of zero but for rounding, which Adam turns into full steps.
    """
    changes = [
        [w - first for w, first in zip(side, small_unet().parameters(), strict=True) if w.ndim > 1]
        for side in (actual, expected)
    ]
    return relative_error(*changes)


@pytest.mark.slow
def test_two_hundred_steps_follow_the_loss_curves_of_stock_autograd():
    (curves, ours), (stock_curves, theirs) = both_loops(config(steps=200, batch_size=4, lr=5e-4))
    assert (curves / stock_curves - 1).abs().max() < 1e-3
    assert change_error(ours, theirs) < 1e-3
    assert (curves[-20:].mean(0) < 0.7 * curves[:20].mean(0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("prediction_type", ["sample", "v_prediction"])
def test_targets_accumulation_clipping_decay_and_average(prediction_type):
    options = config(steps=5, batch_size=3, accumulation=2, clip_norm=0.5, weight_decay=0.3, ema=0.2)
    (curves, ours), (stock_curves, theirs) = both_loops(options, prediction_type=prediction_type)
    assert relative_error(curves, stock_curves) < 1e-4
    assert change_error(ours, theirs) < 1e-3


def first_moments(trainer):
    return [value for name, value in trainer.state().items() if name.startswith("adam.exp_avg.")]


def step_gradient(index, **changes):
    options = config(clip_norm=0, beta1=0, batch_size=8, **changes)
    trainer = Trainer(small_model(), options)
    trainer.step(index, batches_of(IMAGES, options)[index], 0.0)
    return first_moments(trainer)


def test_every_nth_step_counts_n_times():
    assert relative_error(step_gradient(3, every=3), step_gradient(3, every=1, lambda_iso=0.3)) < 1e-4
    assert relative_error(step_gradient(4, every=3), step_gradient(4, regularizer="none")) < 1e-4
    assert relative_error(step_gradient(3, every=3), step_gradient(3, regularizer="none")) > 1e-2


def test_all_samples_alone_is_the_papers_recipe():
    paper = dataclasses.replace(TrainConfig(), max_samples="all")
    assert (TrainConfig().every, paper.every, dataclasses.replace(paper, max_samples=8).every) == (4, 1, 4)
    assert TrainConfig(max_samples="all", every=4).every == 4


def test_max_samples_changes_a_step_only_if_more_are_active():
    everything = step_gradient(0, max_samples="all")
    assert relative_error(step_gradient(0, max_samples=4), everything) < 1e-4
    assert relative_error(step_gradient(0, max_samples=1), everything) > 1e-2


@pytest.mark.slow
@pytest.mark.filterwarnings("error::isofast.regularizer.EagerWarning")
@pytest.mark.parametrize("max_samples", [2, "all"])
def test_a_compiled_step_is_the_eager_one(max_samples, monkeypatch):
    traces = []
    monkeypatch.setattr("isofast.regularizer._compiled.backend", lambda module, _: traces.append(1) or module)
    compiled, eager = (step_gradient(0, max_samples=max_samples, compile=on) for on in (True, False))
    assert traces and relative_error(compiled, eager) < 1e-4


def test_plain_steps_do_not_hide_that_every_regularized_one_fails(monkeypatch):
    monkeypatch.setattr("isofast.IsometryLoss.combine_means", lambda _, means: means.sum() * torch.nan)
    with pytest.raises(FloatingPointError, match="regularised steps in a row.*regulariser was not finite"):
        train(config(steps=12, every=4), model=small_model(), data=IMAGES)


@pytest.mark.slow
def test_ablations_see_the_same_images_noise_and_timesteps():
    ablations = [{"regularizer": "none"}, {"regularizer": "path-length"}, {"metric": "chart"}, {"gamma": 0}]
    curves = []
    for options in [config(**changes) for changes in [*ablations, {"num_probes": 2}]]:
        trainer, batches = Trainer(small_model(), options), batches_of(IMAGES, options)
        curves.append(torch.stack([trainer.step(i, batches[i], 0.0) for i in range(3)]))
    assert all(relative_error(curve[:, 0], curves[0][:, 0]) < 1e-5 for curve in curves)
    assert len({float(curve[0, 1]) for curve in curves[1:]}) == 4


@pytest.mark.parametrize("regularizer", ["isometry", "path-length"])
def test_a_non_finite_step_changes_nothing(regularizer):
    options = config(regularizer=regularizer, weight_decay=0.1)
    trainer, batches = Trainer(small_model(), options), batches_of(IMAGES, options)
    for step in range(2):
        trainer.step(step, batches[step], 1e-3)
    before = {name: value.clone() for name, value in trainer.state().items()}
    for value in (torch.nan, torch.inf):
        images = batches[2].images
        images[0, 1] = value  # not the active sample, so the regulariser sees nothing wrong
        assert not trainer.step(2, Batch(images, batches[2].timesteps), 1e-3)[-1].isfinite()
    torch.testing.assert_close(trainer.state(), before | {"failed_in_a_row": torch.tensor(2)}, rtol=0, atol=0)
    trainer.step(3, batches[3], 1e-3)
    assert (trainer.update.applied, trainer.update.failed_in_a_row) == (3, 0)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"precision": "bf16"}, 0.05), ({"precision": "fp16"}, 0.01), ({"gradient_checkpointing": True}, 1e-4)],
)
def test_cheaper_steps_have_the_same_losses_and_gradient(changes, tolerance):
    def first_step(options):
        trainer = Trainer(small_model(), options)
        trainer.update.scale.clamp_(max=1024)
        statistics = trainer.step(0, batches_of(IMAGES, options)[0], 1e-3)
        return statistics, first_moments(trainer)

    (statistics, gradient), (expected, exact) = first_step(config(**changes)), first_step(config())
    assert (statistics / expected - 1).abs().max() < 2 * tolerance
    assert relative_error(gradient, exact) < tolerance


def test_fp16_backs_off_without_failing_and_grows_again(monkeypatch):
    monkeypatch.setattr("isofast.training._update.GROWTH_INTERVAL", 2)
    options = config(precision="fp16", regularizer="none")
    trainer, batch = Trainer(small_model(), options), batches_of(IMAGES, options)[0]
    trainer.update.scale.fill_(2.0**22)
    scales = []
    while trainer.update.applied < 2 and len(scales) < 20:
        trainer.step(0, batch, 0.0)
        scales.append(float(trainer.update.scale))
        assert trainer.update.failed_in_a_row == 0
    assert scales[0] == 2.0**21
    assert scales[-1] == 2 * scales[-2] == 2 * scales[-3]


def test_the_gradient_ratio_is_that_of_separate_steps():
    def gradient(**changes):
        trainer = Trainer(small_model(), config(clip_norm=0, beta1=0, **changes))
        trainer.step(0, batch, 0.0)
        return flat(first_moments(trainer))

    batch = batches_of(IMAGES, config())[0]
    denoising = gradient(lambda_iso=0)
    expected = float((gradient() - denoising).norm() / denoising.norm())
    assert Trainer(small_model(), config()).gradient_ratio(0, batch) == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "graphs"),
    [
        ({}, 2),
        ({"regularizer": "path-length"}, 2),
        ({"max_samples": 1}, 1),
        ({"max_samples": 1, "every": 4}, 2),
    ],
    ids=str,
)
def test_graph_replay_follows_the_eager_step_and_never_waits(changes, graphs):
    def curves(cuda_graphs):
        options = config(batch_size=3, precision="fp32", cuda_graphs=cuda_graphs, **changes)
        trainer = Trainer(Model(tiny_unet().cuda(), DDIMScheduler()), options)
        batches = [batches_of(IMAGES, options)[step] for step in range(24)]
        batches = [Batch(batch.images.pin_memory(), batch.timesteps.pin_memory()) for batch in batches]
        rows = [trainer.step(step, batches[step], 1e-3 / (1 + step)) for step in range(16)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            rows += [trainer.step(step, batches[step], 1e-3 / (1 + step)) for step in range(16, 24)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not cuda_graphs or trainer._run.num_graphs == graphs
        return torch.stack(rows)[:, [0, 1, 4]]

    torch.testing.assert_close(curves(True), curves(False), rtol=1e-2, atol=0, equal_nan=True)
