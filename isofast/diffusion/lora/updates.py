"""Computes one layer's weight update from its tensors. Weights are matrices here, with kernels flattened."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Update(NamedTuple):
    """The matrix `up @ down`, or `down` itself if `up` is None, times `factor`."""

    up: Tensor | None
    down: Tensor
    factor: float = 1.0

    def compute_matrix(self) -> Tensor:
        return (self.down if self.up is None else self.up @ self.down) * self.factor


class LayerTensors:
    """One layer's tensors by role. `pop` removes each one, so those that remain were not applied."""

    def __init__(self, config: dict[str, Any], module_name: str) -> None:
        self.config, self.module_name = config, module_name
        self.keys: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def pop(self, role: str) -> Tensor:
        if role not in self.tensors:
            raise ValueError(f"the layer's {role} tensor is missing. Save the LoRA again")
        return self.tensors.pop(role)

    def pop_multiplier(self, rank: int | None) -> float:
        """Return alpha / rank. `rank` is None for an update that is not factorized."""
        if "alpha" in self:
            alpha = self.pop("alpha").item()
            return 1.0 if rank is None else alpha / rank
        alpha = self._get_option("alpha_pattern", self.config.get("lora_alpha", self.config.get("alpha")))
        if alpha is None:
            return 1.0
        rank = rank or self._get_option("rank_pattern", self.config.get("r"))
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _get_option(self, patterns: str, default: Any) -> Any:
        """peft matches each pattern, a regular expression, against the end of the module's name."""
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", self.module_name):
                return value
        return default


def compute_updates(
    tensors: LayerTensors, weight: Tensor, bias: Tensor | None
) -> tuple[Update, Tensor | None]:
    """Return the changes to `weight` and `bias` at scale 1, and remove the tensors that they use."""
    bias_terms = [tensors.pop("diff_b")] if "diff_b" in tensors else []
    terms = [Update(None, _to_matrix(tensors.pop("diff")))] if "diff" in tensors else []
    if "bias" in tensors:
        _check_shape(value := tensors.pop("bias"), bias)
        assert bias is not None
        bias_terms.append(value - bias)
    if "weight" in tensors:
        _check_shape(value := _to_matrix(tensors.pop("weight")), weight)
        terms.append(Update(None, value - weight))
    is_embedding = "embedding_down" in tensors
    if factorized := _pop_factorized(tensors):
        update, rank = factorized
        multiplier = tensors.pop_multiplier(rank)
        terms.append(update._replace(factor=multiplier))
        if "up_bias" in tensors:
            bias_terms.append(multiplier * tensors.pop("up_bias"))
    elif "alpha" in tensors and terms:
        tensors.pop("alpha")  # LyCORIS stores one with a whole difference too, and does not scale by it.
    for up, down, _ in terms:
        _check_shape(torch.empty(len(down if up is None else up), down.shape[1], device="meta"), weight)
    for term in bias_terms:
        _check_shape(term, bias)

    matrices = (term.compute_matrix() for term in terms)
    update = terms[0] if len(terms) == 1 else Update(None, sum(matrices, torch.zeros_like(weight)))
    if terms and ("dora_scale" in tensors or "magnitude_vector" in tensors):
        direction = weight + update.compute_matrix()
        update = Update(None, _apply_magnitude(tensors, direction, is_embedding) - weight)
    return update, torch.stack(bias_terms).sum(0) if bias_terms else None


def _to_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)


def _check_shape(update: Tensor, parameter: Tensor | None) -> None:
    if parameter is None:
        raise ValueError(
            "it updates a bias that the model's layer lacks. Use the model that it was trained on"
        )
    if update.shape != parameter.shape:
        raise ValueError(
            f"its update has shape {tuple(update.shape)}, and the parameter {tuple(parameter.shape)}. "
            "Use the model that it was trained on; a Control LoRA, which adds input channels for a control "
            "image, is not supported"
        )


def _pop_factorized(tensors: LayerTensors) -> tuple[Update, int | None] | None:
    """Return the unscaled update of a LoRA, LoHa or LoKr, and the rank that divides its alpha."""
    if "down" in tensors or "up" in tensors:
        up, down = _to_matrix(tensors.pop("up")), _to_matrix(tensors.pop("down"))
        rank = len(down)
        if "mid" in tensors:  # Tucker's decomposition of a convolution
            down = torch.einsum("rs...,si->ri...", tensors.pop("mid"), down).flatten(1)
        if not 0 < len(down) == up.shape[1]:
            raise ValueError(f"its down factor has rank {len(down)}, and its up factor {up.shape[1]}")
        return Update(up, down), rank
    if "embedding_down" in tensors:  # peft's factors are those of the transposed table.
        up, down = tensors.pop("embedding_down").mT, tensors.pop("embedding_up").mT
        return Update(up, down), len(down)
    if any(role.startswith("hada_") for role in tensors.tensors):
        (first, rank), (second, _) = (_pop_lycoris_factor(tensors, "hada", number) for number in (1, 2))
        _check_shape(first, second)
        return Update(None, first * second), rank
    if any(role.startswith("lokr_") for role in tensors.tensors):
        (first, rank), (second, second_rank) = (
            _pop_lycoris_factor(tensors, "lokr", number) for number in (1, 2)
        )
        return Update(None, torch.kron(first.contiguous(), second.contiguous())), second_rank or rank
    return None


def _pop_lycoris_factor(tensors: LayerTensors, method: str, number: int) -> tuple[Tensor, Any]:
    """Return one operand of a Hadamard or Kronecker product, and its rank if it is factorized."""
    if (role := f"{method}_w{number}") in tensors:
        return _to_matrix(tensors.pop(role)), None
    left, right = tensors.pop(f"{role}_a"), tensors.pop(f"{role}_b")
    if (core := f"{method}_t{number}") in tensors:
        return torch.einsum("rs...,ro,si->oi...", tensors.pop(core), left, right).flatten(1), len(right)
    return left @ _to_matrix(right), len(right)


def _apply_magnitude(tensors: LayerTensors, direction: Tensor, is_embedding: bool) -> Tensor:
    """DoRA: give each output channel of `direction`, or each input channel, the norm that the file states."""
    if "magnitude_vector" in tensors:
        magnitude, is_per_input = tensors.pop("magnitude_vector"), is_embedding
    else:
        magnitude = tensors.pop("dora_scale")
        is_per_input = magnitude.ndim > 1 and len(magnitude) == 1 and magnitude.numel() > 1
    if is_per_input:
        channels = direction.unflatten(1, (magnitude.numel(), -1))
        norms = torch.linalg.vector_norm(channels, dim=(0, 2), keepdim=True)
    else:
        channels, norms = direction, torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    return (channels * (magnitude.reshape(norms.shape) / norms.clamp_min(1e-30))).view(direction.shape)
