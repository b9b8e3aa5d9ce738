"""What a model learns of its training cohort before it trains: names, scales and the time step."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.cohort import Cohort
from pyro_ehr.data.events import Events, as_numbers
from pyro_ehr.data.per_stay import level_names
from pyro_ehr.data.scaling import Scale, Scaling
from pyro_ehr.data.time import Duration, step_index, to_hours
from pyro_ehr.errors import DataError, LimitError

MAX_FEATURES = 500
STEP_CHOICES = (1 / 60, 1 / 12, 0.25, 0.5, 1.0, 2.0, 4.0, 6.0, 12.0, 24.0, 48.0, 168.0, 720.0)
# A rarer category cannot be learned from, and may name a person; it must not reach a saved model.
MIN_PATIENTS_PER_LEVEL = 5
MIN_STAYS_TO_CHECK_UNITS = 20


@dataclass(frozen=True)
class Schema:
    """Everything that turns a cohort into tensors, with what the risk applies to. It holds no stay's record.

    Attributes:
        numeric: the scale of each numeric static covariate. Each gives two columns: its value, and "unknown".
        categorical: the levels of each categorical one. Each level gives a column.
        step: hours.
        steps, usual_steps: the length of the longest training stay, and the mean length.
        digest: `Cohort.digest` of the training cohort.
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

    @classmethod
    def learn(cls, cohort: Cohort, step: Duration | None = None, tail: float = 0.002, unskew: bool = True) -> "Schema":
        """`tail` and `unskew` are as in `Scale.learn`."""
        if not isinstance(cohort, Cohort):
            raise DataError(f"expected a Cohort, not {type(cohort).__name__}; see Cohort.from_arrays and datasets")
        if len(cohort.measurements) == 0:
            raise DataError("the training cohort has no measurements")
        if len(cohort.features) > MAX_FEATURES:
            raise LimitError(f"the cohort has {len(cohort.features):,} features and the limit is {MAX_FEATURES}")
        require_both_classes(cohort)
        hours = to_hours(step, "step") if step is not None else default_step(cohort)
        numeric = cohort.static.select_dtypes("number")
        return cls(
            features=tuple(cohort.features),
            treatments=cohort.treatments.names,
            scaling=Scaling.learn(cohort.measurements, tail, unskew),
            numeric={
                str(name): Scale.learn(as_numbers(column.dropna(), str(name))) for name, column in numeric.items()
            },
            categorical={
                str(name): _common_levels(column, cohort.patients)
                for name, column in cohort.static.drop(columns=numeric.columns).items()
            },
            step=hours,
            steps=int(step_index(cohort.lengths.max(), hours)) + 1,
            usual_steps=round(step_index(cohort.lengths, hours).mean()) + 1,
            stays=len(cohort),
            labelled=int(cohort.labels.count()),
            event_rate=float(cohort.labels.mean()) if cohort.labels.count() else 0.0,
            window=cohort.window,
            population=cohort.population,
            digest=cohort.digest(),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        typed: dict[str, Any] = {
            "features": tuple(saved["features"]),
            "treatments": tuple(saved["treatments"]),
            "scaling": Scaling(tuple(Scale(**scale) for scale in saved["scaling"]["scales"])),
            "numeric": {name: Scale(**scale) for name, scale in saved["numeric"].items()},
        }
        return cls(**saved | typed)

    def times(self, steps: int) -> NDArray[np.float64]:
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
        table = static.reindex(columns=[*self.numeric, *self.categorical])
        numbers = np.empty((len(table), len(self.numeric)))
        for position, name in enumerate(self.numeric):
            numbers[:, position] = as_numbers(table[name], f"the values of the static covariate {name!r}")
        scaled = Scaling(tuple(self.numeric.values())).to_model(numbers)
        columns = [np.nan_to_num(scaled), np.isnan(scaled)]
        for name, levels in self.categorical.items():
            columns.append(level_names(table[name]).to_numpy()[:, None] == np.array(levels, dtype=object))
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def check(self, cohort: Cohort) -> None:
        """Refuse a cohort that the model would misread."""
        if not isinstance(cohort, Cohort):
            raise DataError(f"expected a Cohort, not {type(cohort).__name__}")
        self.check_names(_present(cohort.measurements), _present(cohort.treatments), list(cohort.static.columns))
        events = cohort.measurements.renamed_to(self.features)
        for series, (name, scale) in enumerate(zip(self.features, self.scaling.scales, strict=True)):
            rows = np.flatnonzero(events.series == series) if len(cohort) >= MIN_STAYS_TO_CHECK_UNITS else np.arange(0)
            if np.count_nonzero(np.diff(events.stay[rows])) + 1 >= MIN_STAYS_TO_CHECK_UNITS:
                _check_units(name, events.value[rows], scale)
        for name, scale in self.numeric.items():
            if name in cohort.static and cohort.static[name].count() >= MIN_STAYS_TO_CHECK_UNITS:
                _check_units(name, as_numbers(cohort.static[name].dropna(), f"the values of {name!r}"), scale)

    def check_names(self, features: list[str], treatments: list[str], static: list[str]) -> None:
        for kind, names, known in [
            ("features", features, self.features),
            ("treatments", treatments, self.treatments),
            ("static covariates", static, (*self.numeric, *self.categorical)),
        ]:
            if unknown := [name for name in names if name not in known]:
                raise DataError(f"unknown {kind} {unknown}; the model knows {list(known)}")


def require_both_classes(cohort: Cohort) -> None:
    if cohort.labels.nunique() == 1:
        raise DataError(
            f"the labels hold one class only (all are {cohort.labels.max():.0f}); a risk model needs both, "
            "and `cohort.with_labels(None)` trains an imputer"
        )


def _present(events: Events) -> list[str]:
    return [events.names[series] for series in np.flatnonzero(np.bincount(events.series))]


def _check_units(name: str, values: NDArray, scale: Scale) -> None:
    if values.min() > scale.typical_high or values.max() < scale.typical_low:
        raise DataError(
            f"every value of {name!r} ({values.min():g} to {values.max():g}) lies outside its training range "
            f"({scale.typical_low:g} to {scale.typical_high:g}); check its unit"
        )


def _common_levels(column: pd.Series, patients: pd.Series) -> list[str]:
    counts = patients.groupby(level_names(column)).nunique()
    return sorted(counts.index[counts >= MIN_PATIENTS_PER_LEVEL])


def default_step(cohort: Cohort) -> float:
    """The cohort's own, or about half the usual gap between sampling times while a usual stay gets 6 to 48 steps."""
    if cohort.step:
        return cohort.step
    sampling_times = max(1, np.count_nonzero(cohort.measurements.opens_sampling_time()))
    length = cohort.lengths.quantile(0.75)
    wanted = np.clip(cohort.lengths.sum() / sampling_times / 2, length / 48, length / 6)
    return min(STEP_CHOICES, key=lambda choice: abs(np.log(choice / (wanted or 1.0))))
