"""Each scheduler and model option is honored, or rejected by name in `load` and `Model.from_pipeline`."""

import types

import diffusers
import pytest
import torch
from diffusers import DDIMScheduler
from safetensors.torch import save_file

import isofast
from isofast.diffusion import Latents, Model, noise, timesteps, trajectory
from isofast.diffusion.options import HONORED_OPTIONS, get_defaults
from isofast.io.runs import checkpoints, read_record
from tests import pipelines
from tests.pipelines import small_pipeline, stock_images
from tests.support import relative_error, small_unet
from tests.training.support import IMAGES, config

BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
SMALL_AUTOENCODER = {"down_block_out_channels": (32,), "up_block_out_channels": (32,)}
PROMPT = "a fox"


def open_both_ways(pipeline, directory):
    pipeline.save_pretrained(directory)
    return [lambda: Model.from_pipeline(pipeline), lambda: isofast.load(directory, "cpu")]


def inject_noise(monkeypatch, scheduler):
    """Make diffusers and isofast draw the same noise at every step."""
    draw = torch.randn(1, 4, 8, 8)
    monkeypatch.setattr(f"{type(scheduler).__module__}.randn_tensor", lambda *_, **__: draw)
    monkeypatch.setattr("isofast.diffusion.ddim.gaussian", lambda *_: draw)


@pytest.mark.parametrize(
    ("name", "options", "eta"),
    [
        ("LCMScheduler", {"original_inference_steps": 20, "timestep_scaling": 0.002}, 1.0),
        ("TCDScheduler", {}, 0.0),
        ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}, 1.0),
        ("DPMSolverMultistepScheduler", {"solver_order": 1, "use_karras_sigmas": True}, 0.0),
        (
            "DPMSolverMultistepScheduler",
            {"solver_order": 1, "lambda_min_clipped": -1.0, "thresholding": True},
            0.0,
        ),
        ("DEISMultistepScheduler", {"solver_order": 1, "use_exponential_sigmas": True}, 0.0),
    ],
)
def test_samples_match_the_stock_scheduler(tmp_path, monkeypatch, name, options, eta):
    pipeline = small_pipeline("sd1")
    pipeline.scheduler = getattr(diffusers, name)(**BETAS, **options)
    if eta:
        inject_noise(monkeypatch, pipeline.scheduler)
    x = torch.randn(1, 4, 8, 8)
    step_counts = (3,) if name.startswith("DEIS") else (1, 3)  # One DEIS step on this ramp has length zero.
    expected = {steps: stock_images(pipeline, x, steps, 1, PROMPT) for steps in step_counts}
    for open_model in open_both_ways(pipeline, tmp_path):
        model = open_model().given(PROMPT)
        for steps, images in expected.items():
            assert relative_error(isofast.sample(model, x, steps, eta=eta), images) < 1e-4


@pytest.mark.parametrize(
    "name", ["EulerDiscrete", "HeunDiscrete", "LMSDiscrete", "UniPCMultistep", "SASolver"]
)
def test_karras_sigmas_of_a_pixel_model_survive_export(tmp_path, name):
    scheduler = getattr(diffusers, f"{name}Scheduler")(use_karras_sigmas=True)
    model = Model(small_unet(), scheduler)
    model.save(tmp_path)
    scheduler.set_timesteps(4)
    expected = scheduler.timesteps.unique_consecutive().tolist()
    assert timesteps(isofast.load(tmp_path, "cpu"), 4) == pytest.approx(expected, abs=1e-3)
    x, stock = noise(model, 1), diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert relative_error(isofast.sample(model, x, 4), stock_images(stock, x, 4, 1)) < 1e-4


@pytest.mark.parametrize("name", ["EulerAncestralDiscrete", "KDPM2Discrete", "DPMSolverMultistep"])
def test_only_the_options_that_a_scheduler_reads_take_effect(name):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    scheduler.register_to_config(set_alpha_to_one=False, clip_sample=True, invert_sigmas=True)
    converted = Model(small_unet(), scheduler).scheduler
    assert type(converted) is DDIMScheduler and torch.equal(converted.betas, scheduler.betas)
    assert converted.final_alpha_cumprod == 1 and not converted.config.clip_sample


@pytest.mark.slow
@pytest.mark.parametrize("use_karras_sigmas", [False, True])
def test_run_with_a_dpm_solver_config_stays_readable(tmp_path, use_karras_sigmas):
    model = Model(small_unet(), diffusers.DPMSolverMultistepScheduler(use_karras_sigmas=use_karras_sigmas))
    isofast.train(config(output=tmp_path, steps=1, lambda_iso=0), model=model, data=IMAGES)
    assert read_record(tmp_path)["exported_step"] == 1
    for path in (tmp_path, *checkpoints(tmp_path)):
        assert timesteps(isofast.load(path, "cpu"), 4) == timesteps(model, 4)


