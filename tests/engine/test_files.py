"""Files are replaced whole or not at all."""

import os
import stat

import pytest

from cfgcache.files import replace_files
from tests.engine.disks import full_disk


def test_a_full_disk_leaves_every_old_file(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    replace_files({small: b"old", large: b"old"})
    with pytest.raises(OSError) as caught, full_disk():
        replace_files({small: b"new", large: bytes(1000)})
    assert caught.value.filename == str(large)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {small: b"old", large: b"old"}


def test_an_interruption_leaves_no_draft(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        replace_files({tmp_path / "a": b"new"})
    assert not list(tmp_path.iterdir())


def test_a_link_and_the_permissions_stay(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(0o600)
    link.symlink_to(private)
    replace_files({link: b"new"})
    assert link.is_symlink() and private.read_bytes() == b"new" and stat.S_IMODE(private.stat().st_mode) == 0o600


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_file_is_replaced(make, tmp_path):
    make(other := tmp_path / "other")
    with pytest.raises(OSError, match=r"not a regular file.*other"):
        replace_files({tmp_path / "first": b"new", other: b"new"})
    assert list(tmp_path.iterdir()) == [other] and not other.is_file()
