"""DDIM against diffusers' own loops, and the promises that it makes about state and randomness."""

import pytest
import torch
from diffusers import DDIMInverseScheduler
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import isofast
from isofast.diffusion import invert, noise, sample, timesteps, trajectory
from isofast.diffusion.latents import gaussian
from isofast.patching import encode
from tests.models import small_model
from tests.support import DEVICE, relative_error, small_unet


@torch.no_grad()
def stock_loop(model, x, steps, eta=0.0, scheduler=None, **config):
    scheduler = (scheduler or type(model.scheduler)).from_config(dict(model.scheduler.config), **config)
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        extra = {"eta": eta, "variance_noise": gaussian(model, x.shape, 0, 0, 1 + int(t))} if eta else {}
        x = scheduler.step(model.unet(x, t).sample, t, x, **extra).prev_sample
    return x


def smooth_model(**schedule):
    """Random weights make a chaotic sampler; these are close enough to a denoiser to be inverted."""
    model = small_model(**schedule)
    model.unet.conv_out.weight.data *= 0.02
    return model


@pytest.mark.parametrize(
    ("schedule", "steps", "eta"),
    [
        ({}, 5, 0.0),
        ({}, 1, 0.0),
        ({"clip_sample_range": 0.5}, 3, 1.0),
        ({"steps_offset": 1, "set_alpha_to_one": False}, 7, 0.5),
        ({"timestep_spacing": "linspace", "prediction_type": "sample", "clip_sample": False}, 6, 0.0),
        (
            {
                "timestep_spacing": "trailing",
                "prediction_type": "v_prediction",
                "rescale_betas_zero_snr": True,
            },
            7,
            0.3,
        ),
        ({"thresholding": True, "sample_max_value": 3.0, "dynamic_thresholding_ratio": 0.7}, 4, 0.0),
        ({"num_train_timesteps": 6, "beta_schedule": "squaredcos_cap_v2"}, 6, 0.0),
    ],
)
def test_sample_follows_the_scheduler(schedule, steps, eta):
    model = small_model(**schedule)
    latents = noise(model, 2)
    expected = stock_loop(model, latents, steps, eta).clamp(-1, 1)
    assert relative_error(sample(model, latents, steps, eta=eta), expected) < 1e-4


@pytest.mark.parametrize("clip", [True, False])
def test_clip_overrides_the_scheduler(clip):
    model = small_model(clip_sample=not clip)
    latents = noise(model, 2)
    expected = stock_loop(model, latents, 3, clip_sample=clip).clamp(-1, 1)
    assert relative_error(sample(model, latents, 3, clip=clip), expected) < 1e-4


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_every_step_count_gives_that_many_valid_timesteps(spacing):
    model = small_model(timestep_spacing=spacing)
    for steps in range(1, 1001):
        times = timesteps(model, steps)
        assert len(set(times)) == steps and 0 <= times[-1] <= times[0] < 1000


def test_an_image_depends_on_seed_and_index_alone():
    model = small_model()
    latents = noise(model, 5, seed=3)
    assert torch.equal(latents[2:4], noise(model, 2, seed=3, start=2))
    assert len({float(x.sum()) for seed in (0, 1, 2**32, 2**64) for x in noise(model, 3, seed)}) == 12
    state = torch.get_rng_state()
    whole = sample(model, latents, 3, eta=1, seed=3)
    assert relative_error(sample(model, latents, 3, eta=1, seed=3, batch_size=2), whole) < 1e-4
    assert relative_error(sample(model, latents[3:], 3, eta=1, seed=3, start=3), whole[3:]) < 1e-4
    assert relative_error(sample(model, latents, 3, eta=1, seed=4), whole) > 0.1
    assert torch.equal(state, torch.get_rng_state())


