"""Out-of-fold results."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pyro_ehr.arguments import whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import default_step
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.inference.checks import as_tree
from pyro_ehr.inference.incidence import Horizons
from pyro_ehr.inference.parameters import by_fold
from pyro_ehr.inference.posterior import Posterior, stay_ids
from pyro_ehr.inference.results import Results
from pyro_ehr.inference.risk_tables import assessed_horizons
from pyro_ehr.models.start import steps_followed


def cross_validate(
    train: Callable[[Cohort], Posterior],
    cohort: Cohort,
    folds: int = 5,
    seed: int = 0,
    examples: Iterable[Any] = (),
    *,
    horizon: Horizons = None,
) -> Results:
    """Score each stay with a model that never saw its patient.

    `train` gets only the other folds. It must build its model from them, so that scaling, stopping and recalibration
    stay inside the fold. `examples` and `horizon` are as in `Posterior.assess`.
    """
    if not isinstance(cohort, Cohort):
        raise DataError(f"expected a Cohort, not {type(cohort).__name__}")
    folds, seed = whole_number("folds", folds, 2), whole_number("seed", seed, 0)
    numbers, parts, examples = fold_numbers(cohort.patients, cohort.strata, folds, seed), [], stay_ids(examples)
    if examples:
        cohort.select(examples)
    # Each fold would otherwise choose a step of its own, and their hours would not line up.
    stepped = replace(cohort, step=default_step(cohort))
    # A model built from the whole cohort, or kept from an earlier fold, has seen the stays that are held out.
    seen = {cohort.digest()}
    for fold in range(folds):
        rest, held = stepped.select(numbers != fold), stepped.select(numbers == fold)
        posterior = train(rest)
        if not isinstance(posterior, Posterior):
            raise SettingError(f"the function must return a Posterior, not {type(posterior).__name__}")
        if posterior.schema.digest in seen or posterior.seen(held).mean() > 0.5:
            raise SettingError(
                "the model was built from stays that it must be scored on; call `from_cohort` inside the function, on "
                "the part that it is given"
            )
        seen.add(rest.digest())
        if horizon is None and posterior.horizon and cohort.onsets is not None:
            # The fold that holds out the stay with the longest follow-up may learn a shorter horizon than this one.
            step = posterior.schema.step
            reach = step * min(steps_followed(cohort.select(numbers != other), step) for other in range(folds))
            horizon = assessed_horizons(min(posterior.horizon, reach), posterior.schema)
        parts.append(
            posterior.assess(held, [stay for stay in examples if stay in held.stays], seed=seed, horizon=horizon)
        )

    def joined(name: str) -> xr.Dataset | None:
        found = [dataset for part in parts if (dataset := getattr(part, name)) is not None]
        if not found:
            return None
        result = xr.concat(found, "stay", join="outer", fill_value={"observed": False})
        if marked := [stay for part in found if "risk" in part for stay in part["risk"].attrs.get("seen", ())]:
            result["risk"].attrs["seen"] = marked
        return result.sel(stay=cohort.stays[cohort.stays.isin(result.indexes["stay"])])

    cohort = posterior.schema.conform(cohort)[0]
    accepted = {name: text for part in parts for name, text in part.cohort.accepted.items()}
    return replace(
        parts[0],
        cohort=replace(cohort, accepted=accepted),
        **{name: joined(name) for name in ("risk", "trajectory", "examples")},  # type: ignore[arg-type]
        checks=_joined_checks([part.checks for part in parts], Grid.of(cohort, posterior.schema)),
        history=pd.concat([part.history.assign(fold=fold + 1) for fold, part in enumerate(parts)], ignore_index=True),
        diagnostics=_mean([part.diagnostics for part in parts]),
        folds=folds,
        is_training_cohort=False,
        seen=sum(part.seen for part in parts),
    )


def _mean(datasets: list[xr.Dataset]) -> xr.Dataset:
    return xr.concat(datasets, "fold", join="outer").mean("fold") if datasets[0] else datasets[0]


def _mean_curve(curves: list[xr.DataArray]) -> xr.DataArray:
    """A fold's curve stays level after its last hour."""
    hours = max((curve["hour"] for curve in curves), key=len)
    # The folds draw with one seed. Were like draws averaged, their noise would not shrink as the observed one does.
    curves = [curve.roll(draw=fold) if "draw" in curve.dims else curve for fold, curve in enumerate(curves)]
    return xr.concat([curve.reindex(hour=hours, method="ffill") for curve in curves], "fold", join="inner").mean("fold")


def _along(group: xr.Dataset, dim: str) -> xr.Dataset:
    return group[[name for name, variable in group.items() if dim in variable.dims]]


def _joined_checks(trees: list[xr.DataTree], grid: Grid) -> xr.DataTree:
    groups = {}
    for name in trees[0].children:
        parts = [tree[name].to_dataset() for tree in trees]
        # A larger fold may have fewer prior draws.
        cells = xr.concat([_along(part, "cell") for part in parts], "cell", join="inner")
        groups[name] = cells.assign_coords(cell=np.arange(cells.sizes["cell"]))
        if cases := [_along(part, "case") for part in parts if "case" in part.dims]:
            groups[name] = groups[name].merge(xr.concat(cases, "case", join="inner"))
        if "event_curve" in parts[0]:
            groups[name] = groups[name].merge(_mean_curve([part["event_curve"] for part in parts]), join="inner")
    # Errors are in units of the whole cohort's spread, not of each fold's.
    feature = pd.Index(grid.schema.features).get_indexer(groups["constant_data"]["feature"].to_numpy())
    mean, spread = grid.moments()
    groups["constant_data"] = groups["constant_data"].assign(
        feature_mean=("cell", mean[feature]), feature_sd=("cell", spread[feature])
    )
    return as_tree(groups, by_fold(trees))
