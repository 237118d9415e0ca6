"""Decides what follows from each kind of fact: a line in the report, a log line, a warning or an error.

Layers and loops only state facts, through `Context.state`. None of them looks at `strict`, warns or logs.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from .options import Options
from .report import Report

STOCK_PATH = "using the stock path"


class Fact(Enum):
    """Names the kinds of thing that can happen in a call."""

    SAVING = auto()  # a saving was made
    NOTE = auto()  # something explains the result, and asks for no action
    SLOW_CALL = auto()  # the call took longer than its user expects
    DOUBT = auto()  # this call's result may be poor
    CAUTION = auto()  # results of this kind may be poor, and the report shows that already
    LEFT_TO_STOCK = auto()  # stock does work that nobody would expect to be saved
    FALLBACK = auto()  # a saving that the user counts on was lost
    OVERSPEND = auto()  # the call computes more than its budget
    ODD_SAMPLE = auto()  # a saving was lost through this sample, and not through the set-up

    # These are a FALLBACK where the user counts on the saving, and otherwise LEFT_TO_STOCK.
    UNKNOWN_MODEL = auto()  # no family knows the denoiser
    COMPILED_MODEL = auto()  # a compiled denoiser lost its exact savings
    NOT_PACKED = auto()  # the branches' arguments do not allow one pass
    PACKING_RULED_OUT = auto()  # the way that the model is run does not allow one pass
    NO_TABLES = auto()  # modulation cannot be computed ahead


@dataclass(frozen=True)
class Consequence:
    """Says what follows from a fact. A log line or a warning is given once for each handle."""

    listed_in: Literal["applied", "notes", "fallbacks"] | None = None  # a field of the report
    logs: bool = False
    warns: bool = False
    fails_if_strict: bool = False
    instead: str | None = None  # what cfgcache does now, unless the caller says; None for no fallback


CONSEQUENCES = {
    Fact.SAVING: Consequence("applied"),
    Fact.NOTE: Consequence("notes"),
    Fact.SLOW_CALL: Consequence(logs=True),
    Fact.DOUBT: Consequence("notes", warns=True),
    Fact.CAUTION: Consequence(warns=True),
    Fact.LEFT_TO_STOCK: Consequence("fallbacks"),
    Fact.FALLBACK: Consequence("fallbacks", warns=True, fails_if_strict=True, instead=STOCK_PATH),
    Fact.OVERSPEND: Consequence("fallbacks", warns=True, fails_if_strict=True, instead="spending more than the budget"),
    # `strict` is for faults of the set-up, and must not fail a server on one image.
    Fact.ODD_SAMPLE: Consequence("fallbacks", warns=True, instead=STOCK_PATH),
}


def consequence_of(fact: Fact, options: Options, report: Report) -> Consequence:
    """Returns what follows from a fact in a call with these options and this report so far."""
    if fact not in CONSEQUENCES:
        fact = Fact.FALLBACK if _is_counted_on(fact, options, report) else Fact.LEFT_TO_STOCK
    return CONSEQUENCES[fact]


def _is_counted_on(lost: Fact, options: Options, report: Report) -> bool:
    """Returns whether the user asked for the lost saving by name, or is left with no other."""
    match lost:
        case Fact.UNKNOWN_MODEL:
            return not options.predicts and options.group is None
        case Fact.COMPILED_MODEL:
            return not options.predicts
        case Fact.NOT_PACKED:
            return options.pack is True
        case Fact.PACKING_RULED_OUT:
            return options.pack is True or not (report.applied or options.predicts)
        case Fact.NO_TABLES:
            return options.tables is True
    raise ValueError(f"{lost} has no consequence")
