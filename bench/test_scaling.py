"""Shapes that nothing was tuned on, growth at ten times the usual size, and the cost of starting."""

import subprocess
import sys

import pytest
import torch

import isofast
from bench import peers
from bench.harness import DEVICE, ON_GPU, TINY, build, training

BATCH = 32 if ON_GPU else 2

# name: (changes to `cifar`, batch, height, width)
UNTUNED = {
    "24x56": ({}, 3, 24, 56),
    "37x29": ({}, 1, 37, 29),
    "widths 96-160-224": ({"block_out_channels": (96, 160, 224, 224), "attention_head_dim": 32}, 3, 40, 40),
    "widths 32-64": ({"block_out_channels": (32, 32, 64, 64)}, 5, 16, 16),
}
# name: (batch, height, width, probes)
GROWTH = {
    "usual": (BATCH, 32, 32, 1),
    "10x batch": (10 * BATCH, 32, 32, 1),
    "10x pixels": (BATCH, 80, 128, 1),
    "10x probes": (BATCH, 32, 32, 10),
}


def draw(batch, height, width):
    if TINY:
        batch, height, width = min(batch, 2), height // 4, width // 4
    x = torch.randn(batch, 3, height, width, device=DEVICE)
    return x, torch.full((batch,), 700, device=DEVICE), torch.randn_like(x).flatten(1)[:, 1:]


@pytest.mark.parametrize("form", ["isofast", "double_backward"])
@pytest.mark.parametrize("name", UNTUNED)
def test_untuned(measure, name, form):
    changes, *shape = UNTUNED[name]
    unet, (x, t, v) = build("cifar", **changes), draw(*shape)
    iso = isofast.IsometryLoss(unet)
    losses = {
        "isofast": lambda: iso(x, t, probes=v[None]),
        "double_backward": lambda: peers.double_backward(unet, x, t, v),
    }
    assert losses["isofast"]().item() == pytest.approx(losses["double_backward"]().item(), rel=1e-2)
    measure(training(unet, losses[form]), f"untuned {name}", rounds=5, form=form)


@pytest.mark.parametrize("name", GROWTH)
def test_growth(measure, name):
    *shape, probes = GROWTH[name]
    unet, (x, t, _) = build("cifar"), draw(*shape)
    iso = isofast.IsometryLoss(unet, num_probes=probes)
    measure(training(unet, lambda: iso(x, t)), "growth", rounds=3, warmup=1, form=name)


FIRST_CALL = """
import torch, isofast
from bench.harness import DEVICE, autocast, build
unet = build("cifar")
with autocast():
    loss = isofast.IsometryLoss(unet)(torch.randn(4, 3, 32, 32, device=DEVICE), 700)
loss.backward()
"""
PRETRAINED = ["--model", "google/ddpm-cifar10-32", "--overwrite", "--output", "{out}"]
STARTS = {
    "import isofast": ["-c", "import isofast"],
    "isofast --help": ["-m", "isofast", "--help"],
    "isofast train --help": ["-m", "isofast", "train", "--help"],
    "building the stock UNet": ["-c", "from bench.harness import build; build('cifar')"],
    "that and the first loss": ["-c", FIRST_CALL],
    "isofast doctor": ["-m", "isofast", "doctor"],
    "isofast sample": ["-m", "isofast", "sample", *PRETRAINED],
    "isofast interpolate": ["-m", "isofast", "interpolate", *PRETRAINED],
    "isofast edit": ["-m", "isofast", "edit", *PRETRAINED],
}


@pytest.mark.skipif(TINY, reason="these commands load the real model")
@pytest.mark.parametrize("name", STARTS)
def test_new_process(measure, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # so that a GPU's first call includes compiling
    command = [sys.executable, *(word.format(out=tmp_path / "out.png") for word in STARTS[name])]

    def run():
        subprocess.run(command, check=True, capture_output=True)

    measure(run, "new process", rounds=1, warmup=0, memory=False, form=name)
