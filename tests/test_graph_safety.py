"""Our CUDA graphs beside other people's, after a failed capture, and on a card that is too small."""

import gc

import pytest
import torch
import torch.nn.functional as F

from isofast.graphs import WARM_UP_CALLS, CaptureWarning, Graphed, GraphMemoryWarning, with_room
from tests.support import gpu_memory

pytestmark = pytest.mark.gpu

MIB = 2**20
POOLED_STREAMS = 32  # torch hands them out in turn


def products(x):
    """Needs cuBLAS's and cuBLASLt's workspaces, and autograd's thread's."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad((F.linear(x, x, x[0]) @ x).sum(), x)[0]


def captured(fn=products):
    graphed, x = Graphed(fn), torch.ones(16, 16, device="cuda")
    for _ in range(WARM_UP_CALLS + 1):
        graphed(x)
    assert graphed.num_graphs == 1
    return graphed


def by_the_book(stream):
    """A user's graph of `products`, warmed up and captured as torch's manual says."""
    graph, static = torch.cuda.CUDAGraph(), torch.ones(16, 16, device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        products(static)
    with torch.cuda.graph(graph, stream=stream):
        result = products(static)

    def replay(x):
        static.copy_(x)
        graph.replay()
        return result

    return replay


def assert_sound(*functions):
    torch.cuda.empty_cache()  # unmaps any workspace that was freed
    x = torch.randn(16, 16, device="cuda")
    for function in functions:
        torch.testing.assert_close(function(x), products(x), rtol=1e-4, atol=1e-4)


def test_ours_survive_each_other():
    first, second = captured(), captured()
    for _ in range(2):
        captured().clear()
        assert_sound(first, second)
    first.clear()
    assert_sound(second)


def test_theirs_survive_our_captures_and_their_end():
    streams = [torch.cuda.Stream() for _ in range(POOLED_STREAMS)]
    theirs = [by_the_book(stream) for stream in streams[::3]]
    first = captured()
    theirs += [by_the_book(stream) for stream in streams[1::3]]
    second = captured()
    theirs += [by_the_book(stream) for stream in streams[2::3]]
    assert_sound(*theirs)
    first.clear(), second.clear()
    assert_sound(*theirs)


def test_ours_survive_the_end_of_theirs():
    ours = captured()
    for _ in range(POOLED_STREAMS):
        by_the_book(torch.cuda.Stream())
    assert_sound(ours)


def test_ours_survive_inductor_freeing_every_workspace():
    first, second = captured(), captured()
    first.clear()
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does before and after each recording
    assert_sound(second)
    torch._C._cuda_clearCublasWorkspaces()
    third = captured()
    second.clear()
    assert_sound(third)


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def hungry(x, size=256 * MIB):
    noise = torch.rand_like(x)
    torch.empty(size, dtype=torch.uint8, device=x.device)
    return products(x) + noise


def test_a_graph_gives_all_its_memory_back():
    captured().clear()
    before, graphed = reserved(), captured(hungry)
    assert reserved() >= before + 256 * MIB
    graphed.clear()
    assert reserved() == before


def calls(function, sizes):
    torch.manual_seed(0)
    return [function(torch.ones(size, size, device="cuda")) for size in sizes]


def wait(x):
    x.sum().item()


def upload(x):
    torch.ones(2).to(x.device)


def refuse(x):
    if torch.cuda.is_current_stream_capturing():
        raise KeyError("not in a capture")


@pytest.mark.parametrize("fault", [wait, upload, refuse])
def test_after_a_failed_capture_calls_go_on_eagerly(fault):
    generator, count = torch.Generator("cuda"), torch.zeros((), device="cuda")

    def fn(x):
        count.add_(1)
        y = hungry(x) + torch.rand(x.shape, generator=generator, device="cuda")
        fault(x)
        return y

    def run(function):
        generator.manual_seed(1)
        return calls(function, [4] * 5)

    other, expected, graphed = captured(), run(fn), Graphed(fn, generators=[generator])
    before = reserved()
    with pytest.warns(CaptureWarning) as warned:
        torch.testing.assert_close(run(graphed), expected, rtol=0, atol=0)
    assert (len(warned), int(count), graphed.num_graphs, other.num_graphs) == (1, 10, 0, 1)
    assert reserved() < before + 16 * MIB and torch.ones(2).pin_memory().is_pinned()
    assert_sound(other, captured())


def test_a_capture_that_is_interrupted_leaves_the_gpu_usable():
    def fn(x):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return x + 1

    with pytest.raises(KeyboardInterrupt):
        captured(fn)
    assert_sound(captured())


def more_in_a_capture(x):
    return hungry(x, (512 if torch.cuda.is_current_stream_capturing() else 256) * MIB)


@pytest.mark.parametrize(
    ("fn", "max_graphs"),
    [(hungry, 2), (hungry, 1), (more_in_a_capture, 2)],
    ids=["second warm-up", "beyond max_graphs", "capture"],
)
def test_what_fits_eagerly_fits_with_graphs(fn, max_graphs):
    captured().clear()
    sizes, graphed = [4, 4, 4, 8, 4, 8, 8, 8], Graphed(fn, max_graphs=max_graphs)
    with gpu_memory(400 * MIB):
        expected = calls(fn, sizes)
        with pytest.warns(GraphMemoryWarning):
            torch.testing.assert_close(calls(graphed, sizes), expected, rtol=0, atol=0)
    assert graphed.num_graphs == 0


def test_other_work_gets_the_graphs_memory_and_a_real_shortage_is_raised():
    graphed, x = captured(hungry), torch.ones(2, 2, device="cuda")
    with gpu_memory(100 * MIB):
        assert with_room(hungry, x, MIB).isfinite().all() and graphed.num_graphs == 1
        with pytest.warns(GraphMemoryWarning):
            assert with_room(hungry, x).isfinite().all() and graphed.num_graphs == 0
        for too_much in (lambda: with_room(hungry, x, 512 * MIB), lambda: graphed(x, 512 * MIB)):
            with pytest.raises(torch.OutOfMemoryError):
                too_much()
