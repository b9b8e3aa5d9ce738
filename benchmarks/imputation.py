"""Imputation on PhysioNet 2012 set A under CSDI's protocol, with default settings.

python benchmarks/imputation.py [MODEL] [FOLDS]
"""

import sys

import numpy as np
import pandas as pd
from harness import MODELS, cached, challenge, show, trained

from pyro_ehr import Cohort, evaluation


def last_in_each_hour(cohort):
    """CSDI's grid: hours [0, 1) to [47, 48), the 35 features and nothing else."""
    events = cohort.measurements.take(cohort.measurements.time < 48)
    values = np.full((len(cohort), 48, len(cohort.features)), np.nan)
    values[events.stay, (events.time + 1e-9).astype(int), events.series] = events.value
    return values


def hidden_cells(kind, fold):
    values = last_in_each_hour(challenge("a"))
    cohort = Cohort.from_arrays(values, challenge("a").features)
    order = np.roll(np.random.default_rng(0).permutation(len(cohort)), -fold * 800)
    test, validation, train = map(cohort.select, np.split(order, [800, 1200]))
    posterior = trained(f"imputation{fold}", kind, train, fold, validation=validation)
    whole_set = {"feature_mean": np.nanmean(values, (0, 1)), "feature_sd": np.nanstd(values, (0, 1))}
    scores = {}
    for hide in ("cells", "blocks") if fold == 0 else ("cells",):
        tree = posterior.posterior_predictive(test, 0.1, hide, seed=fold)
        feature = pd.Index(cohort.features).get_indexer(tree["constant_data"]["feature"].to_numpy())
        for name, moment in whole_set.items():
            tree["constant_data"][name].values[:] = moment[feature]
        # CSDI's scale, above, and its scores both include the wild values.
        scores[hide] = evaluation.cell_scores(tree, intervals=(0.5, 0.8, 0.9, 0.95)).assign(wild=False)
        scores[hide]["median error"] = (
            median_error(posterior, values, test, scores[hide]) / whole_set["feature_sd"][feature]
        )
    return scores


def median_error(posterior, values, test, cells):
    """The absolute error of `impute`'s own median, which unlike that of 100 draws has no Monte Carlo noise."""
    at = (
        test.stays.get_indexer(cells["stay"]),
        cells["time"].to_numpy(int) - 1,
        pd.Index(test.features).get_indexer(cells["feature"]),
    )
    shown = values[test.stays]
    truth, shown[at] = shown[at], np.nan
    return np.abs(posterior.impute(Cohort.from_arrays(shown, test.features))["value"].to_numpy()[at] - truth)


def summary(cells):
    scores = evaluation.imputation_scores(cells).loc["all"].filter(regex="^(cells|mae|normalised_crps|coverage_..)$")
    return pd.concat([pd.Series({"MAE of impute": cells["median error"].mean()}), scores])


def main(kinds, folds):
    for kind in kinds:
        runs = [cached(f"imputation-{kind}-{fold}", lambda a=(kind, fold): hidden_cells(*a)) for fold in range(folds)]
        rows = {fold: summary(run["cells"]) for fold, run in enumerate(runs)}
        rows["mean"] = sum(rows.values()) / folds
        rows["6-hour blocks, fold 0"] = summary(runs[0]["blocks"])
        show(kind, rows, 4)
        by_feature = evaluation.imputation_scores(pd.concat([run["cells"] for run in runs]), by="feature")
        show(f"{kind} by feature", by_feature.filter(regex="^cells|mae|coverage_90"))


if __name__ == "__main__":
    main(sys.argv[1:2] or list(MODELS), int(sys.argv[2]) if len(sys.argv) > 2 else 5)
