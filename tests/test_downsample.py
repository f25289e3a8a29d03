import copy

import pytest
import torch
from diffusers.models.downsampling import Downsample2D

from isofast.patching._blocks.resnet import run_downsample
from tests.support import backend, relative_error


@pytest.mark.parametrize("size", [(16, 18), (17, 16), (16, 19)])
def test_cropped_downsample_matches_padded_downsample(size):
    block, x = Downsample2D(4, use_conv=True, padding=0, name="op"), torch.randn(2, 4, *size)

    def differentiate(run_block, block, x):
        y = run_block(block, x.requires_grad_())
        (vjp,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, vjp, *torch.autograd.grad(vjp.square().sum(), [x, *block.parameters()])

    expected = differentiate(Downsample2D.forward, copy.deepcopy(block).double(), x.double())
    with backend("triton") as device:
        assert relative_error(differentiate(run_downsample, block.to(device), x.to(device)), expected) < 1e-4
