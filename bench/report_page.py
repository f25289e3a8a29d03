"""The page of `scripts/gpu-report`: targets beside results, from whatever has been recorded so far."""

import json
from collections import Counter

from bench.targets import TARGETS

MOST_FAILURES = 20


def write(folder):
    files = sorted(folder.glob("part-*.jsonl"))
    entries = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    cases = [entry for entry in entries if "case" in entry]
    lines = ["# GPU report", ""]
    if any(entry.get("rehearsed") for entry in entries):
        lines += ["**A rehearsal at toy sizes, without a GPU. Its figures mean nothing.**", ""]
    lines += [f"- Part {entry['part']}: {entry['machine']}" for entry in entries if "machine" in entry]
    lines += _table("Targets", "claim | target | result | verdict", [_verdict(t, cases) for t in TARGETS])
    stages = [_stage(entry, cases) for entry in entries if "status" in entry]
    lines += _table("Stages", "stage | status | seconds | cases", stages)
    if failed := [f"- `{entry['case']}`" for entry in cases if entry["outcome"] == "failed"]:
        lines += ["", f"## Failures ({len(failed)}; the logs have the details)", "", *failed[:MOST_FAILURES]]
    page = folder / "report.md"
    page.write_text("\n".join(lines) + "\n")
    return page


def _table(title, heading, rows):
    rule = "|---" * (heading.count("|") + 1) + "|"
    return ["", f"## {title}", "", f"| {heading} |", rule, *(f"| {' | '.join(row)} |" for row in rows)]


def _stage(entry, cases):
    outcomes = Counter(case["outcome"] for case in cases if case["stage"] == entry["stage"])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    return entry["stage"], entry["status"], f"{entry['seconds']:.0f}", counts


def _verdict(target, cases):
    passed = (c for c in cases if c["stage"] == target.stage and c["outcome"] == "passed")
    figures = {case["case"]: case[target.figure] for case in passed if case.get(target.figure)}
    ours, theirs = ([figures[c] for c in side if c in figures] for side in (target.ours, target.theirs))
    if not target.theirs:
        verdict = "not measured" if not ours else "met" if max(ours) >= target.at_least else "**missed**"
        return target.claim, f"at least {target.at_least:g}", f"{max(ours):g}" if ours else "", verdict
    unit, scale = ("ms", 1000) if target.figure == "seconds" else ("MiB", 1)
    goal = f"{target.at_least:g}x as fast" if target.at_least else f"at most {target.at_most:g}x"
    if not ours or not theirs:
        return target.claim, goal, "", "not measured"
    share = min(ours) / min(theirs)
    ratio, met = (
        (1 / share, 1 / share >= target.at_least) if target.at_least else (share, share <= target.at_most)
    )
    verdict = "met" if met else "**missed**"
    if lacking := len(target.ours) + len(target.theirs) - len(ours) - len(theirs):
        verdict += f", but {lacking} of its cases gave no figure"
    result = f"{ratio:.2f}x ({min(ours) * scale:.4g} against {min(theirs) * scale:.4g} {unit})"
    return target.claim, goal, result, verdict
