"""/predict beside MLServer and BentoML, and the worker that answers it."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil

from app.store.versions import fetch_model, served_version
from learner.scoring import Scorer, install
from loadtest.service import Service, wait_for
from loadtest.speed import inputs
from loadtest.speed.bench import Bench, Database, Hour, play, port_of, started_at, time_round
from loadtest.speed.load import Connection, Http, Run, drive
from loadtest.speed.machine import LOAD_CORE, SERVER_CORE, cpu_seconds, own_memory, pinned
from loadtest.speed.peers import servers
from loadtest.speed.report import Figure, Line, Plot, duration, megabytes, per_second, verdict

_ROWS, _MOST_BODIES = 20_000, 2_000  # that the requests are made of
_REPEATS = 3
_SIZES = (1, 10, 100, 1000)
_FIXED_RATE = 500
_PERCENTILES = (50, 90, 99, 99.9)
_SWAPS = 200

Encode = Callable[[pl.DataFrame], bytes]


class Entrant(NamedTuple):
    name: str
    pid: int
    connect: Callable[[], Connection]
    bodies: Iterator[bytes]
    rival: bool = False


class Field:
    """Our server and both peers, all on the same model and the same core. One is under load at a time."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        database, folder, programs = bench.usual.database, bench.folder(), servers.install(bench.peers)
        with database.engine.connect() as connection:
            version = served_version(connection)
        assert version
        install(fetch_model(database.engine, version), folder)
        self._encoder = Scorer(folder).encoder
        self._features = inputs.recent_features(_ROWS)
        model = {"MODEL_FOLDER": str(folder), "IDS_A_ROW": str(self._ids(self._features[:1]).size)}
        starts = (servers.mlserver, servers.bentoml)
        self.peers = [stack.enter_context(start(programs, bench.folder(), model)) for start in starts]
        self._service = stack.enter_context(bench.one_core(database))

    def requests(self, size: int, shape: inputs.Shape = lambda rows: rows) -> list[pl.DataFrame]:
        return list(map(shape, itertools.islice(self._features.iter_slices(size), _MOST_BODIES)))

    def ours(self, name: str, encode: Encode, requests: list[pl.DataFrame]) -> Entrant:
        return _our_entrant(self._service, name, encode, requests)

    def theirs(self, ours: Entrant, requests: list[pl.DataFrame]) -> list[Entrant]:
        """Every dialect of every peer, once it has given the answers that `ours` gives to the same requests."""
        with closing(ours.connect()) as connection:
            replies = [json.loads(connection.ask(next(ours.bodies))) for _ in requests[:10]]
        entrants, ids = [], list(map(self._ids, requests))
        for peer in self.peers:
            for dialect in peer.dialects:
                name, bodies = f"{peer.name}, {dialect.name}", list(map(dialect.encode, ids))
                with closing(dialect.connect()) as connection:
                    for body, reply in zip(bodies, replies, strict=False):
                        rates = dialect.decode(connection.ask(body), len(ids[0]))
                        np.testing.assert_allclose(rates, reply.get("cvrs") or [reply["cvr"]], 1e-4, err_msg=name)
                entrants.append(Entrant(name, peer.pid, dialect.connect, itertools.cycle(bodies), dialect.rival))
        return entrants

    def _ids(self, rows: pl.DataFrame) -> np.ndarray:
        return self._encoder.encode(inputs.to_json(rows.to_dicts()), grow=False).ids.reshape(len(rows), -1)


def throughput(bench: Bench) -> Iterator[Figure]:
    """/predict on 16 connections"""
    works = [
        ("1 row", 1, inputs.as_one, 4),
        ("100 candidates, as columns", 100, inputs.as_columns, 2),
        ("100 candidates, 12 features shared", 100, inputs.as_shared, 3),
    ]
    with _field(bench) as field:
        for work, size, encode, target in works:
            requests = field.requests(size, inputs.sharing) if encode is inputs.as_shared else field.requests(size)
            ours = field.ours("MISS", encode, requests)
            rates = {}
            for entrant, runs, cpu in _race([ours, *field.theirs(ours, requests)], 16, bench.seconds(1.2)):
                rates[entrant] = median(run.rate for run in runs)
                cell = f"{per_second(rates[entrant])} ({duration(cpu)})"
                yield Line("/predict on 16 connections: requests (CPU time of each)", entrant.name, {work: cell})
            best = max((entrant for entrant in rates if entrant.rival), key=rates.__getitem__)
            ratio, peer = rates[ours] / rates[best], f"{per_second(rates[best])}: {best.name}"
            yield verdict(f"/predict, {work}", per_second(rates[ours]), peer, f"{target} times", ratio >= target, ratio)


