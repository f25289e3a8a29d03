"""The arguments of one call to a regularizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isofast._torch import tree_map_only
from isofast.regularizer._samples import Samples

ProbeSource = Callable[[int], Tensor]  # from the width of a probe to the probes of all rows


class ModelInputs(NamedTuple):
    """The model's arguments. `timestep_key` is the timestep's index in `args`, or its name in `kwargs`."""

    x: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    timestep_key: int | str | None = None

    @property
    def timestep(self) -> Any:
        key = self.timestep_key
        return None if key is None else self.args[key] if isinstance(key, int) else self.kwargs[key]

    def replace_timestep(self, t: Any) -> "ModelInputs":
        key = self.timestep_key
        if isinstance(key, int):
            return self._replace(args=(*self.args[:key], t, *self.args[key + 1 :]))
        return self if key is None else self._replace(kwargs=self.kwargs | {key: t})

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ModelInputs":
        return ModelInputs(*tree_map_only(Tensor, function, tuple(self[:3])), self.timestep_key)  # type: ignore[call-arg]

    def copy_containers(self) -> "ModelInputs":
        """The same arguments in new containers, because diffusers empties a list of residuals."""
        if all(isinstance(value, Tensor | int) for value in (*self.args, *self.kwargs.values())):
            return self
        return self.map_tensors(lambda t: t)

    def call_model(self, model: Callable[..., Any], x: Tensor) -> Any:
        inputs = self.copy_containers()
        return model(x, *inputs.args, **inputs.kwargs)

    def move_to_device(self) -> "ModelInputs":
        """Every tensor, and an integer timestep, on the device of `x`: a replay cannot read host memory."""
        t, device, inputs = self.timestep, self.x.device, self
        if type(t) is int:
            inputs = self.replace_timestep(torch.full((len(self.x),), t, device=device))
        return inputs.map_tensors(lambda t: t.to(device))


class Probes:
    """The probes of one call: given, or drawn for the whole batch, so that a seed gives a sample the same
    ones whichever others are measured."""

    def __init__(
        self, given: Tensor | None, generator: torch.Generator | None, count: int, x: Tensor
    ) -> None:
        if given is not None and (given.ndim != 3 or given.shape[:2] != (count, len(x))):
            expected = f"(num_probes, batch, width) = ({count}, {len(x)}, width)"
            raise ValueError(f"probes must have the shape {expected}, not {tuple(given.shape)}")
        self.values, self.generator, self.count, self.x = given, generator, count, x

    def get_all(self, width: int) -> Tensor:
        """The probes of the whole batch, which the first call draws: (num_probes, batch, width)."""
        shape, dtype = (self.count, len(self.x), width), torch.promote_types(self.x.dtype, torch.float32)
        if self.values is None:
            device = self.x.device if self.generator is None else self.generator.device
            self.values = torch.randn(shape, generator=self.generator, dtype=dtype, device=device)
        elif self.values.shape != shape:
            raise ValueError(f"probes must have the shape {shape} here, not {tuple(self.values.shape)}")
        return self.values.to(self.x.device, dtype, copy=self.values.is_inference())

    def select_rows(self, samples: Samples, width: int) -> Tensor:
        """The probes of `samples`, probe by probe: (num_probes * samples.size, width)."""
        return samples.select_rows(self.get_all(width).transpose(0, 1)).transpose(0, 1).reshape(-1, width)
