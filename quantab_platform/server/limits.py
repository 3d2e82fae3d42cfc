"""What the collector refuses. Limits on single fields are in `ingest.rules`, and each key has its rate."""

from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    # For one request. Sizes hold before and after decompression.
    body_bytes: int = 4 * MIB
    keyless_body_bytes: int = MIB // 2  # with the key inside, as Segment allows, so read from anyone
    rows: int = 10_000
    nesting: int = 32
    upload_seconds: float = 30.0
    store_seconds: float = 10.0
    # For all requests in progress together.
    open_requests: int = 4_096
    open_bytes: int = 64 * MIB
    # For one key over its life: unregistered metrics, as many experiments, and values of each dimension.
    new_names: int = 100
    dimension_values: int = 10_000
