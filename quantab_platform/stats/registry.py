"""The methods by name. A method's code is imported when it is first run.

Another package adds one by pointing an entry point in the group `quantab.methods` at a `MethodSpec`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Inference, Insufficient

if TYPE_CHECKING:
    from quantab_platform.stats.reduce.protocol import Reducer

ENTRY_POINT_GROUP = "quantab.methods"

Infer = Callable[["Reducer", Statistic, Options], Inference | Insufficient]
"""A method. Both arms have at least two users when it is called. It may raise UnsupportedError."""


@dataclass(frozen=True)
class MethodSpec:
    """A method's name, code and reach.

    Attributes:
        infer: The function, or its "module:function" path.
        kinds: The kinds of statistic that it handles: "quantile", "mean" or "over".
        independent: Whether it assumes independent events, and so is valid only with one event a user.
        version: Raised whenever the same data would give different numbers.
    """

    name: str
    infer: Infer | str
    kinds: tuple[str, ...] = ("quantile",)
    independent: bool = False
    version: int = 1

    def load(self) -> Infer:
        function: Infer = resolve_name(self.infer) if isinstance(self.infer, str) else self.infer
        return function


_HERE = "quantab_platform.stats.methods"
_BUILT_IN = {
    spec.name: spec
    for spec in (
        MethodSpec("cluster-score", f"{_HERE}.cluster_score.method:cluster_score", version=2),
        MethodSpec("cluster-delta", f"{_HERE}.delta:cluster_delta", ("quantile", "mean"), version=2),
        MethodSpec("bootstrap", f"{_HERE}.bootstrap.method:bootstrap", version=2),
        MethodSpec("two-proportion", f"{_HERE}.proportion:two_proportion", ("over",), version=2),
        MethodSpec("resampling-free", f"{_HERE}.independent:resampling_free", independent=True),
        MethodSpec("naive", f"{_HERE}.independent:naive", independent=True),
        MethodSpec("order-statistic", f"{_HERE}.independent:order_statistic", independent=True),
    )
}
DEFAULTS = {"quantile": "cluster-score", "mean": "cluster-delta", "over": "two-proportion"}


def names() -> list[str]:
    """List every method, the built-in ones first."""
    return list(dict.fromkeys([*_BUILT_IN, *_plugins()]))


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def get(name: str) -> MethodSpec:
    """Find a method by name. A built-in name cannot be taken over."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in _plugins():
        raise InputError(f"Unknown method {name!r}. Use one of: {', '.join(names())}.")
    try:
        spec = _plugins()[name]()
    except Exception as error:
        raise UnsupportedError(f"The package that adds method {name!r} failed to load: {error}") from error
    if not isinstance(spec, MethodSpec) or spec.name != name:
        raise UnsupportedError(f"The entry point {name!r} must name a MethodSpec called {name!r}.")
    return spec


def choose(statistic: Statistic, name: str | None = None) -> MethodSpec:
    """Give the named method, or the statistic's default, and refuse one that cannot handle it."""
    default = DEFAULTS[statistic.kind]
    spec = get(default if name is None else name)
    if statistic.kind not in spec.kinds:
        raise UnsupportedError(f"Method {spec.name} cannot compare {statistic}. Use {default}, the default.")
    return spec


def assign(name: str | None, statistics: Sequence[Statistic]) -> dict[Statistic, str]:
    """Give a named method the statistics that it can serve, at least one, and the rest their defaults."""
    served = [each for each in statistics if name is not None and each.kind in get(name).kinds] or statistics
    return {each: choose(each, name if each in served else None).name for each in statistics}


@cache
def _plugins() -> dict[str, Callable[[], object]]:
    # Scanning the installed packages takes longer than a small comparison, so only other names pay for it.
    from importlib.metadata import entry_points

    return {point.name: point.load for point in entry_points(group=ENTRY_POINT_GROUP)}
