"""Loading each family, refusing the rest, and exporting to stock diffusers."""

import dataclasses
import json
import shutil

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline, UNet2DModel
from safetensors.torch import load_file, save_file

import isofast
from isofast.diffusion import Model
from tests.adm import GuidedUNet
from tests.models import (
    ADM,
    FAMILIES,
    edit_json,
    small_autoencoder,
    small_model,
    write_adm,
    write_ddpm,
    write_ldm,
    write_model,
)
from tests.support import relative_error, small_unet

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    "architecture",
    [
        {"head_width": 16},
        {"head_width": 16, "order": "new", "attend": (0,)},
        {"head_width": 32, "widths": (32, 32, 64), "depth": 2, "resnet_resize": False},
        {"head_width": 8, "scale_shift": False, "outputs": 3, "attend": ()},
    ],
)
def test_adm_matches_guided_diffusion(tmp_path, architecture):
    file = write_adm(tmp_path / "adm.pt", **architecture)
    options = {
        "head_width": architecture["head_width"],
        "attention_order": architecture.get("order", "legacy"),
    }
    model = isofast.load(file, "cpu", **ADM | options)
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([3, 900])
    assert relative_error(model.unet(x, t).sample, GuidedUNet(**architecture)(x, t)) < 2e-5
    assert model.latent_shape == model.image_shape == (3, 8, 8)
    assert all(p.requires_grad for p in model.unet.parameters())


@pytest.mark.parametrize("attend", [(1,), (0, 1)])
def test_adm_with_a_count_of_heads(tmp_path, attend):
    architecture, options = {"heads": 4, "attend": attend}, ADM | {"head_width": None, "num_heads": 4}
    model = isofast.load(write_adm(tmp_path / "adm.pt", **architecture), "cpu", **options)
    model.save(tmp_path / "out")
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([3, 900])
    expected = GuidedUNet(**architecture)(x, t)[:, :3]
    for unet in (isofast.patch(model.unet), isofast.load(tmp_path / "out", "cpu").unet):
        assert relative_error(unet(x, t).sample[:, :3], expected) < 2e-5
    if len(attend) == 1:
        assert (
            relative_error(UNet2DModel.from_pretrained(tmp_path / "out/unet")(x, t).sample, expected) < 2e-5
        )
    else:  # diffusers has no such UNet, and must not take it for another
        with pytest.raises(TypeError):
            UNet2DModel.from_pretrained(tmp_path / "out/unet")


def test_adm_derives_the_noise_from_the_clipped_image(tmp_path):
    isofast.load(write_adm(tmp_path / "adm.pt"), "cpu", **ADM | {"noise_schedule": "cosine"}).save(tmp_path)
    model, network, x = isofast.load(tmp_path, "cpu"), GuidedUNet(), torch.randn(2, 3, 8, 8)
    images = isofast.sample(model, x, 4)
    levels = [
        *diffusers.DDIMScheduler(beta_schedule="squaredcos_cap_v2").alphas_cumprod[[750, 500, 250, 0]],
        1.0,
    ]
    for t, level, following in zip((750, 500, 250, 0), levels, levels[1:], strict=False):
        clean = ((x - (1 - level) ** 0.5 * network(x, torch.full((2,), t))[:, :3]) / level**0.5).clamp(-1, 1)
        x = following**0.5 * clean + ((1 - following) / (1 - level)) ** 0.5 * (x - level**0.5 * clean)
    assert relative_error(images, x) < 1e-4


def test_openais_own_files_need_no_options(tmp_path):
    architecture = {"widths": (256,), "attend": ()}
    unet = isofast.load(write_adm(tmp_path / "lsun_bedroom.pt", **architecture), "cpu").unet
    assert (unet.config.sample_size, unet.config.attention_head_dim) == (256, 64)
    with pytest.raises(ValueError, match="--image-size.*--num-heads.*--noise-schedule.*--attention-order"):
        isofast.load(write_adm(tmp_path / "lsun_cat.pt"))


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"label_emb.weight": torch.zeros(10, 128)}, {}, "class-conditional"),
        ({"input_blocks.0.0.weight": torch.zeros(32, 6, 3, 3)}, {}, "upsamplers"),
        ({"input_blocks.1.0.extra.weight": torch.zeros(1)}, {}, "no place for input_blocks.1.0.extra"),
        ({"out.0.bias": torch.zeros(5)}, {}, "size mismatch"),
        ({"step": 3}, {}, "only named tensors"),
        ({}, {"image_size": None}, "give image_size"),
        ({}, {"head_width": None}, "give num_heads"),
        ({}, {"noise_schedule": None}, "give noise_schedule"),
        ({}, {"head_width": 16, "attention_order": None}, "give attention_order"),
        ({}, {"num_heads": 4}, "not both"),
        ({}, {"head_width": 48}, "head_width 48"),
        ({}, {"noise_schedule": "sqrt"}, "noise_schedule"),
    ],
)
def test_adm_refusals(tmp_path, extra, options, message):
    torch.save(GuidedUNet().state_dict() | extra, tmp_path / "adm.pt")
    with pytest.raises(ValueError, match=message):
        isofast.load(tmp_path / "adm.pt", **ADM | options)


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, content):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ValueError, match="model.pt is not a guided-diffusion"):
        isofast.load(tmp_path / "model.pt")


