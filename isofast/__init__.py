"""Isometric Diffusion on fused second-order kernels.

Names load on first use, so that `import isofast` and `isofast --help` do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isofast._unpickling import install_mark_setter

if TYPE_CHECKING:
    from isofast import metrics as metrics
    from isofast import ops as ops
    from isofast.diffusion import Model as Model
    from isofast.diffusion import interpolate as interpolate
    from isofast.diffusion import invert as invert
    from isofast.diffusion import load as load
    from isofast.diffusion import sample as sample
    from isofast.geometry import edit as edit
    from isofast.geometry import local_basis as local_basis
    from isofast.loss import IsometryLoss as IsometryLoss
    from isofast.loss import PathLengthLoss as PathLengthLoss
    from isofast.loss import StepVariationLoss as StepVariationLoss
    from isofast.ops import chart as chart
    from isofast.ops import chart_inverse as chart_inverse
    from isofast.ops import chart_metric as chart_metric
    from isofast.patching import patch as patch
    from isofast.patching import second_order as second_order
    from isofast.training import TrainConfig as TrainConfig
    from isofast.training import train as train

_EXPORTS = {
    "diffusion": ["Model", "interpolate", "invert", "load", "sample"],
    "geometry": ["edit", "local_basis"],
    "loss": ["IsometryLoss", "PathLengthLoss", "StepVariationLoss"],
    "ops": ["chart", "chart_inverse", "chart_metric"],
    "patching": ["patch", "second_order"],
    "training": ["TrainConfig", "train"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [*_HOME, "metrics", "ops"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'isofast' has no attribute {name!r}")
    if name in _HOME:
        return getattr(import_module(f"isofast.{_HOME[name]}"), name)
    return import_module(f"isofast.{name}")


def __dir__() -> list[str]:
    return __all__


install_mark_setter()
