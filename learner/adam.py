"""Adam, for batches of any size and for tables of any size.

A batch of a few records takes only its share of a step, so a quiet site learns by records and not by rounds.
"""

import math

import numpy as np
from numba import njit

from learner.arrays import Floats, Ints
from learner.features import ROWS, Tokens
from learner.prefetch import prefetch
from learner.scanning import ROW_BITS
from learner.storage import Stateful
from learner.tables import WIDTH, distinct_rows, row_ahead

BATCH = 1024
SMALL_BATCH = 128  # the fewest records that take a whole step
_MOMENTUM, _MEMORY, _EPSILON = 0.9, 0.999, 1e-7


def share_of_batch(records: int) -> float:
    return min(records / SMALL_BATCH, 1)


class Adam(Stateful):
    def __init__(self, size: int, rows: int, learning_rate: float, row_rate: float, l2: float) -> None:
        self._learning_rate, self._row_rate, self._l2 = learning_rate, row_rate, l2
        self._scratch = np.zeros(ROWS, np.uint32)
        self.batches = 0.0
        self.moments = np.zeros((2, size), np.float32)
        self.row_variances = np.zeros((rows, WIDTH), np.float32)
        self.row_batches = np.zeros(rows)  # `batches` when the row was last used

    def move(self, weights: Floats, gradient: Floats, share: float) -> None:
        """Start a batch, and move the dense weights. Gradients are means over records, times `share`."""
        self.batches += share
        _move(weights, gradient, self.moments, share, self.batches, self._learning_rate, self._l2)

    def move_rows(self, table: Floats, tokens: Tokens, gradient: Floats, share: float) -> None:
        """Move the rows that the batch used. Each takes at once the whole way that momentum would have carried it."""
        rows, places = distinct_rows(tokens.ids, self._scratch)
        sums = _sum_by_row(len(rows), places, tokens.ids, tokens.starts, gradient)
        rate = self._row_rate * math.sqrt(1 - _MEMORY**self.batches)
        _move_rows(table, rows, sums, self.row_variances, self.row_batches, self.batches, rate, self._l2 * share)


@njit(cache=True, nogil=True, error_model="numpy")
def _move(
    weights: Floats, gradient: Floats, moments: Floats, share: float, batches: float, learning_rate: float, l2: float
) -> None:
    momentum, memory = np.float32(_MOMENTUM**share), np.float32(_MEMORY**share)
    gain, variance_gain = np.float32((1 - momentum) / share), np.float32((1 - _MEMORY**share) / share)
    rate = np.float32(learning_rate * share * math.sqrt(1 - _MEMORY**batches) / (1 - _MOMENTUM**batches))
    decay, means, variances = np.float32(2 * l2 * share), moments[0], moments[1]
    for at in range(len(gradient)):
        slope = gradient[at] + decay * weights[at]
        means[at] = momentum * means[at] + gain * slope
        variances[at] = memory * variances[at] + variance_gain * slope * slope
        weights[at] -= rate * means[at] / (np.sqrt(variances[at]) + np.float32(_EPSILON))


@njit(cache=True, nogil=True)
def _sum_by_row(count: int, places: Ints, ids: Ints, starts: Ints, gradient: Floats) -> Floats:
    sums = np.zeros((count, WIDTH), np.float32)
    for click in range(len(starts) - 1):
        for at in range(starts[click], starts[click + 1]):
            place, first = places[at], np.uint64(ids[at] >> ROW_BITS) * np.uint64(WIDTH)
            for column in range(WIDTH):
                sums[place, column] += gradient[click, first + np.uint64(column)]
    return sums


@njit(cache=True, nogil=True, error_model="numpy")
def _move_rows(
    table: Floats, rows: Ints, sums: Floats, variances: Floats, used: Floats, batches: float, rate: float, l2: float
) -> None:
    for place, row in enumerate(rows):
        ahead = row_ahead(rows, place)
        prefetch(table, ahead)
        prefetch(variances, ahead)
        prefetch(used, ahead)
        memory = np.float32(math.exp(math.log(_MEMORY) * (batches - used[row])))
        used[row] = batches
        for column in range(np.uint64(table.shape[1])):  # a constant width would be unrolled, and not vectorised
            slope = sums[place, column] + np.float32(2 * l2) * table[row, column]
            variance = memory * variances[row, column] + np.float32(1 - _MEMORY) * slope * slope
            variances[row, column] = variance
            table[row, column] -= np.float32(rate) * slope / (np.sqrt(variance) + np.float32(_EPSILON))
