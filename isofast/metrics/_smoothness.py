"""How evenly the image changes along whole interpolations, and whether it has only become duller."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from isofast.diffusion import Model, sample, slerp
from isofast.io.files import Name
from isofast.metrics._frames import open_frames
from isofast.metrics._lpips import LPIPS, VGG16
from isofast.metrics._score import Score, geometric_score, mean_score
from isofast.metrics._stream import (
    Inputs,
    Options,
    device_of,
    for_rows,
    per_sample,
    same_length,
    strict_float32,
    take_latents,
)

MAX_FRAMES = 2**16
# VGG16's embedding takes 500 bytes a pixel, and a path holds three at a time.
BATCH_PIXELS, MAX_PIXELS = 2**20, 2**22
FLOOR = 1e-12  # of a step, so that a path that stands still has a logarithm

Network = LPIPS | Literal[False]
Walk = Callable[[slice], Iterator[Tensor]]  # gives the first frame of these paths, then the second, and so on


def smoothness(
    model: Model,
    start: Inputs,
    end: Inputs,
    steps: int = 20,
    frames: int = 17,
    *,
    lpips: Network | None = None,
    precision: str = "fp32",
    **options: Unpack[Options],
) -> Score:
    """The "largest step", in LPIPS, between neighbouring frames of the slerps from `start` to `end`.

    With it come "energy", the sum of the steps, and "unevenness", the largest over the mean; all three are
    geometric means over the paths. "ISTD", "PDV", "diversity", "contrast" and "edges" are plain means.
    `lpips` defaults to `LPIPS(VGG16)`. False leaves ISTD, contrast and edges, which need no weights.
    """
    shape = same_length(start, end), frames, *model.image_shape

    def walk(rows: slice) -> Iterator[Tensor]:
        a, b = take_latents(model, start, rows), take_latents(model, end, rows)
        told = for_rows(model, rows)
        for frame in range(frames):
            yield sample(
                told, slerp(a, b, frame / (frames - 1)), steps, eta=0, batch_size=len(a), precision=precision
            )

    return _score(walk, shape, lpips, model.device, {"steps": steps, "precision": precision}, options)


def frame_smoothness(
    frames: Tensor | Name,
    lpips: Network | None = None,
    *,
    size: tuple[int, int] | None = None,
    **options: Unpack[Options],
) -> Score:
    """`smoothness` of images in [-1, 1], as (paths, frames, C, H, W) or as one path; or of a folder.

    Files go in natural order, and each subfolder is a path of its own. `size` is the height and width at
    which to read them; by default it is their own.
    """
    shape, read, device = open_frames(frames, size)
    return _score(lambda rows: (read(rows, n) for n in range(shape[1])), shape, lpips, device, {}, options)


def check_frames(frames: int, image_shape: tuple[int, ...], embedded: bool = True) -> None:
    if not 3 <= frames <= MAX_FRAMES:
        raise ValueError(f"a path needs 3 to {MAX_FRAMES:,} frames, not {frames}")
    height, width = image_shape[1:]
    if min(height, width) < 2 or (embedded and height * width > MAX_PIXELS):
        raise ValueError(
            f"frames must be at least 2 by 2, and for LPIPS at most {MAX_PIXELS:,} pixels, "
            f"not {height} by {width}"
        )


def _score(
    walk: Walk,
    shape: tuple[int, ...],
    lpips: Network | None,
    device: torch.device,
    settings: dict[str, Any],
    options: Options,
) -> Score:
    paths, frames, _, height, width = shape
    check_frames(frames, shape[2:], lpips is not False)
    network = LPIPS(VGG16).to(device) if lpips is None else lpips
    bounded = options.copy()
    bounded["batch_size"] = min(options.get("batch_size", 16), max(1, BATCH_PIXELS // (height * width)))
    table = per_sample(lambda rows: _follow(walk(rows), network), paths, "smoothness", bounded)
    contrast, edges, moves, *perceived = table.unbind(2)

    settings = {"paths": paths, "frames": frames} | settings
    spread = moves[:, 1:].std(1, correction=0)
    guards = mean_score("contrast", contrast.mean(1), settings), mean_score("edges", edges.mean(1), settings)
    if not network:
        return mean_score("ISTD", spread, settings, others=guards)
    ends, d = perceived[0][:, 0], perceived[0][:, 1:].clamp_min(FLOOR)
    named: dict[str, Any] = {
        "settings": settings | {"network": network.label},
        "stand_in": None if getattr(network, "source", None) == VGG16 else network.stand_in,
    }
    others = (
        geometric_score("energy", d.sum(1), **named),
        geometric_score("unevenness", d.amax(1) / d.mean(1), **named),
        mean_score("ISTD", spread, settings),
        mean_score("PDV", d.var(1, correction=0), **named),
        mean_score("diversity", ends, **named),
        *guards,
    )
    return geometric_score("largest step", d.amax(1), others=others, **named)


def _follow(frames: Iterator[Tensor], network: Network) -> Tensor:
    """For each path and frame: contrast, edges, and the distance in pixels and LPIPS from the frame before.

    Before the first frame comes the last.
    """

    def distances(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
        pixels, *layers = (x - y for x, y in zip(a, b, strict=True))
        return [pixels.flatten(1).norm(dim=1), *([network.squared_length(layers)] if network else [])]

    rows: list[list[Tensor]] = []
    first = last = None
    for frame in frames:
        images = frame.to(device_of(network, frame.device), torch.promote_types(frame.dtype, torch.float32))
        with strict_float32(images.device):
            seen = [images, *(network.embed(images) if network else ())]
            across = torch.cat([images.diff(dim=axis).flatten(1) for axis in (2, 3)], dim=1)
            rows.append(
                [images.flatten(1).std(1), across.abs().mean(1), *(distances(seen, last) if last else ())]
            )
        first, last = first or seen, seen
    assert first and last
    rows[0] += distances(first, last)
    return torch.stack([torch.stack(row, dim=1) for row in rows], dim=1)
