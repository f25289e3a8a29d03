"""The examples for a LoRA and for a flow-matching transformer, run as scripts."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image

import isofast
from tests.support import relative_error

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch):
    """Runs an example, and returns the model that its loss had. `check` sees the loss's first gradients."""

    def run(name, check, *arguments):
        seen = SimpleNamespace(model=None, factors=[])

        class Watched(isofast.IsometryLoss):
            def forward(self, x, t, *args):
                value, seen.model = super().forward(x, t, *args), self._model.core
                assert len(t.unique()) == 1 < len(x) and value > 0
                if self.calls <= 2:
                    weights = {name: p for name, p in seen.model.named_parameters() if p.requires_grad}
                    grads = torch.autograd.grad(
                        value, [*weights.values()], retain_graph=True, materialize_grads=True
                    )
                    check(self.calls, dict(zip(weights, grads, strict=True)))
                value.register_hook(seen.factors.append)
                return value

        monkeypatch.setattr(isofast, "IsometryLoss", Watched)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert list(map(float, seen.factors)) == pytest.approx([names["LAMBDA"]] * arguments[-1])
        return seen.model

    return run


def test_the_loss_trains_a_lora_that_diffusers_opens(run, pipeline_folder, tmp_path):
    def check(call, grads):
        assert grads and all("lora" in name for name in grads)
        for name, grad in grads.items():  # B starts at zero, so A has no gradient at first
            assert grad.isfinite().all() and grad.any() == (call > 1 or "lora_B" in name), name

    for color in "red", "blue":
        Image.new("RGB", (24, 20), color).save(tmp_path / f"{color}.png")
        (tmp_path / f"{color}.txt").write_text(f"a {color} wall\n")
    trained = run("text_to_image_lora", check, pipeline_folder("sd2"), tmp_path, tmp_path / "lora", 2).cpu()

    pipeline = StableDiffusionPipeline.from_pretrained(pipeline_folder("sd2"))
    inputs = torch.randn(2, 4, 8, 8), 300, torch.randn(2, 3, 16)
    base = pipeline.unet(*inputs).sample
    pipeline.load_lora_weights(tmp_path / "lora")
    change = trained(*inputs).sample - base
    assert change.any() and relative_error(pipeline.unet(*inputs).sample - base, change) < 1e-3


def test_the_loss_trains_a_sit_that_isofast_samples(run, capsys):
    def check(_, grads):
        moved = {name for name, grad in grads.items() if grad.isfinite().all() and grad.any()}
        assert grads.keys() - moved == {"blocks.1.mlp.2.bias", "project.bias"}  # no Jacobian has these

    run("flow_transformer", check, 30)
    dark, bright = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert -1 < dark < -0.2 and 0.2 < bright < 1  # the data's are -0.5 and 0.5
