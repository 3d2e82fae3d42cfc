"""One false-positive budget for all of an experiment's comparisons."""

from dataclasses import replace

from quantab_platform.errors import InputError
from quantab_platform.stats.options import SMALLEST_ALPHA, Options


def share(options: Options, part: float) -> Options:
    """Give one of several tests of the same question its part of alpha."""
    alpha = max(options.alpha * part, SMALLEST_ALPHA)
    record = {"name": "bonferroni", "family_alpha": options.alpha, **(options.correction or {})}
    return replace(options, alpha=alpha, correction={**record, "view_share": part, "effective_alpha": alpha})


def correct(options: Options, *, variants: int = 1, measures: int = 1, phases: int = 1) -> Options:
    """Lower `options.alpha` to the level for one comparison, and record how.

    Within a phase this is Bonferroni's correction. It holds under any dependence, for intervals as well as
    p-values, and at every look. Later phases cannot be foreseen, and most experiments have none, so the
    first keeps its whole budget and phase k gets 1/k² of it. Any number of phases then spends under 1.65
    budgets, and `alpha_spent` records the total so far.

    Args:
        variants: The treatments that are compared with control.
        measures: The statistics, guardrails or segments tested for each.
        phases: The number of this phase, from 1.
    """
    if min(variants, measures, phases) < 1:
        raise InputError(
            f"variants, measures and phases must each be 1 or more; got {variants}, {measures} and {phases}."
        )
    family_size = variants * measures
    if family_size == phases == 1:
        return options
    alpha = options.alpha / (family_size * phases**2)
    record = {
        "name": "bonferroni",
        "family_alpha": options.alpha,
        "family_size": family_size,
        "variants": variants,
        "measures": measures,
        "phase": phases,
        "effective_alpha": alpha,
        "alpha_spent": options.alpha * sum(1 / phase**2 for phase in range(1, phases + 1)),
    }
    if options.correction is not None:
        record["within"] = options.correction
    return replace(options, alpha=alpha, correction=record)
