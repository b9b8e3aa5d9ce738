"""Signs that a cohort's labels can be read off its inputs, without any model."""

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
from pyro_ehr.errors import DataError

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

# The name under which a flag on how long the records run is accepted.
LENGTH = "length"
# Real vital signs and labs can score well by their values, so those need more to be suspect than mere bookkeeping.
BOOKKEEPING_AUROC, VALUE_AUROC = 0.85, 0.98
# The chance of a false alarm that a cohort's series share, and its covariates likewise.
SHARED_CHANCE = 2e-4
# In standard errors, for a score that merely goes with the label.
MIN_Z = 4.0
# A group of events alone is suspect if even an honest group, with this many times the cohort's odds, would hardly be.
HONEST_ODDS_RATIO, CHANCE = math.exp(2), 1e-3
MIN_GROUP, MIN_NEIGHBOURS = 5, 20
# The outcome ends a whole record, so far less suffices there: these odds between its longest or shortest and the rest.
LENGTH_ODDS_RATIO = 4.0

_SHORTEN, _CHECK = "use a shorter window or `landmark`", "check that it is known before the outcome"


@dataclass(frozen=True)
class Flag:
    """`name` is what `Cohort.drop` or `Cohort.accept` takes."""

    name: str
    text: str


def giveaways(cohort: Cohort) -> list[str]:
    """One sentence for each input that all but gives the label away."""
    return [flag.text for flag in flags_of(cohort)]


def require_no_giveaways(cohort: Cohort) -> None:
    """Refuse to train on a cohort with a flag that the user has not accepted."""
    if not (flags := [flag for flag in flags_of(cohort) if flag.name not in cohort.accepted]):
        return
    names = list(dict.fromkeys(flag.name for flag in flags))
    inputs = [name for name in names if name != LENGTH or name in cohort.inputs]
    ways = [f"leave it out with `cohort.drop({inputs})`"] * bool(inputs)
    ways += ["cut the records with `cohort.until`"] * (inputs != names)
    raise DataError(
        f"the label may leak. {' '.join(flag.text for flag in flags)} Either {' and '.join(ways)}, or, "
        f"if it is known at the time of the prediction, keep it with `cohort.accept({names})`"
    )


def flags_of(cohort: Cohort) -> list[Flag]:
    if cohort.labels.nunique() < 2:
        return []
    labels = cohort.labels.to_numpy()
    # One patient's many stays are one piece of evidence.
    repeated = pd.DataFrame({"patient": cohort.patients.to_numpy(), "label": labels}).duplicated().to_numpy()
    once = np.where(repeated, np.nan, labels)
    rate = np.nanmean(once)
    honest = HONEST_ODDS_RATIO * rate / (HONEST_ODDS_RATIO * rate + 1 - rate)
    smallest = max(MIN_GROUP, math.log(CHANCE) / math.log(honest))

    def flag(name: str, what: str, scores: NDArray, threshold: float, advice: str = _CHECK) -> list[Flag]:
        is_series = name in cohort.measurements.names or name in cohort.treatments.names
        rivals = len(cohort.inputs) if is_series else cohort.static.shape[1]
        # A true sign of illness orders a few dozen stays perfectly far more often than noise does.
        rivals *= 1000 if is_series and threshold == VALUE_AUROC else 1
        if (auroc := _separation(scores, labels, SHARED_CHANCE / max(2, rivals))) >= threshold:
            return [Flag(name, f"{what} all but gives away the label (AUROC {auroc:.2f}); {advice}.")]
        if size := _end_of_events(scores, once, smallest):
            where = "in one part of its range" if scores.dtype != bool else "on one side"
            return [Flag(name, f"{what} gives away the label {where}: all {size:,} patients had the event; {advice}.")]
        return []

    lengths, last_time = cohort.lengths.to_numpy(), np.zeros(len(cohort))
    np.maximum.at(last_time, cohort.measurements.stay, cohort.measurements.time)
    flags = flag(LENGTH, "The length of the record", lengths, BOOKKEEPING_AUROC, _SHORTEN)
    if not flags and cohort.window is None and not cohort.lengths_by_design:
        flags += _telling_lengths(lengths, once)
    if not np.array_equal(lengths, last_time):
        flags += flag(LENGTH, "The time of the last measurement", last_time, BOOKKEEPING_AUROC, _SHORTEN)
    for events in (cohort.measurements, cohort.treatments):
        for name, last in zip(events.names, _last_values(events, len(cohort)), strict=True):
            flags += flag(name, f"The mere presence of {name!r}", ~np.isnan(last), BOOKKEEPING_AUROC)
            flags += flag(name, f"The last value of {name!r}", last, VALUE_AUROC)
    for name, column in cohort.static.items():
        flags += flag(name, f"The mere presence of {name!r}", column.notna().to_numpy(), BOOKKEEPING_AUROC)
        what, found = f"The static covariate {name!r}", []
        if pd.api.types.is_numeric_dtype(column.dtype):
            found = flag(name, what, as_numbers(column, name), VALUE_AUROC)
        elif column.nunique() * 10 <= cohort.labels.count():
            rates = cohort.labels.groupby(column, observed=True).transform("mean").to_numpy()
            if (auroc := _separation(rates, labels, SHARED_CHANCE / column.nunique(dropna=False))) >= VALUE_AUROC:
                found = [Flag(name, f"{what} all but gives away the label (AUROC {auroc:.2f}); {_CHECK}.")]
        flags += found or _level_of_events(name, column, once, smallest)
    return flags


