"""What a model learns of its training cohort before it trains: names, scales and the time step."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data import conforming
from pyro_ehr.data.cohort import Cohort
from pyro_ehr.data.events import Events, as_numbers
from pyro_ehr.data.habits import Habits
from pyro_ehr.data.levels import as_levels, common_levels, yes_no_as_numbers
from pyro_ehr.data.onsets import in_steps
from pyro_ehr.data.per_stay import checked_static
from pyro_ehr.data.ranges import Range
from pyro_ehr.data.scaling import MIN_PATIENTS, Scale, Scaling
from pyro_ehr.data.sentinels import codes_among, without_sentinels
from pyro_ehr.data.time import Duration, step_index, to_hours
from pyro_ehr.errors import DataError, LimitError

MAX_FEATURES = 500
OPEN_ENDED_SHARE = 0.01
STEP_CHOICES = (1 / 60, 1 / 12, 0.25, 0.5, 1.0, 2.0, 4.0, 6.0, 12.0, 24.0, 48.0, 168.0, 720.0)


@dataclass(frozen=True)
class Schema:
    """Everything that turns a cohort into tensors, with what the risk applies to. It holds no stay's record.

    Attributes:
        numeric: the scale of each numeric static covariate. Each gives two columns: its value, and "unknown".
        categorical: the levels of each categorical one. Each level gives a column.
        step: hours.
        steps, usual_steps: the length of the longest training stay, and the mean length.
        labelled, event_rate: the stays with an outcome, and the share with the event; for outcomes in time, the rarest.
        onsets: for outcomes in time, the number of training events of each kind.
        digest: `Cohort.digest` of the training cohort.
        units, origin, accepted, sentinels: as in the training `Cohort`.
        ranges, numeric_ranges, habits: what new stays are compared with.
        shares: by input, the share of training stays that had it.
        open_ended: the categorical covariates that often had a level too rare to learn, so that another is no surprise.

    The fields with defaults are empty where they are not known, as in a model from an earlier release.
    """

    features: tuple[str, ...]
    treatments: tuple[str, ...]
    scaling: Scaling
    numeric: dict[str, Scale]
    categorical: dict[str, list[str]]
    step: float
    steps: int
    usual_steps: int
    stays: int
    labelled: int
    event_rate: float
    window: float | None
    population: str
    digest: str
    units: dict[str, str] = field(default_factory=dict)
    origin: str = ""
    accepted: dict[str, str] = field(default_factory=dict)
    sentinels: dict[str, list[float]] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)
    numeric_ranges: dict[str, Range] = field(default_factory=dict)
    habits: Habits = field(default_factory=Habits)
    shares: dict[str, float] = field(default_factory=dict)
    open_ended: list[str] = field(default_factory=list)
    onsets: dict[str, int] = field(default_factory=dict)

    @classmethod
    def learn(cls, cohort: Cohort, step: Duration | None = None, tail: float = 0.002, unskew: bool = True) -> Schema:
        """`tail` and `unskew` are as in `Scale.learn`."""
        if not isinstance(cohort, Cohort):
            raise DataError(f"expected a Cohort, not {type(cohort).__name__}; see Cohort.from_arrays and datasets")
        if len(cohort.measurements) == 0:
            raise DataError("the training cohort has no measurements")
        if len(cohort.features) > MAX_FEATURES:
            raise LimitError(f"the cohort has {len(cohort.features):,} features and the limit is {MAX_FEATURES}")
        require_both_classes(cohort)
        hours = to_hours(step, "step") if step is not None else default_step(cohort)
        digest = cohort.digest()
        cohort = without_sentinels(cohort, lambda _, values, stays, __: codes_among(values, stays, MIN_PATIENTS))
        events, static, patients = cohort.measurements, cohort.static, pd.factorize(cohort.patients)[0]
        rows = dict(zip(events.names, events.rows_by_name(), strict=True))
        measured = {name: (events.value[own], events.stay[own]) for name, own in rows.items()}
        known = {str(name): np.flatnonzero(column.notna()) for name, column in static.items()}
        numbers = {
            name: (as_numbers(static[name], name)[known[name]], known[name])
            for name in static.select_dtypes("number").columns
        }
        # A cohort of a handful of patients is about those very people, so nothing in it is rare.
        fewest = MIN_PATIENTS if _distinct(patients[events.stay]) >= MIN_PATIENTS else 1
        scales, ranges = _learned(measured, patients, fewest, tail=tail, unskew=unskew)
        numeric, numeric_ranges = _learned(numbers, patients, fewest)
        if not ranges:
            raise DataError(f"no feature was measured in {MIN_PATIENTS} patients or more, so none can be learned")
        given = zip(cohort.treatments.names, cohort.treatments.rows_by_name(), strict=True)
        holders = {name: cohort.treatments.stay[own] for name, own in given} | known
        holders |= {name: stays for name, (_, stays) in measured.items()}
        shares = {
            name: round(_distinct(stays) / (len(cohort) + 1), 3)
            for name, stays in holders.items()
            if _distinct(patients[stays]) >= fewest
        }
        categorical = {
            str(name): common_levels(column, cohort.patients, MIN_PATIENTS)
            for name, column in static.drop(columns=list(numeric)).items()
        }
        unlearned = {
            name: (static[name].notna() & ~as_levels(static[name], levels).isin(levels)).sum()
            for name, levels in categorical.items()
        }
        onsets = events_to_learn_from(cohort, hours)
        rate = min(*onsets.values(), len(cohort) / 2) / len(cohort) if onsets else cohort.labels.mean()
        return cls(
            features=tuple(cohort.features),
            treatments=cohort.treatments.names,
            scaling=Scaling(tuple(scales.values())),
            numeric=numeric,
            categorical=categorical,
            step=hours,
            steps=int(step_index(cohort.lengths.max(), hours)) + 1,
            usual_steps=round(step_index(cohort.lengths, hours).mean()) + 1,
            stays=len(cohort),
            labelled=int(cohort.strata.count()),
            event_rate=float(np.nan_to_num(rate)),
            window=cohort.window,
            population=cohort.population,
            digest=digest,
            units={name: unit for name, unit in cohort.units.items() if name in ranges},
            origin=cohort.origin,
            accepted=dict(cohort.accepted),
            sentinels={name: codes for name, codes in cohort.sentinels.items() if name in shares},
            ranges=ranges,
            numeric_ranges=numeric_ranges,
            habits=Habits.learn(events.renamed_to(list(ranges)), cohort.lengths.to_numpy(), hours),
            shares=shares,
            open_ended=[name for name, count in unlearned.items() if count > OPEN_ENDED_SHARE * len(cohort)],
            onsets=onsets,
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        typed: dict[str, Any] = {
            "features": tuple(saved["features"]),
            "treatments": tuple(saved["treatments"]),
            "scaling": Scaling(tuple(Scale(**scale) for scale in saved["scaling"]["scales"])),
            "numeric": {name: Scale(**scale) for name, scale in saved["numeric"].items()},
            "habits": Habits(**saved.get("habits", {})),
        }
        for part in ("ranges", "numeric_ranges"):
            typed[part] = {name: Range(**bounds) for name, bounds in saved.get(part, {}).items()}
        return cls(**saved | typed)

    @property
    def covariates(self) -> list[str]:
        return [*self.numeric, *self.categorical]

    @property
    def events(self) -> float:
        """The number of stays with the rarer outcome."""
        return self.labelled * min(self.event_rate, 1 - self.event_rate)

    @property
    def usual_length(self) -> float:
        """In hours."""
        return self.usual_steps * self.step

    @cached_property
    def feature_ranges(self) -> dict[str, Range]:
        """Of the features that were learned."""
        return self.ranges or self._ranges_of(dict(zip(self.features, self.scaling.scales, strict=True)))

    @cached_property
    def static_ranges(self) -> dict[str, Range]:
        """Of the numeric covariates that were learned."""
        return self.numeric_ranges or self._ranges_of(self.numeric)

    def _ranges_of(self, scales: Mapping[str, Scale]) -> dict[str, Range]:
        return {name: Range.of_scale(scale, self.stays) for name, scale in scales.items() if scale != Scale()}

    def times(self, steps: int | np.integer) -> NDArray[np.float64]:
        """The end of each of the first `steps` steps, in hours."""
        return np.round(np.arange(1, steps + 1) * self.step, 12)

    @cached_property
    def static_columns(self) -> list[str]:
        """The names of the columns that `encode_static` gives."""
        unknown = [f"{name} unknown" for name in self.numeric]
        levels = [f"{name}={level}" for name, levels in self.categorical.items() for level in levels]
        return [*self.numeric, *unknown, *levels]

    def encode_static(self, static: pd.DataFrame) -> NDArray[np.float32]:
        """[stay, column]. A covariate that the table lacks is unknown, and so is a level that was not learned."""
        table = self.respelled(static.reindex(columns=self.covariates))
        numbers = np.full((len(table), len(self.numeric)), np.nan)
        for position, name in enumerate(self.numeric):
            if name in self.static_ranges:
                values = as_numbers(table[name], name)
                numbers[:, position] = np.where(np.isin(values, conforming.codes_of(self, name, True)), np.nan, values)
        scaled = Scaling(tuple(self.numeric.values())).to_model(numbers)
        columns = [np.nan_to_num(scaled), np.isnan(scaled)]
        for name, levels in self.categorical.items():
            columns.append(table[name].to_numpy()[:, None] == np.array(levels, dtype=object))
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def respelled(self, static: pd.DataFrame) -> pd.DataFrame:
        """The covariates as they were learned: 'Yes' or 1 for the level 'yes', and 1 for 'yes' among numbers."""
        table = static.copy()
        for name, column in static.items():
            if name in self.categorical:
                table[name] = as_levels(column, self.categorical[name])
            elif name in self.numeric and not pd.api.types.is_numeric_dtype(column.dtype):
                table[name] = as_numbers(yes_no_as_numbers(column), f"the values of the static covariate {name!r}")
        return table

    def check(self, cohort: Cohort) -> None:
        """Refuse a cohort that the model would misread."""
        conforming.checked(self, cohort)

    def conform(self, cohort: Cohort, cut: bool = True) -> tuple[Cohort, pd.Series]:
        """The cohort as the model should see it, and a caution by stay ("" for none). It refuses as `check` does.

        The result has the model's levels and accepted flags, and no code for a missing value. With `cut`, it ends at
        the model's window. Its `notes` count what was taken out, absent or new.
        """
        return conforming.conformed(self, cohort, cut)

    def check_outcome(self, cohort: Cohort) -> None:
        """Refuse labels that are known to be of another outcome than the model's."""
        conforming.check_outcome(self, cohort)

    def check_units(self, units: Mapping[str, str]) -> None:
        self.check_names(list(units), [], [])
        for name, unit in units.items():
            conforming.check_unit_name(self, name, unit, conforming.ACCEPT_IN_MONITOR)

    def conform_value(self, name: str, value: float, unit: str = "", accepted: Collection[str] = ()) -> float:
        """One value of a feature, by the rule of `conform`: a code for no value is NaN, another unit is refused."""
        conforming.check_unit_name(self, name, unit)
        return conforming.checked_value(self, name, value, False, name in accepted)

    def conform_static(self, static: Mapping[str, Any], accepted: Collection[str] = ()) -> pd.DataFrame:
        """One stay's covariates by the rule of `conform`, as a row for `encode_static` and `caution`."""
        self.check_names([], [], list(static))
        row = self.respelled(checked_static(pd.DataFrame([dict(static)]), pd.RangeIndex(1)))
        for name in self.numeric.keys() & set(row):
            row[name] = conforming.checked_value(self, name, as_numbers(row[name], name)[0], True, name in accepted)
        return row

    def caution(self, measurements: Events, hour: float, static: pd.DataFrame) -> str:
        """What `conform` would say of one stay at `hour`, from its conformed values up to then."""
        return conforming.cautions(self, measurements, np.array([hour]), static)[0]

    def check_names(self, features: list[str], treatments: list[str], static: list[str]) -> None:
        for kind, names, known in [
            ("features", features, self.features),
            ("treatments", treatments, self.treatments),
            ("static covariates", static, self.covariates),
        ]:
            if unknown := [name for name in names if name not in known]:
                raise DataError(f"unknown {kind} {unknown}; the model knows {list(known)}")


