"""The example that flattens S²."""

import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

import isofast

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sphere_autoencoder.py"))

# The chart stretches both axes by 1/s², where s = cos²(angle / 2) is uniform on [1/4, 1] in the data.
# So its distortion is E[s⁻⁴] / E[s⁻²]² − 1 = 28/16 − 1.
STEREOGRAPHIC = 0.75


def test_the_distortion_of_the_chart_itself():
    class Chart(torch.nn.Module):
        def forward(self, x):
            return isofast.chart(x)

    x = EXAMPLE["from_square"]((torch.arange(2000) + 0.5) / 2000, torch.rand(2000))
    assert EXAMPLE["distortion"](Chart(), x) == pytest.approx(STEREOGRAPHIC, abs=1e-3)


@pytest.mark.slow
def test_a_short_run_distorts_least_with_the_spheres_metric(tmp_path, capsys):
    EXAMPLE["main"](["--steps", "300", "--output", str(tmp_path / "toy.png")])
    rows = capsys.readouterr().out.splitlines()[1:4]
    alone, chart, sphere = (float(row.split()[-2]) for row in rows)
    assert 0 < sphere < min(alone, chart) and chart < STEREOGRAPHIC
    assert Image.open(tmp_path / "toy.png").size == (1200, 350)
