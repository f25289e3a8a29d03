"""The one writer: no failure and no race costs a file, and standard error cannot fail."""

import contextlib
import errno
import os
import sys

import pytest

from isofast.io.console import forgiving_stderr, report
from isofast.io.files import Writer, read_json_object
from tests.models import small_model


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def test_a_failed_write_leaves_every_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match=f"cannot write {tmp_path}: full"), Writer().folder(tmp_path) as staging:
        (staging / "a").write_text("new")
        raise OSError(errno.ENOSPC, "full")
    assert contents(tmp_path) == {"a": "old"} and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("late", [True, False], ids=["at the last moment", "during the work"])
def test_a_file_that_appears_is_kept_and_so_is_the_result(tmp_path, monkeypatch, links, late):
    link, target = os.link, tmp_path / "a"

    def linking(*names):
        if late:
            target.write_text("theirs")
        if not links:
            raise PermissionError
        link(*names)

    monkeypatch.setattr(os, "link", linking)
    with (
        pytest.raises(FileExistsError, match="is in .*kept-"),
        Writer(overwrite=False).file(target) as staged,
    ):
        staged.write_text("ours")
        if not late:
            target.write_text("theirs")
    assert target.read_text() == "theirs" and next(tmp_path.glob("kept-*/a")).read_text() == "ours"


def test_a_writer_replaces_its_own_file_until_somebody_else_does(tmp_path):
    writer = Writer(overwrite=False)

    def write(text):
        with writer.file(tmp_path / "a") as staged:
            staged.write_text(text)

    write("first"), write("second")
    assert contents(tmp_path) == {"a": "second"}
    (tmp_path / "a").write_text("somebody else's")
    with pytest.raises(FileExistsError):
        write("third")


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_weights_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        small_model().save(tmp_path)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.*")} == {0o666 & ~umask}


def test_a_broken_pipe_on_standard_error_is_forgiven():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=1) as pipe, contextlib.redirect_stderr(pipe):
        with forgiving_stderr():
            report("to nobody")
        assert sys.stderr is pipe and os.path.samestat(os.fstat(writing), os.stat(os.devnull))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1, "a": 2}', "gives a two values"), ("[" * 10**5, "JSON")],
    ids=["twice", "deep"],
)
def test_faulty_json_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=f"a.json.*{message}"):
        read_json_object(tmp_path / "a.json")
