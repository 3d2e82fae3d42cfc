"""What counts as an id, and how it is spelled. Ingest and the clients must agree, since ids are hashed.

The browser script repeats these rules, and a test holds it to them.
"""

import re
from datetime import timedelta
from decimal import Decimal

from quantab_platform.domain.times import duration_us

# fmt: off
# How programs print a missing value.
NULL_WORDS = frozenset({
    "NULL", "null", "Null", "None", "none", "NONE", "nil", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A",
    "<NA>", "-", "\\N", "undefined", "(null)", "<null>", "<nil>", "(none)", "(not set)", "[object Object]",
})
# R's word is also a plausible id, so it counts as one on a row that has no other.
R_NULL = "NA"
# Taken as an id, any of these would make one person of everyone who is not logged in.
NOBODY = NULL_WORDS - {R_NULL} | {
    "anonymous", "Anonymous", "AnonymousUser", "anonymousUser", "guest", "Guest", "unknown", "Unknown",
    "false", "False", "00000000-0000-0000-0000-000000000000",
}
# fmt: on

# From here on, a float no longer holds every whole number.
LARGEST_EXACT = 2**53
# Rows with one event id that are further apart than this are separate events: the id was used again.
REVISION_US = duration_us(timedelta(days=14))

# Three zeros are left alone, since 1.000 and 1,000 may be a thousand.
_ZERO_DECIMALS = re.compile(r"(-?(?:0|[1-9]\d*))[.,](?:00?|0{4,})", re.ASCII)
# With neither a point nor a sign, as in 7e10, the text is as likely to be hexadecimal.
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d{1,3})", re.ASCII)


def without_float(text: str) -> str | None:
    """An id as it was before any float printed it: `1001.0` is `1001`. None if digits may have been lost."""
    if zeros := _ZERO_DECIMALS.fullmatch(text):
        number = Decimal(zeros[1])
    elif scientific := _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if len(scientific[1] or "") < int(scientific[2]) or number != int(number):
            return None
    else:
        return text
    return str(int(number)) if -LARGEST_EXACT < number < LARGEST_EXACT else None