def test_the_model_is_left_as_it_was():
    model = small_model()
    latents = noise(model, 2)
    expected = sample(model, latents, 2)
    model.unet.train().conv_in.eval()
    model.unet.mid_block.resnets[0].dropout.p = 0.5

    def state():
        modules = [(type(m), m.training, len(m._forward_hooks)) for m in model.unet.modules()]
        return modules, [(id(p), p.stride(), p.dtype) for p in model.unet.parameters()]

    before = state()
    assert torch.equal(sample(model, latents, 2), expected)
    half_way = trajectory(model, latents, 2)
    next(half_way)
    with model.unet.mid_block.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        sample(model, latents, 2, precision="bf16")
    assert state() == before
    assert model.scheduler.num_inference_steps is None


def test_no_step_reads_a_value_back():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return func(*args, **kwargs or {})

    model, counts = small_model(thresholding=True), []
    for steps in (1, 3):
        with Reads() as reads:
            sample(model, noise(model, 1), steps, eta=1)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("family", ["ddpm", "kl"])
def test_precision(family):
    model = small_model(family)
    latents = 0.3 * noise(model, 2)
    exact, rounded = (sample(model, latents, 20, depth=3, precision=p) for p in ("fp32", "bf16"))
    assert rounded.dtype == torch.float32 and 1e-4 < relative_error(rounded, exact) < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(sample(model, latents, 20, depth=3), rounded)
        assert torch.equal(sample(model, latents, 20, depth=3, precision="fp32"), exact)
    model.unet.bfloat16()
    assert relative_error(sample(model, latents, 20, depth=3), exact) < 0.05


def test_trajectory_gives_the_sample_its_features_and_its_tangent():
    model = small_model("vq")
    latents = noise(model, 2)
    points = list(trajectory(model, latents, 3))
    assert [point.timestep for point in points] == [666, 333, 0]
    assert relative_error(model.decode(points[-1].next).clamp(-1, 1), sample(model, latents, 3)) < 1e-4
    assert torch.equal(points[1].h, encode(model.unet, points[1].x, 333))

    model.unet.double(), model.autoencoder.double()
    x, u = latents.double(), torch.randn_like(latents).double()

    def image(x):
        return model.decode(list(trajectory(model, x, 3))[-1].next, quantize=False)

    with torch.no_grad():
        with isofast.second_order(model.unet), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(image(forward_ad.make_dual(x, u))).tangent
        assert relative_error(tangent, (image(x + 1e-6 * u) - image(x - 1e-6 * u)) / 2e-6) < 1e-5


def test_plain_inversion_is_diffusers_unclipped_inversion():
    model, images = small_model(), torch.rand(2, 3, 8, 8) * 2 - 1
    expected = stock_loop(model, images, 7, scheduler=DDIMInverseScheduler, clip_sample=False)
    assert relative_error(invert(model, images, 7), expected) < 1e-4


@pytest.mark.parametrize(
    ("schedule", "depth"),
    [
        ({}, None),
        ({"steps_offset": 1, "set_alpha_to_one": False}, 3),
        (
            {
                "prediction_type": "v_prediction",
                "timestep_spacing": "trailing",
                "rescale_betas_zero_snr": True,
            },
            None,
        ),
    ],
)
def test_refinement_converges_to_the_samplers_inverse(schedule, depth):
    model, images = smooth_model(**schedule), torch.rand(2, 3, 8, 8) * 2 - 1
    plain, refined = (
        relative_error(
            sample(model, invert(model, images, 6, refine=n, depth=depth), 6, depth=depth, clip=False), images
        )
        for n in (0, 5)
    )
    assert refined < min(1e-3, plain / 10)


def test_a_model_that_predicts_the_image_is_inverted():
    """The ideal denoiser for Gaussian data of unit variance is α·x."""
    model, images = small_model(prediction_type="sample"), torch.rand(2, 3, 8, 8) * 2 - 1
    alphas = model.scheduler.alphas_cumprod.sqrt()
    model.unet.register_forward_hook(lambda _, args, output: type(output)(alphas[args[1]] * args[0]))
    assert relative_error(sample(model, invert(model, images, 8), 8, clip=False), images) < 1e-5


