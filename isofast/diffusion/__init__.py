"""Diffusion models, and sampling from them."""

from isofast.diffusion.adapters import add_adapter, write_adapter
from isofast.diffusion.checkpoint import describe, further_weights
from isofast.diffusion.conditions import Labels, label_rows
from isofast.diffusion.ddim import Point, check_batch, interpolate, invert, sample, trajectory
from isofast.diffusion.inverted import is_strided, marked_like, plain
from isofast.diffusion.latents import gaussian, lerp, noise, slerp
from isofast.diffusion.legacy import restore_sampler
from isofast.diffusion.loading import load, load_options, starting_model, usable_device
from isofast.diffusion.model import DTYPES, Model, evaluating
from isofast.diffusion.networks import Inputs, stock_class
from isofast.diffusion.parts import build
from isofast.diffusion.provenance import BASE_CHECKSUM, TEXT_CHECKSUMS, compute_frozen_checksums
from isofast.diffusion.schedule import get_default_eta, timesteps
from isofast.diffusion.storage import Latents

__all__ = [
    "BASE_CHECKSUM",
    "DTYPES",
    "TEXT_CHECKSUMS",
    "Inputs",
    "Labels",
    "Latents",
    "Model",
    "Point",
    "add_adapter",
    "build",
    "check_batch",
    "compute_frozen_checksums",
    "describe",
    "evaluating",
    "further_weights",
    "gaussian",
    "get_default_eta",
    "interpolate",
    "invert",
    "is_strided",
    "label_rows",
    "lerp",
    "load",
    "load_options",
    "marked_like",
    "noise",
    "plain",
    "restore_sampler",
    "sample",
    "slerp",
    "starting_model",
    "stock_class",
    "timesteps",
    "trajectory",
    "usable_device",
    "write_adapter",
]
