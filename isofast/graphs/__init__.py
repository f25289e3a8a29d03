"""CUDA graphs behind an ordinary call. At small batches, launching a kernel costs more than running it."""

from isofast.graphs._evictable import EvictableGraphs, EvictionError
from isofast.graphs._graphed import (
    WARM_UP_CALLS,
    CaptureWarning,
    Graphed,
    GraphMemoryWarning,
    get_backend_settings,
    is_out_of_memory,
    with_room,
)

__all__ = [
    "WARM_UP_CALLS",
    "CaptureWarning",
    "EvictableGraphs",
    "EvictionError",
    "GraphMemoryWarning",
    "Graphed",
    "get_backend_settings",
    "is_out_of_memory",
    "with_room",
]
