"""The loss inside other people's trainers, against a plain float32 run on the same micro-batches."""

import copy
import runpy
import sys
from pathlib import Path

import lightning
import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.harness import peak_memory
from isofast import IsometryLoss, PathLengthLoss
from tests.oracle import gradients, slope, stock_loss
from tests.support import DEVICE, relative_error, small_unet

EXAMPLES = Path(__file__).parents[1] / "examples"


def batch(t=(900, 100, 600), size=8):
    x = torch.randn(len(t), 3, size, size, device=DEVICE)
    return x, torch.tensor(t, device=DEVICE), torch.randn(1, len(t), x[0].numel() - 1, device=DEVICE)


def stock_step(unet, x, t, probes):
    return unet(x, t).sample.square().mean() + stock_loss(unet, x, t, probes)


def one_line(model, x, t, probes):
    return model(x, t).sample.double().square().mean() + IsometryLoss(model)(x, t, probes=probes)


def shared(model, x, t, probes):
    output, reg = IsometryLoss(model).with_output(x, t, probes=probes)
    return output.sample.double().square().mean() + reg


STEPS = pytest.mark.parametrize("step", [one_line, shared])
GATES = pytest.mark.parametrize("t", [(900, 100, 600), (900, 600)])


@pytest.fixture
def unet():
    return small_unet().to(DEVICE)


@pytest.fixture
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def grads_of(model):
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]


@STEPS
@GATES
def test_bfloat16_autocast(unet, step, t):
    data = batch(t)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = step(unet, *data)
    assert relative_error(gradients(loss, unet), gradients(stock_step(unet, *data), unet)) < 0.06


@pytest.mark.parametrize("weight, gain", [(1e-9, 1), (1e-4, 300), (1, 1e-2)])
@pytest.mark.parametrize("method", ["forward", "with_output"])
def test_float16_keeps_the_gradient_at_any_weight_and_trace(unet, weight, gain, method):
    x, t, probes = batch()
    x.requires_grad_()
    with torch.no_grad():
        unet.mid_block.resnets[-1].conv2.weight *= gain
    expected = gradients(weight * stock_loss(unet, x, t, probes), unet, x)
    scaler, iso = torch.amp.GradScaler(DEVICE), IsometryLoss(unet)
    with torch.autocast(DEVICE, torch.float16):
        reg = iso(x, t, probes=probes) if method == "forward" else iso.with_output(x, t, probes=probes)[1]
    scaler.scale(weight * reg).backward()
    actual = [g / scaler.get_scale() for g in (*grads_of(unet), x.grad)]
    assert relative_error(actual, expected) < 0.02
    assert gain < 300 or iso.last_traces.min() > torch.finfo(torch.float16).max


@pytest.mark.parametrize("precision", [None, torch.float16])
def test_hooks_on_weights_get_tensors(unet, precision):
    x, t, probes = batch()
    expected = gradients(2 * stock_loss(unet, x, t, probes), unet)
    for weight in unet.parameters():
        weight.register_hook(lambda grad: 2 * grad)
    with torch.autocast(DEVICE, precision, enabled=precision is not None):
        loss = IsometryLoss(unet)(x, t, probes=probes)
    loss.backward()
    assert relative_error(grads_of(unet), expected) < 0.02


def test_float16_reaches_a_weight_outside_the_model():
    model, stray = nn.Linear(4, 3), torch.ones(4, requires_grad=True)
    model.register_forward_pre_hook(lambda _, args: args[0] * stray)
    iso, x, v = IsometryLoss(model, features=None), torch.randn(2, 4), torch.randn(1, 2, 3)
    with torch.autocast("cpu", torch.float16):
        loss = iso(x, probes=v)
    assert relative_error(gradients(loss, model, stray), gradients(iso(x, probes=v), model, stray)) < 0.01
    stray.register_hook(lambda grad: 2 * grad)
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="neither its parameter"):
        iso(x)


@GATES
def test_cuda_graph_replays_see_new_weights_and_masks(unet, t):
    iso = IsometryLoss(unet, cuda_graph=True)
    for _ in range(5 if DEVICE == "cuda" else 2):
        x, steps, probes = batch(t := t[::-1])
        actual = gradients(iso(x, steps, probes=probes), unet)
        assert relative_error(actual, gradients(stock_loss(unet, x, steps, probes), unet)) < 1e-4
        with torch.no_grad():
            unet.conv_in.weight += 0.01
    assert iso(x, steps) != iso(x, steps)
    assert DEVICE == "cpu" or iso._plans.graph_count == 1
    assert all(iso(x, 700).isfinite() for _ in range(4))


@STEPS
@GATES
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
def test_gradient_checkpointing_repeats_dropout(step, t, precision):
    unet, data, results = small_unet(dropout=0.3).to(DEVICE), batch(t, size=12), []
    for _ in range(2):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, precision, enabled=precision is not None):
            loss = step(unet, *data)
        results.append(gradients(loss, unet))
        unet.enable_gradient_checkpointing()
    assert relative_error(*results) < {None: 1e-5, torch.bfloat16: 0.02, torch.float16: 3e-3}[precision]


