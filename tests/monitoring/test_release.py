"""A service with no client of ours goes from its first users to a ship or a stop, with nobody attending."""

from datetime import timedelta
from itertools import count

import numpy as np
import pytest
from fastapi import FastAPI
from openfeature.evaluation_context import EvaluationContext
from opentelemetry.trace import SpanKind
from standardwebhooks import Webhook

from quantab_platform.domain.times import to_us
from tests.support import sdks
from tests.support.collector import call, open_site, running
from tests.support.monitored import add_destination

SECRET = "whsec_" + "c2VjcmV0" * 4
USERS_AN_HOUR = 400


class Shop:
    """A search page that OpenFeature assigns and OpenTelemetry measures, on the store's simulated clock."""

    def __init__(self, site, clock):
        self.app, self.slowdown = FastAPI(), 1
        self.flags, self.traces = sdks.openfeature(site), sdks.traces(site)
        self._clock, self._rng = clock, np.random.default_rng(1)
        self.app.get("/search")(self.search)

    def search(self, user: str):
        span = self.traces.get_tracer("shop").start_span(
            "GET /search", kind=SpanKind.SERVER, attributes={"user.id": user}, start_time=self._now_ns()
        )
        variant = self.flags.get_string_value("search", "unreachable", EvaluationContext(user))
        taken = 200 * self._rng.lognormal(0, 0.1) * (self.slowdown if variant == "indexed" else 1)
        self._clock.advance(timedelta(milliseconds=taken))
        span.end(self._now_ns())
        return variant

    def _now_ns(self):
        return to_us(self._clock()) * 1000


@pytest.fixture
def release(postgres_url, clock, receiver):
    """Runs a rollout to its end, and gives its coverages, what users then get, and the messages sent."""

    def run(slow_from):
        with open_site(postgres_url, clock=clock) as site:
            platform, shop, users = site.platform, Shop(site, clock), count()
            add_destination(platform.store, "on-call", receiver.start().url, SECRET)
            platform.guardrails.add("request_time:p50", tolerance="25%", on_breach="stop", all=True)
            variants = {"control": 50, "indexed": 50}
            platform.experiments.create("search", variants, steps="25%,50%,100%", hold="1h", then="ship")
            with running(shop.app) as url:

                def visits(number):
                    served = set()
                    for _ in range(number):
                        served.add(call(url, f"/search?user=user-{next(users)}").json())
                        clock.advance(timedelta(hours=1) / USERS_AN_HOUR)
                    shop.traces.force_flush()
                    return served

                coverages = []
                while (experiment := platform.experiments.get("search")).state(clock()) == "running":
                    assert len(coverages) < 6, platform.rollout("search")
                    coverages.append(experiment.coverage)
                    shop.slowdown = 3 if experiment.coverage >= slow_from else 1
                    visits(USERS_AN_HOUR)
                    platform.monitor.run_once()
                served = visits(20)
                platform.monitor.run_once()
            shop.traces.shutdown()
        messages = [Webhook(SECRET).verify(each.body, each.headers) for each in receiver.requests]
        return list(dict.fromkeys(coverages)), served, messages

    return run


def test_a_good_variant_is_ramped_and_shipped(release):
    coverages, served, messages = release(slow_from=np.inf)
    assert (coverages, served) == ([0.25, 0.5, 1], {"indexed"})
    assert [each["type"] for each in messages] == ["rollout.advanced", "rollout.advanced", "rollout.shipped"]


def test_a_variant_that_turns_slow_at_half_is_stopped_there_with_one_alert(release):
    coverages, served, messages = release(slow_from=0.5)
    assert (coverages, served) == ([0.25, 0.5], {"control"})
    assert [each["type"] for each in messages] == ["rollout.advanced", "alert.opened"]
    assert (messages[1]["data"]["kind"], messages[1]["data"]["stopped"]) == ("guardrail-breached", True)
