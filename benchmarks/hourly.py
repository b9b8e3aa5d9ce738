"""The early-warning peer, LightGBM on running summaries at each hour, and the 2019 challenge's utility."""

import numpy as np
import pandas as pd
import xarray as xr
from lightgbm import LGBMClassifier

from pyro_ehr.data.events import ranks_within
from pyro_ehr.data.time import TOLERANCE, step_index
from pyro_ehr.datasets.records import read_records
from pyro_ehr.evaluation.steps import Steps
from pyro_ehr.evaluation.targets import one_target

RECENT = 6
KEPT_NEGATIVES = 0.2
# Data sets name their vital signs differently, so those are the features measured in at least this share of hours.
VITAL_SHARE = 0.2


class Hours:
    """A row for each whole hour of each record, stay after stay.

    Attributes:
        stay, hour: each row's position in the cohort, and the hour that it ends at.
        at_risk: whether the row counts: the record has begun, and neither an event nor the end of follow-up has come.
    """

    def __init__(self, cohort, first=None):
        self.cohort = cohort
        counts = step_index(cohort.lengths, 1.0) + 1
        self.stay, self.hour = np.repeat(np.arange(len(cohort)), counts), ranks_within(counts) + 1
        self.starts = np.cumsum(counts) - counts
        left = cohort.onsets["time"].to_numpy()[self.stay] - self.hour
        begun = self.hour >= (1 if first is None else first.loc[cohort.stays].to_numpy()[self.stay])
        self.at_risk = begun & (left > TOLERANCE)

    def series(self):
        """The name of each feature and treatment, and its mean in each row, with NaN for none."""
        for events in (self.cohort.measurements, self.cohort.treatments):
            for name, own in zip(events.names, events.rows_by_name(), strict=True):
                row = self.starts[events.stay[own]] + step_index(events.time[own], 1.0)
                total, count = (np.bincount(row, weights, len(self.stay)) for weights in (events.value[own], None))
                yield name, (total / np.where(count, count, np.nan)).astype(np.float32)

    def inputs(self, rows, vitals, levels):
        """[row, column]. `levels` are the training cohort's static columns, with one for each category."""
        static = pd.get_dummies(self.cohort.static).reindex(columns=levels, fill_value=0).to_numpy(np.float32)
        columns = [self.hour[rows].astype(np.float32), *static[self.stay[rows]].T]
        for name, values in self.series():
            columns += [column.astype(np.float32) for column in self._summaries(values, rows, name in vitals)]
        return np.stack(columns).T

    def laid_out(self, risks):
        """The risks of the rows at risk, over (stay, time)."""
        grid = np.full((len(self.cohort), self.hour.max()), np.nan, np.float32)
        grid[self.stay[self.at_risk], self.hour[self.at_risk] - 1] = risks
        coords = {"stay": self.cohort.stays.to_numpy(), "time": np.arange(1.0, grid.shape[1] + 1)}
        return xr.DataArray(grid, coords, name="risk")

    def _summaries(self, values, rows, is_vital):
        start, seen = self.starts[self.stay[rows]], ~np.isnan(values)
        latest = np.maximum.accumulate(np.where(seen, np.arange(len(values)), -1))
        counts, totals = (np.append(0, np.cumsum(part, dtype=float)) for part in (seen, np.nan_to_num(values)))

        def last_by(row):
            return np.where((row >= start) & (latest[row.clip(0)] >= start), values[latest[row.clip(0)]], np.nan)

        last, count = last_by(rows), counts[rows + 1] - counts[start]
        recent = counts[rows + 1] - counts[np.maximum(start, rows + 1 - RECENT)]
        mean = (totals[rows + 1] - totals[start]) / np.maximum(count, 1)
        yield from (last, np.where(count, rows - latest[rows], np.nan), count, recent)
        yield from (last - mean, last - last_by(rows - RECENT))
        if is_vital:
            earlier = rows - np.arange(RECENT)[:, None]
            window = np.where(earlier >= start, values[earlier.clip(0)], np.nan)
            size = np.where(recent, recent, np.nan)
            mean = np.nansum(window, 0) / size
            yield from (mean, np.fmin.reduce(window), np.fmax.reduce(window))
            yield np.sqrt(np.nansum((window - mean) ** 2, 0) / size)


def lightgbm(seed=0):
    return LGBMClassifier(
        n_estimators=400,
        learning_rate=0.03,
        num_leaves=15,
        min_child_samples=200,
        colsample_bytree=0.2,
        subsample=0.8,
        subsample_freq=1,
        reg_lambda=100,
        max_bin=63,
        random_state=seed,
        n_jobs=1,
        verbose=-1,
    )


