"""Counts the host's work in the default loss on `cifar`, in bf16, on a GPU or in the rehearsal.

python -m bench.host_work
REHEARSAL_MODE=dry python -m tests.rehearsal bench.host_work
"""

import sys
import threading
from pathlib import Path
from unittest import mock

import torch
from triton.runtime import JITFunction

import isofast
from bench.harness import DEVICE, build, training

PACKAGE_DIRECTORY = str(Path(isofast.__file__).parent)
BATCH_SIZE, WARM_UP_COUNT, CALL_COUNT = 128, 40, 200


def create_call(unet, loss):
    """A function that runs `loss` and its backward pass at new random timesteps."""
    x = torch.randn(BATCH_SIZE, 3, 32, 32, device=DEVICE)
    return training(unet, lambda: loss(x, torch.randint(1000, (BATCH_SIZE,)).to(DEVICE)))


def is_isofast_frame(frame):
    return frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY)


def count_python_calls(run):
    """Calls of isofast's Python functions, on every thread."""
    frames = []

    def record_call(frame, event, _):
        if event == "call" and is_isofast_frame(frame):
            frames.append(frame.f_code.co_qualname)

    threading.setprofile_all_threads(record_call)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            run()
    finally:
        threading.setprofile_all_threads(None)
    return len(frames)


def measure_stack_depth(run, launcher_class, method_name):
    """The most isofast frames on the stack at a call of the method."""
    launch, depths = getattr(launcher_class, method_name), []

    def record_depth(*args, **kwargs):
        frame, depth = sys._getframe(), 0
        while frame := frame.f_back:
            depth += is_isofast_frame(frame)
        depths.append(depth)
        return launch(*args, **kwargs)

    with mock.patch.object(launcher_class, method_name, record_depth):
        run()
    return max(depths, default=None)


def main():
    unet = build("cifar")
    loss = isofast.IsometryLoss(unet)
    run, run_eagerly = (
        create_call(unet, loss),
        create_call(unet, isofast.IsometryLoss(unet, cuda_graph=False)),
    )
    for _ in range(WARM_UP_COUNT):
        run()
    initial_count = loss.replay_count
    for _ in range(CALL_COUNT):
        run()
    print(f"replayed: {loss.replay_count - initial_count} of {CALL_COUNT} calls, after {WARM_UP_COUNT}")
    run_eagerly()
    print(
        f"isofast's Python calls: {count_python_calls(run)} replayed, {count_python_calls(run_eagerly)} eager"
    )
    depths = (
        measure_stack_depth(run, torch.cuda.CUDAGraph, "replay"),
        measure_stack_depth(run_eagerly, JITFunction, "run"),
    )
    print("isofast's frames above a launch: {} replayed, {} eager".format(*depths))


if __name__ == "__main__":
    main()
