"""Each fused transformer block against its stock forward in float64, with adapters, hooks and checkpoints."""

import copy
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers import Transformer2DModel, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock, JointTransformerBlock
from diffusers.models.attention_processor import AttnProcessor2_0, JointAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from isofast import IsometryLoss, second_order
from isofast.patching._blocks import TRANSFORMER_BLOCKS
from tests.oracle import gradients, ratio, stock_traces
from tests.support import DEVICE, relative_error
from tests.test_derivatives import forward_over_reverse, func_grad_of_jvp_of_grad, func_vmap, widened
from tests.test_transformers import flux, layer_norm

WIDTH = 16


def create_tokens(length=5):
    return torch.randn(2, length, WIDTH)


def create_stable_diffusion_block():
    block = BasicTransformerBlock(WIDTH, 2, 8, cross_attention_dim=WIDTH)
    return block, {"hidden_states": create_tokens(), "encoder_hidden_states": create_tokens(3)}


def create_dit_block():
    block = BasicTransformerBlock(
        WIDTH, 2, 8, activation_fn="gelu-approximate", num_embeds_ada_norm=3, attention_bias=True,
        norm_elementwise_affine=False, norm_type="ada_norm_zero",
    )  # fmt: skip
    labels = torch.tensor([0, 2])
    return block, {"hidden_states": create_tokens(), "timestep": labels, "class_labels": labels}


def create_pixart_block():
    block = BasicTransformerBlock(
        WIDTH, 2, 8, cross_attention_dim=WIDTH, norm_elementwise_affine=False, norm_type="ada_norm_single"
    )
    mask = torch.tensor([[[True, True, False]], [[True, False, False]]])
    inputs = {"hidden_states": create_tokens(), "encoder_hidden_states": create_tokens(3)}
    return block, inputs | {"timestep": torch.randn(2, 6 * WIDTH), "encoder_attention_mask": mask}


def create_joint_inputs():
    inputs = {"hidden_states": create_tokens(), "encoder_hidden_states": create_tokens(3)}
    return inputs | {"temb": torch.randn(2, WIDTH)}


def create_sd3_block():
    return JointTransformerBlock(WIDTH, 2, 8, qk_norm="layer_norm"), create_joint_inputs()


def create_flux_block(block_class=FluxTransformerBlock):
    return block_class(WIDTH, 2, 8), create_joint_inputs() | {"image_rotary_emb": tuple(torch.randn(2, 8, 8))}


def create_flux_single_block():
    return create_flux_block(FluxSingleTransformerBlock)


def create_spatial_transformer(use_linear_projection=False):
    model = Transformer2DModel(
        2, 8, 8, cross_attention_dim=WIDTH, norm_num_groups=2, use_linear_projection=use_linear_projection
    )
    return model, {"hidden_states": torch.randn(2, 8, 2, 3), "encoder_hidden_states": create_tokens(3)}


def create_linear_spatial_transformer():
    return create_spatial_transformer(use_linear_projection=True)


def keep_stock(block):
    pass


def add_lora(block):
    targets = r".*(to_k|to_out\.0|add_v_proj|proj_mlp|net\.0\.proj|net\.2)"
    inject_adapter_in_model(LoraConfig(r=2, target_modules=targets, init_lora_weights=False), block)


def add_hooks(block):
    for name, module in block.named_modules():
        if name.endswith(("to_q", "norm2", "norm3", "ff_context", "attn2", "net.0")):
            module.register_forward_hook(lambda _, __, output: output.mul(2).tanh())


def share_weights(block):
    for module in block.modules():
        if hasattr(module, "to_k") and module.to_k.weight.shape == module.to_q.weight.shape:
            module.to_k.weight = module.to_q.weight


