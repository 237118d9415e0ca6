"""Runs this folder's tests in one other process, because the device cannot be removed once it is installed.

A test here is an ordinary function. Its parameters are pickled, so it can take no fixture.
"""

import multiprocessing
import traceback
import warnings

import pytest
import torch

import cfgcache

SECONDS = 300  # after which a test counts as hung


def _serve(pipe):
    from tests.device import backend  # these import diffusers, which must see the settings of tests/conftest.py
    from tests.fixtures.release import counted_as_tested

    torch.set_num_threads(1)
    backend.install()
    with counted_as_tested():
        while True:
            test, parameters = pipe.recv()
            pipe.send(_outcome(test, parameters))


def _outcome(test, parameters):
    """Runs a test, and returns what pytest should do about it with the text for that, or None if it passed."""
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", cfgcache.FallbackWarning)
            test(**parameters)
    except pytest.skip.Exception as skipped:
        return "skip", str(skipped)
    except (Exception, pytest.fail.Exception):
        return "fail", traceback.format_exc()
    return None


class DeviceProcess:
    """The process that has the device. It starts with the first test, and again after a crash."""

    def __init__(self):
        self._process = self._pipe = None

    def run(self, test, parameters):
        if self._process is None:
            self._start()
        try:
            self._pipe.send((test, parameters))
            if not self._pipe.poll(SECONDS):
                raise TimeoutError(f"the test did not end within {SECONDS} s")
            return self._pipe.recv()
        except BaseException:  # an answer that came later would be taken for the next test's
            self.stop()
            raise

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()


@pytest.fixture(scope="package", autouse=True)
def device_process():
    process = DeviceProcess()
    yield process
    process.stop()


def pytest_pyfunc_call(pyfuncitem):
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    match pyfuncitem.funcargs["device_process"].run(pyfuncitem.function, parameters):
        case "skip", reason:
            pytest.skip(reason)
        case "fail", trace:
            pytest.fail(trace, pytrace=False)
    return True
