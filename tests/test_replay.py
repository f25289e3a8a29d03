"""By default, the losses replay CUDA graphs. The results must equal those of `cuda_graph=False`."""

import contextlib
import copy
import functools
import gc
import logging
import pickle
import sys

import peft
import pytest
import torch
import torch.distributed as dist
from diffusers import DDPMScheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from isofast import IsometryLoss, PathLengthLoss, StepVariationLoss
from isofast.graphs import WARM_UP_CALLS, EvictableGraphs
from isofast.regularizer import _plans
from tests.oracle import gradients
from tests.support import gpu_memory, relative_error, tiny_unet

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MIB = 2**20
CALLS_BEFORE_REPLAY = WARM_UP_CALLS + 1  # the last one captures


def build_mlp(dropout=0.0, width=8):
    layers = nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 4), nn.Tanh()
    return nn.Sequential(*layers).cuda()


def create_losses(model, loss_class=IsometryLoss, **options):
    """The default loss, and its eager reference."""
    return loss_class(model, **options), loss_class(model, cuda_graph=False, **options)


def call_seeded(loss, *args, seed=1, **kwargs):
    torch.manual_seed(seed)
    return loss(*args, generator=torch.Generator("cuda").manual_seed(seed + 1), **kwargs)


def assert_calls_match(losses, model, *args, tolerance=1e-4, **kwargs):
    results = []
    for loss in losses:
        value = call_seeded(loss, *args, **kwargs)
        results.append([value, loss.last_means, *gradients(value, model)])
    assert relative_error(*results) < tolerance


def warm_up(losses, model, *args, **kwargs):
    for _ in range(CALLS_BEFORE_REPLAY + 1):
        assert_calls_match(losses, model, *args, **kwargs)
    assert losses[0].replay_count == 1


@pytest.mark.parametrize("loss_class", [IsometryLoss, StepVariationLoss])
def test_a_unet_with_a_lora_replays(loss_class):
    config = peft.LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_unet(), config).cuda()
    losses = create_losses(model, loss_class, scheduler=DDPMScheduler())
    for step in range(CALLS_BEFORE_REPLAY + 1):
        x, t = torch.randn(2, 3, 4, 4, device="cuda"), torch.tensor([900 - step, 600], device="cuda")
        assert_calls_match(losses, model, x, t)
        for weight in model.parameters():
            weight.data *= 1.02
    assert losses[0].replay_count == 1


def test_few_graphs_serve_every_count_of_active_samples():
    model = build_mlp()
    losses, x = create_losses(model, features=None), torch.randn(64, 4, device="cuda")
    counts = [*range(25, 33)] * 2
    for count in counts:
        assert_calls_match(losses, model, x, active=torch.randperm(64) < count)
    assert losses[0].replay_count == len(counts) - 2 * CALLS_BEFORE_REPLAY


def test_two_calls_share_one_backward_pass_that_can_be_repeated():
    model, x = build_mlp(), torch.randn(2, 3, 4, device="cuda", requires_grad=True)
    losses, results = create_losses(model, features=None), []
    warm_up(losses, model, x[0])
    for loss in losses:
        total = 2 * call_seeded(loss, x[0]) + 3 * call_seeded(loss, x[1], seed=2)
        sources = [x, *model.parameters()]
        results.append([*torch.autograd.grad(total, sources, retain_graph=True), *gradients(total, model, x)])
    assert losses[0].replay_count == 3 and relative_error(*results) < 1e-4


@pytest.mark.parametrize("loss_class", [IsometryLoss, PathLengthLoss])
def test_create_graph_gives_the_eager_second_derivative(loss_class):
    model, x = build_mlp(dropout=0.3), torch.randn(3, 4, device="cuda")
    losses, results = create_losses(model, loss_class, features=None), []
    warm_up(losses, model, x.clone().requires_grad_())
    for loss in losses:
        value = call_seeded(loss, x * model[3].bias)  # the sample depends on a weight too
        torch.manual_seed(5)
        first = torch.autograd.grad(value.square(), list(model.parameters()), create_graph=True)
        results.append([*first, *gradients(sum(g.square().sum() for g in first), model)])
    assert losses[0].replay_count == 2 and relative_error(*results) < 1e-4


def test_create_graph_rejects_a_model_that_changed_after_the_call():
    model, x = build_mlp(dropout=0.3), torch.randn(3, 4, device="cuda")
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    value = losses[0](x)
    model.eval()
    with pytest.raises(RuntimeError, match="has changed since the call"):
        torch.autograd.grad(value, model[0].weight, create_graph=True)