def compute_derivatives(block, inputs, is_fused, use_checkpoint=False):
    """Return the block's output, its tangent for all float inputs, a VJP, and all gradients through those."""
    weight = next(block.parameters())
    inputs = torch.utils._pytree.tree_map(lambda t: t.to(weight if t.is_floating_point() else DEVICE), inputs)
    names = [name for name, t in inputs.items() if torch.is_tensor(t) and t.is_floating_point()]
    leaves = [inputs[name].clone().requires_grad_() for name in names]

    def run_block(*tensors):
        output = block(**inputs | dict(zip(names, tensors, strict=True)))
        parts = [output] if torch.is_tensor(output) else output[:]
        return torch.cat([part.flatten() for part in parts])

    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(leaf, leaf.detach().cos()) for leaf in leaves]
        with second_order(block if is_fused else None), sdpa_kernel(SDPBackend.MATH):
            output = (
                checkpoint(run_block, *duals, use_reentrant=False) if use_checkpoint else run_block(*duals)
            )
        y, y_dot = forward_ad.unpack_dual(output)
    vjps = grad(y, leaves, y_dot, create_graph=True)
    penalty = y_dot.square().mean() + sum(vjp.square().mean() for vjp in vjps)
    return [y, y_dot, *vjps], gradients(penalty, block, *leaves)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modify", "use_checkpoint"),
    [(keep_stock, False), (add_lora, False), (add_hooks, False), (share_weights, True)],
)
@pytest.mark.parametrize(
    "create_block",
    [
        create_stable_diffusion_block,
        create_dit_block,
        create_pixart_block,
        create_sd3_block,
        create_flux_block,
        create_flux_single_block,
        create_spatial_transformer,
        create_linear_spatial_transformer,
    ],
)
def test_block_matches_stock_forward(create_block, modify, use_checkpoint):
    block, inputs = create_block()
    modify(block.eval().to(DEVICE))
    expected = compute_derivatives(copy.deepcopy(block).double(), inputs, is_fused=False)
    run_fused, outputs = TRANSFORMER_BLOCKS[type(block)], []

    def record_output(*args, **kwargs):
        outputs.append(run_fused(*args, **kwargs))
        return outputs[-1]

    with mock.patch.dict(TRANSFORMER_BLOCKS, {type(block): record_output}):
        actual = compute_derivatives(block, inputs, is_fused=True, use_checkpoint=use_checkpoint)
    assert bool(outputs) == (modify is not add_hooks) and all(output is not None for output in outputs)
    for actual_tensors, expected_tensors in zip(actual, expected, strict=True):
        assert relative_error(actual_tensors, expected_tensors) < 1e-4


@pytest.mark.parametrize("route", [forward_over_reverse, func_vmap, func_grad_of_jvp_of_grad])
@pytest.mark.parametrize("create_block", [create_pixart_block, create_spatial_transformer])
def test_block_supports_nested_transforms(create_block, route):
    block, inputs = create_block()
    names = [name for name, t in inputs.items() if t.is_floating_point()]
    xs, us = zip(*((inputs[name], torch.randn_like(inputs[name])) for name in names), strict=True)

    def run_block(model, *tensors):
        with second_order(model):
            output = block(**inputs | dict(zip(names, tensors, strict=False)))
        return (output if torch.is_tensor(output) else output.sample) * tensors[-1].sum().cos()

    xs, us = (*xs, xs[1])[:3], (*us, us[1])[:3]  # the routes take three inputs
    actual = route(partial(run_block, block.eval()), xs, us)
    block.double()
    assert relative_error(actual, route(partial(run_block, None), widened(xs), widened(us))) < 1e-3


def create_conditional_unet():
    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(8,),
        layers_per_block=1, norm_num_groups=2, cross_attention_dim=WIDTH, attention_head_dim=2,
    )  # fmt: skip
    return model, None, (2, 4, 2, 2), {"encoder_hidden_states": create_tokens(3)}


