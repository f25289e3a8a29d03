"""A diverged state is never exported, and never displaces a healthy checkpoint."""

import pytest
import torch

from isofast.cli import main
from isofast.io.runs import checkpoints, read_header
from isofast.io.weights import write_checkpoint
from isofast.training._update import Update
from tests.training.support import assert_same_run, command, latest, saved_steps

EXPORT = "unet/diffusion_pytorch_model.safetensors"


def resume(run, flags=""):
    return main(["train", "--resume", "--output", str(run), *flags.split()])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--lr 1e9", "--lr 1e9 --checkpoint-every 1", "--lr 100 --steps 3"])
def test_the_healthy_checkpoint_and_export_outlive_a_divergence(files, tmp_path, capsys, flags):
    run = files["output"]
    assert command(**files, steps=2, checkpoint_every=2, keep_checkpoints=1) == 0
    exported = (run / EXPORT).read_bytes()
    assert resume(run, f"--steps 30 --allow-changes {flags}") == 1
    assert saved_steps(run) == [2] and (run / EXPORT).read_bytes() == exported
    assert f"last healthy checkpoint is {checkpoints(run)[0]}" in capsys.readouterr().err

    assert resume(run, "--steps 4 --lr 1e-4") == 0
    assert latest(run)["applied"] == 4
    assert resume(run, "--steps 5 --lr 1e-5") == 1  # binding again


@pytest.mark.slow
def test_weights_that_run_but_give_no_gradient_are_rolled_back(files, tmp_path, monkeypatch):
    update, options = Update.prepare, {"steps": 20, "checkpoint_every": 2, "keep_checkpoints": 1}

    def spoilt(self, complete):
        if self.applied == 4:
            next(iter(self.parameters.values())).grad.fill_(torch.nan)
        return update(self, complete)

    with monkeypatch.context() as patch:
        patch.setattr(Update, "prepare", spoilt)
        assert command(**files, **options) == 1
    assert saved_steps(files["output"]) == [2]
    assert resume(files["output"], "--steps 5") == 0
    assert command(**files | {"output": tmp_path / "unbroken"}, steps=5) == 0
    assert_same_run(files["output"], tmp_path / "unbroken")


@pytest.mark.parametrize("steps", [1, 8])
def test_a_short_diverged_run_exports_nothing_and_may_be_retried(files, steps):
    assert command(**files, steps=steps, lr=1e9) == 1
    assert not saved_steps(files["output"]) and not (files["output"] / EXPORT).exists()
    assert command(**files, steps=1) == 0


def test_a_diverged_checkpoint_is_not_exported(files, capsys):
    run = files["output"]
    assert command(**files, steps=1) == 0
    exported, (path,) = (run / EXPORT).read_bytes(), checkpoints(run)
    state = {name: value * (10**9 if name.startswith("ema.") else 1) for name, value in latest(run).items()}
    write_checkpoint(path, state, step=1, settings=read_header(path).settings)
    assert resume(run) == 1
    assert "has diverged: the averaged weights" in capsys.readouterr().err
    assert (run / EXPORT).read_bytes() == exported
