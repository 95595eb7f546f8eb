"""Compiled loops over tables that have a row for each token. Their cost does not depend on a table's size.

Indices are unsigned, which spares each access the check for a negative one and halves the time.
"""

from typing import Any

import numpy as np
from numba import njit

from learner.arrays import Floats, Ints
from learner.prefetch import prefetch
from learner.scanning import ROW_BITS, ROW_MASK

WIDTH = 8  # of an embedding
_AHEAD = np.uint64(64)  # tokens, which take about as long as memory does to answer


@njit(cache=True, inline="always")
def row_ahead(ids: Ints, at: Any) -> Any:
    """The row to prefetch while the token at `at` is worked on."""
    return ids[np.minimum(np.uint64(at) + _AHEAD, np.uint64(len(ids) - 1))] & ROW_MASK


@njit(cache=True, nogil=True)
def embed(table: Floats, ids: Ints, starts: Ints, slots: int) -> Floats:
    """Each click's rows, summed by input slot. A slot that the network does not have yet is left out."""
    embedded = np.zeros((len(starts) - 1, slots, WIDTH), np.float32)
    for click in range(len(starts) - 1):
        for at in range(np.uint64(starts[click]), np.uint64(starts[click + 1])):
            prefetch(table, row_ahead(ids, at))
            slot, row = np.uint64(ids[at] >> ROW_BITS), np.uint64(ids[at] & ROW_MASK)
            if slot < np.uint64(slots):
                for column in range(np.uint64(table.shape[1])):
                    embedded[click, slot, column] += table[row, column]
    return embedded.reshape(len(starts) - 1, slots * WIDTH)


@njit(cache=True, nogil=True)
def add_up(table: Floats, ids: Ints, starts: Ints) -> Floats:
    """The sum of each click's rows, in a table of one column."""
    sums = np.empty((len(starts) - 1, 1), np.float32)
    for click in range(len(starts) - 1):
        total = np.float32(0)
        for at in range(np.uint64(starts[click]), np.uint64(starts[click + 1])):
            total += table[np.uint64(ids[at] & ROW_MASK), 0]
        sums[click, 0] = total
    return sums


@njit(cache=True, nogil=True)
def distinct_rows(ids: Ints, scratch: Ints) -> tuple[Ints, Ints]:
    """The rows that the tokens use, and each token's place among them. `scratch` has `ROWS` entries, of any value."""
    rows, places = np.empty(len(ids), np.uint32), np.empty(len(ids), np.uint32)
    count = 0
    for at in range(len(ids)):
        prefetch(scratch, row_ahead(ids, at))
        row = ids[at] & ROW_MASK
        if scratch[row] >= count or rows[scratch[row]] != row:
            scratch[row], rows[count] = count, row
            count += 1
        places[at] = scratch[row]
    return rows[:count], places
