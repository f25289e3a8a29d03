"""requirements.lock pins what pyproject.toml asks for, and names no registry."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def read_locked_versions():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    versions = {}
    for requirement in (Requirement(line) for line in lines if not line.startswith("#")):
        (specifier,) = requirement.specifier
        assert specifier.operator == "==", requirement
        versions[requirement.name] = specifier.version
    return versions


def test_lock_satisfies_every_requirement():
    metadata, versions = tomllib.loads((ROOT / "pyproject.toml").read_text()), read_locked_versions()
    groups = [metadata["build-system"]["requires"], metadata["project"]["dependencies"]]
    groups += metadata["project"]["optional-dependencies"].values()
    for requirement in (Requirement(line) for group in groups for line in group):
        if (name := canonicalize_name(requirement.name)) != "isofast":
            assert name in versions and versions[name] in requirement.specifier, "run scripts/upgrade"


def test_lock_has_no_address():
    assert "://" not in (ROOT / "requirements.lock").read_text()
