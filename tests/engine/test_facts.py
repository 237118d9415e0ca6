"""What follows from each kind of fact, with no pipeline."""

import logging
import warnings

import pytest

from cfgcache import FallbackError, FallbackWarning
from cfgcache.context import Context
from cfgcache.facts import Fact
from cfgcache.options import Options

STOCK = "cfgcache is using the stock path: why"


def warnings_of(context, fact):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        context.state(fact, "why")
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("fact", "options", "field", "warning", "fails_if_strict"),
    [
        (Fact.SAVING, {}, "applied", None, False),
        (Fact.NOTE, {}, "notes", None, False),
        (Fact.SLOW_CALL, {}, None, None, False),
        (Fact.DOUBT, {}, "notes", "why", False),
        (Fact.CAUTION, {}, None, "why", False),
        (Fact.LEFT_TO_STOCK, {}, "fallbacks", None, False),
        (Fact.FALLBACK, {}, "fallbacks", STOCK, True),
        (Fact.OVERSPEND, {}, "fallbacks", "cfgcache is spending more than the budget: why", True),
        (Fact.ODD_SAMPLE, {}, "fallbacks", STOCK, False),
        (Fact.UNKNOWN_MODEL, {}, "fallbacks", STOCK, True),
        (Fact.UNKNOWN_MODEL, {"budget": 0.5}, "fallbacks", None, False),
        (Fact.COMPILED_MODEL, {}, "fallbacks", STOCK, True),
        (Fact.COMPILED_MODEL, {"psnr": 40}, "fallbacks", None, False),
        (Fact.NOT_PACKED, {}, "fallbacks", None, False),
        (Fact.NOT_PACKED, {"pack": True}, "fallbacks", STOCK, True),
        (Fact.PACKING_RULED_OUT, {}, "fallbacks", STOCK, True),
        (Fact.PACKING_RULED_OUT, {"budget": 0.5}, "fallbacks", None, False),
        (Fact.PACKING_RULED_OUT, {"budget": 0.5, "pack": True}, "fallbacks", STOCK, True),
        (Fact.NO_TABLES, {}, "fallbacks", None, False),
        (Fact.NO_TABLES, {"tables": True}, "fallbacks", STOCK, True),
    ],
)
def test_what_follows_from_a_fact(fact, options, field, warning, fails_if_strict):
    context = Context.begin("loop", Options(**options), set())
    assert warnings_of(context, fact) == ([warning] if warning else [])
    assert warnings_of(context, fact) == []
    for name in ("applied", "notes", "fallbacks"):
        assert getattr(context.report, name) == (["why"] if name == field else [])

    strict = Context.begin("loop", Options(strict=True, **options), None)
    if fails_if_strict:
        with pytest.raises(FallbackError, match="why; strict=True forbids"):
            strict.state(fact, "why")
    else:
        assert warnings_of(strict, fact) == []


def test_packing_may_be_ruled_out_quietly_beside_another_saving():
    context = Context.begin("loop", Options(), set())
    context.state(Fact.SAVING, "something")
    assert warnings_of(context, Fact.PACKING_RULED_OUT) == []


def test_calls_that_share_their_memory_log_a_line_once(caplog):
    warned = set()
    with caplog.at_level(logging.WARNING, "cfgcache"):
        for _ in range(2):
            Context.begin("loop", Options(), warned).state(Fact.SLOW_CALL, "why")
    assert caplog.messages == ["cfgcache: why"]


def test_a_failed_call_still_delivers_its_report():
    reports = []
    context = Context.begin("loop", Options(on_report=reports.append), None)
    with pytest.raises(ValueError, match="broken"), context.reporting():
        raise ValueError("broken")
    assert reports == [context.report]
    assert context.report.error == "ValueError: broken" and context.report.seconds > 0
