"""Notices when far fewer conversions arrive than expected: for an account, for a source, or for all.

A stream is the conversions of one account from one source, and has a usual rate. A monitor sums some streams, and adds
up the evidence that they are down (a CUSUM test). Each monitor's threshold rises with the lulls that it usually has, so
nights, weekends and conversions dated by day raise no alarm.
"""

import math

import numpy as np

from learner.arrays import Flags, Floats, Ints, Keys
from learner.clicks import Clicks
from learner.durations import DAY, HOUR, NEVER
from learner.gaps import EVERY_ACCOUNT, Gaps, State
from learner.options import Options
from learner.scanning import scramble
from learner.storage import Stateful

UP, DOWN = 0.6, 0.1  # the two shares of the expected conversions that the test tells apart
SURE = 12.0  # the least evidence, as a log likelihood ratio, that starts or ends a hold
USUAL_LULLS = 3  # times a monitor's usual longest lull of a week, to start a hold
PATIENCE = 4 * DAY  # after which a fall is taken to be real
BACKLOG = 0.7  # the share of the expected conversions that makes a period whole again
MEMORY = 3 * DAY  # the time constant of the usual rates
BURST = 2 * DAY  # one step adds to a usual rate no more than is usual in this time, and a few

_FEW = 5
_STREAM = np.dtype([("key", "u8"), ("account", "u8"), ("source", "u8"), ("usual", "f8", (3,)), ("clicked_at", "f8")])
# `lulls` has the peak of evidence in this week and in four before it, each over the usual rate so that growth cancels.
_MONITOR = np.dtype(
    [("key", "u8"), ("lulls", "f8", (5,))]
    + [(name, "f8") for name in ("week_began", "down", "up", "falling_since", "held_at", "expected", "seen")]
)


