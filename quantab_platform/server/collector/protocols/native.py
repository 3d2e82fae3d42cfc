"""Our own protocol: rows to `/v1/events`, and the running experiments from `/v1/config`."""

from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from datetime import datetime
from typing import Any

from quantab_platform.client.assignment import DEFAULT_CONTROL, Config, Split
from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import about, optional
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.settings import DEFAULT_DIMENSIONS
from quantab_platform.domain.text import MAX_NAME_LENGTH
from quantab_platform.ingest.fields import MAX_ID_LENGTH, MAX_LABEL_LENGTH
from quantab_platform.server.collector.protocols.route import CONFIG_HEADERS, Call, Reply, Route, json_reply
from quantab_platform.server.collector.uploads import Committed, Receipt, Upload, check_count
from quantab_platform.server.refusals import RefusedError
from quantab_platform.server.store_cache import CachedState

_KINDS: tuple[Kind, ...] = ("exposures", "events")


@dataclass(kw_only=True)
class _WhoAndWhen:
    user_id: str = optional("The user. A row needs this, anonymous_id, or both.", MAX_ID_LENGTH)
    anonymous_id: str = optional("The visitor or device.", MAX_ID_LENGTH)
    timestamp: str = optional("ISO 8601, or epoch seconds or milliseconds. The default is now.")


_LABELS = [(name, str, optional("A dimension.", MAX_LABEL_LENGTH)) for name in DEFAULT_DIMENSIONS]
_Dimensions: Any = make_dataclass("_Dimensions", _LABELS, kw_only=True)


@dataclass(kw_only=True)
class EventSchema(_Dimensions, _WhoAndWhen):  # type: ignore[misc]
    """One value of one metric for one user. Dimensions named in the store's config are kept too."""

    metric: str = about("It need not be registered yet.", MAX_NAME_LENGTH)
    value: float = optional("A finite number. Leave it out of an event that has none, such as a sign-up.")
    event_id: str = optional("Of the rows with one id, the latest stands.", MAX_ID_LENGTH)
    experiment: str = optional("With variant, also records that exposure.", MAX_NAME_LENGTH)
    variant: str = optional("See experiment.", MAX_NAME_LENGTH)


@dataclass(kw_only=True)
class ExposureSchema(_WhoAndWhen):
    """The record that a user saw a variant."""

    experiment: str = about("The experiment's key.", MAX_NAME_LENGTH)
    variant: str = about("The variant's name.", MAX_NAME_LENGTH)


@dataclass
class UploadSchema:
    """Events, exposures, or both."""

    events: list[EventSchema] = optional("A list of Event.")
    exposures: list[ExposureSchema] = optional("A list of Exposure.")
    sent_at: str = optional("The sender's clock as it sent this. A large error in it is taken off each time.")
    inherit: bool = optional(
        "If true, an event takes each field that it lacks, but value, from the one before."
    )


def _read(document: Mapping[str, Any], call: Call) -> Upload:
    given = {kind: document[kind] for kind in _KINDS if document.get(kind) is not None}
    if not given or not all(isinstance(rows, list) for rows in given.values()):
        message = 'The body needs a list of "events", of "exposures", or both: {"events": [{...}]}.'
        raise RefusedError(400, "invalid-body", message)
    check_count(sum(map(len, given.values())), call.limits)
    if document.get("inherit") is True and "events" in given:
        given["events"] = _inherited(given["events"], call.limits.body_bytes)
    return Upload({kind: dict(enumerate(rows)) for kind, rows in given.items()}, document.get("sent_at"))


def _inherited(events: list[object], most_bytes: int) -> list[object]:
    """The events in full. A closing page may send only 64 KiB, so the browser script leaves out repeats."""
    whole, size = [], 0
    previous: dict[str, object] = {}
    for event in events:
        if isinstance(event, dict):
            event = previous | event
            # An event that has no number must not take another's.
            previous = {name: cell for name, cell in event.items() if name != "value"}
            if (size := size + len(repr(event))) > most_bytes:
                message = (
                    f"In full, these events take over {most_bytes:,} bytes. Send them in several requests."
                )
                raise RefusedError(413, "body-too-large", message)
        whole.append(event)
    return whole


def _reply(committed: Committed, _call: Call) -> Reply:
    return json_reply({name: value for name, value in vars(committed.receipt()).items() if name != "skipped"})


def _config(_document: None, call: Call) -> Reply:
    return json_reply(call.state.as_of(call.now(), config_of).to_dict(), headers=CONFIG_HEADERS)


def config_of(state: CachedState, now: datetime) -> Config:
    """What every protocol assigns users by. Anyone can read it, so it says no more than that."""
    splits, controls = [], {}
    for experiment in state.experiments.values():
        if experiment.state(now) == "running":
            splits.append(_split(experiment, now))
        elif experiment.shipped or experiment.control != DEFAULT_CONTROL:
            controls[experiment.key] = experiment.default_variant
    return Config(hash_version=2, experiments=tuple(splits), controls=controls)


def _split(experiment: Experiment, now: datetime) -> Split:
    window = experiment.window(1 + sum(phase.start <= now for phase in experiment.phases))
    count = len(window.variants)
    return Split(
        key=experiment.key,
        variants=tuple(variant.name for variant in window.variants),
        weights=window.weights or (1 / count,) * count,
        coverage=experiment.coverage,
        id=experiment.id_column,
        phase=window.phase,
    )


ROUTES = [
    Route("/v1/events", "Store events and exposures.", _reply, read=_read, takes=UploadSchema, gives=Receipt),
    Route("/v1/config", "List the running experiments.", _config, method="GET", scope=None, gives=Config),
]
