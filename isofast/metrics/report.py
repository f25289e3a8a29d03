"""Tables, JSON and plots of several models' scores. The first model is the baseline of every difference."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from isofast.io.files import Writer
from isofast.metrics._score import Score, change, difference, in_percent, with_error
from isofast.metrics._verdicts import verdicts

FORMAT = 1

# Which way each score is better. The rest only describe the data.
BETTER = {
    **dict.fromkeys(("largest step", "energy", "unevenness", "ISTD", "PDV", "denoising loss"), "lower"),
    **dict.fromkeys(("ratio", "mRTL", "MCN", "VoR", "MSE", "LPIPS", "PPL", "LS", "FID"), "lower"),
    **dict.fromkeys(("diversity", "PSNR", "SSIM"), "higher"),
    **dict.fromkeys(("contrast", "edges"), "same"),
}
RELATIVE = (  # their changes are shown in percent
    *("largest step", "energy", "unevenness", "ISTD", "PDV"),
    *("diversity", "contrast", "edges", "denoising loss"),
)

# The output is also read in a terminal, so only characters that can take effect are escaped.
_PAIRED = "*_~$"  # delimiters, of which a single one has no effect
_MARKUP = re.compile(
    r"[\\|<\[`*~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # not inside a word
    r"|&(?=#?\w+;)"  # an entity
    r"|:(?=[\w+-]+:)"  # an emoji
)
_BLOCK_MARKER = re.compile(r"^(>|#(?=#* )|(\d+[.)]|[-+*])(?= ))")  # a quotation, heading or list item

Results = dict[str, dict[str, Score]]  # by model, then by metric
Failures = Mapping[str, str]


def by_name(*scores: Score) -> dict[str, Score]:
    """The scores and their `others`, as one model's entry in `Results`."""
    return {each.name: each for score in scores for each in (score, *score.others)}


def differences(results: Results) -> Results:
    """Each later model's scores minus the first's, for the metrics that both have."""
    (_, baseline), *rest = results.items()
    return {
        model: {name: difference(score, baseline[name]) for name, score in scores.items() if name in baseline}
        for model, scores in rest
    }


def table(results: Results, failures: Failures | None = None, incomplete: Collection[str] = ()) -> str:
    """A Markdown table with a column for each model, then the settings, stand-ins, failures and verdicts.

    Args:
        results: The scores.
        failures: The error message of each measurement that failed.
        incomplete: The models that lack a requested score on which verdicts depend. No comparison with one of
            them has a verdict.
    """
    baseline, *rest = results.values()
    rows = [["metric", "better", *results]]
    for name, score in _metrics(results).items():
        cells = [cell(baseline.get(name)), *(cell(scores.get(name), baseline.get(name)) for scores in rest)]
        rows.append([name + "*" * bool(score.stand_in), BETTER.get(name, ""), *cells])
    legend = "± is one standard error."
    if rest:
        legend += " In brackets: the change from the first model, paired sample by sample."
    endings = [
        f"{_literal(model)}, against the first:\n" + "\n".join(f"- {line}" for line in lines)
        for model, lines in _verdicts(results, incomplete).items()
    ]
    if failures:
        lines = (f"- {_literal(f'{name}: {message}')}" for name, message in failures.items())
        endings.insert(0, "\n".join(["Failed:", *lines]))
    return "\n\n".join([markdown(rows), legend, notes(results), *endings])


def cell(score: Score | None, baseline: Score | None = None) -> str:
    if score is None:
        return "-"
    text = with_error(score.value, score.error)
    if baseline is None:
        return text
    if ratio := _relative(score, baseline):
        return f"{text} ({in_percent(ratio.value, ratio.error)})"
    gap = difference(score, baseline)
    return f"{text} ({with_error(gap.value, gap.error, '+')})"


def _relative(score: Score, baseline: Score) -> Score | None:
    return (
        change(score, baseline) if score.name in RELATIVE and min(score.value, baseline.value) > 0 else None
    )


def _verdicts(results: Results, incomplete: Collection[str]) -> dict[str, list[str]]:
    (first, baseline), *rest = results.items()
    return {
        model: verdicts(scores, baseline, is_complete=first not in incomplete and model not in incomplete)
        for model, scores in rest
    }


