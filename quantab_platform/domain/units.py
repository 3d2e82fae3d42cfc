"""Amounts with units: shares, times and sizes."""

import re
from decimal import Decimal
from typing import Annotated

from quantab_platform.errors import InputError

Share = Annotated[float, "a fraction, written as a percentage"]

_AMOUNT = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) ?([^\d\s.,+-].{0,31})?")
_NANOSECONDS = {
    1: "ns nanosecond nanoseconds",
    10**3: "us µs μs microsecond microseconds",
    10**6: "ms msec millisecond milliseconds",
    10**9: "s sec secs second seconds",
    60 * 10**9: "min minute minutes",
    3_600 * 10**9: "h hour hours",
}
_BYTES = {
    1: "b byte bytes",
    10**3: "kb",
    10**6: "mb",
    10**9: "gb",
    2**10: "kib",
    2**20: "mib",
    2**30: "gib",
}
_FAMILIES = [
    {name: size for size, names in family.items() for name in names.split()}
    for family in (_NANOSECONDS, _BYTES)
]


def split_amount(text: str) -> tuple[float, str] | None:
    """The number and unit of text such as `100ms`, or None when it is not a non-negative amount."""
    match = _AMOUNT.fullmatch(text.strip())
    return None if match is None else (float(match[1]), match[2] or "")


def scaled(amount: float, multiplier: int, divisor: int = 1) -> float:
    """Scale in decimal, so that 7% is 0.07 and not a float beside it."""
    return float(Decimal(str(amount)) * multiplier / divisor)


def convert(amount: float, unit: str, target: str) -> float | None:
    """The amount in the `target` unit, or None when the two units do not measure the same thing."""
    unit, target = unit.lower(), target.lower()
    if unit == target:
        return amount
    for sizes in _FAMILIES:
        if unit in sizes and target in sizes:
            return scaled(amount, sizes[unit], sizes[target])
    return None


def plain_number(amount: float) -> str:
    """Every digit of a number, with no exponent and no trailing zeros."""
    return f"{Decimal(str(amount)).normalize():f}"


def format_share(share: float) -> str:
    return f"{plain_number(round(scaled(share, 100), 4))}%"


def parse_share(what: str, text: str | float) -> float:
    """Read `2%` or `0.02` as a fraction. The text `1` could mean either 1% or everyone, and is refused."""
    amount, unit = split_amount(text) or (-1, "") if isinstance(text, str) else (text, "")
    share = scaled(amount, 1, 100) if unit == "%" else float(amount)
    if unit not in ("", "%") or not 0 <= share <= 1 or text == "1":
        raise InputError(f"Cannot read the {what} {text!r}. Write a percentage up to 100%, such as 5%.")
    return share