def latency(bench: Bench) -> Iterator[Figure]:
    """/predict on one connection, from 1 to 1,000 candidates"""
    lines: dict[str, list[tuple[float, float]]] = {}
    with _field(bench) as field:
        for size in _SIZES:
            requests, work = field.requests(size), f"{size:,} candidate{'s' * (size > 1)}"
            shapes = {"MISS, columns": inputs.as_columns, "MISS, objects": inputs.as_objects}
            ours = [field.ours(name, encode, requests) for name, encode in shapes.items()]
            theirs = [entrant for entrant in field.theirs(ours[0], requests) if "batching" not in entrant.name]
            medians = {}
            for entrant, runs, _ in _race(ours + theirs, 1, bench.seconds(0.4)):
                medians[entrant] = median(run.percentile(50) for run in runs)
                lines.setdefault(entrant.name, []).append((size, 1000 * medians[entrant]))
                yield Line(
                    "/predict on one connection: median latency", entrant.name, {work: duration(medians[entrant])}
                )
            best = min((entrant for entrant in theirs if entrant.rival), key=medians.__getitem__)
            both = "{} as columns, {} as objects".format(*(duration(medians[entrant]) for entrant in ours))
            ratio, peer = medians[best] / max(map(medians.__getitem__, ours)), f"{duration(medians[best])}: {best.name}"
            yield verdict(f"/predict, one connection, {work}", both, peer, "lower in both", ratio > 1, ratio)
    yield Plot("latency", "Median latency on one connection, in ms", lines, "candidates", logarithmic=True)


def swaps(bench: Bench) -> Iterator[Figure]:
    """/predict at a fixed rate, while rounds run and versions swap"""
    busy, hours = bench.busy
    runs, seconds = {}, bench.seconds(10)
    with _field(bench) as field:
        requests = field.requests(100)
        ours = field.ours("MISS", inputs.as_columns, requests)
        rivals = [entrant for entrant in field.theirs(ours, requests) if entrant.rival]
        best, _, _ = max(_race(rivals, 4, bench.seconds(0.2)), key=lambda result: sum(run.rate for run in result[1]))
        for entrant in (ours, best):
            runs[f"{entrant.name}, quiet"] = _at_fixed_rate(entrant, seconds=seconds)
    quiet = runs["MISS, quiet"].percentile(99)

    for place, core in (("the load's core", LOAD_CORE), ("the worker's core", SERVER_CORE)):
        database = bench.database(busy)
        with bench.service(database) as service:
            play(service, database, hours[:1])  # the first round after a start also loads and traces the model
            (worker,), (learner,) = service.pids("worker"), service.pids("learner")
            ours = _our_entrant(service, "MISS", inputs.as_columns, requests)
            with bench.under_load(core), pinned(SERVER_CORE, worker), pinned(core, learner):
                drive(ours.connect, ours.bodies, 1, 0.2)
                run = Run.joined([_during_round(ours, service, database, hour) for hour in hours[1:]])
        runs[f"MISS, rounds on {place}"] = run
        work = f"100 candidates at {_FIXED_RATE}/s, with rounds on {place}"
        tail, target = run.percentile(99), "under 10 ms and twice the quiet p99; none failed"
        met = tail < min(0.01, 2 * quiet) and not run.failures
        figure = f"p99 {duration(tail)}; {run.failures} failed in {len(hours) - 1} swaps"
        yield verdict(work, figure, f"p99 {duration(quiet)} when quiet", target, met, tail / quiet)

    for name, run in runs.items():
        cells = {f"p{share}": duration(run.percentile(share)) for share in _PERCENTILES}
        counts = {"Slowest": duration(run.percentile(100)), "Answered": f"{len(run.latencies):,}"}
        yield Line(
            f"100 candidates at {_FIXED_RATE} requests/s", name, {**cells, **counts, "Failed": str(run.failures)}
        )
    shares = np.geomspace(0.1, 100, 25).tolist()
    tails = {name: [(share, 1000 * run.percentile(100 - share)) for share in shares] for name, run in runs.items()}
    yield Plot("tail", f"Latency at {_FIXED_RATE} requests/s, in ms", tails, "% of requests that took longer", True)


