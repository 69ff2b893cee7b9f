"""The store's tables, which are the same in SQLite and PostgreSQL."""

import secrets

import sqlalchemy as sa

SCHEMA_VERSION = 1
#: The query of each view that a fit reads. Their columns are named by their roles.
VIEWS = {
    "kinrec_source_events": """SELECT "user", item, domain, event, session,
        coalesce("timestamp", received_at) AS "timestamp", coalesce(weight, 1.0) AS weight, rating,
        coalesce(label, 1.0) AS label FROM kinrec_events""",
    "kinrec_source_links": "SELECT source, target FROM kinrec_links",
}
#: An arbitrary key for PostgreSQL's advisory lock on creating the schema.
SCHEMA_LOCK_KEY = 0x6B696E726563
#: In SQLite, only a primary key of the type INTEGER is the row id.
KEY_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData()


def _create_change_table(name: str, *columns: sa.schema.SchemaItem) -> sa.Table:
    """Positions are unique across these tables, and increase in commit order. `received_at` is in Unix time."""
    position = sa.Column("position", KEY_TYPE, primary_key=True, autoincrement=False)
    return sa.Table(name, metadata, position, sa.Column("received_at", sa.Double, nullable=False), *columns)


#: It has one row. Every write transaction locks it first.
state = sa.Table(
    "kinrec_state",
    metadata,
    sa.Column("schema_version", sa.Integer, nullable=False),
    sa.Column("store_id", sa.Text, primary_key=True),
    sa.Column("salt", sa.Text, nullable=False),
    *(
        sa.Column(name, sa.BigInteger, nullable=False, default=0)
        for name in ("position", "link_position", "item_position", "deletion_position")
    ),
)
# Indexes hold hashes of ids, because an id can exceed PostgreSQL's limit on the size of an index entry.
events = _create_change_table(
    "kinrec_events",
    sa.Column("user_hash", sa.BigInteger, nullable=False),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("user", "item", "domain")),
    *(sa.Column(name, sa.Text) for name in ("event", "session", "id")),
    *(sa.Column(name, sa.Double) for name in ("timestamp", "weight", "rating", "label")),
    sa.Index("kinrec_events_by_user", "user_hash", "position"),
)
#: These outlive their events, so that a retried request cannot restore the events of a deleted user.
event_ids = sa.Table(
    "kinrec_event_ids", metadata, sa.Column("id_hash", sa.Text, primary_key=True), sqlite_with_rowid=False
)
links = _create_change_table(
    "kinrec_links",
    *(sa.Column(name, sa.BigInteger, nullable=False, index=True) for name in ("source_hash", "target_hash")),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("source", "target")),
)
items = _create_change_table(
    "kinrec_items",
    *(sa.Column(name, sa.Text, nullable=False) for name in ("item", "domain")),
    sa.Column("attributes", sa.JSON, nullable=False),
)
deletions = _create_change_table(
    "kinrec_deletions",
    sa.Column("user_hash", sa.BigInteger, nullable=False, unique=True),
    sa.Column("user_bucket", sa.SmallInteger, nullable=False),
)


def create_schema(connection: sa.Connection) -> None:
    """Create the tables unless they exist, in the transaction of `connection`. Concurrent callers wait."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(SCHEMA_LOCK_KEY)))
    if sa.inspect(connection).has_table(state.name):
        return
    metadata.create_all(connection)
    for name, query in VIEWS.items():
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}")
    row = {"schema_version": SCHEMA_VERSION, "store_id": secrets.token_hex(8), "salt": secrets.token_hex(16)}
    connection.execute(state.insert(), row)
