"""One run for each weight of the regulariser and one without it, scored on the same latents and images."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from isofast.diffusion import load
from isofast.io import console
from isofast.io.files import expand
from isofast.io.runs import predated_options
from isofast.launcher import join_processes
from isofast.metrics import Score, change, report
from isofast.training._config import TrainConfig, saved_options
from isofast.training._examples import open_examples, showcase
from isofast.training._judge import Judge
from isofast.training._loop import train
from isofast.training._output import check_output
from isofast.training._setup import open_model, resolve_precision
from isofast.training._sweep_files import PLOT, SweepFiles, read_plan

CONTROL, START = "no regulariser", "starting model"
MAX_WEIGHTS = 32


class SweepResult(NamedTuple):
    scores: report.Results  # the first entry is the baseline
    failures: dict[str, str]  # the error message of each model that could not be scored


def sweep(config: TrainConfig, weights: Sequence[float]) -> SweepResult:
    """Train in subfolders of `config.output`, and write a table and a plot there. Rank 0 gets the scores."""
    directory, processes = expand(config.output or ""), join_processes()
    if config.resume:  # runs that are added now must compare with the earlier ones
        config = config.as_begun(predated_options(directory / "none"))
    runs, files, diverged = _runs(config, weights), None, {}
    if processes.is_main_process:  # all that can fail quickly comes before the first run
        files = SweepFiles(directory, weights, config.resume)
        for run in runs.values():
            check_output(run)
        _judge(config, processes.device)  # made again afterwards, to leave the runs their memory
        files.write_plan()
    for name, run in list(runs.items()):
        try:
            train(run)
        except FloatingPointError as error:  # a weight that is too large is a result, and spoils no other
            if name == CONTROL:
                raise
            console.report(f"Leaving out {name}: {error}")
            diverged[name] = str(error)
            del runs[name]
    result = SweepResult({}, {})
    if files is None:
        return result
    try:
        _score_runs(config, runs, processes.device, result)
    except KeyboardInterrupt:
        if not config.resume and result.scores:  # a resumed sweep may have complete results already
            result.failures.update({name: "interrupted" for name in runs if name not in result.scores})
            _save_results(files, result.scores, result.failures | diverged, config, weights)
        raise
    if result.scores:
        _save_results(files, result.scores, result.failures | diverged, config, weights)
    return result


def begun(output: str) -> tuple[dict[str, Any], list[float]]:
    """The options and the weights of the sweep in `output`, as far as it has saved any."""
    options = saved_options(f"{output}/none")
    options.pop("lambda_iso", None)
    return options, read_plan(expand(output)).get("weights", [])


def _score_runs(
    config: TrainConfig, runs: dict[str, TrainConfig], device: torch.device, result: SweepResult
) -> None:
    """Add each run and the starting model to `result`, as scores or as a failure."""

    @contextlib.contextmanager
    def record_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            result.failures[name] = str(error) or type(error).__name__
            console.report(f"Could not score {name}: {result.failures[name]}")

    judge, precision = _judge(config, device), resolve_precision(config.precision, device)
    with record_failure(START):
        judge.measure_baseline(precision)
    if judge.examples is None:  # without the denoising loss, verdicts could call blank images smooth
        result.failures.update(dict.fromkeys(runs, "the starting model drew no samples: give --held-out"))
        return
    dtype = precision if config.lora_rank else None
    for name, run in runs.items():
        with record_failure(name):
            result.scores[name] = judge.measure(load(run.output or "", device, dtype=dtype), precision)
        if name == CONTROL and name in result.failures and judge.baseline:
            result.scores[START] = judge.baseline  # which then comes first
    if judge.baseline:
        result.scores[START] = judge.baseline


def _save_results(
    files: SweepFiles,
    scores: report.Results,
    failures: dict[str, str],
    config: TrainConfig,
    weights: Sequence[float],
) -> None:
    training = config.stored() | {"lambda_iso": sorted(set(weights))}
    with files.stage_results() as staging:
        report.save(scores, staging, failures=failures, training=training)
        try:
            _plot(scores, staging / PLOT)
        except Exception as error:
            (staging / PLOT).unlink(missing_ok=True)
            console.report(f"Could not draw {PLOT}: {error}")


def _runs(config: TrainConfig, weights: Sequence[float]) -> dict[str, TrainConfig]:
    if (
        config.regularizer == "none"
        or not 1 <= len(set(weights)) <= MAX_WEIGHTS
        or not all(w > 0 for w in weights)
    ):
        raise ValueError(f"a sweep needs a regulariser, and 1 to {MAX_WEIGHTS} weights over 0")
    if config.starts_anew and not config.held_out:
        raise ValueError("a sweep from new weights needs --held-out, the images to measure quality on")

    def run(name: str, weight: float) -> TrainConfig:
        return dataclasses.replace(
            config, output=f"{config.output}/{name}", lambda_iso=weight, eval_every=config.eval_every or 0
        )

    return {CONTROL: run("none", 0)} | {f"λ = {w}": run(f"lambda-{w}", w) for w in sorted(set(weights))}


def _judge(config: TrainConfig, device: torch.device) -> Judge:
    with torch.random.fork_rng(devices=[]):
        model = open_model(config, None, device)
    shown = showcase(config, model, None if config.on_own_samples else open_examples(config, None, model))
    return Judge(config, model, shown, every=0)


def _plot(results: report.Results, path: Path) -> None:
    baseline_name, control = next(iter(results.items()))
    smooth = "largest step" if "largest step" in control else "ISTD"
    qualities = [name for name in ("denoising loss", "diversity", "edges") if name in control]
    figure = Figure(figsize=(4 * len(qualities), 4), layout="constrained")
    for axes, quality in zip(figure.subplots(1, len(qualities), sharey=True), qualities, strict=True):
        for name, scores in results.items():
            (x, dx), (y, dy) = (_percent(scores[key], control[key]) for key in (quality, smooth))
            axes.errorbar(
                x,
                y,
                dy,
                dx,
                "s" if name == START else "o",
                capsize=2,
                label=name if axes is figure.axes[0] else None,
            )
        line = [
            [_percent(s[key], control[key])[0] for n, s in results.items() if n != START]
            for key in (quality, smooth)
        ]
        axes.plot(*line, color="0.7", zorder=0)
        axes.set_xlabel(f"{quality}, % ({report.BETTER[quality]} is better)")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"{smooth}, % (lower is better)")
    figure.suptitle(f"Changes from {baseline_name}, with one standard error", fontsize="medium")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=150)


def _percent(score: Score, baseline: Score) -> tuple[float, float]:
    if not min(score.value, baseline.value) > 0:  # blank images
        return math.nan, math.nan
    ratio = change(score, baseline)
    return 100 * math.expm1(ratio.value), 100 * math.exp(ratio.value) * ratio.error
