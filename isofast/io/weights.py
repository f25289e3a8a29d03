"""Files of tensors: reading them without running any code, and noticing damage to a checkpoint."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from isofast.io.files import Writer
from isofast.io.legacy_weights import is_legacy_file, read_legacy_file
from isofast.io.runs import FORMAT, Header, damaged, read_header

Weights = dict[str, Tensor]


def read_weights(path: Path) -> Weights:
    """The tensors of a .safetensors file or of a PyTorch state dict, zipped or legacy, on the CPU."""
    refusal = (
        f"{path} is damaged, or is not a file of plain tensors: "
        "it must hold only named tensors, and pickled code is never run"
    )
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                weights = load_file(path)
            elif is_legacy_file(path):
                weights = read_legacy_file(file)
            else:
                weights = torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # the unpickler raises a dozen types on other files
            raise ValueError(refusal) from error
    if not isinstance(weights, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided
        for name, value in weights.items()
    ):
        raise ValueError(refusal)
    return weights


@contextmanager
def convert_legacy_bins(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a temporary mirror of it whose legacy .bin files `torch.load` can read safely."""
    legacy_paths = [path for path in directory.glob("*.bin") if path.is_file() and is_legacy_file(path)]
    if not legacy_paths:
        yield directory
        return
    with TemporaryDirectory() as mirror:
        for path in directory.iterdir():
            if path in legacy_paths:
                torch.save(read_weights(path), Path(mirror, path.name))
            else:
                Path(mirror, path.name).symlink_to(path.absolute())
        yield Path(mirror)


def checksum(weights: Mapping[str, Tensor], text: str = "", dtype: torch.dtype | None = None) -> str:
    """The CRC-32 of `text` and of the tensors' names, shapes and bytes, with floats as `dtype` if given."""
    value = zlib.crc32(text.encode())
    for name, tensor in sorted(weights.items()):
        tensor = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        value = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def write_checkpoint(path: Path, weights: Weights, **entries: Any) -> None:
    """`entries` go into the metadata, as JSON."""
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in weights.items()}
    metadata = {name: json.dumps(value) for name, value in (entries | {"format": FORMAT}).items()}
    metadata["checksum"] = checksum(tensors, json.dumps(metadata, sort_keys=True))
    with Writer().file(path) as staged:
        save_file(tensors, staged, metadata)


def read_checkpoint(path: Path) -> tuple[Header, Weights]:
    """Raises an OSError if the file is not as it was written."""
    header = read_header(path)
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise damaged(path, error) from error
    metadata = dict(header.metadata)
    if (expected := metadata.pop("checksum", None)) is None:
        if name := _zeroed(tensors):
            raise damaged(path, f"{name} is overwritten with zeros")
    elif checksum(tensors, json.dumps(metadata, sort_keys=True)) != expected:
        raise damaged(path, "its content does not match its checksum")
    return header, tensors


def _zeroed(tensors: Weights) -> str | None:
    """Release 0.1.0 wrote no checksum, but its tensors vouch for each other.

    A weight and its average leave zero together, and a gradient that moves Adam's mean moves its square.
    """
    for ours, theirs in (("unet.", "ema."), ("ema.", "unet."), ("adam.exp_avg_sq.", "adam.exp_avg.")):
        for name, value in tensors.items():
            witness = tensors.get(theirs + name.removeprefix(ours))
            if name.startswith(ours) and witness is not None and witness.shape == value.shape:
                lost = ((value == 0) & (witness.abs() > 1e-12)).flatten()
                if (lost[1:] & lost[:-1]).any():
                    return name
    return (
        None
        if any(value.any() for name, value in tensors.items() if name.startswith("unet."))
        else "the UNet"
    )
