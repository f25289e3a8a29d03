"""Training on labels and captions, flows and EDM, LoRAs, and a model's own samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import isofast
from isofast.diffusion import Labels, Model, add_adapter, noise, trajectory
from isofast.io.runs import LORA_FILE, checkpoints
from isofast.training import _examples, train
from isofast.training._batches import Batches
from isofast.training._examples import Examples, own_examples
from isofast.training._random import Stream, torch_seed
from isofast.training._step import Trainer
from tests.models import small_model
from tests.pipelines import FAMILIES, TEXT_FAMILIES, small_pipeline, stock_images
from tests.support import flat, relative_error, small_unet
from tests.test_published import write_kohya
from tests.training.support import IMAGES, command, config, latest, weights

pytestmark = pytest.mark.slow

CAPTIONS = ["a red fox", "snow", "a cat", "two dogs"]


def write_images(folder, classes=("goldfish", "red fox")):
    for i, caption in enumerate(CAPTIONS):
        file = folder / classes[i % len(classes)] / f"{i}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_mandelbrot((16, 16), (-2 + i / 4, -1, 1, 1), 20).save(file)
        file.with_suffix(".txt").write_text(caption)
    return folder


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images")


def told(family):
    return {"prompt": ["a fox"]} if family in TEXT_FAMILIES else {"label": [1]}


def draw(model, family):
    return isofast.sample(model.given(**told(family), guidance=1), noise(model, 1), 2)


@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3", "flux", "dit"])
def test_a_lora_run_resumes_exactly_and_opens_in_stock_diffusers(pipeline_folder, images, tmp_path, family):
    options = {
        "model": pipeline_folder(family),
        "data": images,
        "lora_rank": 2,
        "lr": 0.02,
        "condition_dropout": 0.3,
    }
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    tuned = train(config(**options, output=whole, steps=3))
    train(config(**options, output=parts, steps=2))
    assert command(output=parts, resume=True, steps=3, lr=0.02) == 0
    torch.testing.assert_close(latest(parts), latest(whole), rtol=0, atol=0)
    assert {name for name in latest(whole) if ".lora_" not in name} == {"applied", "failed_in_a_row"}

    expected = draw(tuned, family)
    assert (draw(isofast.load(options["model"]), family) - expected).abs().max() > 1e-3
    opened = [
        isofast.load(whole),
        isofast.load(checkpoints(whole)[-1]),
        isofast.load(options["model"], lora=whole),
        isofast.load(whole / LORA_FILE, base=options["model"]),
    ]
    for model in opened:
        assert (draw(model, family) - expected).abs().max() < 1e-4
    stock = DiffusionPipeline.from_pretrained(whole if family == "dit" else options["model"])
    if family != "dit":
        assert not (whole / "model_index.json").exists()
        stock.load_lora_weights(whole)
    assert (stock_images(stock, noise(tuned, 1), 2, 1, **told(family)) - expected).abs().max() < 1e-4


def test_a_lora_needs_the_base_that_it_was_trained_on(pipeline_folder, images, tmp_path):
    base, run = Path(shutil.copytree(pipeline_folder("sd1"), tmp_path / "base")), tmp_path / "run"
    expected = draw(train(config(model=base, data=images, lora_rank=2, output=run, steps=2, lr=0.02)), "sd1")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="--base"):
        isofast.load(run)
    assert (draw(isofast.load(run, base=moved), "sd1") - expected).abs().max() < 1e-4
    unadapted = isofast.load(run, base=moved, lora_scale=0)
    assert relative_error(weights(unadapted), weights(isofast.load(moved))) == 0
    isofast.load(moved, lora=run).save(base)
    with pytest.raises(ValueError, match="has changed"):
        isofast.load(run)
    for other in ("sd3", "sdxl", "dit"):
        with pytest.raises(ValueError, match="does not fit"):
            isofast.load(pipeline_folder(other), lora=run)


def test_a_loras_base_is_frozen_in_half_precision_and_the_callers_is_left_alone(images):
    model = Model.from_pipeline(small_pipeline("sd3"))
    before = [weight.clone() for weight in weights(model)]
    tuned = train(config(data=images, lora_rank=2, precision="bf16", steps=1), model=model)
    kinds = {(".lora_" in name, p.dtype, p.requires_grad) for name, p in tuned.unet.named_parameters()}
    assert kinds == {(True, torch.float32, True), (False, torch.bfloat16, False)}
    assert relative_error(weights(model), before) == 0 and all(p.requires_grad for p in weights(model))


def test_a_half_precision_lora_on_a_merged_one_opens(pipeline_folder, images, tmp_path):
    options = {"model": pipeline_folder("sd1"), "lora": write_kohya("sd1", tmp_path / "style.safetensors")}
    run = tmp_path / "run"
    train(config(**options, data=images, output=run, lora_rank=2, precision="fp16", steps=1, lambda_iso=0))
    expected = isofast.load(options["model"], lora=options["lora"])
    assert relative_error(weights(isofast.load(run, lora_scale=0)), weights(expected)) == 0


def test_an_export_keeps_a_lora_that_half_precision_would_round_away(tmp_path):
    model = small_model()
    add_adapter(nn.Module.to(model.unet, torch.bfloat16), 2)
    name, layer = next(each for each in model.unet.named_modules() if hasattr(each[1], "lora_B"))
    up = nn.init.constant_(layer.lora_B.default.weight, 1e-5)
    model.save(tmp_path)
    for opened in (isofast.load(tmp_path, "cpu"), DiffusionPipeline.from_pretrained(tmp_path)):
        change = opened.unet.get_submodule(name).weight - layer.base_layer.weight
        assert relative_error(change, up @ layer.lora_A.default.weight) < 0.01


def test_a_diverged_lora_run_may_change_its_precision(pipeline_folder, images, tmp_path):
    options = {"model": pipeline_folder("sd1"), "data": images, "lora_rank": 1, "lambda_iso": 0}
    options |= {"output": tmp_path / "run", "resume": True}
    train(config(**options, precision="fp16", steps=1))
    with pytest.raises(ValueError, match="precision from fp16 to fp32"):
        train(config(**options, precision="fp32", steps=2))
    (tmp_path / "run" / "diverged.txt").touch()
    train(config(**options, precision="fp32", steps=2))
    assert checkpoints(tmp_path / "run")[-1].stem.endswith("02")


def test_own_samples_keep_their_guidance_and_its_negative(tmp_path):
    model = Model(small_unet(num_class_embeds=3), small_model().scheduler)
    model = model.given(label=[0, 1], negative_label=2, guidance=2)
    options = {"data": "self", "own_samples": 2, "lambda_iso": 0, "output": tmp_path, "resume": True}
    drawn = own_examples(config(**options), model, range(2), [0, 1]).data
    x = noise(model, 2, torch_seed(0, Stream.OWN))
    assert torch.equal(drawn, isofast.sample(model, x, _examples.OWN_STEPS))
    train(config(**options, steps=1), model=model)
    with pytest.raises(ValueError, match=r"guidance from 2\.0 to 3\.0"):
        train(config(**options, steps=2, guidance=3), model=model)


@pytest.mark.parametrize("family", ["sdxl", "flux", "dit", "classes"])
def test_a_whole_fine_tune_exports_a_pipeline_and_its_checkpoint_opens(pipeline_folder, tmp_path, family):
    images = write_images(
        tmp_path / "images", ("dog", "cat") if family == "classes" else ("goldfish", "red fox")
    )
    run = tmp_path / "run"
    expected = draw(
        train(
            config(
                model=pipeline_folder(family),
                data=images,
                output=run,
                steps=2,
                sample_every=2 * (family != "flux"),
            )
        ),
        family,
    )
    for name in (run, checkpoints(run)[-1]):
        assert (draw(model := isofast.load(name), family) - expected).abs().max() < 1e-5
    stock = DiffusionPipeline.from_pretrained(run)
    assert (stock_images(stock, noise(model, 1), 2, 1, **told(family)) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_denoising_loss_is_that_of_diffusers_own_formulas(family):
    stock = small_pipeline(family)
    model, options = (
        Model.from_pipeline(small_pipeline(family)),
        config(regularizer="none", condition_dropout=0, batch_size=4),
    )
    values = CAPTIONS if family in TEXT_FAMILIES else [0, 1, 2, 1]
    examples = Examples(torch.rand(4, *model.image_shape) * 2 - 1, values)
    trainer, batch = Trainer(model, options, examples=examples), Batches(examples, options, model)[0]
    samples = trainer._samples(0, batch).of_pass(0)
    clean, eps, t, scheduler = (
        samples.clean,
        samples.noise,
        trainer.objective.times[samples.rows],
        stock.scheduler,
    )
    assert relative_error(clean, model.encode(batch.images[0])) < 1e-5
    if family in ("sd3", "flux"):
        sigma = t.view(-1, 1, 1, 1) / 1000
        x, target = (1 - sigma) * clean + sigma * eps, eps - clean
    elif family == "classes":
        sigma = (4 * t).exp().view(-1, 1, 1, 1)
        x, skipped = (
            scheduler.precondition_inputs(clean + sigma * eps, sigma),
            scheduler.precondition_outputs(clean + sigma * eps, 0, sigma),
        )
        target = (clean - skipped) / scheduler.precondition_outputs(0, 1, sigma)
    else:
        scheduler = small_pipeline("sd1").scheduler if family == "sdxl" else scheduler
        x, target = (
            scheduler.add_noise(clean, eps, t),
            scheduler.get_velocity(clean, eps, t) if family == "sd2" else eps,
        )
    reference = Model.from_pipeline(stock).given(**{model.takes: [values[key // 2] for key in batch.keys]})
    assert (
        relative_error(trainer.step(0, batch, 0.0)[0], F.mse_loss(reference.predict(x, t), target).detach())
        < 1e-4
    )


def test_caching_encodes_each_image_and_caption_once_and_changes_only_rounding(images):
    results, counts = [], []
    for cache in (True, False):
        model, calls = Model.from_pipeline(small_pipeline("sdxl")), []
        model.text.encoders[0].register_forward_hook(
            lambda _, args, __, calls=calls: calls.append(len(args[0]))
        )
        options = config(
            data=images,
            steps=6,
            batch_size=4,
            flip=False,
            cache=cache,
            regularizer="none",
            condition_dropout=0.3,
            lora_rank=2,
        )
        results.append(draw(train(options, model=model), "sdxl"))
        counts.append(sum(calls))
    assert counts[0] <= 7 < 15 < counts[1]
    assert relative_error(*results) < 1e-4


def test_conditions_are_dropped_at_their_rate_and_follow_their_images():
    model = Model(small_unet(num_class_embeds=8), small_model().scheduler, labels=7)
    options = config(batch_size=700, flip=False, condition_dropout=0.2)
    batch = Batches(Examples(TensorDataset(IMAGES, torch.arange(7))), options, model)[0]
    kept = batch.conditions[0] != 7
    assert 0.75 < kept.float().mean() < 0.85
    assert torch.equal(batch.images[0][kept], IMAGES[batch.conditions[0][kept]])


@pytest.mark.parametrize(
    ("rows", "classes", "expected"),
    [
        (3, ("b", "a"), Labels(2, 2, ("a", "b"))),
        (2, ("b", "a"), Labels(2, None, ("a", "b"))),
        (12, ("10", "2"), Labels(11, 11)),
        (1, ("b", "a"), "2 classes, but the model has room for 1"),
    ],
)
def test_a_new_model_takes_the_datas_classes(tmp_path, rows, classes, expected):
    unet = {k: v for k, v in small_unet(num_class_embeds=rows).config.items() if not k.startswith("_")}
    (tmp_path / "unet.json").write_text(json.dumps(unet))
    options = config(
        model=tmp_path / "unet.json",
        data=write_images(tmp_path / "images", classes),
        steps=1,
        scheduler="flow",
        output=tmp_path / "run",
    )
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            train(options)
        return
    assert train(options).labels == isofast.load(tmp_path / "run").labels == expected
    assert isinstance(
        DiffusionPipeline.from_pretrained(tmp_path / "run").scheduler, FlowMatchEulerDiscreteScheduler
    )


def test_faulty_conditions_are_named_before_anything_is_written(pipeline_folder, images, tmp_path, capsys):
    run = tmp_path / "run"
    (images / "goldfish" / "2.txt").unlink()
    (images / "red fox").rename(images / "wolf")
    (tmp_path / "prompts.txt").write_text("a fox\n")
    for family, options, message in [
        ("sd1", {"data": images}, "2.png"),
        ("dit", {"data": images}, "unknown label 'wolf'"),
        ("sd1", {"data": "self"}, "needs --prompts"),
        ("dit", {"data": "self", "prompts": tmp_path / "prompts.txt"}, "not text-conditional"),
    ]:
        assert command(model=pipeline_folder(family), output=run, **options) == 1
        assert message in capsys.readouterr().err and not run.exists()


def test_a_changed_caption_is_refused_on_resuming(pipeline_folder, images, tmp_path):
    options = {"model": pipeline_folder("sd1"), "data": images, "output": tmp_path / "run", "lora_rank": 1}
    train(config(**options, steps=1))
    (images / "goldfish" / "2.txt").write_text("another cat")
    with pytest.raises(ValueError, match="captions' checksum"):
        train(config(**options, resume=True))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.labels, self.mid_block, self.out = nn.Embedding(3, 192), nn.Linear(192, 16), nn.Linear(16, 192)

    def forward(self, x, t, labels):
        return self.out(self.mid_block(x.flatten(1) + t[:, None] * self.labels(labels)).tanh()).view(x.shape)


def test_a_module_of_ones_own_trains_and_resumes(tmp_path):
    scheduler = FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, invert_sigmas=True)
    model, data = (
        Model(Own(), scheduler, shape=(3, 8, 8), labels=2),
        TensorDataset(IMAGES, torch.arange(7) % 2),
    )
    expected = train(config(), model=model, data=data)
    train(config(output=tmp_path, steps=2, sample_every=1), model=model, data=data)
    resumed = train(config(output=tmp_path, resume=True), model=model, data=data)
    assert (
        relative_error(weights(resumed), weights(expected))
        == 0
        < relative_error(weights(model), weights(expected))
    )
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), expected.unet.state_dict())
    with pytest.raises(ValueError, match="cannot build"):
        isofast.load(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd1", {"lora_rank": 2, "regularizer": "none"}),
        ("classes", {"features": "clean", "target": "frozen"}),
    ],
)
def test_on_the_gpu_graphs_follow_each_steps_conditions(tmp_path, family, options):
    images = write_images(
        tmp_path / "images", ("dog", "cat") if family == "classes" else ("goldfish", "red fox")
    )

    def trained(graphs):
        options_ = config(**options, data=images, steps=4, precision="fp32", cuda_graphs=graphs, workers=0)
        return train(options_, model=Model.from_pipeline(small_pipeline(family)))

    graphed, eager = trained(True), trained(False)
    assert relative_error(flat(weights(graphed)), flat(weights(eager))) < 1e-4
    guided, x = graphed.given(**told(family), guidance=2), noise(graphed, 1)
    *_, last = trajectory(guided, x, 4)
    assert relative_error(isofast.sample(guided, x, 4), guided.decode(last.next).clamp(-1, 1)) < 1e-3
