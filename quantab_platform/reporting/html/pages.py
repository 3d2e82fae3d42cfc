"""Pages: each is one document with no script and no outside resource."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from quantab_platform.domain.text import printable, shell_word
from quantab_platform.domain.times import brief_time, parse_time
from quantab_platform.reporting.content import ReportContent
from quantab_platform.reporting.html import figures
from quantab_platform.words import aa, curves, health, numbers, segments, sentences

_STYLE = files(__package__).joinpath("templates/style.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = "; ".join(
    ["default-src 'none'", f"style-src 'sha256-{_STYLE_HASH}'", "img-src data:", "base-uri 'none'"]
)


def report_page(report: ReportContent, dimensions: Sequence[str] | None = None) -> str:
    """With `dimensions`, the page is being served, and links to the overview, segments and downloads."""
    return templates().get_template("report.html").render(report=report, dimensions=dimensions)


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(aa=aa, curves=curves, figures=figures, health=health)
    environment.globals.update(numbers=numbers, segments=segments, sentences=sentences)
    environment.globals.update(style=Markup(_STYLE), policy=POLICY)
    environment.filters.update(
        time=lambda moment: "never" if moment is None else brief_time(parse_time(moment)),
        commands=_with_commands,
        shell_word=shell_word,
        url_part=lambda text: quote(text, safe=""),
    )
    environment.tests["web_address"] = lambda text: text.lower().startswith(("https://", "http://"))
    return environment


def _with_commands(message: str) -> Markup:
    """Set the commands that a message puts in backticks as code."""
    pieces = enumerate(re.split(r"`(quantab [^`]*)`", printable(message)))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if place % 2 else piece for place, piece in pieces
    )


def _visible(value: object) -> object:
    """Spell out control characters, such as one that would reverse the text after a name."""
    return value if isinstance(value, Markup) else printable(value)
