"""A sweep replaces only its own files, and a failure in scoring discards no other work."""

import json
from unittest import mock

import pytest
import torch

import isofast
from isofast.cli import main
from isofast.training import _judge, sweep, train
from isofast.training._step import Trainer
from isofast.training._sweep_files import PLAN, RESULT_FILES, SweepFiles, read_plan
from tests.models import small_model, write_ddpm
from tests.support import relative_error
from tests.training.support import IMAGES, config, weights


@pytest.fixture(autouse=True)
def score_in_pixels(monkeypatch):
    monkeypatch.setattr(_judge, "perceptual_network", lambda *_: False)
    monkeypatch.setattr(_judge, "HELD_OUT", 2)


def write_results(directory, content, resume=True):
    with SweepFiles(directory, [0.1], resume).stage_results() as staging:
        for name in RESULT_FILES:
            (staging / name).write_text(content)


@pytest.mark.parametrize("name", [PLAN, *RESULT_FILES])
@pytest.mark.parametrize("has_sweep", [False, True])
@pytest.mark.parametrize("resume", [False, True])
def test_foreign_or_edited_file_is_not_replaced(tmp_path, name, has_sweep, resume):
    if has_sweep:
        write_results(tmp_path, "first")
    (tmp_path / name).write_text(content := '{"weights": [1, 2]}')
    with pytest.raises(FileExistsError, match="another --output"):
        write_results(tmp_path, "second", resume)
    assert (tmp_path / name).read_text() == content


def test_file_that_appears_during_the_sweep_is_not_replaced(tmp_path):
    files = SweepFiles(tmp_path, [0.1], resume=True)
    (tmp_path / "results.md").write_text("notes")
    with pytest.raises(FileExistsError, match="kept-"), files.stage_results() as staging:
        (staging / "results.md").write_text("table")
    assert [path.read_text() for path in sorted(tmp_path.rglob("results.md"))] == ["table", "notes"]


def test_files_of_release_0_3_are_replaced_on_resume(tmp_path):
    (tmp_path / "none").mkdir()
    (tmp_path / PLAN).write_text('{"weights": [0.5]}')
    (tmp_path / "results.json").write_text('{"format": 1, "training": {"lambda_iso": [0.5]}}')
    (tmp_path / "results.md").write_text("| metric | better | no regulariser |")
    assert read_plan(tmp_path)["weights"] == [0.5]
    for content in ("first", "second"):
        write_results(tmp_path, content)
    assert {(tmp_path / name).read_text() for name in RESULT_FILES} == {"second"}


@pytest.mark.slow
def test_scoring_failure_keeps_the_other_scores_and_resume_completes_them(tmp_path, monkeypatch):
    def load_with_nan(path, *args, **kwargs):
        model = isofast.load(path, *args, **kwargs)
        if path.endswith("none"):
            torch.nn.init.constant_(model.unet.conv_out.bias, torch.nan)
        return model

    command = ["sweep", "--output", str(output := tmp_path / "sweep"), "--resume", "--no-progress"]
    options = (
        "--data self --own-samples 2 --batch-size 2 --steps 1 --eval-paths 2 --sample-every 0 --lambdas 1"
    )
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "load", load_with_nan)
        patch.setattr(sweep, "_plot", mock.Mock(side_effect=RuntimeError("no font")))
        assert main([*command, "--model", str(write_ddpm(tmp_path / "base")), *options.split()]) == 1
    results = json.loads((output / "results.json").read_text())
    assert [*results["models"]] == [sweep.START, "λ = 1.0"] and "NaN" in results["failures"][sweep.CONTROL]

    assert main(command) == 0
    results = json.loads((output / "results.json").read_text())
    assert [*results["models"]] == [sweep.CONTROL, "λ = 1.0", sweep.START] and not results["failures"]


def test_failing_diagnostics_do_not_end_a_run_without_output(monkeypatch, capsys):
    expected = train(config(steps=2), model=small_model(), data=IMAGES)
    monkeypatch.setattr(_judge.Judge, "measure", mock.Mock(side_effect=RuntimeError("can't allocate memory")))
    monkeypatch.setattr(Trainer, "gradient_ratio", mock.Mock(side_effect=MemoryError()))
    options = config(steps=2, eval_every=1, ratio_every=1, progress=True)
    assert relative_error(weights(train(options, model=small_model(), data=IMAGES)), weights(expected)) == 0
    assert "No smoothness and quality at step 1: can't allocate memory" in capsys.readouterr().err
