"""Each tensor of a LoRA file is applied exactly, or the file is rejected with that tensor's name."""

import copy
import functools
import json

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import isofast
from isofast.diffusion import Model, noise
from isofast.diffusion.lora import Lora, apply_lora
from isofast.diffusion.unmerged import can_hold_update, compute_weight, is_unmerged, merge_updates, set_update
from tests.models import edit_json, write_ddpm
from tests.pipelines import small_pipeline
from tests.support import relative_error, small_unet
from tests.training.support import IMAGES, config

ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"
KOHYA_QUERY = "lora_unet_" + f"{ATTENTION}.to_q".replace(".", "_")
CLIP_ATTENTION = "encoder.layers.1.self_attn"
T5_QUERY = "encoder.block.0.layer.0.SelfAttention.q"
get_pipeline = functools.cache(small_pipeline)


def get_components(model):
    encoders = {name: part for name, part in model.text.parts.items() if isinstance(part, nn.Module)}
    return {model.network.part: model.unet} | encoders


def get_weights(model):
    return {
        f"{component}.{name}": parameter.detach().clone()
        for component, module in get_components(model).items()
        for name, parameter in module.named_parameters()
    }


def compute_changes(family, tensors, scale=1.0):
    """Return the change of each parameter that `tensors` modifies."""
    model = Model.from_pipeline(get_pipeline(family))
    before = get_weights(model)
    try:
        apply_lora(model, Lora(tensors, {}), scale)
        after = get_weights(model)
    finally:
        for name, value in before.items():
            component, _, path = name.partition(".")
            get_components(model)[component].get_parameter(path).data = value
    return {name: after[name] - value for name, value in before.items() if not after[name].equal(value)}


def get_weight(family, path):
    component, _, name = path.partition(".")
    return getattr(get_pipeline(family), component).get_submodule(name).weight.detach()


def create_factors(shape, rank=3):
    return torch.randn(rank, *shape[1:]), torch.randn(shape[0], rank, *[1] * (len(shape) - 2))


def create_kohya_layer(key, shape, rank=3):
    down, up = create_factors(shape, rank)
    update = (up.flatten(1) @ down.flatten(1)).view(shape)
    return {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}, update


