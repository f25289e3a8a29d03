"""The isometry and path-length losses against their definitions."""

import copy
import math

import pytest
import torch
from diffusers import UNet2DModel
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from isofast import IsometryLoss, PathLengthLoss
from tests.oracle import features_of, gradients, literal_traces, ratio, slope, stock_loss
from tests.support import DEVICE, backend, relative_error, small_unet

METRICS = ["sphere", "chart", "ambient"]


def mlp(width=5):
    return nn.Sequential(nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def batch(t=(900, 100, 500, 499), dtype=torch.float32, device=DEVICE, num_probes=1, size=8):
    x = torch.randn(len(t), 3, size, size, dtype=dtype, device=device)
    probes = torch.randn(num_probes, len(t), x[0].numel() - 1, dtype=dtype, device=device)
    return x, torch.tensor(t, device=device), probes


@pytest.mark.parametrize("metric", METRICS)
def test_unet_loss_and_gradients_equal_the_literal_definition(metric):
    unet = small_unet(sample_size=2, block_out_channels=(4, 4), norm_num_groups=1).double()
    x, t = torch.randn(3, 3, 2, 2, dtype=torch.float64, requires_grad=True), torch.tensor([800, 20, 500])
    probes = torch.randn(2, 3, 11 + (metric == "ambient"), dtype=torch.float64)
    encoder = features_of(unet)
    traces = [literal_traces(lambda x, i=i: encoder(x, t[i]), x[i], probes[:, i], metric) for i in range(3)]
    expected = ratio(torch.stack(traces, 1), t >= 500)

    iso = IsometryLoss(unet, metric=metric, num_probes=2)
    loss = iso(x, t, probes=probes)
    assert relative_error(loss, expected) < 1e-10
    assert relative_error(gradients(loss, unet, x), gradients(expected, unet, x)) < 1e-8
    assert relative_error(iso.traces(x, t, probes=probes), torch.stack(traces, 1)) < 1e-10


@given(st.sampled_from(METRICS), st.integers(2, 6), st.integers(1, 4), st.integers(0, 999))
def test_plain_module_equals_the_literal_definition(metric, width, size, seed):
    torch.manual_seed(seed)
    model, x = mlp(width), torch.randn(size, width, dtype=torch.float64, requires_grad=True)
    probes = torch.randn(2, size, width - (metric != "ambient"), dtype=torch.float64)
    expected = ratio(torch.stack([literal_traces(model, x[i], probes[:, i], metric) for i in range(size)], 1))
    loss = IsometryLoss(model, metric=metric, features=None, num_probes=2)(x, probes=probes)
    actual, wanted = [loss, *gradients(loss, model, x)], [expected, *gradients(expected, model, x)]
    assert relative_error(actual, wanted) < 1e-8


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [0, 1e-20, 1e-7])
def test_finite_at_the_north_pole(metric, dtype, gap):
    model = mlp().to(dtype)
    x = torch.tensor([[gap, 0, 0, 0, 2], [1, 0, 2, 0, 1]], dtype=dtype, requires_grad=True)
    for samples in x, x[:1]:
        loss = IsometryLoss(model, metric=metric, features=None)(samples)
        assert all(t.isfinite().all() for t in (loss, *gradients(loss, model, x)))


def test_an_isometry_has_the_least_ratio_at_any_scale():
    model = nn.Linear(6, 9, bias=False).double()
    nn.init.orthogonal_(model.weight, gain=37.0)
    probes = (math.sqrt(5) * torch.eye(5, dtype=torch.float64))[:, None].expand(5, 2, 5)
    loss = IsometryLoss(model, features=None, num_probes=5)(torch.randn(2, 6).double(), probes=probes)
    assert loss.item() == pytest.approx(1 / 5)


