"""A run opens only on the base model that it was trained with."""

import shutil
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

import isofast
from isofast.diffusion import TEXT_CHECKSUMS
from isofast.diffusion.provenance import find_changed_components
from isofast.io.runs import checkpoints, read_header
from isofast.io.weights import checksum, read_checkpoint, write_checkpoint
from isofast.training import train
from tests.models import edit_json
from tests.pipelines import small_pipeline
from tests.support import relative_error
from tests.training.support import config, weights

CAPTIONED_IMAGES = [(torch.full((3, 16, 16), 0.5), "a fox"), (torch.zeros(3, 16, 16), "snow")]


def train_run(output, model=None, /, **options):
    train(config(output=output, steps=1, lambda_iso=0, **options), model=model, data=CAPTIONED_IMAGES)
    return checkpoints(output)[-1]


def perturb_weights(component_directory):
    (path,) = component_directory.glob("*.safetensors")
    save_file({name: 1.5 * value for name, value in load_file(path).items()}, path, {"format": "pt"})


@pytest.fixture
def base(pipeline_folder, tmp_path):
    return Path(shutil.copytree(pipeline_folder("sd1"), tmp_path / "base"))


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 1])
def test_changed_component_is_named_with_and_without_base(base, pipeline_folder, tmp_path, lora_rank):
    checkpoint = train_run(tmp_path / "run", model=base, lora_rank=lora_rank)
    perturb_weights(base / "text_encoder")
    perturb_weights(base / "vae")
    perturb_weights(base / "unet")
    expected = "autoencoder, text_encoder, unet" if lora_rank else "autoencoder, text_encoder"
    for options in ({}, {"base": base}):
        with pytest.raises(ValueError, match=rf"differs in its {expected}\. .*--base"):
            isofast.load(checkpoint, **options)
    model = isofast.load(checkpoint, base=pipeline_folder("sd1"), dtype="bf16")
    assert model.text.encoders[0].dtype == torch.bfloat16


def test_run_without_checkpoints_is_verified_against_its_record(pipeline_folder, tmp_path):
    base, run = Path(shutil.copytree(pipeline_folder("sd3"), tmp_path / "base")), tmp_path / "run"
    expected = isofast.load(train_run(run, model=base, lora_rank=1))
    shutil.rmtree(run / "checkpoints")
    edit_json(base / "vae/config.json", scaling_factor=2.0)
    actual = isofast.load(run)
    assert relative_error(weights(actual), weights(expected)) < 1e-6
    assert actual.latent_scale == expected.latent_scale == 1.5305

    edit_json(base / "vae/config.json", shift_factor=0.5)
    tokenizer = expected.text.parts["tokenizer"]
    tokenizer.add_tokens(["<style>"])
    tokenizer.save_pretrained(base / "tokenizer")
    with pytest.raises(ValueError, match="autoencoder's shift_factor, tokenizer"):
        isofast.load(run, base=base)
    assert isofast.load(base, lora=run).latent_scale == 2.0


@pytest.mark.slow
def test_base_locates_the_pipeline_beneath_a_run_that_began_from_another(base, tmp_path):
    train_run(tmp_path / "first", model=base, lora_rank=1)
    checkpoint = train_run(tmp_path / "second", model=tmp_path / "first", lora_rank=1)
    expected = isofast.load(checkpoint)
    actual = isofast.load(checkpoint, base=base.rename(tmp_path / "moved"))
    assert relative_error(weights(actual), weights(expected)) == 0


@pytest.mark.slow
def test_run_on_a_half_precision_model_in_memory_opens_on_its_files(base, tmp_path):
    model = isofast.Model.from_pipeline(DiffusionPipeline.from_pretrained(base, dtype=torch.float16))
    checkpoint = train_run(tmp_path / "run", model, lora_rank=1)
    assert isofast.load(checkpoint, base=base).text.encoders[0].dtype == torch.float32


def test_checksum_with_the_clip_key_prefix_of_transformers_4_matches(tmp_path):
    model = isofast.Model.from_pipeline(small_pipeline("sd1"))
    settings = read_header(train_run(tmp_path, model)).settings
    state = model.text.encoders[0].state_dict()
    prefixed = {"text_model." + name.removeprefix("text_model."): value for name, value in state.items()}
    assert not find_changed_components(model, settings | {TEXT_CHECKSUMS: [checksum(prefixed)]}, reload=None)


@pytest.mark.slow
def test_diverged_lora_run_verifies_its_base_in_a_new_precision(base, tmp_path):
    options = {"model": base, "lora_rank": 1, "resume": True}
    train_run(tmp_path / "run", precision="bf16", **options)
    (tmp_path / "run" / "diverged.txt").touch()
    perturb_weights(base / "text_encoder")
    perturb_weights(base / "unet")
    with pytest.raises(ValueError, match="would change: base model's checksum .*; text encoders' checksums"):
        train_run(tmp_path / "run", precision="fp32", **options)


@pytest.mark.slow
def test_run_resumes_after_transformers_renames_the_encoders_weights(base, tmp_path):
    options = {"model": base, "lora_rank": 1, "resume": True}
    header, tensors = read_checkpoint(path := train_run(tmp_path / "run", **options))
    encoder_weights = isofast.load(base, "cpu").text.encoders[0].state_dict()
    old_checksum = checksum({f"text_model.{name}": value for name, value in encoder_weights.items()})
    write_checkpoint(path, tensors, step=1, settings=header.settings | {TEXT_CHECKSUMS: [old_checksum]})
    train_run(tmp_path / "run", **options)
    perturb_weights(base / "text_encoder")
    with pytest.raises(ValueError, match="would change: text encoders' checksums"):
        train_run(tmp_path / "run", **options)
