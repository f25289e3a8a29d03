"""The trainer. `train` loads on first use, so that `isofast train --help` does not wait for torch."""

from typing import TYPE_CHECKING, Any

from isofast.training._config import LOAD_OPTIONS, MAX_BATCH, MAX_SEED, TrainConfig, saved_options

if TYPE_CHECKING:
    from isofast.training._loop import train

__all__ = ["LOAD_OPTIONS", "MAX_BATCH", "MAX_SEED", "TrainConfig", "saved_options", "train"]


def __getattr__(name: str) -> Any:
    if name != "train":
        raise AttributeError(f"module 'isofast.training' has no attribute {name!r}")
    from isofast.training._loop import train

    return train
