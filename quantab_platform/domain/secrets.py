"""Settings that may hold a credential, written either in place or as `env:NAME`."""

import re
from collections.abc import Mapping

from quantab_platform.domain.text import MAX_TEXT_LENGTH, printable, shell_word
from quantab_platform.errors import InputError

_REFERENCE = re.compile(r"env:([A-Za-z_]\w*)", re.ASCII)
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")
# Our own advice spells the placeholder PASSWORD, which should stay readable.
_PASSWORD = re.compile(r"(://[^\s:/]{0,256}:)(?!PASSWORD@)[^\s]{0,1024}(?=@)")
_SECRET_NAME = r"[?&;]\w{0,32}(?:password|pwd|token|secret)="
_SECRET_PARAMETER = re.compile(rf"(?i)({_SECRET_NAME})[^\s&;'\"]+")
_HIDDEN = "***"
# In text that is one URL and nothing else, a password may hold spaces and quotes too.
_SECRETS_OF_URL = (re.compile(rf"(?i)({_SECRET_NAME})[^&]+"), re.compile(r"(?s)(://[^:/]*:).+(?=@)"))


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def reveal(text: str, environment: Mapping[str, str]) -> str:
    """The value itself, looked up in `environment` if it is written `env:NAME`."""
    reference = _REFERENCE.fullmatch(text)
    if reference is None:
        return text
    if not environment.get(reference[1]):
        raise InputError(f"The environment variable {reference[1]} is not set. Export it and try again.")
    return environment[reference[1]]


def conceal(text: str) -> str:
    """The part that may be shown: of a URL only the scheme, since services put tokens everywhere else."""
    if is_reference(text):
        return text
    scheme = _SCHEME.match(text)
    return f"{scheme[0] if scheme else ''}{_HIDDEN}"


def scrub(message: str) -> str:
    """Hide the passwords and tokens of any URL that a message quotes."""
    return _SECRET_PARAMETER.sub(rf"\1{_HIDDEN}", _PASSWORD.sub(rf"\1{_HIDDEN}", message))


def command_on(database_url: str) -> str:
    """The start of a command on this store, with PASSWORD in the place of any secret."""
    for secret in _SECRETS_OF_URL:
        database_url = secret.sub(r"\1PASSWORD", database_url)
    return f"quantab --db {shell_word(database_url)}"


def check_url(what: str, text: str) -> None:
    """Refuse what is neither a URL nor a reference to one, without repeating it."""
    is_url = _SCHEME.match(text) and len(text) <= MAX_TEXT_LENGTH and printable(text) == text
    if not (is_url or is_reference(text)):
        raise InputError(
            f"The url of {what} must look like scheme://... on one line of at most {MAX_TEXT_LENGTH:,} "
            "characters, or name an environment variable as env:NAME."
        )