def markdown(rows: Sequence[Sequence[str]]) -> str:
    rows = [[_literal(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _literal(text: str) -> str:
    """Return `text` on one line, escaped so that CommonMark and GitHub render it unchanged."""
    text = " ".join(text.split())
    text = _MARKUP.sub(
        lambda match: match[0] if match[0] in _PAIRED and text.count(match[0]) == 1 else "\\" + match[0], text
    )
    return _BLOCK_MARKER.sub(lambda match: f"{match[0][:-1]}\\{match[0][-1]}", text)


def notes(results: Results) -> str:
    """A line for each distinct set of settings, and for each stand-in."""
    lines: dict[str, dict[str, None]] = {}
    for scores in results.values():
        for score in scores.values():
            text = ", ".join(f"{key} {value}" for key, value in score.settings.items())
            if score.stand_in:
                text += f". *Stand-in, not comparable with the paper: {score.stand_in}"
            lines.setdefault(text, {})[score.name] = None
    return "\n".join(f"- {', '.join(names)}: {_literal(text)}" for text, names in lines.items())


def to_json(results: Results, incomplete: Collection[str] = (), **about: Any) -> str:
    """Every score with its per-sample values and its paired difference. An unknown error is null."""
    changes, baseline = differences(results), next(iter(results.values()))

    def summary(score: Score) -> dict[str, Any]:
        return {"value": score.value, "error": _number(score.error)}

    def entry(model: str, score: Score) -> dict[str, Any]:
        found = summary(score) | {"settings": score.settings, "stand_in": score.stand_in}
        found["better"] = BETTER.get(score.name)
        if gap := changes.get(model, {}).get(score.name):
            found["difference"] = summary(gap)
            if ratio := _relative(score, baseline[score.name]):
                found["change"] = summary(ratio)
        if score.curve:
            found["curve"] = score.curve._asdict() | {"errors": [_number(e) for e in score.curve.errors]}
        return found | {"influence": [_number(term) for term in score.influence.tolist()]}

    models = {model: {s.name: entry(model, s) for s in scores.values()} for model, scores in results.items()}
    whole = {"format": FORMAT, **about, "models": models, "verdicts": _verdicts(results, incomplete)}
    return json.dumps(whole, allow_nan=False) + "\n"


def save(
    results: Results,
    folder: str | Path,
    failures: Failures | None = None,
    incomplete: Collection[str] = (),
    **about: Any,
) -> None:
    """Write results.json, results.md and the curves. A failure leaves the previous files whole.

    `failures` and `incomplete` are as for `table`, and `about` holds further entries for results.json.
    """
    json_text = to_json(results, incomplete, **about, failures=dict(failures or {}))
    markdown_text = table(results, failures, incomplete) + "\n"
    with Writer().folder(folder) as staging:
        (staging / "results.json").write_text(json_text, encoding="utf-8")
        (staging / "results.md").write_text(markdown_text, encoding="utf-8", errors="replace")
        for name, score in _metrics(results).items():
            if score.curve:
                _plot_curves(results, name, staging / f"{name.lower()}.png")


@rc_context({"text.parse_math": False})  # a model's name may hold a dollar sign
def _plot_curves(results: Results, name: str, path: Path) -> None:
    """One line for each model, against the timestep in the order of sampling, with a band of one error."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    lines = {}
    for model, scores in results.items():
        if name in scores and (curve := scores[name].curve):
            (lines[model],) = axes.plot(curve.timesteps, curve.values, marker="o", markersize=3)
            low, high = ([v + side * e for v, e in zip(*curve[1:], strict=True)] for side in (-1, 1))
            axes.fill_between(curve.timesteps, low, high, color=lines[model].get_color(), alpha=0.15, lw=0)
    axes.set_xlabel("timestep (sampling runs from left to right)")
    axes.set_ylabel({"mRTL": "relative trajectory length", "ratio": "isometry ratio"}.get(name, name))
    if (times := next(iter(lines.values())).get_xdata())[0] >= times[-1]:  # type: ignore[index,operator]
        axes.invert_xaxis()
    axes.grid(alpha=0.3)
    labels = [model if len(model) <= 32 else "…" + model[-31:] for model in lines]
    figure.legend(lines.values(), labels, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=150)


def _metrics(results: Results) -> dict[str, Score]:
    return {name: score for scores in results.values() for name, score in scores.items()}


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
