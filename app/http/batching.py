"""Requests that one turn of the event loop has read share a call of the network, which costs as much as 25 rows do."""

import asyncio
from collections.abc import Callable

from learner.arrays import Floats

_MOST_ROWS = 512  # more would leave the processor's cache


class _Batch[T]:
    def __init__(self) -> None:
        self.parts: list[T] = []
        self.rows = 0
        self.rates: list[float] | None = None


class Batcher[T]:
    """Each request adds its part, and lets the others that are ready add theirs. None waits for one yet to come."""

    def __init__(self, score: Callable[[list[T]], Floats]) -> None:
        self._score = score
        self._open = _Batch[T]()

    async def rates(self, part: T, rows: int) -> list[float]:
        batch = self._open
        batch.parts.append(part)
        first, batch.rows = batch.rows, batch.rows + rows
        if batch.rows + rows <= _MOST_ROWS:
            await asyncio.sleep(0)
        if batch.rates is None:
            if self._open is batch:
                self._open = _Batch()
            batch.rates = self._score(batch.parts)[:, 0].tolist()
        return batch.rates[first : first + rows]
