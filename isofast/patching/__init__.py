"""Running a user's own model on isofast's ops. All that touches the model or the process is in here.

`_scope.py` owns every change, `_intercepts.py` lists them, and `_mode.py` and `_blocks` are where calls go.
"""

from isofast.patching import _intercepts  # noqa: F401  (registers them)
from isofast.patching._blocks import UNETS, runs_only
from isofast.patching._entry import fusing, second_order
from isofast.patching._features import FeatureChoice, Features, encode
from isofast.patching._fuse import patch
from isofast.patching._graph import nodes
from isofast.patching._mode import SecondOrder
from isofast.patching._scope import Scope, current

__all__ = [
    "UNETS",
    "FeatureChoice",
    "Features",
    "Scope",
    "SecondOrder",
    "current",
    "encode",
    "fusing",
    "nodes",
    "patch",
    "runs_only",
    "second_order",
]