def test_pickled_code_is_not_run(tmp_path):
    marker = tmp_path / "ran"

    class Code:
        def __reduce__(self):
            return marker.touch, ()

    folder = write_ddpm(tmp_path / "ddpm")
    (folder / WEIGHTS).unlink()
    pickled = (folder / WEIGHTS).with_suffix(".bin")
    torch.save({"conv_in.weight": Code()}, pickled)
    for path in (folder, pickled):
        with pytest.raises((ValueError, OSError)):
            isofast.load(path)
    assert not marker.exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_flat_folder_with_bin_weights(tmp_path, is_zip):
    folder = write_ddpm(tmp_path)
    path = folder / "diffusion_pytorch_model.bin"
    torch.save(load_file(folder / WEIGHTS), path, _use_new_zipfile_serialization=is_zip)
    for part, config in [("unet", "config.json"), ("scheduler", "scheduler_config.json")]:
        shutil.move(folder / part / config, folder)
        shutil.rmtree(folder / part)
    assert relative_error(isofast.load(folder).unet.parameters(), small_unet().parameters()) == 0


def test_latent_scale(tmp_path):
    vq, kl = write_ldm(tmp_path / "vq"), write_ldm(tmp_path / "kl", "kl")
    assert isofast.load(vq).latent_scale == 1
    assert isofast.load(vq, latent_scale=0.3).latent_scale == 0.3
    model, images = isofast.load(kl, "cpu"), torch.rand(2, 3, 16, 16)
    assert (model.latent_scale, model.image_shape, model.latent_shape) == (0.5, (3, 16, 16), (3, 8, 8))
    assert torch.equal(model.encode(images), 0.5 * model.autoencoder.encode(images).latent_dist.mean)
    assert relative_error(model.decode(model.encode(images)), model.autoencoder(images).sample) < 1e-6


@pytest.mark.parametrize(("family", "scale"), [("kl", 0.5), ("vq", 1)])
def test_a_model_takes_the_scale_that_its_autoencoder_states(tmp_path, family, scale):
    model = Model(small_unet(), diffusers.DDIMScheduler(), small_autoencoder(family))
    model.save(tmp_path)
    assert model.latent_scale == isofast.load(tmp_path).latent_scale == scale
    assert dataclasses.replace(model, autoencoder=small_autoencoder("kl")).latent_scale == 0.5
    model.autoencoder.register_to_config(shift_factor=0.1)
    with pytest.raises(ValueError, match="shift_factor"):
        dataclasses.replace(model)


def as_the_authors_save(folder, pipeline):
    edit_json(folder / "model_index.json", _class_name=pipeline, unet=["h_unet", "UNet2DModel_H"])
    edit_json(folder / "unet/config.json", _class_name="UNet2DModel_H", return_H=True)
    return folder


def test_the_authors_pipelines_and_checkpoints(tmp_path):
    ldm = as_the_authors_save(write_ldm(tmp_path / "ldm"), "LDMPipeline_H")
    edit_json(ldm / "vqvae/config.json", scaling_factor=0.18215)
    average = small_unet(act_fn="gelu")
    shutil.copytree(ldm / "unet", ldm / "checkpoint-1000/unet")
    average.save_pretrained(ldm / "checkpoint-1000/unet_ema")
    for path, act_fn in [("", "silu"), ("unet", "silu"), (WEIGHTS, "silu"), ("checkpoint-1000", "gelu")]:
        model = isofast.load(ldm / path, "cpu")
        assert (model.unet.config.act_fn, model.latent_scale, model.image_shape) == (act_fn, 1, (3, 16, 16))
        assert model.scheduler.config.beta_schedule == "scaled_linear"
        assert relative_error(model.unet.parameters(), average.parameters()) == 0

    alone = shutil.move(
        as_the_authors_save(write_ddpm(tmp_path / "ddpm"), "DDPMPipeline_H") / "unet", tmp_path / "a"
    )
    assert torch.equal(isofast.load(alone).scheduler.betas, diffusers.DDPMScheduler().betas)


