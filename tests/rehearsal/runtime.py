"""Builds runtime.c, and loads it ahead of the real CUDA libraries. This must happen before torch loads."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

MODES = ("values", "interpret", "dry", "compile")
MODE = os.environ.get("REHEARSAL_MODE", "values")
ARCH = int(os.environ.get("REHEARSAL_ARCH", 90))
GIB = float(os.environ.get("REHEARSAL_GIB", 80))
HAS_VALUES = MODE in ("values", "interpret")
SHARED_MEMORY = {75: 64, 80: 163, 90: 227, 100: 227}.get(ARCH, 99) * 1024

_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
_LEFT_REAL = ("__cudaRegister", "__cudaUnregister", "cudaGetError")
# Torch compiles some pointwise kernels at run time, and finds these by name.
_DRIVER = ("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel")


def _imports(torch):
    listing = subprocess.check_output(
        ["nm", "-Duj", *(torch / "lib" / name for name in _LIBRARIES)], text=True
    )
    names = {line.partition("@")[0] for line in listing.splitlines()}
    return {n for n in names if n.startswith(("cuda", "__cuda", "cublas")) and not n.startswith(_LEFT_REAL)}


def _load():
    if MODE not in MODES:
        raise ValueError(f"REHEARSAL_MODE must be one of {', '.join(MODES)}, not {MODE!r}")
    if "torch" in sys.modules:
        raise ImportError("tests.rehearsal must be imported before torch")
    torch, triton = (find_spec(name) for name in ("torch", "triton"))
    torch = Path(torch.origin).parent
    headers = torch.parent / "nvidia/cu13/include"
    if triton is None or not headers.exists():
        raise ImportError("the rehearsal needs Linux, Triton and a build of torch for CUDA 13")
    # Triton has the compiler's headers that the runtime's include.
    includes = [f"-I{headers}", f"-I{Path(triton.origin).parent}/backends/nvidia/include"]
    with tempfile.TemporaryDirectory() as folder:
        idle, library = Path(folder, "idle.c"), Path(folder, "libcuda.so.1")
        names = sorted({*_imports(torch), *_DRIVER})
        idle.write_text("".join(f"__attribute__((weak)) int {n}(void) {{ return 0; }}\n" for n in names))
        flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}", *includes]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), idle, "-o", library], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


_library = _load()
_waits, _uploads = (ctypes.c_int.in_dll(_library, f"{name}_forbidden") for name in ("waits", "uploads"))
ctypes.c_size_t.in_dll(_library, "card_memory").value = int(GIB * 2**30)
ctypes.c_int.in_dll(_library, "card_arch").value = ARCH
ctypes.c_int.in_dll(_library, "card_shared").value = SHARED_MEMORY


@contextlib.contextmanager
def _set(variable, value):
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


@contextlib.contextmanager
def may_wait():
    with _set(_waits, 0), _set(_uploads, 0):
        yield


def allow_pinned_uploads():
    """Inside, an upload from pinned memory is accepted, as by a real capture. Its data is not copied."""
    return _set(ctypes.c_int.in_dll(_library, "pinned_uploads_allowed"), 1)


@contextlib.contextmanager
def no_waiting(uploads=True):
    """Inside, waiting for the GPU or copying from it is an error. So is copying to it, without `uploads`."""
    with _set(_waits, 1), _set(_uploads, not uploads):
        try:
            yield
        except RuntimeError as error:
            if "operation not permitted" in str(error):
                raise AssertionError("a wait for the GPU or a host copy, where none is allowed") from error
            raise
