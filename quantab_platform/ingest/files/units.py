"""The units that a file states for its values, and their conversion to those of the metrics."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantab_platform.domain.text import printable, shell_word
from quantab_platform.domain.units import convert
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.workspace import literal

_BRACKETED = re.compile(r"(?<=\w)\s*(\([^()]*\)|\[[^\[\]]*\])\s*$")
_WORD_BREAK = re.compile(r"[\s_./-]+|(?<=[a-z]{2})(?=[A-Z])")
# At the end of a name, these as likely mean a minimum, a height or a variant.
_UNCLEAR_ENDINGS = ("min", "h", "b")
# A metric without a unit takes these as they are, since nearly every other source will send the same.
_USUAL = ("ms", "bytes")


class Stated(NamedTuple):
    """A unit that some of a metric's values are in, and the SQL condition that picks those rows."""

    metric: str
    unit: str
    condition: str


def split_label(name: str) -> tuple[str, str]:
    """A column's name without the brackets at its end, and what they hold."""
    found = _BRACKETED.search(name)
    return (name[: found.start()], found[1][1:-1].strip()) if found else (name, "")


def is_unit(text: str) -> bool:
    return any(convert(1, text, usual) for usual in _USUAL)


def named_unit(name: str) -> str | None:
    """The unit of time or size in a name such as `Value (s)`, `load_seconds` or `sizeKb`."""
    bare, label = split_label(name[:200])
    if is_unit(unit := label.removeprefix("in ")):
        return unit
    *others, last = _WORD_BREAK.split(bare.lower() if bare.isupper() else bare)
    is_rate = bool(others) and (others[-1].lower() == "per" or bare.endswith(f"/{last}"))
    return last if is_unit(last) and last.lower() not in _UNCLEAR_ENDINGS and not is_rate else None


def scale_sql(source: str, stated: Sequence[Stated], unit_of: Callable[[str], str]) -> str | None:
    """SQL for what to multiply a row's value by, or None if every value is in its metric's unit already."""
    factors = {each.condition: _factor(source, each, unit_of(each.metric)) for each in stated}
    cases = [f"WHEN {rows} THEN {literal(by)}::DOUBLE" for rows, by in sorted(factors.items()) if by != 1]
    return f"CASE {' '.join(cases)} END" if cases else None


def _factor(source: str, stated: Stated, target: str) -> float:
    metric, unit, _ = stated
    name = printable(metric[:200])
    if not target:
        if any(convert(1, unit, implied) == 1 for implied in (named_unit(metric) or "", *_USUAL)):
            return 1
        raise InputError(
            f"{source} gives values in {unit}, but the unit of {name} is not known. Declare it with "
            f"`quantab metric add {shell_word(name)} --unit {unit}` (`metric set`, if it exists), or with "
            "the unit of its other events, such as ms. Then load the file again, and values are converted."
        )
    factor = convert(1, unit, target)
    if factor is None and is_unit(target):
        raise InputError(
            f"{source} gives values in {unit}, but {name} is measured in {target}. "
            "Check the metric, and the column that its values are read from."
        )
    return factor or 1
