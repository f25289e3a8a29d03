"""`scripts/gpu-report`: its limits on time, what it keeps of a stage that dies, and its page."""

import os
import sys

import pytest

from bench import report, report_page, targets
from bench.record import append

HALF_WAY = """
def test_timed(record_property): record_property("seconds", 0.25)
def test_broken(): assert False
def test_dies(): __import__("os")._exit(9)
"""


def test_each_part_fits_in_nine_minutes_and_every_target_has_a_stage():
    assert all(sum(stages.values()) <= 9 * 60 - 20 for stages in report.PARTS.values())
    assert {t.stage for t in targets.TARGETS} <= {name for part in report.PARTS.values() for name in part}


@pytest.mark.slow
def test_a_stage_that_hangs_or_dies_stops_no_other_and_keeps_its_results(tmp_path, monkeypatch):
    (tmp_path / "test_stage.py").write_text(HALF_WAY)
    commands = {
        "hangs": [sys.executable, "-c", "import signal; signal.pause()"],
        "dies": [sys.executable, "-m", "pytest", "-p", "bench.record", tmp_path / "test_stage.py"],
        "works": [sys.executable, "-c", "print('reached')"],
    }
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(report, "PARTS", {1: {"hangs": 0.2, "dies": 120, "works": 120}})
    monkeypatch.setattr(report, "_command", lambda stage, rehearse: commands[stage])
    monkeypatch.setattr(report, "_machine", lambda rehearse: "a card")
    assert report.main(["--output", os.fspath(tmp_path)]) == 1
    page = (tmp_path / "report.md").read_text()
    for expected in ("hangs | out of time", "dies | failed (exit 9)", "1 failed, 1 passed", "works | ok"):
        assert expected in page
    assert "test_broken" in page and '"seconds": 0.25' in (tmp_path / "part-1.jsonl").read_text()
    assert "reached" in (tmp_path / "part-1.log").read_text()


@pytest.mark.parametrize(
    ("goal", "theirs", "expected"),
    [
        ({"at_least": 3}, ["slow"], "4.00x (1000 against 4000 ms) | met |"),
        ({"at_least": 3}, ["slow", "fast"], "2.00x (1000 against 2000 ms) | **missed** |"),
        ({"at_most": 0.4}, ["fast"], "0.50x (1000 against 2000 ms) | **missed** |"),
        ({"at_most": 0.4}, ["slow", "wrong"], "met, but 1 of its cases gave no figure"),
        ({"at_least": 1}, ["wrong", "elsewhere"], "not measured"),
    ],
)
def test_a_target_is_judged_by_the_best_sound_case_of_its_stage(
    goal, theirs, expected, tmp_path, monkeypatch
):
    for case, seconds in {"ours": 1, "fast": 2, "slow": 4, "wrong": 0.1, "elsewhere": 3}.items():
        entry = {"stage": "b" if case == "elsewhere" else "a", "case": case, "seconds": seconds}
        append(tmp_path / "part-1.jsonl", entry | {"outcome": "failed" if case == "wrong" else "passed"})
    monkeypatch.setattr(report_page, "TARGETS", [targets.Target("a", "claim", ["ours"], theirs, **goal)])
    assert expected in report_page.write(tmp_path).read_text()
