"""Atomic writes under Windows file system semantics, and interrupted at each step."""

import errno
import fcntl
import itertools
import os
import shutil
from pathlib import Path

import pytest

from eovsam.utils.atomic_files import (
    recover_group_write,
    write_atomically,
    write_directory_atomically,
    write_group_atomically,
)


@pytest.fixture(autouse=True)
def windows_semantics(monkeypatch):
    fsync, rename, replace = os.fsync, os.rename, os.replace

    def fsync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        fsync(descriptor)

    def rename_if_absent(source, target):
        if Path(target).exists():
            raise FileExistsError(errno.EEXIST, "File exists", target)
        rename(source, target)

    def replace_unless_directory(source, target):
        if Path(target).is_dir():
            raise PermissionError(errno.EACCES, "Access is denied", target)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", fsync_if_writable)
    monkeypatch.setattr(os, "rename", rename_if_absent)
    monkeypatch.setattr(os, "replace", replace_unless_directory)


def test_write_atomically_durable_writes_file(tmp_path):
    with write_atomically(tmp_path / "a", durable=True) as staging_path:
        staging_path.write_text("new")
    assert (tmp_path / "a").read_text() == "new"


def test_write_directory_replaces_empty_and_nonempty_directory(tmp_path):
    (tmp_path / "out").mkdir()
    for name, replace in (("a", False), ("b", True)):
        with write_directory_atomically(tmp_path / "out", replace) as staging_path:
            (staging_path / name).touch()
        assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out" / name]


@pytest.mark.parametrize("writer", [write_atomically, write_directory_atomically])
def test_failed_write_names_destination_and_leaves_no_file(tmp_path, writer):
    with (
        pytest.raises(OSError, match=r"result: No space left$"),
        writer(tmp_path / "result") as path,
    ):
        raise OSError(errno.ENOSPC, "No space left", str(path))
    assert not any(tmp_path.iterdir())


def test_group_write_interrupted_at_any_step_recovers_consistently(tmp_path, monkeypatch):
    def write_entries(directory, text):
        (directory / "group").mkdir(parents=True)
        for name in ("group/a", "group/b", "sibling"):
            (directory / name).write_text(text)

    current_directory, snapshots = tmp_path / "current", []
    snapshot_indices = itertools.count()

    def wrap_with_snapshot(function):
        def snapshot_and_call(*arguments, **options):
            snapshots.append(
                shutil.copytree(current_directory, tmp_path / str(next(snapshot_indices)))
            )
            return function(*arguments, **options)

        return snapshot_and_call

    write_entries(current_directory, "old")
    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        with write_group_atomically(current_directory / "group") as staging_path:
            write_entries(staging_path.parent, "new")
    states = set()
    for directory in (*snapshots, current_directory):
        recover_group_write(directory / "group")
        assert {path.name for path in directory.iterdir()} == {"group", "sibling"}
        states.add(
            tuple((directory / name).read_text() for name in ("group/a", "group/b", "sibling"))
        )
    assert states == {("old",) * 3, ("new",) * 3}
