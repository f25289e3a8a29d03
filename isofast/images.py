"""Between image files and tensors in [-1, 1]."""

from isofast.io.decoding import read_image
from isofast.io.images import from_uint8, psnr, to_uint8

__all__ = ["from_uint8", "psnr", "read_image", "to_uint8"]
