"""Compiles the kernels that the real launchers would run, for real cards, without a GPU.

    def launches(target):                  # at module level; called once per target
        some_launcher(torch.empty(...))    # CPU tensors; kernels are compiled and do not run

    def test_kernels_compile():
        check(compile_launches(launches), some_kernel_module)

Triton chooses between its interpreter and its compiler on import, so the work happens in a subprocess.
`python -m tests.triton_compile tests.some_module launches` prints the same figures, one launch a line.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock


class Target(NamedTuple):
    arch: int
    shared_limit: int


# Consumer cards compile like sm_80 but have less shared memory, so sm_80 is held to their limit.
TARGETS = (Target(80, 99 * 1024), Target(90, 232_448))


class Compiled(NamedTuple):
    kernel: str
    arch: int
    shared: int  # bytes a block
    registers: int  # a thread
    spilled: int  # bytes a thread
    settings: str


def compile_launches(launches):
    """One `Compiled` for each distinct kernel variant that `launches(target)` launches, on each target."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, launches.__module__, launches.__name__]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return [Compiled(*json.loads(line)) for line in done.stdout.splitlines() if line.startswith('["')]


def check(compiled, *modules):
    """Every kernel in `modules` was compiled for every target, within its shared memory.

    A kernel is a `triton.jit` function that no other one calls.
    """
    from triton.runtime import KernelInterface

    functions = [f.fn for module in modules for f in vars(module).values() if isinstance(f, KernelInterface)]
    called = {name for fn in functions for name in fn.__code__.co_names}
    kernels = {fn.__name__ for fn in functions} - called
    assert kernels, "these modules hold no kernel"
    for target in TARGETS:
        found = [c for c in compiled if c.arch == target.arch]
        missing = kernels - {c.kernel for c in found}
        assert not missing, f"not compiled for sm_{target.arch}: {missing}"
        for c in found:
            assert c.shared <= target.shared_limit, c


def _describe(kernel, arch, settings):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name])
    registers, spilled = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    settings = " ".join(f"{name}={value}" for name, value in settings.items() if isinstance(value, int | str))
    return Compiled(kernel.name, arch, kernel.metadata.shared, registers, spilled, settings)


def aim_at(arch):
    """Have Triton compile for a card that is not here."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    card = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps one cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    driver.set_active(card)


def report(launches, target):
    """Print what `launches(target)` compiles to. Triton's own binder specialises the arguments."""
    from triton.runtime import JITFunction

    run, seen = JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert kwargs.get("enable_fp_fusion"), f"the launch of {self.fn.__name__} omits LAUNCH_OPTIONS"
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(_describe(kernel, target.arch, kwargs)), flush=True)
        return kernel

    aim_at(target.arch)
    with mock.patch.object(JITFunction, "run", compile_only):
        launches(target)


if __name__ == "__main__":
    module, name = sys.argv[1:]
    for target in TARGETS:
        report(getattr(importlib.import_module(module), name), target)