@pytest.mark.parametrize(
    "scheduler", [diffusers.LCMScheduler(), diffusers.DPMSolverMultistepScheduler(use_karras_sigmas=True)]
)
def test_inversion_undoes_sampling_on_a_schedulers_own_timesteps(scheduler):
    class GaussianDenoiser(torch.nn.Linear):
        def forward(self, x, t):
            signal = scheduler.alphas_cumprod[t.long()].view(-1, 1, 1, 1)
            return (1 - signal).sqrt() * x / (0.25 * signal + 1 - signal)

    model, images = Model(GaussianDenoiser(1, 1), scheduler, shape=(1, 4, 4)), torch.rand(2, 1, 4, 4) - 0.5
    assert (
        relative_error(isofast.sample(model, isofast.invert(model, images, 20, refine=8), 20), images) < 1e-3
    )


def test_lcm_samples_with_fresh_noise_by_default_and_paths_without():
    model = Model(small_unet(), diffusers.LCMScheduler())
    x = noise(model, 2)
    stochastic, deterministic = (isofast.sample(model, x, 3, eta=eta) for eta in (1, 0))
    assert torch.equal(isofast.sample(model, x, 3), stochastic)
    assert relative_error(stochastic, deterministic) > 0.1
    assert relative_error(isofast.interpolate(model, x[:1], x[1:], 2, steps=3)[0], deterministic) < 1e-3
    assert relative_error(isofast.edit(model, x[0], x[1], [0, 0], steps=3), deterministic[[0, 0]]) < 1e-3


@pytest.mark.parametrize("use_load", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LCMScheduler", {}),
        ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}),
        ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True, "timestep_spacing": "leading"}),
    ],
)
def test_stored_latents_sample_with_the_scheduler_that_inverted_them(tmp_path, name, options, use_load):
    """Release 0.3.0 inverted each of these with DDIM, and `load` set `steps_offset` to 1."""
    pipeline = small_pipeline("sd1")
    options = BETAS | options | {"steps_offset": 0, "set_alpha_to_one": False, "clip_sample": False}
    pipeline.scheduler = getattr(diffusers, name).from_config(options)
    model = open_both_ways(pipeline, tmp_path)[use_load]().given(PROMPT)
    pipeline.scheduler = DDIMScheduler.from_config(options, steps_offset=int(use_load))
    x, file = torch.randn(1, 4, 8, 8), tmp_path / "latents.safetensors"
    expected = isofast.sample(Model.from_pipeline(pipeline).given(PROMPT), x, 3, decode=False)
    metadata = {"format": "isofast-latents", "version": "1", "steps": "3", "depth": "3", "clip": "false"}
    save_file({"latents": x}, file, metadata | {"timesteps": "spread"})
    Latents.load(file).save(file)
    assert torch.equal(isofast.sample(model, Latents.load(file).values, 3, decode=False), expected)
    assert relative_error(list(trajectory(model, Latents.load(file).values, 3))[-1].next, expected) < 1e-4
    Latents(x, 3).save(file)
    assert torch.equal(
        isofast.sample(model, Latents.load(file).values, 3), isofast.sample(model, x, 3, eta=0)
    )


def test_unet_with_a_learned_timestep_table_is_accepted(tmp_path):
    unet = small_unet(time_embedding_type="learned", num_train_timesteps=1000)
    for open_model in open_both_ways(diffusers.DDIMPipeline(unet, DDIMScheduler()), tmp_path):
        assert torch.equal(open_model().unet.time_proj.weight, unet.time_proj.weight)


def test_every_honored_option_exists():
    for name, options in HONORED_OPTIONS.items():
        unknown = {option.partition("=")[0] for option in options} - get_defaults(
            getattr(diffusers, name)
        ).keys()
        assert unknown <= {"final_sigmas_type", "sigma_min", "sigma_max"}, name


def build_unet(**options):
    return lambda: {"unet": pipelines._unet(**options)}


def build_scheduler(name, **options):
    return lambda: {"scheduler": getattr(diffusers, name)(**options)}


