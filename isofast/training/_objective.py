"""The two losses of one forward pass: denoising, and the regulariser."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofast.diffusion import Inputs, Model
from isofast.loss import IsometryLoss, PathLengthLoss, StepVariationLoss
from isofast.regularizer import CLEAN, Regularizer, clean_window
from isofast.schedules import Schedule, schedule_of
from isofast.training._config import ALL, CLEAN_LIFT, TrainConfig

# Which samples of a pass are regularised: a range of them, or with None those that the loss draws.
Span = tuple[int, int] | None


class Samples(NamedTuple):
    """Those of one forward pass or, with a further axis in front, of one step."""

    clean: Tensor
    noise: Tensor
    rows: Tensor  # of the schedule's table
    inputs: Inputs
    shared: Tensor | None  # the row at which the regulariser noises its samples anew

    def of_pass(self, i: int) -> "Samples":
        inputs = {name: value[i] for name, value in self.inputs.items()}
        return Samples(
            self.clean[i],
            self.noise[i],
            self.rows[i],
            inputs,
            None if self.shared is None else self.shared[i],
        )


def get_training_schedule(config: TrainConfig, model: Model) -> Schedule:
    """Behavior version 1 trains without a flow's dynamic shift, which needs the model's latent shape."""
    return schedule_of(model.scheduler) if config.is_legacy else model.schedule


def regularized_rows(config: TrainConfig, schedule: Schedule) -> range:
    """The rows of the schedule's table that lie in the regulariser's window."""
    gamma = config.gamma if config.has_gamma or config.regularizer != "step-variation" else 0
    by_default = clean_window(schedule) if config.on_clean and not config.has_gamma else (gamma, 1)
    low, high = config.window or by_default
    rows = range(schedule.rows_below(low), schedule.rows_below(high))
    if config.window and not rows:
        raise ValueError(f"the window from {low:g} to {high:g} holds none of the model's timesteps")
    return rows


class Objective:
    """With a `teacher`, the target is that network's prediction, and not what was drawn."""

    def __init__(self, model: Model, config: TrainConfig, teacher: nn.Module | None) -> None:
        self.model, self.config, self.teacher = model, config, teacher
        self.schedule, self.network = get_training_schedule(config, model), model.network
        self.times = self.schedule.table().to(model.device)
        self.schedule.mix(self.times)  # brings its own table to the device, which a step may not
        self.window = regularized_rows(config, self.schedule)
        # Where `max_samples` cannot bind, the counts are known on the host, and the pass is shared.
        most = math.ceil(config.batch_size * len(self.window) / len(self.times))
        self.draws = isinstance(config.max_samples, int) and config.max_samples < most

    def regularizer(self, unet: nn.Module, group: Any, compile: bool) -> Any:
        config = self.config
        if config.regularizer == "none" or config.lambda_iso == 0 or not self.window:
            return None
        options: dict[str, Any] = {
            "scheduler": self.model.scheduler,
            "num_probes": config.num_probes,
            "process_group": group,
            "max_samples": None
            if config.max_samples == ALL or config.shares_timestep
            else config.max_samples,
            "compile": compile,
            "cuda_graph": False,  # whole steps are captured, and an exact resume must not depend on a timing
        }
        loss: Regularizer
        if config.regularizer == "step-variation":
            loss = StepVariationLoss(unet, **options)
        elif config.regularizer == "path-length":
            loss = PathLengthLoss(unet, features=self._features(), **options)
        else:
            lift = (CLEAN_LIFT if config.on_clean else 1) if config.lift is None else config.lift
            loss = IsometryLoss(unet, metric=config.metric, features=self._features(), lift=lift, **options)
        loss.checks_units = False  # these timesteps are the scheduler's own
        return loss.to(self.model.device)

    def _features(self) -> Any:
        name, usual = self.config.features, self.model.feature_choice
        if name is None or name == CLEAN:
            return name or usual
        has_two_streams = isinstance(usual, tuple) and name.rpartition(".")[0].endswith("transformer_blocks")
        return (name, 1) if has_two_streams else name

    def spans(self, rows: Tensor) -> list[tuple[int, int]]:
        """The active samples of each pass, whose rows fall."""
        ends = (rows[..., None] >= torch.tensor([self.window.stop, self.window.start])).sum(1)
        return [(start, stop) for start, stop in ends.tolist()]

    def losses(
        self, unet: nn.Module, regularizer: Any, samples: Samples, span: Span, generator: torch.Generator
    ) -> tuple[Tensor, Tensor | None]:
        clean, noise, rows, inputs, shared = samples
        t = self.times[rows]
        mix = self.schedule.mix(t)
        x, target = mix.diffuse(clean, noise)
        if self.teacher is not None:
            with torch.no_grad():
                target = self.network.predict(self.teacher, x, t, inputs).float()
        args, kwargs = self.network.arguments(x, t, inputs)
        if regularizer is None or shared is not None:
            output = unet(*args, **kwargs)
            penalty = None if regularizer is None else self._at_one_timestep(regularizer, samples, generator)
        else:
            places = rows if span is None else torch.arange(len(x))
            start, stop = span or (self.window.start, self.window.stop)
            active = (places >= start) & (places < stop)
            output, penalty = regularizer.with_output(*args, **kwargs, active=active, generator=generator)
        prediction = self.network.prediction(output, x).float()
        if self.teacher is None:
            return F.mse_loss(prediction, target), penalty
        return ((prediction - target).square().flatten(1).mean(1) * mix.weight()).mean(), penalty

    def _at_one_timestep(self, regularizer: Any, samples: Samples, generator: torch.Generator) -> Tensor:
        """Pooled at one timestep, the ratio sees where the Jacobian is larger than at the other samples."""
        assert samples.shared is not None
        some = slice(None if self.config.max_samples == ALL else self.config.max_samples)
        clean, inputs = samples.clean[some], {name: value[some] for name, value in samples.inputs.items()}
        t = self.times[samples.shared.expand(len(clean))]
        x = self.schedule.mix(t).diffuse(clean, samples.noise[some])[0]
        args, kwargs = self.network.arguments(x, t, inputs)
        return regularizer(*args, **kwargs, active=torch.ones(len(x), dtype=torch.bool), generator=generator)
