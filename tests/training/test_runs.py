"""A run's folder and checkpoints open as the right weights, and resume only as the same run."""

import json
import os
import shutil
import signal
import sys

import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline
from safetensors.torch import load_file, save_file

import isofast
from isofast.cli import main
from isofast.diffusion import Model
from isofast.io import runs
from isofast.io.runs import checkpoints
from isofast.training import train
from isofast.training._monitor import Monitor
from isofast.training._step import Trainer
from tests.models import ADM, edit_json, small_autoencoder, small_model, write_adm, write_model
from tests.support import relative_error, small_unet
from tests.training.support import IMAGES, command, config, in_processes, latest, saved_steps, weights

pytestmark = pytest.mark.slow

PLAIN = {"steps": 1, "regularizer": "none"}


def resume(run, *flags):
    return main(["train", "--resume", "--output", str(run), *flags])


def images(model):
    return isofast.sample(model, torch.ones(1, 3, 8, 8), 2)


def assert_opens_as(path, model):
    assert relative_error(images(isofast.load(path, "cpu")), images(model)) < 1e-4


def interrupt_at(step, monkeypatch):
    original = Trainer.step

    def interrupted(trainer, index, *args):
        if index + 1 == step:
            signal.raise_signal(signal.SIGINT)
        return original(trainer, index, *args)

    monkeypatch.setattr(Trainer, "step", interrupted)


def as_release_0_1_0(run, **options):
    """Take out of a run all that came later. `options` are those that its user would have left unset."""
    record = json.loads((run / runs.RUN_CONFIG).read_text())
    first = {
        name: value for name, value in (record["options"] | options).items() if name not in runs.PREDATING
    }
    facts = {name: record[name] for name in ("dataset", "processes", "precision")}
    (run / runs.RUN_CONFIG).write_text(json.dumps({"options": first, "isofast": "0.1.0"} | facts))
    for path in checkpoints(run):
        header = runs.read_header(path)
        settings = {name: value for name, value in (first | facts).items() if name in header.settings}
        tensors = {
            name: t.clone() for name, t in load_file(path).items() if not name.startswith("autoencoder.")
        }
        save_file(tensors, path, {"format": "1", "step": str(header.step), "settings": json.dumps(settings)})


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("family", ["ddpm", "kl", "adm"])
def test_a_checkpoint_opens_on_its_own(files, tmp_path, family, early):
    files["model"], options = write_model(family, tmp_path / "base" if family != "adm" else tmp_path)
    trained = train(config(**files, **PLAIN, **options, prediction_type="v_prediction"))
    if early:
        as_release_0_1_0(files["output"])
        assert_opens_as(files["output"], trained)
    else:
        files["model"].rename(tmp_path / "gone")
    assert_opens_as(shutil.copy(checkpoints(files["output"])[0], tmp_path / "best.safetensors"), trained)


def test_a_run_opens_as_its_latest_state(files, tmp_path, monkeypatch):
    run = files["output"]
    first = train(config(**files, **PLAIN))
    interrupt_at(3, monkeypatch)
    assert resume(run, "--steps=9") == 130
    for _ in range(2):
        for path in (run, run / "checkpoints"):
            opened = isofast.load(path, "cpu").unet.state_dict()
            assert all(torch.equal(value, latest(run)[f"ema.{name}"]) for name, value in opened.items())
        assert_opens_as(checkpoints(run)[0], first)
        as_release_0_1_0(run)
    assert main(["sample", f"--model={run}", "--count=1", "--steps=1", f"--output={tmp_path}/a.png"]) == 0


@pytest.mark.parametrize("early", [False, True])
def test_damage_anywhere_in_a_checkpoint_is_found(files, capsys, early):
    run = files["output"]
    assert command(**files, **PLAIN) == 0
    if early:
        as_release_0_1_0(run)
    (path,) = checkpoints(run)
    whole = path.read_bytes()
    spoilt = [
        whole[:n].ljust(len(whole), b"\0") for n in (0, len(whole) // 3, len(whole) * 3 // 4, len(whole) - 64)
    ]
    if not early:
        spoilt += [
            whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:],
            whole.replace(b'"step":"1"', b'"step":"0"'),
        ]
    for content in spoilt:
        path.write_bytes(content)
        assert resume(run, "--steps=2") == 1
        assert f"{path} is damaged" in capsys.readouterr().err
        with pytest.raises(OSError, match="is damaged"):
            isofast.load(path)


def test_resuming_refuses_another_model_or_other_images(files, tmp_path, capsys):
    def refused(message, *flags):
        assert resume(files["output"], "--steps=2", *flags) == 1
        assert message in capsys.readouterr().err

    assert command(**files, **PLAIN) == 0
    base = isofast.load(files["model"], "cpu")
    edit_json(files["model"] / "unet/config.json", act_fn="relu")
    refused("unet's act_fn from silu to relu")
    base.with_schedule("v_prediction", None).save(files["model"])
    refused("scheduler's prediction_type from epsilon to v_prediction")
    Model(small_unet(add_attention=False, dropout=0.1), base.scheduler).save(files["model"])
    refused("another architecture", "--allow-changes")
    base.unet.conv_in.bias.data += 1
    base.save(files["model"])
    refused("base model's checksum")
    shutil.copy(files["data"] / "0.png", files["data"] / "1.png")
    refused("images' checksum")


@pytest.mark.parametrize("other", ["checkpoints/last.ckpt", "unet/config.json", "logs/a"])
@pytest.mark.parametrize("record", ['{"my": 1}', '{"options": {}}', "["])
def test_another_tools_folder_is_left_alone(files, capsys, other, record):
    run = files["output"]
    (run / other).parent.mkdir(parents=True)
    (run / other).write_text("mine"), (run / runs.RUN_CONFIG).write_text(record)
    assert command(**files) == command(**files, resume=True) == resume(run) == 1
    assert capsys.readouterr().err.count("holds no run") == 3
    assert len(list(run.iterdir())) == 2 and (run / runs.RUN_CONFIG).read_text() == record


