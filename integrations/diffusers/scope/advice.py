"""The one thing that a report suggests trying next."""

from cfgcache.report import Report

from ..layers.budget.planner import SURE_STEPS


def next_step(report: Report, steps: int) -> str | None:
    """Returns what to try after a call of so many steps that a budget could serve, or None."""
    if report.target_psnr:
        compare = (
            f"cfgcache.compare(pipe, prompts, psnr={report.target_psnr:g}) shows what this target does to the image"
        )
        return None if report.exact or report.profile else compare
    if report.profile:
        return (
            None if report.expected_psnr else "cfgcache.calibrate with this call's arguments, for a profile that fits"
        )
    if report.budget < 1:  # if it saved nothing, the report says what stood in its way
        compare = f"cfgcache.compare(pipe, prompts, budget={report.budget:g}) shows what this budget does to the image"
        return None if report.exact else compare
    if steps <= SURE_STEPS:
        compare = "cfgcache.compare(pipe, prompts, budget=0.75) shows whether a budget beats a shorter run here"
        return compare if steps > 3 else None
    budget = max(0.5, -(-100 * SURE_STEPS // steps) / 100)
    return f"enable(pipe, budget={budget:g}) runs {budget:.0%} of the passes, and changes the image a little"
