"""What `accelerate launch` and `torchrun` tell a process."""

import os

import torch
from accelerate import PartialState


def launched_on_cpu() -> bool:
    """Whether the launcher was given `--cpu`."""
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")


def join_processes(cpu: bool = False) -> PartialState:
    return PartialState(cpu=cpu or launched_on_cpu() or not torch.cuda.is_available())
