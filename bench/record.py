"""A pytest plugin that appends each outcome to $BENCH_RECORD at once, so that a killed run loses none."""

import json
import os


def append(path, entry):
    with open(path, "a") as file:
        file.write(json.dumps(entry) + "\n")


def _note(report, **figures):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the controller hears of it too
        entry = {"stage": os.environ["BENCH_STAGE"], "case": report.nodeid, "outcome": report.outcome}
        append(os.environ["BENCH_RECORD"], entry | figures)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _note(report, **dict(report.user_properties))


def pytest_collectreport(report):
    if report.failed:
        _note(report)
