"""The one thing that a report suggests trying next."""

from cfgcache.budget import MIN_COMPUTED_STEPS
from cfgcache.report import Report


def next_step(report: Report, steps: int) -> str | None:
    """After a call of so many steps, which a budget could serve."""
    if report.profile:
        return (
            None if report.expected_psnr else "cfgcache.calibrate with this call's arguments, for a profile that fits"
        )
    if report.budget < 1 and not report.exact and report.steps.count("F") > MIN_COMPUTED_STEPS:
        return f"cfgcache.compare(pipe, prompts, budget={report.budget:g}) shows what this budget does to the image"
    if report.budget < 1 and not 0 < report.steps.count("F") <= MIN_COMPUTED_STEPS:
        return None  # the report says what stood in its way
    if report.budget < 1 or steps <= MIN_COMPUTED_STEPS:
        profile = "cfgcache.calibrate(pipe, prompts, psnr=40) fits a profile"
        return f"{profile}, which can run fewer than a budget's {MIN_COMPUTED_STEPS} steps" if steps > 2 else None
    budget = max(0.5, -(-100 * MIN_COMPUTED_STEPS // steps) / 100)
    return f"enable(pipe, budget={budget:g}) runs {budget:.0%} of the passes, and changes the image a little"
