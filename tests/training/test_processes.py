"""Real runs of two processes on loopback."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState

from isofast.training import train
from isofast.training._batches import Batches
from isofast.training._examples import Examples
from isofast.training._objective import Samples
from isofast.training._step import Trainer
from tests.models import small_model
from tests.support import relative_error
from tests.training.support import IMAGES, assert_same_run, command, config, flags, in_processes, saved_steps

pytestmark = pytest.mark.slow

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def as_rank(rank, world, port, function, *arguments):
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world))
    os.environ.update(
        LOOPBACK | sizes, MASTER_PORT=port, RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1"
    )
    torch.set_num_threads(1)
    return function(rank, *arguments)


def launch(world, *call):
    port = free_port()
    return in_processes(*[(as_rank, rank, world, port, *call) for rank in range(world)])


def train_rank(rank, options, signal_in_step=None):
    step = Trainer.step

    def signalled(trainer, index, *args):
        if rank == 1 and index + 1 == signal_in_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, index, *args)

    Trainer.step = signalled
    return command(**options)


def test_torchrun_equals_a_run_that_one_rank_stopped_and_that_resumed(files, tmp_path):
    # At this gamma and batch, a rank is sometimes without an active sample while the other has one.
    options = files | {"steps": 8, "batch_size": 1, "accumulation": 2, "gamma": 0.45, "ratio_every": 3}
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    arguments = [f"--master-port={free_port()}", "-m", "isofast", "train"]
    arguments += flags(**options | {"output": tmp_path / "unbroken"})
    subprocess.run(
        launcher + arguments, env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"}, check=True, timeout=300
    )

    assert launch(2, train_rank, options, 3) == [1, 128 + signal.SIGTERM]
    assert saved_steps(files["output"]) == [3]
    assert command(**options, resume=True) == 1  # one process would train on other batches
    assert launch(2, train_rank, options | {"resume": True}) == [0, 0]
    assert_same_run(files["output"], tmp_path / "unbroken")


def test_three_ranks_resume_exactly(files, tmp_path):
    """With more than two terms, a sum depends on the order in which the ranks' buckets are laid out."""
    options = files | {"regularizer": "path-length", "steps": 3}
    for changes in ({"output": tmp_path / "unbroken"}, {"steps": 1}, {"resume": True}):
        assert launch(3, train_rank, options | changes) == [0, 0, 0]
    assert_same_run(files["output"], tmp_path / "unbroken")


def gradient_of_first_step(ranks, group):
    """One step on the samples of `ranks`. Each has one active sample, and one probe that is its own."""
    options = config(clip_norm=0, beta1=0)
    trainer = Trainer(small_model(), options, group)
    parts = []
    for rank in ranks:
        trainer.rank = rank
        clean, noise, t, *_ = trainer._samples(
            0, Batches(Examples(IMAGES), options, trainer.model, rank, 2)[0]
        )
        parts.append((clean, noise, t, torch.randn(1, 2, 191, generator=trainer.probes)))
    clean, noise, t, probes = (torch.stack(part, 2).flatten(1, 2) for part in zip(*parts, strict=True))
    with_output = trainer.regularizer.with_output
    trainer.regularizer.with_output = lambda x, t, active, generator: with_output(
        x, t, active=active, probes=probes
    )
    trainer._step(Samples(clean, noise, t, {}, None), ((0, len(ranks)),), due=True)
    return [value for name, value in trainer.state().items() if name.startswith("adam.exp_avg.")]


def compare_with_one_process(rank):
    PartialState(cpu=True)
    error = relative_error(
        gradient_of_first_step([rank], dist.group.WORLD), gradient_of_first_step([0, 1], None)
    )
    dist.destroy_process_group()
    assert error < 1e-5, error


def test_two_ranks_take_the_step_of_one_process_with_both_batches():
    assert launch(2, compare_with_one_process) == [0, 0]


def test_fsdp_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="FSDP"):
        train(config(), model=small_model(), data=IMAGES)
