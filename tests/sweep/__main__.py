"""Runs every swept pipeline class under a budget of 0.5, and prints which take it."""

import textwrap
import warnings

import diffusers

from cfgcache.report import first_line

from .budgets import under_budget
from .catalogue import MODULAR, ORDINARY, RECIPES, lacking


def refusal(name):
    """None if passes were predicted."""
    if reason := lacking(name):
        return f"not run, since {reason}"
    try:
        _, report = under_budget(name)
    except Exception as error:
        return f"raised {type(error).__name__}: {first_line(error)}"
    exact_modes = RECIPES[name].outcome.reason
    reasons = [reason for reason in report.fallbacks if not (exact_modes and exact_modes in reason)]
    return None if report.passes_predicted else "; ".join(reasons)


def main():
    diffusers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for title, recipes in {"guided": ORDINARY, "modular": MODULAR}.items():
        found = {name: refusal(name) for name in sorted(recipes) if "-" not in name}
        taken = [name for name, reason in found.items() if reason is None]
        print(f"{len(taken)} of the {len(found)} {title} pipelines that are swept take a budget:")
        print(textwrap.indent(textwrap.fill(", ".join(taken), 116), "  "))
        print(f"{len(found) - len(taken)} do not:")
        print(*(f"  {name}: {reason}\n" for name, reason in found.items() if reason is not None), sep="")


if __name__ == "__main__":
    main()
