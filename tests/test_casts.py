"""Weights are cast in batches from the second pass on, with the gradients of single casts."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from isofast.ops.pairs import constant
from isofast.patching import fusing
from tests.oracle import gradients
from tests.support import small_unet


class Copies(TorchDispatchMode):
    """Counts the casts of single matrices and filters from float32."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and type(args[0]) is torch.nn.Parameter
        return op(*args, **kwargs or {})


def test_batched_casts_follow_the_weights():
    unet, casts, x = small_unet(), constant.Casts(), torch.randn(2, 3, 4, 4)

    def step(casts):
        with Copies() as copies, torch.autocast("cpu", torch.bfloat16), fusing(casts):
            loss = unet(x, 5).sample.float().square().mean()
        return gradients(loss, unet), copies.count

    _, singly = step(casts)
    with torch.no_grad():
        unet.mid_block.resnets[0].conv1.weight.mul_(2)
    unet.mid_block.resnets[1].conv1.weight = torch.nn.Parameter(torch.randn(16, 16, 3, 3) / 10)
    unet.mid_block.resnets[1].conv2.requires_grad_(False)
    (batched, count), (expected, _) = step(casts), step(constant.Casts())
    torch.testing.assert_close(batched, expected, rtol=0, atol=0)
    assert count < singly / 2
