"""`isofast eval`: several models on the same latents, in one table. The first model is the baseline."""

import argparse

from isofast.cli._options import (
    CONDITION,
    MAX_COUNT,
    add_condition,
    add_field,
    add_model,
    add_output,
    check_limits,
    natural,
    positive,
)

# In the order in which they run, with their default counts. The paper's go from the quickest to the slowest.
USUAL = {"smoothness": 64, "denoising": 128}
PAPER = {"ratio": 64, "mrtl": 64, "mcn": 32, "reconstruction": 256, "ppl": 1000, "ls": 10_000, "fid": 10_000}
COUNTS = USUAL | PAPER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser, several=True, required=False)  # --frames needs none
    add_condition(parser)
    add_output(parser, "isofast-eval", "folder for the JSON, table and plots")
    add(
        "--frames",
        nargs="+",
        action="extend",
        metavar="FOLDER",
        help="in place of --model: score finished frames; each subfolder is one path",
    )
    add(
        "--frame-size",
        type=positive,
        nargs=2,
        metavar=("H", "W"),
        help="to read them at (default: their own)",
    )
    add(
        "--metrics",
        nargs="+",
        type=_metric,
        metavar="NAME[=COUNT]",
        help=f"any of {', '.join(f'{name}={count}' for name, count in COUNTS.items())}. "
        "mcn and vor come together. `paper` is ratio, mrtl, mcn, ppl, and those that --data, --statistics, "
        "--classifier or --attributes allow (default: smoothness and denoising)",
    )
    add(
        "--samples",
        type=positive,
        help="one count of latents, pairs or images for every metric without its own",
    )
    add("--data", help="held-out images, as for train: for denoising, fid, reconstruction and ls")
    add_field(parser, "resize", default="bicubic")
    add(
        "--attributes",
        metavar="FILE",
        help="for ls: labels of the images in --data, as in CelebA's list_attr_celeba.txt",
    )
    add("--ls-side", type=positive, help="ls averages the latents down to this side (default: as they are)")
    add("--statistics", metavar="NPZ", help="saved FID statistics, in place of those of --data")
    add(
        "--classifier",
        metavar="FILE.py:NAME",
        help="for ls: runs this file and calls NAME on images for logits",
    )
    add(
        "--lpips-weights",
        metavar="FILE",
        help="AlexNet or VGG16 weights, or hf:OWNER/NAME "
        "(default: VGG16 from the hub for smoothness, and otherwise the paper's AlexNet)",
    )
    add("--inception-weights", metavar="FILE", help="or hf:OWNER/NAME (default: download the paper's)")
    add("--steps", type=positive, default=20, help="sampling steps of all but ppl (default: %(default)s)")
    add("--path-frames", type=positive, default=17, help="on each path of smoothness (default: %(default)s)")
    add("--ppl-steps", type=positive, default=100, help="sampling steps of ppl (default: %(default)s)")
    add("--ppl-method", choices=("exact", "difference"), default="exact", help="(default: %(default)s)")
    add(
        "--precision",
        choices=("fp32", "bf16"),
        default="fp32",
        help="of smoothness, ppl, fid and ls (default: %(default)s)",
    )
    add("--points", type=positive, default=11, help="latents on each path of mrtl (default: %(default)s)")
    add("--pool", type=positive, default=1, help="mcn averages h down to this side (default: %(default)s)")
    add("--timestep", type=timestep, help="of mcn (default: the model's noisiest)")
    add(
        "--refine",
        type=natural,
        default=0,
        help="extra iterations of each inversion step (default: %(default)s)",
    )
    add("--seed", type=natural, default=0, help="(default: %(default)s)")
    add("--batch-size", type=positive, default=16, help="(default: %(default)s)")


def timestep(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def _metric(text: str) -> tuple[str, int | None]:
    name, equals, count = text.lower().partition("=")
    name = "mcn" if name == "vor" else name
    if text.lower() != "paper" and (name not in COUNTS or (equals and not count.isdecimal())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not paper, nor NAME[=COUNT] for vor, {', '.join(COUNTS)}"
        )
    return name, int(count) if equals else None


def counts(args: argparse.Namespace) -> dict[str, int]:
    """The metrics to run, with the number of samples of each."""
    asked = dict(args.metrics or ())
    if bool(args.model) == bool(args.frames):
        raise ValueError("give either --model or --frames")
    if args.frames:
        if any(
            getattr(args, flag)
            for flag in ("metrics", "samples", "data", "statistics", "classifier", *CONDITION)
        ):
            raise ValueError(
                "--frames scores the smoothness of all frames, and takes no metrics, data or condition"
            )
        return {}
    if args.frame_size:
        raise ValueError("--frame-size is for --frames: a model's images have their own size")
    if args.attributes and (args.classifier or not args.data):
        raise ValueError(
            "--attributes labels the images of --data, to fit a classifier in place of --classifier"
        )
    inputs = {
        "reconstruction": (args.data, "--data"),
        "fid": (args.data or args.statistics, "--data or --statistics"),
        "ls": (
            args.classifier or (("ls" in asked or args.attributes) and args.data),
            "--classifier, or --data with labels",
        ),
    }
    lacking = {name: flags for name, (given, flags) in inputs.items() if not given}
    for name in asked.keys() & lacking.keys():
        raise ValueError(f"{name} needs {lacking[name]}")
    if "paper" in asked:
        asked = {name: None for name in PAPER if name not in lacking} | asked
    if not asked:  # a flag that serves one metric alone asks for it
        implied = {"fid": args.statistics or args.inception_weights, "ls": args.classifier or args.attributes}
        asked = dict.fromkeys([*USUAL, *(name for name in implied if implied[name] and name not in lacking)])
    chosen = {
        name: next(n for n in (asked[name], args.samples, COUNTS[name]) if n is not None)
        for name in COUNTS
        if name in asked
    }
    for name, count in chosen.items():
        if count > MAX_COUNT:
            raise ValueError(f"the count for {name} must be at most {MAX_COUNT:,}, not {count}")
    return chosen


def run(args: argparse.Namespace) -> int:
    check_limits(args)
    wanted = counts(args)

    from isofast.cli._evaluation import Evaluation
    from isofast.metrics import report

    evaluation = Evaluation(args, wanted)
    try:
        evaluation.run()
    finally:
        if evaluation.is_main and any(evaluation.results.values()):
            table = report.table(evaluation.results, evaluation.failures, evaluation.incomplete)
            print(f"Results in {args.output}\n\n{table}")
    evaluation.state.destroy_process_group()
    return int(bool(evaluation.failures))