def test_a_user_hook_runs_in_every_call_and_replay_resumes_without_it():
    model, x, outputs = build_mlp(), torch.randn(3, 4, device="cuda"), []
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    with model[0].register_forward_hook(lambda _, __, h: outputs.append(h) or h.sin()):
        for _ in range(CALLS_BEFORE_REPLAY + 1):
            assert_calls_match(losses, model, x)
    assert len(outputs) == 2 * (CALLS_BEFORE_REPLAY + 1) and losses[0].replay_count == 1
    assert_calls_match(losses, model, x)
    assert losses[0].replay_count == 2


def test_gradient_hooks_run_once_for_each_backward_pass():
    model, x, seen = build_mlp(), torch.randn(3, 4, device="cuda"), []
    model[0].weight.register_hook(lambda gradient: seen.append(1) or 2 * gradient)
    warm_up(create_losses(model, features=None), model, x)
    assert len(seen) == 2 * (CALLS_BEFORE_REPLAY + 1)


@contextlib.contextmanager
def use_deterministic_algorithms():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:Deterministic behavior was enabled")
def test_deterministic_mode_and_an_enclosing_checkpoint_stay_eager():
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    loss = IsometryLoss(model, features=None)
    for _ in range(CALLS_BEFORE_REPLAY + 1):
        with use_deterministic_algorithms():
            loss(x).backward()
        checkpoint(loss, x, use_reentrant=False).backward()
    assert loss.replay_count == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"host_share": 0.3}, "bound by the GPU"), ({"gradient_bytes": 2**33}, "more memory than")],
)
def test_an_unfavorable_profile_stays_eager(change, reason, monkeypatch, caplog):
    profile_pass, model, x = _plans.profile_pass, build_mlp(), torch.randn(3, 4, device="cuda")
    monkeypatch.setenv("ISOFAST_AUTOTUNE", "1")
    monkeypatch.setattr(_plans, "profile_pass", lambda *args: profile_pass(*args)._replace(**change))
    losses = create_losses(model, features=None)
    with caplog.at_level(logging.INFO, "isofast"):
        for _ in range(CALLS_BEFORE_REPLAY + 1):
            assert_calls_match(losses, model, x)
    assert losses[0].replay_count == 0 and reason in caplog.text


def test_a_replay_that_differs_from_the_eager_result_is_discarded(monkeypatch, caplog):
    replay_backward = EvictableGraphs._replay_backward
    monkeypatch.setattr(
        EvictableGraphs, "_replay_backward", lambda *a: [1.1 * g for g in replay_backward(*a)]
    )
    model, x = build_mlp(dropout=0.3), torch.randn(3, 4, device="cuda")
    losses = create_losses(model, features=None)
    with caplog.at_level(logging.INFO, "isofast"):
        for _ in range(CALLS_BEFORE_REPLAY + 1):
            assert_calls_match(losses, model, x)
    assert losses[0].replay_count == 0 and "differs from the eager result" in caplog.text


def test_the_callers_allocations_evict_the_graphs_and_are_never_overwritten():
    model, x = build_mlp(width=4096), torch.randn(256, 4, device="cuda")
    warm_up(create_losses(model, features=None), model, x[:2])  # allocates the permanent workspaces
    losses = create_losses(model, features=None)
    with gpu_memory(600 * MIB):
        initial_bytes = torch.cuda.memory_reserved()
        warm_up(losses, model, x)
        assert torch.cuda.memory_reserved() > 40 * MIB + initial_bytes
        torch.empty(590 * MIB, dtype=torch.uint8, device="cuda")  # fits only in place of the graphs' memory
        sentinels = [torch.ones(MIB, device="cuda") for _ in range(16)]
        for _ in range(2):
            assert_calls_match(losses, model, x)
        assert losses[0].replay_count == 1 and all(bool((t == 1).all()) for t in sentinels)
    for _ in range(4):
        losses[0](x)
    assert_calls_match(losses, model, x)
    assert losses[0].replay_count > 1


