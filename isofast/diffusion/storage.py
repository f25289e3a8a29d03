"""Latents on disk, with the sampler's settings that turn them back into their images.

Format 1 is a safetensors file with one tensor, `latents`, and the metadata `format`, `version`, `steps`,
`depth`, `clip`, `timesteps` and `behavior_version`. Release 0.1.0 wrote no `timesteps`, which means
"strided", and releases up to 0.3.0 no `behavior_version`, which means 1. A conditional model's latents also
have `given`, as JSON.
"""

import json
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from isofast.diffusion.inverted import Inverted, LegacyInverted, StridedInverted, is_legacy, is_strided, plain
from isofast.io.files import Name, Writer, expand

_FORMAT = "isofast-latents"
_VERSION = "1"


@dataclass(frozen=True, eq=False)
class Latents:
    """A batch of latents, `depth` of `steps` DDIM steps away from their images. None means all steps.

    `given` holds the arguments of `Model.given` under which they were inverted, as in `model.asked`.
    """

    values: Tensor
    steps: int
    depth: int | None = None
    clip: bool = False
    given: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 4 or len(self.values) == 0:
            raise ValueError(f"latents have the shape (batch, C, H, W), not {tuple(self.values.shape)}")
        if not 1 <= (self.steps if self.depth is None else self.depth) <= self.steps:
            raise ValueError(f"need 1 <= depth <= steps, and got depth {self.depth} and steps {self.steps}")

    @property
    def sampling(self) -> dict[str, Any]:
        """The arguments for `sample`, `interpolate` and `edit` that undo the inversion."""
        return {"steps": self.steps, "depth": self.depth, "clip": self.clip}

    def save(self, file: Name) -> None:
        """Write `file`, or replace it atomically."""
        metadata = {
            "format": _FORMAT,
            "version": _VERSION,
            "steps": str(self.steps),
            "depth": str(self.depth or self.steps),
            "clip": "true" if self.clip else "false",
        } | ({} if is_strided(self.values) else {"timesteps": "spread"})
        if not is_legacy(self.values):
            metadata["behavior_version"] = "2"
        if self.given:
            metadata["given"] = json.dumps(self.given, default=float)
        with Writer().file(file) as staged:
            staged.write_bytes(save({"latents": plain(self.values).detach().cpu().contiguous()}, metadata))

    @classmethod
    def load(cls, file: Name) -> "Latents":
        """Read what `save` wrote, onto the CPU."""
        file = expand(file)
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file}")
        try:
            with safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise ValueError("`isofast invert` did not write it")
                if metadata["version"] != _VERSION:
                    raise ValueError(f"it has format version {metadata['version']}; upgrade isofast")
                clip = {"true": True, "false": False}[metadata["clip"]]
                mark = {"1": LegacyInverted, "2": Inverted}[metadata.get("behavior_version", "1")]
                kinds = {"strided": StridedInverted, "spread": Tensor if clip else mark}
                values = (
                    opened.get_tensor("latents")
                    .clone()
                    .as_subclass(kinds[metadata.get("timesteps", "strided")])
                )
                given = json.loads(metadata.get("given", "null"))
                return cls(values, int(metadata["steps"]), int(metadata["depth"]), clip, given)
        except (SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"cannot read latents from {file}: {error}") from error