def assert_changes(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


# The file's path for a layer, and the model's layers in the order of their rows.
_FLUX_BLOCK, _FLUX_SINGLE = "transformer.transformer_blocks.0", "transformer.single_transformer_blocks.0"
_IMAGE_QKV = [f"{_FLUX_BLOCK}.attn.to_{name}" for name in "qkv"]
_TEXT_QKV = [f"{_FLUX_BLOCK}.attn.add_{name}_proj" for name in "qkv"]
LAYER_PATHS = [
    ("sd1", KOHYA_QUERY, [f"unet.{ATTENTION}.to_q"]),
    ("sd1", "lora_unet_down_blocks_0_resnets_0_conv1", ["unet.down_blocks.0.resnets.0.conv1"]),
    ("sd1", "lora_te_text_model_encoder_layers_1_mlp_fc1", ["text_encoder.encoder.layers.1.mlp.fc1"]),
    ("sdxl", "lora_unet_input_blocks_0_0", ["unet.conv_in"]),
    ("sdxl", "lora_unet_input_blocks_2_0_op", ["unet.down_blocks.0.downsamplers.0.conv"]),
    ("sdxl", "lora_unet_input_blocks_3_1_proj_in", ["unet.down_blocks.1.attentions.0.proj_in"]),
    ("sdxl", "lora_unet_middle_block_2_emb_layers_1", ["unet.mid_block.resnets.1.time_emb_proj"]),
    ("sdxl", "lora_unet_output_blocks_1_2_conv", ["unet.up_blocks.0.upsamplers.0.conv"]),
    ("sdxl", "diffusion_model.output_blocks.3.0.out_layers.3", ["unet.up_blocks.1.resnets.1.conv2"]),
    ("sdxl", "lora_unet_label_emb_0_2", ["unet.add_embedding.linear_2"]),
    ("sdxl", "lora_te2_text_projection", ["text_encoder_2.text_projection"]),
    ("flux", "lora_unet_double_blocks_0_img_attn_qkv", _IMAGE_QKV),
    ("flux", "diffusion_model.double_blocks.0.txt_attn.qkv", _TEXT_QKV),
    ("flux", "base_model.model.double_blocks.0.txt_mlp.2", [f"{_FLUX_BLOCK}.ff_context.net.2"]),
    (
        "flux",
        "lora_unet_single_blocks_0_linear1",
        [*(f"{_FLUX_SINGLE}.attn.to_{name}" for name in "qkv"), f"{_FLUX_SINGLE}.proj_mlp"],
    ),
    ("flux", "lora_unet_guidance_in_out_layer", ["transformer.time_text_embed.guidance_embedder.linear_2"]),
    ("flux", "lora_transformer_norm_out_linear", ["transformer.norm_out.linear"]),
    ("flux", "lycoris_transformer_blocks_0_ff_net_2", [f"{_FLUX_BLOCK}.ff.net.2"]),
    ("flux", "lora_te3_" + T5_QUERY.replace(".", "_"), [f"text_encoder_2.{T5_QUERY}"]),
    ("flux", f"text_encoders.t5xxl.transformer.{T5_QUERY}", [f"text_encoder_2.{T5_QUERY}"]),
    ("sd3", "lora_unet_joint_blocks_0_x_block_attn_qkv", _IMAGE_QKV),
    ("sd3", "lora_unet_joint_blocks_0_context_block_mlp_fc1", [f"{_FLUX_BLOCK}.ff_context.net.0.proj"]),
    ("sd3", "lora_te3_" + T5_QUERY.replace(".", "_"), [f"text_encoder_3.{T5_QUERY}"]),
]


@pytest.mark.parametrize(("family", "key", "paths"), LAYER_PATHS)
def test_layer_path_resolves_to_its_layers(family, key, paths):
    weights = [get_weight(family, path) for path in paths]
    tensors, update = create_kohya_layer(key, torch.cat(weights).shape)
    parts = (0.5 * 2 / 3 * update).split([len(weight) for weight in weights])
    expected = {f"{path}.weight": part for path, part in zip(paths, parts, strict=True)}
    assert_changes(compute_changes(family, tensors | {f"{key}.alpha": torch.tensor(2)}, 0.5), expected)


@pytest.mark.parametrize(
    ("family", "key", "path"),
    [
        ("flux", "final_layer_adaLN_modulation_1", "norm_out.linear"),
        (
            "sd3",
            "joint_blocks_1_context_block_adaLN_modulation_1",
            "transformer_blocks.1.norm1_context.linear",
        ),
    ],
)
def test_original_shift_and_scale_rows_are_swapped(family, key, path):
    path = f"transformer.{path}"
    tensors, update = create_kohya_layer(f"lora_unet_{key}", get_weight(family, path).shape)
    tensors[f"lora_unet_{key}.diff_b"] = bias_update = torch.randn(len(update))
    expected = {f"{path}.weight": update, f"{path}.bias": bias_update}
    assert_changes(
        compute_changes(family, tensors),
        {name: torch.cat(rows.chunk(2)[::-1]) for name, rows in expected.items()},
    )


@pytest.mark.parametrize(
    ("family", "template", "path"),
    [
        ("sd1", f"unet.{ATTENTION}.to_q.lora_{{letter}}.default_0.weight", f"unet.{ATTENTION}.to_q"),
        ("sd1", f"{ATTENTION}.to_q.lora_{{letter}}.weight", f"unet.{ATTENTION}.to_q"),
        ("sd1", f"unet.base_model.model.{ATTENTION}.to_q.lora_{{letter}}.weight", f"unet.{ATTENTION}.to_q"),
        ("sd1", f"{ATTENTION}.processor.to_out_lora.{{side}}.weight", f"unet.{ATTENTION}.to_out.0"),
        ("sd1", f"unet.{ATTENTION}.to_k.lora.{{side}}.weight", f"unet.{ATTENTION}.to_k"),
        ("sd1", f"{ATTENTION}.to_v.lora_layer.{{side}}.weight", f"unet.{ATTENTION}.to_v"),
        (
            "sd1",
            f"text_encoder.text_model.{CLIP_ATTENTION}.to_out_lora.{{side}}.weight",
            f"text_encoder.{CLIP_ATTENTION}.out_proj",
        ),
        (
            "sdxl",
            f"text_encoder_2.text_model.{CLIP_ATTENTION}.v_proj.lora_linear_layer.{{side}}.weight",
            f"text_encoder_2.text_model.{CLIP_ATTENTION}.v_proj",
        ),
        ("flux", "double_blocks.0.processor.proj_lora2.{side}.weight", f"{_FLUX_BLOCK}.attn.to_add_out"),
        ("flux", "single_blocks.0.processor.proj_lora.{side}.weight", f"{_FLUX_SINGLE}.proj_out"),
    ],
)
def test_factor_suffix_is_recognized(family, template, path):
    down, up = create_factors(get_weight(family, path).shape)
    tensors = {template.format(letter="A", side="down"): down, template.format(letter="B", side="up"): up}
    assert_changes(compute_changes(family, tensors), {f"{path}.weight": up @ down})


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 6), st.floats(0.5, 8)), min_size=3, max_size=3), st.floats(0.25, 2))
def test_each_layer_has_its_own_rank_and_alpha(layers, scale):
    tensors, expected = {}, {}
    for letter, (rank, alpha) in zip("qkv", layers, strict=True):
        key = KOHYA_QUERY[:-1] + letter
        factors, update = create_kohya_layer(key, (16, 16), rank)
        tensors |= factors | {f"{key}.alpha": torch.tensor(alpha)}
        expected[f"unet.{ATTENTION}.to_{letter}.weight"] = scale * alpha / rank * update
    assert_changes(compute_changes("sd1", tensors, scale), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float64])
def test_factors_of_any_floating_point_dtype_merge_in_float32(dtype):
    down, up = (factor.to(dtype) for factor in create_factors((16, 16)))
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor([1.5]).to(dtype)}
    changes = compute_changes("sd1", {f"{KOHYA_QUERY}.{role}": value for role, value in tensors.items()}, -2)
    assert_changes(changes, {f"unet.{ATTENTION}.to_q.weight": -up.float() @ down.float()})


@pytest.mark.parametrize("path", [f"{ATTENTION}.to_q", "mid_block.resnets.0.conv1"])
@pytest.mark.parametrize("axis", [0, 1])
def test_dora_sets_the_norms_along_the_axis_of_its_magnitudes(path, axis):
    weight = get_weight("sd1", f"unet.{path}")
    tensors, update = create_kohya_layer(path, weight.shape)
    other_axes = [index for index in range(weight.ndim) if index != axis]
    norms = (weight + update).square().sum(other_axes, keepdim=True).sqrt()
    tensors[f"{path}.dora_scale"] = magnitudes = 1 + torch.rand_like(norms)
    expected = 0.7 * (magnitudes * (weight + update) / norms - weight)
    assert_changes(compute_changes("sd1", tensors, 0.7), {f"unet.{path}.weight": expected})


def test_tucker_core_and_unfactorized_lokr_are_applied():
    path = "mid_block.resnets.0.conv1"
    down, core, up = torch.randn(2, 16, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(16, 2, 1, 1)
    tensors = {
        f"{path}.lora_{name}.weight": value for name, value in {"down": down, "mid": core, "up": up}.items()
    }
    first, second = torch.randn(2, 4), torch.randn(8, 4)
    tensors |= {f"{KOHYA_QUERY}.lokr_w1": first, f"{KOHYA_QUERY}.lokr_w2": second}
    changes = compute_changes("sd1", tensors | {f"{KOHYA_QUERY}.alpha": torch.tensor(1e4)})
    x, convolve = torch.randn(1, 16, 5, 5), torch.nn.functional.conv2d
    expected = convolve(convolve(convolve(x, down), core), up)
    assert relative_error(convolve(x, changes[f"unet.{path}.weight"]), expected) < 1e-5
    assert_changes(changes[f"unet.{ATTENTION}.to_q.weight"], torch.kron(first, second))


def test_whole_parameters_and_differences_follow_the_scale():
    norm, difference = torch.rand(8), torch.rand(8)
    tensors, update = create_kohya_layer("img_in", (16, 16))
    tensors["double_blocks.0.img_attn.norm.query_norm.scale"] = norm
    tensors["diffusion_model.double_blocks.0.txt_attn.norm.key_norm.diff"] = difference
    expected = {
        "transformer.x_embedder.weight": update / 2,
        f"{_FLUX_BLOCK}.attn.norm_q.weight": (norm - 1) / 2,
        f"{_FLUX_BLOCK}.attn.norm_added_k.weight": difference / 2,
    }
    assert_changes(compute_changes("flux", tensors, 0.5), expected)
    assert compute_changes("flux", tensors, 0.0) == {}


_TARGETS = {"target_modules": ["to_q", "to_v", "conv1"], "r": 2}
_LORA = _TARGETS | {"lora_alpha": 5, "init_lora_weights": False}
PEFT_CONFIGS = {
    "patterns": peft.LoraConfig(**_LORA, rank_pattern={"to_v": 3}, alpha_pattern={r"resnets\.0\.conv1": 1}),
    "rslora": peft.LoraConfig(**_LORA, use_rslora=True, modules_to_save=["conv_in"], bias="lora_only"),
    "rslora_patterns": peft.LoraConfig(
        **_LORA, use_rslora=True, rank_pattern={"^mid_block.*to_q": 4}, alpha_pattern={"conv1": 9}, bias="all"
    ),
    "saved_block": peft.LoraConfig(**_LORA, modules_to_save=["time_embedding", "conv_norm_out"]),
    "lokr_patterns": peft.LoKrConfig(
        **_TARGETS, alpha=3, decompose_both=True, use_effective_conv2d=True, rank_pattern={"to_v": 1}
    ),
    "dora": peft.LoraConfig(**_LORA, use_dora=True),
    "bias": peft.LoraConfig(**_LORA, lora_bias=True),
    "loha": peft.LoHaConfig(**_TARGETS, alpha=3, use_effective_conv2d=True),
    "lokr": peft.LoKrConfig(**_TARGETS, alpha=3),
}


def randomize_adapters(module):
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return module.eval()


@pytest.mark.parametrize("variant", PEFT_CONFIGS)
def test_peft_directory_matches_the_peft_model(tmp_path, variant):
    adapted = randomize_adapters(peft.get_peft_model(small_unet(), copy.deepcopy(PEFT_CONFIGS[variant])))
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=variant != "bias")
    base, x = write_ddpm(tmp_path / "base"), torch.randn(2, 3, 8, 8)
    for model in (
        isofast.load(base, "cpu", lora=tmp_path / "adapter"),
        isofast.load(tmp_path / "adapter", "cpu", base=base),
    ):
        assert relative_error(model.unet(x, 5).sample, adapted(x, 5).sample) < 1e-4


