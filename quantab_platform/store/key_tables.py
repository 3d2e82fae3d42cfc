"""The tables of the collector's keys."""

from sqlalchemy import JSON, BigInteger, Column, ForeignKey, Integer, Table, Text

from quantab_platform.store.tables import metadata

keys = Table(
    "quantab_keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    # The secret's first characters, by which an operator recognises it.
    Column("prefix", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("origins", JSON, nullable=False),
    Column("metrics", JSON, nullable=False),
    Column("rate", Integer, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("revoked_us", BigInteger),
)

# The distinct values that each key has sent in each field. Only digests are kept, since a page's path can
# name a person.
key_names = Table(
    "quantab_key_names",
    metadata,
    Column("key_id", Integer, ForeignKey("quantab_keys.id"), primary_key=True),
    Column("field", Text, primary_key=True),
    Column("digest", BigInteger, primary_key=True),
)
