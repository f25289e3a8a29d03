"""The isometry loss without isofast, in each of the ways that PyTorch offers.

Each takes (unet, x, t, v, **kwargs) and returns the same value as `IsometryLoss` with all samples active.
On a model with LayerNorm, their gradients are right only after `write_out_norms`.
"""

import contextlib
import types

import torch
from torch import nn
from torch.autograd.functional import jvp, vjp
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness import features
from isofast.benchmark import stock
from isofast.benchmark.stock import compute_loss_from_features, compute_ratio, compute_tangent


def whole_unet_features(unet, x, t, **kwargs):
    if features(unet) is None:
        return unet(x, timestep=t, **kwargs).sample
    found = []
    with unet.get_submodule(features(unet)).register_forward_hook(lambda _, __, h: found.append(h)):
        unet(x, t, **kwargs)
    return found[0]


def encoder_features(unet, x, t, **kwargs):
    if features(unet) is None:
        return whole_unet_features(unet, x, t, **kwargs)
    if hasattr(unet, "transformer_blocks"):
        h = unet.pos_embed(x)
        for block in unet.transformer_blocks[: len(unet.transformer_blocks) // 2]:
            h = block(h, timestep=t, **kwargs)
        return h
    h = unet.conv_in(x)
    time = unet.time_embedding(unet.time_proj(t))
    for block in [*unet.down_blocks, unet.mid_block]:
        h = block(h, time, **(kwargs if getattr(block, "has_cross_attention", False) else {}))
        h = h[0] if isinstance(h, tuple) else h
    return h


def authors(unet, x, t, v, **kwargs):
    """The recipe of the paper's code: two functional JVPs and one VJP, each through the whole UNet."""

    def encoder(x):
        return whole_unet_features(unet, x, t, **kwargs)

    u, unit = compute_tangent(x, v)
    with sdpa_kernel(SDPBackend.MATH):
        b = jvp(encoder, x, u, create_graph=True)[1]
        c = vjp(encoder, x, jvp(encoder, x, u, create_graph=True)[1], create_graph=True)[1]
    return compute_ratio(b, c, unit)


def double_backward(unet, x, t, v, **kwargs):
    return stock.compute_loss(lambda x: encoder_features(unet, x, t, **kwargs), x, v)


def double_backward_with_output(unet, x, t, v, **kwargs):
    """The stock counterpart of `with_output`: one primal pass, with fused attention after the mid block."""
    x, found = x.detach().requires_grad_(), []
    with contextlib.ExitStack() as encoder:
        encoder.enter_context(sdpa_kernel(SDPBackend.MATH))
        with unet.mid_block.register_forward_hook(lambda _, __, h: found.append(h) or encoder.close()):
            output = unet(x, t, **kwargs)
    return output, compute_loss_from_features(found[0], x, v)


def func(unet, x, t, v, **kwargs):
    """One VJP closure around one JVP, so the primal runs once."""
    u, unit = compute_tangent(x, v)

    def pair(x):
        return torch.func.jvp(lambda x: encoder_features(unet, x, t, **kwargs), (x,), (u,))

    with sdpa_kernel(SDPBackend.MATH):
        _, pull, b = torch.func.vjp(pair, x, has_aux=True)
        return compute_ratio(b, pull(b)[0], unit)


def write_out_norms(unet):
    """`func.jvp` does not compile over the native GroupNorm, and its gradient is wrong for LayerNorm."""

    def standardize(x, eps):
        x = x.float()
        x = x - x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    def group_norm(self, x):
        y = standardize(x.reshape(len(x), self.num_groups, -1), self.eps).reshape(x.shape)
        shape = (-1, *[1] * (x.ndim - 2))
        return y * self.weight.view(shape) + self.bias.view(shape)

    def layer_norm(self, x):
        y = standardize(x, self.eps)
        return y if self.weight is None else y * self.weight + self.bias

    for module in unet.modules():
        if isinstance(module, nn.GroupNorm | nn.LayerNorm):
            module.forward = types.MethodType(
                group_norm if isinstance(module, nn.GroupNorm) else layer_norm, module
            )
    return unet