def test_directory_with_an_adapter_for_each_component(pipeline_folder, tmp_path):
    pipeline, expected = small_pipeline("sd1"), {}
    for name, targets in {"unet": ["to_k"], "text_encoder": ["fc1", "token_embedding"]}.items():
        adapter = peft.LoraConfig(r=2, lora_alpha=len(name), target_modules=targets)
        adapted = randomize_adapters(peft.get_peft_model(getattr(pipeline, name), adapter))
        adapted.save_pretrained(tmp_path / name)
        expected[name] = adapted.merge_and_unload().state_dict()
    model = isofast.load(tmp_path, "cpu", base=pipeline_folder("sd1"))
    assert_changes({name: part.state_dict() for name, part in get_components(model).items()}, expected)


def test_alpha_in_diffusers_metadata_is_applied(pipeline_folder, tmp_path):
    down, up = create_factors((16, 16))
    tensors = {f"unet.{ATTENTION}.to_q.lora_A.weight": down, f"unet.{ATTENTION}.to_q.lora_B.weight": up}
    metadata = {"lora_adapter_metadata": json.dumps({"unet.r": 3, "unet.lora_alpha": 12})}
    save_file(tensors, tmp_path / "style.safetensors", metadata)
    layer = isofast.load(pipeline_folder("sd1"), "cpu", lora=tmp_path).unet.get_submodule(f"{ATTENTION}.to_q")
    assert_changes(layer.weight - get_weight("sd1", f"unet.{ATTENTION}.to_q"), 4 * up @ down)


