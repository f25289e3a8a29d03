"""Models from the hub's cache, and the message for each failure of a download."""

import json
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, errors

import isofast
from isofast.diffusion import hub
from tests.models import small_model

COMMIT = "c" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """An offline cache with the fp16 variant of `owner/ddpm`, whose listing has files that it lacks."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--ddpm"
    small_model().save(directory := repository / "snapshots" / COMMIT)
    paths = [path.relative_to(directory).as_posix() for path in directory.rglob("*.*")]
    weights = directory / "unet" / hub.file_name(None, "safetensors")
    paths.append(f"unet/{weights.rename(weights.with_suffix('.fp16.safetensors')).name}")
    listing = {path: {"size": 1, "blob_id": "0" * 40} for path in paths}
    for name, content in {
        "refs/main": COMMIT,
        f"trees/{COMMIT}.json": json.dumps({"format_version": 1, "files": listing}),
    }.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(content)
    return directory


@pytest.mark.parametrize("lacks_config", [False, True])
def test_cached_variant_opens_offline(snapshot, lacks_config):
    (snapshot / "unet" / f"{hub.WEIGHTS}-00001-of-00002.safetensors").touch()  # an interrupted download
    if lacks_config:
        path = snapshot.parents[1] / f"trees/{COMMIT}.json"
        listing = json.loads(path.read_text())
        listing["files"]["safety_checker/config.json"] = listing["files"]["model_index.json"]
        path.write_text(json.dumps(listing))
    assert torch.equal(
        isofast.load("owner/ddpm", "cpu").unet.conv_in.weight, small_model().unet.conv_in.weight
    )


def test_missing_weights_name_offline_mode(snapshot):
    (snapshot / "unet" / hub.file_name("fp16", "safetensors")).unlink()
    for name in ("owner/ddpm", "owner/absent"):
        with pytest.raises(OSError, match="HF_HUB_OFFLINE is set"):
            isofast.load(name, "cpu")


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (errors.GatedRepoError, "gated.*request access.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "private.*HF_TOKEN"),
    ],
)
def test_denied_request_names_the_cause_and_the_remedy(monkeypatch, tmp_path, error_class, message):
    def deny(*_args, **_kwargs):
        raise error_class("401 Client Error.\n\nDetails", response=mock.Mock(headers={}, status_code=401))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", deny)
    with pytest.raises(OSError, match=message):
        isofast.load("owner/model", "cpu")
