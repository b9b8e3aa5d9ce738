"""Placing MIMIC's rows on each stay's clock, by when they were known."""

from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events, ranks_within
from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.datasets.mimic.items import FEATURE_ROLES, VENTILATION_ROLES
from pyro_ehr.datasets.windows import Windows

Columns = tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.int32], NDArray[np.float64]]


class Timeline:
    """Gathers blocks of clean rows. It keeps only what falls in the window, so memory does not grow with the tables.

    Attributes:
        ventilated: the hour at which each stay's ventilation began, in or after the window; infinite for never.
        charted: whether each stay has any usable row in chartevents.
    """

    def __init__(
        self, stays: pd.DataFrame, window: float, step: float, features: list[str], treatments: list[str]
    ) -> None:
        # What runs is marked every hour, or in every step where that is shorter.
        self._tick = min(step, 1.0)
        self._stays, self._features, self._treatments = stays.index, pd.Index(features), pd.Index(treatments)
        self._windows = Windows(stays["subject_id"], stays["begin"], stays["length"])
        self._observed = np.minimum(stays["length"].to_numpy(), window)
        nothing = (np.empty(0, np.int32), np.empty(0), np.empty(0, np.int32), np.empty(0))
        self._measured: list[Columns] = [nothing]
        self._given: list[Columns] = [nothing]
        self.ventilated = np.full(len(stays), np.inf)
        self.charted = np.zeros(len(stays), bool)

    def mark_charted(self, rows: pd.DataFrame) -> None:
        """Take rows of chartevents that `add` may not get."""
        time = rows["time"].to_numpy()
        self.charted[self._windows.touching(rows["subject_id"], time, time)[1]] = True

    def add(self, rows: pd.DataFrame, items: pd.DataFrame, file: str, notes: Counter[str]) -> None:
        """Take a block from `clean_rows`.

        Rows find their stay by patient and time, since many lack the id of their admission or ICU stay.
        """
        time, end, stored = (rows[name].to_numpy() for name in ("time", "end", "stored"))
        row, stay = self._windows.touching(rows["subject_id"], time, np.maximum(end, stored))
        time, end, stored = (self._windows.hours(stay, column[row]) for column in (time, end, stored))
        item = rows["item"].to_numpy()[row]
        self.charted[stay] |= file == "chartevents"
        onset = items["role"].isin(VENTILATION_ROLES).to_numpy()[item] & (end >= 0)
        np.minimum.at(self.ventilated, stay[onset], time[onset])

        pair, tick, share = _ticks(time, end, self._observed[stay], self._tick)
        row, stay, item, known = row[pair], stay[pair].astype(np.int32), item[pair], np.maximum(tick, stored[pair])
        seen = (known >= 0) & (known <= self._observed[stay] + TOLERANCE)
        notes[f"{file}: rows outside every stay's window"] += len(rows) - len(np.unique(row[seen]))

        is_feature = items["role"].isin(FEATURE_ROLES).to_numpy()[item]
        feature = self._features.get_indexer(items["name"]).astype(np.int32)[item]
        take = seen & is_feature & (feature >= 0) & (share > 0)
        self._measured.append((stay[take], known[take], feature[take], (rows["value"].to_numpy()[row] * share)[take]))
        treatment = self._treatments.get_indexer(items["name"]).astype(np.int32)[item]
        take = seen & ~is_feature & (treatment >= 0)
        given = stay[take], known[take], treatment[take], np.ones(take.sum())
        self._given.append(_first_in_each_tick(given, self._tick))

    def events(self) -> tuple[Events, Events]:
        """The measurements and the treatments. This empties the timeline, so that they are not held twice."""
        return (
            Events.checked(list(self._features), self._stays, *_drained(self._measured)),
            Events.checked(
                list(self._treatments), self._stays, *_first_in_each_tick(_drained(self._given), self._tick)
            ),
        )


def _ticks(begin: NDArray, end: NDArray, limit: NDArray, tick: float) -> tuple[NDArray, NDArray, NDArray]:
    """Tick each interval at its beginning, every `tick` after that, and its end, skipping most of what is outside
    [0, limit]. Returns each tick's interval, its time, and the share of the interval since the tick before.

    So an infusion's amount is spread over its hours, and no tick tells how much is still to come.
    """
    begin, duration, limit = begin / tick, (end - begin) / tick, limit / tick
    final = np.ceil(duration - TOLERANCE)
    first = np.clip(np.ceil(-begin), 0, final)
    counts = np.maximum(np.minimum(final, np.ceil(limit - begin)) - first + 1, 0).astype(np.int64)
    interval = np.repeat(np.arange(len(begin)), counts)
    number, duration = first[interval] + ranks_within(counts), duration[interval]
    elapsed = np.minimum(number, duration)
    share = np.divide(elapsed - np.maximum(number - 1, 0), duration, out=np.ones(len(interval)), where=duration > 0)
    return interval, (begin[interval] + elapsed) * tick, share


def _first_in_each_tick(columns: Columns, tick: float) -> Columns:
    """Overlapping orders and repeated chart rows say the same thing many times."""
    stay, time, series, value = columns
    order = np.argsort(time, kind="stable")
    keys = pd.DataFrame(
        {"stay": stay[order], "series": series[order], "tick": np.ceil((time[order] - TOLERANCE) / tick)}
    )
    first = order[~keys.duplicated().to_numpy()]
    return stay[first], time[first], series[first], value[first]


def _drained(blocks: list[Columns]) -> Columns:
    stay, time, series, value = (np.concatenate(column) for column in zip(*blocks, strict=True))
    del blocks[1:]
    return stay, time, series, value