def require_both_classes(cohort: Cohort) -> None:
    if cohort.labels.nunique() < 2 and (early := cohort.stays.isin(list(cohort.withheld_labels)).sum()):
        raise DataError(
            f"{early:,} stays end inside the window of {cohort.window:g} h and so have no label, which leaves "
            "one class only or none; give a shorter window="
        )
    if cohort.labels.nunique() == 1:
        raise DataError(
            f"the labels hold one class only (all are {cohort.labels.max():.0f}); a risk model needs both, "
            "and `cohort.with_labels(None)` trains an imputer"
        )


def events_to_learn_from(cohort: Cohort, step: float) -> dict[str, int]:
    """For outcomes in time, the number of each kind that a step of the record comes before."""
    if cohort.onsets is None:
        return {}
    steps, kind = in_steps(cohort.onsets, cohort.kinds, step).T
    counts = {name: int(np.sum((kind == place) & (steps > 1))) for place, name in enumerate(cohort.kinds, 1)}
    for name, count in counts.items():
        if not count:
            raise DataError(
                f"no stay has the event {name!r} after its first step of {step:g} h, so its hazard cannot be learned; "
                "leave that kind out, or check that the onsets are hours and not labels"
            )
    return counts


def _learned(
    series: Mapping[str, tuple[NDArray, NDArray]], patients: NDArray, fewest: int, **options: Any
) -> tuple[dict[str, Scale], dict[str, Range]]:
    """The scale of each series, from its values and their stays, and the ranges of those that enough patients have."""
    scales, ranges = dict.fromkeys(series, Scale()), {}
    for name, (values, stays) in series.items():
        if _distinct(patients[stays]) >= fewest:
            scales[name] = Scale.learn(values, patients=patients[stays], **options)
            ranges[name] = Range.learn(values, stays, patients[stays])
    return scales, ranges


def _distinct(numbers: NDArray) -> int:
    return int(np.count_nonzero(np.bincount(numbers)))


def default_step(cohort: Cohort) -> float:
    """The cohort's own, or about half the usual gap between sampling times while a usual stay gets 6 to 48 steps."""
    if cohort.step:
        return cohort.step
    sampling_times = max(1, np.count_nonzero(cohort.measurements.opens_sampling_time()))
    length = cohort.lengths.quantile(0.75)
    wanted = np.clip(cohort.lengths.sum() / sampling_times / 2, length / 48, length / 6)
    return min(STEP_CHOICES, key=lambda choice: abs(np.log(choice / (wanted or 1.0))))
