"""`Graphed` on a GPU, and on the CPU with a capture that records ATen calls and replays them."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isofast.graphs import WARM_UP_CALLS, Graphed, _graphed

CALLS = WARM_UP_CALLS + 3


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python on replay, and its results always land in the same tensors."""

    def __init__(self, pool):
        super().__init__()
        self.calls, self.memory, self.captured = [], pool or object(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, [] if op._schema.is_mutable else tree_leaves(result)))
        return result

    def pool(self):
        return self.memory

    @torch.no_grad()
    def replay(self):
        if not self.captured:  # recording did the work, which a real capture leaves to the first replay
            self.captured = True
            return
        for op, args, kwargs, targets in self.calls:
            with torch.autocast("cpu", enabled=False):
                results = tree_leaves(op(*args, **kwargs))
            for target, result in zip(targets, results, strict=False):
                if isinstance(target, torch.Tensor):
                    target.data.copy_(result)


def fake_capture(run, stream, pool, generators):
    with FakeGraph(pool) as graph:
        return graph, run()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(
            _graphed, "replay_stream", lambda devices: "stream" if len(devices) == 1 else None
        )
        monkeypatch.setattr(_graphed, "capture", fake_capture)
    return request.param


def test_without_a_gpu_tensor_it_is_the_function():
    graphed, x = Graphed(lambda x: x), torch.ones(2)
    assert all(graphed(x) is x and graphed(3) == 3 for _ in range(CALLS)) and graphed.num_graphs == 0


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_replay_runs_no_python_and_results_can_be_kept(device, mode):
    seen = []

    def fn(x, *, more):
        seen.append(x)
        return x, {"sum": x * more["factor"] + more["terms"][0], "nothing": None}

    graphed = Graphed(fn)
    with mode():
        inputs = [
            (torch.randn(2, 3, device=device), torch.randn(3, device=device).expand(2, 3))
            for _ in range(CALLS)
        ]
        results = [graphed(x, more={"factor": 2, "terms": [y]}) for x, y in inputs]
    assert len(seen) == WARM_UP_CALLS + 1 and graphed.num_graphs == 1
    for (x, y), (same, result) in zip(inputs, results, strict=True):
        assert torch.equal(same, x) and torch.equal(result["sum"], 2 * x + y) and result["nothing"] is None


def test_each_signature_has_its_own_graph_in_one_pool(device):
    def fn(x, factor):
        return (
            x
            * factor
            * (2 if torch.is_grad_enabled() else 3)
            * (5 if torch.is_autocast_enabled("cuda") else 7)
        )

    @contextlib.contextmanager
    def gpu_autocast():  # `torch.autocast` turns itself off where there is no GPU
        torch.set_autocast_enabled("cuda", True)
        yield
        torch.set_autocast_enabled("cuda", False)

    def tf32():
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=not torch.backends.cudnn.allow_tf32)

    graphed, plain = Graphed(fn), contextlib.nullcontext
    for _ in range(CALLS):
        x = torch.randint(9, (4, 4), device=device)
        cases = [(x, 1), (x, 1.0), (x, 2), (x[:2], 1), (x.T, 1), (x.float(), 1)]
        cases = [(plain, case) for case in cases] + [
            (mode, (x, 1)) for mode in (torch.no_grad, gpu_autocast, tf32)
        ]
        for mode, args in cases:
            with mode():
                torch.testing.assert_close(graphed(*args), fn(*args), rtol=0, atol=0, check_stride=True)
    assert graphed.num_graphs == len(cases)
    assert len({recording.graph.pool() for recording in graphed._recordings.values()}) == 1


def test_the_number_of_graphs_is_bounded(device):
    graphed, x = Graphed(torch.mul, max_graphs=2), torch.ones((), device=device)
    assert [int(graphed(x, i % 4)) for i in range(4 * CALLS)] == [0, 1, 2, 3] * CALLS
    assert graphed.num_graphs == 2 and copy.deepcopy(graphed).num_graphs == 0
    graphed.clear()
    assert graphed.num_graphs == 0


def test_a_training_step_has_the_effect_of_one_call_and_draws_fresh_numbers(device):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        generator = torch.Generator(device).manual_seed(1)

        def step(x):
            noise = torch.randn(x.shape, device=device, generator=generator) + torch.rand_like(x)
            loss = (model(x + noise) - x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        run = wrap(step, generators=[generator])
        losses = [run(torch.ones(2 + i % 2, 4, device=device)) for i in range(2 * CALLS)]
        generator.manual_seed(2)  # as a trainer does at each step
        return run, [*losses, run(torch.ones(2, 4, device=device)), *model.parameters()]

    graphed, actual = train(Graphed)
    torch.testing.assert_close(actual, train(lambda step, generators: step)[1])
    assert graphed.num_graphs == 2


def test_replay_sees_new_weights_under_autocast(device):
    layer, x = nn.Linear(8, 8, bias=False, device=device), torch.randn(2, 8, device=device)
    graphed = Graphed(lambda x: layer(x).detach())
    with torch.autocast(device, torch.bfloat16):
        before = layer(x).detach()  # fills the cache of cast weights
        for i in range(CALLS):
            assert torch.equal(graphed(x), before * 2**i)
            layer.weight.data *= 2
        assert graphed.num_graphs == 1 and torch.is_autocast_cache_enabled()


def test_no_derivative_is_lost(device):
    weight = torch.tensor(3.0, device=device, requires_grad=True)
    x = torch.tensor(2.0, device=device)
    square, scale = Graphed(torch.square), Graphed(lambda x: x * weight)
    for _ in range(CALLS):
        assert square(x) == 4
        assert torch.autograd.grad(square(weight), weight)[0] == 6
        assert torch.autograd.grad(scale(x), weight)[0] == 2
        assert torch.func.jvp(square, (x,), (x,))[1] == 8
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(square(forward_ad.make_dual(x, x.clone()))).tangent == 8
    assert (square.num_graphs, scale.num_graphs) == (1, 0)


def test_results_that_a_replay_cannot_renew_are_not_replayed(device):
    counter = iter(range(CALLS))
    graphed = Graphed(lambda x: (x, next(counter)))
    assert [graphed(torch.ones(1, device=device))[1] for _ in range(CALLS)] == list(range(CALLS))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writing_to_an_argument_is_refused(device, mode):
    with mode(), pytest.raises(ValueError, match="must not write"):
        Graphed(torch.Tensor.zero_)(torch.ones(2, device=device))


@pytest.mark.gpu
def test_a_cpu_tensor_is_never_baked_in():
    graphed, x = Graphed(torch.mul), torch.ones((), device="cuda")
    assert [int(graphed(x, torch.tensor(i))) for i in range(CALLS)] == list(range(CALLS))


@pytest.mark.gpu
def test_graphed_functions_nest():
    inner = Graphed(torch.square)
    outer = Graphed(lambda x: inner(x) + inner(x + 1))
    for i in range(CALLS):
        assert outer(torch.tensor(i, device="cuda")) == i**2 + (i + 1) ** 2
    assert outer.num_graphs == 1