class Watch(Stateful):
    def __init__(self, options: Options, start: float) -> None:
        self._options = options
        self.streams = np.zeros(0, _STREAM)  # `usual` is clicks, prompt conversions and other conversions, a second
        self.monitors = np.zeros(0, _MONITOR)
        self.clock = start

    def observe(self, clicked: Keys, converted: Clicks, begin: float, end: float, gaps: Gaps) -> None:
        """Take in a step's clicks, by account, and its conversions. Starts and ends the holds in `gaps`."""
        # Nothing is expected once every window has closed, or where it is known that nobody was looking.
        closed = self.streams["clicked_at"] + self._options.window < begin
        self.streams["usual"][closed | gaps.unobserved_within(self.streams["account"], self.clock, end)] = 0
        elapsed, counts = end - self.clock, self._count(clicked, converted, end)
        members = self._members(end)
        monitors, usual = self.monitors, self.streams["usual"]

        def total(values: Floats) -> Floats:
            """A stream counts once for a monitor, and while it is held only for those that hold it."""
            counted = holding[members] | flowing
            counted[1:] &= members[1:] != members[0]
            return np.bincount(members.ravel(), (values * counted).ravel(), len(monitors)).astype(float)

        holding = monitors["held_at"] < NEVER
        flowing = ~holding[members].any(0)
        # Fewer clicks mean fewer prompt conversions. More clicks promise none: they may be worthless.
        clicks, prompt, others = (usual * elapsed).T
        expected = total(prompt * np.minimum(counts[:, 0] / np.maximum(clicks, 1e-9), 1) + others)
        self._weigh(expected, total(counts[:, 1] + counts[:, 2]), holding)
        lulls = monitors["down"] / np.maximum(total(usual[:, 1] + usual[:, 2]), 1e-12)
        monitors["lulls"][:, 0] = np.maximum(monitors["lulls"][:, 0], lulls)

        for monitor in np.flatnonzero(holding).tolist():
            self._review(monitor, (members == monitor).any(0), end, gaps)
        # The likeliest cause comes first, and clears the others that share a stream with it.
        suspects = np.flatnonzero(~holding & (monitors["down"] > SURE))
        for monitor in suspects[np.argsort(-monitors["down"][suspects], kind="stable")]:
            if monitors["down"][monitor] and lulls[monitor] > USUAL_LULLS * _usual_lull(monitors["lulls"][monitor, 1:]):
                own = (members == monitor).any(0)
                self._hold(monitor, own, begin, gaps)
                monitors["down"][members[:, own]] = 0
                flowing &= ~own

        rates = np.minimum(counts, usual * max(BURST, elapsed) + _FEW) / elapsed
        usual[flowing] += -math.expm1(-elapsed / MEMORY) * (rates - usual)[flowing]
        turning = monitors["week_began"] + min(7 * DAY, self._options.window) <= end
        monitors["lulls"][turning] = np.roll(monitors["lulls"][turning], 1, axis=1)
        monitors["lulls"][turning, 0], monitors["week_began"][turning] = 0, end
        self.clock = end

    def _weigh(self, expected: Floats, seen: Floats, holding: Flags) -> None:
        monitors = self.monitors
        evidence = (UP - DOWN) * expected - math.log(UP / DOWN) * seen
        calm = ~holding & (monitors["down"] == 0)
        monitors["falling_since"][calm] = self.clock - self._options.interval  # it may have begun within a step
        for name, values in (("expected", expected), ("seen", seen)):
            monitors[name] = monitors[name] * ~calm + values
        monitors["down"] = np.maximum(monitors["down"] + evidence, 0) * ~holding
        monitors["up"] = np.maximum(monitors["up"] - evidence, 0) * holding

    def _hold(self, index: int, streams: Flags, since: float, gaps: Gaps) -> None:
        monitor = self.monitors[index]
        monitor["held_at"] = since
        accounts = np.unique(self.streams["account"][streams]) if monitor["key"] else np.zeros(1, np.uint64)
        gaps.hold(accounts, monitor["falling_since"], since, monitor["key"])

    def _review(self, index: int, streams: Flags, now: float, gaps: Gaps) -> None:
        monitor = self.monitors[index]
        share = monitor["seen"] / max(monitor["expected"], 1e-9)
        if monitor["up"] < SURE and share < BACKLOG:
            if now < monitor["held_at"] + min(PATIENCE, self._options.window):
                return
            # Where clicks have stopped too, nothing shows that they would now convert less.
            self.streams["usual"][streams & (self.streams["clicked_at"] > now - DAY), 1:] *= share
        gaps.release(monitor["key"], now, State.RECOVERED if share >= BACKLOG else State.UNOBSERVED)
        monitor["held_at"] = NEVER

    def _count(self, clicked: Keys, converted: Clicks, now: float) -> Floats:
        """Each stream's clicks, prompt conversions and other conversions."""
        keys = scramble(converted.account) ^ converted.source
        self.streams, stream = _enrol(self.streams, keys, np.zeros(1, _STREAM))
        self.streams["account"][stream], self.streams["source"][stream] = converted.account, converted.source
        self.streams["clicked_at"][stream] = np.maximum(self.streams["clicked_at"][stream], converted.clicked_at)
        prompt = converted.conversion_seen_at - converted.clicked_at <= HOUR
        clicked, accounts, size = np.sort(clicked), self.streams["account"], len(self.streams)
        clicks = np.searchsorted(clicked, accounts, "right") - np.searchsorted(clicked, accounts)
        self.streams["clicked_at"][clicks > 0] = now
        return np.stack([clicks, np.bincount(stream, prompt, size), np.bincount(stream, ~prompt, size)], 1)

    def _members(self, now: float) -> Ints:
        """The three monitors of each stream: of all, of its account and of its source. The first stands in for none."""
        streams, blank = self.streams, np.zeros(1, _MONITOR)
        blank["held_at"], blank["lulls"][:, 1:], blank["week_began"] = NEVER, NEVER, now
        sources = streams["source"] if len(np.unique(streams["source"])) > 1 else 0 * streams["source"]
        keys = np.concatenate([np.full(len(streams), EVERY_ACCOUNT, np.uint64), streams["account"], scramble(sources)])
        self.monitors, members = _enrol(self.monitors, keys, blank)
        return members.reshape(3, -1)


def _usual_lull(weeks: Floats) -> float:
    """The upper median of the weeks that were watched, so that one outage does not hide the next."""
    return float(np.sort(weeks)[np.isfinite(weeks).sum() // 2])


def _enrol(rows: np.ndarray, keys: Keys, blank: np.ndarray) -> tuple[np.ndarray, Ints]:
    """Rows in order of key, with a blank one for each new key, and the place of each of `keys`."""
    places = np.searchsorted(rows["key"], keys)
    if len(keys) and (places.max() == len(rows) or (rows["key"][places] != keys).any()):
        new = np.setdiff1d(keys, rows["key"])
        blanks = blank.repeat(len(new))
        blanks["key"] = new
        return _enrol(np.insert(rows, np.searchsorted(rows["key"], new), blanks), keys, blank)
    return rows, places
