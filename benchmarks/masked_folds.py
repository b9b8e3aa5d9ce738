"""The VRNN paper's protocol: five folds of PhysioNet 2012 set A as hourly means, with some test cells hidden."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import challenge, ranking

from pyro_ehr import Cohort
from pyro_ehr.data.splits import fold_numbers

SHARES = (0.05, 0.1)


class Fold(NamedTuple):
    """Cohorts of hourly means alone. Every method gets these very stays, and the same hidden cells."""

    train: Cohort
    validation: Cohort
    test: Cohort

    def on_scale(self, values):
        """The paper's scale: winsorised at the training stays' 2nd and 98th percentiles, then standardised."""
        return (values.clip(*self._bounds()) - self._moment(np.nanmean)) / self.spread()

    def spread(self):
        return self._moment(np.nanstd)

    def _bounds(self):
        return np.nanpercentile(grid(self.train), [2, 98], axis=(0, 1))

    def _moment(self, statistic):
        return statistic(grid(self.train).clip(*self._bounds()), (0, 1))

    def scores(self, share, risk=None, filled=None, uncertainty=None):
        """Of a method's results for `hiding(self.test, share)`; `filled` and `uncertainty` are on the paper's scale."""
        row = {} if risk is None else {name: ranking(self.test.labels, risk)[name] for name in ("AUROC", "AUPRC")}
        if filled is not None:
            hidden = hidden_cells(self.test, share)
            error = np.abs(filled - self.on_scale(grid(self.test)))[hidden]
            row["MAE"] = error.mean()
            if uncertainty is not None:
                cells = pd.DataFrame({"error": error, "uncertainty": uncertainty[hidden]})
                row["correlation"] = cells.groupby(hidden.nonzero()[0]).mean().corr().iloc[0, 1]
        return {f"{name} {share:.0%}": value for name, value in row.items()}


@cache
def grid(cohort):
    return cohort.to_pypots()["X"]


def hidden_cells(cohort, share):
    return ~np.isnan(grid(cohort)) & (np.random.default_rng(0).random(grid(cohort).shape) < share)


@cache
def hiding(cohort, share):
    shown = np.where(hidden_cells(cohort, share), np.nan, grid(cohort))
    return Cohort.from_arrays(shown, cohort.features, cohort.labels.to_numpy())


@cache
def fold(number):
    whole = hiding(challenge("a"), 0)
    numbers = fold_numbers(whole.patients, whole.labels, 5, seed=0)
    return Fold(*whole.select(numbers != number).split(0.15, number), whole.select(numbers == number))


def summary(rows):
    """The mean over the folds' `rows`, with the standard deviation of the scores for ranking."""
    table = pd.DataFrame(rows)
    return pd.concat([table.mean(), table.filter(regex="AU.* 5%").std().add_suffix(" sd")])
