"""`isofast doctor`."""

import argparse

from isofast.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="in place of the checks, time isofast beside stock PyTorch, on --model or a CIFAR-10 DDPM",
    )
    _options.add_model(parser, required=False, device_help="check only this one, such as cpu or cuda:1")


def run(args: argparse.Namespace) -> int:
    from isofast.ops import doctor

    if not args.benchmark and args.model is not None:
        raise ValueError("--model needs --benchmark: the checks use no model")
    if args.model is None:
        for name in ("dtype", *_options.LOAD_OPTIONS):
            if getattr(args, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} needs --benchmark and --model")
    devices = doctor.devices(args.device)
    for name, value in doctor.environment().items():
        print(f"{name:<14}{value}")
    if args.benchmark:
        return _run_benchmark(args)
    print("\nFigures are relative errors against each op's definition in float64.")
    passed = []
    for device in devices:
        print(f"\n{doctor.describe(device)}")
        print(f"{'op':<19}{'dtype':<10}{'back end':<17}{'value':>7}{'first':>7}{'second':>7}", flush=True)
        for result in doctor.examine(device):
            errors = "".join(f"{error:>7.0e}" for error in result.errors)
            verdict = f"FAILED: {result.failure}" if result.failure else "ok" if result.errors else ""
            print(
                f"{result.op:<19}{result.dtype:<10}{result.backend:<17}{errors:<21}  {verdict}".rstrip(),
                flush=True,
            )
            passed += [not result.failure] if verdict else []
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return 0 if all(passed) else 1


def _run_benchmark(args: argparse.Namespace) -> int:
    import contextlib

    import torch

    from isofast.benchmark import comparison, workloads
    from isofast.ops import doctor

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model = (
        workloads.build_default_model(device) if args.model is None else _options.load_model(args, args.model)
    )
    dtype = str(workloads.get_autocast_dtype(device)).removeprefix("torch.")
    print(
        f"\n{doctor.describe(model.device)}, {dtype}, {args.model or 'a CIFAR-10 DDPM with random weights'}"
    )
    print("Each time is a median. In brackets, it is divided by isofast's.")
    workload = None
    with torch.cuda.device(model.device) if device.type == "cuda" else contextlib.nullcontext():
        for timing in comparison.compare_with_stock(model):
            if timing.workload != workload:
                print(f"\n{(workload := timing.workload)}")
            result = "out of memory" if timing.seconds is None else f"{1000 * timing.seconds:,.2f} ms"
            ratio = "" if timing.ratio is None else f"  ({timing.ratio:.2f})"
            print(f"  {timing.implementation:<26}{result:>14}{ratio}", flush=True)
    return 0
