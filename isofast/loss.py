"""The paper's isometry loss, and the two penalties that it is compared with.

Each says what to measure on one sample and how to combine the sums. `Regularizer` runs the user's model.
"""

from typing import Any

import torch
from torch import Tensor, nn

from isofast.defaults import Default
from isofast.ops.pairs import sphere
from isofast.patching import FeatureChoice
from isofast.regularizer import CLEAN, FeatureJacobian, Regularizer, Window

_GAMMA, _ALL_LEVELS = Default(0.5), Default(0)


class IsometryLoss(Regularizer):
    """E[Tr R²] / E[Tr R]² over the active samples, times their share of the batch.

    R = JᵀJ G⁻¹ is the distortion of the map from a sample to its features, on the sphere through the sample.

    Args:
        model: Any module, bare or wrapped by DDP, accelerate, peft or `torch.compile`. It is not owned.
        gamma: A sample is active when its noise level, from 0 to 1, is at least this. Without a scheduler
            the level is its zero-based timestep over `num_train_timesteps`.
        num_train_timesteps: By default 1,000, and refused if the timesteps that come suggest otherwise.
        metric: "sphere" is the paper's, "chart" its G = I ablation, and "ambient" has no sphere.
        num_probes: Hutchinson probes for each sample.
        features: The name of the submodule whose output is h, or None for the model's own. (name, index)
            chooses among several outputs. A function of the model and its arguments returns h itself.
            "clean" is the predicted clean image, which needs `scheduler` and has a default `window`.
        process_group: If given, the two means are pooled over its ranks, which must all make each call.
        cuda_graph: Whether to replay the loss and its gradient from CUDA graphs. By default it does if the
            model is all library code, its pass is bound by the host, and the memory fits.
        max_samples: Measure at most this many of the active samples, drawn uniformly.
        every: Only one in every n training calls is measured, and counts n times. The others give zero.
        compile: Trace the loss and its gradient once, and compile them with Inductor.
        scheduler: The model's diffusers scheduler, with betas, for flow matching or for EDM. It gives each
            timestep, whole or not, its noise level.
        window: In place of `gamma`, the levels (low, high) between which a sample is active.
        sigmas: Whether the model takes the scheduler's sigmas and not its timesteps. By default it does
            if it is a Flux transformer, or calls that argument `sigma` or `sigmas`.
        lift: The share of the gradient that goes through the denominator, which lifts the small singular
            values. 1 is the ratio's own gradient. At 0, E[Tr R] counts as a constant, and the loss only
            lowers the large ones.
    """

    def __init__(
        self,
        model: nn.Module,
        gamma: float = _GAMMA,
        num_train_timesteps: int | None = None,
        metric: str = "sphere",
        num_probes: int = 1,
        features: FeatureChoice = "mid_block",
        process_group: Any = None,
        cuda_graph: bool | None = None,
        *,
        max_samples: int | None = None,
        every: int = 1,
        compile: bool = False,
        scheduler: Any = None,
        window: Window | None = None,
        sigmas: bool | None = None,
        lift: float = 1.0,
    ) -> None:
        shared = gamma, num_train_timesteps, num_probes, features, process_group, max_samples, every, compile
        super().__init__(model, *shared, scheduler, window, sigmas, cuda_graph)
        if metric not in sphere.METRICS:
            raise ValueError(f"metric must be one of {', '.join(sphere.METRICS)}, not {metric!r}")
        if not 0 <= lift <= 1:
            raise ValueError(f"lift must lie in [0, 1], not {lift}")
        self.metric, self.lift = metric, lift

    def compute_statistics(self, x: Tensor, jacobian: FeatureJacobian, *_: Tensor) -> Tensor:
        v = jacobian.probes(self.get_probe_width(x))
        u = sphere.probe(x, v, self.metric)
        b = jacobian.jvp(u)
        c = jacobian.vjp(b)
        return sphere.traces(x, b, c, self.metric)

    def combine_means(self, means: Tensor, *_: Tensor) -> Tensor:
        trace, trace_squared = means
        trace = trace.masked_fill(trace == 0, 1)  # a constant encoder distorts nothing
        if self.lift != 1:
            trace = trace.detach().lerp(trace, self.lift)
        return trace_squared / trace / trace

    def get_probe_width(self, x: Tensor) -> int:
        return x.shape[1:].numel() - (self.metric != "ambient")

    def get_settings(self) -> Any:
        return self.metric

    def validate_samples(self, x: Tensor) -> None:
        super().validate_samples(x)
        if self.metric != "ambient" and not x.flatten(1).any(1).all():
            raise ValueError("an active sample is zero, so no sphere passes through it")

    def traces(self, x: Tensor, t: Any = None, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Estimates of Tr R and Tr R² for every sample, whatever its timestep, without a gradient."""
        trace, trace_squared = self.compute_sample_statistics(x, t, *args, **kwargs)
        return trace, trace_squared

    @property
    def last_traces(self) -> Tensor:
        """The means of Tr R and Tr R² in the last call, for logs: NaN if no sample was active."""
        return self.last_means


class PathLengthLoss(Regularizer):
    """StyleGAN2's penalty (‖Jᵀy‖ − a)² for Gaussian y, over the active samples, times their share.

    a is the running mean of ‖Jᵀy‖. Each call in train mode with gradients on moves it by `rate`, or by one
    over the number of calls while that is more, so that a fine-tune is not first pulled towards zero.
    It is called like `IsometryLoss`, and its probes have the size of the features.
    """

    uses_jvp = False
    running_mean: Tensor
    updates: Tensor

    def __init__(
        self,
        model: nn.Module,
        gamma: float = _GAMMA,
        num_train_timesteps: int | None = None,
        num_probes: int = 1,
        features: FeatureChoice = "mid_block",
        process_group: Any = None,
        rate: float = 0.01,
        *,
        max_samples: int | None = None,
        every: int = 1,
        compile: bool = False,
        scheduler: Any = None,
        window: Window | None = None,
        sigmas: bool | None = None,
        cuda_graph: bool | None = None,
    ) -> None:
        shared = gamma, num_train_timesteps, num_probes, features, process_group, max_samples, every, compile
        super().__init__(model, *shared, scheduler, window, sigmas, cuda_graph)
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must lie in [0, 1], not {rate}")
        self.rate = rate
        device = next(model.parameters(), torch.empty(0)).device
        self.register_buffer("running_mean", torch.zeros((), dtype=torch.float32, device=device))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64, device=device))

    def compute_statistics(self, x: Tensor, jacobian: FeatureJacobian, *state: Tensor) -> Tensor:
        running_mean, _ = state
        h = jacobian.features()
        c = jacobian.vjp(jacobian.probes(h[0].numel()).view(h.shape))
        length = torch.linalg.vector_norm(
            c.flatten(1), dim=1, dtype=torch.promote_types(c.dtype, torch.float32)
        )
        length = self.rescale_length(length, jacobian)
        excess = length - running_mean.to(length)
        return torch.stack([excess, excess.square()])

    def rescale_length(self, length: Tensor, jacobian: FeatureJacobian) -> Tensor:
        return length

    def combine_means(self, means: Tensor, *state: Tensor) -> Tensor:
        (excess, square), rate = means, state[1].to(means)
        return square - rate * (2 - rate) * excess.square()  # the penalty about the mean once it has moved

    def copy_state(self) -> tuple[Tensor, ...]:
        return self.running_mean.clone(), self._get_next_rate()

    def update_state(self, means: Tensor) -> None:
        means = means.to(self.running_mean.device)
        finite = means.isfinite().all()
        self.running_mean += torch.where(finite, means[0] * self._get_next_rate(), 0)
        self.updates += finite

    def _get_next_rate(self) -> Tensor:
        return (1 / (self.updates + 1)).clamp(min=self.rate)


class StepVariationLoss(PathLengthLoss):
    """Smooth Diffusion's step-wise variation penalty (Guo et al., CVPR 2024), by default at all timesteps.

    It is the path length of the predicted clean image as a function of the noise ε, with each of the n
    entries of y scaled by σ / √n. As in their code, the running mean starts at zero and always moves by
    `rate`. Other arguments are those of `PathLengthLoss`.
    """

    def __init__(self, model: nn.Module, scheduler: Any, gamma: float = _ALL_LEVELS, **options: Any) -> None:
        if options.get("window") is None:
            gamma = float(gamma)  # so that the clean image's own default window does not apply
        super().__init__(model, gamma, features=CLEAN, scheduler=scheduler, **options)

    def rescale_length(self, length: Tensor, jacobian: FeatureJacobian) -> Tensor:
        return length * jacobian.mix.sigma.square() / jacobian.point[0].numel() ** 0.5  # ∂x/∂ε is the other σ

    def _get_next_rate(self) -> Tensor:
        return torch.full_like(self.running_mean, self.rate)