def risks(train, tests, horizon=6, *, event=None, first=None, seed=0):
    """For each cohort of `tests`, the risk over (stay, time) that `event` comes first within `horizon` hours.

    Args:
        event: by default the first kind.
        first: by stay id, the hour at which each record begins, as from `challenge_records`; by default 1.
    """
    event, hours = event or train.kinds[0], Hours(train, first)
    vitals = [name for name, values in hours.series() if np.mean(~np.isnan(values)) >= VITAL_SHARE]
    layout = vitals, pd.get_dummies(train.static).columns
    rows, label, weight = _training_rows(hours, event, horizon)
    kept = label | (np.random.default_rng(seed).random(len(rows)) < KEPT_NEGATIVES)
    trees = lightgbm(seed).fit(hours.inputs(rows[kept], *layout), label[kept], sample_weight=weight[kept]).booster_

    def scored(cohort):
        hours = Hours(cohort, first)
        rows = np.flatnonzero(hours.at_risk)
        odds = KEPT_NEGATIVES * np.exp(trees.predict(hours.inputs(rows, *layout), raw_score=True, num_threads=1))
        return hours.laid_out(odds / (1 + odds)).assign_coords(horizon=float(horizon), event=event)

    return [scored(cohort) for cohort in tests]


def _training_rows(hours, event, horizon):
    """The rows whose outcome is known, that outcome, and the weights that make up for the censored rows."""
    cohort = hours.cohort
    steps = Steps.of(one_target(hours.laid_out(0.5), cohort, horizon, event), cohort)
    rows = hours.starts[cohort.stays.get_indexer(steps.patients.index)[steps.stay]] + steps.time.astype(int) - 1
    known = np.flatnonzero(steps.weight > 0)
    known = known[rows[known].argsort()]
    return rows[known], steps.label[known], steps.weight[known]


def challenge_records(folder, sets="a"):
    """Columns first and last, by stay: the hours of a record's first and last rows in PhysioNet 2019.

    A timed cohort has neither: its records are cut at the onset, and a first row is often empty.
    """
    files = read_records(folder, [f"training_set{letter.upper()}" for letter in sets], r"p\d+\.psv")
    lines = {name.removesuffix(".psv"): text.split() for name, text in files.items()}
    ends = {stay: [float(rows[at].split(b"|")[-2]) for at in (1, -1)] for stay, rows in lines.items()}
    return pd.DataFrame.from_dict(ends, orient="index", columns=["first", "last"]).rename_axis("stay")


def recorded(risk, records):
    """A model's risks without the hours before each record begins, which the peer leaves out."""
    return risk.where(risk["time"] >= records["first"].to_xarray().sel(stay=risk["stay"]))


def payoffs(since_onset):
    """An hour's utility with an alarm and without one (Reyna et al., 2020). NaN stands for a stay without sepsis."""
    d = np.asarray(since_onset, float)
    periods = [np.isnan(d), d <= -6, d <= 3]
    alarm = np.select(periods, [-0.05, np.maximum((d + 12) / 6, -0.05), (3 - d) / 9])
    return alarm, np.select(periods, [0, 0, -2 * (d + 6) / 9])


def utility(risk, threshold, cohort, records):
    """The challenge's score for alarms at or above each `threshold`: 0 for no alarms, and 1 for the best.

    Every row of `records` counts. From the onset on, a stay keeps its last risk.
    """
    first, last = records.loc[cohort.stays, ["first", "last"]].to_numpy().T[..., None]
    hour = np.arange(1.0, last.max() + 1)
    counted = (hour >= first) & (hour <= last)
    carried = risk.sel(stay=cohort.stays.to_numpy()).reindex(time=hour).to_pandas().ffill(axis=1).to_numpy()[counted]
    onset = cohort.onsets["time"].where(cohort.onsets["event"].notna()).to_numpy()
    gain = np.subtract(*payoffs((hour - onset[:, None])[counted]))
    return np.vectorize(lambda level: gain[carried >= level].sum() / gain.clip(0).sum())(threshold)[()]


def best_threshold(risk, cohort, records):
    """The threshold of the highest utility. Choose it on other stays than those that it is scored on."""
    levels = np.geomspace(0.002, 0.2, 100)
    return levels[utility(risk, levels, cohort, records).argmax()]


# The challenge's worked example: labels 000011, so an onset at hour 11, and alarms 001111.
assert round(np.where([0, 0, 1, 1, 1, 1], *payoffs(np.arange(1, 7) - 11)).sum(), 6) == 3.388889
