"""`isofast eval` from flags to files, on one process and on two, and the paper's comparison in small."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from diffusers import UNet2DModel
from PIL import Image

from isofast import diffusion, launcher, metrics
from isofast.cli import eval as eval_command
from isofast.cli import main
from isofast.data import open_dataset
from isofast.diffusion import Latents, Model, load, noise
from isofast.images import read_image
from isofast.metrics import report
from isofast.metrics._score import Curve, mean_score
from tests.metrics_support import offline, random_alexnet  # noqa: F401
from tests.models import small_model, write_ddpm, write_ldm

pytestmark = pytest.mark.slow

QUICK = ["--steps", "2", "--ppl-steps", "2", "--points", "3", "--path-frames", "3", "--samples", "3"]


class Corners(torch.nn.Module):
    """Takes the place of Inception, whose 2048 features are slow to factorise."""

    label, stand_in = "corners", "four pixels"

    def __init__(self, _weights=None):
        super().__init__()

    def forward(self, images):
        return images[:, 0, :2, :2].flatten(1)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    write_ddpm(folder / "a")
    write_ddpm(folder / "b", act_fn="gelu")
    write_ldm(folder / "ldm")
    random_alexnet(folder)
    generator = torch.Generator().manual_seed(0)
    for i in range(24):
        (folder / "images" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(128, (8, 8, 3), generator=generator, dtype=torch.uint8) + 127 * (i % 2)
        Image.fromarray(pixels.numpy()).save(folder / "images" / str(i % 2) / f"{i}.png")
    (folder / "attributes.py").write_text("def logits(images):\n    return images[:, 0, 0, :3]\n")
    return folder


@pytest.fixture
def run(assets, monkeypatch, tmp_path):
    monkeypatch.chdir(assets)
    monkeypatch.setattr(metrics, "Inception", Corners)
    return lambda flags: main(["eval", "--output", str(tmp_path / "out"), *QUICK, *flags.split()])


def read(folder):
    return json.loads((folder / "results.json").read_text())


def test_every_metric_on_two_models(run, tmp_path, capsys):
    flags = "--data images --lpips-weights alexnet.safetensors --classifier attributes.py:logits"
    assert run(f"--model a b {flags} --metrics ratio mrtl vor reconstruction ppl fid ls=30 --ls-side 2") == 0
    printed, (a, b) = capsys.readouterr().out, read(tmp_path / "out")["models"].values()
    names = {
        "ratio",
        "mRTL",
        "MCN",
        "VoR",
        "MSE",
        "PSNR",
        "SSIM",
        "LPIPS",
        "PPL",
        "LS",
        "LS at chance",
        "FID",
    }
    assert set(a) == set(b) == names and all(f"| {name}" in printed for name in names)
    assert all(b[n]["difference"]["value"] == b[n]["value"] - a[n]["value"] for n in names)
    assert (
        "PPL*" in printed and "alexnet.safetensors" in a["PPL"]["stand_in"] and a["MSE"]["stand_in"] is None
    )
    assert {p.name for p in (tmp_path / "out").iterdir()} == {
        *("results.json", "results.md", "mrtl.png", "ratio.png", "statistics.npz")
    }

    assert run("--model a --metrics mcn") == 1
    assert "--overwrite" in capsys.readouterr().err and len(read(tmp_path / "out")["models"]) == 2
    assert run(f"--model a --metrics fid --statistics {tmp_path}/out/statistics.npz --overwrite") == 0
    assert read(tmp_path / "out")["models"]["a"]["FID"]["value"] == pytest.approx(a["FID"]["value"])
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"results.json", "results.md", "statistics.npz"}
    kept = (tmp_path / "out" / "statistics.npz").read_bytes()
    assert run("--model a --metrics vor=2 --overwrite") == 0
    assert read(tmp_path / "out")["models"]["a"]["VoR"]["error"] is None
    assert (tmp_path / "out" / "statistics.npz").read_bytes() == kept


def test_the_default_is_smoothness_and_quality_on_weights_from_the_hub(run, tmp_path, monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, _: asked.append(name) or "alexnet.safetensors"
    )
    assert run("--model a b") == 0
    printed, saved = capsys.readouterr().out, read(tmp_path / "out")
    assert asked == ["timm/vgg16.tv_in1k"] and printed.endswith((tmp_path / "out" / "results.md").read_text())
    assert printed.splitlines()[-2:] == [f"- {line}" for line in saved["verdicts"]["b"]]
    assert "first model's own samples" in saved["verdicts"]["b"][1] and "*" not in printed
    assert re.search(r"\| largest step +\| lower .*% ± .*%\)", printed)
    a, b = load("a"), load("b")
    expected = metrics.denoising_loss(b, diffusion.sample(a, noise(a, 3), 2))
    assert saved["models"]["b"]["denoising loss"]["value"] == pytest.approx(expected.value, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data x", "smoothness denoising"),
        ("--statistics x --classifier x", "smoothness denoising ls fid"),
        ("--metrics paper", "ratio mrtl mcn ppl"),
        ("--metrics paper denoising --data x", "denoising ratio mrtl mcn reconstruction ppl fid"),
    ],
)
def test_which_metrics_run(flags, expected):
    eval_command.add_arguments(parser := argparse.ArgumentParser())
    assert [*eval_command.counts(parser.parse_args(["--model", "a", *flags.split()]))] == expected.split()


@pytest.mark.parametrize("family", ["classes", "sd1"])
def test_held_out_images_keep_their_own_labels_or_captions(run, assets, pipeline_folder, tmp_path, family):
    folder, names = pipeline_folder(family), ["fox", "cat", "fox", "dog"]
    model = load(folder)
    for i, name in enumerate(names):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(assets / "images" / str(i % 2) / f"{i}.png", tmp_path / "data" / name)
        (tmp_path / "data" / name / f"{i}.txt").write_text(name)
    flags = f"--model {folder} --data {tmp_path}/data --guidance 2 --lpips-weights alexnet.safetensors"
    assert run(f"{flags} --metrics smoothness=2 denoising=4 reconstruction=4") == 0
    [scores] = read(tmp_path / "out")["models"].values()
    data = open_dataset(tmp_path / "data", model.image_shape[1:])
    order = torch.randperm(4, generator=torch.Generator().manual_seed(0)).tolist()
    images = torch.stack([data[i] for i in order])
    model = model.given(**{model.takes: [sorted(names)[i] for i in order]}, guidance=2)
    for expected in (
        metrics.denoising_loss(model, images),
        metrics.reconstruction(model, images, 2, lpips=False),
    ):
        assert scores[expected.name]["influence"] == pytest.approx(expected.influence.tolist(), rel=1e-5)
    assert scores["energy"]["settings"]["guidance"] == scores["MSE"]["settings"]["guidance"] == 2

    flags = f"--model {folder} --data images/0 --metrics denoising=2 --overwrite"
    assert run(flags) == 1 and run(f"{flags} --{model.takes} cat") == 0


def test_models_whose_scores_would_not_pair_are_refused(run, tmp_path, capsys):
    for name, labels in {"xy": ["x", "y"], "yx": ["y", "x"], "xyz": ["x", "y", "z"]}.items():
        torch.manual_seed(0)
        unet = UNet2DModel.from_config(load("a").unet.config, num_class_embeds=4)
        unet.class_embedding.weight.data[:2] = torch.eye(2)[[ord(n) - ord("x") for n in labels[:2]], :1]
        Model(unet, load("a").scheduler, labels=labels).save(tmp_path / name)
    load("a").with_schedule(None, "squaredcos_cap_v2").save(tmp_path / "cosine")
    load("a").with_schedule("v_prediction", None).save(tmp_path / "v")

    def compare(first, second, flags=""):
        names = " ".join(name if name == "a" else str(tmp_path / name) for name in (first, second))
        return run(f"--model {names} --metrics denoising=2 --overwrite {flags}")

    for pair, cause in {
        "xy yx": "classes",
        "xyz xy": "classes",
        "a xy": "--data",
        "a cosine": "schedule",
    }.items():
        assert compare(*pair.split()) == 1 and cause in capsys.readouterr().err
    assert (
        compare("a", "v")
        == compare("a", "cosine", "--metrics mrtl")
        == compare("xy", "yx", "--label x y")
        == 0
    )
    swapped = read(tmp_path / "out")["models"][str(tmp_path / "yx")]
    assert swapped["denoising loss"]["difference"]["value"] == 0


def test_folders_of_frames_need_no_model(assets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(assets)
    flags = [
        "eval",
        "--lpips-weights",
        "alexnet.safetensors",
        "--output",
        str(tmp_path),
        "--frames",
        "images/0",
    ]
    assert main([*flags, "images"]) == 1 and "the first folder" in capsys.readouterr().err
    for wrong, cause in {"--device nowhere": "cannot use device", "--label 1": "condition"}.items():
        assert main([*flags, *wrong.split()]) == 1 and cause in capsys.readouterr().err
    assert main(["eval", "--model", "a", "--frame-size", "8", "8"]) == 1
    assert "is for --frames" in capsys.readouterr().err
    assert main([*flags, "images/1"]) == 0 and "- Smoothness" in capsys.readouterr().out
    expected = metrics.frame_smoothness("images/1", metrics.LPIPS("alexnet.safetensors"))
    assert read(tmp_path)["models"]["images/1"]["largest step"]["value"] == pytest.approx(expected.value)


def test_a_corrupt_image_is_named_and_left_out(run, assets, tmp_path, capsys):
    images = shutil.copytree(assets / "images", tmp_path / "images")
    flags = f"--model a --data {images} --lpips-weights alexnet.safetensors --overwrite --batch-size 1"
    (images / "0" / "0.png").write_bytes(b"damaged")
    assert run(f"{flags} --metrics reconstruction=24 fid") == 0
    assert f"Left out: cannot read the image {images}/0/0.png" in capsys.readouterr().err
    scores = read(tmp_path / "out")["models"]["a"]
    assert scores["MSE"]["settings"]["images"] == 23
    assert 0 <= metrics.fit_classifier(open_dataset(images, (8, 8)), steps=3).accuracy <= 1
    (images / "0" / "0.png").unlink()
    assert run(f"{flags} --metrics fid") == 0
    assert read(tmp_path / "out")["models"]["a"]["FID"]["value"] == pytest.approx(scores["FID"]["value"])


def test_ls_from_an_attribute_file(run, tmp_path, monkeypatch):
    def fit(data, labels, **_):
        assert labels.tolist() == [[int(name[0]), 1] for name in data.names]
        return lambda images: images[:, 0, 0, :2]

    monkeypatch.setattr(metrics, "fit_classifier", fit)
    (tmp_path / "attr.txt").write_text(
        "24\nOdd Any\n" + "".join(f"{i}.jpg {i % 2 * 2 - 1} 1\n" for i in range(24))
    )
    assert run(f"--model a --metrics ls=40 --ls-side 1 --data images --attributes {tmp_path}/attr.txt") == 0
    assert read(tmp_path / "out")["models"]["a"]["LS"]["settings"]["latents averaged to side"] == 1


def test_accelerates_cpu_flag_keeps_the_models_off_a_gpu(run, monkeypatch):
    states, devices = [], []
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    state, model = launcher.PartialState(), load("a", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True)))
        patch.setattr(launcher, "PartialState", lambda cpu: states.append(cpu) or state)
        patch.setattr(diffusion, "load", lambda _name, device, **_: devices.append(device) or model)
        assert run("--model a --metrics mrtl") == 0
    assert (states, devices) == ([True], ["cpu"])


def test_metrics_take_labelled_pairs(assets):
    model, images, labels = load(assets / "a"), torch.rand(20, 3, 8, 8), torch.arange(20) % 2

    def results(data):
        return (
            metrics.statistics(data, Corners()).mean,
            metrics.reconstruction(model, data, 1, lpips=False).samples,
            metrics.fit_classifier(data, labels, steps=1).head.weight,
        )

    torch.testing.assert_close(results(torch.utils.data.TensorDataset(images, labels)), results(images))


def test_lpips_converts_bytes_and_refuses_other_scales(assets):
    lpips = metrics.LPIPS(assets / "alexnet.safetensors")
    a, b = torch.randint(256, (2, 2, 3, 32, 32), dtype=torch.uint8)
    assert torch.equal(lpips(a, b), lpips(a / 127.5 - 1, b / 127.5 - 1))
    for wrong in (a.float(), a.long()):
        with pytest.raises(ValueError, match=r"\[-1, 1\]"):
            lpips(wrong, b)


def test_derivatives_survive_inference_mode(assets):
    model, lpips = load(assets / "a"), metrics.LPIPS(assets / "alexnet.safetensors")

    def scores():
        start, end = noise(model, 4).chunk(2)
        found = metrics.ppl(model, start, end, 2, lpips=lpips), metrics.isometry_ratio(model, start, 2)
        return [float(score) for score in (*found, metrics.mcn(model, start))]

    with torch.inference_mode():
        inside = scores()
    assert inside == pytest.approx(scores(), rel=1e-4)


def test_a_tilde_is_the_home_folder(assets, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    load(assets / "a").save("~/m")
    metrics.statistics(torch.rand(3, 3, 8, 8), Corners()).save("~/s.npz")
    assert metrics.Statistics.load("~/s.npz").network == "corners"
    for output in ("~/lambda0.001", "~/out.new/"):
        assert main(["sample", "--model=~/m", "--count=1", "--steps=1", f"--output={output}"]) == 0
        read_image(f"{output}/000000.png", (8, 8))
    assert main(["invert", "~/out.new/000000.png", "--model=~/m", "--output=~/z.safetensors"]) == 0
    Latents.load("~/z.safetensors").save("~/again.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model a", "hf:timm/vgg16.tv_in1k"),
        ("--model a --metrics paper", "--lpips-weights"),
        ("", "either --model or --frames"),
        ("--model a --frames images", "either --model or --frames"),
        ("--frames images --metrics ppl", "takes no metrics"),
        ("--model a --path-frames 2", "3 to"),
        ("--model a --prompt fox", "unconditional"),
        ("--model ldm --metrics denoising=9999999", "without --data"),
        ("--model a --metrics ratio fid", "fid needs --data or --statistics"),
        ("--model a --metrics ratio fid --statistics attributes.py", "not a .npz file"),
        ("--model a --metrics ratio reconstruction --data nowhere", "nowhere"),
        ("--model a --metrics ratio ls=20 --ls-side 2 --data images/0", "no labels"),
        ("--model a --metrics ratio ls=20 --ls-side 2 --classifier attributes.py:other", "called other"),
        ("--model a --metrics ratio ls --classifier attributes.py:logits", "at least 12"),
        ("--model a --metrics ratio ppl --ppl-method difference --precision bf16", "rounding"),
        ("--model a --metrics ratio ppl --ppl-steps 5000", "steps"),
        ("--model a --metrics ratio mcn --pool 9", "pool"),
        ("--model a --metrics ratio mcn=1", "at least 2"),
        ("--model a ldm --metrics ratio", "first model"),
        ("--model a --metrics ratio ls=100 --classifier attributes.py:logits", "near chance"),
        ("--model a --metrics ratio ls=200 --classifier alexnet.safetensors:f", "does not run"),
        ("--model a --metrics ratio ls=200 --data images --attributes attributes.py", "no row for 24"),
        (f"--model a --metrics ratio={10**12}", "at most"),
        ("--model a --metrics mrtl --points 100000", "at most 1024"),
        ("--model a a --metrics ratio", "twice"),
        ("--model a ./missing --metrics ratio", "missing"),
    ],
)
def test_faults_are_found_before_any_work(run, tmp_path, capsys, flags, message):
    assert run(flags) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError("out of memory"), 1), (KeyboardInterrupt(), 130)]
)
def test_finished_metrics_outlive_a_failure(run, tmp_path, monkeypatch, capsys, error, status):
    def fail(*_args, **_kwargs):
        raise error

    monkeypatch.setattr(metrics, "mrtl", fail)
    assert run("--model a --metrics ratio mrtl mcn") == status
    saved = read(tmp_path / "out")
    assert set(saved["models"]["a"]) == ({"ratio", "MCN", "VoR"} if status == 1 else {"ratio"})
    assert saved["failures"] == ({"mrtl of a": "out of memory"} if status == 1 else {})
    assert "| ratio" in capsys.readouterr().out


@pytest.mark.parametrize("error", [TypeError("unsupported"), KeyboardInterrupt()])
def test_partial_results_have_no_verdicts(run, tmp_path, monkeypatch, capsys, error):
    monkeypatch.setattr(metrics, "denoising_loss", mock.Mock(side_effect=error))
    assert run("--model a b --lpips-weights alexnet.safetensors") != 0
    saved = read(tmp_path / "out")
    assert "change" in saved["models"]["b"]["largest step"]
    assert all("cannot be judged" in sentence for sentence in saved["verdicts"]["b"])
    for text in (capsys.readouterr().out, (tmp_path / "out/results.md").read_text()):
        assert "Smoothness cannot be judged" in text
        assert ("- denoising of b: unsupported" in text) == isinstance(error, TypeError)


def test_denoising_losses_compare_only_in_one_latent_space(run, tmp_path, capsys):
    models = {name: small_model("kl") for name in ("first", "decoder", "rounded", "encoder")}
    with torch.no_grad():
        models["decoder"].autoencoder.decoder.conv_out.weight.mul_(2)
        models["rounded"].autoencoder.half().float()
        models["encoder"].autoencoder.quant_conv.weight.mul_(1.05)
    models["schedule"] = small_model("kl", beta_end=0.03)
    scores = {
        name: metrics.denoising_loss(model, torch.zeros(2, 3, 16, 16)) for name, model in models.items()
    }
    assert metrics.change(scores["decoder"], scores["first"]).value == 0
    assert abs(metrics.change(scores["rounded"], scores["first"]).value) < 1e-3
    for name, cause in {"encoder": "autoencoder", "schedule": "noise schedule"}.items():
        with pytest.raises(ValueError, match=cause):
            metrics.difference(scores[name], scores["first"])
    for name in ("first", "encoder"):
        models[name].save(tmp_path / name)
    assert run(f"--model {tmp_path}/first {tmp_path}/encoder --metrics denoising") == 1
    assert "another autoencoder" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("~/runs/my_model-1.5", "~/runs/my_model-1.5"),
        ("__best__", r"\_\_best\_\_"),
        ("x*y*z ~~a~~ $b$", r"x\*y\*z \~\~a\~\~ \$b\$"),
        ("a&lt;b & :tada:", r"a\&lt;b & \:tada:"),
        ("## 2", r"\## 2"),
        ("1. best", r"1\. best"),
        ("* best", r"\* best"),
        (">5", r"\>5"),
    ],
)
def test_markdown_syntax_in_a_model_name_is_escaped(name, expected):
    scores = {"mRTL": mean_score("mRTL", torch.ones(2), {})}
    assert f"\n{expected}, against the first:" in report.table({"base": scores, name: scores})


def test_model_names_stay_text(tmp_path):
    score = mean_score(
        "mRTL", torch.ones(1), {}, stand_in="[<i>](x)", curve=Curve([1], [1.0], [float("nan")])
    )
    report.save({name: {"mRTL": score} for name in (r"_a|b $\nonsense{$", "<b>")}, tmp_path)
    header = (tmp_path / "results.md").read_text().splitlines()[0]
    assert r"\[\<i>](x)" in (tmp_path / "results.md").read_text()
    assert r"a\|b" in header and r"\<b>" in header and (tmp_path / "mrtl.png").exists()
    assert read(tmp_path)["models"]["<b>"]["mRTL"]["error"] is None


def test_two_processes_give_the_scores_of_one(run, tmp_path):
    flags = "--model a --device cpu --data images --metrics denoising ratio mrtl mcn fid=7"
    assert run(flags) == 0
    script = tmp_path / "rank.py"
    script.write_text(
        "import sys\nfrom isofast import cli, metrics\nfrom tests.test_eval_command import Corners\n"
        "metrics.Inception = Corners\nsys.exit(cli.main())\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["--nproc-per-node", "2", script, "eval", "--output", tmp_path / "two", *QUICK, *flags.split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(launch + command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| metric") == 1
    one, two = (read(tmp_path / name)["models"]["a"] for name in ("out", "two"))
    for name, score in one.items():
        assert two[name]["influence"] == pytest.approx(score["influence"], rel=2e-3, abs=1e-6)


def test_the_papers_comparison_runs_and_resumes(assets, tmp_path, monkeypatch):
    from bench import paper_comparison

    monkeypatch.chdir(assets)
    flags = f"--output {tmp_path}/paper --data images --held-out images --lpips-weights alexnet.safetensors "
    flags += "--size 8 --widths 8 16 --pretrain-steps 2 --steps 2 --batch-size 4 --lambdas 0.1 --jobs 1 "
    flags += "--ddim-steps 2 --ppl-steps 2 --classifier-steps 2"
    flags = flags.split() + [part for name in paper_comparison.COUNTS for part in (f"--{name}-samples", "3")]
    paper_comparison.main(flags)
    first = read(tmp_path / "paper")["models"]
    assert len({scores["PPL"]["value"] for scores in first.values()}) == len(first) == 5
    assert (tmp_path / "paper" / "tradeoff.png").exists()

    monkeypatch.setattr(metrics, "ppl", None)
    paper_comparison.main(flags)
    assert read(tmp_path / "paper")["models"] == first
    with pytest.raises(SystemExit, match="steps=2"):
        paper_comparison.main([*flags, "--steps", "3"])
