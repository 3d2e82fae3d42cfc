"""Writes docs/cli.md from the commands' help: `python -m tests.docs.cli_reference`."""

from pathlib import Path

import typer

from quantab_platform.cli.main import app

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"
WIDTH = 100
INTRODUCTION = """\
# Command reference

<!-- Generated from the help by `python -m tests.docs.cli_reference`. -->

`--db URL` goes before the command. With `--json`, standard output holds one document, and progress, notes
and logs go to standard error.

| Exit code | Meaning |
|---|---|
| 0 | Fine. |
| 1 | Failed. The message gives the cause and the next step. |
| 2 | Wrong usage. |
| 3 | Ran, and found something wrong: rejected rows, a breached guardrail, a failed A/A or health check. |
| 4 | `check` only: undecided. |
| 130 | Interrupted. |
"""


def walk(command=None, name="quantab", parent=None):
    """Yield a context for the root command and for every command under it."""
    command = command or typer.main.get_command(app)
    settings = {**command.context_settings, "terminal_width": WIDTH, "max_content_width": WIDTH}
    context = typer.Context(command, info_name=name, parent=parent, **settings)
    yield context
    if isinstance(command, typer.core.TyperGroup):
        for child in command.list_commands(context):
            yield from walk(command.get_command(context, child), child, context)


def render():
    sections = [INTRODUCTION]
    for context in walk():
        path = " ".join(reversed([each.info_name for each in _lineage(context)]))
        heading = "###" if path.count(" ") > 1 else "##"
        sections.append(f"{heading} {path}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


def _lineage(context):
    while context is not None:
        yield context
        context = context.parent


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