@pytest.mark.parametrize(
    ("option", "value"), [("init_lora_weights", "pissa"), ("use_qalora", True), ("peft_type", "OFT")]
)
def test_peft_option_that_cannot_be_merged_is_named(tmp_path, option, value):
    peft.get_peft_model(small_unet(), copy.deepcopy(PEFT_CONFIGS["dora"])).save_pretrained(
        tmp_path / "adapter"
    )
    base, config_path = write_ddpm(tmp_path / "base"), tmp_path / "adapter" / "adapter_config.json"
    edit_json(config_path, **{option: value})
    with pytest.raises(ValueError, match=f"{option}={value!r}"):
        isofast.load(base, lora=config_path.parent)
    config_path.unlink()
    with pytest.raises(ValueError, match="needs its adapter_config.json"):
        isofast.load(base, lora=config_path.parent)


@pytest.mark.parametrize(
    ("key", "tensor", "cause"),
    [
        ("lora_unet_down_blocks_7_resnets_0_conv1.lora_down.weight", torch.ones(3, 8), "no layer"),
        ("lora_te3_encoder_block_0_layer_0_SelfAttention_q.alpha", torch.tensor(1.0), "no layer"),
        (
            f"text_model.{CLIP_ATTENTION}.q_proj.lora_A.weight",
            torch.ones(3, 16),
            "text_encoder or text_encoder_2",
        ),
        ("bundle_emb.style.string_to_param.*", torch.ones(1, 16), "not a tensor of a LoRA"),
        (f"{KOHYA_QUERY}.oft_blocks", torch.ones(2, 8, 8), "not a tensor of a LoRA"),
        (f"{KOHYA_QUERY}.lora_down.weight", torch.ones(3, 32), r"shape \(16, 32\)"),
        (f"{KOHYA_QUERY}.lora_down.weight", torch.ones(4, 16), "rank 4"),
        (f"{KOHYA_QUERY}.lora_down.weight", torch.ones(3, 16, dtype=torch.int8), "floating-point"),
        (f"{KOHYA_QUERY}.alpha", torch.tensor(torch.nan), "finite"),
        (f"{KOHYA_QUERY}.diff_b", torch.ones(16), "bias"),
        (f"{KOHYA_QUERY}.dora_scale", torch.ones(5, 1), "shape"),
        (f"{KOHYA_QUERY}.hada_w1_a", torch.ones(16, 2), "hada_w1_a"),
        (f"unet.{ATTENTION}.to_q.lora_A.weight", torch.ones(3, 16), "both update"),
        (f"unet.{ATTENTION}.to_k.lora_B.weight", torch.ones(16, 3), "down tensor is missing"),
        (f"unet.{ATTENTION}.to_k.alpha", torch.tensor(1.0), "alpha"),
    ],
)
def test_tensor_that_cannot_be_applied_is_named(key, tensor, cause):
    with pytest.raises(ValueError, match=cause) as error:
        compute_changes("sdxl", create_kohya_layer(KOHYA_QUERY, (16, 16))[0] | {key: tensor})
    assert key in str(error.value)


def test_two_adapters_in_one_file_are_rejected():
    tensors = {f"{ATTENTION}.to_q.lora_A.{name}.weight": torch.ones(3, 16) for name in ("first", "second")}
    with pytest.raises(ValueError, match="first.*second.*adapter names"):
        compute_changes("sd1", tensors)


