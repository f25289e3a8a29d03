"""diffusers' transformer blocks, fused and on the kernels, against stock double backward in float64."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel, FluxTransformer2DModel, SD3Transformer2DModel
from diffusers.models.attention import FeedForward
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from isofast import IsometryLoss
from isofast.patching import _functions
from tests.oracle import gradients, ratio, stock_traces
from tests.support import backend, relative_error


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    """Torch's own has a wrong third derivative, which double backward needs here."""
    y = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + eps).sqrt()
    return y if weight is None else y * weight + bias


def dit():
    model = DiTTransformer2DModel(2, 4, num_layers=2, sample_size=4, norm_num_groups=2)
    return model, "transformer_blocks.1", (2, 4, 4, 4), {"class_labels": torch.tensor([1, 2])}


def sd3():
    model = SD3Transformer2DModel(4, 2, 4, 2, 4, 2, 6, 8, 5, 4, pos_embed_max_size=4, qk_norm="rms_norm")
    text = {"encoder_hidden_states": torch.randn(2, 3, 6), "pooled_projections": torch.randn(2, 5)}
    return model, "norm_out", (2, 4, 4, 4), text


def flux():
    model = FluxTransformer2DModel(1, 4, 4, 1, 1, 8, 2, 6, 5, axes_dims_rope=(2, 2, 4))
    text = {"encoder_hidden_states": torch.randn(2, 3, 6), "pooled_projections": torch.randn(2, 5)}
    ids = {"img_ids": torch.arange(15.0).view(5, 3), "txt_ids": torch.zeros(3, 3)}
    return model, ("single_transformer_blocks.0", 1), (2, 5, 4), text | ids


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(FeedForward(6, activation_fn=kind) for kind in ("geglu", "swiglu", "gelu"))
        )

    def forward(self, x, timestep):
        return self.layers(x)


def gated():
    return Gated(), "layers", (2, 3, 6), {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("name", ["cpp", "triton"])
@pytest.mark.parametrize("make", [dit, sd3, flux, gated])
def test_the_loss_is_that_of_stock_double_backward(make, name, monkeypatch):
    monkeypatch.setattr(_functions, "_FEW", 0)
    monkeypatch.setattr("isofast.ops._plain.vjp", None)  # no derivative may fall back on a definition
    model, features, shape, kwargs = make()
    x, v, kwargs["timestep"] = (
        torch.randn(shape),
        torch.randn(2, torch.Size(shape[1:]).numel() - 1),
        torch.ones(2),
    )
    exact = copy.deepcopy(model.eval()).double()

    def encoder(x):
        place, index = features if isinstance(features, tuple) else (features, ...)
        found, wide = [], {k: t.double() if t.is_floating_point() else t for k, t in kwargs.items()}
        hook = exact.get_submodule(place).register_forward_hook(lambda _, __, h: found.append(h[index]))
        with hook, sdpa_kernel(SDPBackend.MATH), mock.patch.object(F, "layer_norm", layer_norm):
            exact(x, **wide)
        return found[0]

    expected = ratio(stock_traces(encoder, x.double(), v.double()))
    with backend(name) as device:
        iso = IsometryLoss(model.to(device), gamma=0, features=features)
        value = iso(x.to(device), probes=v[None], **{key: t.to(device) for key, t in kwargs.items()})
        assert relative_error(value, expected) < 1e-4
        assert relative_error(gradients(value, model), gradients(expected, exact)) < 1e-3