@pytest.mark.parametrize("heads", [{"num_head_channels": 16}, {"num_head_channels": -1, "num_heads": 4}])
def test_the_authors_adm(tmp_path, heads):
    network = GuidedUNet(head_width=16)
    save_file(network.state_dict(), tmp_path / "diffusion_pytorch_model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"_class_name": "UNet2DModel_G", "sample_size": 8} | heads)
    )
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([3, 900])
    assert relative_error(isofast.load(tmp_path, "cpu").unet(x, t).sample, network(x, t)) < 2e-5


def test_another_bare_unet_is_told_its_schedule(tmp_path):
    small_unet().save_pretrained(bare := tmp_path / "bare")
    with pytest.raises(ValueError, match="does not record its noise schedule.*--base"):
        isofast.load(bare)
    assert isofast.load(bare, noise_schedule="cosine").scheduler.config.beta_schedule == "squaredcos_cap_v2"
    model = isofast.load(bare, base=write_ldm(tmp_path / "ldm", "kl"))
    assert (model.latent_scale, model.scheduler.config.beta_schedule) == (0.5, "scaled_linear")


@pytest.mark.parametrize("safe", [True, False])
def test_a_pipeline_with_only_an_fp16_variant(tmp_path, safe):
    source = small_model("kl")
    pipeline = diffusers.LDMPipeline(source.autoencoder.half(), source.unet.half(), source.scheduler)
    pipeline.save_pretrained(tmp_path, variant="fp16", safe_serialization=safe)
    model = isofast.load(tmp_path, "cpu")
    assert model.unet.dtype == model.autoencoder.dtype == torch.float32
    assert relative_error(model.unet.parameters(), source.unet.parameters()) == 0


def test_the_quantiser_can_be_bypassed():
    model, latents = small_model("vq"), torch.randn(1, 3, 8, 8)
    for quantize in (True, False):
        expected = model.autoencoder.decode(latents, force_not_quantize=not quantize).sample
        assert torch.equal(model.decode(latents, quantize), expected)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"unet": ["diffusers", "UNet2DConditionModel"]}, "UNet2DConditionModel"),
        ("model_index.json", {"text_encoder": ["transformers", "CLIPTextModel"]}, "CLIPTextModel"),
        ("scheduler/scheduler_config.json", {"beta_schedule": None}, "DDPMScheduler is not supported"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "other"}, "'other' is not supported"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 10**12}, "num_train_timesteps"),
        ("scheduler/scheduler_config.json", {"beta_end": "0.02"}, "is not supported"),
        ("unet/config.json", {"sample_size": None}, "sample_size"),
        ("unet/config.json", {"layers_per_block": 10**9}, "layers_per_block"),
        ("unet/config.json", {"sample_size": [8, 7]}, "not a multiple of 2"),
        ("unet/config.json", {"act_fn": 3}, "cannot load"),
    ],
)
def test_unsupported_pipelines_are_refused_by_name(tmp_path, file, changes, message):
    edit_json(write_ddpm(tmp_path) / file, **changes)
    with pytest.raises(ValueError, match=message):
        isofast.load(tmp_path)


def test_a_unet_that_takes_an_image_is_refused(tmp_path):
    with pytest.raises(ValueError, match="conditional"):
        isofast.load(write_ddpm(tmp_path, in_channels=6))


def test_a_missing_weight_is_not_made_up(tmp_path):
    weights = load_file(write_ddpm(tmp_path) / WEIGHTS)
    del weights["conv_in.bias"]
    save_file({key: tensor.clone() for key, tensor in weights.items()}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="conv_in.bias"):
        isofast.load(tmp_path)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        isofast.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="model_index.json"):
        isofast.load(tmp_path)
    write_ddpm(tmp_path)
    for options in ({"head_width": 32}, {"latent_scale": 2.0}, {"device": "cuda:99"}, {"device": "meta"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            isofast.load(tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "clips"),
    [
        ("DDPMScheduler", {"beta_schedule": "sigmoid"}, True),
        ("DDPMScheduler", {"clip_sample": False, "prediction_type": "v_prediction"}, False),
        ("PNDMScheduler", {"beta_schedule": "scaled_linear"}, False),
    ],
)
def test_other_schedulers_keep_their_schedule(tmp_path, kind, config, clips):
    scheduler = getattr(diffusers, kind)(**config)
    Model(small_unet(), scheduler).save(tmp_path)
    ours = isofast.load(tmp_path).scheduler
    assert torch.equal(ours.alphas_cumprod, scheduler.alphas_cumprod)
    assert (ours.config.clip_sample, ours.config.prediction_type) == (clips, scheduler.config.prediction_type)


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_diffusers_gives_the_same_images(tmp_path, family):
    path, options = write_model(family, tmp_path)
    model = isofast.load(path, "cpu", **options)
    latents = torch.randn(2, *model.latent_shape, generator=torch.Generator().manual_seed(5))
    images = isofast.sample(model, latents, steps=3)
    model.save(tmp_path / "out")

    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "out")
    how = {"use_clipped_model_output": True} if family == "adm" else {}
    stock = pipeline(2, torch.Generator().manual_seed(5), num_inference_steps=3, output_type="np", **how)
    assert relative_error(images, torch.from_numpy(stock.images).permute(0, 3, 1, 2) * 2 - 1) < 1e-4
    assert (
        relative_error(isofast.sample(isofast.load(tmp_path / "out", "cpu"), latents, steps=3), images) < 1e-4
    )
    assert model.unet.config.out_channels == (6 if family == "adm" else 3)


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    model = isofast.load(write_ddpm(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    model.unet.conv_in.bias.data += 1

    def full_disk(*args, **kwargs):
        raise OSError("no space left")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="no space"):
        patched.setattr(type(model.scheduler), "save_pretrained", full_disk)
        model.save(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before

    model.save(tmp_path)
    saved = UNet2DModel.from_pretrained(tmp_path / "unet")
    assert relative_error(saved.parameters(), model.unet.parameters()) == 0
    assert json.loads((tmp_path / "model_index.json").read_text())["_class_name"] == "DDIMPipeline"
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("unet/config.json", {"center_input_sample": "false"}, "must not be in quotes"),
        ("unet/config.json", {"num_heads": "4"}, "cannot load"),
        ("unet/config.json", {"downsample_padding": 5}, "does not describe a UNet that runs"),
        ("unet/config.json", {"sample_size": [8]}, "does not describe a UNet that runs"),
        ("scheduler/scheduler_config.json", {"clip_sample": "false"}, "must not be in quotes"),
        ("scheduler/scheduler_config.json", {"dynamic_thresholding_ratio": 99.5}, "between 0 and 1"),
    ],
)
def test_an_edited_config_is_refused_on_loading(tmp_path, file, changes, message):
    edit_json(write_ddpm(tmp_path) / file, **changes)
    with pytest.raises(ValueError, match=message):
        isofast.load(tmp_path)


def test_a_weights_file_never_opens_as_its_neighbour(tmp_path):
    other = (write_ddpm(tmp_path) / WEIGHTS).with_suffix(".ema.safetensors")
    shutil.copy(tmp_path / WEIGHTS, other)
    with pytest.raises(ValueError, match="which reads diffusion_pytorch_model.safetensors"):
        isofast.load(other)


def test_saving_replaces_a_sharded_model(tmp_path):
    model = small_model()
    model.unet.save_pretrained(tmp_path / "unet", max_shard_size="20KB")
    model.unet.conv_in.bias.data += 1
    model.save(tmp_path)
    assert relative_error(isofast.load(tmp_path, "cpu").unet.parameters(), model.unet.parameters()) == 0


def test_the_authors_adm_takes_its_pipelines_schedule(tmp_path):
    small_model(beta_schedule="scaled_linear").save(pipeline := tmp_path / "pipeline")
    save_file(GuidedUNet().state_dict(), pipeline / WEIGHTS)
    (pipeline / "unet/config.json").write_text('{"_class_name": "UNet2DModel_G", "sample_size": 8}')
    bare = shutil.copytree(pipeline / "unet", tmp_path / "bare")
    models = isofast.load(pipeline), isofast.load(bare, base=pipeline), isofast.load(bare)
    assert [m.scheduler.config.beta_schedule for m in models] == ["scaled_linear", "scaled_linear", "linear"]
    assert all(m.scheduler.config.use_clipped_model_output for m in models)
