"""The work of `isofast eval`: check everything, then score each metric on every model, saving as it goes."""

import argparse
import functools
import json
import os
import runpy
import sys
from typing import Any

import torch
import torch.distributed as dist

from isofast import __version__, metrics
from isofast.cli._eval_images import HeldOut, OwnSamples, for_sampling
from isofast.cli._eval_pairing import check_pair
from isofast.cli._options import load_model
from isofast.diffusion import Model, timesteps, usable_device
from isofast.io.attributes import read_attributes
from isofast.io.files import Writer, expand
from isofast.launcher import join_processes
from isofast.metrics import Noise, Options, Score, checks, report

STATISTICS = "statistics.npz"
FILES = ("results.json", "results.md", "mrtl.png", "ratio.png")
VERDICT_METRICS = ("frames", "smoothness", "denoising", "ppl", "fid")


def _check_flags(args: argparse.Namespace, counts: dict[str, int]) -> None:
    checks.check_points(args.points)
    for name, count in counts.items():
        checks.at_least(3 if name == "fid" else 2, **{f"the count for {name}": count})
    if "ppl" in counts:
        checks.check_method(args.ppl_method, args.precision)
    if len(set(names := args.model or args.frames)) < len(names):
        raise ValueError(f"{'--model' if args.model else '--frames'} has the same name twice")
    computes_statistics = "fid" in counts and not args.statistics
    for name in (*FILES, STATISTICS) if computes_statistics else FILES:
        Writer(args.overwrite).check(args.output / name, "choose another --output, or pass --overwrite")


