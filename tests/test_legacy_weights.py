"""Weights files in the format of torch 1.5 and earlier load exactly, and never run pickled code."""

import os
import pickle
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isofast.io.weights import read_weights

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def save_legacy(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)
    return path


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=3)), max_size=4))
def test_legacy_file_round_trips(tmp_path_factory, specs):
    expected = {f"é{i}": (9 * torch.rand(shape)).to(dtype) for i, (dtype, shape) in enumerate(specs)}
    base = torch.randn(4, 5)
    expected |= {"transposed": base.T, "slice": base[1:, ::2], "parameter": torch.nn.Parameter(base[2])}
    assert_identical(
        read_weights(save_legacy(expected, tmp_path_factory.mktemp("legacy") / "a.pt")), expected
    )


@pytest.mark.parametrize("network", ["alex", "vgg"])
def test_lpips_calibration_matches_unrestricted_load(network):
    """These files were written by Python 2, from a GPU."""
    path = Path(str(files("lpips") / f"weights/v0.1/{network}.pth"))
    assert_identical(read_weights(path), torch.load(path, "cpu", weights_only=False))


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("payload_index", range(5))
def test_pickled_code_never_runs(tmp_path, payload_index):
    pickles = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}, {}, []]
    marker, path = tmp_path / "executed", tmp_path / "malicious.pt"
    pickles[payload_index] = (pickles[payload_index], CreatesDirectory(marker))
    path.write_bytes(b"".join(pickle.dumps(value, protocol=2) for value in pickles))
    with pytest.raises(ValueError, match="pickled code is never run"):
        read_weights(path)
    assert not marker.exists()
    with path.open("rb") as file:  # control: an unrestricted unpickler runs the payload
        for _ in pickles:
            pickle.load(file)
    assert marker.exists()


def test_truncated_file_is_rejected_at_every_length(tmp_path):
    path = save_legacy({"a": torch.randn(3), "b": torch.arange(2)}, tmp_path / "a.pt")
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="is damaged"):
            read_weights(path)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b"K\x4dN", b"J\xff\xff\xff\x7fN"),
        (b"K\x4d\x85", b"K\x4e\x85"),
        (b"\x4d" + bytes(7), b"\x4c" + bytes(7)),
    ],
    ids=["storage exceeds file", "tensor exceeds storage", "stored count differs"],
)
def test_inconsistent_sizes_are_rejected(tmp_path, original, replacement):
    path = save_legacy({"a": torch.ones(0x4D)}, tmp_path / "a.pt")
    assert path.read_bytes().count(original) == 1
    path.write_bytes(path.read_bytes().replace(original, replacement))
    with pytest.raises(ValueError, match="is damaged"):
        read_weights(path)
