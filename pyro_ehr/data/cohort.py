"""The user's stays, in the user's units and at their own times."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_ehr.data import dense
from pyro_ehr.data.description import Description, describe, one_line
from pyro_ehr.data.events import Events, as_numbers
from pyro_ehr.data.fingerprints import Fingerprints
from pyro_ehr.data.giveaways import LENGTH, flags_of, tells_label
from pyro_ehr.data.landmark import at_landmark
from pyro_ehr.data.onsets import ended_at, with_onsets, without_outcome
from pyro_ehr.data.per_stay import by_stay, checked_labels, checked_patients, checked_static, stay_index
from pyro_ehr.data.sentinels import without_sentinels
from pyro_ehr.data.silence import refuse_telling_silence
from pyro_ehr.data.splits import held_out_stays
from pyro_ehr.data.time import TOLERANCE, Duration, require_plausible_lengths, to_hours
from pyro_ehr.errors import DataError, SettingError

if TYPE_CHECKING:
    import xarray as xr

ORIGINS = ("", "first record", "start")
# The name under which labels of another outcome than a model's are accepted.
OUTCOME = "outcome"
ENDED_EARLY = "stays left unlabelled, as they end inside the window"


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Stays with their measurements, treatments, static covariates and labels. Methods return new cohorts.

    Build one with a reader from `pyro_ehr.datasets`, `from_arrays` or `from_frame`.

    Attributes:
        measurements, treatments: timed events. A treatment that is absent was not given.
        lengths: hours under observation, by stay.
        labels: 0, 1 or NaN (unlabelled), by stay.
        static: numeric or categorical covariates known at time 0, by stay.
        patients: the patient of each stay. Splits keep a patient's stays together.
        step: the hours between rows, for data that has a natural grid.
        window: the hours that labelled stays were observed for; None for whole records. A stay that ends sooner has
            no label, since a risk at the window's end is for the stays still there.
        population: a sentence on which stays these are and what the label means.
        notes: counts of what a reader or a rule left out, by reason.
        truth: the true values and risks of simulated stays.
        units: the name of each feature's unit, where it is known.
        origin: what hour 0 is: "first record", a given "start", or "" if that is unknown.
        lengths_by_design: whether the task sets each length, whatever the outcome. A short stay then keeps its label.
        withheld_labels: those of the stays that end inside the window. A shorter window gives them back.
        accepted: by name, the flags that the user has accepted.
        sentinels: by name, the numbers that were found to stand for no value, and taken out.
        episodes: columns stay, treatment, start and stop of running treatments, for steps shorter than their marks.
        onsets: for outcomes in time, by stay: the first `event` (a category; NaN for none seen), and its `time` or the
            end of follow-up, in hours. Such a cohort has no labels.
    """

    measurements: Events
    treatments: Events
    lengths: pd.Series
    labels: pd.Series
    static: pd.DataFrame
    patients: pd.Series
    step: float | None = None
    window: float | None = None
    population: str = ""
    notes: Mapping[str, int] = field(default_factory=dict)
    truth: xr.Dataset | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    origin: str = ""
    lengths_by_design: bool = False
    withheld_labels: Mapping[Any, float] = field(default_factory=dict)
    accepted: Mapping[str, str] = field(default_factory=dict)
    sentinels: Mapping[str, list[float]] = field(default_factory=dict)
    episodes: pd.DataFrame | None = None
    onsets: pd.DataFrame | None = None

    @classmethod
    def from_frame(
        cls,
        measurements: pd.DataFrame,
        *,
        stays: Iterable[Any] | None = None,
        features: Sequence[str] | None = None,
        treatments: pd.DataFrame | None = None,
        treatment_names: Sequence[str] | None = None,
        **details: Any,
    ) -> Cohort:
        """Build a cohort from clean, typed tables. For files, use `datasets.read_table`.

        Args:
            measurements: columns stay, time (hours), feature, value, as `to_frame` gives.
            stays: every stay, in order, including any with no measurements. By default those measured, sorted.
            features, treatment_names: the names in order. By default those present, sorted.
            treatments: columns stay, time, treatment; one row each time that it is given.
            details: see `from_events`.
        """
        if stays is None:
            stays = pd.factorize(np.asarray(measurements.get("stay", ())), sort=True)[1]
        index = stay_index(stays)
        given = None if treatments is None else Events.from_frame(treatments, "treatment", index, treatment_names)
        return cls.from_events(index, Events.from_frame(measurements, "feature", index, features), given, **details)

    @classmethod
    def from_arrays(
        cls,
        values: ArrayLike,
        features: Sequence[str] | None = None,
        labels: ArrayLike | None = None,
        static: Any = None,
        step: Duration = "1h",
        *,
        stays: Iterable[Any] | None = None,
        treatments: Mapping[str, ArrayLike] | None = None,
        **details: Any,
    ) -> Cohort:
        """Build a cohort from `values[stay, time, feature]`, with NaN for missing. Row i is timed (i + 1) * step.

        Args:
            treatments: for each name, a 0/1 array [stay, time].
            details: see `from_events`. Every stay fills the array unless `lengths` (hours) says otherwise.
                The array's span is the window, unless most stays are shorter: those are padded whole records.
        """
        grid, hours = as_numbers(values, "values"), to_hours(step, "step")
        if grid.ndim != 3 or 0 in grid.shape:
            raise DataError(f"values must have the shape [stay, time, feature], not {list(grid.shape)}")
        features = [f"feature_{number}" for number in range(grid.shape[2])] if features is None else list(features)
        index = stay_index(range(len(grid)) if stays is None else stays)
        for names, axis, what in [(index, 0, "stays"), (features, 2, "features")]:
            if len(names) != grid.shape[axis]:
                raise DataError(f"{len(names)} {what} are named, but values has the shape {list(grid.shape)}")

        times = np.arange(1, grid.shape[1] + 1) * hours
        given = None
        if treatments:
            flags = [as_numbers(array, "treatments") for array in treatments.values()]
            if any(flag.shape != grid.shape[:2] for flag in flags):
                raise DataError(f"each treatment must be a 0/1 array of the shape {list(grid.shape[:2])}")
            given = Events.from_flags(list(treatments), index, times, np.stack(flags, -1))
        measurements = Events.from_grid(features, index, times, grid)
        span = grid.shape[1] * hours
        if "lengths" not in details:
            details = {"lengths": np.full(len(index), span), "window": span} | details
            cohort = cls.from_events(index, measurements, given, labels=labels, static=static, step=hours, **details)
            return cohort._checked_for_padding(measurements)
        cohort = cls.from_events(index, measurements, given, labels=labels, static=static, step=hours, **details)
        if "window" in details:
            return cohort
        if cohort.lengths_by_design or not cohort.labels.count() or (cohort.lengths > span - TOLERANCE).mean() >= 0.5:
            return cohort.until(span)
        if tells_label(cohort.lengths.to_numpy(), cohort.labels.to_numpy()):
            raise DataError(
                "the stays' lengths tell their labels; give window=, the hour that the risk is for, "
                "or window='all' to keep whole records"
            )
        return cohort

    @classmethod
    def from_xarray(cls, data: xr.Dataset | xr.DataArray, **details: Any) -> Cohort:
        """Build a cohort from values over (stay, time, feature), laid out as by `to_xarray`.

        `time` is in hours or a timedelta, and may be uneven. `details` (see `from_events`) override the data's own.
        """
        stays, measurements, treatments, found = dense.from_xarray(data)
        cohort = cls.from_events(stays, measurements, treatments, **(found | details))
        if "onset" in getattr(data, "data_vars", ()) and "labels" not in details:
            return ended_at(cohort, *dense.onsets_of(data))
        has_lengths = "lengths" in details or "length" in getattr(data, "variables", ())
        return cohort if has_lengths else cohort._checked_for_padding(measurements)

    @classmethod
    def from_pypots(
        cls, data: Mapping[str, Any], features: Sequence[str] | None = None, step: Duration = "1h", **details: Any
    ) -> Cohort:
        """Build a cohort from PyPOTS's {"X": values, "y": labels}. `details` are as for `from_arrays`."""
        if "X" not in data:
            raise DataError(f"PyPOTS data needs the key 'X'; this has {list(data)}")
        return cls.from_arrays(data["X"], features, step=step, **({"labels": data.get("y")} | details))

    @classmethod
    def from_events(
        cls,
        stays: pd.Index,
        measurements: Events,
        treatments: Events | None = None,
        *,
        lengths: Any = None,
        labels: Any = None,
        static: Any = None,
        patients: Any = None,
        step: Duration | None = None,
        window: Duration | None = None,
        population: str = "",
        notes: Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
        origin: str = "",
        lengths_by_design: bool = False,
    ) -> Cohort:
        """Check the parts of a cohort and join them; every other constructor ends here.

        `lengths`, `labels`, `static` and `patients` are pandas objects indexed by stay id, or arrays in the order of
        `stays`. A stay without a length ends at its last event. Events after a stay's end are left out and counted in
        `notes`, and so are codes for no value, such as a temperature of 999. Stays are cut at `window`.
        """
        if origin not in ORIGINS:
            raise SettingError(f"origin must be one of {list(ORIGINS)}, not {origin!r}")
        if treatments is None:
            treatments = replace(measurements.take(np.arange(0)), names=())
        last = np.zeros(len(stays))
        for events in (measurements, treatments):
            np.maximum.at(last, events.stay, events.time)
        hours = as_numbers(by_stay(lengths, stays, "lengths"), "lengths")
        hours = np.where(np.isnan(hours), last, hours)
        if (hours < 0).any():
            raise DataError(f"stay {stays[hours.argmin()]} ends before it starts")
        span = np.inf if window is None or window == "all" else to_hours(window, "window")
        advice = "look for a mistyped date, or keep its first years with window="
        require_plausible_lengths(np.minimum(hours, span), np.arange(len(stays)), stays, advice)
        cohort = cls(
            measurements,
            treatments,
            lengths=pd.Series(hours, stays, name="length"),
            labels=checked_labels(by_stay(labels, stays, "labels")),
            static=checked_static(static, stays),
            patients=checked_patients(by_stay(patients, stays, "patients")),
            step=None if step is None else to_hours(step, "step"),
            population=population,
            units={name: str(unit) for name, unit in (units or {}).items() if name in measurements.names and unit},
            origin=origin,
            lengths_by_design=bool(lengths_by_design),
        )._trimmed()
        late = len(measurements) + len(treatments) - len(cohort.measurements) - len(cohort.treatments)
        cohort = cohort.noting(notes or {}).noting({"events after the end of their stay": late})
        return without_sentinels(cohort.until(span) if span < np.inf else cohort)

    @property
    def stays(self) -> pd.Index:
        return self.lengths.index

    @property
    def features(self) -> list[str]:
        return list(self.measurements.names)

    @property
    def inputs(self) -> list[str]:
        """The names of the features, treatments and static covariates."""
        return [*self.measurements.names, *self.treatments.names, *self.static.columns]

    @property
    def kinds(self) -> list[str]:
        """The kinds of event in `onsets`; none without them."""
        return [] if self.onsets is None else list(self.onsets["event"].cat.categories)

    @property
    def strata(self) -> pd.Series:
        """By stay, the outcome as a number: its label, or the place from 1 of its event in `kinds` and 0 for none."""
        return self.labels if self.onsets is None else self.onsets["event"].cat.codes + 1.0

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return one_line(self)

    def _repr_html_(self) -> str:
        return self.describe().to_html()

    def describe(self) -> Description:
        """Counts, completeness and ranges, what was not used, and anything that all but gives the label away."""
        return describe(self)

    def select(self, stays: Iterable[Any]) -> Cohort:
        """The stays with these ids, in this order, or those under a boolean mask."""
        stays = [stays] if np.isscalar(stays) else stays if isinstance(stays, pd.Series) else list(stays)
        wanted = pd.Index(stays)
        if pd.api.types.is_bool_dtype(wanted.dtype):
            wanted = self.stays[by_stay(stays, self.stays, "the mask").isin([True])]
        positions = self.stays.get_indexer(stay_index(wanted))
        if (positions < 0).any():
            unknown = wanted[positions < 0].tolist()[0]
            raise DataError(f"unknown stay {unknown!r}; this cohort's ids are such as {self.stays[:1].tolist()[0]!r}")
        return replace(
            self,
            measurements=self.measurements.of_stays(positions),
            treatments=self.treatments.of_stays(positions),
            truth=None if self.truth is None else self.truth.isel(stay=positions),
            onsets=None if self.onsets is None else self.onsets.iloc[positions],
            **{name: getattr(self, name).iloc[positions] for name in ("lengths", "labels", "static", "patients")},
        )

    def until(self, time: Duration) -> Cohort:
        """What was known up to and including `time`. A stay that ends sooner loses its label; onsets are kept."""
        hours = to_hours(time, "window")
        cut = replace(self, lengths=self.lengths.clip(upper=hours), window=min(hours, self.window or hours))
        return cut._trimmed()._labelled(self._outcomes())

    def drop(self, names: str | Iterable[str]) -> Cohort:
        """Without these features, treatments or static covariates."""
        gone = _known_names(names, self.inputs)
        measurements, treatments = (
            events.renamed_to([name for name in events.names if name not in gone])
            for events in (self.measurements, self.treatments)
        )
        features = {dim: gone for dim in ("feature", "other_feature") if self.truth and dim in self.truth.dims}
        by_name: dict[str, Any] = {
            part: {name: entry for name, entry in getattr(self, part).items() if name not in gone}
            for part in ("units", "accepted", "sentinels")
        }
        return replace(
            self,
            measurements=measurements,
            treatments=treatments,
            static=self.static.drop(columns=gone, errors="ignore"),
            truth=None if self.truth is None else self.truth.drop_sel(features, errors="ignore"),
            **by_name,
        )

    def accept(self, names: str | Iterable[str]) -> Cohort:
        """Vouch for inputs that `describe` flags, or whose unit a model doubts. Reports then say so.

        "length" stands for the flags on how long the records run, and "outcome" for labels of another task.
        """
        chosen, flags = _known_names(names, [*self.inputs, LENGTH, OUTCOME]), flags_of(self)
        texts = {name: " ".join(flag.text for flag in flags if flag.name == name) for name in chosen}
        added = {name: text or self.accepted.get(name, f"{name!r} is used as it is.") for name, text in texts.items()}
        return replace(self, accepted={**self.accepted, **added})

    def split(self, fraction: float = 0.2, seed: int = 0) -> tuple[Cohort, Cohort]:
        """The rest, and about `fraction` of the stays. Patients stay together and both parts share the event rate."""
        held = held_out_stays(self.patients, self.strata, fraction, seed)
        return self.select(self.stays[~held]), self.select(self.stays[held])

    def landmark(
        self,
        event: Any,
        window: Duration,
        horizon: Duration | None = None,
        *,
        follow_up: Any = None,
        died: Any = None,
        name: str | None = None,
    ) -> Cohort:
        """Keep the stays that are under observation and event-free at `window`, and label whether the event follows.

        Args:
            event: hours of the first event by stay (NaN for none), or a treatment, which stops being an input.
            horizon: how long after the window an event counts. A stay whose `follow_up` is shorter is unlabelled.
            follow_up: by stay, the hour up to which an event would have been recorded. By default a stay that ends
                without the event has not had it.
            died: by stay, whether follow-up ended in death. Without the event that is a 0, counted in `notes`.
            name: what the event is, for `population`.
        """
        event = event if isinstance(event, str) else by_stay(event, self.stays, "event")
        follow_up = np.full(len(self), follow_up) if np.isscalar(follow_up) else follow_up
        follow_up, died = by_stay(follow_up, self.stays, "follow_up"), by_stay(died, self.stays, "died")
        return at_landmark(self, event, window, horizon, follow_up, died, name)

    def with_labels(self, labels: Any) -> Cohort:
        """The same stays with other labels or none, and no onsets. `population` then no longer names the outcome."""
        labels = checked_labels(by_stay(labels, self.stays, "labels"))
        is_same_outcome = self.onsets is None and labels.dropna().equals(self._outcomes()[labels.notna()])
        return (self if is_same_outcome else without_outcome(self))._labelled(labels)

    def with_onsets(self, onsets: Mapping[str, Any] | pd.DataFrame, follow_up: Any = None) -> Cohort:
        """The same stays with outcomes in time, in the place of labels. Each record stops just before its first event.

        Args:
            onsets: for each kind of event, its hour by stay, with NaN for none seen, or a treatment, which stops being
                an input. Of two at one time, the kind that is named first counts. A stay with an event by hour 0 is
                left out, and counted in `notes`.
            follow_up: by stay or for all, the hour up to which an event would have been recorded; by default the
                record's end. A stay without an event is censored there, and a longer record is cut. Give infinity if
                the record's end rules the event out.
        """
        return with_onsets(self, onsets, follow_up)

    def noting(self, counts: Mapping[str, int]) -> Cohort:
        """Add counts of what was left out to `notes`."""
        added = {reason: self.notes.get(reason, 0) + int(count) for reason, count in counts.items() if count}
        return replace(self, notes={**self.notes, **added})

    def to_frame(self) -> pd.DataFrame:
        """The measurements, with columns stay, time (hours), feature and value."""
        return self.measurements.to_frame("feature", self.stays)

    def to_xarray(self, step: Duration | None = None) -> xr.Dataset:
        """Step means as `value` (stay, time, feature), with the rest of the cohort. `step` is its own, or an hour."""
        return dense.to_xarray(self, step)

    def to_pypots(self, step: Duration | None = None) -> dict[str, np.ndarray]:
        """PyPOTS's input: step means as "X" [stay, time, feature], and "y" if the stays are labelled."""
        return dense.to_pypots(self, step)

    def digest(self) -> str:
        """One hash of all the measurements, whatever their order. It tells nothing about any single stay."""
        events = self.measurements
        hashed = pd.util.hash_array
        rows = hashed(self.stays.astype(str).to_numpy(object))[events.stay]
        for part in (hashed(np.array(events.names, object))[events.series], hashed(events.time), hashed(events.value)):
            rows = hashed(rows ^ part)
        return hashlib.sha256(f"{len(self)} {rows.sum()}".encode()).hexdigest()

    def fingerprints(self) -> Fingerprints:
        """What these stays can be known by: `train.fingerprints().overlap(test)` marks those that were trained on."""
        return Fingerprints.of(self)

    def ends_early(self) -> pd.Series:
        """By stay, whether it ends inside the window, other than by design."""
        return self.lengths < (0 if self.lengths_by_design else self.window or 0) - TOLERANCE

    def _checked_for_padding(self, uncut: Events) -> Cohort:
        """For an array of stays with no lengths: refuse it if its empty ends are padding that tells the label."""
        if self.window and not self.lengths_by_design:
            last = np.zeros(len(self))
            np.maximum.at(last, uncut.stay, uncut.time)
            advice = "give each stay's hours with lengths="
            refuse_telling_silence(self.measurements, last, self.labels.to_numpy(), self.window, advice)
        return self

    def _outcomes(self) -> pd.Series:
        return self.labels.fillna(pd.Series(self.withheld_labels, dtype=float)) if self.withheld_labels else self.labels

    def _labelled(self, outcomes: pd.Series) -> Cohort:
        early = self.ends_early()
        withheld = outcomes[early].dropna().to_dict()
        notes = {reason: count for reason, count in self.notes.items() if reason != ENDED_EARLY}
        cohort = replace(self, labels=outcomes.mask(early), withheld_labels=withheld, notes=notes)
        return cohort.noting({ENDED_EARLY: len(withheld)})

    def _trimmed(self) -> Cohort:
        ends = self.lengths.to_numpy() + TOLERANCE
        measurements, treatments = (e.take(e.time <= ends[e.stay]) for e in (self.measurements, self.treatments))
        return replace(self, measurements=measurements, treatments=treatments)


def _known_names(names: str | Iterable[str], known: list[str]) -> list[str]:
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in known]:
        raise SettingError(f"the cohort has no input named {unknown[0]!r}; it has {known}")
    return chosen
