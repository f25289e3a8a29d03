"""The local basis beside the dense Jacobian, on google/ddpm-cifar10-32. Takes minutes on a CPU."""

import pytest
import torch
import torch.nn.functional as F

import isofast
from bench.harness import DEVICE, pretrained
from isofast.diffusion import noise
from isofast.patching import encode

TIMESTEP = 950
WIDTH = 256 if DEVICE.type == "cuda" else 16


def dense_jacobian(unet, x):
    """Stock autograd at its best: one primal pass, shared by batches of VJPs."""
    copies = x.repeat(WIDTH, 1, 1, 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    h = encode(unet, copies, TIMESTEP).flatten(1)
    blocks = torch.eye(h.shape[1], device=x.device).split(WIDTH)
    return torch.cat(
        [torch.autograd.grad(h, copies, block, retain_graph=True)[0].flatten(1) for block in blocks]
    )


@pytest.fixture(scope="module")
def found():
    """Each method's top 8 singular values, which are compared once both have run."""
    return {}


@pytest.mark.parametrize("method", ["isofast", "dense"])
def test_top_8(measure, found, method):
    model = pretrained()
    x, results = noise(model, 1), []
    if method == "isofast":
        result = measure(
            lambda: results.append(isofast.local_basis(model, x, 8, timestep=TIMESTEP)),
            "local basis",
            rounds=3,
            warmup=1,
        )
        found[method] = results[-1].values.double()
    else:
        unet = model.unet.to(memory_format=torch.channels_last).requires_grad_(False)
        warmup = int(DEVICE.type == "cuda")
        result = measure(
            lambda: results.append(dense_jacobian(unet, x)),
            "local basis",
            rounds=1,
            warmup=warmup,
            memory=False,
        )
        dense, normal = results[-1].double(), F.normalize(x.flatten(1).double())
        found[method] = torch.linalg.svdvals(dense - dense @ normal.T @ normal)[:8]  # not timed
    result.extra_info["singular_values"] = found[method].tolist()
    if len(found) == 2:
        error = float((found["isofast"] / found["dense"] - 1).abs().max())
        result.extra_info["largest_relative_error"] = error
        assert error < 0.01