def tells_label(scores: NDArray, labels: NDArray) -> bool:
    """Whether the scores go with the labels by more than chance, however weakly."""
    known = ~np.isnan(labels)
    ranks, events = pd.Series(scores[known]).rank().to_numpy(), labels[known]
    varied = np.ptp(ranks) > 0 and np.ptp(events) > 0
    return bool(varied and abs(np.corrcoef(ranks, events)[0, 1]) * np.sqrt(len(ranks) - 1) >= MIN_Z)


def _telling_lengths(lengths: NDArray, labels: NDArray) -> list[Flag]:
    lengths, labels = lengths[~np.isnan(labels)], labels[~np.isnan(labels)]
    for hours in np.quantile(lengths, [0.5, 0.25, 0.75, 0.1, 0.9, 0.05, 0.95]):
        longer = lengths > hours
        if _separation(longer, labels, SHARED_CHANCE / 10) > 0.5:
            long, short = labels[longer].mean(), labels[~longer].mean()
            least, most = sorted([long * (1 - short), short * (1 - long)])
            if most >= LENGTH_ODDS_RATIO * least:
                rates = f"{long:.0%} of those over {hours:.3g} h had the event, and {short:.0%} of the rest"
                return [Flag(LENGTH, f"The length of a whole record gives away the label: {rates}; {_SHORTEN}.")]
    return []


def _last_values(events: Events, stays: int) -> Iterator[NDArray[np.float64]]:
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


def _separation(scores: NDArray, labels: NDArray, chance: float) -> float:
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
    return 0.5 + abs((below - stays / 2 - total / 2) @ events) / positive / (total - positive)


def _log_choose(total: float, chosen: float) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _end_of_events(scores: NDArray, labels: NDArray, smallest: float) -> int:
    """How many stays at one end of the scores are all events, if that is suspect; otherwise 0."""
    tallies = _tally(scores, labels)
    for order in (1, -1):
        stays, events = (tally[::order] for tally in tallies)
        mixed = np.flatnonzero(events < stays)
        if not len(mixed) or (size := int(stays[: mixed[0]].sum())) < smallest:
            continue
        # An honest risk nears certainty by degrees, so the stays just short of the range are mostly events too.
        beside = min(max(MIN_NEIGHBOURS, size // 2), stays.sum() - size)
        spared = np.arange(round(np.interp(size + beside, np.cumsum(stays), np.cumsum(stays - events))))
        # Fisher's exact test of the range against those neighbours.
        if np.prod((beside - spared) / (size + beside - spared)) < CHANCE / 10:
            return size
    return 0


def _level_of_events(name: str, column: pd.Series, labels: NDArray, smallest: float) -> list[Flag]:
    if column.nunique() > len(column) - smallest + 1:
        return []
    levels = pd.Series(labels).groupby(level_names(column).to_numpy()).agg(["count", "mean"])
    sizes = levels["count"][(levels["mean"] == 1) & (levels["count"] >= smallest)]
    if sizes.empty:
        return []
    text = f"The level {sizes.idxmax()!r} of {name!r} gives away the label: all {sizes.max():,} patients had the event"
    return [Flag(name, f"{text}; {_CHECK}.")]
