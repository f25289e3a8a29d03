"""Reads LoRA files and applies each of their tensors to a model's weights."""

from isofast.diffusion.lora.files import FILE_NAMES, PEFT_CONFIG, Lora, find_weight_files, is_lora, read_lora
from isofast.diffusion.lora.merge import apply_lora

__all__ = [
    "FILE_NAMES",
    "PEFT_CONFIG",
    "Lora",
    "apply_lora",
    "find_weight_files",
    "is_lora",
    "read_lora",
]
