"""The training loop."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from isofast.defaults import is_unset
from isofast.diffusion import DTYPES, Model, further_weights, write_adapter
from isofast.io import runs
from isofast.io.console import forgiving_stderr, report
from isofast.io.files import Writer, expand
from isofast.launcher import join_processes
from isofast.training._batches import Batches
from isofast.training._config import MAX_STEPS, TrainConfig
from isofast.training._examples import (
    FITTED_CONDITIONS,
    Examples,
    data_facts,
    open_examples,
    own_examples,
    showcase,
    told,
)
from isofast.training._health import broken_weights, repeated_failures
from isofast.training._judge import Judge, interval
from isofast.training._monitor import Monitor, due
from isofast.training._output import Output, check_output
from isofast.training._setup import model_facts, open_model, recompute_checksums, resolve_precision
from isofast.training._step import Trainer
from isofast.training._stop import Interruption
from isofast.training._update import learning_rate


def train(config: TrainConfig, *, model: Model | None = None, data: Any = None) -> Model:
    """Train a diffusion model, and return one with the moving average of its weights.

    `model` replaces `config.model`, and is not changed. `data` replaces `config.data`: a tensor of images, or
    a map-style data set of images or (image, label or caption) pairs, in [-1, 1]. Without `config.output`
    nothing is written. Under `accelerate launch` or `torchrun`, call this in every process.
    """
    processes = _processes()
    device, rank, world = processes.device, processes.process_index, processes.num_processes
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(forgiving_stderr())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic

        if config.output and rank == 0:
            check_output(config)  # before a long download, not after
        predated = runs.predated_options(expand(config.output)) if config.output and config.resume else {}
        config, early = config.as_begun(predated), runs.began_in_first_release(predated)
        group = dist.group.WORLD if world > 1 else None
        header = runs.latest_header(expand(config.output)) if config.output and config.resume else None
        stored_settings = header.settings if header else {}
        precision, comparable_checksums = resolve_precision(config.precision, device), {}
        with processes.local_main_process_first():
            if config.lora_rank and stored_settings.get("precision", precision) != precision:
                comparable_checksums = recompute_checksums(config, model, stored_settings)
            fit_given = header is None or FITTED_CONDITIONS in stored_settings
            model, examples = _open(config, model, data, device, early, fit_given)
        shown = showcase(config, model, examples)
        first = told(model, config, shown, range(1))  # refuses now what a sample grid would
        if examples is None:
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                examples = own_examples(config, model, range(config.own_samples), shown, group)
        per_step = config.batch_size * config.accumulation * world
        steps = config.steps or math.ceil(config.epochs * len(examples.data) / per_step)
        if steps > MAX_STEPS:
            raise ValueError(f"{config.epochs} epochs are {steps:,} steps, over the limit of {MAX_STEPS:,}")

        start, output = 0, None
        if config.output:
            facts = {"processes": world, "precision": precision}
            if examples.own:  # with other data, it changes only the sample grids
                guidance = (first.asked or {}).get("guidance")
                facts["own samples' guidance"] = guidance and float(guidance)
            facts = data_facts(examples) | model_facts(config, model, stored_settings) | facts
            output = Output(config, facts, comparable_checksums)
        batches = Batches(examples, config, model, rank, world)
        every = interval(config, per_step, steps) if rank == 0 and (config.output or config.progress) else 0
        judge = Judge(config, model, shown, every) if every else None
        trainer = Trainer(model, config, group, examples)
        if output:
            if rank == 0:
                stack.enter_context(output.claim())
            start = _resume(output, trainer, steps, world)
        if rank > 0:
            output = None
        elif output:
            output.save_config(steps)

        stop = stack.enter_context(Interruption(world > 1))
        monitor = None
        if rank == 0:
            monitor = stack.enter_context(
                Monitor(trainer, output.folder if output else None, start, steps, per_step, shown, judge)
            )
        done = _run(trainer, batches, range(start, steps), output, monitor, stop)
        if done < steps:
            assert stop.reason is not None
            if output and done:
                report(f"Saved step {done} in {output.folder}. Add --resume to continue.")
            raise stop.reason

        result = trainer.averaged()
        if output:
            _export(result, config, output.folder, Writer(overwrite=start > 0))
            output.save_config(steps, exported=True)
            output.prune()
        processes.wait_for_everyone()
        if isinstance(stop.reason, Exception):  # met at the last step, so it has stopped nothing
            report(f"The run is complete, despite this: {stop.reason}")
    return result


def _open(
    config: TrainConfig, given: Model | None, data: Any, device: torch.device, early: bool, fit_given: bool
) -> tuple[Model, Examples | None]:
    """The model, and the examples unless it is to draw them. `early` is for a run of release 0.1.0."""
    model = open_model(config, given, device)
    if (data is None) == (config.data is None):
        raise ValueError(
            "give the data once: either its name in the config, or a tensor or data set as `data=`"
        )
    if early and is_unset(model.latent_scale):
        model.latent_scale = 1.0  # which that release gave a `Model`, whatever its autoencoder stated
    ignore = runs.UNREAD_BY_FIRST_RELEASE if early else ()
    return model, None if config.on_own_samples else open_examples(config, data, model, ignore, fit_given)


def _run(
    trainer: Trainer,
    batches: Batches,
    steps: range,
    output: Output | None,
    monitor: Monitor | None,
    stop: Interruption,
) -> int:
    """Take `steps` until there is a reason to stop. Returns the number of the last one, which is saved.

    Raises FloatingPointError if the run has diverged; that state is not saved.
    """
    config = trainer.config
    done = checked = steps.start
    fault = None
    reported: set[str] = set()
    with batches.load(steps, trainer.device) as loader:
        for index, batch in zip(steps, loader, strict=False):
            if isinstance(batch, Exception):
                stop.reason = batch
            if stop.agreed() or isinstance(batch, Exception):
                break
            for message in sorted(set(batch.skipped) - reported):
                report(f"Using the next image instead: {message}")
                reported.add(message)

            if monitor:
                with stop.on_error():
                    monitor.before_step(index, batch)
            lr = learning_rate(config, index, steps.stop)
            statistics = trainer.step(index, batch, lr)
            done = index + 1

            # Every rank has the same gradients and weights, so every rank finds the same here.
            saving, logging = (due(done, n, steps.stop) for n in (config.checkpoint_every, config.log_every))
            if saving or logging:
                fault = repeated_failures(trainer, statistics, done, last=done == steps.stop)
            if saving and not fault:
                fault = _checkpoint(trainer, output, checked := done)
            if output and (saving or logging) and not fault:
                output.prune(int(trainer.update.applied))
            if monitor:
                with stop.on_error():
                    monitor.after_step(done, statistics, lr)
            if fault:
                break
    if done > checked and not fault:
        fault = _checkpoint(trainer, output, done)
        if output and not fault:
            output.prune(int(trainer.update.applied))
    if output and fault:
        fault += ". " + output.roll_back(fault, steps.start, int(trainer.update.applied))
    if monitor:
        monitor.bar.close()
    stop.agreed()  # a launcher kills the other ranks when one exits, so none leaves before the save
    if fault:
        raise FloatingPointError(fault)
    return done


def _checkpoint(trainer: Trainer, output: Output | None, done: int) -> str | None:
    """Save the state if it is healthy, and otherwise say why not."""
    if cause := broken_weights(trainer):
        return f"the run has diverged by step {done}: {cause}. Lower --lr or --lambda-iso"
    if output:
        state = trainer.state()
        if not trainer.config.lora_rank:
            state |= further_weights(trainer.model, trainer.update.average, state)
        output.save_checkpoint(done, state)
    return None


def _export(model: Model, config: TrainConfig, folder: Path, writer: Writer) -> None:
    """Only the text pipelines of diffusers load a LoRA, so any other model is also written whole."""
    if config.lora_rank:
        with writer.folder(folder) as staging:
            write_adapter(model, staging)
    if not (config.lora_rank and model.text):
        model.save(folder, writer)


def _resume(output: Output, trainer: Trainer, steps: int, world: int) -> int:
    start = output.restore(trainer.state()) if trainer.config.resume else 0
    if start > steps:
        raise ValueError(f"the run in {output.folder} is already at step {start}, past the {steps} asked for")
    if start and (cause := broken_weights(trainer)):
        raise FloatingPointError(
            f"{runs.checkpoints(output.folder)[-1]} has diverged: {cause}. "
            "Remove it to resume from the one before"
        )
    if world > 1:
        starts = [start] * world
        dist.all_gather_object(starts, start)
        if len(set(starts)) > 1:
            raise OSError(
                f"the processes see different checkpoints: {output.folder} must be shared by all nodes"
            )
    return start


def _processes() -> PartialState:
    for name in ("FSDP", "DeepSpeed"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise ValueError(f"the trainer does not support {name}: configure accelerate for plain multi-GPU")
    return join_processes()
