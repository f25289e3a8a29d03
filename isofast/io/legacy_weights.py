"""Reads the format that `torch.save` wrote before torch 1.6, which `torch.load` reads only by running code.

A file holds five pickles: a magic number, a version, the writer's platform, the object, and the keys of the
object's storages. Each storage follows in that order, as an 8-byte element count and little-endian data.
"""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isofast import _torch


def is_legacy_file(path: Path) -> bool:
    """Whether the file starts with a pickle of torch's magic number."""
    with path.open("rb") as file:
        header = file.read(32)
    magic_number = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
    return header.startswith(b"\x80") and magic_number in header


def read_legacy_file(file: io.BufferedReader) -> Any:
    """Return the object in `file`, on the CPU, through the unpickler behind `weights_only=True`.

    The storages are allocated here: they cannot be resized, and together they cannot exceed the file's size.
    """
    unallocated_bytes = os.fstat(file.fileno()).st_size
    buffers: dict[str, tuple[np.ndarray, torch.dtype]] = {}
    storages: dict[str, torch.UntypedStorage] = {}

    def get_storage(persistent_id: tuple[Any, ...]) -> Any:
        nonlocal unallocated_bytes
        _, storage_type, key, _device, element_count, view = persistent_id
        dtype = storage_type.dtype
        if key not in buffers:
            unallocated_bytes -= element_count * dtype.itemsize
            if unallocated_bytes < 0:
                raise ValueError(f"storage {key} has {element_count} elements, more than the file holds")
            buffers[key] = np.zeros(element_count * dtype.itemsize, np.uint8), dtype
            storages[key] = torch.from_numpy(buffers[key][0]).untyped_storage()
        storage = storages[key]
        if view is not None:  # written by torch 0.4 and earlier
            _, start, length = view
            storage = storage[start * dtype.itemsize : (start + length) * dtype.itemsize]
        return _torch.wrap_storage(storage, dtype)

    _, version, _, result, keys = (_torch.unpickle_weights(file, get_storage) for _ in range(5))
    if version != torch.serialization.PROTOCOL_VERSION:
        raise ValueError(f"unknown format version {version}")
    if sorted(keys) != sorted(buffers):
        raise ValueError("the stored storages are not those that the tensors refer to")
    for key in keys:
        buffer, dtype = buffers[key]
        byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
        if byte_count != buffer.nbytes or file.readinto(buffer.data) != byte_count:
            raise ValueError(f"storage {key} does not hold {buffer.nbytes} bytes")
    return result
