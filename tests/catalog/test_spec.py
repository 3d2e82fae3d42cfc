"""Every option of every definition is stored as its own type, or refused with a message."""

import json
from dataclasses import fields
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import get_type_hints

import numpy as np
import pytest
from pydantic import TypeAdapter

from quantab_platform.catalog import spec
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Experiment, Variant
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.key import Key
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import EventTable, ExposureTable
from quantab_platform.errors import InputError
from quantab_platform.store import tables
from tests.support.data import add_events, add_exposures

NEEDED = {
    Experiment: {"key": "test", "variants": (Variant("a"), Variant("b"))},
    Metric: {"name": "lcp", "base": "load", "where": {"os": "ios"}},
    Guardrail: {"measure": Measure.parse("lcp:p75"), "tolerance": Tolerance.parse("5%")},
    Settings: {},
    EventTable: {"table": "events"},
    ExposureTable: {"table": "exposures"},
    Key: {"name": "site", "scope": "write", "prefix": "qtw_", "created_at": datetime(2026, 3, 4, tzinfo=UTC)},
}
SCALARS = [
    None,
    True,
    0,
    5,
    1e5,
    0.25,
    2.5,
    float("nan"),
    10**400,
    "",
    "no",
    "5",
    "5%",
    "30d",
    "lcp:p75",
    b"x",
    object(),
]
SCALARS += [np.int64(7), np.float32(0.25), np.True_, Decimal("0.25"), date(2026, 3, 4), timedelta.max]
VALUES = [shape for each in SCALARS for shape in (each, [each], {"aa": each, "analysis": each}, {each: "1h"})]
VALUES.append([{"metric": "lcp:p75", "tolerance": "5%"}])


@pytest.mark.parametrize("kind", NEEDED)
def test_any_value_of_any_option_survives_the_store_with_its_type_or_is_refused(kind):
    hints, accepted = get_type_hints(kind), 0
    adapters = {field.name: TypeAdapter(hints[field.name]) for field in fields(kind)}
    for option in spec.model(kind).model_fields:
        for value in VALUES:
            try:
                given = spec.read(kind, {option: value})
                definition = kind(**{**NEEDED[kind], **given})
            except InputError:
                continue
            accepted += 1
            stored = kind.from_dict(json.loads(json.dumps(definition.to_dict(), allow_nan=False)))
            assert stored == definition, (option, value)
            for name, read in given.items():
                adapters[name].validate_python(read, strict=True)
    assert accepted > len(adapters)


def test_python_values_are_read_as_they_were_meant(platform):
    variants = (name for name in ("a", "b"))
    platform.experiments.create("test", variants, "lcp:p75", planned_events=1e5, live_aa="no")
    stored = platform.experiments.get("test")
    assert (repr(stored.planned_events), stored.live_aa, stored.variant_names) == (
        "100000",
        False,
        ("a", "b"),
    )


def test_a_file_reads_the_same_values(platform, tmp_path):
    file = tmp_path / "file.toml"
    file.write_text('[experiments.test]\nvariants = ["a", "b"]\nplanned_events = 1e5\nlive_aa = "no"')
    platform.apply(file)
    stored = platform.experiments.get("test")
    assert (repr(stored.planned_events), stored.live_aa) == ("100000", False)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Experiment, {"planned_events": 2.5}, "`planned_events` must be a whole number, not 2.5."),
        (Experiment, {"planned_events": True}, "must be a whole number, not True"),
        (Experiment, {"live_aa": "maybe"}, "`live_aa` must be true or false, not 'maybe'."),
        (Experiment, {"variants": {"a", "b"}}, "control first"),
        (Experiment, {"lookback": "5 days"}, "lookback: Cannot read the duration '5 days'. Write it like"),
        (Experiment, {"id": "email"}, "one of: user_id, anonymous_id, not 'email'"),
        (Experiment, {"stopped_at": "2026-03-04"}, "Unknown option"),
        (Metric, {"where": {"release": 1.10}}, "table of text"),
        (Metric, {"where": {"OS": "ios", "os": "android"}}, "given 2 times"),
        (Key, {"rate": "fast"}, "`rate` must be a whole number"),
        (Destination, {"secret": ["hunter2"]}, r"`secret` must be text in quotes\.$"),
    ],
)
def test_a_refusal_names_the_option_the_value_and_the_cure(kind, options, message):
    with pytest.raises(InputError, match=message):
        spec.read(kind, options)


def test_what_release_0_1_0_stored_unchecked_is_analysed_as_it_was_meant(platform, store):
    meant = platform.experiments.create(
        "test", ["a", "b"], "lcp:p50", planned_events=100_000, variance_reduction=False
    )
    add_exposures(store, "test", list(range(200)), ["a", "b"] * 100)
    add_events(store, "lcp", list(range(200)), list(range(200)))
    expected = platform.analyze("test").to_dict()["results"]
    body = {**meant.to_dict(), "planned_events": 1e5, "live_aa": "no", "variance_reduction": "False"}
    with store.write() as commit:
        commit.connection.execute(tables.definitions.update().values(body=body))
    assert platform.experiments.get("test") == meant
    assert platform.analyze("test").to_dict()["results"] == expected
