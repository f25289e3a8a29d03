"""The loss with its backward pass, all samples active, beside every stock form of it."""

import contextlib
import functools
import time

import pytest
import torch

import isofast
from bench import peers
from bench.harness import ON_GPU, TINY, autocast, build, build_inputs, features, one_thread, training
from isofast.benchmark.stock import capture_graph

HEADLINE = [("cifar", 128), ("ddpm256", 1)] if ON_GPU else [("cifar", 4)]
OTHERS = [("ddpm256", 8), ("ldm", 2), ("ldm", 16), ("adm", 4)] if ON_GPU else [("cifar", 16)]
UNETS = [pytest.param(*w, marks=pytest.mark.headline) for w in HEADLINE] + OTHERS
TRANSFORMERS = [("sd15", 2), ("dit", 32), ("dit-xl", 8), ("flux", 1)] if ON_GPU else [("sd15", 1), ("dit", 4)]
SMALL = [("cifar", 1), ("cifar", 8)] if ON_GPU else [("tiny", 2)]  # where the time is the host's
WORKLOADS = UNETS + TRANSFORMERS + SMALL
COMPILED = [*HEADLINE[:1], *SMALL, TRANSFORMERS[1]]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
# How far a form may be from isofast's float32 result. For bf16, it is what the tests allow a gradient.
TOLERANCE = 0.06 if ON_GPU else 1e-3

pytestmark = pytest.mark.filterwarnings("error::isofast.regularizer.EagerWarning")


@pytest.fixture(autouse=True)
def threads(name):
    with one_thread() if name == "tiny" else contextlib.nullcontext():
        yield


def problem(name, batch, layout="contiguous"):
    unet = build(name).to(memory_format=LAYOUTS[layout])
    return unet, *build_inputs(name, unet, batch)


def our_loss(unet, data, kwargs, **options):
    (x, t, v), iso = data, isofast.IsometryLoss(unet, gamma=0, features=features(unet), **options)
    return lambda: iso(x, timestep=t, probes=v[None], **kwargs)


def fingerprint(unet, value):
    """With the gradient of the last weight before the features, which no LayerNorm of torch's spoils."""
    if features(unet) is None:
        return value, unet.proj_out.weight.grad.clone()
    block = unet.get_submodule(features(unet))
    return value, (block.ff.net[-1] if hasattr(block, "ff") else block.resnets[-1].conv2).weight.grad.clone()


@functools.cache
def expected(name, batch):
    unet, data, kwargs = problem(name, batch)
    (value := our_loss(unet, data, kwargs)()).backward()
    return fingerprint(unet, value.detach())


def time_loss(measure, form, name, batch, unet, loss, graphed=False):
    run = training(unet, loss)
    try:
        exact, began = expected(name, batch), time.perf_counter()
        found = fingerprint(unet, run())
        first = round(time.perf_counter() - began, 2)  # with any compiling
        for ours, theirs in zip(exact, found, strict=True):
            assert (ours - theirs).norm() < TOLERANCE * ours.norm()
        if graphed:  # whose memory is reserved by the capture
            run, found = capture_graph(run), None
        effort = (
            {"memory": not graphed}
            if ON_GPU
            else {"tiny": {"rounds": 50}, "sd15": {"rounds": 3, "warmup": 0}}.get(name, {})
        )
        measure(run, group=f"loss {name} batch {batch}", form=form, first_call_seconds=first, **effort)
    except torch.OutOfMemoryError:
        pytest.skip(f"{form} does not fit in memory")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cuda_graph", [None, False] if ON_GPU else [None])
@pytest.mark.parametrize("name, batch", WORKLOADS)
def test_isofast(measure, name, batch, cuda_graph, layout):
    unet, data, kwargs = problem(name, batch, layout)
    loss = our_loss(unet, data, kwargs, cuda_graph=cuda_graph)
    time_loss(measure, "isofast" if cuda_graph is None else "isofast eager", name, batch, unet, loss)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["authors", "double_backward", "func"])
@pytest.mark.parametrize("name, batch", WORKLOADS)
def test_stock(measure, name, batch, form, layout):
    unet, data, kwargs = problem(name, batch, layout)
    if form == "func" and (layout == "channels_last" or (name, batch) in TRANSFORMERS):
        peers.write_out_norms(unet)
    time_loss(measure, form, name, batch, unet, lambda: getattr(peers, form)(unet, *data, **kwargs))


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name, batch", WORKLOADS)
def test_stock_graphed(measure, name, batch, layout):
    unet, data, kwargs = problem(name, batch, layout)
    loss = functools.partial(peers.double_backward, unet, *data, **kwargs)
    time_loss(measure, "double_backward graphed", name, batch, unet, loss, graphed=True)


# Neither of these is a headline benchmark, since compiling takes minutes.


@pytest.mark.parametrize("name, batch", COMPILED)
def test_isofast_compiled(measure, name, batch, monkeypatch):
    if TINY:  # Inductor cannot run in a rehearsal, but the trace can
        monkeypatch.setattr("isofast.regularizer._compiled.backend", lambda half, _: half)
    unet, data, kwargs = problem(name, batch, "channels_last")
    loss = our_loss(unet, data, kwargs, compile=True)
    time_loss(measure, "isofast compiled", name, batch, unet, loss)


@pytest.mark.parametrize("name, batch", COMPILED)
def test_stock_compiled(measure, name, batch):
    unet, data, kwargs = problem(name, batch, "channels_last")
    torch.compiler.reset()
    mode = "reduce-overhead" if ON_GPU and (name, batch) in SMALL else None
    compiled = torch.compile(peers.func, dynamic=False, mode=mode)
    peers.write_out_norms(unet)
    time_loss(measure, "func compiled", name, batch, unet, lambda: compiled(unet, *data, **kwargs))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["stock plain", "stock shared", "isofast plain", "isofast shared"])
@pytest.mark.parametrize("name, batch", UNETS + TRANSFORMERS[:1] * ON_GPU)
def test_with_output(measure, name, batch, form, layout):
    """Forward and backward of the whole UNet. What sharing adds is each "shared" less its "plain"."""
    unet, (x, t, v), kwargs = problem(name, batch, layout)
    iso = isofast.IsometryLoss(unet)
    if form == "isofast plain":
        isofast.patch(unet)

    def loss():
        if form == "stock shared":
            output, reg = peers.double_backward_with_output(unet, x, t, v, **kwargs)
        elif form == "isofast shared":
            output, reg = iso.with_output(x, t, probes=v[None], **kwargs)
        else:
            output, reg = unet(x, t, **kwargs), 0
        return output.sample.float().square().mean() + reg

    run = training(unet, loss)
    with torch.no_grad(), autocast():
        wanted = unet(x, t, **kwargs).sample.float().square().mean()
    wanted += expected(name, batch)[0] if form.endswith("shared") else 0
    assert run().item() == pytest.approx(wanted.item(), rel=2e-2 if ON_GPU else 1e-4)
    measure(run, group=f"with_output {name} batch {batch}", form=form)
