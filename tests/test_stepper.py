"""Who holds the sampler's working copies and graphs, and that the user's UNet never does."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import isofast
from isofast.diffusion import noise, sample, stepper
from isofast.diffusion.schedule import plan
from tests.models import small_model
from tests.support import relative_error

STEPS = 4  # two to warm up, one to capture and one that only replays


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    model = small_model()
    model.unet.to(request.param)
    return model


@pytest.fixture
def steppers(monkeypatch):
    """Weak references to all that get made."""
    made, init = [], stepper._Stepper.__init__

    def noting(self, *args):
        init(self, *args)
        made.append(weakref.ref(self))

    monkeypatch.setattr(stepper._Stepper, "__init__", noting)
    return made


def alive(steppers):
    return [reference() for reference in steppers if reference() is not None]


def draw(model, precision="fp32", steps=STEPS):
    return sample(model, noise(model, 1), steps, precision=precision)


def appearance(unet):
    modules = [(type(m), m.training, len(m._forward_hooks)) for m in unet.modules()]
    return modules, [(id(p), p.stride(), p.dtype) for p in unet.parameters()]


def test_repeated_calls_share_one_stepper_that_ends_with_the_model(model, steppers):
    model = copy.copy(model)  # the fixture holds on to its own
    images = [draw(model, "bf16") for _ in range(4)]
    assert len(steppers) == 2 and alive(steppers)[0].graphed.num_graphs == (model.device.type == "cuda")
    assert all(torch.equal(image, images[0]) for image in images)
    del model
    assert not alive(steppers)


@pytest.mark.parametrize("replaced", [False, True])
def test_new_weights_are_seen_and_end_the_keeping(model, steppers, replaced):
    with torch.inference_mode():
        old = [draw(model) for _ in range(2)][-1]
    assert alive(steppers)
    for weight in model.unet.parameters():
        if replaced:
            weight.data = weight.data * 0.5
        else:
            weight.data *= 0.5  # as a moving average does, leaving no trace in the version counter
    new = draw(model)
    assert not alive(steppers)
    assert relative_error(new, draw(copy.deepcopy(model))) < 1e-3 and relative_error(new, old) > 0.05
    draw(model, steps=1)
    assert not alive(steppers)


@pytest.mark.slow
@pytest.mark.parametrize("sign", ["train mode", "gradients"])
def test_a_unet_in_training_gets_its_memory_back(model, steppers, sign):
    if sign == "train mode":
        model.unet.train()
    else:
        model.unet.conv_in.bias.grad = torch.ones_like(model.unet.conv_in.bias)
    draw(model, "bf16")  # the first capture makes cuBLAS's workspaces
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    draw(model, "bf16")
    torch.cuda.empty_cache()
    assert len(steppers) == 2 and not alive(steppers) and torch.cuda.memory_reserved() == before


def test_the_unet_is_untouched_even_during_the_call(model):
    """So no interruption, wherever it falls, can leave anything in it."""
    before = appearance(model.unet.train())
    [step] = plan(model, 1, None)
    with torch.no_grad(), stepper.stepping(model, "bf16") as denoise:
        assert denoise(noise(model, 1), step, None, None).isfinite().all()
        assert appearance(model.unet) == before


@pytest.mark.parametrize("hooked", [False, True])
def test_two_threads_sample_one_unet(model, hooked, monkeypatch):
    model.unet.mid_block.resnets[0].dropout.p = 0.5
    if hooked:
        model.unet.mid_block.register_forward_hook(lambda *_: None)
    before, precisions = appearance(model.unet.train()), ("bf16", "fp16")
    expected = [draw(model, precision) for precision in precisions]
    if not hooked:  # in which case they would take turns
        both, advance = threading.Barrier(2, timeout=60), stepper.advance
        first = set()

        def meeting(*args):
            if threading.get_ident() not in first:
                first.add(threading.get_ident())
                both.wait()
            return advance(*args)

        monkeypatch.setattr(stepper, "advance", meeting)
    with ThreadPoolExecutor(2) as pool:
        images = list(pool.map(lambda precision: draw(model, precision), precisions))
    assert relative_error(images, expected) < 1e-3 and appearance(model.unet) == before


def test_a_users_hook_gets_their_own_module_at_every_step(model):
    calls = []
    isofast.patch(model.unet).mid_block.register_forward_hook(lambda module, *_: calls.append(module))
    draw(model)
    assert calls == [model.unet.mid_block] * STEPS


def test_a_wrapped_forward_runs_in_eval_mode():
    model = small_model()
    expected = draw(model)
    model.unet.train().mid_block.resnets[0].dropout.p = 0.5
    model.unet.forward = model.unet.forward
    assert relative_error(draw(model), expected) < 1e-4
