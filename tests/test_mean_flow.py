"""The MeanFlow example on two real processes, against eager math attention in one."""

import datetime
import importlib
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isofast import ops
from tests.oracle import gradients
from tests.support import relative_error

pytestmark = pytest.mark.slow

STEPS = 3  # DDP rebuilds its buckets in the second


def run_rank(rank, folder):
    example, batches, steps, graphs = importlib.import_module("mean_flow"), [], [], []

    def record(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        steps.append((batches[-1], [p.detach().clone() for p in weights], [p.grad.clone() for p in weights]))

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    draw, store = example.draw, {"init_method": f"file://{folder}/store", "rank": rank, "world_size": 2}
    example.draw = lambda *args: batches.append(draw(*args)) or batches[-1]
    dist.init_process_group = partial(dist.init_process_group, **store, timeout=datetime.timedelta(minutes=5))
    torch.compile = partial(torch.compile, backend=compiler)
    torch.set_num_threads(1)
    register_optimizer_step_pre_hook(record)
    example.main(STEPS)
    [graph] = graphs
    assert any(node.target is ops.attention for node in graph.graph.nodes)
    torch.save(steps, folder / f"{rank}.pt")


def plain_loss(network, images, labels, noise, r, t):
    """With the total derivative of u by central differences."""

    def u(t):
        z = images + t.view(-1, 1, 1, 1) * (noise - images)
        return network(z, torch.stack([t, t - r], 1), labels)

    with torch.no_grad():
        target = noise - images - (t - r).view(-1, 1, 1, 1) * (u(t + 1e-5) - u(t - 1e-5)) / 2e-5
    return (u(t) - target).square().mean()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="compiling `func.jvp` of stock layers can fail")
def test_two_compiled_ranks_give_the_plain_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)

    network = importlib.import_module("mean_flow").MeanFlow().network.double()
    assert sum(p.numel() for p in network.parameters()) > 2**18  # so that DDP has several buckets
    plain = {"attention": F.scaled_dot_product_attention, "layer_norm": lambda h, n: F.layer_norm(h, (n,))}
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert len(first) == STEPS
    for (batch, weights, grads), (other, _, other_grads) in zip(first, second, strict=True):
        assert all(map(torch.equal, grads, other_grads)) and not torch.equal(batch[0], other[0])
        network.load_state_dict(dict(zip(dict(network.named_parameters()), weights, strict=True)))
        both = [
            t.double() if t.is_floating_point() else t for t in map(torch.cat, zip(batch, other, strict=True))
        ]
        with mock.patch.multiple(ops, **plain), sdpa_kernel(SDPBackend.MATH):
            assert relative_error(grads, gradients(plain_loss(network, *both), network)) < 1e-5