@pytest.mark.parametrize(
    ("build_components", "message"),
    [
        (
            build_scheduler("FlowMatchEulerDiscreteScheduler", stochastic_sampling=True),
            "stochastic_sampling=True",
        ),
        (build_scheduler("EDMDPMSolverMultistepScheduler", thresholding=True), "thresholding=True"),
        (build_scheduler("UniPCMultistepScheduler", use_flow_sigmas=True), "use_flow_sigmas=True"),
        (build_scheduler("EulerDiscreteScheduler", timestep_type="continuous"), "timestep_type='continuous'"),
        (build_scheduler("CogVideoXDDIMScheduler"), "CogVideoXDDIMScheduler is not supported"),
        (build_unet(num_class_embeds=3), "num_class_embeds=3"),
        (build_unet(time_embedding_type="fourier"), "time_embedding_type='fourier'"),
        (
            build_unet(encoder_hid_dim=16, encoder_hid_dim_type="image_proj"),
            "encoder_hid_dim_type='image_proj'",
        ),
        (build_unet(in_channels=9), "conditional on an image"),
        (lambda: {"vae": pipelines._vae(shift_factor=0.1)}, "shift_factor=0.1"),
        (lambda: {"vae": pipelines._vae(latent_channels=3)}, "latent channels"),
        (lambda: {"vae": diffusers.AsymmetricAutoencoderKL(**SMALL_AUTOENCODER)}, "AsymmetricAutoencoderKL"),
    ],
)
def test_unsupported_option_is_rejected_by_name(tmp_path, build_components, message):
    pipeline = small_pipeline("sd1")
    pipeline.register_modules(**build_components())
    for open_model in open_both_ways(pipeline, tmp_path):
        with pytest.raises(ValueError, match=message):
            open_model()


def test_latent_consistency_unet_takes_guidance_as_an_input(tmp_path):
    components = small_pipeline("sd1").components
    components |= {"unet": pipelines._unet(time_cond_proj_dim=8), "scheduler": diffusers.LCMScheduler()}
    pipeline = diffusers.LatentConsistencyModelPipeline(**components, requires_safety_checker=False)
    x = torch.randn(1, 4, 8, 8)
    for open_model in open_both_ways(pipeline, tmp_path):
        model = open_model()
        for guidance in (None, 8.0):
            expected = stock_images(pipeline, x, 1, guidance or 1.0, PROMPT)
            assert (
                relative_error(isofast.sample(model.given(PROMPT, guidance=guidance), x, 1), expected) < 1e-4
            )
    with pytest.raises(ValueError, match="negative_prompt"):
        model.given(PROMPT, negative_prompt="blur", guidance=2)


def test_tiny_autoencoder_encodes_decodes_and_exports(tmp_path):
    pipeline = small_pipeline("sd1")
    options = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
    pipeline.vae = diffusers.AutoencoderTiny(**options, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1))
    Model.from_pipeline(pipeline).save(tmp_path)
    model, x = isofast.load(tmp_path, "cpu").given(PROMPT), torch.randn(1, 4, 8, 8)
    images = isofast.sample(model, x, 2)
    assert relative_error(images, stock_images(pipeline, x, 2, 1, PROMPT)) < 1e-4
    assert relative_error(model.encode(images), pipeline.vae.encode(images).latents) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd1", "sd3", "flux"])
def test_fused_projections_train_and_export_as_separate_ones(tmp_path, family):
    pipeline = small_pipeline(family)
    fused = Model.from_pipeline(pipeline).given(PROMPT)
    fused.unet.fuse_qkv_projections()
    fused.autoencoder.fuse_qkv_projections()
    for name, parameter in fused.unet.named_parameters():
        parameter.data *= 2 if "qkv" in name else 1  # The separate projections are now stale.
    fused.save(tmp_path)
    separate, x = isofast.load(tmp_path, "cpu").given(PROMPT), noise(fused, 1)
    assert relative_error(isofast.sample(separate, x, 1), isofast.sample(fused, x, 1)) < 1e-4
    options, images = config(steps=1, lora_rank=2, lambda_iso=0), torch.rand(2, 3, 16, 16)
    actual, expected = (isofast.train(options, model=model, data=images).unet for model in (fused, separate))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("extra", [{"global_step": 7}, {"callbacks": types.SimpleNamespace()}])
def test_single_file_checkpoint_is_identified_without_unpickling(tmp_path, extra):
    state_dict = {"model.diffusion_model.out.2.bias": torch.zeros(4)}
    torch.save({"state_dict": state_dict} | extra, tmp_path / "model.ckpt")
    with pytest.raises(ValueError, match="single-file.*from_single_file"):
        isofast.load(tmp_path / "model.ckpt")
