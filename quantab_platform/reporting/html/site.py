"""The pages that only a server shows: the overview, and what a browser gets instead of an error's JSON."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from quantab_platform.reporting.html.pages import inline, policy, templates
from quantab_platform.words import overview

if TYPE_CHECKING:
    from quantab_platform.monitoring.status import Status

_STYLE, _SCRIPT = inline("style.css", "site.css"), inline("overview.js")
POLICY = policy(style=_STYLE, script=_SCRIPT)


def overview_page(status: "Status", first_steps: Sequence[tuple[str, str]]) -> str:
    """`first_steps` are what a store with no experiment shows: each a purpose and its command."""
    return _render("overview.html", status=status, first_steps=first_steps, words=overview, script=_SCRIPT)


def error_page(title: str, paragraphs: Sequence[str], links: Sequence[tuple[str, str]]) -> str:
    """`links` are the ways on: each a label and its address."""
    return _render("error.html", title=title, paragraphs=paragraphs, links=links)


def _render(template: str, **context: Any) -> str:
    return templates().get_template(template).render(context, style=_STYLE, policy=POLICY)
