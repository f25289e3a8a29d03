"""Draws the README's chart: python -m bench.chart RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

FORMS = {
    "authors": "the authors' recipe",
    "func": "torch.func",
    "double_backward": "double backward",
    "func compiled": "torch.func, compiled",
    "isofast": "isofast",
}


def main(results, chart):
    results = json.loads(Path(results).read_text())
    group = next(b["group"] for b in results["benchmarks"] if b["group"].startswith("loss "))
    runs = sorted(
        (b for b in results["benchmarks"] if b["group"] == group), key=lambda b: -b["stats"]["median"]
    )
    fastest = {run["extra_info"]["form"]: run for run in runs}  # of each form's settings
    forms = [form for form in FORMS if form in fastest]
    columns = {
        "milliseconds": [1e3 * fastest[form]["stats"]["median"] for form in forms],
        "peak MiB": [fastest[form]["extra_info"]["peak_mib"] for form in forms],
    }
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (unit, values) in zip(figure.subplots(1, 2, sharey=True), columns.items(), strict=True):
        colours = ["C0" if form == "isofast" else "0.7" for form in forms]
        axes.bar_label(
            axes.barh([FORMS[form] for form in forms], values, color=colours), fmt="%.0f", padding=3
        )
        axes.set(xlabel=unit, xlim=(0, 1.15 * max(values)), ylim=(len(forms) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    machine = results["machine_info"]["isofast"]
    where = f"{machine['threads']} CPU cores" if machine["device"] == "cpu" else machine["device"]
    figure.suptitle(f"The isometry loss with its backward: {group.removeprefix('loss ')}, on {where}")
    figure.savefig(chart, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
