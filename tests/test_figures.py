"""The picture commands on conditional models, and their figures: several models, text and single frames."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import isofast
from isofast import pictures
from isofast.cli import main
from isofast.diffusion import Latents, add_adapter, noise, write_adapter
from isofast.geometry import Basis
from isofast.images import read_image
from tests.models import small_model, write_ddpm
from tests.training.support import IMAGES, config


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, pipeline_folder):
    """A working folder with an unconditional model `m`, a class-conditional EDM `c`, and two photographs."""
    monkeypatch.chdir(tmp_path)
    small_model().save("m")
    Path("c").symlink_to(pipeline_folder("classes"))
    for name in "ab":
        pictures.to_pil(torch.rand(3, 8, 8) * 2 - 1).save(f"{name}.png")
    return tmp_path


@pytest.fixture
def drawn(monkeypatch):
    """The row labels, column labels, title and captions of the last picture."""
    grid, text = isofast.io.pictures.grid, {}

    def record(rows, *labels, **options):
        text.update(zip(("rows", "columns", "title"), labels, strict=True), captions=options.get("captions"))
        return grid(rows, *labels, **options)

    monkeypatch.setattr(isofast.io.pictures, "grid", record)
    return text


def run(line):
    return main(shlex.split(line))


def frames(folder):
    return torch.stack([read_image(f, Image.open(f).size) for f in sorted(Path(folder).glob("*.png"))])


def same(a, b):
    return a.shape == b.shape and (a - b.cpu()).abs().max() < 0.01


def test_samples_take_the_labels_in_turn_and_say_so(drawn):
    assert run("sample --model c --steps 2 --label all --start 2 --count 4 --batch-size 3 --output out") == 0
    model = isofast.load("c").given(label=[2, 0, 1, 2])
    assert same(frames("out"), isofast.sample(model, noise(model, 4, start=2), 2))
    assert run("sample --model c --steps 2 --label all --start 2 --guidance 2") == 0
    assert drawn["captions"] == [["fox", "cat", "dog"] * 3] * 2
    assert "guidance 2" in drawn["title"] and "2 Euler steps" in drawn["title"]


@pytest.mark.slow
def test_saved_latents_bring_their_own_labels_unless_flags_replace_them(drawn):
    assert run("invert a.png b.png a.png --model c --steps 3 --depth 2 --label cat dog fox --guidance 2") == 0
    saved = Latents.load("latents.safetensors")
    assert saved.given == {"label": ["cat", "dog", "fox"], "guidance": 2}
    model, source = isofast.load("c"), "--model c --latents latents.safetensors"
    own, cats = (
        isofast.sample(model.given(label=label, guidance=2), saved.values, **saved.sampling)
        for label in ([0, 1, 2], 0)
    )
    assert not same(own[1].cpu(), cats[1])
    assert run(f"sample {source} --start 1 --output own") == 0 and same(frames("own"), own[1:])
    assert run(f"sample {source} --label cat --output cats") == 0 and same(frames("cats"), cats)
    assert run(f"edit {source} --index 2 --frames 3 --output e") == 0 and same(frames("e")[1], own[2])
    walk = f"interpolate {source} --frames 3 --indices"
    assert run(f"{walk} 2 1 --output i") == 0 and same(frames("i")[::2], own[[2, 1]])
    assert run(f"{walk} 1 1 --label dog cat --output fixed") == 0
    assert same(frames("fixed")[::2], torch.stack([own[1], cats[1]]))
    assert run(f"{walk} 2 1") == 0 and "#2, fox → latents.safetensors #1, dog" in drawn["title"]


@pytest.mark.parametrize("files", [["a.png", "b.png"], ["a.png"]])
def test_photographs_are_inverted_under_their_own_ends(files):
    flags = "--model c --steps 2 --depth 1 --frames 3 --label dog fox --output out"
    assert run(f"interpolate --images {' '.join(files)} {flags}") == 0
    model = isofast.load("c").given(label=[1, 2])
    x = isofast.invert(model, torch.stack([read_image(file, (8, 8)) for file in files]), 2, depth=1)
    assert same(
        frames("out"), isofast.interpolate(model, x[:1], x[-1:], 3, to=model.at([1]), steps=2, depth=1)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd1", "flux"])
def test_prompts_go_through_every_command(pipeline_folder, drawn, family):
    model, odd = f"--model {pipeline_folder(family)} --steps 2", shlex.quote("赤い狐 $x^$ %s {}\n" * 40)
    negative = "--negative-prompt blur fog" * (family == "sd1")
    assert run(f"invert a.png b.png {model} --prompt snow {odd} {negative} --guidance 2") == 0
    assert run(f"sample {model} --latents latents.safetensors --prompt fox") == 0
    assert "“fox”" in drawn["title"] + str(drawn["captions"])
    assert run(f"interpolate {model} --latents latents.safetensors --frames 2") == 0
    assert "“snow”" in drawn["title"] and "赤い狐" in drawn["title"]
    assert run(f"edit {model} --prompt snow fox --index 3 --frames 2 --timestep 600.5") == 0
    assert "“fox”" in drawn["title"] and "t = 600.5" in drawn["title"]


def test_an_edm_timestep_may_be_negative(drawn):
    assert run("edit --model c --label dog --steps 2 --frames 2 --timestep -0.25") == 0
    assert drawn["title"].endswith("dog, local basis at t = -0.25")


def test_a_base_stands_beside_its_scaled_lora(folder):
    model = isofast.load("m", "cpu")
    add_adapter(model.unet, 2)
    for name, weight in model.unet.named_parameters():
        if "lora_B" in name:
            weight.data.normal_()
    write_adapter(model, folder)
    lora = "pytorch_lora_weights.safetensors"
    assert run(f"interpolate --model m {lora} --base m --lora-scale 0.5 --steps 2 --frames 2 --output o") == 0
    for row, options in enumerate([{}, {"lora": lora, "lora_scale": 0.5}]):
        model = isofast.load("m", **options)
        assert same(frames(f"o/row-{row}"), isofast.sample(model, noise(model, 2), 2))
    assert not same(frames("o/row-0"), frames("o/row-1"))


def test_a_finished_lora_run_takes_a_scale():
    isofast.train(config(model="m", output="run", lora_rank=2, steps=1, lambda_iso=0, lr=0.1), data=IMAGES)
    base, half, whole = (
        torch.nn.utils.parameters_to_vector(isofast.load(name, lora_scale=scale).unet.parameters())
        for name, scale in (("m", None), ("run", 0.5), ("run", None))
    )
    assert (whole - base).abs().max() > 1e-3
    torch.testing.assert_close(half, (base + whole) / 2)
    assert run("interpolate --model m run --lora-scale 0 --steps 2 --frames 2 --output o") == 0
    assert same(frames("o/row-0"), frames("o/row-1"))


@pytest.mark.slow
def test_an_edit_has_a_block_for_each_model_with_the_first_ones_signs(folder, monkeypatch, drawn):
    find, signs = isofast.geometry.local_basis, iter([1, -1] * 3)

    def of_either_sign(*args, **kwargs):
        values, directions = find(*args, **kwargs)
        return Basis(values, next(signs) * directions)

    monkeypatch.setattr(isofast.geometry, "local_basis", of_either_sign)
    flags = "--steps 2 --frames 2 --directions 0 1"
    assert run(f"edit --model m m {flags} --output out") == 0
    model = isofast.load("m")
    expected = isofast.edit(model, noise(model, 1), [0, 1], [-1.5, 1.5], steps=2)
    assert all(same(frames(f"out/row-{row}"), expected[row % 2]) for row in range(4))
    write_ddpm(folder / "large", sample_size=16)
    assert run(f"edit --model m large {flags} --row-labels Base Ours --title ''") == 0
    assert drawn["rows"] == ["", "Base", "", "Ours"] and drawn["title"] == ""


def test_without_text_a_picture_is_its_tiles():
    line = "sample --model c --label all --steps 1 --count 4 --columns 2"
    assert run(f"{line} --no-text") == 0 and run(f"{line} --output out") == 0
    pixels = np.asarray(Image.open("samples.png"))
    assert pixels.shape == (196, 196, 3)
    assert (pixels[100::12, 100::12] == np.asarray(Image.open("out/000003.png"))).all()


def test_an_animations_frames_have_one_size_whatever_their_labels():
    assert run("interpolate --model m --steps 1 --frames 3 --column-labels a '' b --output walk.webp") == 0
    assert Image.open("walk.webp").n_frames == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample --model m --prompt 'a fox'", "a fox"),
        ("sample --model c --output new", "give --label"),
        ("edit --model c --label cat wolf", "unknown label 'wolf'"),
        ("interpolate --model c m --label cat --steps 1 --frames 2 --output new", "unconditional"),
        ("invert a.png b.png --model c --label all", "one for each of the 2 photographs"),
        ("edit --image a.png --model c --label cat dog", "has 2 values"),
        ("interpolate --model c --label all", "one for each of the 2 ends"),
        ("interpolate --model c --images a.png --label cat", "nothing would move"),
        ("edit --model c --label cat --timestep 500", "timestep must be between -1.55"),
        ("sample --model c --latents z.safetensors", "`given` must hold"),
        ("edit --model m m --row-labels one", "needs 2"),
        ("edit --model m --font a.png", "cannot read the font a.png"),
        ("edit --model m --title Edits --output new", "--title is for a picture"),
        ("interpolate --model m --output walk.mp4", "must end in"),
        ("edit --model m m --output out", "row-1/000002.png exists"),
        ("edit --model m --image out/row-1/000002.png --output out/row-1 --overwrite", "one of the inputs"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(folder, capsys, line, message):
    Latents(torch.ones(1, 3, 8, 8), 5, given={"label": []}).save("z.safetensors")
    Path("out/row-1").mkdir(parents=True)
    Image.open("a.png").save("out/row-1/000002.png")
    before = set(folder.rglob("*"))
    assert run(line) == 1
    assert message in capsys.readouterr().err and set(folder.rglob("*")) == before


@pytest.mark.slow
@given(st.text(st.characters(), max_size=40), st.sampled_from([1, 300]))
def test_any_text_leaves_the_tiles_whole_and_the_picture_small(text, times):
    text = (text + "\0\udcff\u202e") * times
    red = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(2, 3, 8, 8)
    picture = pictures.grid([red], [text], [text] * 2, text, captions=[[text] * 2])
    assert picture.width < 650 and picture.height < 280
    assert (np.asarray(picture) == (255, 0, 0)).all(-1).sum() == 2 * 96 * 96
