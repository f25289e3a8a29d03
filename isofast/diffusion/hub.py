"""Finds a model's files, here or on the hub, and fetches only those that will be read."""

import os
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from isofast.io.console import report
from isofast.io.files import Name, expand

WEIGHTS = "diffusion_pytorch_model"
Form = tuple[str | None, str]  # a variant and a suffix
_SHARD_NUMBER = "[0-9]" * 5
# By preference.
_FORMS: list[Form] = [
    (variant, suffix) for variant in (None, "fp16", "bf16") for suffix in ("safetensors", "bin")
]


def find(name: Name, homes: Callable[[Path], list[Path]]) -> Path:
    """A file or folder here, or else the copy of a hub repository. `homes` names its folders of weights."""
    return expand(name) if os.path.exists(expand(name)) else _download(os.fspath(name), homes)


def file_name(variant: str | None, suffix: str) -> str:
    return ".".join(filter(None, (WEIGHTS, variant, suffix)))


def _patterns(variant: str | None, suffix: str) -> list[str]:
    """Of diffusers' and transformers' files, whole or in shards."""
    tag, stems = (
        f".{variant}" if variant else "",
        (WEIGHTS, "model" if suffix == "safetensors" else "pytorch_model"),
    )
    return [
        f"{stem}{tag}{shard}.{suffix}"
        for stem in stems
        for shard in ("", f"-{_SHARD_NUMBER}-of-{_SHARD_NUMBER}")
    ]


def _holds(home: Path, form: Form) -> bool:
    """Return whether `home` has a whole file of this form, or all of its shards."""
    for pattern in _patterns(*form):
        files = list(home.glob(pattern))
        if files and (_SHARD_NUMBER not in pattern or len(files) >= int(files[0].stem[-5:])):
            return True
    return False


def stored_form(home: Path) -> Form:
    return next((form for form in _FORMS if _holds(home, form)), _FORMS[0])


def fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    if (
        name.count("/") != 1
        or name.startswith((".", "/", "~"))
        or name.endswith((".pt", ".pth", ".ckpt", ".safetensors"))
    ):
        raise FileNotFoundError(f"there is no file or folder {name}, and it is not a hub id (owner/model)")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except OSError as error:
        raise OSError(_describe_failure(name, error)) from error


def _describe_failure(name: str, error: OSError) -> str:
    login_advice = "log in with `hf auth login` or set HF_TOKEN"
    causes = (error, error.__cause__, getattr(error.__cause__, "__cause__", None))
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} is a gated repository: request access on its page on the hub, and {login_advice}"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        reason = f"it has no such repository, or the repository is private. In that case, {login_advice}"
    elif constants.HF_HUB_OFFLINE:
        reason = "HF_HUB_OFFLINE is set, and the cache lacks its files. Unset that to download them"
    else:
        reason = " ".join(str(error).split())[:500]
    return f"{name} is not a file or folder here, and the hub did not supply it: {reason}"


def _download(name: str, homes: Callable[[Path], list[Path]]) -> Path:
    """Fetch the configs first, so that an unsupported pipeline is refused before its weights.

    After a failed request, the cached snapshot is used if it has the weights in any form.
    """
    failure = None
    try:
        folder = fetch(name, ["*.json", "tokenizer*/*"])
    except OSError as error:
        # diffusers caches only the configs of the components that it loads.
        if not (snapshot_path := getattr(error.__cause__, "snapshot_path", None)):
            raise
        folder, failure = Path(snapshot_path), error
    try:
        lacking = all_homes = homes(folder)
    except OSError:
        if failure:
            raise failure from failure.__cause__
        raise
    for form in _FORMS:
        if lacking and not failure:
            files = [
                (home / file).relative_to(folder).as_posix() for home in lacking for file in _patterns(*form)
            ]
            try:
                fetch(name, files, folder.name)
            except OSError as error:
                failure = error
        lacking = [home for home in lacking if not _holds(home, form)]
    if failure and lacking:
        raise failure
    if failure and (variants := sorted({v for home in all_homes if (v := stored_form(home)[0])})):
        report(
            f"Using the cached {' and '.join(variants)} weights of {name}, since no others can be downloaded."
        )
    return folder
