"""FID, linear separability, the fitted classifier, and the standard errors that they report."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity import feature_extractor_inceptionv3 as fidelity
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

from isofast import metrics, sample
from isofast.diffusion import noise
from isofast.images import to_uint8
from isofast.metrics import Statistics, _separability
from isofast.metrics._score import mean_score, with_error
from tests.metrics_support import offline, toy_model  # noqa: F401
from tests.support import relative_error


def pixels(images):
    return images.flatten(1)


@given(st.integers(1, 12), st.integers(0, 1000))
def test_gaussians_with_common_axes_have_the_closed_form_distance(size, seed):
    torch.manual_seed(seed)
    axes = torch.linalg.qr(torch.randn(size, size).double()).Q
    means, deviations = torch.randn(2, size).double(), torch.randn(2, size).double().relu()
    first, second = (Statistics(m, axes * d**2 @ axes.T) for m, d in zip(means, deviations, strict=True))
    expected = float(means.diff(dim=0).square().sum() + deviations.diff(dim=0).square().sum())
    assert metrics.frechet_distance(first, second) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_fid_equals_torch_fidelitys(tmp_path, batch_size):
    model = toy_model()
    latents, real = 0.3 * noise(model, 45), torch.rand(30, 1, 2, 2).cumsum(2) / 2
    sets = [fid_features_to_statistics(pixels(x).double()) for x in (sample(model, latents, 1), real)]
    (expected,) = fid_statistics_to_metric(*sets, verbose=False).values()
    metrics.statistics(real, pixels).save(tmp_path / "real.npz")
    for reference in (real, list(real), tmp_path / "real.npz"):
        score = metrics.fid(model, latents, reference, 1, features=pixels, batch_size=batch_size)
        assert float(score) == pytest.approx(expected, rel=1e-6)
    assert "stand-in" in str(score)


def test_statistics_are_checked(tmp_path):
    model, file = toy_model(), tmp_path / "statistics.npz"
    np.savez(file, mu=np.zeros(4), sigma=np.eye(4))
    with pytest.raises(ValueError, match="come from FID Inception"):
        metrics.fid(model, noise(model, 4), file, features=pixels)
    with pytest.raises(ValueError, match="of 3 features"):
        metrics.fid(
            model, noise(model, 4), Statistics(torch.zeros(3), torch.eye(3), "pixels"), features=pixels
        )
    with pytest.raises(FileExistsError):
        Statistics.load(file).save(file)
    for arrays in (
        {"mu": np.zeros(4)},
        {"mu": np.zeros(4), "sigma": np.eye(3)},
        {"mu": [None], "sigma": [None]},
    ):
        np.savez(file, **arrays)
        with pytest.raises(ValueError, match="statistics.npz"):
            Statistics.load(file)


@pytest.mark.slow
def test_the_fid_inception_gets_bytes_as_torch_fidelity_expects(monkeypatch, tmp_path):
    empty = io.BytesIO()
    torch.save({}, empty)
    empty.seek(0)
    with monkeypatch.context() as patch:
        patch.setattr(fidelity.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = fidelity.FeatureExtractorInceptionV3("theirs", ["2048"], empty)
    for weight in theirs.parameters():
        if weight.dim() == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(theirs.state_dict(), tmp_path / "inception.pth")
    ours, image = metrics.Inception(tmp_path / "inception.pth"), torch.rand(1, 1, 28, 28) * 2 - 1
    assert relative_error(ours(image), theirs(to_uint8(image).repeat(1, 3, 1, 1))[0]) < 1e-5
    assert not any(layer.training for layer in ours.train().modules())
    assert ours.label == "FID Inception" and "inception.pth" in ours.stand_in


def test_separable_labels_give_ls_one():
    model = toy_model()

    def attributes(images):  # a common one, a rare one, and one that no sample has
        x = pixels(images)
        return torch.stack([x[:, 0] - x[:, 1], x[:, 2] - 0.4, x[:, 3] - 5], dim=1)

    score = metrics.linear_separability(model, 0.3 * noise(model, 600), attributes, 1, batch_size=200)
    assert float(score) == 1 and score.error == 0
    assert score.settings["attributes"] == "2 of 3" and float(score["LS at chance"]) > 2.5


def test_ls_scores_held_out_points():
    model = toy_model(shape=(1, 14, 14))  # more dimensions than an SVM has samples: any labelling separates

    def arbitrary(images):
        return (1000 * pixels(images).sum(1)).sin()

    score = metrics.linear_separability(model, metrics.Noise(model, 200), arbitrary, 1, batch_size=200)
    assert 1.9 < float(score) <= 2
    with pytest.raises(ValueError, match="not probabilities"):
        metrics.linear_separability(model, noise(model, 20), lambda x: arbitrary(x).sigmoid(), 1, side=2)
    with pytest.raises(ValueError, match="at most"):
        _separability.check_size(50_000, (3, 64, 64))


def test_ls_refuses_a_count_at_which_it_cannot_leave_chance():
    model = toy_model(shape=(1, 24, 24))

    def brightness(images):
        return pixels(images).sum(1)

    def score(count, **options):
        return float(
            metrics.linear_separability(
                model, 0.2 * noise(model, count), brightness, 1, batch_size=600, **options
            )
        )

    with pytest.raises(ValueError, match="at least 576 latents, or .* side .* of 14 or less"):
        score(200)
    assert score(576) < 1.8 and score(200, side=3) < 1.1
    with pytest.raises(ValueError, match=r"near chance: average .* of 57 or less"):
        _separability.check_size(10_000, (3, 256, 256))


@pytest.mark.parametrize(("classes", "attributes"), [(2, 1), (3, 3)])
def test_a_fitted_classifier_learns_its_labels(classes, attributes):
    labels = torch.arange(90) % classes
    images = 0.1 * torch.randn(90, 1, 8, 8)
    images[torch.arange(90), 0, 2 * labels] += 0.7
    state = torch.get_rng_state()
    classifier = metrics.fit_classifier(images, labels * 5, steps=30)
    assert classifier.accuracy == 1 and classifier(images).shape == (90, attributes)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="no labels"):
        metrics.fit_classifier(images)


@pytest.mark.parametrize("metric", ["fid", "ls"])
def test_standard_errors_match_the_spread_over_seeds(metric):
    model, reference = toy_model(), Statistics(torch.ones(4) / 4, torch.eye(4) / 4, "pixels")

    def noisy(images):
        return pixels(images)[:, 0] + 0.6 * (1000 * pixels(images)[:, 1]).sin()

    def score(latents):
        if metric == "fid":
            return metrics.fid(model, latents, reference, 1, features=pixels, batch_size=400)
        return metrics.linear_separability(model, latents, noisy, 1, batch_size=400)

    scores = [score(0.3 * torch.randn(400, 1, 2, 2)) for _ in range(40)]
    assert np.mean([s.error for s in scores]) == pytest.approx(np.std([s.value for s in scores]), rel=0.35)


def test_a_paired_difference_cancels_what_the_models_share():
    shared, own = 100 * torch.randn(50).double(), torch.randn(50).double()
    change = metrics.difference(mean_score("PPL", shared + own, {}), mean_score("PPL", shared, {}))
    assert (change.value, change.error) == pytest.approx(
        (float(own.mean()), float(own.std()) / math.sqrt(50))
    )
    with pytest.raises(ValueError, match="paired"):
        metrics.difference(mean_score("PPL", shared, {}), mean_score("PPL", shared[1:], {}))


def test_values_are_printed_to_the_digits_that_they_have():
    assert with_error(123.4567, 2.345) == "123.5 ± 2.3"
    assert with_error(0.001234, 0.00005, "+") == "+0.001234 ± 0.000050"
    assert with_error(1.5, math.nan) == "1.5"