def worker(bench: Bench) -> Iterator[Figure]:
    """a worker's memory over 200 swaps, and its time to start"""
    with _field(bench) as field:
        requests = field.requests(100)
        ours = field.ours("MISS", inputs.as_columns, requests)
        field.theirs(ours, requests)
        sizes = ", ".join(f"{peer.name} {megabytes(own_memory(peer.pid))}" for peer in field.peers)
        starts = ", ".join(f"{peer.name} {duration(peer.seconds_to_start)}" for peer in field.peers)
    database, hours = bench.database(bench.busy[0]), bench.busy[1]
    bench.rounds(database, hours[:3])

    with bench.service(database, "--no-learner") as service:
        wait_for(lambda: service.api.post("/predict", content=next(ours.bodies)).is_success)
        ready = time.time() - started_at(service, "worker")
    yield verdict("A worker, from its start to its first prediction", duration(ready), starts, "3 s", ready <= 3)

    with bench.service(database, "--no-learner", "--workers", "2") as service:
        ours, pids = _our_entrant(service, "MISS", inputs.as_columns, requests), service.pids("worker")
        # Workers keep two versions on disk, so with more than that each swap fetches one anew.
        versions = itertools.cycle(each["version"] for each in service.admin.get("/admin/versions").json()["versions"])
        memory = []
        for _ in range(swaps := 20 if bench.quick else _SWAPS):
            service.admin.post("/admin/rollback", params={"version": next(versions)}).raise_for_status()
            drive(ours.connect, ours.bodies, 4, 0.02)
            memory.append(max(map(own_memory, pids)))
        maps = [each for each in psutil.Process(pids[0]).memory_maps() if each.path.startswith(str(service.data_dir))]
    yield verdict("A worker's own memory, at its peak", megabytes(max(memory)), sizes, "250 MB", max(memory) < 250e6)
    mapped, share = sum(each.rss for each in maps), sum(each.pss for each in maps)
    figure = f"{megabytes(mapped)} mapped, {megabytes(share)} charged to each"
    yield verdict("The tables, with two workers", figure, "", "shared", share < 0.6 * mapped)
    early, late = median(memory[swaps // 10 : swaps // 5]), median(memory[-swaps // 10 :])
    growth = (megabytes(late), f"{megabytes(early)} after {swaps // 5}", "no growth (under 2%)")
    yield verdict(f"A worker's own memory after {swaps} swaps", *growth, late < 1.02 * early, late / early)
    yield Plot("memory", "A worker's own memory, in MB", {"MISS": list(enumerate(m / 1e6 for m in memory))}, "swaps")


@contextmanager
def _field(bench: Bench) -> Iterator[Field]:
    with ExitStack() as stack:
        field = Field(bench, stack)
        stack.enter_context(bench.under_load())
        yield field


def _our_entrant(service: Service, name: str, encode: Encode, requests: list[pl.DataFrame]) -> Entrant:
    connect = partial(Http, port_of(service), "/predict")
    return Entrant(name, service.process.pid, connect, itertools.cycle(list(map(encode, requests))))


def _during_round(ours: Entrant, service: Service, database: Database, hour: Hour) -> Run:
    """From the request for a round until its model serves. The hour's events come first, as they would have."""
    database.store(hour)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(time_round, service)
        run = _at_fixed_rate(ours, going=lambda: not asked.done())
        asked.result()
    return run


def _at_fixed_rate(entrant: Entrant, seconds: float = 300, going: Callable[[], bool] = lambda: True) -> Run:
    return drive(entrant.connect, entrant.bodies, 16, seconds, rate=_FIXED_RATE, going=going)


def _race(entrants: list[Entrant], connections: int, seconds: float) -> list[tuple[Entrant, list[Run], float]]:
    """Each one's runs, and its CPU time for a request. They take turns, so that a slow spell hits them alike."""
    runs, cpu = {entrant: list[Run]() for entrant in entrants}, dict.fromkeys(entrants, 0.0)
    for entrant in entrants:
        drive(entrant.connect, entrant.bodies, connections, seconds / 3)
    for entrant in entrants * _REPEATS:
        before = cpu_seconds(entrant.pid)
        runs[entrant].append(drive(entrant.connect, entrant.bodies, connections, seconds).sound())
        cpu[entrant] += cpu_seconds(entrant.pid) - before
    return [(each, runs[each], cpu[each] / sum(len(run.latencies) for run in runs[each])) for each in entrants]