@STEPS
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
def test_gradients_share_no_memory(unet, step, checkpointing, precision):
    if checkpointing:
        unet.enable_gradient_checkpointing()
    with torch.autocast(DEVICE, precision, enabled=precision is not None):
        loss = step(unet, *batch())
    loss.backward()
    for i, grad in enumerate(grads_of(unet)):
        grad.fill_(i)
    assert all((grad == i).all() for i, grad in enumerate(grads_of(unet)))


def test_gradient_checkpointing_halves_the_peak_memory():
    unet, (x, t, _) = small_unet(layers_per_block=3).to(DEVICE), batch((900,) * 16, size=16)
    plain = peak_memory(lambda: IsometryLoss(unet)(x, t).backward())
    unet.enable_gradient_checkpointing()
    assert peak_memory(lambda: IsometryLoss(unet)(x, t).backward()) < plain / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_calls_torch_checkpoint(reentrant):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.SiLU(), nn.Linear(6, 3)).double()
    iso, x, v = IsometryLoss(model, features=None), torch.randn(3, 4).double(), torch.randn(1, 3, 3)
    expected = gradients(iso(x, probes=v), model)
    model.forward = lambda x: checkpoint(nn.Sequential.forward, model, x, use_reentrant=reentrant)
    assert relative_error(gradients(iso(x, probes=v), model), expected) < 1e-12


@STEPS
def test_dropout_gradient_equals_finite_differences(step):
    unet, (x, t, probes) = small_unet(dropout=0.3).double().to(DEVICE), batch(size=4)

    def loss():
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return step(unet, x.double(), t, probes)

    exact, numerical = slope(loss, unet, 1e-6)
    assert exact == pytest.approx(numerical, rel=1e-5)


@STEPS
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_on_frozen_weights(unet, step, checkpointing):
    config = peft.LoraConfig(
        r=2, target_modules=["to_q", "to_v", "conv1", "conv_in"], init_lora_weights=False
    )
    model, data = peft.get_peft_model(unet, config), batch()
    expected = gradients(stock_step(model, *data), model)
    if checkpointing:
        unet.enable_gradient_checkpointing()
    assert relative_error(gradients(step(model, *data), model), expected) < 1e-4


@pytest.mark.slow
@STEPS
def test_compiled_model(unet, step):
    data, compiled = batch(), torch.compile(unet, backend="aot_eager")
    assert (
        relative_error(gradients(step(compiled, *data), unet), gradients(stock_step(unet, *data), unet))
        < 1e-4
    )


def test_inside_a_compiled_step(unet):
    iso, (x, t, probes) = IsometryLoss(unet), batch()
    loss = torch.compile(lambda: 2 * iso(x, t, probes=probes), backend="aot_eager")()
    assert relative_error(gradients(loss, unet), gradients(2 * stock_loss(unet, x, t, probes), unet)) < 1e-4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_value_needs_no_grad_mode(unet, mode):
    iso, (x, t, probes) = IsometryLoss(unet), batch()
    unet.enable_gradient_checkpointing()
    expected = iso(x, t, probes=probes)
    with mode():
        x, t = x.clone(), t.clone()
        output, reg = iso.with_output(x, t, probes=probes)
        values = [iso(x, t, probes=probes), reg]
        assert PathLengthLoss(unet)(x, t).isfinite() and iso.traces(x, t)[0].isfinite().all()
    assert all(relative_error(value, expected) < 1e-5 and not value.requires_grad for value in values)
    assert not output.sample.requires_grad


@STEPS
@pytest.mark.parametrize("precision, tolerance", [("no", 1e-4), ("bf16", 0.06)])
def test_accelerate_with_accumulation(unet, step, precision, tolerance, fresh_accelerate):
    batches = [batch(), batch((700, 800))]
    expected = gradients(sum(stock_step(unet, *data) for data in batches) / 2, unet)
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    model = accelerator.prepare(unet)
    for data in batches:
        with accelerator.accumulate(model):
            accelerator.backward(step(model, *data))
    assert relative_error(grads_of(unet), expected) < tolerance


@STEPS
def test_accelerates_hidden_float16_autocast(unet, step, fresh_accelerate):
    data = batch()
    expected, x = gradients(1e-9 * stock_loss(unet, *data), unet), data[0]
    accelerator = Accelerator(mixed_precision="fp16")
    accelerator.native_amp = True  # which it turns off on a CPU
    iso = IsometryLoss(accelerator.prepare(unet))
    reg = (
        iso(x, data[1], probes=data[2]) if step is one_line else iso.with_output(*data[:2], probes=data[2])[1]
    )
    assert 1e-5 < relative_error(gradients(1e-9 * reg, unet), expected) < 0.02


@STEPS
def test_lightning_with_accumulation(unet, step):
    batches = [batch(), batch((700, 800))]
    expected = gradients(sum(stock_step(unet, *data) for data in batches) / 2, unet)

    class Module(lightning.LightningModule):
        def training_step(self, data):
            return step(self.unet, *data)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    module = Module()
    module.unet = copy.deepcopy(unet)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, devices=1, accumulate_grad_batches=2, **options)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    moves = [a.cpu() - b for a, b in zip(unet.parameters(), module.unet.parameters(), strict=True)]
    assert relative_error(moves, expected) < 1e-4


@pytest.mark.parametrize("name", ["plain_loop", "with_accelerate", "with_lightning"])
def test_examples_run(name, monkeypatch, capsys, fresh_accelerate):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "2"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("isometry ")[-1].split()[0]) > 0
