"""Read-only pages: an overview of the store, and each experiment's report."""

import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, Response

from quantab_platform.domain.text import check_choice, check_name, parse_pairs
from quantab_platform.errors import InputError
from quantab_platform.platform import Platform
from quantab_platform.server.first_steps import command, first_steps
from quantab_platform.store import aa_checks, definitions
from quantab_platform.store.database import Store, commit_number
from quantab_platform.store.monitor import alerts, guardrail_states

if TYPE_CHECKING:
    from quantab_platform.analysis.model import Request
    from quantab_platform.reporting.report import Report

# Under a live feed every view would find new events, so a report is reused for a little while regardless.
REUSE_WHILE_CHANGING = timedelta(seconds=30)
# With no new data, only the clock can change a report, and what matters of that shows at once.
REUSE_WHILE_STILL = timedelta(minutes=10)
_REPORTS_KEPT = 64


@dataclass(frozen=True)
class _Kept:
    report: "Report"
    decisions: object


class Reports:
    """Recent reports. One is built at a time, which bounds the memory and the cores that readers can take."""

    def __init__(self, store: Store) -> None:
        self._store, self._building = store, threading.Lock()
        self._kept: dict[tuple[str, str], _Kept] = {}

    def get(self, key: str, request: "Request | None" = None) -> "Report":
        from quantab_platform.reporting.report import build_report

        asked = repr(request)
        if report := self._reusable(key, asked):
            return report
        with self._building:
            if report := self._reusable(key, asked):
                return report
            decisions, _ = self._state(key)
            report = build_report(self._store, key, request, keep=False)
            self._kept.pop((key, asked), None)
            self._kept[key, asked] = _Kept(report, decisions)
            if len(self._kept) > _REPORTS_KEPT:
                del self._kept[next(iter(self._kept))]
            return report

    def _reusable(self, key: str, asked: str) -> "Report | None":
        kept, (decisions, commit) = self._kept.get((key, asked)), self._state(key)
        if kept is None or kept.decisions != decisions:
            return None
        analysis = kept.report.analysis
        limit = REUSE_WHILE_STILL if commit == analysis.commit else REUSE_WHILE_CHANGING
        is_recent = timedelta(0) <= self._store.now() - analysis.created < limit
        return kept.report if is_recent and not self._has_aged(kept.report) else None

    def _has_aged(self, report: "Report") -> bool:
        from quantab_platform.guardrails.ageing import has_aged

        with self._store.read() as connection:
            return has_aged(connection, report.experiment, report.look, self._store.now())

    def _state(self, key: str) -> tuple[object, int]:
        """What must show at once, such as a stop, a breach or a failed A/A check; and the latest commit."""
        with self._store.read() as connection:
            decisions = (
                experiment := definitions.experiment(connection, key),
                experiment.state(self._store.now()),
                definitions.last_commit_of(connection, "metric"),
                guardrail_states.current(connection, key),
                aa_checks.latest(connection, key),
                [alert.state for alert in alerts.find(connection, experiment=key)],
            )
            return decisions, commit_number(connection)


def create_router(platform: Platform) -> APIRouter:
    """The pages, with relative links so that they work under any prefix. The caller checks the key.

    Reporting is imported at the first view, so that a server which only collects starts without it.
    """
    router, reports, reading = APIRouter(), Reports(platform.store), threading.Lock()

    def show(page: str, policy: str) -> Response:
        from quantab_platform.reporting.html.pages import on_store

        return HTMLResponse(on_store(page, command(platform.store)), headers=page_headers(policy))

    @router.get("/")
    def overview() -> Response:
        from quantab_platform.reporting.html import site

        # Readers at once would each parse every analysis, and take the collector's core.
        with reading:
            page = site.overview_page(platform.status(), first_steps(platform.store))
        return show(page, site.POLICY)

    @router.get("/experiments/{key:path}")
    def experiment(
        key: str,
        by: Annotated[list[str] | None, Query()] = None,
        where: Annotated[list[str] | None, Query()] = None,
        since: str | None = None,
        until: str | None = None,
        phase: str | None = None,
        format: str | None = None,
    ) -> Response:
        from quantab_platform.analysis.model import Request
        from quantab_platform.analysis.segments import DAY
        from quantab_platform.reporting.html.pages import POLICY, report_page
        from quantab_platform.reporting.report import MEDIA_TYPES

        check_name("experiment key", key)
        with platform.store.read() as connection:
            dimensions = definitions.dimensions(connection)
        if phase and not (phase.isdecimal() and len(phase) < 10):
            raise InputError(f"Cannot read the phase {phase!r}. Give its number, as in ?phase=1.")
        request = Request.of(
            by, parse_pairs("filter", where or ()), since, until, phase=int(phase) if phase else None
        )
        for name in request.dimensions:
            check_choice("dimension", name, (*dimensions, DAY))
        for name in request.where:
            check_choice("dimension", name, dimensions)
        if format is None:
            return show(report_page(reports.get(key, request), served=True), POLICY)
        check_choice("format", format, MEDIA_TYPES)
        download = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(key, safe='')}.{format}"}
        return Response(
            reports.get(key, request).render(format),
            headers=page_headers(POLICY) | download,
            media_type=MEDIA_TYPES[format],
        )

    return router


def page_headers(policy: str) -> dict[str, str]:
    return {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "Cache-Control": "no-store",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
