"""What a cell of the study is, how it is run, and how its outcomes are judged."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from quantab_platform.stats.options import Options

RUNS = 2000
# A rate fails when it would be this unlikely at its limit.
SIGNIFICANCE = 0.001


@dataclass(frozen=True)
class Limits:
    """What a column's figure must lie within. `summary` makes it a figure other than a rate."""

    low: float = -np.inf
    high: float = np.inf
    summary: Callable | None = None

    def judge(self, outcomes):
        if self.summary:
            value = float(self.summary(np.array(outcomes, float)))
            return value, self.low <= value <= self.high
        hits, runs = int(sum(outcomes)), len(outcomes)
        too_many = stats.binom.sf(hits - 1, runs, min(self.high, 1)) < SIGNIFICANCE
        too_few = stats.binom.cdf(hits, runs, max(self.low, 0)) < SIGNIFICANCE
        return hits / runs, not (too_many or too_few)


@dataclass(frozen=True)
class Cell:
    """`trial(rng)` simulates once, and yields (statistic, column, outcome). None stands for no result."""

    table: str
    name: str
    trial: Callable
    limits: Mapping[str, Limits] = field(default_factory=dict)
    runs: int = RUNS

    @property
    def key(self):
        return f"{self.table}: {self.name}"

    def run(self, runs=None):
        """Give one figure for each statistic and column. A run's seed is its number and the cell's name."""
        runs, outcomes = runs or self.runs, defaultdict(list)
        for number in range(runs):
            for *place, outcome in self.trial(np.random.default_rng([zlib.crc32(self.key.encode()), number])):
                outcomes[tuple(place)].append(outcome)
        return [self._figure(*place, found, runs) for place, found in outcomes.items()]

    def _figure(self, statistic, column, outcomes, runs):
        given = [outcome for outcome in outcomes if outcome is not None]
        # Any method but the default may refuse data that it cannot handle.
        value, holds = (
            self.limits.get(column, Limits()).judge(given) if given else (None, column != "cluster-score")
        )
        return {
            "statistic": statistic,
            "column": column,
            "value": value,
            "holds": holds,
            "given": len(given) / runs,
        }


def seeded(rng, **settings):
    # 199 resamples put 5 beyond each end of a 95% interval, and keep the study affordable.
    return Options(seed=int(rng.integers(2**32)), resamples=199, **settings)


def level_of(statistic):
    return float(statistic[1:]) / 100


def markdown(results):
    """Lay out [(cell, figures)] as one table for each part of the study."""
    tables = defaultdict(lambda: defaultdict(dict))
    for cell, figures in results:
        for figure in figures:
            tables[cell.table][cell.name, figure["statistic"]][figure["column"]] = _text(figure)
    lines = []
    for title, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        lines += [
            f"### {title}",
            "",
            _line("Data", "Statistic", *columns),
            "|---|---|" + "--:|" * len(columns),
        ]
        lines += [_line(*place, *(row.get(column, "") for column in columns)) for place, row in rows.items()]
        lines.append("")
    return "\n".join(lines)


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def _text(figure):
    text = "refused" if figure["value"] is None else f"{100 * figure['value']:.1f}"
    if 0 < figure["given"] < 0.995:
        text += f" (of {figure['given']:.0%})"
    return text if figure["holds"] else f"**{text} fails**"
