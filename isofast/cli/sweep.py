"""`isofast sweep`: the flags of `isofast train`, with several weights in place of `--lambda-iso`."""

import argparse
import dataclasses

from isofast.cli._options import add_field
from isofast.cli.train import configured
from isofast.io.console import report
from isofast.training import TrainConfig

PATHS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lambdas",
        type=float,
        nargs="+",
        help="the weights (default: the regulariser's own, a third of it, and 3 times)",
    )
    for field in dataclasses.fields(TrainConfig):
        if field.name != "lambda_iso":
            own = (
                {"help": f"interpolations for each model (default: {PATHS})"}
                if field.name == "eval_paths"
                else {}
            )
            add_field(parser, field.name, default=argparse.SUPPRESS, required=field.name == "output", **own)


def run(args: argparse.Namespace) -> int:
    from isofast.launcher import join_processes
    from isofast.metrics.report import table
    from isofast.training.sweep import begun, sweep

    options = {name: value for name, value in vars(args).items() if name not in ("command", "lambdas")}
    saved, weights = begun(args.output) if options.get("resume") else ({}, [])
    config = configured(options if saved else {"eval_paths": PATHS} | options, saved)
    weights += args.lambdas or []
    weights = weights or [float(f"{config.lambda_iso * factor:.2g}") for factor in (1 / 3, 1, 3)]
    scores, failures = sweep(config, weights)
    if scores:
        print(f"{table(scores, failures)}\n\nSaved in {config.output}")
    if failures:
        report(
            f"isofast sweep: no scores for {', '.join(failures)}. Add --resume to score the saved runs again"
        )
    join_processes().destroy_process_group()
    return int(bool(failures))