def write_small_lora(path, magnitude):
    """Return the updates of a Linear and a Conv2d layer of `small_unet`, with entries near `magnitude`."""
    tensors, updates = {}, {}
    for name in ("mid_block.attentions.0.to_q", "mid_block.resnets.0.conv1"):
        factors, update = create_kohya_layer(name, small_unet().get_submodule(name).weight.shape)
        tensors |= factors | {f"{name}.alpha": torch.tensor(3 * magnitude)}
        updates[name] = magnitude * update
    save_file(tensors, path)
    return updates


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_keeps_a_small_update_and_merges_a_large_one(tmp_path, dtype):
    base, file = write_ddpm(tmp_path / "base"), tmp_path / "lora.safetensors"
    updates, plain = write_small_lora(file, 1e-5), isofast.load(base, "cpu", dtype=dtype).unet.float()
    model = isofast.load(base, "cpu", dtype=dtype, lora=file)
    assert isofast.sample(model, noise(model, 1), 2).isfinite().all()
    model.save(tmp_path / "export")
    for unet in (model.unet.float(), isofast.load(tmp_path / "export", "cpu").unet):
        for name, update in updates.items():
            layer, reference = unet.get_submodule(name), plain.get_submodule(name)
            x = torch.randn(4, update.shape[1], *update.shape[2:])
            expected = torch.func.functional_call(
                reference, {"weight": update, "bias": 0 * reference.bias}, x
            )
            assert relative_error(layer(x) - reference(x), expected) < 0.02
    write_small_lora(file, 0.1)
    assert not any(map(is_unmerged, isofast.load(base, "cpu", dtype=dtype, lora=file).unet.modules()))


def test_unmerged_updates_give_the_loss_gradient_of_the_merged_weights():
    unet = small_unet()
    for layer in filter(can_hold_update, unet.modules()):
        set_update(
            layer, 0.1 * torch.randn(len(layer.weight), 2), 0.1 * torch.randn(2, layer.weight[0].numel())
        )
    merge_updates(merged_unet := copy.deepcopy(unet))
    x, gradients = torch.randn(1, 3, 8, 8), []
    for module in (unet, merged_unet):
        loss = isofast.IsometryLoss(module, 0)(x, 600, generator=torch.Generator().manual_seed(0))
        gradients.append(torch.autograd.grad(loss, module.conv_in.weight))
    assert relative_error(*gradients) < 1e-4


@pytest.mark.slow
def test_short_bf16_run_on_a_small_lora_opens_with_both_updates(tmp_path):
    base, file, run = write_ddpm(tmp_path / "base"), tmp_path / "lora.safetensors", tmp_path / "run"
    name, first_update = next(iter(write_small_lora(file, 1e-5).items()))
    options = config(
        model=base, lora=file, output=run, lora_rank=2, precision="bf16", steps=1, lr=1e-5, lambda_iso=0
    )
    trained = isofast.train(options, data=IMAGES).unet.get_submodule(name)
    second_update = trained.get_delta_weight("default")
    assert 0.1 < second_update.norm() / first_update.norm() < 10
    for path in (run, *run.glob("checkpoints/*")):
        weight = compute_weight(isofast.load(path, "cpu", dtype="bf16").unet.get_submodule(name))
        assert relative_error(weight - trained.base_layer.weight, first_update + second_update) < 0.02


def test_full_training_starts_from_the_weights_with_their_unmerged_updates(tmp_path):
    base, file = write_ddpm(tmp_path / "base"), tmp_path / "lora.safetensors"
    name = next(iter(write_small_lora(file, 1e-5)))
    model = isofast.load(base, "cpu", dtype="bf16", lora=file)
    isofast.train(config(steps=1, lr=0, lambda_iso=0, output=tmp_path / "run"), model=model, data=IMAGES)
    saved = isofast.load(next(tmp_path.glob("run/checkpoints/*")), "cpu").unet.get_submodule(name)
    assert torch.equal(saved.weight, compute_weight(model.unet.get_submodule(name)))
