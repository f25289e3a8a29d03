"""`sample`, `invert`, `interpolate` and `edit` as a user runs them, and the pictures that they draw."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import isofast
from isofast import pictures
from isofast.cli import main
from isofast.diffusion import Latents, noise
from isofast.images import read_image
from tests.models import FAMILIES, small_model, write_ddpm, write_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with an invertible model, `m`, and two photographs."""
    monkeypatch.chdir(tmp_path)
    model = small_model()
    model.unet.conv_out.weight.data *= 0.02
    model.save("m")
    for name in "ab":
        pictures.to_pil(torch.rand(3, 8, 8) * 2 - 1).save(f"{name}.png")
    return tmp_path


def run(line):
    return main(shlex.split(line))


def shows(picture, image):
    """How many tiles of a picture are the 8 by 8 `image`, enlarged twelve times, to within two levels."""
    pixels, wanted = np.asarray(Image.open(picture), int), np.asarray(Image.open(image), int)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (85, 85, 3))[:, :, 0, ::12, ::12]
    corners = np.abs(windows[:, :, 0, 0] - wanted[0, 0]).max(-1) <= 2
    return (np.abs(windows[corners] - wanted).max((1, 2, 3)) <= 2).sum() // 144


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_command_runs_on_every_family(folder, family):
    path, options = write_model(family, folder)
    model = f"--model {path} --steps 2" + "".join(f" --{k.replace('_', '-')} {v}" for k, v in options.items())
    assert run(f"sample --count 2 {model}") == 0
    assert run(f"invert a.png b.png {model}") == 0
    assert run(f"interpolate --latents latents.safetensors --frames 2 {model}") == 0
    assert run(f"edit --image a.png --frames 2 {model}") == 0
    for name in ("samples", "latents-reconstruction", "interpolation", "edit"):
        assert np.asarray(Image.open(f"{name}.png")).std() > 10


def test_samples_are_numbered_as_in_python():
    assert (
        run("sample --model m --steps 3 --seed 4 --eta 1 --start 1 --count 3 --batch-size 2 --output out")
        == 0
    )
    assert run("sample --model m --steps 3 --seed 4 --eta 1 --count 9") == 0
    model = isofast.load("m")
    images = isofast.sample(model, noise(model, 4, 4), 3, eta=1, seed=4).cpu()
    for number in (1, 2, 3):
        assert (read_image(f"out/{number:06d}.png", (8, 8)) - images[number]).abs().max() < 0.005
        assert shows("samples.png", f"out/{number:06d}.png") == 1


@pytest.mark.slow
def test_saved_latents_are_undone_with_no_further_flags(capsys):
    assert run("invert a.png b.png --model m --steps 7 --depth 3 --refine 4 --output z.safetensors") == 0
    report = capsys.readouterr().out.splitlines()
    assert report[2].endswith("b.png") and float(report[2].split()[1]) < 1e-6
    assert Latents.load("z.safetensors").sampling == {"steps": 7, "depth": 3, "clip": False}
    assert shows("z-reconstruction.png", "b.png") == 2

    assert run("sample --model m --latents z.safetensors") == 0
    assert run("interpolate --model m m --method slerp lerp --latents z.safetensors --frames 3") == 0
    assert run("edit --model m --latents z.safetensors --index 1 --frames 3 --directions 0 1") == 0
    assert [shows(f"{name}.png", "b.png") for name in ("samples", "interpolation", "edit")] == [1, 4, 1]
    assert shows("interpolation.png", "a.png") == 4


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_an_animation_goes_there_and_back(suffix):
    assert run(f"interpolate --model m --seeds 3 5 --steps 2 --frames 4 --output walk.{suffix}") == 0
    assert Image.open(f"walk.{suffix}").n_frames == 6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample --output a.png", "a.png exists"),
        ("invert a.png --output z.safetensors", "z.safetensors exists"),
        ("edit --image a.png --output a.png --overwrite", "one of the inputs"),
        ("interpolate --images a.png b.png --output b.png --overwrite", "one of the inputs"),
        ("invert a.png --output a.png --overwrite", "must end in .safetensors"),
        ("invert absent.png", "absent.png"),
        ("invert a.png --depth 21", "depth"),
        ("sample --latents a.png", "cannot read latents from a.png"),
        ("sample --latents z.safetensors --steps 6", "inverted in 5 steps"),
        ("sample --latents z.safetensors --count 2", "only latents 0 to 0"),
        ("sample --count 100000", "at most 1024"),
        (f"sample --count {10**30} --output folder", "--count must be at most"),
        (f"sample --batch-size {10**6}", "--batch-size must be at most"),
        ("sample --output a.png/b.png", "cannot write a.png/b.png"),
        ("sample --image-size 100000", "image_size must be between"),
        ("invert a.png --refine 100000", "refine must be between"),
        (f"edit --seed {10**30}", "--seed must be at most"),
        ("sample --head-width 32", "only for guided-diffusion"),
        ("interpolate --latents z.safetensors", "no latent 1"),
        ("interpolate --refine 2", "only to photographs"),
        ("interpolate --model large --steps 1 --frames 2", "cannot share latents"),
        ("edit --directions 0 1 2", "one or two"),
    ],
)
def test_refusals_name_the_cause_and_change_no_file(folder, capsys, line, message):
    Latents(torch.ones(1, 3, 8, 8), 5).save("z.safetensors")
    write_ddpm(folder / "large", sample_size=16)
    before = {file: file.read_bytes() for file in folder.glob("*.*")}
    assert run(f"{line} --model m") == 1
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.glob("*.*")} == before


