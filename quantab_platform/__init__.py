"""A/B tests on percentile metrics, with inference at the level of the user."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantab_platform.errors import QuantabError
from quantab_platform.version import __version__

if TYPE_CHECKING:
    from quantab_platform.client import Client
    from quantab_platform.ingest.files.comparison import compare_table
    from quantab_platform.platform import Platform
    from quantab_platform.stats.compare import compare
    from quantab_platform.stats.results import Result
    from quantab_platform.stats.sample import History, Sample

__all__ = [
    "Client",
    "History",
    "Platform",
    "QuantabError",
    "Result",
    "Sample",
    "__version__",
    "compare",
    "compare_table",
]

# Loaded on first use, so that the client and `quantab --help` import neither NumPy nor SQLAlchemy.
_HOMES = {
    "Client": "client",
    "History": "stats.sample",
    "Platform": "platform",
    "Result": "stats.results",
    "Sample": "stats.sample",
    "compare": "stats.compare",
    "compare_table": "ingest.files.comparison",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
