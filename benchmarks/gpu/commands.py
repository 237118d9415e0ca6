"""The project's own checks, each run as a user would."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .bench import STOP_SECONDS, Bench, Plan, Rows, goal

ROOT = Path(__file__).parents[2]
TIMEOUT = STOP_SECONDS - 30  # before the part is killed, so that the log is kept


def check(bench: Bench) -> Plan:
    return {"cfgcache check": partial(_run, bench, "cfgcache check", *(["--no-timing"] if bench.tiny else []))}


def tests(bench: Bench) -> Plan:
    options = ["-q", "--tb=short", "-pno:cacheprovider"]
    if find_spec("xdist"):  # most of the time goes to compilers, on the host
        options += ["-n", "auto", "--maxprocesses", "12"]
    if bench.tiny:  # every test would be skipped, so pytest only reads its options
        options += ["--noconftest", "--markers"]
    return {"pytest -m gpu": partial(_run, bench, "pytest -m gpu", *options)}


def _run(bench: Bench, command: str, *more: str) -> Rows:
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+", errors="replace") as log:
        environment = os.environ | {"HYPOTHESIS_STORAGE_DIRECTORY": folder, "PYTHONUNBUFFERED": "1"}
        arguments = [sys.executable, "-m", *command.split(), *more]
        try:
            status = subprocess.call(arguments, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=TIMEOUT)
        finally:
            log.seek(0)
            output = bench.record.logs[command] = log.read().strip()
            print(output, flush=True)
    yield {"Command": f"`{command}`", "Result": output.rpartition("\n")[2], "Goal": goal("passes", status == 0)}
    if status:
        raise subprocess.CalledProcessError(status, command)