COMMANDS = {
    "sample": "samples.png",
    "sample --count 2 --output out": "out/000001.png",
    "invert a.png": "latents.safetensors",
    "invert b.png": "latents-reconstruction.png",
    "interpolate --frames 2": "interpolation.png",
    "interpolate --frames 2 --output walk.gif": "walk.gif",
    "edit --frames 2": "edit.png",
    "eval --metrics mrtl=2 --points 3": "isofast-eval/results.md",
}


@pytest.mark.parametrize(("line", "name"), COMMANDS.items())
def test_a_file_that_appears_meanwhile_is_not_replaced(folder, monkeypatch, capsys, line, name):
    load, file = isofast.diffusion.load, folder / name

    def load_slowly(*args, **kwargs):
        file.parent.mkdir(exist_ok=True)
        file.write_text("another job's")
        return load(*args, **kwargs)

    monkeypatch.setattr(isofast.diffusion, "load", load_slowly)
    assert run(f"{line} --model m --steps 1") == 1
    assert f"{name} appeared meanwhile" in capsys.readouterr().err
    assert (
        file.read_text() == "another job's" and next(file.parent.glob(f"kept-*/{file.name}")).stat().st_size
    )


def test_a_full_disk_leaves_the_old_picture(folder, monkeypatch, capsys):
    def fill_the_disk(_picture, file):
        file.write_bytes(b"half")
        raise OSError("no space")

    before = (folder / "a.png").read_bytes()
    monkeypatch.setattr(Image.Image, "save", fill_the_disk)
    assert run("sample --model m --steps 1 --count 1 --output a.png --overwrite") == 1
    assert (
        "cannot write a.png: no space" in capsys.readouterr().err
        and (folder / "a.png").read_bytes() == before
    )


def test_a_lack_of_memory_is_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(isofast.diffusion, "noise", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run("sample --model m") == 1
    assert "not enough memory: lower --batch-size" in capsys.readouterr().err


def test_overwrite_replaces_a_picture():
    assert run("sample --model m --steps 1 --count 1 --output a.png --overwrite") == 0
    assert Image.open("a.png").height > 96


def test_a_grid_takes_grey_images_ragged_rows_and_any_label():
    rows = [torch.zeros(2, 1, 24, 48), -torch.ones(1, 3, 24, 48)]
    picture = pictures.grid(rows, ["λ = $1\n<b>", "x" * 5000], ["a" * 99, ""], "t" * 5000)
    colours = {colour: count for count, colour in picture.getcolors()}
    assert colours[128, 128, 128] >= 2 * 48 * 96 and colours[0, 0, 0] >= 48 * 96
    assert picture.width < 700
    with pytest.raises(ValueError, match="one label for each"):
        pictures.grid(rows, ["only one"])
