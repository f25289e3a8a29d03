"""The rehearsal itself: that it computes what a GPU would, and fails where it should."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler

from isofast.diffusion import Model
from isofast.graphs import WARM_UP_CALLS, CaptureWarning, Graphed
from isofast.training._step import Trainer
from tests.support import relative_error, tiny_unet
from tests.training.support import IMAGES, batches_of, config

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("tests.rehearsal" not in sys.modules, reason="only with -p tests.rehearsal"),
]

FAULTS = {
    "item": lambda x: x.sum().item(),
    "download": lambda x: x.to("cpu", non_blocking=True),
    "upload": lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True),
    "tensor from a list": lambda x: torch.tensor([1.0], device=x.device),
    "mask": lambda x: x[x > 0],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wait_or_a_host_copy_in_a_capture_fails(fault):
    graphed, x = Graphed(lambda x: (FAULTS[fault](x), x + 1)[1]), torch.ones(2, device="cuda")
    for _ in range(WARM_UP_CALLS):
        graphed(x)
    with pytest.raises(CaptureWarning):
        graphed(x)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wait_or_a_host_copy_in_the_trainers_step_fails(fault, backward):
    def commit(x):
        FAULTS[fault](x.detach())

    options, unet = config(cuda_graphs=False, regularizer="none"), tiny_unet().cuda()
    trainer = Trainer(Model(unet, DDIMScheduler()), options)
    if backward:
        unet.conv_out.bias.register_hook(commit)
    else:
        unet.register_forward_pre_hook(lambda _, args: commit(args[0]))
    with pytest.raises(AssertionError, match="wait for the GPU or a host copy"):
        trainer.step(0, batches_of(IMAGES, options)[0], 0.0)


@torch.library.custom_op("rehearsal::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x + x


def casts(x):
    halves = [torch.empty_like(row, dtype=torch.bfloat16) for row in x]
    torch._foreach_copy_(halves, list(x))
    return torch.stack(torch._foreach_mul(halves, 2))


def gradient(f):
    def run(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x).float().sin().sum(), x)[0]

    return run


def masked_assignment(x):
    y = x.clone()
    y[x > 0] = 0
    return y


def batch_norm(x):
    return F.batch_norm(x[None, :, :, None], None, None, x[:, 0], x[:, 1], training=True)


OPS = {
    "topk": gradient(lambda x: x.topk(3).values),
    "sort": lambda x: x.argsort(dim=0, stable=True) + x.flatten().sort().indices.view_as(x),
    "gather": gradient(lambda x: x.gather(1, x.argmax(1, keepdim=True))),
    "index_select": gradient(lambda x: x.index_select(0, x[0].topk(2).indices % len(x))),
    "index": gradient(lambda x: x[x[:, 0].argsort()[:2]]),
    "index_copy": lambda x: torch.zeros_like(x).index_copy_(0, x[:, 0].argsort(), x.cumsum(1)),
    "masked assignment": masked_assignment,
    "foreach casts": casts,
    "foreach norms": lambda x: torch.stack(torch._foreach_norm([x[0], x[1:]])),
    "rms_norm": gradient(lambda x: F.rms_norm(x, x.shape[1:], x[0])),
    "layer_norm and gelu": gradient(lambda x: F.gelu(F.layer_norm(x, x.shape[1:], x[0], x[1]))),
    "batch_norm": gradient(batch_norm),
    "attention": gradient(lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)),
    "compiled at run time": torch.special.i1,
    "custom op": double,
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_replays_with_the_cpus_values(name):
    graphed = Graphed(OPS[name])
    for x in torch.randn(WARM_UP_CALLS + 2, 4, 16):
        assert relative_error(graphed(x.cuda()), OPS[name](x)) < 1e-5
    assert graphed.num_graphs == 1


def test_only_float32_convolutions_round_to_tf32(tf32):
    conv, x = torch.nn.Conv2d(8, 8, 3), torch.randn(1, 8, 8, 8)
    on_gpu = copy.deepcopy(conv).cuda()
    assert 1e-4 < relative_error(on_gpu(x.cuda()), conv(x)) < 1e-3
    assert relative_error(x.cuda() @ x.cuda(), x @ x) < 1e-6
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert relative_error(on_gpu(x.cuda()), conv(x)) < 1e-6