def test_an_ldm_is_inverted_through_its_autoencoder():
    model, images = small_model("kl"), torch.rand(1, 3, 16, 16)
    model.unet.conv_out.weight.data *= 0.02
    latents = invert(model, images, 10, refine=4, depth=3)
    assert (
        relative_error(sample(model, latents, 10, depth=3), model.autoencoder(images).sample.clamp(-1, 1))
        < 1e-3
    )


@pytest.mark.parametrize("method", ["slerp", "lerp"])
def test_interpolation_runs_from_one_image_to_the_other(method):
    model = small_model()
    start, end = noise(model, 4).split(2)
    frames = isofast.interpolate(model, start, end, 3, method=method, steps=2)
    middle = getattr(isofast.diffusion, method)(start, end, 0.5)
    assert relative_error(frames, torch.stack([sample(model, x, 2) for x in (start, middle, end)], 1)) < 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: sample(m, x, 0), "steps"),
        (lambda m, x: sample(m, x, 1001), "steps"),
        (lambda m, x: sample(m, x, 4, depth=5), "depth"),
        (lambda m, x: sample(m, x, eta=2), "eta"),
        (lambda m, x: sample(m, x, batch_size=0), "batch_size"),
        (lambda m, x: sample(m, x, precision="int8"), "precision"),
        (lambda m, x: sample(m, x[0]), r"shape \(batch, 3, 8, 8\)"),
        (lambda m, x: sample(m, x[:0]), "shape"),
        (lambda m, x: sample(m, x / 0), "NaN or infinity"),
        (lambda m, x: sample(small_model(steps_offset=1), x, 1000), "steps_offset"),
        (lambda m, x: sample(small_model(prediction_type="flow"), x), "'flow'"),
        (
            lambda m, x: sample(small_model(timestep_spacing="trailing", rescale_betas_zero_snr=True), x),
            "SNR",
        ),
        (lambda m, x: invert(m, 255 * x.abs()), r"\[-1, 1\]"),
        (lambda m, x: invert(m, x.byte()), "floating-point"),
        (lambda m, x: invert(m, x.tanh(), refine=-1), "refine"),
        (lambda m, x: isofast.interpolate(m, x, x, 1), "frames"),
        (lambda m, x: isofast.interpolate(m, x, x, method="cubic"), "cubic"),
        (
            lambda m, x: next(trajectory(isofast.Model(small_unet(mid_block_type=None), m.scheduler), x)),
            "mid block",
        ),
        (lambda m, x: sample(small_model(steps_offset=-1), x), "steps_offset"),
        (
            lambda m, x: isofast.Model(
                small_unet(time_embedding_type="learned", num_train_timesteps=9), m.scheduler
            ),
            "embeds 9",
        ),
        (lambda m, x: noise(m, 1, seed=-1), "seed"),
    ],
)
def test_bad_arguments_are_named(call, message):
    model = small_model()
    with pytest.raises(ValueError, match=message):
        call(model, noise(model, 1))


def test_broken_weights_do_not_pass_for_images():
    model = small_model()
    model.unet.conv_in.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        sample(model, noise(model, 1), 1)


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_cifar_model_samples_as_in_diffusers():
    model = isofast.load("google/ddpm-cifar10-32", DEVICE)
    latents = noise(model, 1)
    assert (sample(model, latents) - stock_loop(model, latents, 20)).abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_cifar_model_reconstructs_a_photograph():
    from PIL import Image
    from skimage import data

    from isofast.images import read_image

    model = isofast.load("google/ddpm-cifar10-32", DEVICE)
    image = read_image(Image.fromarray(data.astronaut()), (32, 32))[None].to(DEVICE)

    def errors(latents, steps):
        return (sample(model, latents, steps, clip=False) - image).square().mean((1, 2, 3))

    theirs = stock_loop(model, image, 20, scheduler=DDIMInverseScheduler, clip_sample=False)
    stock, plain, refined = errors(
        torch.cat([theirs, invert(model, image), invert(model, image, refine=2)]), 20
    )
    assert plain < 1.001 * stock
    assert refined < plain / 10
    assert refined < errors(invert(model, image, 40), 40)  # both make 80 UNet calls in all