ARCHITECTURES = {
    "ddpm": {},
    "ldm": {"attention_head_dim": 4, "downsample_padding": 1, "mid_block_scale_factor": 1.5},
    "adm": {
        "down_block_types": ("ResnetDownsampleBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "ResnetUpsampleBlock2D"),
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "resnet_time_scale_shift": "scale_shift",
        "attention_head_dim": 8,
        "attn_norm_num_groups": 4,
    },
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(
    "t, num_probes",
    [((900, 100, 500, 499), 1), ((600, 700), 1), ((1, 700, 800), 2), ((600, 700), 2), ((3, 4), 1)],
)
def test_with_output_equals_a_stock_step(name, t, num_probes):
    unet = small_unet(**ARCHITECTURES[name]).to(DEVICE)
    x, t, probes = batch(t, num_probes=num_probes)
    reference, wide = copy.deepcopy(unet).double(), x.double().requires_grad_()
    output = reference(wide, t).sample
    reg = stock_loss(reference, wide, t, probes.double()) if (t >= 500).any() else output.sum() * 0
    expected = gradients(output.square().mean() + reg, reference, wide)

    actual_output, actual_reg = IsometryLoss(unet, num_probes=num_probes).with_output(
        x.requires_grad_(), t, probes=probes
    )
    assert actual_output.sample.is_contiguous()
    assert relative_error(actual_output.sample, output) < 1e-5
    assert actual_reg.item() == pytest.approx(reg.item(), rel=1e-4)
    actual = gradients(actual_output.sample.square().mean() + actual_reg, unet, x)
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpp", "triton"])
def test_each_back_end_gives_the_stock_gradient(kernels):
    with backend(kernels) as device:
        unet = small_unet(**ARCHITECTURES["ldm"]).to(device)
        x, t, probes = batch((900, 100), device=device, size=4)
        actual = gradients(IsometryLoss(unet)(x, t, probes=probes), unet)
    unet.double()
    assert relative_error(actual, gradients(stock_loss(unet, x.double(), t, probes.double()), unet)) < 1e-4


@pytest.mark.parametrize("active", [[True, True, True], [True, False, True]])
def test_with_output_on_a_plain_module_that_works_in_place(active):
    model = nn.Sequential(nn.SiLU(inplace=True), *mlp(), nn.ReLU(inplace=True), nn.Linear(3, 2)).double()
    x, probes = torch.randn(3, 5).double(), torch.randn(1, 3, 4).double()
    iso, options = IsometryLoss(model, features="3"), {"probes": probes, "active": torch.tensor(active)}
    output, reg = iso.with_output(x.clone(), **options)
    traces = [literal_traces(lambda x: model[:4](x.clone()), x[i], probes[:, i], "sphere") for i in range(3)]
    expected = model(x.clone()).sum() + ratio(torch.stack(traces, 1), options["active"])
    assert relative_error(gradients(output.sum() + reg, model), gradients(expected, model)) < 1e-10


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained_ddpm_gradient_equals_stock_autograd():
    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    x, t, probes = batch((750, 520), size=32)
    actual = gradients(IsometryLoss(unet)(x, t, probes=probes), unet)
    assert relative_error(actual, gradients(stock_loss(unet, x, t, probes), unet)) < 1e-3


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mid_block, self.rows = mlp(), []

    def forward(self, x, timestep, extra=None):
        self.rows.append(len(x))
        return self.mid_block(x + (0 if extra is None else extra["shift"][0] * extra["scale"]))


@pytest.mark.parametrize(
    "gamma, steps, t, rows",
    [
        (0.5, 1000, torch.tensor([499, 500, 999]), 2),
        (0.07, 100, torch.tensor([6, 7, 0]), 1),
        (0.0, 10, torch.tensor([0, 0, 9]), 3),
        (0.5, 1000, 700, 3),
        (0.5, 1000, torch.tensor([700]), 3),
    ],
)
def test_the_gate(gamma, steps, t, rows):
    model, x = Timed(), torch.randn(3, 5).double()
    IsometryLoss(model, gamma, steps)(x, t)
    assert model.rows[-1] == rows
    IsometryLoss(model, gamma, steps)(x, timestep=t)
    assert model.rows[-1] == rows


def test_no_active_sample_costs_nothing_and_gives_a_zero_with_a_backward():
    model = Timed()
    iso = IsometryLoss(model, gamma=1)
    loss = iso(torch.randn(2, 5).double(), torch.tensor([0, 999]))
    loss.backward()
    assert loss.item() == 0 and not model.rows and iso.last_traces.isnan().all()


def test_nested_arguments_are_sliced_and_get_their_gradient():
    model, x, probes = Timed(), torch.randn(3, 5).double(), torch.randn(1, 3, 4).double()
    iso, t = IsometryLoss(model), torch.tensor([0.1, 0.7, 0.9])

    def loss(shift, scale):
        extra = {"shift": [shift], "scale": scale}
        return iso(x, t, extra=extra, active=t > 0.5, probes=probes)

    inputs = torch.randn(3, 5).double().requires_grad_(), torch.randn(5).double().requires_grad_()
    assert torch.autograd.gradcheck(loss, inputs)


def test_a_generator_repeats_the_probes_and_leaves_the_global_stream_alone():
    iso, x = IsometryLoss(mlp(), features=None), torch.randn(3, 5).double()
    state = torch.get_rng_state()
    first, again, other = (iso(x, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())


def snapshot(model):
    return [
        (type(m), sorted(vars(m)), dict(m._forward_hooks), dict(m._forward_pre_hooks), m.training)
        for m in model.modules()
    ], [(p.stride(), p.data_ptr(), p.requires_grad, p.grad) for p in model.parameters()]


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_leaves_nothing_behind(fails):
    unet, (x, t, _) = small_unet(), batch(device="cpu")
    unet.enable_gradient_checkpointing()
    if fails:
        unet.mid_block.resnets[1].register_forward_hook(lambda *_: 1 / 0)
    before, iso = snapshot(unet), IsometryLoss(unet)
    for call in iso, iso.with_output, iso.traces:
        if fails:
            pytest.raises(ZeroDivisionError, call, x, t)
        else:
            call(x, t)
    assert snapshot(unet) == before
    assert torch.autograd.forward_ad._current_level == -1 and torch._C._len_torch_function_stack() == 0
    assert torch.utils.checkpoint.CheckpointFunction.__name__ == "CheckpointFunction"
    assert not iso.state_dict() and not list(iso.parameters())


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": math.nan}, "gamma"),
        ({"metric": "flat"}, "metric"),
        ({"num_probes": 0}, "num_probes"),
        ({"features": "middle"}, "'middle'.*mid_block"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        IsometryLoss(Timed(), **settings)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": torch.zeros(2, 5)}, "zero"),
        ({"x": torch.full((2, 5), math.inf)}, "not finite"),
        ({"x": torch.ones(2, 5, dtype=torch.uint8)}, "float samples"),
        ({"probes": torch.ones(2, 4)}, "probes"),
        ({"probes": torch.ones(1, 2, 5)}, r"probes.*\(1, 2, 4\)"),
        ({"t": torch.tensor([0.6, 0.7])}, "active="),
        ({"t": torch.tensor([600, 1000])}, "num_train_timesteps"),
        ({"t": torch.tensor([600, 700, 800])}, "one for each"),
        ({"active": torch.tensor([0, 1])}, "bool mask"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        IsometryLoss(Timed().float())(**{"x": torch.ones(2, 5), "t": torch.tensor([600, 700])} | change)


def test_batch_statistics_are_refused_by_name():
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    with pytest.raises(ValueError, match="BatchNorm1d '1'"):
        IsometryLoss(model, features=None)(torch.randn(3, 5))
    assert model[1].num_batches_tracked == 0
    assert IsometryLoss(model, features="0").with_output(torch.randn(3, 5))[1].isfinite()


def test_an_op_that_drops_its_tangent_is_refused():
    @torch.library.custom_op("isofast_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda _, grad: 2 * grad)
    model = nn.Identity()
    model.forward = lambda x: x.sin() + double(x)
    with pytest.raises((NotImplementedError, RuntimeError), match="forward.mode"):
        IsometryLoss(model, features=None)(torch.randn(3, 5))


def test_path_length_equals_its_definition_and_keeps_its_running_mean():
    model, x, y = mlp(), torch.randn(4, 5).double(), torch.randn(1, 4, 3).double()
    active = torch.tensor([True, True, False, True])
    point = x.clone().requires_grad_()
    lengths = torch.autograd.grad(model(point), point, y[0], create_graph=True)[0].norm(dim=1)[active]
    penalty = PathLengthLoss(model, features=None)
    penalty.load_state_dict({"running_mean": torch.tensor(0.25), "updates": torch.tensor(1000)})
    mean = 0.25 + 0.01 * (lengths.mean() - 0.25)
    expected = (lengths - mean).square().sum() / 4

    with torch.no_grad():
        assert penalty(x, probes=y, active=active).item() == pytest.approx(expected.item())
    assert penalty(x, probes=y, active=active & False) == 0 and penalty.running_mean == 0.25
    loss = penalty(x, probes=y, active=active)
    assert relative_error(gradients(loss, model), gradients(expected, model)) < 1e-8
    assert penalty.state_dict()["running_mean"].item() == pytest.approx(mean.item())


def test_path_length_shares_its_pass_with_a_unet():
    unet, (x, t, _) = small_unet().double(), batch(dtype=torch.float64, device="cpu")
    penalty = PathLengthLoss(unet).eval()

    def loss():
        output, reg = penalty.with_output(x, t, generator=torch.Generator().manual_seed(0))
        return output.sample.square().mean() + reg

    exact, numerical = slope(loss, unet, 1e-6)
    assert exact == pytest.approx(numerical, rel=1e-5)
