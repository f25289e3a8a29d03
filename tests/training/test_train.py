"""Whole runs, from Python and from the command line."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline
from PIL import Image

import isofast
from isofast.cli import main
from isofast.diffusion import Model
from isofast.training import TrainConfig, demo, train
from tests.metrics_support import random_alexnet
from tests.models import ADM, small_model, write_adm, write_ldm
from tests.support import relative_error, small_unet, tiny_unet
from tests.training.support import IMAGES, command, config, latest, logs, saved_steps, weights

pytestmark = pytest.mark.slow


def test_the_command_leaves_logs_samples_options_and_checkpoints(files, capsys):
    run = files["output"]
    assert command(**files, steps=6, log_every=2, sample_every=4, ratio_every=3, checkpoint_every=2) == 0
    assert "6/6" in capsys.readouterr().err
    logged = logs(run)
    for tag in ("loss/denoising", "loss/regularizer", "trace/R", "trace/R_squared", "images_per_second"):
        assert list(logged[tag]) == [2, 4, 6]
        assert min(logged[tag].values()) > 0
    assert list(logged["gradient/ratio"]) == [1, 4]
    assert [Image.open(path).mode for path in run.glob("samples/*.png")] == ["RGB", "RGB"]
    assert saved_steps(run) == [4, 6]
    saved = TrainConfig(**json.loads((run / "train_config.json").read_text())["options"])
    assert (saved.steps, saved.lr, saved.gamma, saved.data) == (6, 1e-3, 0.5, str(files["data"]))
    exported = isofast.load(run, "cpu").unet.state_dict()
    assert all(torch.equal(value, latest(run)[f"ema.{name}"]) for name, value in exported.items())


@pytest.mark.parametrize("family", ["ddpm", "vq", "kl", "adm"])
def test_stock_diffusers_draws_the_same_images_from_the_output(files, tmp_path, family):
    model = None
    if family == "adm":
        model, files["model"] = isofast.load(write_adm(tmp_path / "adm.pt"), "cpu", **ADM), None
    elif family != "ddpm":
        files["model"] = write_ldm(tmp_path / family, family)
    trained = train(config(**files, steps=2), model=model)
    assert latest(files["output"])["applied"] == 2

    pipeline = DiffusionPipeline.from_pretrained(files["output"])
    how = {"use_clipped_model_output": True} if family == "adm" else {}
    theirs = pipeline(
        2, torch.Generator().manual_seed(1), eta=0.0, num_inference_steps=4, output_type="np", **how
    ).images
    latents = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    ours = (isofast.sample(trained, latents, steps=4).permute(0, 2, 3, 1) + 1) / 2
    assert relative_error(ours, torch.from_numpy(theirs)) < 1e-3


def test_an_ldm_trains_on_scaled_latents():
    ldm, images = small_model("kl"), IMAGES.repeat(1, 1, 2, 2)
    with torch.no_grad():
        latents = 0.5 * ldm.autoencoder.encode(images).latent_dist.mean
    ours = train(config(flip=False), model=ldm, data=images)
    plain = train(config(flip=False), model=Model(ldm.unet, ldm.scheduler), data=latents)
    assert relative_error(*([w for w in weights(m) if w.ndim > 1] for m in (ours, plain))) < 1e-5


def test_from_python_nothing_of_the_callers_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, state = small_model(), torch.get_rng_state()
    from_tensor = train(config(), model=model, data=IMAGES)
    with torch.no_grad():
        from_pairs = train(
            config(), model=model, data=torch.utils.data.TensorDataset(IMAGES, torch.arange(7))
        )
    assert relative_error(weights(from_tensor), weights(from_pairs)) == 0
    assert relative_error(weights(model), weights(small_model())) == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert not list(tmp_path.iterdir())
    assert all(w.is_contiguous() and w.requires_grad for w in weights(from_tensor))


def test_a_short_run_exports_what_it_learned():
    average, last = (
        weights(train(config(steps=10, ema=e), model=small_model(), data=IMAGES)) for e in (0.9999, 0)
    )
    assert 0 < relative_error(average, last) < 0.2 * relative_error(weights(small_model()), last)


def test_one_channel_from_scratch_for_a_number_of_epochs(files, tmp_path):
    architecture = small_unet(in_channels=1, out_channels=1, sample_size=(8, 12)).config
    files["model"] = tmp_path / "unet.json"
    files["model"].write_text(json.dumps(architecture), encoding="utf-8-sig")
    changes = {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"}
    train(config(**files, **changes, steps=None, epochs=2, batch_size=3, sample_every=100))
    model = isofast.load(files["output"])
    assert (model.image_shape, saved_steps(files["output"])) == ((1, 8, 12), [5])
    assert changes.items() <= model.scheduler.config.items()


def test_from_scratch_draws_weights_by_the_seed():
    def drawn(seed):
        return weights(
            train(config(steps=1, lr=0, seed=seed, from_scratch=True), model=small_model(), data=IMAGES)
        )

    first = drawn(1)
    assert relative_error(first, drawn(1)) == 0
    assert min(relative_error(first, drawn(2)), relative_error(first, weights(small_model()))) > 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_out_chanels": [8]}, "does not know: block_out_chanels"),
        ({"sample_size": None}, "must give the sample_size"),
        ({"sample_size": 7}, "runs at its sample_size"),
        ({"norm_num_groups": 5}, "divisible"),
        ({"norm_eps": torch.inf}, "holds Infinity"),
        ({"in_channels": 1}, "check out_channels"),
        ({"add_attention": "false"}, "add_attention must not be in quotes"),
        ({"_class_name": "VQModel"}, "config of a VQModel"),
    ],
)
def test_a_bad_unet_config_is_refused(tmp_path, change, message):
    (tmp_path / "unet.json").write_text(json.dumps({**small_unet().config, **change}))
    with pytest.raises(ValueError, match=f"unet.json.*{message}"):
        train(config(model=tmp_path / "unet.json"), data=IMAGES)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IMAGES * 255, r"must be in \[-1, 1\]"),
        (IMAGES * torch.nan, r"must be in \[-1, 1\]"),
        (IMAGES[:, :1], r"needs images of shape \(3, 8, 8\)"),
        (IMAGES[:0], "must not be empty"),
        ([Image.new("RGB", (8, 8))], "float tensors"),
        (None, "give the data once"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        train(config(), model=small_model(), data=data)


@pytest.mark.parametrize(("name", "value"), [("gamma", 1.5), ("lr", "nan"), ("lr", "inf"), ("batch_size", 0)])
def test_a_bad_option_is_named_before_anything_is_written(files, capsys, name, value):
    assert command(**files, **{name: value}) == 1
    assert f"{name} must be" in capsys.readouterr().err
    assert not files["output"].exists()


def test_repeated_non_finite_steps_stop_the_run_and_reach_no_file(tmp_path):
    class Spoils(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index) * (1 if self.reads <= 7 else 1e30)

    options = config(output=tmp_path, steps=100, log_every=5, checkpoint_every=2, prediction_type="sample")
    with pytest.raises(FloatingPointError, match="11 steps in a row.*denoising loss was not finite"):
        train(options, model=small_model(), data=Spoils(IMAGES))
    saved = latest(tmp_path)
    assert saved["applied"] == 2
    assert all(value.isfinite().all() for value in saved.values())
    assert not (tmp_path / "model_index.json").exists()


def test_a_short_run_that_never_applies_a_step_fails():
    model = small_model()
    model.unet.conv_in.weight.data *= 1e38
    with pytest.raises(FloatingPointError, match="2 steps in a row"):
        train(config(steps=2), model=model, data=IMAGES)


def test_help_does_not_import_torch():
    script = """
