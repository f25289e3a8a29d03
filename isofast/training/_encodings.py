"""The work of the frozen autoencoder and text encoders, kept in the host's memory where all of it fits.

What is kept is encoded alone, since a batch's other rows could change its rounding. A resumed run, which
starts with nothing kept, then gets the same values.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from isofast.diffusion import Inputs, Model
from isofast.io.data import ImageDataset
from isofast.training._config import TrainConfig
from isofast.training._examples import Examples
from isofast.training._sizes import SizedCaptions

MAX_BYTES = 2**32  # of the latents, and as much again of the embeddings


class Encodings:
    def __init__(self, model: Model, config: TrainConfig, examples: Examples | None) -> None:
        self.model, self.null = model, model.inputs(None) if model.text else None
        self.is_encoded = model.autoencoder is None or bool(examples and examples.own)
        self._latents: dict[Hashable, Inputs] | None = None
        self._texts: dict[Hashable, Inputs] | None = None
        if examples is None or not config.cache:
            return
        size = 4 * math.prod(model.latent_shape) * len(examples.data) * (1 + config.flip)
        # A user's own data set may augment its images.
        if isinstance(examples.data, ImageDataset | Tensor) and size <= MAX_BYTES:
            self._latents = {}
        if self.null is not None and examples.conditions:
            size = len(set(examples.conditions)) * sum(value.nbytes for value in self.null.values())
            self._texts = {} if size <= MAX_BYTES else None

    @torch.no_grad()
    def latents(self, images: Tensor, keys: Sequence[int]) -> Tensor:
        """For images of shape (passes, batch, …). `keys` tell apart those of the whole run."""
        images = images.to(self.model.device, non_blocking=True)
        if self.is_encoded:
            return images
        if self._latents is None:
            return torch.stack([self.model.encode(batch).float() for batch in images])
        flat = images.flatten(0, 1)
        found = self._gather(self._latents, keys, lambda i: {"": self.model.encode(flat[i : i + 1]).float()})
        return found[""].unflatten(0, images.shape[:2])

    def inputs(self, conditions: Any, shape: Sequence[int]) -> Inputs:
        """For a tensor of labels, or a list of captions in which None stands for a dropped one."""
        if isinstance(conditions, SizedCaptions):
            sizes = conditions.sizes.to(self.model.device, non_blocking=True).unflatten(0, shape)
            return self.inputs(conditions.captions, shape) | {"sizes": sizes}
        if self.null is None:
            return (
                {} if conditions is None else {"labels": conditions.to(self.model.device, non_blocking=True)}
            )
        null = self.null
        if self._texts is not None:
            found = self._gather(
                self._texts,
                conditions,
                lambda i: null if conditions[i] is None else self.model.inputs([conditions[i]]),
            )
        else:
            found = self.model.inputs([caption or "" for caption in conditions])
            for row in (row for row, caption in enumerate(conditions) if caption is None):
                for name, value in found.items():
                    value[row] = null[name][0]
        return {name: value.unflatten(0, shape) for name, value in found.items()}

    def blank(self, count: int) -> Inputs:
        """Some valid inputs, for a pass whose result does not depend on which."""
        if self.null is not None:
            return {name: value.expand(count, *value.shape[1:]) for name, value in self.null.items()}
        return (
            {"labels": torch.zeros(count, dtype=torch.long, device=self.model.device)}
            if self.model.labels
            else {}
        )

    def _gather(
        self, kept: dict[Hashable, Inputs], keys: Sequence[Any], encode: Callable[[int], Inputs]
    ) -> Inputs:
        for place, key in enumerate(keys):
            if key not in kept:
                kept[key] = _on_host(encode(place))
        device = self.model.device
        return {
            name: torch.cat([kept[key][name].to(device, non_blocking=True) for key in keys])
            for name in kept[keys[0]]
        }


def _on_host(inputs: Inputs) -> Inputs:
    """From a GPU, the copies go to pinned memory, so that neither way waits for the device."""
    return {name: value.to("cpu", non_blocking=True) for name, value in inputs.items()}
