"""Torch's layers under the loss and under `second_order`, against finite differences."""

import copy
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel, SD3Transformer2DModel, UNet2DConditionModel
from diffusers.models import attention_processor
from torch import nn
from torch.autograd import forward_ad

from isofast import IsometryLoss, second_order
from tests.oracle import gradients, slope
from tests.support import relative_error, small_unet


class Apply(nn.Module):
    """A function of x, and of a module if one is given."""

    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, x):
        return self.function(x) if self.module is None else self.function(self.module, x)


def on_tokens(module, call=lambda module, x: module(x)):
    return Apply(lambda module, x: call(module, x.flatten(2).mT), module)


def multi_head(**options):
    return on_tokens(nn.MultiheadAttention(4, 2, batch_first=True), lambda m, x: m(x, x, x, **options)[0])


def tracked(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


ACTIVATIONS = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish
PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Softmax2d""".split()  # noqa: SIM905

# Each takes (batch, 4, 4, 4).
LAYERS = {name: getattr(nn, name) for name in ACTIVATIONS} | {
    "GELU tanh": lambda: nn.GELU("tanh"),
    "GLU": lambda: nn.GLU(1),
    "Softmax": lambda: nn.Softmax(1),
    "Softmin": lambda: nn.Softmin(-1),
    "LogSoftmax": lambda: nn.LogSoftmax(2),
    "softmax method": lambda: Apply(lambda x: x.softmax(dim=-1)),
    "logsumexp": lambda: Apply(lambda x: x.logsumexp((1, 2))),
    "normalize": lambda: Apply(F.normalize),
    "var and std": lambda: Apply(lambda x: x.var(1) + x.std(2)),
    "Linear": lambda: nn.Linear(4, 3),
    "Conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3, 2)),
    "Conv2d grouped": lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2, groups=2),
    "Conv2d even": lambda: nn.Conv2d(4, 2, 2, padding="same"),
    "Conv2d reflect": lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
    "Conv3d": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2, padding="valid")),
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "LayerNorm": lambda: nn.LayerNorm((4, 4)),
    "torch.layer_norm": lambda: Apply(lambda x: torch.layer_norm(x, (4,))),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "InstanceNorm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "InstanceNorm tracked": lambda: tracked(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
    "BatchNorm eval": lambda: tracked(nn.BatchNorm2d(4)),
    "LocalResponseNorm": lambda: nn.LocalResponseNorm(2, alpha=1),
    "MaxPool2d": lambda: nn.MaxPool2d(2),
    "AvgPool2d": lambda: nn.AvgPool2d(2),
    "AdaptiveAvgPool2d": lambda: nn.AdaptiveAvgPool2d(3),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "PixelShuffle": lambda: nn.PixelShuffle(2),
    "view after a norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), Apply(lambda x: x.view(len(x), -1))),
    "SDPA": lambda: Apply(lambda x: F.scaled_dot_product_attention(x, x.sin(), x, None, 0.0, True)),
    "MultiheadAttention": lambda: multi_head(need_weights=False),
    "MultiheadAttention weights": lambda: multi_head(attn_mask=torch.eye(16, dtype=torch.bool)),
    "TransformerEncoderLayer": lambda: on_tokens(
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    ),
    "GRU": lambda: on_tokens(nn.GRU(4, 3, batch_first=True), lambda m, x: m(x)[0]),
}


def around(layer):
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), layer, Apply(torch.sin)).double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_loss_gradient_equals_finite_differences(name):
    model, x = around(LAYERS[name]()), torch.randn(2, 2, 4, 4).double()
    iso, v = IsometryLoss(model, metric="ambient", features=None), torch.randn(1, 2, 32).double()
    exact, numerical = slope(lambda: iso(x, probes=v), model, 1e-7)
    assert exact == pytest.approx(numerical, rel=1e-5, abs=1e-8)

    u = 1e-6 * v.view_as(x)  # and the function is still the stock one
    b = (model(x + u) - model(x - u)) / 2e-6
    assert relative_error(iso.traces(x, probes=v)[0], b.flatten(1).square().sum(1)) < 1e-6


def tangent_by_forward_ad(model, x, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, u))).tangent


def tangent_by_func(model, x, u):
    return torch.func.jvp(model, (x,), (u,))[1]


def tangent_by_double_backward(model, x, u):
    return torch.autograd.functional.jvp(model, x, u, create_graph=True)[1]


def input_gradient(model, x, u):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "derivative", [tangent_by_forward_ad, tangent_by_func, tangent_by_double_backward, input_gradient]
)
def test_second_order_serves_a_users_own_objective(derivative):
    norms = nn.GroupNorm(2, 4), nn.BatchNorm2d(4, track_running_stats=False), nn.InstanceNorm2d(4)
    model = around(nn.Sequential(*norms, LAYERS["TransformerEncoderLayer"]()))
    x, u = torch.randn(2, 3, 2, 4, 4).double()

    def objective():
        with second_order():
            return derivative(model, x, u).square().sum()

    exact, numerical = slope(objective, model, 1e-7)
    assert exact == pytest.approx(numerical, rel=1e-5)


@pytest.mark.parametrize("jvp", [False, True])
@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d"])
def test_second_order_keeps_outputs_and_running_statistics(name, jvp):
    stock, x = getattr(nn, name)(4, affine=True, track_running_stats=True), torch.randn(3, 4, 5, 2) + 2
    ours = copy.deepcopy(stock)
    with second_order():
        y = torch.func.jvp(ours, (x,), (x,))[0] if jvp else ours(x)
    assert y.is_contiguous() and relative_error(y, stock(x)) < 1e-5
    assert relative_error(list(ours.buffers()), list(stock.buffers())) < 1e-6


def conditional_unet():
    unet = UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=6,
        attention_head_dim=2,
    )
    mask = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 0, 1]])
    return (
        unet,
        "mid_block",
        {"encoder_hidden_states": torch.randn(3, 3, 6).double(), "encoder_attention_mask": mask},
    )


def dit():
    model = DiTTransformer2DModel(2, 4, num_layers=3, sample_size=4, norm_num_groups=2).eval()
    return model, "transformer_blocks.1", {"class_labels": torch.tensor([1, 2, 3])}


def sd3():
    model = SD3Transformer2DModel(4, 2, 4, 3, 4, 2, 6, 8, 5, 4, pos_embed_max_size=4)
    text = {"encoder_hidden_states": torch.randn(3, 3, 6), "pooled_projections": torch.randn(3, 5)}
    return model, "transformer_blocks.1.ff", {name: value.double() for name, value in text.items()}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("make", [conditional_unet, dit, sd3])
def test_diffusers_models_equal_finite_differences(make, checkpointing):
    model, features, kwargs = make()
    model.double()
    if checkpointing:
        model.enable_gradient_checkpointing()
    x, kwargs["timestep"] = torch.randn(3, 4, 4, 4).double(), torch.tensor([700, 10, 900])
    iso, v = IsometryLoss(model, features=features), torch.randn(1, 3, 63).double()

    def loss():
        output, reg = iso.with_output(x, probes=v, **kwargs)
        return reg + 1e-2 * output.sample.square().mean()

    exact, numerical = slope(loss, model, 1e-6)
    assert exact == pytest.approx(numerical, rel=1e-5)
    assert relative_error(iso.with_output(x, **kwargs)[0].sample, model(x, **kwargs).sample) < 1e-10


@pytest.mark.parametrize("conditional", [False, True])
def test_xformers_attention_is_replaced(conditional, monkeypatch):
    def first_order_only(*args, **kwargs):
        raise AssertionError("xformers has no second derivative")

    ops = SimpleNamespace(memory_efficient_attention=first_order_only)
    monkeypatch.setitem(sys.modules, "xformers.ops", ops)
    monkeypatch.setattr(attention_processor, "xformers", SimpleNamespace(ops=ops))
    model, _, kwargs = conditional_unet() if conditional else (small_unet(in_channels=4), None, {})
    iso, x, v = IsometryLoss(model.double()), torch.randn(3, 4, 4, 4).double(), torch.randn(1, 3, 63)
    expected = gradients(iso(x, 700, probes=v, **kwargs), model)
    for module in model.modules():
        if isinstance(module, attention_processor.Attention):
            module.set_processor(attention_processor.XFormersAttnProcessor())
    assert relative_error(gradients(iso(x, 700, probes=v, **kwargs), model), expected) < 1e-10
    assert ops.memory_efficient_attention is first_order_only

    q = torch.randn(2, 5, 3, 4)  # (batch, tokens, heads, width)
    with second_order():  # as a model calls it after `from xformers.ops import ...`
        y = first_order_only(q, q, q, scale=0.3)
    assert (
        relative_error(y, F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, scale=0.3).transpose(1, 2))
        < 1e-6
    )


def test_second_order_runs_compiled_code_eagerly():
    model, (x, u) = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 3, 4)
    compiled = torch.compile(model, backend="aot_eager")
    with second_order(compiled):
        tangent = tangent_by_forward_ad(lambda x: x + compiled(x), x, u)
    assert relative_error(tangent, u + tangent_by_func(model, x, u)) < 1e-6


def compiled_blocks(unet, kwargs, captured):
    unet.down_blocks[0].resnets[0].compile(backend="aot_eager")


def scaled_lora(unet, kwargs, captured):
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    kwargs["cross_attention_kwargs"] = {"scale": 0.5}


def feature_hook(unet, kwargs, captured):
    unet.up_blocks[0].resnets[0].register_forward_hook(lambda _, __, h: captured.append(h))


@pytest.mark.slow
@pytest.mark.parametrize("change", [compiled_blocks, scaled_lora, feature_hook])
def test_checkpointing_recomputes_what_ran(change):
    (unet, _, kwargs), captured, results = conditional_unet(), [], []
    change(unet.double(), kwargs, captured)
    x, t, v = torch.randn(3, 4, 4, 4).double(), torch.tensor([700, 10, 900]), torch.randn(1, 3, 63)
    for _ in range(2):
        output, reg = IsometryLoss(unet).with_output(x, t, probes=v, **kwargs)
        extra = captured.pop().square().mean() if captured else 0
        results.append(gradients(output.sample.square().mean() + reg + extra, unet))
        unet.enable_gradient_checkpointing()
    assert relative_error(*results) < 1e-10


def test_both_passes_of_with_output_see_adapter_residuals():
    (unet, _, kwargs), residuals = conditional_unet(), [torch.randn(3, 8, n, n).double() for n in (4, 2)]
    x, t, v = torch.randn(3, 4, 4, 4).double(), torch.tensor([700, 10, 900]), torch.randn(1, 3, 63)
    iso, adapted = IsometryLoss(unet.double()), kwargs | {"down_intrablock_additional_residuals": residuals}
    with torch.no_grad():
        reg = iso.with_output(x, t, probes=v, **adapted)[1]
        assert reg == iso(x, t, probes=v, **adapted) != iso(x, t, probes=v, **kwargs)
