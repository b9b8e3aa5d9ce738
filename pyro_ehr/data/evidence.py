"""Whether one input tells a yes-or-no outcome better than an honest one would."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events, as_numbers
from pyro_ehr.data.per_stay import level_names

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

# Real vital signs and labs can score well by their values, so those need more to be suspect than mere bookkeeping.
BOOKKEEPING_AUROC, VALUE_AUROC = 0.85, 0.98
SIGN_AUROC = 0.75
# The chance of a false alarm that a cohort's series share, and its covariates likewise.
SHARED_CHANCE = 2e-4
# In standard errors, for a score that merely goes with the label.
MIN_Z = 4.0
# A group of events alone is suspect if even an honest group, with this many times the cohort's odds, would hardly be.
HONEST_ODDS_RATIO, CHANCE = math.exp(2), 1e-3
MIN_GROUP, MIN_NEIGHBOURS = 5, 20

CHECK = "check that it is known before the outcome"


@dataclass(frozen=True)
class Flag:
    """`name` is what `Cohort.drop` or `Cohort.accept` takes."""

    name: str
    text: str


class Evidence:
    """Judges a cohort's inputs against `labels`: 0, 1 or NaN by stay, with both 0 and 1 among them.

    Args:
        outcome: what the labels are, for the flags' text.
        by_groups: whether it is also suspect that all of some group of stays had the event.
    """

    def __init__(self, cohort: Cohort, labels: NDArray, outcome: str = "the label", by_groups: bool = True) -> None:
        self.cohort, self.labels, self.outcome = cohort, labels, outcome
        # One patient's many stays are one piece of evidence.
        repeated = pd.DataFrame({"patient": cohort.patients.to_numpy(), "label": labels}).duplicated().to_numpy()
        self.once = np.where(repeated, np.nan, labels)
        rate = np.nanmean(self.once)
        honest = HONEST_ODDS_RATIO * rate / (HONEST_ODDS_RATIO * rate + 1 - rate)
        self.smallest = max(MIN_GROUP, math.log(CHANCE) / math.log(honest)) if by_groups else math.inf

    def flag(self, name: str, what: str, scores: NDArray, threshold: float, advice: str = CHECK) -> list[Flag]:
        """At most one, if the scores by stay reach the AUROC `threshold` or mark a group of events."""
        is_series = name in self.cohort.measurements.names or name in self.cohort.treatments.names
        rivals = len(self.cohort.inputs) if is_series else self.cohort.static.shape[1]
        # A true sign of illness orders a few dozen stays perfectly far more often than noise does.
        is_sign = is_series and threshold == VALUE_AUROC
        rivals *= 1000 if is_sign else 1
        if (auroc := separation(scores, self.labels, SHARED_CHANCE / max(2, rivals))) >= threshold:
            return self._all_but(name, what, auroc, advice)
        if size := _end_of_events(scores, self.once, self.smallest, is_sign):
            where = "in one part of its range" if scores.dtype != bool else "on one side"
            text = f"{what} gives away {self.outcome} {where}: all {size:,} patients had the event; {advice}."
            return [Flag(name, text)]
        return []

    def of_static(self) -> list[Flag]:
        flags = []
        for name, column in self.cohort.static.items():
            flags += self.flag(name, f"The mere presence of {name!r}", column.notna().to_numpy(), BOOKKEEPING_AUROC)
            flags += self._of_values(name, column) or self._level_of_events(name, column)
        return flags

    def _all_but(self, name: str, what: str, auroc: float, advice: str = CHECK) -> list[Flag]:
        return [Flag(name, f"{what} all but gives away {self.outcome} (AUROC {auroc:.2f}); {advice}.")]

    def _of_values(self, name: str, column: pd.Series) -> list[Flag]:
        what, labels = f"The static covariate {name!r}", pd.Series(self.labels, column.index)
        if pd.api.types.is_numeric_dtype(column.dtype):
            return self.flag(name, what, as_numbers(column, name), VALUE_AUROC)
        if column.nunique() * 10 > labels.count():
            return []
        rates = labels.groupby(column, observed=True).transform("mean").to_numpy()
        auroc = separation(rates, self.labels, SHARED_CHANCE / column.nunique(dropna=False))
        return self._all_but(name, what, auroc) if auroc >= VALUE_AUROC else []

    def _level_of_events(self, name: str, column: pd.Series) -> list[Flag]:
        if column.nunique() > len(column) - self.smallest + 1:
            return []
        levels = pd.Series(self.once).groupby(level_names(column).to_numpy()).agg(["count", "mean"])
        sizes = levels["count"][(levels["mean"] == 1) & (levels["count"] >= self.smallest)]
        if sizes.empty:
            return []
        what = f"The level {sizes.idxmax()!r} of {name!r}"
        return [Flag(name, f"{what} gives away {self.outcome}: all {sizes.max():,} patients had the event; {CHECK}.")]


def last_values(events: Events, stays: int) -> Iterator[NDArray[np.float64]]:
    """For each name, a value by stay, with NaN where a stay has no such event."""
    for rows in events.rows_by_name():
        rows = rows[np.diff(events.stay[rows], append=-1) != 0]
        last = np.full(stays, np.nan)
        last[events.stay[rows]] = events.value[rows]
        yield last


def _tally(scores: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    """The labelled stays and their events at each distinct score, from the lowest up."""
    known = ~np.isnan(labels) & ~np.isnan(scores)
    place = scores[known].astype(int) if scores.dtype == bool else np.unique(scores[known], return_inverse=True)[1]
    stays = np.bincount(place)
    return stays[stays > 0], np.bincount(place, labels[known])[stays > 0]


def separation(scores: NDArray, labels: NDArray, chance: float) -> float:
    """The AUROC in its better direction; 0.5 if luck gives so clean a cut more often than `chance`."""
    stays, events = _tally(scores, labels)
    total, positive = stays.sum(), events.sum()
    if len(stays) < 2 or positive in (0, total):
        return 0.5
    below, events_below = np.cumsum(stays), np.cumsum(events)
    cut = abs(events_below - below * positive / total).argmax()
    # Exact, since with two or three events a normal approximation is wrong by orders of magnitude.
    ways = _log_choose(positive, events_below[cut]) + _log_choose(total - positive, below[cut] - events_below[cut])
    if ways - _log_choose(total, below[cut]) > math.log(chance):
        return 0.5
    return 0.5 + abs(_auroc(stays, events) - 0.5)


def _auroc(stays: NDArray, events: NDArray) -> float:
    """From a `_tally`; 0.5 for one class."""
    total, positive = stays.sum(), events.sum()
    return 0.5 + (np.cumsum(stays) - stays / 2 - total / 2) @ events / max(positive * (total - positive), 1)


def _log_choose(total: float, chosen: float) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _end_of_events(scores: NDArray, labels: NDArray, smallest: float, is_sign: bool) -> int:
    """How many stays at one end of the scores are all events, if that is suspect; otherwise 0."""
    tallies = _tally(scores, labels)
    for order in (1, -1):
        stays, events = (tally[::order] for tally in tallies)
        mixed = np.flatnonzero(events < stays)
        if not len(mixed) or (size := int(stays[: mixed[0]].sum())) < smallest:
            continue
        # A measurement that also ranks the other stays well is a true sign of illness, at its worst.
        if is_sign and _auroc(stays[mixed[0] :], events[mixed[0] :]) < 1 - SIGN_AUROC:
            continue
        # An honest risk nears certainty by degrees, so the stays just short of the range are mostly events too.
        beside = min(max(MIN_NEIGHBOURS, size // 2), stays.sum() - size)
        spared = np.arange(round(np.interp(size + beside, np.cumsum(stays), np.cumsum(stays - events))))
        # Fisher's exact test of the range against those neighbours.
        if np.prod((beside - spared) / (size + beside - spared)) < CHANCE / 10:
            return size
    return 0
