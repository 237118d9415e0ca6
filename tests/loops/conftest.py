import pytest

from cfgcache.audits import AuditStore
from cfgcache.integrations.loops import identity, reading


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    reading.readings.clear()
    monkeypatch.setattr(identity, "store", AuditStore())
