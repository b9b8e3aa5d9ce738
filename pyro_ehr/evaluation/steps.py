"""Lining a timed trajectory up with what followed each step at risk."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.errors import DataError
from pyro_ehr.evaluation.cases import probabilities
from pyro_ehr.evaluation.censoring import censoring_weights
from pyro_ehr.evaluation.targets import Target

_BY_STEP = ("time", "risk", "left", "label", "weight")


@dataclass(frozen=True, eq=False)
class Steps:
    """The steps at which a stay is at risk and has a risk, in the order of time. Each array has an entry for each.

    Attributes:
        patients: the patient of each stay that has such a step.
        length: the hours between steps.
        stay: a position in `patients`.
        time: the step's end.
        left: the hours from then to the first event, or to the end of follow-up.
        label: whether the target's event came first, within the horizon.
        weight: see `censoring_weights`; NaN at an hour that cannot be scored.
    """

    patients: pd.Series
    length: float
    stay: np.ndarray
    time: np.ndarray
    risk: np.ndarray
    left: np.ndarray
    label: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, target: Target, cohort: Cohort) -> Steps:
        assert cohort.onsets is not None
        rows = target.risk.get_index("stay").get_indexer(cohort.stays)
        if (rows < 0).any():
            raise DataError(
                f"{(rows < 0).sum():,} stays have no trajectory, the first being {cohort.stays[rows < 0][0]}"
            )
        risks, times = target.risk.to_numpy()[rows].T, target.risk["time"].to_numpy().astype(float)
        length = np.diff(times).min() if len(times) > 1 else cohort.step or times[0]
        ends, lengths, kind = cohort.onsets["time"].to_numpy(), cohort.lengths.to_numpy(), cohort.onsets["event"]
        recorded = (times[:, None] - length < lengths - TOLERANCE) | (times[:, None] <= length)
        step, stay = np.nonzero(recorded & (times[:, None] < ends - TOLERANCE) & pd.notna(risks))
        time, left = times[step], ends[stay] - times[step]
        label = (kind == target.event).to_numpy()[stay] & (left <= target.horizon + TOLERANCE)

        # A record's end that rules the event out settles the outcome as a competing event does. Counted as followed
        # for ever, such stays would stand in for the censored ones, who are still at risk.
        settled = np.where(np.isinf(ends), lengths, ends)[stay] - time
        censored, weight = (kind.isna().to_numpy() & np.isfinite(ends))[stay], np.ones(len(stay))
        for hour in _runs(time) if censored.any() else []:
            weight[hour] = censoring_weights(settled[hour], censored[hour], target.horizon)
        steps = cls(cohort.patients, length, stay, time, probabilities(risks[step, stay]), left, label, weight)
        return steps.where(np.ones(len(stay), bool))

    def __len__(self) -> int:
        return len(self.stay)

    def where(self, mask: np.ndarray) -> Steps:
        present = np.bincount(self.stay[mask], minlength=len(self.patients)) > 0
        columns = {name: getattr(self, name)[mask] for name in _BY_STEP}
        return replace(self, patients=self.patients[present], stay=(present.cumsum() - 1)[self.stay[mask]], **columns)

    def scorable(self) -> Steps:
        """Without the hours from which hardly anyone is followed through the horizon."""
        return self.where(~np.isnan(self.weight))

    def hours(self) -> list[slice]:
        """The steps of each time in turn."""
        return _runs(self.time)

    def counts(self) -> dict[str, int]:
        """`events` counts each once, however many steps lead up to it."""
        return {"stays": len(self.patients), "steps": len(self), "events": len(np.unique(self.stay[self.label]))}

    def by_stay(self, values: np.ndarray) -> np.ndarray:
        """Each stay's sum."""
        return np.bincount(self.stay, values, len(self.patients))

    def by_stay_and(self, cell: np.ndarray, values: np.ndarray) -> sparse.csr_array:
        """Sums [stay, cell], for cells that are numbered from 0."""
        return sparse.csr_array((values, (self.stay, cell)), shape=(len(self.patients), cell.max() + 1))


def require_steps(count: int) -> None:
    if not count:
        raise DataError(
            "no step can be scored: none has a risk while its stay is at risk, or hardly anyone is followed for the "
            "whole horizon after it. Try a shorter horizon, and check the cohort's follow-up"
        )


def _runs(time: np.ndarray) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*np.flatnonzero(np.diff(time, prepend=-1)), len(time)])]
