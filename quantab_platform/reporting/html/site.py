"""The pages that only a server shows: the overview, and what a browser gets instead of an error's JSON."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from quantab_platform.reporting.html.pages import templates
from quantab_platform.words import overview

if TYPE_CHECKING:
    from quantab_platform.monitoring.status import Status


def _asset(name: str) -> str:
    return files(__package__).joinpath(f"templates/{name}").read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _asset("style.css") + _asset("site.css"), _asset("overview.js")
POLICY = (
    f"default-src 'none'; style-src {_allowed(_STYLE)}; script-src {_allowed(_SCRIPT)}; "
    "img-src data:; base-uri 'none'"
)


def overview_page(status: "Status", first_steps: Sequence[tuple[str, str]]) -> str:
    """`first_steps` are what a store with no experiment shows: each a purpose and its command."""
    return _render(
        "overview.html", status=status, first_steps=first_steps, words=overview, script=Markup(_SCRIPT)
    )


def error_page(title: str, paragraphs: Sequence[str], links: Sequence[tuple[str, str]]) -> str:
    """`links` are the ways on: each a label and its address."""
    return _render("error.html", title=title, paragraphs=paragraphs, links=links)


def _render(template: str, **context: Any) -> str:
    return templates().get_template(template).render(context, style=Markup(_STYLE), policy=POLICY)
