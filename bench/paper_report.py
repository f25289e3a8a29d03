"""The tables and figures of `paper_comparison`."""

import dataclasses

from matplotlib.figure import Figure

from isofast import pictures
from isofast.metrics import difference, report

COLUMNS = ("PPL", "mRTL", "MCN", "VoR", "ratio", "MSE", "FID", "FD", "denoising loss")
MARKERS = "osD^vP*Xph"


def write_report(results, samples, folder, **about):
    """Write every file of the report, and return its tables."""
    results = {arm: report.by_name(*map(_named, scores.values())) for arm, scores in results.items()}
    report.save(results, folder, **about)
    baseline = next(iter(results))
    text = "\n\n".join(
        [
            _table(results, ""),
            f'Differences from "{baseline}", paired sample by sample:',
            _table(report.differences(results), "+"),
            "± is one standard error over the evaluation's samples. Each arm was trained once.",
            report.notes(results),
        ]
    )
    (folder / "comparison.md").write_text(text + "\n", encoding="utf-8")
    _plot(results, folder / "tradeoff.png")
    pictures.grid(list(samples.values()), list(samples)).save(folder / "samples.png")
    return text


def _named(score):
    """Without Inception it is a Fréchet distance, but not FID."""
    name = "FD" if score.name == "FID" and score.settings["network"] == "classifier" else score.name
    return dataclasses.replace(score, name=name, others=())


def _table(results, sign):
    first = next(iter(results.values()))
    names = [name for name in COLUMNS if name in first]
    rows = [["regulariser", *(name + "*" * bool(first[name].stand_in) for name in names)]]
    for arm, scores in results.items():
        rows.append([arm, *(report.with_error(scores[n].value, scores[n].error, sign) for n in names)])
    return report.markdown(rows)


def _plot(results, path):
    """Smoothness against quality: as measured, and as paired differences from the first arm."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    baseline = next(iter(results.values()))
    quality = "FD" if "FD" in baseline else "FID"
    for index, (arm, scores) in enumerate(results.items()):
        style = {"fmt": MARKERS[index % len(MARKERS)], "color": f"C{index}", "capsize": 2, "elinewidth": 1}
        x, y = scores[quality], scores["PPL"]
        left.errorbar(x.value, y.value, y.error, x.error, label=arm, **style)
        x, y = (difference(scores[name], baseline[name]) for name in ("denoising loss", "PPL"))
        right.errorbar(x.value, y.value, y.error, x.error, **style)

    def title(name):
        score = baseline[name]
        return f"{name} ({score.settings['network']}{', a stand-in' * bool(score.stand_in)})"

    left.set(xlabel=title(quality), ylabel=title("PPL"), title="Smoothness against quality")
    right.set(xlabel="change in held-out denoising loss", ylabel="change in PPL")
    right.set_title(f'Paired differences from "{next(iter(results))}"')
    right.locator_params(axis="x", nbins=5)
    for line in (right.axhline, right.axvline):
        line(0, color="0.6", linewidth=0.8, zorder=0)
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.supxlabel("Lower is better on every axis. Bars are one standard error.", fontsize="small")
    figure.savefig(path, dpi=150)