def test_emptying_the_cache_between_calls_or_before_backward_changes_nothing():
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    for _ in range(3):
        values = [call_seeded(loss, x) for loss in losses]
        torch.cuda.empty_cache()
        sentinel = torch.ones(MIB // 8, device="cuda")
        assert relative_error(*(gradients(value, model) for value in values)) < 1e-4
        assert_calls_match(losses, model, x)
        assert (sentinel == 1).all()


def test_moving_the_model_frees_its_weights_and_replay_follows_it_back():
    model, x = build_mlp(width=4096), torch.randn(2, 4, device="cuda")
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    model.cpu()
    assert allocated_bytes - torch.cuda.memory_allocated() >= sum(w.nbytes for w in model.parameters())
    model.cuda()
    for _ in range(2):
        assert_calls_match(losses, model, x)
    assert losses[0].replay_count >= 2


def test_a_call_that_is_not_replayed_is_not_padded(monkeypatch):
    model, row_counts, compute_loss = build_mlp(), [], _plans.PlanCache.compute_loss

    def count_rows(plans, request, *args):
        row_counts.append(len(request.x))
        return compute_loss(plans, request, *args)

    monkeypatch.setattr(_plans.PlanCache, "compute_loss", count_rows)
    IsometryLoss(model, features=None, max_samples=32)(torch.randn(64, 4).cuda(), active=torch.arange(64) < 2)
    assert row_counts == [2]


def test_stale_plans_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(_plans, "_MAX_PLANS", 2)
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    losses, old_weights = create_losses(model, features=None), []
    warm_up(losses, model, x)
    for _ in range(2):
        old_weights.append(model[0].weight.data)
        model[0].weight.data = 1.1 * model[0].weight.data
        for _ in range(2):
            assert_calls_match(losses, model, x)
    assert losses[0].replay_count == 3


def test_a_tensor_that_a_library_cache_drops_stays_allocated(monkeypatch):
    @functools.cache
    def get_scale():
        return torch.full((8,), 2.0, device="cuda")

    # The guard does not follow a library's globals.
    monkeypatch.setattr(torch, "tanh", lambda h: (h * get_scale()[: h.shape[1]]).sin())
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    get_scale.cache_clear()
    sentinels = [torch.zeros(8, device="cuda") for _ in range(200)]
    assert_calls_match(losses, model, x)
    assert losses[0].replay_count == 2 and sentinels


def test_batched_cotangents_and_the_sync_debug_mode_work():
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    losses, cotangents = create_losses(model, features=None), torch.tensor([1.0, 2.0]).cuda()
    for loss in losses:
        loss(x)
    try:
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(CALLS_BEFORE_REPLAY):
            losses[0](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses[0](x)
    results = [
        torch.autograd.grad(call_seeded(loss, x), model[0].weight, cotangents, is_grads_batched=True)
        for loss in losses
    ]
    assert losses[0].replay_count == 1 and relative_error(*results) < 1e-4


def test_each_call_reduces_over_the_process_group_once(monkeypatch):
    def add_other_rank(pooled, group):
        calls.append(group)
        pooled *= 1.5

    monkeypatch.setattr(dist, "all_reduce", add_other_rank)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    model, x, calls = build_mlp(), torch.randn(3, 4, device="cuda"), []
    warm_up(create_losses(model, features=None, process_group="group"), model, x)
    assert len(calls) == 2 * (CALLS_BEFORE_REPLAY + 1)


@pytest.mark.skipif(
    torch.__version__ < "2.16" and "tests.rehearsal" in sys.modules,
    reason="in older versions, gloo's threads fail under the rehearsal's dispatch mode",
)
def test_ddp_reduces_the_replayed_gradients(tmp_path, monkeypatch):
    def double_bucket(_, bucket):
        future = torch.futures.Future()
        future.set_result(2 * bucket.buffer())
        return future

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = build_mlp(), torch.randn(3, 4, device="cuda")
        reference = copy.deepcopy(model)
        ddp = DistributedDataParallel(model)
        ddp.register_comm_hook(None, double_bucket)
        loss = IsometryLoss(ddp, features=None, process_group=dist.group.WORLD)
        expected = call_seeded(IsometryLoss(reference, features=None), x) + reference(x).square().sum()
        expected = [2 * gradient for gradient in gradients(expected, reference)]
        for _ in range(CALLS_BEFORE_REPLAY + 2):
            model.zero_grad()
            (ddp(x).square().sum() + call_seeded(loss, x)).backward()
            assert relative_error([weight.grad for weight in model.parameters()], expected) < 1e-4
        assert loss.replay_count == 2
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_a_replaying_loss_uses_its_own_model(duplicate):
    model, x = build_mlp(), torch.randn(3, 4, device="cuda")
    losses = create_losses(model, features=None)
    warm_up(losses, model, x)
    losses, model = duplicate((losses, model))
    model[0].weight.data *= 2
    assert_calls_match(losses, model, x)
