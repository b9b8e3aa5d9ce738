"""Stays, which MEDS does not have: the hours before a prediction time, or an admission."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyro_ehr.datasets.windows import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, day_of, microseconds, timed_by
from pyro_ehr.errors import DataError

BIRTH, DEATH = "MEDS_BIRTH", "MEDS_DEATH"
# What follows a discharge's code, in upper case.
DIED = r"\b(?:DIED|DEAD|DEATH|DECEASED|EXPIRED)\b"
NO_DESTINATION = r"(?://(?:UNK|UNKNOWN|NULL|NONE)?)*"
FOLLOWING = {"left_on": "begin", "by": "subject_id", "direction": "forward", "allow_exact_matches": False}


def stay_ids(subjects: pd.Series, prediction_times: np.ndarray) -> pd.Index:
    """Such as "17@2020-01-03T08:00:00": what MEDS needs to know of a prediction."""
    times = np.datetime_as_string(prediction_times.astype(np.int64).astype("datetime64[us]"))
    names = [f"{subject}@{time.removesuffix('.000000')}" for subject, time in zip(subjects, times, strict=True)]
    return pd.Index(names, name="stay")


def subjects_and_times(stays: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Undo `stay_ids`."""
    parts = pd.Series(stays.astype(str), dtype=object).str.extract(r"^(-?\d+)@(\d{4}-\d\d-\d\dT[\d:.]+)$")
    if (foreign := parts[0].isna().to_numpy()).any():
        raise DataError(f"the stay {stays[foreign].tolist()[0]!r} is not from read_meds, so it has no prediction time")
    return np.array([int(subject) for subject in parts[0]], np.int64), np.array(parts[1].tolist(), "datetime64[us]")


def has_code(codes: pd.Series | pd.Index, parents: Sequence[str]) -> np.ndarray:
    """Whether each is one of `parents` or below one: "A" covers "A" and "A//B", but not "AB"."""
    below = tuple(f"{parent}//" for parent in parents)
    return np.array([code in parents or code.startswith(below) for code in codes], bool)


def before_predictions(labels: pd.DataFrame, window: float) -> pd.DataFrame:
    """By stay id: `subject_id`, `begin` (microseconds), `length` (hours) and `label`."""
    labels = labels.sort_values(["subject_id", "prediction_time"])
    times = microseconds(labels["prediction_time"])
    stays = labels[["subject_id"]].assign(
        begin=times - round(window * MICROSECONDS_PER_HOUR), length=window, label=labels["boolean_value"].astype(float)
    )
    if (conflicts := stays.drop_duplicates().duplicated(["subject_id", "begin"])).any():
        subject, time, _ = labels.drop_duplicates()[conflicts.to_numpy()].iloc[0]
        raise DataError(f"the subject {subject} has two different labels at {time}")
    return stays.set_axis(stay_ids(stays["subject_id"], times)).drop_duplicates()


def admissions(milestones: pd.DataFrame, start: str, end: str, window: float) -> pd.DataFrame:
    """By stay id: `subject_id`, `begin` (microseconds), `length` and `death` (hours), with NaN for no discharge."""

    def times(code: str, name: str) -> pd.DataFrame:
        rows = milestones[has_code(milestones["code"], [code]) & milestones["time"].notna()]
        return rows[["subject_id", "code"]].assign(**{name: microseconds(rows["time"])}).sort_values(name)

    starts = times(start, "begin").drop(columns="code").drop_duplicates()
    if starts.empty:
        raise DataError(f"no event has the code {start}; pass labels=, or the codes of an admission as start= and end=")
    ends = times(end, "end")
    destination = ends.pop("code").str.removeprefix(end).str.upper()
    ends = ends.assign(died=destination.str.contains(DIED), known=~destination.str.fullmatch(NO_DESTINATION))
    ends = ends.groupby(["end", "subject_id"], as_index=False).any()
    deaths = times(DEATH, "death").drop(columns="code")
    # A death that has only a date may lie as late as the end of that day.
    dated = deaths["death"] == day_of(deaths["death"].to_numpy())
    deaths["latest"] = deaths["death"] + dated * (MICROSECONDS_PER_DAY - 1)

    stays = starts
    for rows, name in [(ends, "end"), (deaths, "latest"), (starts.rename(columns={"begin": "next"}), "next")]:
        stays = pd.merge_asof(stays, rows.sort_values(name), right_on=name, **FOLLOWING)
    stays = stays.sort_values(["subject_id", "begin"])
    # A discharge or a death that comes after the next admission belongs to that one.
    stays.loc[stays["end"] > stays["next"], "end"] = np.nan
    stays.loc[stays["latest"] > stays["next"], "death"] = np.nan
    begin, left, death = stays["begin"].to_numpy(), stays["end"].to_numpy(), _death_in_stay(stays)
    # A discharge that has only the admission's date seems to come before it.
    first_day = pd.MultiIndex.from_arrays([day_of(begin), stays["subject_id"]])
    day_case = np.isnan(left) & first_day.isin(pd.MultiIndex.from_frame(ends[["end", "subject_id"]]))
    last = np.select([day_case, np.isnan(death)], [begin, left], np.maximum(death, begin))
    return (
        stays[["subject_id", "begin"]]
        .assign(length=(last - begin) / MICROSECONDS_PER_HOUR, death=(death - begin) / MICROSECONDS_PER_HOUR)
        .set_axis(stay_ids(stays["subject_id"], begin + round(window * MICROSECONDS_PER_HOUR)))
    )


def _death_in_stay(stays: pd.DataFrame) -> np.ndarray:
    """Microseconds, or NaN. Where a death or a discharge has only the other's date, the destination decides."""
    left, death = stays["end"].to_numpy(), stays["death"].to_numpy()
    died = stays["died"].eq(True).to_numpy() & ~np.isnan(left)
    alive = stays["known"].eq(True).to_numpy() & ~died
    unordered = (death == day_of(left)) | (left == day_of(death))
    left, death = timed_by(left, death), timed_by(death, left)
    # In MIMIC a death is often timed some hours after the discharge that records it.
    return np.select([died, (unordered & alive) | (death > left)], [np.fmin(left, death), np.nan], death)
