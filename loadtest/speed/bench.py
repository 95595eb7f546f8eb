"""What the benchmarks share: a throw-away PostgreSQL, and histories that are each built once, when first needed."""

import itertools
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import httpx
import polars as pl
from polars import col
from sqlalchemy import Engine, NullPool, text, true

from app.cluster import Cluster
from app.events.fields import encode_features, read_scope
from app.events.model import DEFAULT_SOURCE, Click, Report
from app.events.times import format_time
from app.store.database import connect, migrate
from app.store.events import count_events, mark_read, writing
from learner.durations import HOUR
from learner.options import Options
from loadtest.service import EQUAL_PRIORITY, MISS, Service, environment
from loadtest.speed import inputs
from loadtest.speed.inputs import END, EVENT_FIELDS, HOURS, Log
from loadtest.speed.machine import LOAD_CORE, SERVER_CORE, Cost, measured, pinned

USUAL_CLICKS, MANY_CLICKS = 600_000, 10_000_000
CLICKS_AN_HOUR = 11_000  # in Criteo's conversion log
_LONGEST_LEARNING = 3 * HOUR

Hour = tuple[list[Click], list[Report]]


class Database(NamedTuple):
    name: str
    url: str

    @property
    def engine(self) -> Engine:
        return connect(self.url, poolclass=NullPool)

    def count(self, kind: str = "clicks") -> int:
        with self.engine.connect() as connection:
            return count_events(connection)[kind]

    def store(self, hour: Hour) -> None:
        """As another server would."""
        with self.engine.begin() as connection, writing(connection) as batch:
            batch.add_clicks(hour[0])
            batch.add_reports(hour[1])


class History(NamedTuple):
    """A log that has been imported and learned, and what each cost."""

    log: Log
    database: Database
    importing: Cost
    learning: Cost


class Crowded(NamedTuple):
    database: Database
    imported: int  # clicks
    importing: Cost
    rounds: list[float]


