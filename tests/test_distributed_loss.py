"""The loss on two real processes, against one."""

import copy
import datetime
import gc
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from isofast import IsometryLoss, PathLengthLoss, second_order
from isofast.regularizer import EagerWarning, _compiled, _ddp_registry
from tests.oracle import gradients, stock_loss
from tests.support import relative_error, small_unet
from tests.test_habits import Net

pytestmark = pytest.mark.slow

# The timesteps of the two ranks: all active, mixed, one rank idle, both idle.
GATES = [[[600, 700], [800, 900]], [[100, 700], [800, 900]], [[900, 600], [100, 200]], [[1, 2], [3, 4]]]


def expected_gradient(unet, x, t, probes, pooled):
    loss = unet(x.flatten(0, 1), t.flatten()).sample.square().mean()
    parts = (
        [(x.flatten(0, 1), t.flatten(), probes.flatten(0, 1))] if pooled else zip(x, t, probes, strict=True)
    )
    for samples, steps, v in parts:
        if (steps >= 500).any():
            loss = loss + stock_loss(unet, samples, steps, v[None]) / (1 if pooled else 2)
    return gradients(loss, unet)


def summed(ddp, iso, x, t, v):
    (ddp(x, t).sample.square().mean() + iso(x, t, probes=v)).backward()


def shared(ddp, iso, x, t, v):
    output, reg = iso.with_output(x, t, probes=v)
    (output.sample.square().mean() + reg).backward()


def summed_the_other_way(ddp, iso, x, t, v):
    (iso(x, t, probes=v) + ddp(x, t).sample.square().mean()).backward()


def regularizer_last(ddp, iso, x, t, v):
    ddp(x, t).sample.square().mean().backward()
    iso(x, t, probes=v).backward()


def regularizer_first(ddp, iso, x, t, v):
    iso(x, t, probes=v).backward()
    ddp(x, t).sample.square().mean().backward()


def check_func_jvp(rank):
    def objective(model, x):
        with second_order(model):
            return sum(torch.func.jvp(model, (x,), (x.sin(),))).square().sum()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    ddp, reference = DistributedDataParallel(model), copy.deepcopy(model)
    for x in torch.randn(3, 2, 5, 4):  # DDP rebuilds its buckets in the second step
        model.zero_grad()
        objective(ddp, x[rank]).backward()
        expected = gradients(objective(reference, x.flatten(0, 1)) / 2, reference)
        assert relative_error([p.grad for p in model.parameters()], expected) < 1e-4


def check_odd_orders(rank):
    def gradient():
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    def assert_ranks_agree():
        both = [gradient(), gradient()]
        dist.all_gather(both, gradient())
        assert torch.equal(*both)
        model.zero_grad()

    model, x = Net(lambda net, h: h * (net.table.fill_(1) if net.refresh else 1)), torch.randn(2, 3, 4)[rank]
    model.register_buffer("table", torch.ones(6))
    model.unused, model.refresh = torch.nn.Parameter(torch.ones(1)), False
    iso = IsometryLoss(model, features="first")
    iso(x)  # before it is wrapped
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    output, reg = iso.with_output(x)
    reg.backward(retain_graph=True)
    output.square().mean().backward()
    assert_ranks_agree()

    pooled = IsometryLoss(ddp, features=None, process_group=dist.group.WORLD)
    for model.refresh in False, rank == 0:  # so that one rank has to repeat its pass
        (pooled(x) + ddp(x).square().mean()).backward()
        assert_ranks_agree()
    assert all(pickle.dumps(hook) for hook in ddp._forward_pre_hooks.values())
    if rank == 0:  # as for a saliency map, which must not wait for the others
        model(x).sum().backward()


def check_wrapper_discovery(rank, early_wrapper):
    def assert_gradient_is_averaged(loss, model):
        model.zero_grad()
        loss(torch.randn(2, 3, 4)[rank]).backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        dist.all_gather(both := [torch.empty_like(gradient) for _ in range(2)], gradient)
        assert torch.equal(*both) and gradient.any()

    def create_model():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))

    assert_gradient_is_averaged(IsometryLoss(early_wrapper.module, features=None), early_wrapper.module)
    model = create_model()
    loss, wrapper = IsometryLoss(model, features=None), DistributedDataParallel(model)
    assert_gradient_is_averaged(loss, model)
    del wrapper
    wrapper = DistributedDataParallel(model)
    assert_gradient_is_averaged(loss, model)

    newer_wrapper = DistributedDataParallel(model)
    with wrapper.no_sync():  # the replaced wrapper's state has no effect
        assert_gradient_is_averaged(loss, model)
    duplicate = copy.deepcopy(newer_wrapper)
    assert_gradient_is_averaged(IsometryLoss(duplicate.module, features=None), duplicate.module)

    model = create_model()
    _wrappers = [DistributedDataParallel(layer) for layer in model[::2]]
    assert_gradient_is_averaged(IsometryLoss(model, features=None), model)


