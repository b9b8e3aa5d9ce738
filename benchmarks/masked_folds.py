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
    """Cohorts of hourly means alone, winsorised as in the paper. Every method gets these, and the same hidden cells."""

    train: Cohort
    validation: Cohort
    test: Cohort

    def on_scale(self, values):
        return (values - np.nanmean(grid(self.train), (0, 1))) / self.spread()

    def spread(self):
        return np.nanstd(grid(self.train), (0, 1))

    def scores(self, share, risk=None, filled=None, uncertainty=None):
        """Of a method's results for `hiding(self.test, share)`; `filled` and `uncertainty` are standardised."""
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
    return _like(cohort, np.where(hidden_cells(cohort, share), np.nan, grid(cohort)))


@cache
def fold(number):
    whole = hiding(challenge("a"), 0)
    numbers = fold_numbers(whole.patients, whole.labels, 5, seed=0)
    parts = *whole.select(numbers != number).split(0.15, number), whole.select(numbers == number)
    bounds = np.nanpercentile(grid(parts[0]), [2, 98], axis=(0, 1))
    return Fold(*(_like(part, grid(part).clip(*bounds)) for part in parts))


def _like(cohort, values):
    return Cohort.from_arrays(values, cohort.features, cohort.labels.to_numpy())


def summary(rows):
    """The mean over the folds' `rows`, with the standard deviation of the scores for ranking."""
    table = pd.DataFrame(rows)
    return pd.concat([table.mean(), table.filter(regex="AU.* 5%").std().add_suffix(" sd")])