class Bench:
    def __init__(self, folder: Path, cluster: Cluster, peers: Path, quick: bool) -> None:
        self.peers = peers  # their environment
        self.quick = quick
        self._folder, self._cluster, self._numbers = folder, cluster, itertools.count()
        self._replays: dict[tuple[Path, str], Cost] = {}

    def size(self, full: int) -> int:
        return math.ceil(full / 100) if self.quick else full

    def seconds(self, full: float) -> float:
        return full / 5 if self.quick else full

    def folder(self) -> Path:
        return Path(mkdtemp(dir=self._folder))

    def database(self, like: Database | None = None, tables: bool = True) -> Database:
        """A copy of another, or an empty one."""
        name = f"bench_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {like.name if like else 'template0'}")
        database = Database(name, self._cluster.url.replace("/postgres?", f"/{name}?"))
        if tables:
            migrate(database.engine)
        self.execute("CHECKPOINT")  # or writing out earlier work would slow whatever is timed next
        return database

    def execute(self, statement: str, database: Database | None = None) -> None:
        url = database.url if database else self._cluster.url
        with connect(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
            connection.execute(text(statement))

    def service(self, database: Database, *flags: str) -> Service:
        return Service(self.folder(), *flags, database_url=database.url, env=EQUAL_PRIORITY if self.quick else {})

    @contextmanager
    def one_core(self, database: Database) -> Iterator[Service]:
        """A server with no learner, alone on its core."""
        with self.service(database, "--no-learner") as service, pinned(SERVER_CORE, service.process.pid):
            yield service

    @contextmanager
    def under_load(self, database_core: frozenset[int] = LOAD_CORE) -> Iterator[None]:
        with pinned(database_core, self._cluster.pid), pinned(LOAD_CORE):
            yield

    def miss(self, *arguments: object, database: Database | None = None) -> Cost:
        """Run a command to its end."""
        folder, env = self.folder(), environment(MISS_DATABASE_URL=database.url if database else "")
        with (folder / "output").open("w") as output:
            command = subprocess.Popen([*MISS, *map(str, arguments)], cwd=folder, env=env, stdout=output, stderr=output)
        with command, measured(command.pid) as cost:
            if command.wait():
                raise RuntimeError(f"miss {arguments[0]} failed:\n{(folder / 'output').read_text()[-3000:]}")
        return cost

    def log(self, clicks: int, shape: inputs.Shape = inputs.usual) -> Log:
        return inputs.write(inputs.simulate(clicks, shape), self.folder() / "log.csv")

    def load(self, log: Log, database: Database) -> Cost:
        print(f"  importing {log.clicks:,} clicks", file=sys.stderr)
        return self.miss("import", log.path, "--observed-until", format_time(END), database=database)

    def learn(self, log: Log) -> History:
        database = self.database()
        importing = self.load(log, database)
        with self.service(database) as service:
            service.admin.timeout = httpx.Timeout(_LONGEST_LEARNING)
            with measured(service.pids("learner")[0]) as learning:
                service.retrain()
            learning.seconds = time.time() - started_at(service, "learner")
        return History(log, database, importing, learning)

    def replay(self, log: Log, method: str) -> Cost:
        """Of every click. A replay stops a window before its log is complete, so this one's is moved back by that."""
        if (log.path, method) not in self._replays:
            earlier = inputs.moved_back(log.path, Options.window, self.folder() / "log.csv")
            flags = "--method", method, "--step", "1h", "--observed-until", format_time(END)
            self._replays[log.path, method] = self.miss("replay", earlier, *flags)
            earlier.unlink()
        return self._replays[log.path, method]

    def rounds(self, database: Database, hours: list[Hour]) -> list[float]:
        with self.service(database) as service:
            return play(service, database, hours)

    @cached_property
    def usual_log(self) -> Log:
        return self.log(self.size(USUAL_CLICKS))

    @cached_property
    def usual(self) -> History:
        return self.learn(self.usual_log)

    @cached_property
    def busy(self) -> tuple[Database, list[Hour]]:
        """The usual history plus, at Criteo's rate, the clicks that fall due in the next hours; and those hours."""
        log = inputs.write(self._dense(due=True), self.folder() / "due.csv")
        return self._backfill(self.usual.database, log)[0], hours_of(log)

    @cached_property
    def crowded(self) -> Crowded:
        """`busy` with the rest of the traffic at that rate, after its hours have been played."""
        log = inputs.write(self._dense(due=False), self.folder() / "rest.csv")
        database, cost = self._backfill(self.busy[0], log)
        return Crowded(database, log.clicks, cost, self.rounds(database, self.busy[1]))

    def _dense(self, due: bool) -> Iterator[pl.DataFrame]:
        from learner.online import Learner  # TensorFlow

        ages = [col("clicked_at") + wait - END for wait in Learner(Options(), 0).click_waits]
        falls_due = pl.any_horizontal(inputs.converts_later(), *(age.is_between(0, HOURS * HOUR) for age in ages))
        clicks = self.size(MANY_CLICKS - USUAL_CLICKS)
        start = END - clicks / self.size(CLICKS_AN_HOUR) * HOUR
        return (batch.filter(falls_due == due) for batch in inputs.simulate(clicks, start=start, prefix="b"))

    def _backfill(self, original: Database, log: Log) -> tuple[Database, Cost]:
        """A copy, with a log stored as if the learner had long since read it. Learning it would only take time."""
        database = self.database(original)
        cost = self.load(log, database)
        with database.engine.begin() as connection:
            mark_read(connection, true())
        self.execute("VACUUM ANALYZE", database)  # as would have happened over the weeks
        return database, cost


def hours_of(log: Log) -> list[Hour]:
    """The events after a log's end."""

    def hour(begin: float) -> Hour:
        clicked = log.later.filter(col("clicked_at").is_between(begin, begin + HOUR, "left"))
        converted = log.later.filter(col("converted_at").is_between(begin, begin + HOUR, "right"))
        rows = zip(clicked.select(EVENT_FIELDS[:2]).rows(), clicked.drop(EVENT_FIELDS).to_dicts(), strict=True)
        clicks = [Click(click_id, at, encode_features(row), *read_scope(row)) for (click_id, at), row in rows]
        orders = converted.select("click_id", "converted_at").rows()
        return clicks, [Report(DEFAULT_SOURCE, click_id, occurred_at=at) for click_id, at in orders]

    return [hour(END + HOUR * number) for number in range(HOURS)]


def play(service: Service, database: Database, hours: list[Hour]) -> list[float]:
    """Store each hour and have it learned. Returns the seconds that each round took."""
    seconds = []
    for hour in hours:
        database.store(hour)
        seconds.append(time_round(service))
    return seconds


def time_round(service: Service) -> float:
    """The seconds from asking for a round to serving its model."""
    before = service.admin.get("/readyz").json()["model_version"]
    with measured() as cost:
        if service.retrain() == before:
            raise RuntimeError(f"a round published nothing: {service.logged('round finished')[-1]}")
    return cost.seconds


def port_of(service: Service) -> int:
    return int(service.env["MISS_PORT"])


def started_at(service: Service, role: str) -> float:
    """When the latest process of a role was started, in Unix seconds."""
    times = [entry["time"] for entry in service.logged("started") if entry["child"] == role]
    return datetime.fromisoformat(times[-1]).timestamp()
