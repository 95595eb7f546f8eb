"""Feeding a learner from the store, in chunks of bounded size."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import polars as pl
from sqlalchemy import Connection

from app.events.orders import in_order, to_clicks
from app.store.reading import Due, crowded_at, feature_bytes, read_due
from learner.clicks import REVERSAL_WINDOW, Clicks, keys_of
from learner.gaps import EVERY_ACCOUNT

if TYPE_CHECKING:
    from learner.online import Learner

# A click is read again for each of its waits that falls in another chunk, so larger chunks read less in all.
CHUNK_CLICKS = 400_000
HELD_CLICKS = 1_200_000  # a hold that outgrows this gives up its oldest records, so that memory stays bounded
_CLICK_BYTES = 600  # of features. Where clicks have more, both counts shrink to match.


class AccountNames:
    """The learner knows accounts by their hash; the store and the operator know them by name."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def add(self, names: Iterable[str | None]) -> None:
        known = [name for name in names if name is not None]
        self._names.update(zip(keys_of(known).tolist(), known, strict=True))

    def key(self, name: str | None) -> int:
        self.add([name])
        return EVERY_ACCOUNT if name is None else int(keys_of([name])[0])

    def of(self, keys: Iterable[int]) -> list[str] | None:
        """None, for all accounts, if one of the keys stands for all or has no known name."""
        names = [self._names.get(key) for key in keys]
        return None if None in names else [name for name in names if name is not None]

    def shown(self, key: int) -> str | None:
        return None if key == EVERY_ACCOUNT else self._names.get(key, f"#{key:016x}")


def settled_until(learner: Learner) -> float:
    """Up to when no record is kept waiting by a hold."""
    return min([learner.clock, *(hold.since for hold in learner.holds)])


def read_chunk(
    connection: Connection, learner: Learner, goal: float, names: AccountNames
) -> tuple[pl.DataFrame, Clicks, float]:
    """What `learner.learn` needs to reach `goal`, or the end of an earlier step, which is returned last.

    The clicks come as they are stored and, row for row, as the learner takes them.
    """
    clock, interval = learner.clock, learner.options.interval
    order_waits = (*learner.order_waits, REVERSAL_WINDOW)  # then a pending order lapses, unreported
    due = Due((clock, goal), learner.click_waits, order_waits)
    until = crowded_at(connection, due, _fitting(connection, due, CHUNK_CLICKS))
    if until < goal:
        until = min(max(math.floor(until / interval), math.floor(clock / interval) + 1) * interval, goal)
    wanted = [due._replace(span=(clock, until))]
    if holds := learner.holds:
        accounts = names.of(hold.account for hold in holds)
        held = due._replace(span=(min(hold.since for hold in holds), clock), accounts=accounts)
        since = crowded_at(connection, held, _fitting(connection, held, HELD_CLICKS), backwards=True)
        learner.gaps.shorten_holds(since)
        wanted.append(held._replace(span=(since, clock)))
    stored, reports = read_due(connection, wanted)
    stored = in_order(stored)
    names.add(stored["account"].unique())
    return stored, to_clicks(stored, reports, learner.encoder, learner.options.window, until), until


def _fitting(connection: Connection, due: Due, usual_clicks: int) -> int:
    """How many of the due clicks take the memory of so many usual ones."""
    return round(usual_clicks * _CLICK_BYTES / max(feature_bytes(connection, due), _CLICK_BYTES))
