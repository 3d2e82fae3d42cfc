"""Results in a REPL or a notebook: the terminal's text, and the same cells as HTML tables."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from quantab_platform.reporting.terminal import aa, files, gates, plans, results, status
from quantab_platform.reporting.terminal.layout import Line, Text

# By the name of each class that is `Shown`, since some are from the layers above.
_RENDERERS: dict[str, Callable[[Any], Text]] = {
    "AAReport": aa.render_aa,
    "Analysis": results.render_analysis,
    "Comparison": files.render_comparison,
    "Gate": gates.render_gate,
    "IngestReport": files.render_ingest,
    "PlanReport": plans.render_plan,
    "Report": gates.render_report,
    "Result": lambda result: results.render_results([result]),
    "Status": status.render_status,
}
# Jupyter would otherwise typeset whatever lies between two dollar signs.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def as_text(shown: object) -> Text:
    name = next(kind.__name__ for kind in type(shown).__mro__ if kind.__name__ in _RENDERERS)
    return _RENDERERS[name](shown)


def as_html(shown: object) -> str:
    tables = "".join(map(_table, as_text(shown).blocks))
    return f'<div class="{_NO_MATHS}">{tables}</div>'


def _table(lines: Sequence[Line]) -> str:
    width = max(len(line.cells) for line in lines)
    # The line that opens a longer block is its title.
    titled = len(lines) > 1 and len(lines[0].cells) == 1
    rows = (_row(line, width, line.heading or (titled and not place)) for place, line in enumerate(lines))
    return f'<table style="margin:0 0 1em;max-width:60em;table-layout:auto">{"".join(rows)}</table>'


def _row(line: Line, width: int, heading: bool) -> str:
    tag, last = "th" if heading else "td", len(line.cells) - 1
    cells = (
        f'<{tag} colspan="{width - last if place == last else 1}" '
        f'style="text-align:{"right" if place in line.right else "left"}">{escape(cell)}</{tag}>'
        for place, cell in enumerate(line.cells)
    )
    return f"<tr>{''.join(cells)}</tr>"