@pytest.mark.parametrize(
    ("create_model", "features", "dtype"),
    [
        (flux, "transformer_blocks.0.attn.to_k", torch.float32),
        (flux, "transformer_blocks.0.attn.to_k", torch.float64),
        (flux, "single_transformer_blocks.0.proj_mlp", torch.float32),
        (create_conditional_unet, "down_blocks.0.attentions.0.transformer_blocks.0", torch.float32),
    ],
)
def test_with_output_continues_after_features_inside_block(create_model, features, dtype):
    model, _, shape, kwargs = create_model()
    x, kwargs["timestep"] = torch.randn(shape, dtype=dtype), torch.ones(2)
    probes = torch.randn(1, 2, x[0].numel() - 1, dtype=dtype)
    model, kwargs = model.to(dtype), {name: t.to(dtype) for name, t in kwargs.items()}
    exact, captured = copy.deepcopy(model.eval()).double(), []
    exact.get_submodule(features).register_forward_hook(lambda _, __, h: captured.append(h))

    def run_exact(x):
        with sdpa_kernel(SDPBackend.MATH), mock.patch.object(F, "layer_norm", layer_norm):
            return exact(x, **{name: t.double() for name, t in kwargs.items()}).sample

    penalty = ratio(stock_traces(lambda x: (run_exact(x), captured[-1])[1], x.double(), probes[0].double()))
    expected = gradients(penalty + run_exact(x.double()).square().mean(), exact)
    loss = IsometryLoss(model, gamma=0, features=features)
    output, penalty = loss.with_output(x, probes=probes, **kwargs)
    assert relative_error(gradients(penalty + output.sample.square().mean(), model), expected) < 1e-3


@pytest.mark.parametrize(
    ("create_block", "name"),
    [
        (create_stable_diffusion_block, "norm3"),
        (create_stable_diffusion_block, "attn1.to_q"),
        (create_dit_block, "norm1.norm"),
        (create_pixart_block, "attn2"),
        (create_flux_block, "norm2"),
        (create_flux_single_block, "proj_mlp"),
    ],
)
def test_hooked_input_gets_gradient_of_all_its_consumers(create_block, name):
    block, inputs = create_block()
    captured = []
    block.eval().get_submodule(name).register_forward_pre_hook(lambda _, args: captured.append(args[0]))

    def compute_input_gradient(model):
        with forward_ad.dual_level(), second_order(model):
            x = inputs["hidden_states"].clone().requires_grad_()
            output = block(**inputs | {"hidden_states": forward_ad.make_dual(x, x.detach().cos())})
        return grad(output[-1].square().sum(), captured.pop())

    assert relative_error(compute_input_gradient(block), compute_input_gradient(None)) < 1e-4


def test_pruned_heads_keep_their_width():
    """Pruning replaces the projections and sets `heads`, and the stock processor ignores `inner_dim`."""
    block = BasicTransformerBlock(WIDTH, 4, 4).to(DEVICE)
    attention, inputs = block.attn1, {"hidden_states": create_tokens()}
    attention.to_q, attention.to_k, attention.to_v = (nn.Linear(WIDTH, 8, device=DEVICE) for _ in range(3))
    attention.to_out[0], attention.heads = nn.Linear(8, WIDTH, device=DEVICE), 2
    assert_matches_stock_forward(block, inputs)


@pytest.mark.parametrize(
    ("create_block", "owner", "method"),
    [
        (create_stable_diffusion_block, BasicTransformerBlock, "forward"),
        (create_stable_diffusion_block, nn.Linear, "forward"),
        (create_stable_diffusion_block, AttnProcessor2_0, "__call__"),
        (create_sd3_block, JointAttnProcessor2_0, "__call__"),
        (create_flux_block, FluxAttnProcessor, "__call__"),
    ],
)
def test_method_replaced_on_class_is_called(create_block, owner, method, monkeypatch):
    stock = getattr(owner, method)

    @wraps(stock)
    def double_output(*args, **kwargs):
        return torch.utils._pytree.tree_map(lambda t: 2 * t, stock(*args, **kwargs))

    monkeypatch.setattr(owner, method, double_output)
    block, inputs = create_block()
    assert_matches_stock_forward(block.eval().to(DEVICE), inputs)


def assert_matches_stock_forward(block, inputs):
    expected = compute_derivatives(copy.deepcopy(block).double(), inputs, is_fused=False)
    for actual_tensors, expected_tensors in zip(
        compute_derivatives(block, inputs, is_fused=True), expected, strict=True
    ):
        assert relative_error(actual_tensors, expected_tensors) < 1e-4
