"""The isometry loss and attention's JVP in stock PyTorch, as references for speed."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isofast.patching import Features


class _FeaturesReached(Exception):
    pass


def compute_features(model: nn.Module, features: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run `model` as far as `features`, which is a submodule's name, None, or (name, output index)."""
    reader, outputs = Features(features), []

    def stop_pass(_module: nn.Module, _inputs: Any, output: Any) -> None:
        outputs.append(reader.select_output(output))
        raise _FeaturesReached

    with reader.module(model).register_forward_hook(stop_pass), contextlib.suppress(_FeaturesReached):
        model(x, *args, **kwargs)
    return outputs[0]


def compute_tangent(x: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
    """The probes (batch, n - 1) as tangents of the sphere through `x`, and the flattened unit normals."""
    unit = F.normalize(x.flatten(1).float())
    normal = torch.cat([unit[:, :-1], unit[:, -1:] - 1], 1)
    tangent = F.pad(probes, (0, 1)) + normal * (unit[:, :-1] * probes).sum(1, True) / normal[:, -1:]
    return tangent.view(x.shape).to(x.dtype), unit


def compute_ratio(jvp: Tensor, vjp: Tensor, unit: Tensor) -> Tensor:
    """E[Tr R²] / E[Tr R]², from Ju and JᵀJu."""
    vjp = vjp.flatten(1).float()
    trace_squared = vjp.square().sum(1) - (vjp * unit).sum(1).square()
    return trace_squared.mean() / jvp.flatten(1).float().square().sum(1).mean() ** 2


def compute_loss_from_features(h: Tensor, x: Tensor, probes: Tensor) -> Tensor:
    """The loss by double backward through the graph from `x` to `h`."""
    tangent, unit = compute_tangent(x.detach(), probes)
    dummy = torch.zeros_like(h, requires_grad=True)
    [pulled_back] = torch.autograd.grad(h, x, dummy, create_graph=True)
    [jvp] = torch.autograd.grad(pulled_back, dummy, tangent, create_graph=True)
    return compute_ratio(jvp, torch.autograd.grad(h, x, jvp, create_graph=True)[0], unit)


def compute_loss(encode: Callable[[Tensor], Tensor], x: Tensor, probes: Tensor) -> Tensor:
    """The loss by double backward, the fastest eager form. Only math attention supports it."""
    x = x.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        return compute_loss_from_features(encode(x), x, probes)


def compute_math_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value)


def capture_graph(run: Callable[[], Any]) -> Callable[[], None]:
    """A function that replays `run` from a CUDA graph. `run` must read only tensors that stay allocated."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay
