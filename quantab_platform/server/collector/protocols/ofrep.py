"""OpenFeature's remote evaluation protocol. Each experiment is a flag whose value is a variant's name."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from quantab_platform.client.assignment import Split
from quantab_platform.domain.key import digest
from quantab_platform.domain.times import to_us
from quantab_platform.ingest import fields
from quantab_platform.server.access import Credential, find_credential
from quantab_platform.server.collector.exposures import Exposure
from quantab_platform.server.collector.protocols.native import config_of
from quantab_platform.server.collector.protocols.route import (
    Call,
    Reply,
    Route,
    decode_json,
    json_reply,
    unless_held,
)
from quantab_platform.server.refusals import RefusedError
from quantab_platform.server.store_cache import CachedState

_ERROR_CODES = {
    "invalid-json": "PARSE_ERROR",
    "invalid-body": "PARSE_ERROR",
    "too-deep": "INVALID_CONTEXT",
    "invalid-context": "INVALID_CONTEXT",
    "not-found": "FLAG_NOT_FOUND",
}


class _Evaluation(NamedTuple):
    """One flag as the protocol gives it, and the exposure if the variant was drawn at random."""

    flag: Mapping[str, object]
    exposure: Exposure | None = None


def _evaluate_one(content: bytearray, call: Call) -> _Evaluation:
    context = _context(content, call)
    if call.name not in call.state.experiments:
        raise RefusedError(404, "not-found", "No experiment has this key. See `quantab experiment list`.")
    return _evaluate(call.name, context, call.state, call.now())


def _reply_all(context: Mapping[str, str | None], call: Call) -> Reply:
    now = call.now()
    flags = [_evaluate(key, context, call.state, now).flag for key in call.state.experiments]
    return unless_held(json_reply({"flags": flags}), call, repr(context))


def _context(content: bytearray, call: Call) -> dict[str, str | None]:
    """The ids that the context gives, as they would be stored. None is a word for nobody, such as "guest"."""
    context = decode_json(content, call).get("context") or {}
    if not isinstance(context, dict):
        raise RefusedError(400, "invalid-context", 'Send it like {"context": {"targetingKey": "u1"}}.')
    ids = {}
    for name in ("targetingKey", "user_id", "anonymous_id"):
        try:
            if context.get(name) not in (None, ""):
                ids[name] = fields.ID.read(context[name])
        except fields.UnreadableError as error:
            raise RefusedError(400, "invalid-context", f"{name} {error}.") from None
    return ids


def _evaluate(key: str, context: Mapping[str, str | None], state: CachedState, now: datetime) -> _Evaluation:
    split, unit = state.as_of(now, _splits).get(key), context.get("targetingKey")
    if split is None:
        experiment = state.experiments[key]
        # A provider may take DISABLED to mean the code's own default.
        return _Evaluation(
            _flag(key, experiment.default_variant, "STATIC" if experiment.shipped else "DISABLED")
        )
    if "targetingKey" not in context:
        advice = f"Give the {split.id} as the targeting key."
        return _Evaluation({"key": key, "errorCode": "TARGETING_KEY_MISSING", "errorDetails": advice})
    variant = unit and split.choose(unit)
    if not variant:
        return _Evaluation(_flag(key, split.variants[0], "STATIC"))
    ids = {**context, split.id: unit}
    exposure = Exposure(key, split.phase, variant, ids.get("user_id"), ids.get("anonymous_id"), to_us(now))
    return _Evaluation(_flag(key, variant, "SPLIT") | {"metadata": {"phase": split.phase}}, exposure)


def _splits(state: CachedState, now: datetime) -> dict[str, Split]:
    return {split.key: split for split in config_of(state, now).experiments}


def _flag(key: str, variant: str, reason: str) -> dict[str, Any]:
    return {"key": key, "value": variant, "variant": variant, "reason": reason}


def _reply_one(evaluation: _Evaluation, _call: Call) -> Reply:
    return json_reply(evaluation.flag, 400 if "errorCode" in evaluation.flag else 200)


def _refuse(error: RefusedError, call: Call) -> Reply:
    key = {"key": call.name} if call.name else {}
    failure = {"errorCode": _ERROR_CODES.get(error.code, "GENERAL"), "errorDetails": str(error)}
    return json_reply(key | failure, error.status)


def _find_key(call: Call) -> Credential | None:
    if secret := call.headers.get(b"x-api-key"):
        return Credential(digest(secret.decode("latin-1").strip()))
    return find_credential(call.headers, call.query)


_route = partial(Route, refuse=_refuse, find_key=_find_key)

ROUTES = [
    _route(
        "/ofrep/v1/evaluate/flags/{name}",
        "OpenFeature: assign a user in the named experiment, and log the exposure.",
        _reply_one,
        decode=_evaluate_one,
        expose=lambda evaluation: evaluation.exposure,
    ),
    _route(
        "/ofrep/v1/evaluate/flags",
        "OpenFeature: a user's variant in every experiment. It logs no exposure.",
        _reply_all,
        decode=_context,
    ),
]
