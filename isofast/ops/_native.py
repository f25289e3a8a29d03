"""The compiled modules: `cpu`, which every install has, and `cuda`, which is None if built without nvcc."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch  # which loads the OpenMP runtime that `cpu` is to share

if find_spec("isofast._cpu") is None:
    raise ImportError(
        f"the compiled module isofast._cpu is not in {Path(__file__).parents[1]}. If that is a source "
        "folder, it hides any installed isofast: run from another folder, or run `pip install -e .` there"
    )

cpu: Any = import_module("isofast._cpu")
cuda: Any = import_module("isofast._cuda") if find_spec("isofast._cuda") else None


def addresses(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """As the kernels take them, with 0 for an absent tensor."""
    return [0 if t is None else t.data_ptr() for t in tensors]
