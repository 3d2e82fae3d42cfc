"""What makes a result readable in a REPL and in a notebook."""

from importlib import import_module
from typing import Any


class Shown:
    """A result whose `repr` is what the terminal prints, and which a notebook shows as tables."""

    def __init_subclass__(cls) -> None:
        # A dataclass writes its own `__repr__`, unless the class itself has one.
        cls.__repr__ = Shown.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return str(_display().as_text(self))

    def _repr_html_(self) -> str:
        return str(_display().as_html(self))


def _display() -> Any:
    """Found by name when something is first shown, so that no result depends on the code that words it."""
    return import_module("quantab_platform.reporting.display")
