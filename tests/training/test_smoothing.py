"""The loss on the predicted clean image, its window, and training without data."""

import dataclasses
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isofast
from isofast.cli import main
from isofast.diffusion import Model
from isofast.io import runs
from isofast.pictures import to_pil
from isofast.training import TrainConfig, saved_options, train
from isofast.training._objective import Objective
from isofast.training._random import Stream, rng
from isofast.training._step import Trainer
from tests.metrics_support import random_alexnet
from tests.models import small_model, write_ddpm
from tests.pipelines import small_pipeline
from tests.support import flat, relative_error
from tests.training.support import IMAGES, assert_same_run, batches_of, command, config, flags, logs, weights

pytestmark = pytest.mark.slow


@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 12), st.integers(0, 50))
def test_the_span_of_a_pass_holds_the_samples_in_the_window(low, width, batch_size, step):
    high = min(10, low + width)
    options = config(window=(low / 10, high / 10), batch_size=batch_size)
    rows = batches_of(IMAGES, options)[step].timesteps
    [(start, stop)] = Objective(MODEL, options, None).spans(rows)
    assert [*range(start, stop)] == [i for i, t in enumerate(rows[0]) if 100 * low <= t < 100 * high]


MODEL = small_model()


def test_the_regulariser_noises_its_samples_anew_at_one_timestep_of_the_window():
    options = config(features="clean", window=(0.2, 0.3), batch_size=4, max_samples=3, lift=1)
    trainer, batches = Trainer(small_model(), options), batches_of(IMAGES, options)
    drawn = {int(batches[step].shared) for step in range(20)}
    assert len(drawn) > 10 and 200 <= min(drawn) <= max(drawn) < 300

    batch, model = batches[0], small_model()
    model.unet.load_state_dict(trainer.unet.state_dict())
    samples, t = trainer._samples(0, batch).of_pass(0), batch.shared.expand(3)
    x, signal = (
        model.scheduler.add_noise(samples.clean[:3], samples.noise[:3], t),
        model.scheduler.alphas_cumprod[t[0]],
    )
    loss = isofast.IsometryLoss(
        model.unet,
        0,
        features=lambda unet, x, t: (x - (1 - signal).sqrt() * unet(x, t).sample) / signal.sqrt(),
    )
    expected = loss(x, t, generator=trainer.probes).detach()
    assert relative_error(trainer.step(0, batch, 0.0)[1], expected) < 1e-4


def test_the_frozen_target_holds_a_model_where_the_drawn_noise_moves_it():
    model, moved = small_model(), {}
    for target in ("drawn", "frozen"):
        trainer = Trainer(small_model(), options := config(target=target, regularizer="none"))
        moved[target] = trainer.step(0, batches_of(IMAGES, options)[0], 0.0)[-1]
    assert moved["frozen"] < 1e-3 * moved["drawn"]

    trainer.unet.conv_out.bias.data += 0.1
    batch = batches_of(IMAGES, options)[1]
    weight = (1 / model.scheduler.alphas_cumprod[batch.timesteps]).clamp(max=300)
    assert relative_error(trainer.step(1, batch, 0.0)[0], 0.01 * weight.mean()) < 1e-3


def test_a_run_without_data_resumes_exactly_and_lowers_its_ratio(tmp_path):
    options = {"model": write_ddpm(tmp_path / "base"), "data": "self", "own_samples": 4, "features": "clean"}
    options |= {"lambda_iso": 1000, "ratio_every": 100}
    assert command(**options, output=tmp_path / "whole", steps=6) == 0
    assert command(**options, output=tmp_path / "parts", steps=3) == 0
    assert command(**options, output=tmp_path / "parts", steps=6, resume=True) == 0
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert "gamma" not in saved_options(tmp_path / "whole") and logs(tmp_path / "whole")["gradient/ratio"]

    def ratio(name):
        model = isofast.load(name)
        loss = isofast.IsometryLoss(model.unet, 0, num_probes=4, features="clean", scheduler=model.scheduler)
        with torch.no_grad():
            return loss(isofast.diffusion.noise(model, 8), 300, generator=torch.Generator().manual_seed(0))

    assert ratio(tmp_path / "whole") < 0.99 * ratio(options["model"])


