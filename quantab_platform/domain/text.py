"""Rules for names, and ways to put users' text and counts into messages."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

from quantab_platform.errors import InputError

MAX_NAME_LENGTH = 128
MAX_TEXT_LENGTH = 2_000

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out the characters that would move a terminal's cursor or start a new log line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def shell_word(text: object) -> str:
    """Quote a name for a command that a message tells the user to type."""
    return shlex.quote(printable(text))


def counted(count: float, noun: str) -> str:
    return f"{count:,}".removesuffix(".0") + f" {noun}{'' if count == 1 else 's'}"


def check_text(what: str, text: str | None, limit: int = MAX_TEXT_LENGTH) -> None:
    """Refuse text that is too long or is not one printable line."""
    if text is None:
        return
    if len(text) > limit:
        raise InputError(f"The {what} has {len(text):,} characters. Shorten it to {limit:,} or fewer.")
    if _UNPRINTABLE.search(text):
        raise InputError(f"The {what} {text!r} holds a control character. Remove it.")


def check_name(what: str, name: str) -> None:
    """Refuse what cannot name a metric, experiment, variant, dimension, destination or source."""
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"The {what} must be text that is not empty, not {name!r}.")
    check_text(what, name, MAX_NAME_LENGTH)
    if name != name.strip():
        raise InputError(f"The {what} {name!r} starts or ends with a space. Use {name.strip()!r}.")


def check_distinct(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise InputError(f"The {what} {name!r} is given {count} times. Give it once.")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value not in (allowed := list(choices)):
        raise InputError(f"Unknown {what} {value!r}. Use one of: {', '.join(allowed)}.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that names the closest known name; or nothing when none is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = get_close_matches(name[:MAX_NAME_LENGTH].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def parse_pairs(what: str, texts: Iterable[str]) -> dict[str, str]:
    """Read repeated `NAME=VALUE` options. A value may itself hold `=`."""
    pairs = []
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"Cannot read the {what} {text!r}. Write it as NAME=VALUE.")
        pairs.append((name, value))
    check_distinct(what, (name for name, _ in pairs))
    return dict(pairs)
