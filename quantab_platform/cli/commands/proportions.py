"""`quantab proportions`: two shares of users, from their counts."""

import re
from typing import Annotated

import typer

from quantab_platform.cli.common import JsonOption, print_json, say

app = typer.Typer()

_COUNT = r"\s*(\d{1,18}|\d{1,3}(?:[,_]\d{3}){1,5})\s*"


def _counts(text: str) -> tuple[int, int]:
    match = re.fullmatch(f"{_COUNT}/{_COUNT}", text)
    if match is None:
        raise typer.BadParameter(
            f"Cannot read {text!r}. Write affected users over all users, like 1796/6000."
        )
    affected, users = (int(count.replace(",", "")) for count in match.groups())
    return affected, users


@app.command()
def proportions(
    control: Annotated[
        str, typer.Argument(metavar="CONTROL", help="Affected users / all users, as in 1796/6000.")
    ],
    treatment: Annotated[str, typer.Argument(metavar="TREATMENT", help="The same for the treatment.")],
    alpha: Annotated[float, typer.Option(help="The false-positive rate.")] = 0.05,
    as_json: JsonOption = False,
) -> None:
    """Compare two shares with the two-proportion test. Count users, not events."""
    from quantab_platform.reporting.terminal.results import render_results
    from quantab_platform.stats.methods.proportion import compare_proportions

    result = compare_proportions(_counts(control), _counts(treatment), alpha=alpha)
    if as_json:
        print_json({"results": [result.to_dict()]})
    else:
        say(render_results([result]))
