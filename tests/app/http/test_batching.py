"""Requests that share a call of the network."""

import asyncio

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from app.http.batching import Batcher


def ask_together(sizes):
    """Each request's rows and the rates that it got, and the rows in each call."""
    calls = []

    def score(parts):
        calls.append(sum(map(len, parts)))
        return np.concatenate(parts)[:, None]

    async def ask():
        batcher = Batcher(score)
        return await asyncio.gather(*(batcher.rates(part, len(part)) for part in parts))

    parts = [list(range(10_000 * at, 10_000 * at + size)) for at, size in enumerate(sizes)]
    return parts, asyncio.run(ask()), calls


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 7, 100, 300, 2000]), max_size=20))
def test_each_request_gets_its_own_rows_and_none_is_scored_twice(sizes):
    parts, rates, calls = ask_together(sizes)
    assert rates == parts
    assert sum(calls) == sum(sizes)


def test_small_requests_share_a_call_of_bounded_size():
    assert ask_together([100] * 12)[2] == [500, 500, 200]
