"""What it takes to run a Jacobian regulariser inside someone else's trainer."""

from isofast.regularizer._base import Regularizer
from isofast.regularizer._clock import CLEAN, Window, check_window, clean_window
from isofast.regularizer._jacobian import FeatureJacobian
from isofast.regularizer._plans import EagerWarning

__all__ = [
    "CLEAN",
    "EagerWarning",
    "FeatureJacobian",
    "Regularizer",
    "Window",
    "check_window",
    "clean_window",
]
