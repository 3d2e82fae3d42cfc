"""What the server refuses: its limits, and the error that says so."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantab_platform.errors import QuantabError

MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The collector's limits. Those on single fields are in `ingest.fields`, and each key has its rate."""

    # For one request. Sizes hold before and after decompression.
    body_bytes: int = 4 * MIB
    keyless_body_bytes: int = MIB // 2  # with the key inside, as Segment allows, so read from anyone
    rows: int = 10_000
    nesting: int = 32
    upload_seconds: float = 30.0
    store_seconds: float = 10.0
    stale_seconds: float = 2.0  # then the last good config is served: the browser script waits for 3
    status_seconds: float = 5.0  # then `/metrics` goes without the looks: Prometheus waits for 10
    # For all requests in progress together.
    open_requests: int = 4_096
    open_bytes: int = 64 * MIB
    # For one key over its life: unregistered metrics, as many experiments, and values of each dimension.
    new_names: int = 100
    dimension_values: int = 10_000


class RefusedError(QuantabError):
    """A request that is answered with an error status. `code` is for programs, and the message for people."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(headers or {})

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "message": str(self)}


def unavailable() -> RefusedError:
    # The cause names the database, so it goes to the log and not to the holder of a public key.
    message = "The store is not available. Send the request again shortly."
    return RefusedError(503, "store-unavailable", message, {"Retry-After": "2"})
