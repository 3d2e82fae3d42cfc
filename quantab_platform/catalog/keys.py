"""Creating, listing and revoking the collector's keys."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from quantab_platform.catalog import spec
from quantab_platform.domain.key import DEFAULT_RATE, Key, Scope, digest, parse_origin
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.errors import ConflictError, NotFoundError
from quantab_platform.store import keys
from quantab_platform.store.database import Store

_SECRET_BYTES = 24
_PREFIX_LENGTH = 10


@dataclass(frozen=True)
class NewKey:
    """A key with its secret, which cannot be had again."""

    key: Key
    secret: str = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"key": self.secret, **self.key.to_dict()}


class Keys:
    """`Platform.keys`: the keys that the collector and the pages accept."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(
        self,
        name: str,
        scope: Scope = "write",
        *,
        origins: Iterable[str] = (),
        metrics: Iterable[str] = (),
        rate: int = DEFAULT_RATE,
    ) -> NewKey:
        """Make a key: `write` sends events, `read` sees results, and `admin` also changes experiments."""
        given = spec.read(Key, {"scope": scope, "origins": origins, "metrics": metrics, "rate": rate})
        given["origins"] = tuple(dict.fromkeys(map(parse_origin, given["origins"])))
        given["metrics"] = tuple(dict.fromkeys(given["metrics"]))
        secret = f"qt{scope[:1]}_{secrets.token_hex(_SECRET_BYTES)}"
        key = Key(name=name, prefix=secret[:_PREFIX_LENGTH], created_at=self._store.now(), **given)
        with self._store.write(create=True) as commit:
            if any(stored.key.name == name for stored in keys.load(commit.connection)):
                raise ConflictError(
                    f"There is already a key named {name!r}. Choose another name, "
                    f"or first run `quantab key revoke {shell_word(name)}`."
                )
            keys.add(commit.connection, key, digest(secret))
        return NewKey(key, secret)

    def revoke(self, name: str) -> Key:
        """Revoke a key by its name or its secret. No collector accepts it after this returns."""
        with self._store.write() as commit:
            active = keys.load(commit.connection)
            for stored in active:
                if name == stored.key.name or digest(name) == stored.digest:
                    keys.revoke(commit.connection, stored.id, commit.at)
                    return replace(stored.key, revoked_at=commit.at)
            # The argument may be a secret, so the message does not repeat it.
            hint = suggestion(name, (stored.key.name for stored in active))
            raise NotFoundError(f"No key in force has that name.{hint} See `quantab key list`.")

    def list(self) -> list[Key]:
        """Every key, revoked ones too, oldest first."""
        with self._store.read() as connection:
            return [stored.key for stored in keys.load(connection, revoked=True)]
