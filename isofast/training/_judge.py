"""Smoothness and quality as a run goes, on latents and images that it does not train on."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch

from isofast import metrics
from isofast.diffusion import Model
from isofast.io.console import report
from isofast.metrics import Noise, Score
from isofast.metrics.report import by_name
from isofast.training._config import TrainConfig
from isofast.training._examples import Examples, held_out_examples, own_examples, told
from isofast.training._random import Stream, torch_seed
from isofast.training._setup import sharing_weights

IMAGES_BETWEEN = 32_000  # two measurements, by default
HELD_OUT = 32  # images
STEPS, FRAMES = 10, 17


def interval(config: TrainConfig, images_per_step: int, steps: int) -> int:
    """Steps between measurements, or 0. By default a short run has none, nor new weights without images."""
    if config.eval_every is not None:
        return config.eval_every
    every = math.ceil(IMAGES_BETWEEN / images_per_step)
    return every if config.held_out or (every <= steps and not config.starts_anew) else 0


def perceptual_network(weights: str | None, device: torch.device) -> metrics.LPIPS | Literal[False]:
    """The default one is not worth stopping for: without it, there are still the scores in pixels."""
    try:
        return metrics.LPIPS(weights or metrics.VGG16).to(device)
    except (ImportError, OSError) as error:
        if weights:
            raise
        report(f"Measuring smoothness in pixels alone, since {error}")
        return False


class Judge:
    """Make it before `model` is trained: it keeps the starting weights, on the host, until it needs them."""

    def __init__(self, config: TrainConfig, model: Model, shown: Sequence[Any] | None, every: int) -> None:
        self.config, self.shown, self.every, self.device = config, shown, every, model.device
        self.examples: Examples | None = (
            held_out_examples(config, model, HELD_OUT) if config.held_out else None
        )
        self.baseline: dict[str, Score] | None = None
        self._start = None
        if not config.starts_anew:
            unet = copy.deepcopy(model.unet, sharing_weights(model.unet))
            if not config.lora_rank:  # under which they do not change
                for weight in unet.parameters():
                    weight.data = weight.data.to("cpu", copy=True)
            self._start = dataclasses.replace(model, unet=unet)
        if config.lpips_weights:
            _ = self.lpips  # so that a wrong file stops the run now

    @cached_property
    def lpips(self) -> metrics.LPIPS | Literal[False]:
        return perceptual_network(self.config.lpips_weights, self.device)

    def scores(self, model: Model, precision: str) -> dict[str, Score]:
        """The first call also fills `baseline`, unless the run began from new weights."""
        self.measure_baseline(precision)
        return self.measure(model, precision)

    def measure_baseline(self, precision: str) -> None:
        """Set `baseline` to the scores of the starting model, if there is one that is not yet measured."""
        if (start := self._start) is None:
            return
        try:
            start.unet.to(self.device)
            numbers = range(self.config.own_samples, self.config.own_samples + HELD_OUT)
            self.examples = self.examples or own_examples(self.config, start, numbers, self.shown)
            self.baseline, self._start = self.measure(start, precision), None
        except Exception:
            if not self.config.lora_rank:  # training continues, and needs the device memory of this copy
                start.unet.to("cpu")
            raise

    def measure(self, model: Model, precision: str) -> dict[str, Score]:
        """Return the smoothness and, if there are images, the denoising loss of `model`."""
        config, count = self.config, self.config.eval_paths
        options: metrics.Options = {"batch_size": config.batch_size, "progress": config.progress}
        seed, steps = torch_seed(config.seed, Stream.PATHS), min(STEPS, len(model.schedule.table()))
        ends = Noise(model, count, seed), Noise(model, count, seed, start=count)
        walker = told(model, config, self.shown, range(count))
        found = [
            metrics.smoothness(walker, *ends, steps, FRAMES, lpips=self.lpips, precision=precision, **options)
        ]
        if self.examples is not None:
            images, conditions, own = self.examples.data, self.examples.conditions, self.examples.own
            model = told(model, config, conditions, range(len(images)))
            loss = metrics.denoising_loss(model, images, encoded=own, **options)
            found.append(loss.noting(on="the starting model's own samples") if own else loss)
        return by_name(*found)
