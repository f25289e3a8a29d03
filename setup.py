"""Builds the two pybind11 modules with ninja. The metadata is in pyproject.toml.

`isofast._cpu` holds csrc/*.cpp. `isofast._cuda` holds csrc/cuda/*, and is built where nvcc is found. Neither
links libtorch, so one build serves every torch version.
"""

import contextlib
import fcntl
import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

# Machine code for sm_X0 runs on every sm_XY. Later GPUs compile the PTX of the last entry.
ARCHITECTURES = (70, 75, 80, 90, 100, 120)

# No -ffast-math: it would drop NaN checks, and switch the whole process to flushing subnormal numbers.
CXX_FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-fvisibility=hidden"]
MACOS = sys.platform == "darwin"
LINK_FLAGS = ["-bundle", "-undefined", "dynamic_lookup"] if MACOS else ["-shared"]
CXX, USER_CXX_FLAGS, USER_LINK_FLAGS = (
    shlex.split(os.environ.get(name) or default)
    for name, default in (("CXX", "c++"), ("CXXFLAGS", ""), ("LDFLAGS", ""))
)


def warn(message):
    print(f"warning: {message}", file=sys.stderr)


def find_nvcc():
    """The command for nvcc, with the architectures to build; None to install without the CUDA module."""
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")
    if not nvcc or os.environ.get("ISOFAST_CUDA") == "0":
        return None
    known = []
    with contextlib.suppress(OSError):
        known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    if not (chosen := [arch for arch in ARCHITECTURES if f"sm_{arch}" in known]):
        warn(
            f"{nvcc} is too old or broken, so isofast._cuda is left out. Point CUDA_HOME at a newer toolkit."
        )
        return None
    machine_code = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    return [nvcc, *machine_code, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]


@functools.cache
def openmp_flags():
    """The most of OpenMP that the compiler can build and link.

    Torch is imported first, so the loader binds our OpenMP calls to its runtime and thread pool. On macOS a
    second runtime beside torch's aborts.
    """
    if not shutil.which(CXX[0]):
        raise SystemExit(f"error: there is no C++ compiler {CXX[0]}. Install g++, or name a compiler in CXX.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cpp")
        source.write_text("int main() {\n#pragma omp parallel\n  {}\n}\n")

        def works(flag):
            command = [*CXX, flag, *USER_CXX_FLAGS, source, *USER_LINK_FLAGS, "-o", source.with_suffix("")]
            return subprocess.run(command, capture_output=True).returncode == 0

        if not MACOS:
            if works("-fopenmp"):
                return ["-fopenmp"]
            warn(f"{CXX[0]} has no OpenMP, so the CPU kernels will use one thread. Set CXX=g++ for more.")
        return ["-fopenmp-simd"] if works("-fopenmp-simd") else []


def commands(cuda):
    """The compiler for each file suffix, and the linker."""
    headers = (pybind11.get_include(), sysconfig.get_path("include"), sysconfig.get_path("platinclude"))
    compile_cpp = [
        *CXX,
        *CXX_FLAGS,
        *openmp_flags(),
        *USER_CXX_FLAGS,
        *(f"-isystem{path}" for path in headers),
    ]
    if not cuda:
        return {".cpp": compile_cpp}, [*CXX, *LINK_FLAGS, *openmp_flags(), *USER_LINK_FLAGS]
    compile_cu = [*NVCC, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    # Linking through nvcc finds the runtime's folder even when nvcc is a wrapper script.
    return {".cpp": compile_cpp, ".cu": compile_cu}, [*NVCC, "-shared", "-cudart=static"]


def ninja_file(sources, target, compilers, linker):
    def shell(words):
        return shlex.join(words).replace("$", "$$")

    def path(name):
        return str(name).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    objects = [path(target.parent / f"{Path(source).name}.o") for source in sources]
    lines = [f"builddir = {path(target.parent)}"]
    for suffix, compiler in compilers.items():
        lines += [f"rule compile{suffix}", f"  command = {shell(compiler)} -MMD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc", "  description = compile $in"]
    lines += ["rule link", f"  command = {shell(linker)} $in -o $out", "  description = link $out"]
    for source, output in zip(sources, objects, strict=True):
        lines.append(f"build {output}: compile{Path(source).suffix} {path(source)}")
    return "\n".join([*lines, f"build {path(target)}: link {' '.join(objects)}", ""])


class NinjaBuild(build_ext):
    def build_extension(self, ext):
        cuda = ext.name == "isofast._cuda"
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)
        target, recipe = folder / "module.so", folder / "build.ninja"
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # two builds of one checkout take turns
            recipe.write_text(ninja_file(ext.sources, target, *commands(cuda)))
            if subprocess.run(["ninja", "-f", recipe, *(["-v"] if self.verbose > 1 else [])]).returncode:
                hint = " Set ISOFAST_CUDA=0 to install without it." if cuda else ""
                raise SystemExit(f"error: {ext.name} did not compile.{hint}")
            self.copy_file(target, self.get_ext_fullpath(ext.name))

    def copy_file(self, source, destination, **_):
        """Replace a module in one step, since a running process may have it mapped or be importing it."""
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        partial = f"{destination}.{os.getpid()}.partial"
        shutil.copy(source, partial)
        os.replace(partial, destination)


class CleanBuild(build):
    def run(self):
        # Setuptools packs all that it finds there, including the modules of an earlier build.
        shutil.rmtree(Path(self.build_lib, "isofast"), ignore_errors=True)
        super().run()


NVCC = find_nvcc()
extensions = [Extension("isofast._cpu", sorted(glob("csrc/*.cpp")))]
if NVCC:
    extensions.append(Extension("isofast._cuda", sorted(glob("csrc/cuda/*.cpp") + glob("csrc/cuda/*.cu"))))

setup(ext_modules=extensions, cmdclass={"build": CleanBuild, "build_ext": NinjaBuild})
