"""Checks and times isofast on a GPU, without a network, and writes one page of targets beside results.

The work comes in two parts of under nine minutes each, and a third that runs only if it is named. If they
run on different machines, put their files in one folder and use --page-only. Each stage is a process, and
also gets the time that earlier ones left.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from bench import report_page
from bench.record import append
from bench.targets import cases_of

ROOT = Path(__file__).parents[1]

# Each stage's seconds, most valuable first. One that `_command` does not know runs its targets' cases.
PARTS = {
    1: {
        "build": 60,
        "doctor": 40,
        "GPU tests": 100,
        "drop-in loop": 40,
        "loss": 110,
        "step": 90,
        "memcheck": 40,
        "sampling": 40,
    },
    2: {
        "build": 60,
        "attention": 80,
        "GroupNorm": 30,
        "PPL": 50,
        "kernel tests": 90,
        "racecheck": 50,
        "compiled peers": 160,
    },
    3: {"build": 60, "other models": 140, "compiled loss": 320},
    4: {"build": 60, "text": 460},
}
NEEDED = ("torch", "triton", "diffusers", "accelerate", "pytest", "pytest_benchmark", "xdist", "hypothesis")
# Files whose unmarked tests use the GPU when there is one.
KERNEL_TESTS = ("group_norm", "attention_kernels", "layer_norm", "activation", "residual", "attention")
KERNEL_TESTS += ("derivatives", "loss", "transformers")

MACHINE = """
import torch, triton, diffusers
versions = [f"{module.__name__} {module.__version__}" for module in (torch, triton, diffusers)]
print(torch.cuda.get_device_name(), *versions, sep=", ")
"""


def _is_built():
    newest = max(path.stat().st_mtime for path in (ROOT / "csrc").rglob("*"))
    names = ("_cpu", "_cuda") if shutil.which("nvcc") else ("_cpu",)
    modules = [ROOT / "isofast" / (name + EXTENSION_SUFFIXES[0]) for name in names]
    return all(module.exists() and module.stat().st_mtime >= newest for module in modules)


def _command(stage, rehearse):
    """The stage's command, or None if it has nothing to do."""
    python = [sys.executable, "-m", *["tests.rehearsal"] * rehearse]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "bench.record"]
    pytest += ["-p", "tests.rehearsal"] * rehearse
    tests = [
        *pytest,
        "--continue-on-collection-errors",
        "-n",
        "0" if rehearse else "8",
        "--dist",
        "worksteal",
    ]
    match stage:
        case "build":
            return None if _is_built() else [sys.executable, "setup.py", "build_ext", "--inplace"]
        case "doctor":
            return [*python, "isofast", "doctor", "--device", "cuda:0"]
        case "GPU tests":
            marked = (file for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text())
            return [*tests, "-m", "gpu and not pretrained", *sorted(marked)]
        case "kernel tests":
            return [*tests, "-m", "not gpu and not pretrained", *(f"tests/test_{n}.py" for n in KERNEL_TESTS)]
        case "memcheck" | "racecheck":
            tool = ["compute-sanitizer", "--tool", stage, "--error-exitcode", "1", "--print-limit", "20"]
            # With torch's cache, an access beyond a tensor would fall inside a larger allocation.
            return [
                "env",
                "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
                *tool * (not rehearse),
                *python,
                "bench.each_kernel",
            ]
    return [*pytest, *cases_of(stage)]


def run(command, seconds, log, env):
    """Says how the command ended. It and all its children are gone by then."""
    with log.open("a") as output:
        print("\n$", *command, file=output, flush=True)
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        code = process.wait(seconds)
        return f"failed (exit {code})" if code else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_part(part, folder, rehearse):
    """Whether every stage passed."""
    deadline, statuses = time.monotonic(), []
    record, log = (folder / f"part-{part}.{kind}" for kind in ("jsonl", "log"))
    machine = _machine(rehearse)
    record.write_text(""), log.write_text("")
    append(record, {"part": part, "machine": machine, "rehearsed": rehearse})
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "BENCH_RECORD": str(record)}
    env["BENCH_TINY"] = "1" if rehearse else ""
    for stage, seconds in PARTS[part].items():
        began, deadline, status = time.monotonic(), deadline + seconds, "ok"
        if command := _command(stage, rehearse):
            status = run(command, max(deadline - began, 0), log, env | {"BENCH_STAGE": stage})
        append(record, {"stage": stage, "status": status, "seconds": time.monotonic() - began})
        report_page.write(folder)
        print(f"part {part}, {stage}: {status}", file=sys.stderr, flush=True)
        statuses.append(status)
    return set(statuses) == {"ok"}


def _machine(rehearse):
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: install isofast's `bench` extra")
    script = "import tests.rehearsal.runtime\n" * rehearse + MACHINE
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        sys.exit(f"no usable GPU (--rehearse needs none): {done.stderr.strip().splitlines()[-1]}")
    return done.stdout.strip().splitlines()[-1]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="scripts/gpu-report", description=__doc__)
    parser.add_argument("--part", type=int, choices=PARTS, help="run this part alone (default: 1 and 2)")
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-report", help="folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="check this script without a GPU")
    parser.add_argument("--page-only", action="store_true", help="write the page from the folder's records")
    options = parser.parse_args(arguments)
    folder = options.output.expanduser().absolute()
    if options.page_only and not any(folder.glob("part-*.jsonl")):
        parser.error(f"{folder} holds no records")
    folder.mkdir(parents=True, exist_ok=True)
    parts = () if options.page_only else [options.part] if options.part else [*PARTS][:2]
    passed = [run_part(part, folder, options.rehearse) for part in parts]
    print(report_page.write(folder).read_text())
    return int(not all(passed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that `run` ends its children
    sys.exit(main())
