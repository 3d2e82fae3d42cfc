"""OTLP's requests, written as its JSON and turned into protobuf by protobuf's own parser."""

import base64
import json
import re

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces_pb

PROTOBUF, JSON = "application/x-protobuf", "application/json"
MESSAGES = {
    "traces": (traces_pb.ExportTraceServiceRequest, traces_pb.ExportTraceServiceResponse),
    "logs": (logs_pb.ExportLogsServiceRequest, logs_pb.ExportLogsServiceResponse),
}
START_NS = 1_750_000_000_123_456_789
ANN = {"user.id": "ann"}


def pairs(attributes):
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}
        for key, value in attributes.items()
    ]


def span(number, attributes=ANN, ms=250, start_ns=START_NS, **fields):
    times = {"startTimeUnixNano": str(start_ns), "endTimeUnixNano": start_ns + ms * 10**6}
    ids = {"traceId": "AB" * 16, "spanId": f"{number:016X}"}
    return {"kind": 2, **ids, **times, "attributes": pairs(attributes), **fields}


def record(name, attributes, **fields):
    return {"eventName": name, "timeUnixNano": str(START_NS), "attributes": pairs(attributes), **fields}


def vital(name, value, **others):
    fields = {"name": name, "value": value, "id": f"v-{name}", **others}
    return {f"browser.web_vital.{field}": each for field, each in fields.items() if each is not None}


def flag(reason, user="ann", key="lazy"):
    fields = {"key": key, "result.variant": "treatment", "result.reason": reason, "context.id": user}
    return {f"feature_flag.{field}": each for field, each in fields.items() if each}


def document(signal, items, resource=None):
    kind, name = ("Spans", "spans") if signal == "traces" else ("Logs", "logRecords")
    group = {"resource": {"attributes": pairs(resource or {})}, f"scope{kind}": [{name: items}]}
    return {f"resource{kind}": [group]}


def encode(signal, body, encoding):
    text = json.dumps(body)
    if encoding == JSON:
        return text.encode()
    text = re.sub(r'(?<=Id": ")\w+', lambda id: base64.b64encode(bytes.fromhex(id[0])).decode(), text)
    return ParseDict(json.loads(text), MESSAGES[signal][0]()).SerializeToString()