import contextlib, sys
from isofast.cli import main
for name in ("train", "demo"):
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "torch" not in sys.modules
"""
    assert "--lambda-iso" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_demo_twice(files, pipeline_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recipe = dataclasses.replace(demo.RECIPE, own_samples=2, lambda_iso=100, lr=1e-3)
    for name, value in {"RECIPE": recipe, "PAIRS": 3, "FRAMES": 3, "STEPS": 2}.items():
        monkeypatch.setattr(demo, name, value)
    flags = ["--model", str(files["model"]), "--steps", "2", "--lpips-weights", str(random_alexnet(tmp_path))]
    for _ in range(2):
        assert main(["demo", *flags]) == 0
    first, second = (
        json.loads((tmp_path / name / "results.json").read_text())
        for name in ("isofast-demo", "isofast-demo-2")
    )
    assert first == second and [*first["models"]] == ["base", "no regulariser", "isofast"]
    printed = capsys.readouterr().out
    assert first["verdicts"]["isofast"][0] in printed and "isofast train --model" in printed
    saved = isofast.load("isofast-demo/model")
    frames = isofast.interpolate(saved, *isofast.diffusion.noise(saved, 6).chunk(2), 3, steps=2)
    contrast = first["models"]["isofast"]["contrast"]["value"]
    assert float(isofast.metrics.frame_smoothness(frames, False)["contrast"]) == pytest.approx(
        contrast, rel=1e-4
    )
    assert contrast != first["models"]["no regulariser"]["contrast"]["value"]
    assert Image.open(tmp_path / "isofast-demo" / "interpolation.gif").n_frames == 4
    assert main(["demo", "--output", "isofast-demo"]) == 1
    assert main(["demo", *flags, "--model", str(pipeline_folder("classes"))]) == 0
    assert isofast.load("isofast-demo-3/model").labels.names == ("cat", "dog", "fox")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_the_gpu_a_resumed_run_follows_an_unbroken_one(tmp_path, precision):
    def run(steps, **options):
        options = config(
            steps=steps, precision=precision, workers=2, ratio_every=8, sample_every=8, **options
        )
        return weights(train(options, model=Model(tiny_unet(), DDIMScheduler()), data=IMAGES))

    unbroken = run(24)
    run(12, output=tmp_path)
    distance = relative_error(tiny_unet().parameters(), unbroken)
    assert relative_error(run(24, output=tmp_path, resume=True), unbroken) < 0.25 * distance
