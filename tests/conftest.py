import os
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from cfgcache.attention import dispatch, fused, triton
from tests.fixtures import flash_stand_in

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# TF32 convolutions amplify rounding far past what the fp32 comparisons allow.
torch.backends.cudnn.allow_tf32 = False


def is_online(config):
    return config.getoption("markexpr").startswith("hub")


def pytest_configure(config):
    if not is_online(config):
        os.environ["HF_HUB_OFFLINE"] = "1"
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
        elif item.get_closest_marker("exhaustive"):
            is_chosen = config.getoption("markexpr").startswith("exhaustive")
            item.add_marker(pytest.mark.skipif(not is_chosen, reason="too long for CI; run pytest -m exhaustive"))
        elif item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.skipif(not is_online(config), reason="downloads a model; run pytest -m hub"))
        else:
            item.add_marker(pytest.mark.cpu)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def no_real_store(tmp_path_factory):
    """For the fixtures that outlast a test, and the processes that they start."""
    with mock.patch.dict(os.environ, CFGCACHE_HOME=str(tmp_path_factory.mktemp("home"))):
        yield


@pytest.fixture(autouse=True)
def audit_home(no_real_store, monkeypatch):
    """Each test starts with no audits."""
    home = Path(os.environ["CFGCACHE_HOME"], uuid.uuid4().hex)
    monkeypatch.setenv("CFGCACHE_HOME", str(home))
    return home


@pytest.fixture(autouse=True, scope="session")
def tested_release():
    from tests.fixtures.release import counted_as_tested  # it imports diffusers, which reads HF_HUB_OFFLINE

    with counted_as_tested():
        yield


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU gets a strict copy of the GPU's varlen kernel, and "auto" treats it as a GPU."""
    monkeypatch.setattr(dispatch, "FUSED_DEVICES", {"cpu"})
    monkeypatch.setattr(dispatch, "warned_faults", set())
    fused.self_check.cache_clear()
    with flash_stand_in.installed() as kernel:
        yield kernel
    fused.self_check.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fused_device(device, request):
    """A device with a varlen kernel: the GPU, or the CPU with its stand-in."""
    if device == "cpu":
        request.getfixturevalue("stand_in")
    return device


@pytest.fixture
def triton_device(device):
    """A device that runs the Triton kernel: the GPU, or the CPU through the interpreter."""
    if reason := triton.absence(torch.device(device)):
        pytest.skip(reason)
    return device