def train_into_a_closed_pipe(options):
    reading, writing = os.pipe()
    os.close(reading), os.dup2(writing, sys.stderr.fileno())
    interrupt_at(2, pytest.MonkeyPatch())
    return command(**options)


def test_ctrl_c_saves_although_the_pipe_is_gone(files):
    assert in_processes((train_into_a_closed_pipe, files | PLAIN | {"steps": 9})) == [130]
    assert saved_steps(files["output"]) == [2]


def test_a_failure_of_the_logs_saves_the_run(files, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError("no space for logs")

    monkeypatch.setattr(Monitor, "_log", full_disk)
    assert command(**files, **PLAIN | {"steps": 9, "log_every": 2}) == 1
    assert saved_steps(files["output"]) == [2] and "no space for logs" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", ["inject_adapter_in_model", "get_peft_model"])
def test_a_lora_run_opens_with_its_adapters_merged(tmp_path, wrap):
    peft = pytest.importorskip("peft")
    how = {"r": 2, "lora_alpha": 6, "init_lora_weights": False, "modules_to_save": ["conv_in"]}
    lora = peft.LoraConfig(target_modules=["to_q", "to_v", "conv1"], **how)
    unet = getattr(peft, wrap)(model=small_unet(), peft_config=lora)
    trained = train(config(**PLAIN, output=tmp_path), model=Model(unet, DDIMScheduler()), data=IMAGES)
    assert relative_error(images(trained), images(small_model())) > 0.01
    for path in (tmp_path, checkpoints(tmp_path)[0]):
        assert_opens_as(path, trained)
    assert (
        relative_error(
            DiffusionPipeline.from_pretrained(tmp_path).unet.parameters(), weights(isofast.load(tmp_path))
        )
        == 0
    )


def test_a_unet_that_could_not_be_saved_is_refused_before_training(tmp_path):
    model = small_model()
    model.unet.conv_in = torch.nn.Sequential(model.unet.conv_in)
    with pytest.raises(ValueError, match="cannot be saved"):
        train(config(output=tmp_path), model=model, data=IMAGES)
    assert not list(tmp_path.iterdir())


def test_a_run_resumes_as_it_began_whatever_a_later_options_default(files, monkeypatch):
    run = files["output"]
    train(config(**files, **PLAIN, resize="bilinear"))
    as_release_0_1_0(run)
    shutil.copy(files["data"] / "0.png", files["data"] / "passed over then.HEIC")
    monkeypatch.setitem(runs.PREDATING, "resize", "bilinear")
    for steps in (2, 3):
        train(config(**files, **PLAIN | {"steps": steps}, resume=True))
    assert resume(run, "--steps=4") == 0
    assert runs.read_header(checkpoints(run)[-1]).settings["resize"] == "bilinear"


def test_an_adm_run_of_release_0_1_0_keeps_the_settings_assumed_then(files, tmp_path):
    files["model"] = write_adm(tmp_path / "adm.pt", head_width=64)
    assert command(**files, **PLAIN, **ADM) == 0
    as_release_0_1_0(files["output"], head_width=None, noise_schedule=None, attention_order=None)
    assert resume(files["output"], "--steps=2") == 0
    train(config(**files, **PLAIN | {"steps": 3}, image_size=8, resume=True))
    assert ADM.items() <= runs.read_header(checkpoints(files["output"])[-1]).settings.items()


def test_an_ldm_of_release_0_1_0_keeps_its_scale_of_one(tmp_path):
    def run(steps, *scale):
        model = Model(small_unet(), DDIMScheduler(), small_autoencoder("kl"), *scale)
        options = config(**PLAIN | {"steps": steps}, output=tmp_path, resume=True)
        return train(options, model=model, data=IMAGES.repeat(1, 1, 2, 2))

    run(1, 1.0)
    as_release_0_1_0(tmp_path)
    assert run(2).latent_scale == run(3).latent_scale == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 10**12),
        ("accumulation", 10**12),
        ("num_probes", 10**12),
        ("lr", 1e300),
        ("seed", 10**400),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_absurd_option_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be between"):
        config(**{name: value})


@pytest.mark.parametrize(
    ("unet", "options", "message"),
    [
        ({}, {"batch_size": 2**16, "accumulation": 4096}, "a step's images would take"),
        ({}, {"steps": None, "epochs": 10**9 - 1}, "epochs are .* steps, over the limit"),
        ({"layers_per_block": 10**9}, {}, "layers_per_block takes"),
        ({"block_out_channels": [8192, 8192]}, {}, "parameters, over the limit"),
        ({"act_fn": None}, {}, "act_fn must not be null"),
    ],
)
def test_an_absurd_run_is_refused(tmp_path, unet, options, message):
    (tmp_path / "unet.json").write_text(json.dumps({**small_unet().config, **unet}))
    with pytest.raises(ValueError, match=message):
        train(config(model=tmp_path / "unet.json", **options), data=IMAGES)


def test_a_run_of_release_0_1_0_leaves_all_samples_only_when_told(files, capsys):
    run = files["output"]
    train(config(**files, **PLAIN))
    as_release_0_1_0(run)
    assert resume(run, "--steps=2", "--max-samples=2") == 1
    assert "max_samples from all to 2" in capsys.readouterr().err
    train(isofast.TrainConfig(**files, **PLAIN | {"steps": 2}, batch_size=2, resume=True, allow_changes=True))
    assert runs.latest_header(run).settings["max_samples"] == "all"
