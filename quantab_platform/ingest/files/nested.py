"""Cells that hold an object, or its JSON text, and the dotted paths to what is inside."""

from collections.abc import Iterator
from contextlib import suppress

import orjson

_LISTED_DEPTH = 4


def inside(cell: object, path: str) -> object:
    """What lies at a path such as `page.url`, or None. A key may itself hold dots."""
    members = _members(cell)
    if path in members:
        return members[path]
    for key, member in members.items():
        if path.startswith(f"{key}.") and (found := inside(member, path[len(key) + 1 :])) is not None:
            return found
    return None


def paths(name: str, cell: object, depth: int = _LISTED_DEPTH) -> Iterator[str]:
    """The paths under a column's name, for a message. A cell that is no object has none."""
    for key, member in _members(cell).items() if depth else ():
        yield from [*paths(f"{name}.{key}", member, depth - 1)] or [f"{name}.{key}"]


def _members(cell: object) -> dict[str, object]:
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        with suppress(orjson.JSONDecodeError):
            cell = orjson.loads(cell)
    return cell if isinstance(cell, dict) else {}
