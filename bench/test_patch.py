"""An ordinary forward and backward pass of a patched UNet, beside the stock one, from tiny to large."""

import pytest

import isofast
from bench.harness import ON_GPU, training
from bench.test_loss import problem, threads  # noqa: F401  (a fixture)

SIZES = [("cifar", 1), ("cifar", 16), ("cifar", 128)]
SIZES = SIZES if ON_GPU else [("tiny", 2), ("tiny", 32), ("tiny", 256), ("cifar", 1), ("cifar", 4)]


@pytest.mark.parametrize("form", ["patched", "stock"])
@pytest.mark.parametrize("name, batch", SIZES)
def test_patch(measure, name, batch, form):
    unet, (x, t, _), _ = problem(name, batch)
    run = training(unet, lambda: unet(x, t).sample.float().square().mean())
    expected = run().item()
    if form == "patched":
        isofast.patch(unet)
    assert run().item() == pytest.approx(expected, rel=2e-2 if ON_GPU else 1e-4)
    measure(run, f"ordinary pass {name} batch {batch}", rounds=21 if name == "tiny" else None, form=form)
