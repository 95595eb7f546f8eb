"""Two outside learners, run as teams run them. They get the same clicks, features and clock as our methods."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from learner.arrays import Flags, Floats, Index
from learner.clicks import Clicks, uniform
from learner.features import ROWS, Tokens
from learner.pipelines import Wait, records_due
from learner.replay.grid import Run
from learner.replay.history import NUMBER, History
from learner.replay.plan import Plan
from learner.scanning import ROW_BITS

_MOST_TRAINING_CLICKS = 2_000_000  # LightGBM holds them in memory
_BATCH = 500_000


class _Peer:
    def __init__(self, history: History, plan: Plan, run: Run) -> None:
        self._history, self._plan, self._setting, self._seed = history, plan, run.setting, run.seed
        self._window, self._step = plan.options.window, plan.options.interval
        self._clock = plan.streams_from
        self._given = history.count_before(self._clock)  # the clicks whose true labels the protocol hands over

    def weights(self) -> dict[str, Any]:
        return {}

    def _labels(self, clicks: Clicks, index: Index, known_by: float | Floats) -> Flags:
        seen = (clicks.conversion_seen_at[index] <= known_by) & (known_by < clicks.reversal_seen_at[index])
        return np.where(index < self._given, clicks.stands[index], seen)


class LightGBM(_Peer):
    """Trees, trained anew every week (for a window of 30 days) on the clicks whose window has closed.

    `memory` is how far back those go. The latest tenth decides the number of trees, and then all are trained on. A
    random tenth would not do: clicks come in bursts of near copies, which reward overfitting.
    """

    def __init__(self, history: History, plan: Plan, run: Run) -> None:
        super().__init__(history, plan, run)
        self._period = self._step * max(1, round(self._window * 7 / 30 / self._step))
        self._due = plan.score_from
        self._booster: Any = None
        self._categories: list[Index] = []  # for each slot, the values that were common enough to train on

    def advance(self, until: float) -> tuple[Index, Floats]:
        index = self._history.between(self._clock, until)
        cvr = np.full(len(index), np.nan)
        self._clock = max(self._clock, self._plan.score_from)
        while self._clock < until:
            if self._clock >= self._due:
                self._train()
            end = min(until, self._due)
            part = self._history.between(self._clock, end)
            if self._booster and len(part):
                cvr[part - index[0]] = self._booster.predict(self._matrix(part), num_threads=1)
            self._clock = end
        self._clock = until
        return index, cvr

    def _train(self) -> None:
        import lightgbm

        clicks = self._history.clicks(self._clock)
        end = max(self._given, self._history.count_before(self._clock - self._window))
        # Memory runs back from the latest matured click, so that a pause in the traffic does not empty it.
        oldest = clicks.clicked_at[max(end - 1, 0)] - self._setting.get("memory", 4 * self._window)
        index = np.arange(max(self._history.count_before(oldest), end - _MOST_TRAINING_CLICKS), end)
        labels, split = self._labels(clicks, index, self._clock), len(index) * 9 // 10
        if len(np.unique(labels[:split])) < 2:
            self._due = self._clock + self._step
            return
        self._due = self._clock + self._period
        self._categories = [_common(values) for values in _values_by_slot(self._history.tokens(index))]
        categorical = list(range(len(self._categories)))
        data = lightgbm.Dataset(
            self._matrix(index), labels, weight=clicks.weight[index], categorical_feature=categorical
        )
        categories = int(self._setting.get("categories", 32))
        parameters = {
            "objective": "binary",
            "learning_rate": 0.15,
            "num_leaves": int(self._setting.get("leaves", 7)),
            "max_cat_threshold": categories,
            "cat_l2": 1.5 * categories,  # a split that picks from more categories has more room to overfit
            "cat_smooth": 50,
            "lambda_l2": 10,
            "feature_fraction": 0.7,
            "seed": self._seed,
            "deterministic": True,
            "force_row_wise": True,
            "num_threads": 1,
            "verbosity": -1,
        }
        earlier, latest = data.subset(list(range(split))), data.subset(list(range(split, len(index))))
        stop = lightgbm.early_stopping(10, verbose=False, min_delta=1e-5)
        trees = lightgbm.train(parameters, earlier, 300, [latest], callbacks=[stop]).best_iteration
        self._booster = lightgbm.train(parameters, data, trees)

    def _matrix(self, index: Index) -> Floats:
        """Each feature as a category, and each numeric one also as a number."""
        numbers = [self._history[name][index] for name in self._history.columns if name.startswith(NUMBER)]
        matrix = np.full((len(index), max(1, len(self._categories) + len(numbers))), np.nan, np.float32)
        slots = _values_by_slot(self._history.tokens(index))
        for slot, (known, values) in enumerate(zip(self._categories, slots, strict=False)):
            matrix[:, slot] = np.where(np.isin(values, known), np.searchsorted(known, values), np.nan)
        for column, values in enumerate(numbers, len(self._categories)):
            matrix[:, column] = values
        return matrix


class VowpalWabbit(_Peer):
    """Hashed logistic regression, which learns from each click once, when it is `wait` old."""

    def __init__(self, history: History, plan: Plan, run: Run) -> None:
        super().__init__(history, plan, run)
        self._model = b""
        self._learned = 0
        clicks = history.clicks(self._clock)
        shuffled = np.argsort(uniform(clicks.key, self._seed))
        for begin in range(0, len(shuffled), _BATCH):
            index = shuffled[begin : begin + _BATCH]
            self._run(clicks, index, self._labels(clicks, index, self._clock), np.ones(len(index), bool))

    def advance(self, until: float) -> tuple[Index, Floats]:
        clicks = self._history.clicks(until)
        records = records_due([Wait(self._setting.get("wait", self._window * 21 / 30))], clicks, self._clock, until)
        records = records[records.click >= self._given]
        asked = self._history.between(max(self._clock, self._plan.score_from), until)
        self._clock = until

        index = np.concatenate([asked, records.click])
        trains = np.arange(len(index)) >= len(asked)
        steps = np.concatenate([clicks.clicked_at[asked] // self._step + 1, np.ceil(records.due / self._step)])
        labels = np.concatenate([np.zeros(len(asked), bool), self._labels(clicks, records.click, records.due)])
        order = np.lexsort((uniform(clicks.key[index], self._seed), trains, steps))  # a step scores, then trains
        index, trains = index[order], trains[order]
        return index[~trains], self._run(clicks, index, labels[order], trains)[~trains]

    def _run(self, clicks: Clicks, index: Index, labels: Flags, trains: Flags) -> Floats:
        """Score and train in one pass of its own parser, which is far quicker than a call for each example."""
        from vowpalwabbit import Workspace

        if not len(index):
            return np.empty(0)
        with tempfile.TemporaryDirectory() as folder:
            examples, scores, model = (Path(folder, name) for name in ("examples", "scores", "model"))
            _write_examples(examples, clicks.tokens[index], np.where(trains, 2 * labels - 1, 0), clicks.weight[index])
            arguments = ["--quiet", "--loss_function", "logistic", "-l", self._setting.get("vw_rate", 0.5)]
            model.write_bytes(self._model)
            arguments += ["-i", model] if self._model else ["-b", ROW_BITS + 2]
            Workspace(arg_list=list(map(str, [*arguments, "-d", examples, "-p", scores, "-f", model]))).finish()
            self._model = model.read_bytes()
            cvr = expit(
                pl.read_csv(scores, has_header=False, glob=False, schema={"logit": pl.Float64})["logit"].to_numpy()
            )
        learned = self._learned + np.cumsum(trains)
        self._learned = int(learned[-1])
        return np.where(learned > 0, cvr, np.nan)


def _write_examples(path: Path, tokens: Tokens, signs: Index, weights: Floats) -> None:
    """Lines such as `-1 1.0 | 17 4711`. Those of sign 0 get no label, so they are only scored."""
    # Slots are left out, as a token's row already depends on its feature's name.
    words = pl.Series(tokens.ids % ROWS).cast(pl.String).implode()
    frame = pl.DataFrame({"sign": signs, "weight": weights, "at": tokens.starts[:-1], "count": np.diff(tokens.starts)})
    label = pl.when(pl.col("sign") != 0).then(pl.format("{} {} ", "sign", "weight")).otherwise(pl.lit(""))
    line = pl.format("{}| {}", label, pl.lit(words).first().list.slice("at", "count").list.join(" "))
    frame.select(line).write_csv(path, include_header=False, quote_style="never")


def _values_by_slot(tokens: Tokens) -> Index:
    """The first value of each slot (row) for each click (column), or 0 without one."""
    values = np.zeros((tokens.slots, len(tokens)), np.uint32)
    clicks = np.repeat(np.arange(len(tokens), dtype=np.int32), np.diff(tokens.starts))
    slots = tokens.ids >> ROW_BITS
    first = np.r_[True, (slots[1:] != slots[:-1]) | (clicks[1:] != clicks[:-1])][: len(slots)]
    values[slots[first], clicks[first]] = tokens.ids[first] + 1
    return values


def _common(values: Index) -> Index:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts >= 10]
