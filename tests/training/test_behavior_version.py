"""SDXL's size conditioning and Flux's dynamic shift, and the stored runs that began without them."""

import json

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from safetensors.torch import save_file

import isofast
from isofast.diffusion import Model
from isofast.io import runs
from isofast.io.weights import read_checkpoint, write_checkpoint
from isofast.training._batches import Batches
from isofast.training._examples import Examples, open_examples
from isofast.training._sizes import compute_crop_offset
from isofast.training._step import Trainer
from tests.pipelines import small_pipeline
from tests.training.support import command, config, latest

# Each file's stored (width, height) and EXIF orientation, and its original size and crop offset at 16 by 16.
IMAGE_FILES = {
    "wide.png": ((64, 32), 1, [32, 64, 0, 8]),
    "rotated.jpg": ((400, 160), 6, [400, 160, 12, 0]),
    "rotated.tif": ((30, 20), 8, [30, 20, 4, 0]),
    "small.png": ((8, 8), 1, [8, 8, 0, 0]),
}


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index, (name, (size, orientation, _)) in enumerate(IMAGE_FILES.items()):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.new("RGB", size, (60 * index,) * 3).save(directory / name, exif=exif)
        (directory / name).with_suffix(".txt").write_text("a fox")
    return directory


@pytest.mark.parametrize(("version", "cache"), [(2, True), (2, False), (1, True)])
def test_sdxl_receives_each_original_size_and_crop_offset(image_directory, version, cache):
    model = Model.from_pipeline(small_pipeline("sdxl"))
    options = config(
        data=image_directory, accumulation=2, condition_dropout=0.5, cache=cache, behavior_version=version
    )
    examples = open_examples(options, None, model)
    batch = Batches(examples, options, model)[0]
    sizes = Trainer(model, options, examples=examples)._samples(0, batch).inputs["sizes"]
    rows = [
        IMAGE_FILES[examples.data.names[key // 2]][2] if version == 2 else [16, 16, 0, 0]
        for key in batch.keys
    ]
    assert sizes.shape == (2, 2, 6) and sizes.flatten(0, 1).tolist() == [[*row, 16, 16] for row in rows]


@given(st.integers(1, 300), st.integers(1, 300))
def test_crop_offset_is_that_of_diffusers_training_script(height, width):
    from torchvision.transforms.functional import resize

    resized_size = resize(torch.empty(1, height, width, device="meta"), [16], antialias=False).shape[1:]
    assert compute_crop_offset((height, width), (16, 16)) == [round((side - 16) / 2) for side in resized_size]


@pytest.mark.parametrize(("version", "shift_type"), [(2, "exponential"), (2, "linear"), (1, "exponential")])
def test_flux_trains_on_the_dynamically_shifted_timesteps(version, shift_type):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    pipeline, options = small_pipeline("flux"), config(behavior_version=version)
    pipeline.scheduler.register_to_config(
        time_shift_type=shift_type, base_image_seq_len=4, max_image_seq_len=20
    )
    model, sigmas = Model.from_pipeline(pipeline), (torch.arange(1000) + 0.5) / 1000
    if version == 2:
        sigmas = pipeline.scheduler.time_shift(calculate_shift(16, 4, 20), 1.0, sigmas)
    objective = Trainer(model, options).objective
    torch.testing.assert_close(objective.times, 1000 * sigmas)
    assert objective.window.start == (sigmas < options.gamma).sum()
    assert Batches(Examples(torch.zeros(1, 3, 16, 16)), options, model).window == objective.window


def remove_behavior_version(run):
    """Make a run of version 1 look as release 0.3.0 stored it."""
    record = runs.read_record(run)
    del record["options"]["behavior_version"]
    (run / runs.RUN_CONFIG).write_text(json.dumps(record))
    for path in runs.checkpoints(run):
        header, tensors = read_checkpoint(path)
        del header.settings["behavior_version"]
        write_checkpoint(path, tensors, step=header.step, settings=header.settings)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_stored_run_resumes_with_its_scheduler_lora_and_sizes(image_directory, tmp_path, is_in_memory):
    pipeline = small_pipeline("sdxl")
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
    pipeline.scheduler.register_to_config(set_alpha_to_one=False)
    options = {"data": image_directory, "lora_rank": 1, "lambda_iso": 0, "steps": 2}
    model = Model.from_pipeline(pipeline) if is_in_memory else None
    if not is_in_memory:
        pipeline.save_pretrained(tmp_path / "base")
        key = "lora_unet_mid_block_attentions_0_proj_in"  # Release 0.3.0 ignores its dora_scale.
        shapes = {"lora_down.weight": (1, 16), "lora_up.weight": (16, 1), "dora_scale": (16, 1)}
        save_file(
            {f"{key}.{role}": torch.rand(shape) for role, shape in shapes.items()}, tmp_path / "a.safetensors"
        )
        options |= {"model": tmp_path / "base", "lora": tmp_path / "a.safetensors"}
    whole, run = tmp_path / "whole", tmp_path / "run"
    expected = isofast.train(config(**options, output=whole, behavior_version=1), model=model)
    assert (
        type(expected.scheduler) is diffusers.DDIMScheduler and not expected.scheduler.config.set_alpha_to_one
    )
    isofast.train(config(**options | {"steps": 1}, output=run, behavior_version=1), model=model)
    remove_behavior_version(run)
    if is_in_memory:
        isofast.train(config(**options, output=run, resume=True), model=model)
    else:
        opened = isofast.load(run, "cpu").unet.mid_block.attentions[0].proj_in
        assert torch.equal(opened.weight, expected.unet.mid_block.attentions[0].proj_in.weight)
        assert command(output=run, resume=True, steps=2, lambda_iso=0) == 0
    torch.testing.assert_close(latest(run), latest(whole), rtol=0, atol=0)
    assert runs.latest_header(run).settings["behavior_version"] == 1
