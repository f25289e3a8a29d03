"""From an image file to a tensor of the model's size."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin
from torch import Tensor

from isofast.io.files import Name, expand
from isofast.io.images import from_uint8

Source = Name | IO[bytes] | Image.Image

FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
_STRIP_PIXELS = 2**24
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OPENING = threading.Lock()


def read_image(source: Source, size: tuple[int, int], channels: int = 3, resize: str = "bicubic") -> Tensor:
    """An upright float32 (channels, height, width) image in [-1, 1], resized and cropped at the centre.

    `size` is (height, width). `resize="bilinear"` is torchvision's `Resize` and `CenterCrop`, which the
    paper's authors use. Transparent parts become white. A file that is corrupt, or over Pillow's limit of
    179 million pixels, raises an OSError that names it.
    """
    return read_image_and_size(source, size, channels, resize)[0]


def read_image_and_size(
    source: Source, size: tuple[int, int], channels: int, resize: str
) -> tuple[Tensor, tuple[int, int]]:
    """Return the result of `read_image`, and the upright (height, width) before resizing."""
    check_reading(size, channels, resize)
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Image.Image):
                image, stored_size = source, source.size
            else:
                # Given a name, Pillow maps a turned TIFF into memory with its sides exchanged.
                is_name = isinstance(source, str | os.PathLike)
                file: Any = stack.enter_context(expand(source).open("rb")) if is_name else source  # type: ignore[arg-type]
                with _lenient_headers():
                    image = stack.enter_context(Image.open(file))
                    _pass_over_previews(image)
                _widen_palette(image)
                stored_size = image.size
                if resize == "bicubic":  # a JPEG decodes much faster at a fraction of its size
                    image.draft(None, (2 * max(size), 2 * max(size)))
            fitted = _fit(image, size, "L" if channels == 1 else "RGB", resize)
            width, height = stored_size[::-1] if _orientation(image) > 4 else stored_size
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "from memory")
        raise OSError(f"cannot read the image {name}: {_reason(error)}") from error
    pixels = torch.from_numpy(np.atleast_3d(np.array(fitted))).permute(2, 0, 1).contiguous()
    return from_uint8(pixels), (height, width)


def check_reading(size: tuple[int, int], channels: int, resize: str) -> None:
    if channels not in (1, 3):
        raise ValueError(f"images have 1 or 3 channels, but {channels} were asked for")
    if resize not in FILTERS:
        raise ValueError(f"resize must be {' or '.join(FILTERS)}, not {resize!r}")
    if np.shape(size) != (2,) or not all(1 <= side <= 2**14 for side in size):
        raise ValueError(f"size must be (height, width), each from 1 to {2**14}, not {size}")


def _reason(error: Exception) -> object:
    if isinstance(error, Image.UnidentifiedImageError):
        return "cannot identify its format"
    return (
        "not enough memory" if isinstance(error, MemoryError) else getattr(error, "strerror", None) or error
    )


@functools.cache
def _extend_pillow() -> None:
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop's XMP can pass the usual 1 MB
    with contextlib.suppress(ImportError):  # every other format still reads, and a HEIC file is named
        import pillow_heif

        pillow_heif.register_heif_opener()


@contextlib.contextmanager
def _lenient_headers() -> Iterator[None]:
    """Pass over flawed metadata while a file is opened. Its pixels are decoded later, and strictly.

    TIFFs go to libtiff, because Pillow's own reader misreads those with separate planes of 16 bits.
    """
    _extend_pillow()
    with _OPENING:
        before = ImageFile.LOAD_TRUNCATED_IMAGES, TiffImagePlugin.READ_LIBTIFF
        ImageFile.LOAD_TRUNCATED_IMAGES = TiffImagePlugin.READ_LIBTIFF = True
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES, TiffImagePlugin.READ_LIBTIFF = before


def _pass_over_previews(image: Image.Image) -> None:
    """A TIFF may begin with reduced copies of its image."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        while image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1 and image.tell() + 1 < image.n_frames:
            image.seek(image.tell() + 1)


def _widen_palette(image: Image.Image) -> None:
    """Some programs store a TIFF's palette in 8 bits instead of 16, which Pillow reads as black."""
    colours = getattr(image, "tag_v2", {}).get(TiffImagePlugin.COLORMAP)
    if image.mode in ("P", "PA") and colours and max(colours) < 256:
        image.putpalette(bytes(colours), "RGB;L")


def _fit(image: Image.Image, size: tuple[int, int], mode: str, resize: str) -> Image.Image:
    """Turn, flatten, crop and resize. A large image is narrowed a strip at a time, and never copied whole."""
    levels = _levels(image)
    _expect_native_floats(image)
    image.load()
    orientation = _orientation(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    left, top, right, bottom = _crop(width, height, size, resize)
    if width * height <= _STRIP_PIXELS:
        whole = _opaque(_upright_rows(image, orientation, 0, height), levels, mode)
        return whole.resize(size[::-1], FILTERS[resize], (left, top, right, bottom))
    reach = math.ceil(2 * max(1, (bottom - top) / size[0])) + 1  # of the filter, past the crop
    first, last = max(0, int(top) - reach), min(height, int(bottom) + reach)
    narrow, rows = Image.new(mode, (size[1], last - first)), max(1, _STRIP_PIXELS // 8 // width)
    for y in range(first, last, rows):
        strip = _opaque(_upright_rows(image, orientation, y, min(y + rows, last)), levels, mode)
        strip = strip.resize((size[1], strip.height), FILTERS[resize], (left, 0, right, strip.height))
        narrow.paste(strip, (0, y - first))
    return narrow.resize(size[::-1], FILTERS[resize], (0, top - first, size[1], bottom - first))


def _expect_native_floats(image: Any) -> None:
    """libtiff puts big-endian floats in this machine's order, and Pillow would swap them again."""
    for i, tile in enumerate(getattr(image, "tile", ())):
        if tile.codec_name == "libtiff" and tile.args[0] == "F;32BF":
            image.tile[i] = tile._replace(args=("F;32NF", *tile.args[1:]))


def _crop(width: int, height: int, size: tuple[int, int], resize: str) -> list[float]:
    """The central box with the shape of `size`, in Pillow's float32."""
    sides, wanted = np.array([width, height]), np.array(size[::-1])
    tight = (wanted / sides).argmax()
    scaled = sides * wanted[tight] / sides[tight]
    start = (scaled - wanted) / 2
    if resize == "bilinear":  # torchvision rounds the resized image, and the crop, to whole pixels
        scaled = np.floor(scaled)
        start = np.round((scaled - wanted) / 2)
    return (np.stack([start, start + wanted]) * sides / scaled).astype(np.float32).flatten().tolist()


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # flawed metadata says nothing against the pixels
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _upright_rows(image: Image.Image, orientation: int, start: int, stop: int) -> Image.Image:
    sideways = orientation > 4
    if orientation in (3, 4, 7, 8):
        length = image.width if sideways else image.height
        start, stop = length - stop, length - start
    strip = image.crop((start, 0, stop, image.height) if sideways else (0, start, image.width, stop))
    return strip.transpose(_TURNS[orientation]) if orientation in _TURNS else strip


def _levels(image: Image.Image) -> tuple[int, int] | None:
    """The values of black and white in a grey image of over 8 bits, which `convert` would clip at 255."""
    tags = getattr(image, "tag_v2", {})
    signed = 2 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ())
    if signed or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError(
            "signed and 32-bit integers have no agreed white: save it with 8 or 16 unsigned bits"
        )
    if image.mode in ("LA", "PA") and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        raise ValueError("Pillow loses an alpha plane beside a grey one: save it with interleaved channels")
    if image.mode[0] not in "IF":
        return None
    top = 1 if image.mode == "F" else 2 ** tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0] - 1
    return (top, 0) if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 else (0, top)


def _opaque(image: Image.Image, levels: tuple[int, int] | None, mode: str) -> Image.Image:
    if levels:
        values = np.asarray(image, np.float64)
        pixels = (values - levels[0]) / (levels[1] - levels[0])
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(f"its values must lie between 0 and {max(levels)}")
        if "transparency" in image.info:
            pixels[values == image.info["transparency"]] = 1
        image = Image.fromarray((pixels * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)
