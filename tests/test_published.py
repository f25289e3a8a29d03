"""What published pipelines and LoRA files hold, on small random models."""

import dataclasses
import fnmatch
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import save_file

import isofast
from isofast.diffusion import Model, hub, noise
from tests.models import edit_json
from tests.pipelines import small_pipeline, stock_images


def write_kohya(family, file):
    """Each linear layer of the CLIP encoders and some of the network's, at an alpha of half the rank."""
    pipeline, generator = small_pipeline(family), torch.Generator().manual_seed(0)
    encoders = {"sd1": ["te"], "sdxl": ["te1", "te2"], "flux": ["te1"]}[family]
    layers = {
        f"{prefix}_text_model.{name.removeprefix('text_model.')}": layer
        for prefix, part in zip(encoders, ("text_encoder", "text_encoder_2"), strict=False)
        for name, layer in getattr(pipeline, part).named_modules()
        if name.endswith(("_proj", "fc1", "fc2"))
    }
    if family == "flux":
        layers["unet_double_blocks_0_img_attn_proj"] = pipeline.transformer.transformer_blocks[0].attn.to_out[
            0
        ]
    else:
        layers |= {f"unet_{name}": each for name, each in pipeline.unet.named_modules() if "to_v" in name}
    weights = {}
    for name, layer in layers.items():
        key = f"lora_{name.replace('.', '_')}"
        weights[f"{key}.lora_down.weight"] = 0.3 * torch.randn(2, layer.in_features, generator=generator)
        weights[f"{key}.lora_up.weight"] = 0.3 * torch.randn(layer.out_features, 2, generator=generator)
        weights[f"{key}.alpha"] = torch.tensor(1.0)
    save_file(weights, file)
    return file


def error(model, stock):
    x = noise(model, 1)
    images = isofast.sample(model.given("a fox", guidance=1), x, 2)
    return (images - stock_images(stock, x, 2, 1, "a fox")).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd1", "sdxl", "flux"])
def test_a_kohya_lora_acts_on_the_text_encoders_too(pipeline_folder, tmp_path, family):
    file, stock = write_kohya(family, tmp_path / "style.safetensors"), small_pipeline(family)
    model = isofast.load(pipeline_folder(family), "cpu", lora=file, lora_scale=0.8)
    assert error(model, stock) > 0.01
    stock.load_lora_weights(file, adapter_name="style")
    stock.set_adapters("style", 0.8)
    assert error(model, stock) < 1e-4
    assert all(weight.requires_grad for weight in model.unet.parameters())
    Model.from_pipeline(stock).save(tmp_path / "export")
    assert error(isofast.load(tmp_path / "export", "cpu"), stock) < 1e-4


def test_a_lora_on_the_hub_may_have_any_name(pipeline_folder, tmp_path, monkeypatch):
    file, snapshot = write_kohya("sd1", tmp_path / "style.safetensors"), tmp_path / "snapshot"

    def download(name, revision, allow_patterns):
        if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
            snapshot.mkdir()  # like the real one, only for a file
            shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download)
    stock = small_pipeline("sd1")
    stock.load_lora_weights(file)
    assert error(isofast.load(pipeline_folder("sd1"), "cpu", lora="owner/style"), stock) < 1e-4


def test_stable_diffusion_1_keeps_a_smaller_image_size(pipeline_folder, tmp_path):
    folder = shutil.copytree(pipeline_folder("sd1"), tmp_path / "old")
    edit_json(folder / "unet" / "config.json", _diffusers_version="0.6.0", sample_size=64)
    assert isofast.load(folder, "cpu", image_size=32).given("a fox").image_shape == (3, 32, 32)


def test_eulers_method_passes_over_a_leftover_clip_sample(pipeline_folder, tmp_path):
    folder = shutil.copytree(pipeline_folder("sdxl"), tmp_path / "tuned")
    edit_json(folder / "scheduler" / "scheduler_config.json", clip_sample=True)
    assert error(isofast.load(folder, "cpu"), DiffusionPipeline.from_pretrained(folder)) < 1e-4


def test_sd3_opens_without_t5(pipeline_folder, tmp_path):
    folder = shutil.copytree(pipeline_folder("sd3"), tmp_path / "light")
    edit_json(folder / "model_index.json", text_encoder_3=[None, None], tokenizer_3=[None, None])
    stock = small_pipeline("sd3")
    stock.text_encoder_3 = None
    assert error(isofast.load(folder, "cpu"), stock) < 1e-4


def test_an_autoencoder_that_overflows_in_half_precision_runs_in_float32():
    stock = small_pipeline("sdxl")
    stock.vae.decoder.conv_in.weight.data *= 2e5
    stock.vae.half()
    model = Model.from_pipeline(stock)
    images = model.decode(x := noise(model, 1))
    assert stock.vae.dtype == torch.float16
    torch.testing.assert_close(images, stock.vae.float().decode(x / model.latent_scale).sample)


def test_a_size_that_a_config_cannot_hold_is_not_saved(tmp_path):
    model = dataclasses.replace(Model.from_pipeline(small_pipeline("sd3")), shape=(4, 4, 8))
    with pytest.raises(ValueError, match="square size, not 4 by 8"):
        model.save(tmp_path)


def test_a_single_file_and_a_wrong_lora_scale_are_named(pipeline_folder, tmp_path):
    save_file({"model.diffusion_model.out.2.bias": torch.zeros(4)}, file := tmp_path / "v1-5.safetensors")
    with pytest.raises(ValueError, match="from_single_file"):
        isofast.load(file)
    with pytest.raises(ValueError, match="is a whole model"):
        isofast.load(pipeline_folder("dit"), lora_scale=0.5)
    with pytest.raises(ValueError, match="finite"):
        isofast.load(pipeline_folder("dit"), lora=file, lora_scale=float("nan"))
