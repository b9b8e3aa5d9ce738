"""The one check of new stays against a model: what is refused, what is mended, and what gets a caution."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.cohort import OUTCOME, Cohort
from pyro_ehr.data.events import Events, as_numbers
from pyro_ehr.data.habits import Finding
from pyro_ehr.data.landmark import OUTCOME_CLAUSE
from pyro_ehr.data.ranges import Range
from pyro_ehr.data.sentinels import impossible_codes, without_sentinels
from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.data.unit_names import same_unit
from pyro_ehr.errors import DataError

if TYPE_CHECKING:
    from pyro_ehr.data.schema import Schema

# An input that this share of training stays had is missed in any stay.
NEARLY_ALL = 0.995
# Below this chance, an input's absence from a whole cohort is no accident.
CHANCE_OF_NONE = 1e-6
ACCEPT_IN_COHORT, ACCEPT_IN_MONITOR = "`cohort.accept({})`", "`posterior.monitor(accept={})`"


def checked(schema: Schema, cohort: Cohort) -> Cohort:
    """Refuse what the model would misread. The result has the model's levels, and no code for a missing value."""
    if not isinstance(cohort, Cohort):
        raise DataError(f"expected a Cohort, not {type(cohort).__name__}")
    schema.check_names(_present(cohort.measurements), _present(cohort.treatments), list(cohort.static.columns))
    _check_origin(schema, cohort.origin)
    cohort = replace(cohort, static=schema.respelled(cohort.static))
    cohort = without_sentinels(cohort, lambda name, _, __, static: codes_of(schema, name, static))
    # Accepting a leak in training is no word on the unit.
    vouched = cohort.accepted.keys() - schema.accepted.keys()
    for name in set(_present(cohort.measurements)) - vouched:
        check_unit_name(schema, name, cohort.units.get(name, ""))
    for name, known, values, stays in _series(schema, cohort.measurements, cohort.static):
        if name not in vouched and known.other_unit(name, values, stays, alone=len(cohort) == 1):
            raise DataError(
                f"the values of {name!r} (median {np.median(values):.4g}) do not fit its training range ({known}); "
                f"check its unit, or if they are true, keep them with `cohort.accept([{name!r}])`"
            )
    return cohort


def checked_value(schema: Schema, name: str, value: float, static: bool, accepted: bool) -> float:
    known = (schema.static_ranges if static else schema.feature_ranges).get(name)
    # Most values are usual ones, and a monitor has little time for each.
    if known and known.usual_low <= value <= known.usual_high and name not in schema.sentinels:
        return value
    if math.isnan(value) or value in codes_of(schema, name, static):
        return math.nan
    if known and not accepted and known.foreign_alone(name, np.array(value)):
        raise DataError(
            f"{name!r} is {value:g}, which does not fit its training range ({known}); check its unit, or if it is "
            f"true, keep it with {ACCEPT_IN_MONITOR.format([name])}"
        )
    return value


def check_unit_name(schema: Schema, name: str, unit: str, remedy: str = ACCEPT_IN_COHORT) -> None:
    if unit and name in schema.units and not same_unit(unit, schema.units[name]):
        raise DataError(
            f"{name!r} is in {unit!r} and the model learned it in {schema.units[name]!r}; check its unit, "
            f"or if these are one unit, keep it with {remedy.format([name])}"
        )


def check_outcome(schema: Schema, cohort: Cohort) -> None:
    if schema.labelled and cohort.strata.count() and set(cohort.kinds) != set(schema.onsets):
        learned, given = (
            f"the time until {' or '.join(kinds)}" if kinds else "a label for each stay"
            for kinds in (schema.onsets, cohort.kinds)
        )
        raise DataError(
            f"the model's outcome is {learned}, and that of these stays is {given}; read them for the model's task, "
            "or without an outcome"
        )
    learned, given = _outcome(schema.population), _outcome(cohort.population)
    compared = schema.labelled and cohort.labels.count() and learned and given and OUTCOME not in cohort.accepted
    if compared and learned != given:
        raise DataError(
            f"the model's outcome is {learned}, and that of these stays is {given}; read them for the model's task, "
            f"or if these are one outcome, say so with {ACCEPT_IN_COHORT.format([OUTCOME])}"
        )


def _outcome(population: str) -> str:
    """A table's sentence names only a column, which says nothing of what it means."""
    if population.startswith("Stays from a table") and "still under observation" not in population:
        return ""
    return population.partition(OUTCOME_CLAUSE)[2].rstrip(".").removesuffix(" after that")


def codes_of(schema: Schema, name: str, static: bool) -> list[float]:
    known = (schema.static_ranges if static else schema.feature_ranges).get(name)
    return [*schema.sentinels.get(name, ()), *impossible_codes(known.low, known.high)] if known else []


def cautions(schema: Schema, events: Events, lengths: NDArray, static: pd.DataFrame) -> list[str]:
    """By stay, how its record is unlike those of training. It depends on no other stay."""
    texts: list[list[str]] = [[] for _ in lengths]
    for stays, text in _findings(schema, events, lengths, static):
        for stay in stays:
            texts[stay].append(text)
    return ["; ".join(parts) for parts in texts]


