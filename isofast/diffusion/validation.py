"""The checks that `load` and `Model.from_pipeline` share: a model must need no input that isofast lacks."""

from typing import TYPE_CHECKING, Any

from torch import nn

from isofast.diffusion.networks import Flux, stock_class, unwrapped
from isofast.diffusion.options import HONORED_OPTIONS, PIPELINE_OPTIONS, get_defaults, validate_options

if TYPE_CHECKING:
    from isofast.diffusion.model import Model

TEXT_AUTOENCODERS = ("AutoencoderKL", "AutoencoderTiny")
UNUSED_COMPONENTS = ("safety_checker", "feature_extractor", "image_encoder")
_COMPONENTS = ("unet", "transformer", "vae", "vqvae", "text_encoder", "text_encoder_2", "text_encoder_3")


def validate_components(pipeline_name: str, components: dict[str, Any]) -> None:
    for name, component in components.items():
        if isinstance(component, nn.Module) and name not in (*_COMPONENTS, *UNUSED_COMPONENTS):
            raise ValueError(
                f"{pipeline_name} is not supported: isofast would not run its {name} "
                f"({type(component).__name__}). Pass a pipeline without that component"
            )


def validate_autoencoder_class(autoencoder: Any, has_text: bool) -> None:
    """A class of the user's own is accepted, and must behave like an `AutoencoderKL`."""
    supported = (*TEXT_AUTOENCODERS, "VQModel") if has_text else ("AutoencoderKL", "VQModel")
    if (base := _find_diffusers_class(autoencoder)) and base.__name__ not in supported:
        raise ValueError(f"{base.__name__} is not supported in this model: use {' or '.join(supported)}")


def validate_model(model: "Model", source: str) -> None:
    """Raise a ValueError that starts with `source` if isofast would ignore an option of `model`."""
    config, autoencoder = unwrapped(model.unet).config, model.autoencoder
    input_count, output_count = config.in_channels, config.out_channels or config.in_channels
    if output_count not in (input_count, 2 * input_count):
        raise ValueError(
            f"{source} is not supported: its network maps {input_count} channels to {output_count}, so it is "
            "conditional on an image. Use the model's text-to-image or unconditional version"
        )
    pipeline_options = PIPELINE_OPTIONS.get(model.text.kind, set()) if model.text else set()
    for module, base in (
        (model.unet, stock_class(model.unet)),
        (autoencoder, _find_diffusers_class(autoencoder)),
    ):
        if base is not None:
            honored = HONORED_OPTIONS[base.__name__] | pipeline_options
            validate_options(f"{source}: {base.__name__}", module.config, get_defaults(base), honored)
    if autoencoder is not None:
        channel_count = autoencoder.config.get("vq_embed_dim") or autoencoder.config.latent_channels
        expected_count = input_count // 4 if isinstance(model.network, Flux) else input_count
        if channel_count != expected_count:
            raise ValueError(
                f"{source} is not supported: its network and autoencoder differ in latent channels, "
                f"{expected_count} and {channel_count}. Use the autoencoder that the network was trained with"
            )


def _find_diffusers_class(module: Any) -> Any:
    for base in type(unwrapped(module)).__mro__:
        if base.__module__.startswith("diffusers.models.autoencoders.") and issubclass(base, nn.Module):
            return base
    return None
