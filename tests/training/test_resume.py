"""Kills, signals and bad files cost no finished training, and a run is never overwritten."""

import dataclasses
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from diffusers import DDIMScheduler
from safetensors import safe_open
from safetensors.torch import save_file

import isofast.io.weights
from isofast.cli import main
from isofast.diffusion import Model
from isofast.training import _output, train
from isofast.training._step import Trainer
from tests.models import small_model, write_adm, write_ldm
from tests.support import relative_error, small_unet
from tests.training.support import (
    IMAGES,
    assert_same_run,
    command,
    config,
    in_processes,
    latest,
    logs,
    saved_steps,
    weights,
)

pytestmark = pytest.mark.slow

# With the dropout of the `files` model, this uses every kind of state there is.
FULL = {
    "steps": 6,
    "accumulation": 2,
    "lr_schedule": "cosine",
    "regularizer": "path-length",
    "checkpoint_every": 2,
}


def train_until(options, moment, count, number):
    """In a process group of its own: train, and signal the whole group at the `count`th such `moment`."""
    os.setpgid(0, 0)
    owner, name = {
        "step": (Trainer, "_losses"),
        "write": (isofast.io.weights, "save_file"),
        "rename": (os, "replace"),
    }[moment]
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*args, **kwargs):
        if next(calls) == count:
            if moment == "write":
                args[1].write_bytes(b"half a checkpoint")
            os.killpg(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(owner, name, interrupted)
    return command(**options)


@pytest.fixture
def unbroken(files, tmp_path):
    assert command(**files | FULL | {"output": tmp_path / "unbroken"}) == 0
    return tmp_path / "unbroken"


def test_kills_in_a_step_a_save_and_the_export(files, unbroken):
    run, options = (
        files["output"],
        files | FULL | {"resume": True, "workers": 2, "log_every": 1, "ratio_every": 2},
    )
    # A launch's first rename is of its options. The export makes four.
    kills = [("rename", 1, []), ("step", 3, []), ("write", 2, [2]), ("rename", 2, [2]), ("rename", 5, [4, 6])]
    for moment, count, saved in [*kills, ("rename", 4, [4, 6])]:
        assert in_processes((train_until, options, moment, count, signal.SIGKILL)) == [-signal.SIGKILL]
        assert saved_steps(run) == saved
        assert not (run / "model_index.json").exists()
    assert main(["train", "--resume", "--output", str(run)]) == 0
    assert_same_run(run, unbroken)
    assert [path.name for path in run.glob(".*")] == [".lock"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_step_and_saves_it(files, unbroken, number):
    options = files | FULL | {"workers": 1, "log_every": 1}
    assert in_processes((train_until, options, "step", 5, number)) == [128 + number]
    assert saved_steps(files["output"]) == [2, 3]
    assert command(**options, resume=True) == 0
    assert_same_run(files["output"], unbroken)
    assert list(logs(files["output"])["loss/denoising"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_more_steps_continue_a_finished_run(files, tmp_path, precision):
    assert command(**files | {"output": tmp_path / "unbroken"}, steps=5, precision=precision) == 0
    assert command(**files, steps=2, precision=precision, sample_every=2, ratio_every=1) == 0
    assert main(["train", "--resume", "--output", str(files["output"]), "--steps=5", "--sample-every=0"]) == 0
    assert_same_run(files["output"], tmp_path / "unbroken")


def test_a_corrupt_image_is_named_once_and_passed_over(files, capsys):
    (files["data"] / "3.png").write_bytes(b"damaged")
    assert command(**files, steps=2, batch_size=7, workers=1) == 0
    assert capsys.readouterr().err.count(f"cannot read the image {files['data'] / '3.png'}") == 1
    assert latest(files["output"])["applied"] == 2


def test_when_the_data_vanishes_the_run_saves_and_stops(files, unbroken, monkeypatch, capsys):
    away, step = files["data"].with_name("away"), Trainer.step

    def unplug(trainer, index, *args):
        if index == 2:
            files["data"].rename(away)
        return step(trainer, index, *args)

    monkeypatch.setattr(Trainer, "step", unplug)
    assert command(**files, **FULL) == 1
    assert "7 images in a row are unreadable" in capsys.readouterr().err
    assert saved_steps(files["output"])[-1] == 3
    assert command(**files | {"data": away}, **FULL, resume=True) == 0
    assert_same_run(files["output"], unbroken)


def test_faults_in_a_callers_data_set(tmp_path, capsys):
    images = [*IMAGES[:6], IMAGES[6] / 0]
    train(config(batch_size=7, steps=1, output=tmp_path), model=small_model(), data=images)
    assert "the image 6 holds NaN or infinity" in capsys.readouterr().err

    class Breaks(list):
        def __getitem__(self, index):
            images.pop()
            return super().__getitem__(index)

    with pytest.raises(IndexError, match="pop from empty"):
        train(config(steps=9, output=tmp_path / "next"), model=small_model(), data=Breaks(IMAGES))
    assert saved_steps(tmp_path / "next") == [3]


def train_elsewhere(options):
    return command(**options)


def test_nothing_is_overwritten_or_changed_by_accident(files, tmp_path, capsys):
    def refused(message, **changes):
        before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        assert command(**files | changes) == 1
        assert message in capsys.readouterr().err
        assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    run = files["output"]
    assert command(**files, checkpoint_every=2) == 0
    refused("add --resume")
    refused("holds no run", output=files["model"])
    refused("holds no run", output=files["data"], resume=True)
    refused("already at step 4", resume=True, steps=3)
    refused("lr from 0.001 to 0.5; clip_norm from 1.0 to 0.0", resume=True, lr=0.5, clip_norm=0)
    (files["data"] / "0.png").unlink()
    refused("dataset from 7 images", resume=True)

    changed = files | {"resume": True, "allow_changes": True, "steps": 5, "regularizer": "path-length"}
    with _output.Output(config(**changed), {}).claim():
        assert in_processes((train_elsewhere, changed)) == [1]
    assert command(**changed) == 0
    assert saved_steps(run) == [4, 5]

    newest = _output.checkpoints(run)[-1]
    with safe_open(newest, "pt") as file:
        metadata = file.metadata() | {"format": "2"}
    save_file({name: value.clone() for name, value in latest(run).items()}, newest, metadata)
    refused("has checkpoint format 2", resume=True)
    newest.write_bytes(newest.read_bytes()[:-100])
    refused(f"{newest} is damaged", resume=True)
    shutil.rmtree(run / "checkpoints")
    refused("no checkpoint", resume=True)
    assert isofast.load(run).latent_shape == (3, 8, 8)


def test_paths_may_be_spelt_differently(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command(model="ddpm", data="images", output="images/run", steps=1, sample_every=1) == 0
    assert list(tmp_path.glob("images/run/samples/*.png"))  # which must not count as data
    assert command(model="./ddpm/", data="images/", output="images/run", steps=2, resume=True) == 0
    monkeypatch.chdir("images")
    assert main(["train", "--resume", "--output=run", "--steps=3"]) == 0
    assert command(model="../ddpm", data=".", output="run", resume=True) == 0
    assert main(["train", "--resume", "--output=rum"]) == 1
    assert "rum holds no run" in capsys.readouterr().err


def test_the_options_of_load_are_used_and_binding(files, tmp_path, capsys):
    adm = files | {"model": write_adm(tmp_path / "adm.pt"), "image_size": 8, "num_heads": 1, "steps": 1}
    assert command(**adm, noise_schedule="cosine") == 0
    assert isofast.load(adm["output"]).scheduler.config.beta_schedule == "squaredcos_cap_v2"
    assert command(**adm, noise_schedule="linear", resume=True) == 1
    assert "noise_schedule from cosine to linear" in capsys.readouterr().err
    ldm = files | {"model": write_ldm(tmp_path / "ldm"), "output": tmp_path / "second"}
    assert command(**ldm, latent_scale=0.7, steps=1) == 0
    assert isofast.load(ldm["output"]).latent_scale == 0.7


def test_each_regulariser_has_its_own_default_weight():
    assert dataclasses.replace(isofast.TrainConfig(), regularizer="path-length").lambda_iso == 1e-6
    assert (
        dataclasses.replace(config(regularizer="none", lambda_iso=None), regularizer="isometry").lambda_iso
        == 0.01
    )
    assert dataclasses.replace(config(lambda_iso=0.01), regularizer="path-length").lambda_iso == 0.01
    assert config(regularizer="path-length", lambda_iso=None).lambda_iso == 1e-6
    assert config(lambda_iso=None).lambda_iso > 1e-6
    assert config(regularizer="path-length", lambda_iso=0).lambda_iso == 0


def smallest_run(steps, **options):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = small_unet(
        block_out_channels=(4,), norm_num_groups=1, add_attention=False, time_embedding_dim=4, **blocks
    )
    return train(config(steps=steps, **options), model=Model(unet, DDIMScheduler()), data=IMAGES)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The file is the checkpoint of `smallest_run(2)`. If this fails, users' runs no longer resume."""
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "train_config.json").write_text("{}")
    shutil.copy(
        Path(__file__).with_name("format1.safetensors"), tmp_path / "checkpoints/step-000000002.safetensors"
    )
    resumed, unbroken = weights(smallest_run(4, output=tmp_path, resume=True)), weights(smallest_run(4))
    assert relative_error(resumed, unbroken) < 0.02 * relative_error(weights(smallest_run(2)), unbroken)