class Evaluation:
    """The models, data and networks of one run. Building it finds every fault that can be found quickly."""

    def __init__(self, args: argparse.Namespace, counts: dict[str, int]) -> None:
        _check_flags(args, counts)
        self.state = state = join_processes(cpu=args.device == "cpu" and "WORLD_SIZE" in os.environ)
        if state.num_processes > 1:
            if args.device not in (None, "cpu"):
                raise ValueError("leave out --device: the launcher gives each process its own")
            args.device = str(state.device)
        self.args, self.counts, self.is_main = args, counts, state.is_main_process
        self.folder, self.writer = args.output, Writer(args.overwrite)
        group = dist.group.WORLD if state.num_processes > 1 else None
        self.options: Options = {"batch_size": args.batch_size, "process_group": group, "progress": True}
        self.results: report.Results = {name: {} for name in args.model or args.frames}
        self.failures: dict[str, str] = {}
        required_metrics = set(counts or ["frames"]).intersection(VERDICT_METRICS)
        self._missing_metrics = {name: set(required_metrics) for name in self.results}
        with state.local_main_process_first():  # one download for each machine
            self._open_frames() if args.frames else self._open_models()

    @property
    def incomplete(self) -> list[str]:
        """The models for which a requested metric in `VERDICT_METRICS` has failed or not yet run."""
        return [name for name, missing in self._missing_metrics.items() if missing]

    def run(self) -> None:
        """Fill `results` and `failures`."""
        for metric in self.counts or ["frames"]:
            for name, scores in self.results.items():
                try:
                    scores |= report.by_name(self.score(metric, name))
                    self._missing_metrics[name].discard(metric)
                except Exception as error:
                    if self.state.num_processes > 1:  # the other ranks would wait for this one for ever
                        raise
                    self.failures[f"{metric} of {name}"] = str(error)
                    print(f"isofast eval: {metric} of {name} failed: {error}", file=sys.stderr)
                if self.is_main and any(self.results.values()):
                    self.save()

    def _open_frames(self) -> None:
        args = self.args
        self.size = args.frame_size and tuple(args.frame_size)
        opened = [checks.open_frames(folder, self.size) for folder in args.frames]
        for folder, (shape, *_) in zip(args.frames, opened, strict=True):
            checks.check_frames(shape[1], shape[2:])
            if shape != opened[0].shape:
                raise ValueError(
                    f"{folder} has paths, frames, channels, height and width of {shape}, "
                    f"but the first folder of {opened[0].shape}"
                )
        self.vgg = metrics.LPIPS(args.lpips_weights or metrics.VGG16).to(usable_device(args.device))

    def _open_models(self) -> None:
        args = self.args
        self.bare = {name: load_model(args, name) for name in args.model}
        self.first = self.bare[args.model[0]]
        for name, model in self.bare.items():
            self._check_model(name, model)
        self.held_out = HeldOut(args, self.first.image_shape) if args.data else None
        self.models = {name: for_sampling(args, model, self.held_out) for name, model in self.bare.items()}
        if "mcn" in self.counts:
            for model in self.models.values():
                checks.check_spectrum(model, args.pool, args.timestep)
        if most := max(self.counts.get(metric, 0) for metric in ("denoising", "reconstruction")):
            if self.held_out:
                self.conditions = {name: self.held_out.conditions(m, most) for name, m in self.bare.items()}
            else:
                self.own_samples = OwnSamples(args, self.models[args.model[0]], most)
        self._open_networks(self.first.device)

    def _check_model(self, name: str, model: Model) -> None:
        check_pair(self.args, self.counts, name, model, self.first)
        if "smoothness" in self.counts:
            checks.check_frames(self.args.path_frames, model.image_shape)
        for metric in self.counts:
            timesteps(model, self.args.ppl_steps if metric == "ppl" else self.args.steps)

    def _open_networks(self, device: torch.device) -> None:
        args, counts, shape = self.args, self.counts, self.first.image_shape
        blank = torch.zeros(2, *shape, device=device)
        if self.held_out:
            self.data = self.held_out.data
        if "smoothness" in counts:
            self.vgg = metrics.LPIPS(args.lpips_weights or metrics.VGG16).to(device)
            self.vgg(blank, blank)
        if "reconstruction" in counts:
            checks.extra("torchmetrics")
        if "ppl" in counts or "reconstruction" in counts:
            self.lpips = metrics.LPIPS(args.lpips_weights).to(device)
            self.lpips(blank, blank)
        if "fid" in counts:
            self.inception = metrics.Inception(args.inception_weights).to(device)
            if args.statistics:
                self.reference = metrics.Statistics.load(args.statistics)
                self.reference.check(self.inception, blank)
        if "ls" in counts:
            checks.extra("sklearn")
            checks.check_size(counts["ls"], self.first.latent_shape, args.ls_side)
            if args.classifier:
                self.classifier = _user_classifier(args.classifier, blank)
            else:
                self.labels = (
                    read_attributes(args.attributes, self.data) if args.attributes else self.data.labels
                )
                checks.attribute_table(self.labels, len(self.data))

    def save(self) -> None:
        options = json.loads(json.dumps(vars(self.args), default=str))
        about = {"isofast": __version__, "torch": torch.__version__, "options": options}
        with self.writer.folder(self.folder) as staging:
            report.save(self.results, staging, self.failures, self.incomplete, **about)
            stale = [name for name in FILES if not (staging / name).exists()]
        if self.args.overwrite:  # an earlier run's plots would pass for these results'
            for name in stale:
                (self.folder / name).unlink(missing_ok=True)

    @functools.cached_property
    def reference(self) -> metrics.Statistics:
        reference = metrics.statistics(self.data, self.inception, **self.options)
        if self.is_main:
            with self.writer.file(self.folder / STATISTICS) as path:
                reference.save(path)
        return reference

    @functools.cached_property
    def classifier(self) -> Any:
        device = self.first.device
        net = metrics.fit_classifier(
            self.data, self.labels, seed=self.args.seed, device=device, progress=self.is_main
        )
        if self.options["process_group"]:  # GPU training is not repeatable, and ranks must agree on labels
            for weight in net.parameters():
                dist.broadcast(weight, 0)
        return net

    def score(self, metric: str, name: str) -> Score:
        if metric == "frames":
            return metrics.frame_smoothness(name, self.vgg, size=self.size, **self.options)
        if metric in ("denoising", "reconstruction"):
            return self._on_images(metric, name)
        return self._on_latents(metric, self.models[name]).noting(**_summary(self.models[name]))

    def _on_images(self, metric: str, name: str) -> Score:
        args, count, model = self.args, self.counts[metric], self.models[name]
        if self.held_out is None:
            score = metrics.denoising_loss(model, self.own_samples, seed=args.seed, **self.options)
            return score.noting(on="the first model's own samples")
        images = self.held_out.images(count)
        if own := {key: values[:count] for key, values in self.conditions[name].items()}:
            model = (self.bare[name] if metric == "denoising" else model).given(**own)
        if metric == "denoising":
            return metrics.denoising_loss(model, images, seed=args.seed, **self.options)
        return metrics.reconstruction(
            model, images, args.steps, refine=args.refine, lpips=self.lpips, **self.options
        ).noting(**_summary(model))

    def _on_latents(self, metric: str, model: Model) -> Score:
        args, count, options = self.args, self.counts[metric], self.options
        latents, ends = Noise(model, count, args.seed), Noise(model, count, args.seed, start=count)
        match metric:
            case "smoothness":
                how = {"lpips": self.vgg, "precision": args.precision}
                return metrics.smoothness(
                    model, latents, ends, args.steps, args.path_frames, **how, **options
                )
            case "ratio":
                return metrics.isometry_ratio(model, latents, args.steps, seed=args.seed, **options)
            case "mrtl":
                return metrics.mrtl(model, latents, ends, args.steps, args.points, **options)
            case "mcn":
                return metrics.mcn(model, latents, pool=args.pool, timestep=args.timestep, **options)
            case "ppl":
                how = {
                    "lpips": self.lpips,
                    "method": args.ppl_method,
                    "precision": args.precision,
                    "seed": args.seed,
                }
                return metrics.ppl(model, latents, ends, args.ppl_steps, **how, **options)
            case "ls":
                return metrics.linear_separability(
                    model,
                    latents,
                    self.classifier,
                    args.steps,
                    precision=args.precision,
                    side=args.ls_side,
                    **options,
                )
        return metrics.fid(
            model,
            latents,
            self.reference,
            args.steps,
            features=self.inception,
            precision=args.precision,
            **options,
        )


def _summary(model: Model) -> dict[str, Any]:
    """What the model was given. results.json has the flags in full."""
    asked = (model.asked or {}).items()
    return dict((f"{key}s", len(value)) if isinstance(value, list) else (key, value) for key, value in asked)


def _user_classifier(spec: str, blank: torch.Tensor) -> Any:
    path, _, name = spec.rpartition(":")
    if not expand(path).is_file():
        raise ValueError(f"--classifier must be FILE.py:NAME for a file that exists, not {spec}")
    try:
        classifier = runpy.run_path(str(expand(path))).get(name)
    except Exception as error:
        raise ValueError(f"{path} does not run: {type(error).__name__}: {error}") from error
    if not callable(classifier) or isinstance(classifier, type):
        raise ValueError(f"{path} defines no function or module instance called {name}")
    if isinstance(classifier, torch.nn.Module):
        classifier.to(blank.device)
    try:
        checks.classify(classifier, blank)
    except Exception as error:
        raise ValueError(f"{spec} fails on images of shape {tuple(blank.shape)}: {error}") from error
    return classifier
