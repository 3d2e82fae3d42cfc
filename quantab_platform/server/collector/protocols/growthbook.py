"""GrowthBook's features endpoint. Each experiment is a feature whose value is a variant's name."""

from datetime import UTC, datetime, timedelta
from typing import Any

from quantab_platform.client.assignment import DEFAULT_CONTROL, Split
from quantab_platform.domain.ids import NOBODY
from quantab_platform.domain.key import digest
from quantab_platform.domain.times import iso
from quantab_platform.server.access import Credential
from quantab_platform.server.collector.protocols.native import config_of
from quantab_platform.server.collector.protocols.route import (
    CONFIG_HEADERS,
    Call,
    Reply,
    Route,
    json_reply,
    unless_held,
)
from quantab_platform.server.store_cache import CachedState

_ATTRIBUTES = {"user_id": "id", "anonymous_id": "anonymous_id"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _reply(_document: None, call: Call) -> Reply:
    return unless_held(call.state.as_of(call.now(), _features), call)


def _features(state: CachedState, now: datetime) -> Reply:
    config = config_of(state, now)
    features: dict[str, object] = {
        key: {"defaultValue": config.controls.get(key, DEFAULT_CONTROL)} for key in state.experiments
    }
    for split in config.experiments:
        features[split.key] = {
            "defaultValue": split.variants[0],
            "rules": [_rule(split, config.hash_version)],
        }
    document = {"status": 200, "features": features, "dateUpdated": iso(_updated_at(state, now))}
    return json_reply(document, headers=CONFIG_HEADERS)


def _rule(split: Split, hash_version: int) -> dict[str, Any]:
    attribute = _ATTRIBUTES[split.id]
    return {
        "key": split.key,
        "seed": split.key,
        "hashVersion": hash_version,
        "hashAttribute": attribute,
        # Everyone called "guest" would hash alike, and get one variant with no exposure to show for it.
        "condition": {attribute: {"$nin": sorted(NOBODY)}},
        "variations": split.variants,
        "meta": [{"key": variant} for variant in split.variants],
        "weights": split.weights,
        "coverage": split.coverage,
        "phase": str(split.phase),
    }


def _updated_at(state: CachedState, now: datetime) -> datetime:
    """A time that rises whenever the features change. JavaScript's SDK ignores them until it does."""
    # The edition tells edits apart even when they were made on a clock that is behind.
    return max([state.changed_at or _EPOCH, state.last_scheduled(now) or _EPOCH]) + timedelta(
        microseconds=state.edition
    )


ROUTES = [
    Route(
        "/api/features/{name}",
        "GrowthBook's SDKs: every experiment as a feature. The name is the key.",
        _reply,
        method="GET",
        find_key=lambda call: Credential(digest(call.name), in_url=True),
    )
]