def conformed(schema: Schema, cohort: Cohort, cut: bool) -> tuple[Cohort, pd.Series]:
    if cut and schema.window and isinstance(cohort, Cohort):
        cohort = cohort.until(schema.window)
    cohort = checked(schema, cohort)
    lengths = cohort.lengths.to_numpy()
    texts = cautions(schema, cohort.measurements, lengths, cohort.static)

    present = {*_present(cohort.measurements), *_present(cohort.treatments), *cohort.static.dropna(axis=1, how="all")}
    absent = [name for name in (*schema.feature_ranges, *schema.treatments, *schema.covariates) if name not in present]
    # Stays that have only begun lack much that comes later.
    chances = np.count_nonzero(lengths >= schema.usual_length / 2)
    unlisted = [name for name in absent if name in schema.feature_ranges and name not in cohort.features]
    missed = [name for name in absent if (1 - min(schema.shares.get(name, 0), 0.9)) ** chances < CHANCE_OF_NONE]
    if not schema.shares and len(cohort) >= 20:
        missed = unlisted
    if missed:
        texts = ["; ".join(filter(None, [text, f"no stay has {', '.join(map(repr, missed))}"])) for text in texts]

    notes = {f"stays without {name!r}, which the model uses": len(cohort) for name in absent}
    notes |= {f"stays where {text}": len(stays) for stays, text in _new_levels(schema, cohort.static)}
    notes = {**cohort.notes, **{reason: count for reason, count in notes.items() if count}}
    cohort = replace(cohort, notes=notes, accepted={**cohort.accepted, **schema.accepted})
    return cohort, pd.Series(texts, cohort.stays, object, "caution")


def _findings(schema: Schema, events: Events, lengths: NDArray, static: pd.DataFrame) -> Iterator[Finding]:
    events = events.renamed_to(list(schema.feature_ranges))
    yield from schema.habits.departures(events, lengths, schema.usual_length)
    longest = schema.steps * schema.step
    if schema.window:
        beyond = f"the record is longer than any in training, and the risk is learned only up to hour {schema.window:g}"
        yield np.flatnonzero(lengths > schema.window + TOLERANCE), beyond
    else:
        yield np.flatnonzero(lengths > 1.25 * longest), f"the record is longer than any in training ({longest:g} h)"
    for name, known, values, stays in _series(schema, events, static):
        odd = known.far(values) | known.foreign(name, values)
        if odd.any():
            is_last = np.diff(stays, append=-1) != 0
            mostly = np.flatnonzero(2 * np.bincount(stays, odd) > np.bincount(stays))
            latest = stays[is_last & known.foreign(name, values)]
            yield np.union1d(mostly, latest), f"{name!r} is far outside its training range ({known})"
    yield from _new_levels(schema, static.drop(columns=schema.open_ended, errors="ignore"))
    due = (lengths >= schema.usual_length / 2) & (np.bincount(events.stay, minlength=len(lengths)) > 0)
    for series, name in enumerate(events.names):
        if schema.shares.get(name, 0) >= NEARLY_ALL:
            measured = np.bincount(events.stay[events.series == series], minlength=len(lengths)) > 0
            yield np.flatnonzero(due & ~measured), f"{name!r} was never measured"
    for name in schema.covariates:
        if schema.shares.get(name, 0) >= NEARLY_ALL:
            unknown = static[name].isna() if name in static else np.ones(len(lengths))
            yield np.flatnonzero(unknown), f"{name!r} is unknown"


def _new_levels(schema: Schema, static: pd.DataFrame) -> Iterator[Finding]:
    for name, levels in schema.categorical.items():
        if levels and name in static:
            new = static[name].notna() & ~static[name].isin(levels)
            yield np.flatnonzero(new), f"{name!r} has a level that the model did not learn"


def _series(schema: Schema, events: Events, static: pd.DataFrame) -> Iterator[tuple[str, Range, NDArray, NDArray]]:
    """Each learned feature and numeric covariate that has values: its range, its values and their stays."""
    for name, rows in zip(events.names, events.rows_by_name(), strict=True):
        if len(rows) and name in schema.feature_ranges:
            yield name, schema.feature_ranges[name], events.value[rows], events.stay[rows]
    for name, known in schema.static_ranges.items():
        values = as_numbers(static[name], name) if name in static else np.zeros(0)
        if len(stays := np.flatnonzero(~np.isnan(values))):
            yield name, known, values[stays], stays


def _check_origin(schema: Schema, origin: str) -> None:
    learned = schema.origin
    # A model without an origin may still name it in its sentence.
    if not learned and (
        zero := re.match(r"Stays from a table of [\d,]+, timed from ('|[^;.]*first)", schema.population)
    ):
        learned = "start" if zero[1] == "'" else "first record"
    if (learned, origin) == ("start", "first record"):
        raise DataError(
            "the model counts hours from each stay's start, and these stays from their first record; "
            "give start=, as in training"
        )
    if (learned, origin) == ("first record", "start"):
        raise DataError(
            "the model counts hours from each stay's first record, and these stays from a given start; "
            "leave start= out, as in training"
        )


def _present(events: Events) -> list[str]:
    return [events.names[series] for series in np.flatnonzero(np.bincount(events.series))]
