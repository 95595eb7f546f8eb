"""The logs and requests that the benchmarks use. All come from the simulator, with features added."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl
from polars import col

from app.commands.simulate import write_log
from learner.durations import DAY, HOUR
from learner.simulation import Market, as_seen_at

END = time.time() // DAY * DAY - DAY  # of every stored history
START = END - 60 * DAY
HOURS = 5  # that follow a history, for rounds to learn
EVENT_FIELDS = ("click_id", "clicked_at", "converted_at")
OF_THE_AD = ("account", "campaign", "creative", "price", "size")  # the other features are shared by all candidates

Shape = Callable[[pl.DataFrame], pl.DataFrame]
to_json = msgspec.json.encode


def usual(log: pl.DataFrame) -> pl.DataFrame:
    """17 features, four of them numbers. None is missing, as the peers take the same number of ids for every row."""
    sizes = {"os": 8, "browser": 12, "region": 500, "segment": 20_000, "size": 10}
    labels = {name: pl.format(name + "-{}", _draw(seed, size)) for seed, (name, size) in enumerate(sizes.items())}
    return log.with_columns(
        col("days_since_visit").fill_null(0), hour=col("clicked_at").cast(int) // 3600 % 24, **labels
    )


def wide(log: pl.DataFrame) -> pl.DataFrame:
    """100 features: long text in several scripts, measurements, and ids that almost never repeat."""
    title = 'Übergrößen · 防水登山靴 · Зимние ботинки · أحذية · "quoted", 👢 ' * 2 + "{}"
    added = [
        *(pl.format(title, _draw(seed, 5000)).alias(f"título_{seed}") for seed in range(10, 18)),
        *((_draw(seed, 10**9) / 1234.5).alias(f"measure_{seed}") for seed in range(20, 60)),
        *(_draw(seed, 10**12).alias(f"number_{seed}") for seed in range(60, 75)),
        *(pl.format("u{}", _draw(seed, 10**15)).alias(f"visitor_{seed}") for seed in range(80, 100)),
    ]
    return usual(log).with_columns(added)


def simulate(clicks: int, shape: Shape = usual, start: float = START, prefix: str = "a") -> Iterator[pl.DataFrame]:
    """About this many clicks from `start` to `END`, and then `HOURS` more at the same rate, all of one market."""
    market = Market(campaigns=300)
    list(market.log(0, START, END))  # opens it, so that its campaigns do not depend on `start`
    later = round(clicks * HOURS * HOUR / (END - start))
    for batch in itertools.chain(market.log(clicks, start, END), market.log(later, END, END + HOURS * HOUR)):
        yield shape(batch.with_columns(click_id=prefix + col("click_id")))


class Log(NamedTuple):
    path: Path  # a CSV file of the events up to `END`
    clicks: int
    later: pl.DataFrame  # the clicks that come or convert in the `HOURS` after it


def write(batches: Iterable[pl.DataFrame], path: Path) -> Log:
    later, counts = [], []

    def history() -> Iterator[pl.DataFrame]:
        for batch in batches:
            later.append(batch.filter((col("clicked_at") >= END) | converts_later()))
            counts.append(len(past := batch.filter(col("clicked_at") < END)))
            yield as_seen_at(past, END)

    write_log(history(), path, 0)
    return Log(path, sum(counts), pl.concat(later))


def moved_back(log: Path, seconds: float, copy: Path) -> Path:
    times = col(EVENT_FIELDS[1:]).str.to_datetime("%FT%TZ") - timedelta(seconds=seconds)
    pl.scan_csv(log, infer_schema=False).with_columns(times).sink_csv(copy, datetime_format="%FT%TZ")
    return copy


def converts_later() -> pl.Expr:
    return col("converted_at").is_between(END, END + HOURS * HOUR, "right").fill_null(False)


def recent_features(count: int, shape: Shape = usual) -> pl.DataFrame:
    """Those of the last day's traffic, in no order."""
    return pl.concat(simulate(count, shape, END - DAY)).drop(EVENT_FIELDS).sample(count, shuffle=True, seed=0)


def sharing(candidates: pl.DataFrame) -> pl.DataFrame:
    """The same ads, all for the first row's visitor."""
    return candidates.with_columns(pl.exclude(OF_THE_AD).first())


def as_one(rows: pl.DataFrame) -> bytes:
    return to_json({"features": rows.row(0, named=True)})


def as_objects(rows: pl.DataFrame) -> bytes:
    return to_json({"candidates": rows.to_dicts()})


def as_columns(rows: pl.DataFrame) -> bytes:
    return to_json({"candidates": rows.to_dict(as_series=False)})


def as_shared(rows: pl.DataFrame) -> bytes:
    ads = rows.select(OF_THE_AD).to_dict(as_series=False)
    return to_json({"features": rows.drop(OF_THE_AD).row(0, named=True), "candidates": ads})


def click_bodies(features: pl.DataFrame, size: int) -> Iterator[bytes]:
    """New clicks without end, alone or in lists."""
    rows = enumerate(features.iter_rows(named=True))
    clicks = [{"click_id": f"@id@-{at}", "clicked_at": END, "features": row} for at, row in rows]
    return _numbered(clicks, size)


def conversion_bodies(size: int) -> Iterator[bytes]:
    order = {"value": 49.9, "currency": "EUR"}
    return _numbered([{"click_id": f"@id@-{at}", "conversion_id": f"o@id@-{at}", **order} for at in range(size)], size)


def _numbered(events: list[dict[str, Any]], size: int) -> Iterator[bytes]:
    bodies = [to_json(events[at : at + size] if size > 1 else events[at]) for at in range(0, len(events), size)]
    return (body.replace(b"@id@", b"%x" % time.time_ns()) for body in itertools.cycle(bodies))


def _draw(seed: int, size: int) -> pl.Expr:
    return (col("click_id").hash(seed) % size).cast(int)
