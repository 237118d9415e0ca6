"""Audits on disk: shared, bounded, and never the cause of an error."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from cfgcache.audits import Audit, AuditStore, Call, Record, store
from cfgcache.audits.record import MAX_AUDITS
from cfgcache.audits.store import Key

KEY, CALL = Key("a", "b"), Call(40, 4096, 1.0, 0.6, False, {"guidance_scale": 4.0})


def add(own, psnr=50.0, key=KEY, on_disk=True):
    own.update(key, lambda record: record.after_audit(Audit(CALL, 20, {"images": (psnr,)})), on_disk)


def images(own, key=KEY):
    return own.get(key, on_disk=True).images


def test_stores_that_share_only_the_folder_lose_no_audit(monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 60)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda psnr: add(AuditStore(), float(psnr)), range(24)))
    assert images(AuditStore()) == 24 and AuditStore().has_any("a", True) and not AuditStore().has_any("c", True)


def test_memory_neither_reads_nor_writes_the_disk(audit_home):
    own = AuditStore()
    add(own, on_disk=False)
    assert own.get(KEY, on_disk=False).images == 1 and not audit_home.exists()
    add(AuditStore(), key=Key("c", "d"))
    assert not own.has_any("c", on_disk=False) and own.get(Key("c", "d"), on_disk=False) == Record()


def test_with_no_variable_it_lies_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("CFGCACHE_HOME")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name, **_: tmp_path / name)
    assert store.folder().parent == tmp_path / "cfgcache"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: b"\xff\xfe" + data,
        lambda data: b"[" * 100_000,
        lambda data: data.replace(b'"computed":20', b'"computed":40'),
        lambda data: data.replace(b'"size":4096', b'"size":0'),
        lambda data: data.replace(b"[50.0]", b"[]"),
        lambda data: data.replace(b"[50.0]", b"[1e300]"),
        lambda data: data.replace(b"[50.0]", b'[50.0],"sound":[1.0,2.0]'),
        lambda data: data.replace(b'{"images":[50.0]}', b"{}"),
    ],
)
def test_a_damaged_file_counts_as_empty_and_is_written_anew(damage):
    add(AuditStore())
    (file,) = store.folder().glob("*.json")
    file.write_bytes(damage(file.read_bytes()))
    assert images(AuditStore()) == 0
    add(AuditStore())
    assert images(AuditStore()) == 1


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_leaves_them_in_memory_and_says_so_once(fault, caplog):
    own = AuditStore()
    add(own, 40.0)
    with mock.patch.object(os, "fsync", side_effect=OSError(fault, os.strerror(fault))):
        add(own, 41.0)
        add(own, 42.0)
    assert (images(own), images(AuditStore())) == (3, 1) and caplog.text.count("in memory only") == 1
    add(own, 43.0)
    assert images(AuditStore()) == 4


def test_a_home_that_is_a_file(audit_home):
    audit_home.write_text("mine")
    add(own := AuditStore())
    assert images(own) == 1 and own.has_any("a", True) and audit_home.read_text() == "mine"


def test_the_oldest_records_go_and_a_full_one_still_opens(monkeypatch):
    monkeypatch.setattr(store, "MAX_RECORDS", 3)
    for index in range(5):
        add(AuditStore(), key=Key("a", str(index)))
        os.utime(store.folder() / f"a-{index}.json", (index, index))
    assert [images(AuditStore(), Key("a", str(index))) for index in range(5)] == [0, 0, 1, 1, 1]
    call = replace(CALL, scales={f"some_guidance_scale_{index}": 1 / 3 for index in range(20)})
    full = Record((Audit(call, 20, dict.fromkeys(("video", "sound", "values"), (123.45,) * 8)),) * MAX_AUDITS)
    AuditStore().update(KEY, lambda _: full, on_disk=True)
    assert AuditStore().get(KEY, on_disk=True) == full
