"""Published models: which one serves, fetching it, and keeping few."""

import logging
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, Engine, Table, delete, func, insert, or_, select, update
from xxhash import xxh3_128_hexdigest

from app.store.database import driver_of, sending_a_blob
from app.store.learning_tables import learning, versions
from app.store.lease import read_state, request_round
from learner.errors import NotFound, Unreadable

logger = logging.getLogger(__name__)

KEPT_VERSIONS = 6
KEPT_DAYS = 7  # the first version of each of these days is kept too, so that a bad day can be undone


class Version(NamedTuple):
    version: int
    digest: str  # of the model's bytes; unlike the number, it is never used again after a restore
    checkpoint: str
    method: str
    learned_until: datetime
    warming_up: bool
    created_at: datetime


_NEWEST_FIRST = select(*(versions.c[name] for name in Version._fields)).order_by(versions.c.version.desc())
_PINNED = select(learning.c.pinned).scalar_subquery()
_SERVED = _NEWEST_FIRST.where(versions.c.version <= func.coalesce(_PINNED, versions.c.version)).limit(1)


def served_version(connection: Connection) -> Version | None:
    """What every worker should serve: the newest version, or the newest up to the pinned one."""
    row = connection.execute(_SERVED).first()
    return Version(*row) if row else None


def list_versions(connection: Connection) -> list[Version]:
    """Newest first."""
    return [Version(*row) for row in connection.execute(_NEWEST_FIRST)]


def fetch_model(engine: Engine, version: Version) -> bytes:
    """The exported model. A damaged one raises `Unreadable` and is withdrawn, and the learner is asked for another."""
    with engine.begin() as connection:
        if blob := read_blob(connection, versions, version.digest):
            return blob
        if connection.execute(delete(versions).where(versions.c.digest == version.digest)).rowcount:
            logger.error("withdrew a damaged version", extra={"version": version.version})
            request_round(connection)
    raise Unreadable(f"version {version.version} is damaged or no longer stored")


def read_blob(connection: Connection, table: Table, digest: str) -> bytes | None:
    """The blob with this digest, if it is there and whole. It travels as binary, as hex would double its size."""
    driver = driver_of(connection)
    row = driver.execute(f"SELECT blob FROM {table.name} WHERE digest = %s LIMIT 1", [digest], binary=True).fetchone()
    return row[0] if row and xxh3_128_hexdigest(row[0]) == digest else None


def publish(connection: Connection, blob: bytes, **description: object) -> int:
    """Store a version, with the fields of `Version` that the learner knows, and drop those no longer worth keeping."""
    added = insert(versions).values(blob=blob, digest=xxh3_128_hexdigest(blob), **description)
    with sending_a_blob(connection):
        number: int = connection.execute(added.returning(versions.c.version)).scalar_one()
    read_state(connection, lock=True)  # so that a version is not dropped while it is being pinned
    newest = _NEWEST_FIRST.with_only_columns(versions.c.version).limit(KEPT_VERSIONS)
    daily = (
        select(func.min(versions.c.version))
        .where(versions.c.created_at > func.now() - timedelta(days=KEPT_DAYS))
        .group_by(func.date(versions.c.created_at))
    )
    kept = (newest, daily, _SERVED.with_only_columns(versions.c.version))
    connection.execute(delete(versions).where(~or_(*(versions.c.version.in_(each.correlate(None)) for each in kept))))
    return number


def pin(connection: Connection, number: int | None) -> Version:
    """Serve this version until `release`; by default the one before that which serves now."""
    read_state(connection, lock=True)
    stored, served = list_versions(connection), served_version(connection)
    for version in stored:
        if version.version == number or (number is None and served and version.version < served.version):
            connection.execute(update(learning).values(pinned=version.version))
            return version
    wanted = "no earlier version is" if number is None else f"version {number} is not"
    kept = ", ".join(str(version.version) for version in stored) or "none"
    raise NotFound(f"{wanted} stored; the stored versions are: {kept}", field="version")


def release(connection: Connection) -> Version | None:
    connection.execute(update(learning).values(pinned=None))
    return served_version(connection)