def test_a_text_model_trains_a_lora_on_its_own_samples(pipeline_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("a fox\n\nsnow\n")
    options = config(
        model=pipeline_folder("sd3"),
        data="self",
        own_samples=2,
        prompts=tmp_path / "prompts.txt",
        guidance=2,
        lora_rank=2,
        features="clean",
        steps=2,
    )
    tuned = train(options)
    ups = [value for name, value in tuned.unet.named_parameters() if "lora_B" in name]
    assert ups and all(value.any() for value in ups)


def test_smooth_diffusions_penalty_takes_every_timestep_and_keeps_its_mean():
    options = config(regularizer="step-variation")
    trainer = Trainer(small_model(), options)
    assert (
        trainer.objective.window == range(1000) and TrainConfig(regularizer="step-variation").lambda_iso == 1
    )
    assert (
        trainer.step(0, batches_of(IMAGES, options)[0], 0.0)[1]
        > 0
        < trainer.state()["regularizer.running_mean"]
    )
    changed = train(dataclasses.replace(options, steps=1), model=MODEL, data=IMAGES)
    assert (
        relative_error(
            weights(changed), weights(train(config(regularizer="none", steps=1), model=MODEL, data=IMAGES))
        )
        > 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (0.4, 0.2)}, "lower number"),
        ({"window": (0.1, 0.2), "gamma": 0.5}, "not both"),
        ({"window": (0.1001, 0.1002)}, "holds none"),
        ({"features": "nowhere"}, "nowhere"),
        ({"target": "frozen", "from_scratch": True}, "trained weights"),
        ({"lora_rank": 2, "from_scratch": True}, "trained weights"),
        ({"condition_dropout": 0.1}, "unconditional"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(config(**options), model=MODEL, data=IMAGES)


def test_a_run_logs_what_eval_would_and_is_not_changed_by_it(tmp_path, capsys):
    for i, image in enumerate(IMAGES[:3]):
        to_pil(image).save(tmp_path / f"{i}.png")
    options = {"eval_every": 2, "eval_paths": 2, "lpips_weights": random_alexnet(tmp_path), "progress": True}
    run, plain = tmp_path / "run", train(config(), model=MODEL, data=IMAGES)
    tuned = train(config(**options, output=run, held_out=tmp_path, ratio_every=9), model=MODEL, data=IMAGES)
    assert relative_error(weights(tuned), weights(plain)) == 0
    logged, said = logs(run), capsys.readouterr().err
    assert [*logged["held_out/largest step"]] == [0, 2, 4]
    assert "Step 4, against the starting model. Smoothness" in said and "gradient ratio=" in said
    images = IMAGES[rng(0, Stream.PATHS).permutation(3).tolist()]
    for step, model in ((0, MODEL), (4, tuned)):
        expected = float(isofast.metrics.denoising_loss(model, images))
        assert logged["held_out/denoising loss"][step] == pytest.approx(expected, rel=1e-4)


def test_without_images_or_a_network_a_run_is_judged_in_pixels_on_its_own_samples(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("isofast.metrics.VGG16", str(tmp_path / "absent.safetensors"))
    monkeypatch.setattr("isofast.training._judge.HELD_OUT", 2)
    options = config(eval_every=1, eval_paths=2, steps=1, lora_rank=1, output=tmp_path / "run")
    train(options, model=Model.from_pipeline(small_pipeline("classes")).given(label=1), data=IMAGES)
    assert {"held_out/ISTD", "held_out/denoising loss"} <= logs(tmp_path / "run").keys()
    assert "in pixels alone" in capsys.readouterr().err


def test_a_sweep_trains_a_control_and_each_weight_and_goes_on_when_resumed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("isofast.training._judge.HELD_OUT", 2)
    options = {
        "model": write_ddpm(tmp_path / "base"),
        "data": "self",
        "own_samples": 2,
        "steps": 2,
        "features": "clean",
    }
    given = flags(
        **options, output=(output := tmp_path / "sweep"), eval_paths=2, lpips_weights=random_alexnet(tmp_path)
    )
    sweep = ["sweep", *(flag for flag in given if "lambda" not in flag), "--lambdas", "10"]
    assert main(sweep) == 0 and main(sweep) == 1
    assert main(["sweep", "--output", str(output), "--resume", "--lambdas", "0.5"]) == 0
    results = json.loads((output / "results.json").read_text())
    assert [*results["models"]] == ["no regulariser", "λ = 0.5", "λ = 10.0", "starting model"]
    assert results["verdicts"]["λ = 0.5"][1] in capsys.readouterr().out and (output / "sweep.png").exists()
    assert results["models"]["λ = 0.5"]["energy"]["settings"]["paths"] == 2
    assert "denoising loss on the starting model's own samples" in results["verdicts"]["λ = 0.5"][1]
    for name, weight in (("none", 0), ("lambda-10.0", 10)):
        assert (
            relative_error(
                weights(isofast.load(output / name)), weights(train(config(**options, lambda_iso=weight)))
            )
            == 0
        )


def test_the_default_regularises_about_eight_samples_however_a_step_is_cut():
    strides = [TrainConfig(batch_size=size, accumulation=32 // size).every_pass for size in (32, 16, 8, 1)]
    assert strides == [1, 2, 2, 2] and TrainConfig(accumulation=4).every_pass == 4
    assert TrainConfig(accumulation=4, max_samples=8).every_pass == 1


def test_passes_that_take_turns_have_on_average_the_gradient_of_all():
    def gradient(index, every_pass):
        options = config(accumulation=2, every_pass=every_pass, clip_norm=0, beta1=0, lambda_iso=100)
        trainer, batch = Trainer(small_model(), options), batches_of(IMAGES, options)[0]
        call, probes = trainer.regularizer.with_output, torch.ones(1, 2, 191)
        trainer.regularizer.with_output = lambda *args, active, generator: call(
            *args, active=active, probes=probes
        )
        penalty = trainer._step(trainer._samples(0, batch), trainer._turns(index, batch, True), True)[1]
        return flat(
            [penalty[None], *(v for name, v in trainer.state().items() if name.startswith("adam.exp_avg."))]
        )

    first, second = gradient(0, 2), gradient(1, 2)
    assert relative_error((first + second) / 2, gradient(0, 1)) < 1e-4 < relative_error(first, second)


def test_a_run_from_before_passes_took_turns_keeps_regularising_all():
    assert (
        TrainConfig(accumulation=4).as_begun(runs.PREDATING | {"max_samples": 8, "every": 4}).every_pass == 1
    )
