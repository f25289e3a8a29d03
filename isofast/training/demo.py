"""The demo: smooth a model's interpolations with no data, beside a control with no regulariser."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from isofast import metrics
from isofast.diffusion import Model, interpolate, noise
from isofast.io import pictures
from isofast.io.files import Writer
from isofast.metrics import report
from isofast.training._config import OWN, TrainConfig
from isofast.training._examples import own_examples, showcase, told
from isofast.training._judge import perceptual_network
from isofast.training._loop import train

MODEL = "google/ddpm-cifar10-32"
RECIPE = TrainConfig(
    data=OWN,
    own_samples=16,
    features="clean",
    steps=40,
    lambda_iso=0.03,
    batch_size=2,
    lr=5e-5,
    beta1=0.9,
    ema=0,
    ratio_every=0,
)
LONGER = "--data self --features clean --steps 2000"
PAIRS, SHOWN, FRAMES, STEPS = 6, 3, 9, 8
CHOICE = f"the {SHOWN} of {PAIRS} random pairs on which the base model jumps most"


@torch.no_grad()
def demo(
    model: Model, folder: Path, config: TrainConfig = RECIPE, lpips_weights: str | None = None
) -> report.Results:
    """Returns the scores of the base model, the control and the tuned one, which is saved in `folder`."""
    if model.takes == "prompt":
        raise ValueError(
            f"the demo has no prompts: use `isofast train --data {OWN} --prompts` for a text model"
        )
    lpips, writer = perceptual_network(lpips_weights, model.device), Writer(overwrite=False)
    # What `--data self` does, but drawn once for both runs.
    labels, numbers = showcase(config, model), range(config.own_samples)
    latents, model = own_examples(config, model, numbers, labels).data, told(model, config, labels, numbers)
    images = torch.cat([model.decode(part.to(model.device)).clamp(-1, 1).cpu() for part in latents.split(4)])
    shared = dataclasses.replace(config, data=None, target="frozen", flip=False)
    if model.labels and not model.can_be_guided:  # a class that was not drawn must not become the null label
        shared = dataclasses.replace(shared, condition_dropout=0)
    tuned = train(shared, model=model, data=images)
    with writer.folder(folder) as staging:
        tuned.save(staging / "model")
    control = train(dataclasses.replace(shared, regularizer="none"), model=model, data=images)

    start, end = noise(model, 2 * PAIRS, config.seed).chunk(2)  # training draws from other streams
    paths = {
        name: interpolate(version, start, end, FRAMES, steps=STEPS, progress=config.progress)
        for name, version in {"base": model, "no regulariser": control, "isofast": tuned}.items()
    }
    scores = {name: metrics.frame_smoothness(frames, lpips) for name, frames in paths.items()}
    results = {name: report.by_name(score) for name, score in scores.items()}
    shown = scores["base"].samples.topk(SHOWN).indices
    with writer.folder(folder) as staging:
        report.save(results, staging, training=config.stored(), pairs=shown.tolist())
        _draw({name: frames[shown] for name, frames in paths.items()}, staging)
    return results


def _draw(paths: dict[str, Tensor], folder: Path) -> None:
    frames = torch.stack(list(paths.values()), dim=1)  # (pairs, models, frames, …)
    rows = [*paths] * len(frames)
    picture = pictures.grid(frames.flatten(0, 1), rows, title=f"Slerps between {CHOICE}", block=len(paths))
    picture.save(folder / "interpolation.png")
    stills = [pictures.grid(frames[:, :, i].transpose(0, 1), [*paths]) for i in range(frames.shape[2])]
    pictures.save_animation(stills, folder / "interpolation.gif", fps=5)
