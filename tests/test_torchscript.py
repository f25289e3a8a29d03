"""TorchScript bypasses isofast's ops, so it is rejected. torch still compiles it through private names."""

import pytest
import torch
from torch import nn
from torch.jit._script import script

from isofast import IsometryLoss, second_order

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


class ScriptedFunction(nn.Module):
    def forward(self, x):
        unit = torch.jit.CompilationUnit("def normalize(x):\n    return torch.layer_norm(x, [4])\n")
        return unit.normalize(x)


@pytest.fixture(params=["model", "submodule", "function"])
def model(request):
    if request.param == "model":
        return script(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    norm = script(nn.LayerNorm(4)) if request.param == "submodule" else ScriptedFunction()
    return nn.Sequential(nn.Linear(4, 4), norm)


def test_loss_rejects_torchscript(model):
    with pytest.raises(TypeError, match="does not support TorchScript"):
        IsometryLoss(model, features=None)(torch.randn(3, 4))


def test_second_order_rejects_torchscript_only_inside_its_block(model):
    x = torch.randn(3, 4)
    expected = model(x)
    with second_order(), pytest.raises(TypeError, match="does not support TorchScript"):
        model(x)
    assert torch.equal(model(x), expected)
