"""Calls a tiny pipeline on the device, with and without cfgcache, and compares what the calls show."""

from collections import Counter
from dataclasses import dataclass

import torch

import cfgcache
from tests.fixtures.composed_pipelines import ModularCase
from tests.fixtures.harness import predictions, worst_error

from .backend import NAME, counted_waits

LATENT = {"output_type": "latent"}


def inputs_on_device(case):
    """Moves the inputs alone, for a pipeline whose weights an offload will move."""
    case.inputs |= {name: value.to(NAME) for name, value in case.inputs.items() if torch.is_tensor(value)}
    return case


@dataclass
class Calls:
    """The predictions and the report of the longer of two calls, and the waits of its extra steps."""

    predictions: list
    waits: Counter
    report: cfgcache.Report | None = None


def stock_calls(case, steps):
    """Makes a call for each of two step counts, after one that fills whatever the libraries keep between calls."""
    _call(case, 1)
    return _two_calls(case, steps)


def enabled_calls(case, steps, **options):
    """Makes the same calls under cfgcache, which must save something and leave nothing on stock."""
    with cfgcache.enable(case.pipe, strict=True, **options) as handle:
        if "budget" not in options:  # one step cannot keep a budget
            _call(case, 1)
        calls = _two_calls(case, steps)
    calls.report = handle.report()
    assert calls.report.applied and not calls.report.fallbacks, str(calls.report)
    return calls


def _two_calls(case, steps):
    """A callback could mark the steps of a single call, but cfgcache would take it for user code."""
    short, long = steps
    with counted_waits() as fewer:
        _call(case, short)
    with counted_waits() as more:
        seen = _call(case, long)
    return Calls(seen, more - fewer)


def _call(case, steps):
    output = {} if isinstance(case, ModularCase) else LATENT  # not every modular decoder can be skipped
    return predictions(case, **output, num_inference_steps=steps)


def assert_close(got, expected, tolerance=1e-4):
    error = worst_error(got, expected)
    assert error < tolerance, f"the predictions differ by {error:.2g}, and the limit is {tolerance:.2g}"


def assert_no_wait_added(ours, stock, allowed=None):
    """`ours` and `stock` count waits by place. `allowed` says how many a module of cfgcache may add."""
    added, by_module = ours - stock, Counter()
    for place, count in added.items():
        by_module[place.module] += count
    assert not by_module - Counter(allowed), f"a steady step waits where stock's does not: {dict(added)}"
