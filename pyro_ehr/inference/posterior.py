"""What a trained model and guide say about stays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy, deepcopy
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import expit

from pyro_ehr.arguments import require_room, tails, whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Query
from pyro_ehr.data.fingerprints import SEEN, scorable
from pyro_ehr.data.grid import MAX_STEPS
from pyro_ehr.data.hiding import Pattern
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.time import TOLERANCE, Duration, step_index, to_hours
from pyro_ehr.data.training_stays import require_unseen
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.files import PathLike
from pyro_ehr.inference import checks, event_curves, imputation, incidence, parameters, risk, risk_tables, storage
from pyro_ehr.inference.calibration import Calibration, require_both_outcomes
from pyro_ehr.inference.evidence import Origins
from pyro_ehr.inference.incidence import Horizons
from pyro_ehr.inference.monitor import Monitor
from pyro_ehr.inference.pair import Program
from pyro_ehr.inference.record import Record, as_names
from pyro_ehr.inference.results import Results
from pyro_ehr.inference.risk_tables import Stays
from pyro_ehr.inference.snapshot import Snapshot
from pyro_ehr.models.additive import Additive

HISTORY = ["stage", "epoch", "train_loss", "validation_loss", "seconds"]
MAX_GB = 4.0
HOLD_OUT = 0.1
DIAGNOSED_STAYS = 200


class Posterior:
    """Results in the user's units, under the user's stay ids and feature names. `time` is a step's end, in hours.

    Each comes from running the guide and then the model, so a change to either shows in all of them. `low` and `high`
    bound the central `interval`. A posterior is a value: training the model further changes none of its answers.

    Attributes:
        model, guide: those that it was made from, to train further. Results come from a copy.
        history: one row for each epoch of `fit`.
        calibrations: the map of the log odds, for "risk" and for "trajectory", or for each kind of event.
    """

    def __init__(self, model: Program, guide: Program) -> None:
        self.model, self.guide, self._pair = model, guide, Snapshot(model, guide)
        self.history = pd.DataFrame(columns=HISTORY)
        self.calibrations = dict.fromkeys(self.schema.onsets or ("risk", "trajectory"), Calibration())

    def __repr__(self) -> str:
        schema = self.schema
        return f"Posterior({type(self._pair.core).__name__}, {len(schema.features)} features, step {schema.step:g} h)"

    def __copy__(self) -> Posterior:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self._pair.watched is not None:
            raise SettingError("a posterior of hand-written code cannot be pickled; use `save`, and `load(rebuild=)`")
        model, guide = deepcopy((self._pair.model, self._pair.guide))
        return vars(self) | {"model": model, "guide": guide}

    @property
    def schema(self) -> Schema:
        return self._pair.core.schema

    @property
    def horizon(self) -> float | None:
        """For outcomes in time, the longest that a risk can be asked for, in hours."""
        return self._pair.core.settings.horizon

    def predict(
        self, cohort: Cohort, interval: float = 0.9, *, past_window: bool = False, horizon: Horizons = None
    ) -> xr.Dataset:
        """risk, low, high, hour and caution over (stay). `hour` is the stay's end or the model's window, if earlier.

        `caution` says how a record is unlike those of training, and is empty for most. With `past_window`, a longer
        stay is scored at its own end, and has a caution.

        For outcomes in time, the risk is that of each kind of event coming first, within `horizon` (by default the
        longest) of the step's end. It is NaN once an event has happened. Several kinds add the dimension `event`, and a
        list of horizons the dimension `horizon`.
        """
        return self._risks(self._conformed(cohort, past_window), "risk", interval, self._hours(horizon))

    def trajectory(
        self,
        cohort: Cohort,
        interval: float = 0.9,
        max_gb: float = MAX_GB,
        *,
        past_window: bool = False,
        horizon: Horizons = None,
    ) -> xr.Dataset:
        """As `predict`, with risk, low and high over (stay, time), NaN after `hour`. Time t uses nothing later."""
        return self._trajectory(self._conformed(cohort, past_window), interval, max_gb, self._hours(horizon))

    def incidence(
        self, cohort: Cohort, at: Duration | None = None, interval: float = 0.9, max_gb: float = MAX_GB
    ) -> xr.Dataset:
        """As `predict` for every horizon: each kind's cumulative incidence over (stay, ahead, event).

        It starts from the hour `at`, by default each record's end, and is NaN for a stay that is not at risk then.
        """
        core = self._pair.core
        size, hour = len(risk_tables.every_horizon(core)), None if at is None else risk_tables.origin_hour(core, at)
        stays = self._conformed(cohort, until=hour)
        require_room(
            24.0 * len(cohort) * size * len(self.schema.onsets), max_gb, "take stays in parts with `cohort.select`"
        )
        return risk_tables.curves(self._pair, self.calibrations, stays, interval, hour)

    def by_expert(self, cohort: Cohort) -> xr.Dataset:
        """Each expert's own risk over (expert, stay), before recalibration, and its share of `predict`'s log odds."""
        cohort, additive = self._conformed(cohort).cohort, self._pair.core.additive
        if self.horizon:
            raise SettingError(
                "`by_expert` is for a label; for outcomes in time, compare with a fit with additive=False"
            )
        if not isinstance(additive, Additive):
            raise SettingError("this model has no additive expert to tell apart; `predict` gives its risk")
        rows, share = risk.by_expert(self._pair, self._pair.core.grid(cohort)), additive.share.item()
        risks = ("expert", "stay"), expit([rows[:, :-1].mean(1), rows[:, -1]])
        coords = {"expert": ["network", "additive"], "stay": cohort.stays}
        return xr.Dataset({"risk": risks, "share": ("expert", [share, 1 - share])}, coords)

    def seen(self, cohort: Cohort) -> pd.Series:
        """By stay, whether the model was trained on it or its patient. A loaded model knows only its whole cohort."""
        return self._conformed(cohort).seen

    def impute(
        self, cohort: Cohort, draws: int = 0, interval: float = 0.9, seed: int = 0, max_gb: float = MAX_GB
    ) -> xr.Dataset:
        """value (the median), low, high and observed over (stay, time, feature), from each stay's whole record.

        With `draws`, sample over (draw, stay, time, feature) holds joint draws. A measured cell keeps its value.
        """
        return self._imputed(cohort, 0, draws, interval, seed, max_gb)

    def forecast(
        self,
        cohort: Cohort,
        horizon: Duration = "12h",
        draws: int = 0,
        interval: float = 0.9,
        seed: int = 0,
        max_gb: float = MAX_GB,
    ) -> xr.Dataset:
        """As `impute`, for the steps within `horizon` after each stay's last; other steps are NaN."""
        steps = max(1, math.ceil(to_hours(horizon, "horizon") / self.schema.step - TOLERANCE))
        if steps >= MAX_STEPS:
            raise LimitError(f"horizon={horizon!r} is past the limit of {MAX_STEPS:,} steps of {self.schema.step:g} h")
        return self._imputed(cohort, steps, draws, interval, seed, max_gb)

    def posterior_predictive(
        self,
        cohort: Cohort,
        hold_out: float = HOLD_OUT,
        hide: Pattern = "times",
        *,
        block: Duration = "6h",
        features: Sequence[str] | None = None,
        draws: int = 100,
        prior_draws: int | None = None,
        seed: int = 0,
        max_gb: float = MAX_GB,
    ) -> xr.DataTree:
        """Replicates of hidden measurements and of the outcomes, with the `parameters`, for ArviZ and for `evaluation`.

        Args:
            hold_out: the share of each stay's sampling "times", "cells", "blocks" or "features" to `hide`.
            block: the length of a block.
            features: hide and check only these.
            prior_draws: of the prior predictive. By default 2 to 10, so as to generate about a thousand stays.
        """
        cohort = self._conformed(cohort).cohort
        return self._checks(cohort, draws, seed, hold_out, hide, block, features, prior_draws, max_gb)

    def _checks(
        self,
        cohort: Cohort,
        draws: int,
        seed: int,
        hold_out: float = HOLD_OUT,
        hide: Pattern = "times",
        block: Duration = "6h",
        features: Sequence[str] | None = None,
        prior_draws: int | None = None,
        max_gb: float = MAX_GB,
    ) -> xr.DataTree:
        core, draws, seed = self._pair.core, whole_number("draws", draws, 1), whole_number("seed", seed, 0)
        if not isinstance(hold_out, Real) or not 0 < hold_out <= 1:
            raise SettingError(f"hold_out must lie between 0 and 1, not {hold_out!r}")
        steps = max(1, round(to_hours(block, "block") / self.schema.step))
        usual = min(max(1000 // len(cohort), 2), 10)
        counts = draws, whole_number("prior_draws", usual if prior_draws is None else prior_draws, 1)
        grid = core.grid(cohort)
        hidden = checks.choose_hidden(grid, cohort.stays, hold_out, hide, steps, features, seed)
        remedy = "lower `draws` or `hold_out`, name some `features`, or check a part with `cohort.select`"
        require_room((sum(map(np.count_nonzero, hidden)) + 2 * len(grid)) * (12.0 * sum(counts) + 100), max_gb, remedy)
        measurements, outcomes = checks.check_measurements(self._pair, grid, cohort.stays, hidden, *counts, seed), {}
        if core.predicts_risk and cohort.labels.count():
            cases, calibration = cohort.select(cohort.labels.notna()), self.calibrations["risk"]
            outcomes = checks.check_outcomes(self._pair, core.grid(cases), cases.stays, calibration, *counts, seed)
        if core.hazard and cohort.onsets is not None:
            outcomes = event_curves.check_onsets(self._pair, grid, self.calibrations, *counts, seed)
        return checks.as_tree(measurements, outcomes, parameters.drawn(self._pair, cohort, draws))

    def parameters(self, cohort: Cohort, draws: int = 1000) -> xr.DataTree:
        """The model's parameters as ArviZ's `posterior` group, over (chain, draw, ...); those that it has.

        Of the additive expert, in log odds: `effect` (contrast) and `effect_curve` (curve, point), the change when an
        input holds one value rather than the typical one; and `relevance` (source), the standard deviation of an
        input's contribution over the stays of `cohort`. Of MGP-MS's GP, as points that every draw repeats:
        `length_scale` (component) in hours, `correlation` (pair), and `noise` (series) in standard deviations.
        `constant_data` has the curves' `held` and `typical` values, and their `unit`. For outcomes in time, the
        expert's are over `event` too, and are changes in the log odds of a hazard a few steps ahead.
        """
        draws = whole_number("draws", draws, 1)
        return checks.as_tree(parameters.drawn(self._pair, self.schema.conform(cohort)[0], draws))

    def assess(
        self, cohort: Cohort, examples: Iterable[Any] = (), draws: int = 100, seed: int = 0, *, horizon: Horizons = None
    ) -> Results:
        """Everything that `evaluation.report` shows. `examples` names stays to show one by one.

        For outcomes in time, `horizon` is one or several; by default a quarter, a half and the whole of the longest.
        """
        if self.horizon and horizon is None:
            horizon = risk_tables.assessed_horizons(self.horizon, self.schema)
        hours = self._hours(horizon)
        core, stays, shown = self._pair.core, self._conformed(cohort), None
        cohort, scored = stays.cohort, scorable(stays.cohort, stays.seen)
        if examples := stay_ids(examples):
            chosen = cohort.select(examples)
            grid = core.grid(chosen)
            hidden = checks.choose_hidden(grid, chosen.stays, HOLD_OUT, "times", 1, None, seed)
            shown = imputation.impute(self._pair, grid, chosen.stays, interval=0.9, hidden=hidden)
        return Results(
            cohort=cohort,
            model=type(core).__name__,
            window=self.schema.window,
            population=self.schema.population,
            risk=self._risks(stays, "risk", 0.9, None) if core.predicts_risk and hours is None else None,
            trajectory=self._trajectory(stays, 0.9, MAX_GB, hours if hours is None else hours.reshape(-1))
            if core.predicts_risk
            else None,
            checks=self._checks(cohort if scored.all() else cohort.select(scored), draws, seed),
            history=self.history,
            diagnostics=self._diagnostics(cohort),
            is_training_cohort=bool(stays.seen.any() and scored.all()),
            seen=int(stays.seen.sum()),
            examples=shown,
        )

    def diagnostics(self, cohort: Cohort) -> xr.Dataset:
        """The model's workings: the GP's feature `correlation`, or GRU-U's mean `attention` over some of the stays."""
        return self._diagnostics(self.schema.conform(cohort)[0])

    def _diagnostics(self, cohort: Cohort) -> xr.Dataset:
        core, longest = self._pair.core, self._steps(cohort).max()
        count = np.clip(core.capacity[0] // longest, 1, min(core.capacity[1], DIAGNOSED_STAYS))
        grid = core.grid(cohort.select(cohort.stays[:: math.ceil(len(cohort) / count)]))
        batch = self._pair.asking(grid.batch(np.arange(len(grid))), "imputation")
        with self._pair.evaluating():
            found = core.diagnostics(batch, self._pair.run(batch, 1)[0])
        result = xr.Dataset({name: (dims, values.cpu().numpy()) for name, (dims, values) in found.items()})
        names = list(self.schema.features)
        coords = {"feature": names, "other_feature": names, "time": self.schema.times(batch.steps)}
        return result.assign_coords({dim: coords[str(dim)] for dim in result.dims})

    def monitor(
        self,
        static: Mapping[str, Any] | None = None,
        interval: float = 0.9,
        stay: Any = None,
        *,
        units: Mapping[str, str] | None = None,
        accept: str | Iterable[str] = (),
        horizon: Duration | None = None,
        event: str | None = None,
    ) -> Monitor:
        """Follow one stay as its data arrive.

        Args:
            stay: its id, for a model that reads `batch.ids`.
            units: the feed's unit for each feature, to compare with the model's.
            accept: inputs whose values and units are right although the model doubts them.
            horizon, event: for outcomes in time, what the risk is of; by default the longest, and the first kind.
        """
        accepted = as_names(accept)
        self.schema.check_names([name for name in accepted if name not in self.schema.covariates], [], [])
        self.schema.check_units({name: unit for name, unit in (units or {}).items() if name not in accepted})
        record = Record(self._pair.core, {} if static is None else static, stay, accepted)
        return Monitor(self._pair, self.calibrations, record, interval, horizon, event)

    def restore_monitor(self, path: PathLike) -> Monitor:
        """Go on from `Monitor.save`."""
        return Monitor.restore(self._pair, self.calibrations, path)

    def recalibrate(self, validation: Cohort) -> Posterior:
        """A posterior whose risks are recalibrated on labelled stays that the model was not trained on."""
        validation, _, seen = self._conformed(validation)
        require_both_outcomes(validation)
        require_unseen(seen[validation.strata.notna()], "validation")
        return self.calibrated_on(validation)

    def calibrated_on(self, validation: Cohort) -> Posterior:
        """`recalibrate` without its checks, for conformed stays that `fit` has held out."""
        grid = self._pair.core.grid(validation.select(validation.strata.notna()))
        recalibrated = copy(self)
        if self.horizon:
            recalibrated.calibrations = Origins(self._pair, [grid], seed=0).calibrations()
            return recalibrated
        running = risk.learn_calibration(self._pair, grid, "trajectory")
        final = risk.learn_calibration(self._pair, grid, "risk") if self._pair.core.has_final_readout else running
        recalibrated.calibrations = {"risk": final, "trajectory": running}
        return recalibrated

    def save(self, path: PathLike) -> None:
        """Write one file, atomically. It holds no stay's id or record."""
        storage.write(path, self._pair, self.calibrations, self.history)

    def _conformed(self, cohort: Cohort, past_window: bool = False, until: float | None = None) -> Stays:
        known = cohort.until(until) if until and isinstance(cohort, Cohort) else cohort
        conformed, cautions = self.schema.conform(known, cut=not past_window)
        self.schema.check_outcome(conformed)
        is_training_cohort = len(cohort) == self.schema.stays and cohort.digest() == self.schema.digest
        seen = self._pair.core.training_stays.overlap(conformed) | is_training_cohort
        return Stays(conformed, cautions.mask(seen, (SEEN + "; " + cautions).str.removesuffix("; ")), seen)

    def _steps(self, cohort: Cohort) -> pd.Series:
        return pd.Series(step_index(cohort.lengths, self.schema.step) + 1, cohort.stays)

    def _imputed(
        self, cohort: Cohort, future: int, draws: int, interval: float, seed: int, max_gb: float
    ) -> xr.Dataset:
        tails(interval)
        cohort = self.schema.conform(cohort, cut=False)[0]
        draws, seed, steps = whole_number("draws", draws, 0), whole_number("seed", seed, 0), self._steps(cohort)
        span = steps.max() - steps.min() + future if future else steps.max()
        remedy = (
            f"ask for fewer draws, take stays in parts with `cohort.select`, or use `pyro-ehr impute`{_longest(steps)}"
        )
        require_room((25.0 + 4 * draws) * len(steps) * span * len(self.schema.features), max_gb, remedy)
        grid = self._pair.core.grid(cohort, future)
        return imputation.impute(
            self._pair, grid, cohort.stays, interval=interval, draws=draws, seed=seed, future=future
        )

    def _hours(self, horizon: Horizons) -> NDArray | None:
        return None if horizon is None and not self.horizon else incidence.horizons_of(self._pair.core, horizon)

    def _trajectory(self, stays: Stays, interval: float, max_gb: float, hours: NDArray | None) -> xr.Dataset:
        steps, risks = self._steps(stays.cohort), 1 if hours is None else hours.size * len(self.schema.onsets)
        remedy = f"take stays in parts with `cohort.select`{_longest(steps)}"
        require_room(24.0 * len(steps) * steps.max() * risks, max_gb, remedy)
        return self._risks(stays, "trajectory", interval, hours)

    def _risks(self, stays: Stays, query: Query, interval: float, hours: NDArray | None) -> xr.Dataset:
        result = risk_tables.risks(self._pair, self.calibrations, stays, query, interval, hours)
        return risk_tables.narrowed(result, hours)


def stay_ids(stays: Iterable[Any]) -> list[Any]:
    """One id, or several, as a list."""
    return [stays] if np.isscalar(stays) else list(stays)


def _longest(steps: pd.Series) -> str:
    """A result is padded to its longest stay, which may be a mistyped date."""
    return f" (the longest stay, {steps.idxmax()}, has {steps.max():,} steps)"


def load(path: PathLike, device: str = "cpu", rebuild: storage.Rebuild | None = None) -> Posterior:
    """Open what `Posterior.save` wrote. No code in the file is run.

    A model with replaced parts, handlers or a hand-written guide needs `rebuild`: a function that takes the freshly
    built model, makes the same changes, and returns (model, guide).
    """
    pair, calibrations, history = storage.read(path, device, rebuild)
    posterior = Posterior(pair.model, pair.guide)
    posterior.calibrations, posterior.history = calibrations, history
    return posterior
