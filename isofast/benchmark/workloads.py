"""The work that is timed: the loss, a step of a user's own loop, and attention."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor

from isofast.benchmark import stock
from isofast.diffusion import Model
from isofast.loss import IsometryLoss

Run = Callable[[], Any]

MAX_SAMPLES, EVERY, LOSS_WEIGHT = 8, 4, 0.01  # the README's line
CIFAR_CONFIG = {
    "sample_size": 32,
    "block_out_channels": (128, 256, 256, 256),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
}


def build_default_model(device: torch.device) -> Model:
    """The architecture of google/ddpm-cifar10-32 with random weights, which needs no download."""
    with device:
        return Model(UNet2DModel(**CIFAR_CONFIG), DDIMScheduler())


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it, and otherwise float32."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float32


@dataclass
class Workload:
    """Random batches for `model`. Each `create_` method returns a function to time."""

    model: Model

    def create_isofast_loss(self, batch_size: int) -> Run:
        """The default loss with its backward pass, with every sample active."""
        (x, *args), kwargs = self._create_arguments(batch_size)
        loss = IsometryLoss(self.model.unet, gamma=0, features=self.model.feature_choice)
        return partial(self._run_backward, lambda: loss(x, *args, **kwargs))

    def create_stock_loss(self, batch_size: int) -> Run:
        return partial(self._run_backward, self._create_stock_penalty(batch_size))

    def create_graphed_stock_loss(self, batch_size: int) -> Run:
        run = self.create_stock_loss(batch_size)
        replay = stock.capture_graph(run)
        return lambda: (replay(), run)  # `run` owns the graph's inputs

    def create_steps(self, batch_size: int, regularizer: str | None) -> Run:
        """`EVERY` steps of an eager loop with AdamW. `regularizer` is None, "stock" or "isofast"."""
        model, step_indices = self.model, itertools.count()
        optimizer = torch.optim.AdamW(model.unet.parameters(), lr=0)
        latents, inputs, timesteps = self._create_batch(batch_size)
        options: Any = {"max_samples": MAX_SAMPLES, "every": EVERY, "scheduler": model.scheduler}
        iso = IsometryLoss(model.unet, features=model.feature_choice, **options)
        compute_stock_penalty = self._create_stock_penalty(min(MAX_SAMPLES, batch_size))

        def compute_loss() -> Tensor:
            t = timesteps[torch.randint(len(timesteps), (batch_size,), device=model.device)]
            args, kwargs = model.network.arguments(latents, t, inputs)
            prediction = model.network.prediction(model.unet(*args, **kwargs), latents)
            loss = torch.nn.functional.mse_loss(prediction.float(), latents.float())
            if regularizer == "isofast":
                loss = loss + LOSS_WEIGHT * iso(*args, **kwargs)
            elif regularizer == "stock" and next(step_indices) % EVERY == 0:
                loss = loss + LOSS_WEIGHT * EVERY * compute_stock_penalty()
            return loss

        def run_steps() -> None:
            for _ in range(EVERY):
                self._run_backward(compute_loss)
                optimizer.step()

        return run_steps

    def _create_batch(self, batch_size: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Latents, their conditions, and the table of all timesteps."""
        model = self.model
        latents = torch.randn(batch_size, *model.latent_shape, device=model.device, dtype=model.weight_dtype)
        inputs = model.inputs(["" if model.takes == "prompt" else 0] * batch_size) if model.takes else {}
        return latents, inputs, model.schedule.table().to(model.device)

    def _create_arguments(self, batch_size: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        latents, inputs, timesteps = self._create_batch(batch_size)
        t = timesteps[len(timesteps) * 3 // 4].repeat(batch_size)
        return self.model.network.arguments(latents, t, inputs)

    def _create_stock_penalty(self, batch_size: int) -> Callable[[], Tensor]:
        (x, *args), kwargs = self._create_arguments(batch_size)

        def encode(x: Tensor) -> Tensor:
            return stock.compute_features(self.model.unet, self.model.feature_choice, x, *args, **kwargs)

        return lambda: stock.compute_loss(encode, x, torch.randn(len(x), x[0].numel() - 1, device=x.device))

    def _run_backward(self, compute_loss: Callable[[], Tensor]) -> None:
        device, dtype = self.model.device, get_autocast_dtype(self.model.device)
        self.model.unet.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = compute_loss()
        loss.backward()


def create_attention(attend: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> Run:
    """The JVP of `attend` on inputs of `shape`, and the backward pass through its value and tangent."""
    tensors = torch.randn(8, *shape, device=device, dtype=get_autocast_dtype(device)).unbind()
    inputs, cotangents = tuple(t.requires_grad_() for t in tensors[:6]), tensors[6:]

    def run() -> None:
        torch.autograd.grad(torch.func.jvp(attend, inputs[:3], inputs[3:]), inputs, cotangents)

    return run
