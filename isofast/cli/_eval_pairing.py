"""Whether `isofast eval` can compare a model with the first one, sample by sample."""

import argparse
from collections.abc import Collection

from isofast.diffusion import Labels, Model
from isofast.metrics import checks


def check_pair(
    args: argparse.Namespace, metrics: Collection[str], name: str, model: Model, first: Model
) -> None:
    shapes = [(each.latent_shape, each.image_shape) for each in (model, first)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{name} has latents and images of {shapes[0]}, but the first model of {shapes[1]}")
    draws_all = not args.label or "all" in args.label
    if draws_all and model.labels and first.labels and not _same_classes(model.labels, first.labels):
        raise ValueError(
            f"{name} and the first model differ in their classes: give --label, with some that both know"
        )
    if "denoising" not in metrics:
        return
    if model is not first and (
        cause := checks.compute_loss_domain(model).find_difference(checks.compute_loss_domain(first))
    ):
        raise ValueError(
            f"{name} has another {cause} than the first model, so their denoising "
            "losses do not compare: give --metrics without denoising, such as smoothness fid"
        )
    if model.takes and not first.takes and not args.data:
        raise ValueError(
            f"{name} needs a {model.takes} for each image of the denoising loss, and the first model's "
            f"samples have none: give --data, or name {name} first"
        )


def _same_classes(a: Labels, b: Labels) -> bool:
    return a.count == b.count and all(
        x.casefold() == y.casefold() for x, y in zip(a.names, b.names, strict=False)
    )
