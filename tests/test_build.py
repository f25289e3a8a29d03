"""The package builds from its sdist and runs elsewhere, and the CUDA sources compile."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from isofast.ops import _native

ROOT = Path(__file__).parents[1]

USE = """
import pathlib, sys, warnings, torch, isofast
# An editable install would lend the wheel the modules that it lacks.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in finder.__module__]
from isofast.ops import _native, _sphere
assert "installed" in pathlib.Path(_native.cpu.__file__).parts and _native.cuda is None
x = torch.tensor([[3.0, 4.0]])
assert _sphere.traces(x, x, x.flip(1), "ambient").tolist() == [[25], [25]]
assert isofast.ops.group_norm_silu(torch.ones(1, 4, 2, 2), 2).count_nonzero() == 0
loss = isofast.IsometryLoss(torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.LayerNorm(4)), features=None)
warnings.simplefilter("error")  # after the imports, where other libraries warn
loss(x).backward()
"""


def python(*args, cwd, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    done = subprocess.run(
        [sys.executable, *args],
        cwd=cwd,
        env=os.environ | {"PATH": path} | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_in_another_folder(tmp_path):
    checkout, dist = tmp_path / "checkout", tmp_path / "dist"
    shutil.copytree(ROOT / "csrc", checkout / "csrc")
    shutil.copytree(ROOT / "isofast", checkout / "isofast", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    backend = "from setuptools import build_meta; build_meta.build_{}('../dist')"
    python("-c", backend.format("sdist"), cwd=checkout, ISOFAST_CUDA="0")

    shutil.unpack_archive(next(dist.glob("*.tar.gz")), tmp_path, filter="data")
    source = next(tmp_path.glob("isofast-*")).rename(tmp_path / "a $ource: folder")
    assert (source / "csrc/cuda/sphere.cu").exists() and not list(source.rglob("*.so"))
    python("setup.py", "build_py", cwd=source, ISOFAST_CUDA="0")
    (next(source.glob("build/lib*")) / "isofast/stale.py").touch()
    python("-c", backend.format("wheel"), cwd=source, ISOFAST_CUDA="0", CXXFLAGS="-O0")

    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    modules = [
        {p.relative_to(top) for p in top.glob("isofast/**/*.py")}
        for top in (checkout, tmp_path / "installed")
    ]
    assert modules[0] == modules[1]
    python("-c", USE, cwd=dist, PYTHONPATH=str(tmp_path / "installed"))


def set_up_with(tmp_path, monkeypatch, **scripts):
    """Runs setup.py, short of the build, with shell scripts for the tools that `scripts` names."""
    (tmp_path / "bin").mkdir()
    for name, script in scripts.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "bin" / "cxx"))
    monkeypatch.delenv("ISOFAST_CUDA", raising=False)
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    return runpy.run_path(ROOT / "setup.py")


@pytest.mark.parametrize("nvcc", ["echo unknown option >&2; exit 1", "echo sm_35 sm_52"])
def test_an_old_nvcc_is_passed_over(tmp_path, monkeypatch, capsys, nvcc):
    found = set_up_with(tmp_path, monkeypatch, nvcc=nvcc)
    assert [extension.name for extension in found["extensions"]] == ["isofast._cpu"]
    assert "Point CUDA_HOME at a newer toolkit" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="no C\\+\\+ compiler"):
        found["commands"](False)


@pytest.mark.parametrize(("refused", "flags"), [("-fopenmp", ["-fopenmp-simd"]), ("-fopenmp*", [])])
def test_a_compiler_without_openmp_gets_no_such_flag(tmp_path, monkeypatch, refused, flags):
    found = set_up_with(tmp_path, monkeypatch, nvcc="exit 1", cxx=f'case "$1" in {refused}) exit 1;; esac')
    compilers, linker = found["commands"](False)
    for command in (compilers[".cpp"], linker):
        assert [word for word in command if word.startswith("-fopenmp")] == flags


def test_a_missing_module_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "isofast._cpu", None)
    with pytest.raises(ImportError, match="isofast._cpu is not in .* source folder"):
        exec(Path(_native.__file__).read_text(), {"__file__": _native.__file__})


@pytest.mark.skipif(not shutil.which("nvcc") or os.environ.get("ISOFAST_CUDA") == "0", reason="needs nvcc")
def test_the_cuda_sources_were_compiled():
    assert _native.cuda is not None, "nvcc is here, but isofast was built without it"
    assert all(hasattr(_native.cuda, name) for name in ("probe", "traces", "traces_backward"))
    binary = Path(_native.cuda.__file__).read_bytes()
    assert b"reduce_kernel" in binary and b"libcudart.so" not in binary and b"libtorch" not in binary


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory map")
def test_the_cpu_module_shares_torchs_openmp_runtime():
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    runtimes = [path for path in mapped if Path(path).name.startswith("libgomp.so")]
    assert _native.cpu.openmp and all("torch" in path for path in runtimes)