def create_wrapper_before_import():
    """Return a wrapper that is registered as if it had been built, and frozen, before isofast's import."""
    wrapper = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()))
    del _ddp_registry._PARAMETER_IDS[wrapper]
    gc.freeze()
    _ddp_registry._register_existing_wrappers()
    return wrapper


class CheckpointedStack(torch.nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def check_checkpointed_fsdp(rank):
    def compute_objective(model, x, has_tangent_gradient):
        with second_order(model):
            output, tangent = torch.func.jvp(model, (x,), (x.cos(),))
        return (output - (tangent if has_tangent_gradient else tangent.detach())).square().sum()

    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(3)]
    reference = CheckpointedStack(blocks[0], CheckpointedStack(*blocks[1:]))
    model, x, mesh = copy.deepcopy(reference), torch.randn(2, 3, 4), dist.init_device_mesh("cpu", (2,))
    for module in (model[0], *model[1], model):
        fully_shard(module, mesh=mesh)
    for has_tangent_gradient in (False, True):
        model.zero_grad()
        with pytest.warns(UserWarning, match="FSDP"):
            compute_objective(model, x[rank], has_tangent_gradient).backward()
        expected = gradients(
            compute_objective(reference, x.flatten(0, 1), has_tangent_gradient) / 2, reference
        )
        assert relative_error([p.grad.full_tensor() for p in model.parameters()], expected) < 1e-5


def check_fsdp_second_derivatives(rank):
    def compute_penalty(model, x):
        with second_order(model):
            output = model(x := x.clone().requires_grad_())
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)[0].square().sum()

    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)]
    reference, x, mesh = (
        torch.nn.Sequential(*blocks),
        torch.randn(2, 3, 4),
        dist.init_device_mesh("cpu", (2,)),
    )
    model = copy.deepcopy(reference)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with pytest.raises(ValueError, match="FSDP2.*set_reshard_after_backward"):
        compute_penalty(model, x[rank]).backward()
    with second_order(model), forward_ad.dual_level(), pytest.raises(ValueError, match="FSDP2.*func.jvp"):
        model(forward_ad.make_dual(x[rank], x[rank].cos()))

    model.set_reshard_after_backward(False)
    penalty = compute_penalty(model, x[rank])
    model.set_reshard_after_backward(True)
    penalty.backward()
    expected = gradients(compute_penalty(reference, x.flatten(0, 1)) / 2, reference)
    assert relative_error([p.grad.full_tensor() for p in model.parameters()], expected) < 1e-5

    model.set_reshard_after_backward(False)
    with second_order(model):
        output, compute_vjp = torch.func.vjp(model, x[rank])
    with pytest.raises(ValueError, match="FSDP2"):
        compute_vjp(output)[0].square().sum().backward()


def check_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(0)
    reference, unet = small_unet(), small_unet()
    ddp = DistributedDataParallel(unet)
    _compiled.backend = lambda module, inputs: module  # the trace, without Inductor's minutes
    warnings.simplefilter("error", EagerWarning)
    forms = [
        (IsometryLoss(ddp), [summed, summed_the_other_way, shared, regularizer_last, regularizer_first]),
        (IsometryLoss(unet), [shared, regularizer_last]),
        (IsometryLoss(ddp, process_group=dist.group.WORLD), [summed, shared]),
        (IsometryLoss(ddp, max_samples=2, compile=True), [shared, regularizer_last]),
    ]
    for gate in GATES:
        x, t, probes = torch.randn(2, 2, 3, 4, 4), torch.tensor(gate), torch.randn(2, 2, 47)
        expected = [expected_gradient(reference, x, t, probes, pooled) for pooled in (False, True)]
        for i, (iso, steps) in enumerate(forms):
            for step in steps:
                unet.zero_grad()
                step(ddp, iso, x[rank], t[rank], probes[None, rank])
                error = relative_error([p.grad for p in unet.parameters()], expected[bool(iso.process_group)])
                assert error < 1e-4, (gate, i, step.__name__, error)
    check_func_jvp(rank)
    check_odd_orders(rank)
    check_wrapper_discovery(rank, create_wrapper_before_import())
    check_checkpointed_fsdp(rank)
    check_fsdp_second_derivatives(rank)

    t, y = torch.tensor(GATES[2]), torch.randn(2, 2, 64)
    pooled, single = PathLengthLoss(ddp, process_group=dist.group.WORLD), PathLengthLoss(reference)
    value = pooled(x[rank], t[rank], probes=y[None, rank])
    assert relative_error(value, single(x.flatten(0, 1), t.flatten(), probes=y.flatten(0, 1)[None])) < 1e-3
    assert relative_error(pooled.running_mean, single.running_mean) < 1e-5

    iso = IsometryLoss(reference)
    fully_shard(reference, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="FSDP"):
        iso(x[0], t[0])
    dist.destroy_process_group()


def test_two_ranks_give_the_gradient_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
