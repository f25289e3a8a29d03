"""Class- and text-conditional models, flows and EDM, against the stock pipelines of their own classes."""

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import isofast
from isofast.diffusion import Latents, Model, noise, trajectory
from tests.pipelines import FAMILIES, TEXT_FAMILIES, small_pipeline, stock_images
from tests.support import relative_error, small_unet

PROMPTS = ["a red fox", "snow"]


def told(family):
    return {"prompt": PROMPTS} if family in TEXT_FAMILIES else {"label": [2, 1]}


def close(actual, expected, tolerance=1e-4):
    assert expected.std() > 0.05 and (actual - expected).abs().max() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_samples_are_those_of_the_stock_pipeline(pipeline_folder, family):
    model, stock = isofast.load(pipeline_folder(family), "cpu"), small_pipeline(family)
    x, seen = noise(model, 2), []
    for guidance in (1.0,) if family == "classes" else (1.0, 3.0):
        seen.append(isofast.sample(model.given(**told(family), guidance=guidance), x, 4, batch_size=1))
        close(seen[-1], stock_images(stock, x, 4, guidance, **told(family)))
    assert family == "classes" or (seen[0] - seen[1]).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3"])
def test_a_negative_prompt_is_the_stock_pipelines(family):
    stock = small_pipeline(family)
    model = Model.from_pipeline(stock).given(PROMPTS, negative_prompt="blur", guidance=4)
    expected = stock_images(stock, x := noise(model, 2), 3, 4, PROMPTS, negative_prompt=["blur"] * 2)
    close(isofast.sample(model, x, 3), expected)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.EulerDiscreteScheduler(steps_offset=1),
        diffusers.EulerDiscreteScheduler(use_karras_sigmas=True, prediction_type="v_prediction"),
        diffusers.EDMEulerScheduler(
            sigma_max=5.0, prediction_type="v_prediction", final_sigmas_type="sigma_min"
        ),
    ],
)
def test_schedulers_on_sigmas_keep_their_own_steps(scheduler):
    stock = small_pipeline("sdxl")
    stock.scheduler = scheduler
    stock.vae.register_to_config(latents_mean=[0.1, 0.2, 0.3, 0.4], latents_std=[1.0, 0.5, 2.0, 1.5])
    model = Model.from_pipeline(stock).given(PROMPTS)
    close(isofast.sample(model, x := noise(model, 2), 5), stock_images(stock, x, 5, 1, PROMPTS))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_opens_in_stock_diffusers_and_here(pipeline_folder, tmp_path, family):
    model = isofast.load(pipeline_folder(family), "cpu")
    model.save(tmp_path)
    expected = isofast.sample(model.given(**told(family)), x := noise(model, 2), 2)
    again = isofast.load(tmp_path, "cpu")
    assert again.labels == model.labels
    close(isofast.sample(again.given(**told(family)), x, 2), expected, 1e-6)
    stock = DiffusionPipeline.from_pretrained(tmp_path)
    close(stock_images(stock, x, 2, 3.5 if family == "flux" else 1, **told(family)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("features", ["usual", "clean"])
def test_the_losss_gradient_equals_finite_differences(family, features):
    model = Model.from_pipeline(small_pipeline(family)).given(**told(family))
    model.unet.double()
    times = model.schedule.table()[[300, 700]]
    args, kwargs = model.arguments(noise(model, 2), times)
    choice = model.feature_choice if features == "usual" else features
    loss = isofast.IsometryLoss(model.unet, 0, features=choice, scheduler=model.scheduler)

    def value():
        return loss(*args, **kwargs, generator=torch.Generator().manual_seed(0))

    weights = list(model.unet.parameters())
    gradients = torch.autograd.grad(value(), weights, materialize_grads=True)
    size = torch.cat([g.flatten() for g in gradients]).norm()
    # diffusers computes some norms and embeddings in float32, which sets the step.
    step, values = 1e-3, []
    with torch.no_grad():
        for move in (-2 * step, step, 2 * step, step):
            torch._foreach_add_(weights, gradients, alpha=move / float(size))
            values.append(value())
    slope = (values[0] - 8 * values[1] + 8 * values[2] - values[3]) / (12 * step)
    assert abs(slope / size - 1) < 1e-4


@pytest.mark.parametrize("family", ["sdxl", "flux", "dit", "classes"])
def test_a_trajectory_ends_at_the_sample_and_has_the_unguided_features(family):
    model = Model.from_pipeline(small_pipeline(family)).given(**told(family), guidance=2)
    with torch.no_grad():
        first, last = trajectory(model, x := noise(model, 2), 2)
        close(model.decode(last.next).clamp(-1, 1), isofast.sample(model, x, 2))
        assert relative_error(first.h, model.encoder(first.x, torch.tensor([first.timestep]))) < 1e-5
    assert isofast.edit(model, x[0], distances=[-1, 1], steps=2).shape == (2, *model.image_shape)


class Gaussian(nn.Module):
    """The exact predictor for data of mean `label` and deviation 0.5, written apart from `schedules`."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.anchor = kind, nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x, t, labels):
        t, mean = t.view(-1, 1, 1, 1), 0.1 * labels.view(-1, 1, 1, 1)
        if self.kind == "edm":
            sigma = (4 * t).exp()
            x, scale = x * (sigma**2 + 0.25).sqrt(), sigma**2 + 0.25
            return (mean + 0.25 / scale * (x - mean) - 0.25 / scale * x) * scale.sqrt() / (0.5 * sigma)
        alpha = t if self.kind == "sit" else 1 - t / 1000
        excess = (x - alpha * mean) / (0.25 * alpha**2 + (1 - alpha) ** 2)
        velocity = (1 - alpha) * excess - (mean + 0.25 * alpha * excess)
        return -velocity if self.kind == "sit" else velocity


SCHEDULERS = {
    "flow": FlowMatchEulerDiscreteScheduler(shift=2.0),
    "sit": FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, invert_sigmas=True),
    "edm": diffusers.EDMEulerScheduler(),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_module_of_ones_own_samples_its_data_and_inverts_it(kind):
    model = Model(Gaussian(kind), SCHEDULERS[kind], shape=(1, 32, 32), labels=["a", "b", "c"]).given(
        label="c"
    )
    x = 0.3 * noise(model, 2)
    images = isofast.sample(model, x, 200)
    assert (images - (0.2 + 0.5 * x)).abs().max() < 0.02
    latents = isofast.invert(model, images, 200, refine=3)
    assert relative_error(isofast.sample(model, latents, 200), images) < 1e-3
    assert relative_error(latents, x) < 1e-2
    noisy = isofast.sample(model, noise(model, 4), 200, eta=1.0)
    assert abs(noisy.median() - 0.2) < 0.03 and abs((noisy - 0.2).abs().median() / 0.6745 - 0.5) < 0.03


@pytest.mark.parametrize("family", ["sd1", "classes"])
def test_an_interpolation_runs_from_one_condition_to_the_other(family):
    model = Model.from_pipeline(small_pipeline(family))
    [(name, values)] = told(family).items()
    first, last = (model.given(**{name: order}, guidance=2) for order in (values, values[::-1]))
    start, end = noise(model, 4).chunk(2)
    paths = isofast.interpolate(first, start, end, 3, to=last, steps=2, batch_size=4)
    close(paths[:, 0], isofast.sample(first, start, 2))
    close(paths[:, -1], isofast.sample(last, end, 2))
    for fixed in (first, last):
        assert (paths[:, 1] - isofast.interpolate(fixed, start, end, 3, steps=2)[:, 1]).abs().max() > 1e-4


@pytest.mark.slow
@given(st.integers(1, 5), st.integers(0, 7))
def test_a_sample_takes_the_entry_of_its_number_in_any_batch(batch_size, start):
    model = Model(Gaussian("flow"), SCHEDULERS["flow"], shape=(1, 1, 1), labels=5).given(label=[4, 0, 2])
    images = isofast.sample(model, torch.zeros(5, 1, 1, 1), 2, batch_size=batch_size, start=start)
    assert (10 * images.flatten()).round().tolist() == [[4, 0, 2][n % 3] for n in range(start, start + 5)]


def test_labels_go_by_name_synonym_or_number(pipeline_folder):
    model = isofast.load(pipeline_folder("dit"), "cpu").given(label=["goldfish", "Red Fox", "7", 999])
    assert model.condition.inputs["labels"].tolist() == [[1, 2, 7, 999]]
    assert model.given(guidance=2).condition.inputs["labels"].tolist() == [[1000] * 4, [1, 2, 7, 999]]


def test_latents_keep_their_condition(tmp_path):
    model = Model.from_pipeline(small_pipeline("classes")).given(label=torch.tensor([1, 2]), guidance=2)
    Latents(noise(model, 2), 3, given=model.asked).save(tmp_path / "a.safetensors")
    assert Latents.load(tmp_path / "a.safetensors").given == {"label": [1, 2], "guidance": 2}


@pytest.mark.parametrize(
    ("family", "asked", "message"),
    [
        (None, {"prompt": "a fox"}, "a fox.*unconditional"),
        (None, {"guidance": 2}, "unconditional"),
        ("classes", {"prompt": "a fox"}, "class-conditional, and takes no prompt"),
        ("classes", {"label": "wolf"}, "unknown label 'wolf'.*'fox'"),
        ("classes", {"label": 4}, "unknown label 4"),
        ("classes", {"label": -1}, "unknown label -1"),
        ("classes", {"label": 1.5}, "unknown label 1.5"),
        ("classes", {"label": []}, "label must be"),
        ("classes", {"label": 1, "guidance": float("nan")}, "guidance must be"),
        ("classes", {}, "needs a label"),
        ("foreign", {"label": 1, "guidance": 2}, "negative_label"),
        ("sd1", {"label": 1}, "text-conditional, and takes no label"),
        ("sd1", {"prompt": [3]}, "must be a string"),
        ("sd1", {"prompt": "a", "negative_prompt": "b"}, "give a guidance"),
        ("sd1", {"guidance": 2}, "needs a prompt"),
        ("flux", {"prompt": "a", "negative_prompt": "b"}, "negative_prompt"),
    ],
)
def test_a_wrong_condition_is_named(family, asked, message):
    if family in FAMILIES:
        model = Model.from_pipeline(small_pipeline(family))
    else:
        model = Model(small_unet(num_class_embeds=family and 4), diffusers.DDIMScheduler())
    with pytest.raises(ValueError, match=message):
        isofast.sample(model.given(**asked), noise(model, 1), 1)
