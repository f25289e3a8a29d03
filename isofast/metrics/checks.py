"""The metrics' checks of their arguments, for a caller that wants to find every fault before any work."""

from isofast.metrics._classifier import attribute_table
from isofast.metrics._frames import open_frames
from isofast.metrics._loss_domain import compute_loss_domain
from isofast.metrics._paths import check_points
from isofast.metrics._ppl import check_method
from isofast.metrics._separability import check_size, classify
from isofast.metrics._smoothness import check_frames
from isofast.metrics._spectrum import check_spectrum
from isofast.metrics._stream import at_least
from isofast.metrics._weights import extra

__all__ = [
    "at_least",
    "attribute_table",
    "check_frames",
    "check_method",
    "check_points",
    "check_size",
    "check_spectrum",
    "classify",
    "compute_loss_domain",
    "extra",
    "open_frames",
]
