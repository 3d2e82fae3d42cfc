"""Pages: each is one document with no script and no outside resource."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache, partial
from importlib.resources import files
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape

from quantab_platform.analysis.model import Request
from quantab_platform.domain.text import counted, printable, shell_word
from quantab_platform.domain.times import brief_time, iso
from quantab_platform.reporting import advice, grid
from quantab_platform.reporting.content import ReportContent
from quantab_platform.reporting.html import figures
from quantab_platform.words import aa, curves, health, numbers, segments, sentences, views
from quantab_platform.words.experiments import describe_state
from quantab_platform.words.outlook import describe_outlook


def inline(*names: str) -> Markup:
    """These style sheets or scripts, as a page holds them."""
    return Markup(
        "".join(files(__package__).joinpath("templates", name).read_text("utf-8") for name in names)
    )


def policy(**allowed: str) -> str:
    """The content security policy of a page that may use just this `style`, and any `script`."""
    hashes = {
        kind: base64.b64encode(hashlib.sha256(text.encode()).digest()) for kind, text in allowed.items()
    }
    sources = (f"{kind}-src 'sha256-{digest.decode()}'" for kind, digest in hashes.items())
    return "; ".join(["default-src 'none'", *sources, "img-src data:", "base-uri 'none'"])


_STYLE = inline("style.css", "report.css")
POLICY = policy(style=_STYLE)


def report_page(report: ReportContent, *, served: bool = False) -> str:
    """A page that is `served` links to the overview, to its segments and phases, and to its downloads."""
    link = partial(_query, report.analysis.request) if served else None
    return templates().get_template("report.html").render(report=report, link=link)


def on_store(page: str, quantab: str) -> str:
    """The page with each command starting as `quantab`. Users' text is escaped, so it has no such tag."""
    return page.replace("<code>quantab ", f"<code>{escape(quantab)} ")


def _query(request: Request, where: Mapping[str, str] | None = None, **changes: object) -> str:
    """The address of this report with more filters, or other parameters."""
    parameters = {
        "by": request.by,
        "where": [f"{name}={value}" for name, value in {**request.where, **(where or {})}.items()],
        "since": request.since and iso(request.since),
        "until": request.until and iso(request.until),
        "phase": request.phase,
    } | changes
    return "?" + urlencode({name: value for name, value in parameters.items() if value}, doseq=True)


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
    environment.globals.update(grid=grid, views=views, action_labels=advice.LABELS, counted=counted)
    environment.globals.update(describe_outlook=describe_outlook, describe_state=describe_state)
    environment.globals.update(style=_STYLE, policy=POLICY)
    environment.filters.update(
        time=brief_time,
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
