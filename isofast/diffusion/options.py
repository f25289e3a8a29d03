"""The list of scheduler and model options that isofast honors. Any other must be at its default."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

_BETAS = "num_train_timesteps beta_start beta_end beta_schedule trained_betas rescale_betas_zero_snr"
_DISCRETE = f"{_BETAS} prediction_type timestep_spacing steps_offset"
_THRESHOLDING = "thresholding dynamic_thresholding_ratio sample_max_value"
_DDIM = f"{_DISCRETE} {_THRESHOLDING} clip_sample clip_sample_range set_alpha_to_one"
_SIGMA_RAMPS = "use_karras_sigmas use_exponential_sigmas use_beta_sigmas"
_BLOCKS = """in_channels out_channels sample_size down_block_types up_block_types block_out_channels
    layers_per_block act_fn norm_num_groups"""
_UNET = f"""{_BLOCKS} center_input_sample time_embedding_dim freq_shift flip_sin_to_cos mid_block_type dropout
    mid_block_scale_factor downsample_padding attention_head_dim norm_eps resnet_time_scale_shift"""
_TRANSFORMER = "in_channels out_channels num_layers attention_head_dim num_attention_heads"
_AUTOENCODER = f"{_BLOCKS} latent_channels scaling_factor force_upcast mid_block_add_attention"

# By the class that isofast runs. A scheduler of another class is checked against the one that replaces it.
# `name=value` honors that one value.
_HONORED_OPTIONS = {
    "DDIMScheduler": f"{_DDIM} final_sigmas_type",
    "LCMScheduler": f"{_DDIM} original_inference_steps timestep_scaling",
    "TCDScheduler": f"{_DDIM} original_inference_steps timestep_scaling",
    "DPMSolverMultistepScheduler": f"""{_DISCRETE} {_THRESHOLDING} {_SIGMA_RAMPS} use_lu_lambdas
        lambda_min_clipped final_sigmas_type sigma_min sigma_max""",
    "EulerDiscreteScheduler": f"""{_DISCRETE} {_SIGMA_RAMPS} interpolation_type final_sigmas_type sigma_min
        sigma_max""",
    "FlowMatchEulerDiscreteScheduler": f"""num_train_timesteps shift use_dynamic_shifting base_shift max_shift
        base_image_seq_len max_image_seq_len time_shift_type invert_sigmas shift_terminal {_SIGMA_RAMPS}""",
    "EDMEulerScheduler": """num_train_timesteps sigma_min sigma_max sigma_data sigma_schedule rho
        prediction_type final_sigmas_type""",
    "UNet2DModel": f"""{_UNET} downsample_type upsample_type attn_norm_num_groups add_attention
        num_class_embeds time_embedding_type=learned num_train_timesteps""",
    "UNet2DConditionModel": f"""{_UNET} only_cross_attention cross_attention_dim transformer_layers_per_block
        reverse_transformer_layers_per_block encoder_hid_dim num_attention_heads dual_cross_attention
        use_linear_projection addition_time_embed_dim upcast_attention resnet_skip_time_act attention_type
        resnet_out_scale_factor time_embedding_act_fn timestep_post_act time_cond_proj_dim conv_in_kernel
        conv_out_kernel projection_class_embeddings_input_dim mid_block_only_cross_attention
        cross_attention_norm addition_embed_type_num_heads addition_embed_type=text
        encoder_hid_dim_type=text_proj""",
    "DiTTransformer2DModel": f"""{_TRANSFORMER} sample_size patch_size dropout norm_num_groups attention_bias
        activation_fn num_embeds_ada_norm upcast_attention norm_elementwise_affine norm_eps""",
    "SD3Transformer2DModel": f"""{_TRANSFORMER} sample_size patch_size joint_attention_dim qk_norm
        caption_projection_dim pooled_projection_dim pos_embed_max_size dual_attention_layers""",
    "FluxTransformer2DModel": f"""{_TRANSFORMER} num_single_layers joint_attention_dim pooled_projection_dim
        guidance_embeds axes_dims_rope""",
    "AutoencoderKL": f"{_AUTOENCODER} use_quant_conv use_post_quant_conv",
    "VQModel": f"{_AUTOENCODER} num_vq_embeddings vq_embed_dim norm_type",
    "AutoencoderTiny": """in_channels out_channels encoder_block_out_channels decoder_block_out_channels
        act_fn upsample_fn latent_channels num_encoder_blocks num_decoder_blocks latent_magnitude
        latent_shift force_upcast scaling_factor""",
}
HONORED_OPTIONS = {name: frozenset(options.split()) for name, options in _HONORED_OPTIONS.items()}
# Further options of the network and the autoencoder that each text pipeline reads.
PIPELINE_OPTIONS = {
    "StableDiffusionXLPipeline": {"addition_embed_type=text_time", "latents_mean", "latents_std"},
    "StableDiffusion3Pipeline": {"shift_factor"},
    "FluxPipeline": {"shift_factor"},
}
# These select a solver's order or its random noise. isofast's solver is of first order, and `eta` adds noise.
_SOLVER_OPTIONS = """algorithm_type solver_order solver_type lower_order_final euler_at_final predict_x0 eta
    disable_corrector predictor_order corrector_order tau_func skip_prk_steps variance_type
    noise_sampler_seed"""
SOLVER_OPTIONS = frozenset(_SOLVER_OPTIONS.split())
_REMEDIES = {
    "encoder_hid_dim_type": "This UNet is conditional on an image; for an IP-Adapter, call unload_ip_adapter",
    "time_embedding_type": "A Fourier embedding takes noise levels: use a model that takes timesteps",
    "stochastic_sampling": "Turn it off, and pass eta to `sample` for a stochastic sampler",
    "use_flow_sigmas": "Use FlowMatchEulerDiscreteScheduler, with flow_shift as its shift",
}
_DEFAULT_REMEDY = "Restore the default if the model works with it, or else use another scheduler or model"


def get_defaults(diffusers_class: Any) -> dict[str, Any]:
    """Return the options that a class reads. A config may hold others, left over from another class."""
    parameters = inspect.signature(diffusers_class.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def find_changed_options(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    def is_default(value: Any, default: Any) -> bool:
        if value is None or default is None:  # None, 0 and False all disable an option.
            return all(
                each is None or (isinstance(each, int | float) and not each) for each in (value, default)
            )
        return (tuple(value) if isinstance(value, list) else value) == default

    return {
        name: config[name]
        for name, default in defaults.items()
        if name in config and not is_default(config[name], default)
    }


def validate_options(
    class_name: str, config: Mapping[str, Any], defaults: Mapping[str, Any], honored: Collection[str]
) -> None:
    """Raise a ValueError for the first option of `config` that is neither honored nor at its default."""
    for name, value in find_changed_options(config, defaults).items():
        if name not in honored and f"{name}={value}" not in honored:
            raise ValueError(
                f"{class_name} with {name}={value!r} is not supported: isofast implements only "
                f"{name}={defaults[name]!r}. {_REMEDIES.get(name, _DEFAULT_REMEDY)}"
            )
