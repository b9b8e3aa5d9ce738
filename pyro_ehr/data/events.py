"""Timed values of named series, stored as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.errors import DataError


@dataclass(frozen=True, eq=False)
class Events:
    """Measurements or treatments. Every array has one entry per event, and events are sorted by stay, then time.

    `stay` is a position in the cohort's stays, `series` a position in `names`, and `time` is in hours.
    """

    names: tuple[str, ...]
    stay: NDArray[np.int32]
    time: NDArray[np.float64]
    series: NDArray[np.int32]
    value: NDArray[np.float64]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, column: str, stays: pd.Index, names: Sequence[str] | None) -> Events:
        """Read columns stay, time, `column` and (for measurements) value. A NaN value is no event."""
        needed = ["stay", "time", column] + ["value"] * (column == "feature")
        if absent := [name for name in needed if name not in frame.columns]:
            raise DataError(f"the table of {column}s lacks the columns {absent}; it has {list(frame.columns)}")
        if names is None:
            names = sorted(frame[column].dropna().unique(), key=str)
        stay, series = _positions(frame["stay"], stays), _positions(frame[column], pd.Index(list(names)))
        time = as_numbers(frame["time"], "times")
        value = as_numbers(frame["value"], "values") if column == "feature" else np.ones(len(frame))
        return cls.checked(names, stays, stay, time, series, value)

    @classmethod
    def from_grid(cls, names: Sequence[str], stays: pd.Index, times: NDArray, grid: NDArray) -> Events:
        """The cells of `grid[stay, time, name]` that are not NaN."""
        stay, row, series = cells = np.nonzero(~np.isnan(grid))
        return cls.checked(names, stays, stay, times[row], series, grid[cells])

    @classmethod
    def from_flags(cls, names: Sequence[str], stays: pd.Index, times: NDArray, flags: NDArray) -> Events:
        """The cells of `flags[stay, time, name]` that are 1."""
        if not np.isin(np.nan_to_num(flags), (0, 1)).all():
            raise DataError("each treatment must be a 0/1 array")
        return cls.from_grid(names, stays, times, np.where(flags == 1, 1.0, np.nan))

    @classmethod
    def checked(
        cls, names: Sequence[str], stays: pd.Index, stay: NDArray, time: NDArray, series: NDArray, value: NDArray
    ) -> Events:
        """Validate and sort columns that come in any order."""
        names = tuple(map(str, names))
        require_unique(pd.Index(names), "name")
        events = cls(names, stay.astype(np.int32), time, series.astype(np.int32), value).take(~np.isnan(value))
        for wrong, problem in [
            (np.isinf(events.value), "is infinite; use NaN for a missing value"),
            (~np.isfinite(events.time), "has no finite time"),
            (events.time < 0, "has a negative time; time counts from the start of the stay"),
        ]:
            if wrong.any():
                first = wrong.argmax()
                raise DataError(f"stay {stays[events.stay[first]]}: {names[events.series[first]]!r} {problem}")
        same_stay = events.stay[1:] == events.stay[:-1]
        if (events.stay[1:] >= events.stay[:-1]).all() and (events.time[1:] >= events.time[:-1])[same_stay].all():
            return events
        return events.take(_sorted_by(events.stay, _sorted_by(pd.factorize(events.time, sort=True)[0])))

    def __len__(self) -> int:
        return len(self.stay)

    def take(self, rows: NDArray) -> Events:
        """The events at these positions, or under this mask."""
        if rows.dtype == bool:
            return self if rows.all() else self.take(np.flatnonzero(rows))
        return Events(self.names, self.stay[rows], self.time[rows], self.series[rows], self.value[rows])

    def of_stays(self, positions: NDArray[np.intp]) -> Events:
        """The events of these stays, which are renumbered 0, 1, ... in the order given."""
        # In the column's own type, or NumPy would convert the whole column for each search.
        wanted = positions.astype(self.stay.dtype)
        first = np.searchsorted(self.stay, wanted)
        counts = np.searchsorted(self.stay, wanted, side="right") - first
        rows = np.repeat(first, counts) + ranks_within(counts)
        stay = np.repeat(np.arange(len(positions), dtype=np.int32), counts)
        return Events(self.names, stay, self.time[rows], self.series[rows], self.value[rows])

    def renamed_to(self, names: Sequence[str]) -> Events:
        """Number the series as in `names`, and leave out those that it lacks."""
        if tuple(names) == self.names:
            return self
        series = pd.Index(names).get_indexer(list(self.names)).astype(np.int32)[self.series]
        return replace(self, names=tuple(names), series=series).take(series >= 0)

    def rows_by_name(self) -> list[NDArray[np.intp]]:
        """The positions of each name's events, still by stay and time."""
        # NumPy sorts the narrow types in linear time.
        order = np.argsort(self.series.astype(np.min_scalar_type(len(self.names))), kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.series, minlength=len(self.names))))[:-1]

    def opens_sampling_time(self) -> NDArray[np.bool_]:
        """Whether each event is the first at its stay and time."""
        return (np.diff(self.stay, prepend=-1) != 0) | (np.diff(self.time, prepend=-1) != 0)

    def to_frame(self, column: str, stays: pd.Index) -> pd.DataFrame:
        """Columns stay, time, `column` and value, in an order that does not depend on the input's."""
        alphabetical = np.argsort(np.argsort(self.names))[self.series]
        place = self.opens_sampling_time().cumsum() * len(self.names) + alphabetical
        # By place and then value. Unlike `lexsort`, this gains from the events being nearly in order.
        events = self.take(np.argsort(place + 1j * self.value, kind="stable"))
        names = np.array(self.names, dtype=object)[events.series]
        return pd.DataFrame({"stay": stays[events.stay], "time": events.time, column: names, "value": events.value})


def ranks_within(counts: NDArray) -> NDArray[np.int64]:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def cell_means(cell: NDArray[np.int64], values: NDArray) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray]:
    """The distinct cells in order, with the mean and the count of the values in each."""
    # Asking for the index makes the sort a stable one, which is faster on events that are nearly in order.
    cells, _, cell_of, counts = np.unique(cell, return_index=True, return_inverse=True, return_counts=True)
    return cells, np.bincount(cell_of, values, len(cells)) / counts, counts


def as_numbers(values: object, what: str) -> NDArray[np.float64]:
    """A float array, with NaN for missing and masked entries."""
    # NumPy would count their nanoseconds.
    if getattr(getattr(values, "dtype", None), "kind", None) in ("m", "M"):
        raise DataError(f"{what} must be numbers, not dates or durations; give times in hours, or use `read_table`")
    try:
        if isinstance(values, pd.Series):
            return values.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.ma.filled(np.ma.asarray(values, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers: {error}") from error


def require_unique(index: pd.Index, what: str) -> None:
    if index.has_duplicates:
        raise DataError(f"the {what} {index[index.duplicated()].tolist()[0]!r} appears more than once")


def _sorted_by(keys: NDArray, order: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """A stable sort of `order` by 32-bit keys. Packing key and place in one integer is far faster than `lexsort`."""
    ordered = keys if order is None else keys[order]
    places = np.sort(ordered.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF
    return places if order is None else order[places]


def _positions(column: pd.Series, known: pd.Index) -> NDArray[np.intp]:
    require_unique(known, str(column.name))
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    found = known.get_indexer(np.asarray(distinct))
    if (found < 0).any():
        raise DataError(f"unknown {column.name} {distinct[found < 0].tolist()[0]!r}")
    return found[codes]
