"""Paths between latents, and latents on disk."""

import json
import math
import os
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from isofast.diffusion import Latents, lerp, slerp
from tests.support import relative_error

FORMAT_1 = {"format": "isofast-latents", "version": "1", "steps": "20", "depth": "12", "clip": "false"}


def angle(a, b):
    a, b = (torch.nn.functional.normalize(t.flatten(1).double()) for t in (a, b))
    return 2 * torch.atan2((a - b).norm(dim=1), (a + b).norm(dim=1))


@given(
    seed=st.integers(0, 99),
    size=st.integers(2, 300),
    fraction=st.floats(0, 1),
    along=st.sampled_from([1.0, -1.0, 0.0, 3.0, -0.3]),
    across=st.sampled_from([0.0, 1e-7, 1e-4, 1.0]),
)
def test_slerp_turns_at_a_constant_rate(seed, size, fraction, along, across):
    torch.manual_seed(seed)
    a = torch.randn(3, size)
    b = along * a + (across if along else 1) * torch.randn(3, size)
    x = slerp(a, b, fraction)
    assert torch.allclose(x.norm(dim=1), torch.lerp(a.norm(dim=1), b.norm(dim=1), fraction), rtol=1e-5)
    assert torch.allclose(angle(a, x), fraction * angle(a, b), atol=1e-5)
    assert torch.allclose(angle(x, b), (1 - fraction) * angle(a, b), atol=1e-5)


@pytest.mark.parametrize("between", [slerp, lerp])
def test_ends_and_a_fraction_for_each_sample(between):
    a, b = torch.randn(2, 1, 3, 4, 4)
    for start, end in [(a, b), (a, a), (a, -a), (0 * a, b), (a, 0 * b)]:
        path = between(start, end, torch.tensor([0, 0.25, 1]))
        assert relative_error(path, [start, between(start, end, 0.25), end]) < 1e-6
    with pytest.raises(ValueError, match="3 fractions"):
        between(torch.randn(2, 4), torch.randn(2, 4), torch.rand(3))


def test_slerp_carries_the_tangent_of_its_fraction():
    a, b = 2 * torch.eye(2).split(1)[0], 2 * torch.eye(2).split(1)[1]
    _, velocity = torch.func.jvp(lambda f: slerp(a, b, f), (torch.zeros(1),), (torch.ones(1),))
    assert torch.allclose(velocity, torch.tensor([[0, math.pi]]))


def test_format_1_is_read_and_written(tmp_path):
    header = {
        "__metadata__": FORMAT_1,
        "latents": {"dtype": "F32", "shape": [1, 1, 1, 2], "data_offsets": [0, 8]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "old").write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<2f", 0.5, -2))
    latents = Latents.load(tmp_path / "old")
    assert latents.values.tolist() == [[[[0.5, -2]]]]
    assert latents.sampling == {"steps": 20, "depth": 12, "clip": False}

    latents.save(tmp_path / "new")
    with safe_open(tmp_path / "new", "pt") as file:
        assert (file.metadata(), file.keys()) == (FORMAT_1, ["latents"])
        assert torch.equal(file.get_tensor("latents"), latents.values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": "2"}, "version 2"), ({"format": "pt"}, "did not write"), ({"depth": "21"}, "depth 21")],
)
def test_other_files_are_refused(tmp_path, changes, message):
    save_file({"latents": torch.zeros(1, 1, 1, 1)}, tmp_path / "other", FORMAT_1 | changes)
    with pytest.raises(ValueError, match=message):
        Latents.load(tmp_path / "other")
    os.truncate(tmp_path / "other", 20)
    with pytest.raises(ValueError, match="cannot read latents from .*other"):
        Latents.load(tmp_path / "other")


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "latents.safetensors"
    Latents(torch.zeros(1, 1, 1, 1), 5).save(file)
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Latents(torch.ones(1, 1, 1, 1), 7).save(file)
    assert Latents.load(file).steps == 5
    assert list(tmp_path.iterdir()) == [file]
