"""Inputs on which a default could easily be wrong."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import Cohort, datasets
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import DataError, LimitError

needs_data = pytest.mark.skipif("PYRO_EHR_DATA" not in os.environ, reason="PYRO_EHR_DATA is not set")


def test_a_window_cuts_years_of_follow_up():
    visits = pd.DataFrame({"stay": 1, "time": [0, 24 * 180, 24 * 2500], "feature": "bili", "value": [1, 1.2, 3]})
    assert Cohort.from_frame(visits, window="1y").to_frame()["value"].tolist() == [1, 1.2]
    with pytest.raises(LimitError, match="window="):
        Cohort.from_frame(visits)


def test_a_running_treatment_is_in_every_short_step():
    events = pd.DataFrame({"stay": ["a", "b", "b"], "time": [1.0, 1.0, 2.0], "feature": "HR", "value": [80, 90, 85]})
    orders = pd.DataFrame({"stay": "b", "treatment": "Drug", "time": [0.1, 0.9], "stop": [0.7, 1.9]})
    cohort = datasets.read_table(events, treatments=orders, treatment_stop="stop").select(["b"]).until("85min")
    expected = [0] + [1] * 8 + [0] + [1] * 7
    assert Grid.of(cohort, Schema.learn(cohort, "5min")).treatments[:, 0].tolist() == expected
    assert cohort.to_xarray("5min")["given"].values.ravel().tolist() == expected


def test_padding_that_tells_the_label_needs_lengths():
    rng = np.random.default_rng(0)
    labels, values = rng.random(400) < 0.3, rng.normal(80, 9, (400, 24, 1))
    early = labels & (rng.random(400) < 0.1)
    values[early, 8:] = np.nan
    unlabelled = Cohort.from_arrays(values).to_xarray()
    with pytest.raises(DataError, match="lengths="):
        Cohort.from_arrays(values, labels=labels)
    with pytest.raises(DataError, match="lengths="):
        Cohort.from_xarray(unlabelled["value"], labels=labels)
    assert Cohort.from_arrays(values, labels=labels, lengths=np.where(early, 8, 24)).labels.isna().tolist() == list(
        early
    )


def test_whole_records_whose_long_ones_are_events_are_flagged():
    rng = np.random.default_rng(0)
    labels, lengths = rng.random(1000) < 0.1, rng.uniform(10, 60, 1000)
    frame = pd.DataFrame({"stay": range(1000), "time": 1.0, "feature": "HR", "value": rng.normal(80, 9, 1000)})
    assert Cohort.from_frame(frame, labels=labels, lengths=lengths).describe().flags == []
    lengths += 60 * (rng.random(1000) < np.where(labels, 0.4, 0.02))
    (flag,) = Cohort.from_frame(frame, labels=labels, lengths=lengths).describe().flags
    assert flag.startswith("The length of a whole record")


@needs_data
def test_whole_sepsis_records_are_flagged():
    cohort = datasets.physionet2019(Path(os.environ["PYRO_EHR_DATA"]) / "physionet2019", window="all")
    assert any("length" in flag for flag in cohort.describe().flags)


def test_a_new_level_is_no_caution_where_training_had_many_rare_ones():
    values = np.random.default_rng(0).normal(80, 9, (40, 6, 1))
    wards = ["North"] * 30 + list("ABCDEFGHIJ")
    schema = Schema.learn(Cohort.from_arrays(values, ["HR"], static={"Ward": wards}))
    cohort, cautions = schema.conform(Cohort.from_arrays(values[:1], ["HR"], static={"Ward": ["K"]}))
    assert cautions.tolist() == [""]
    assert cohort.notes == {"stays where 'Ward' has a level that the model did not learn": 1}


@needs_data
@pytest.mark.parametrize(("reader", "name"), [(datasets.mimic3, "mimic-iii-demo"), (datasets.mimic4, "mimic-iv-demo")])
def test_fifty_training_stays_give_few_cautions(reader, name):
    cohort = reader(Path(os.environ["PYRO_EHR_DATA"]) / name)
    splits = [cohort.split(0.3, seed) for seed in range(5)]
    assert pd.concat(Schema.learn(train).conform(test)[1] for train, test in splits).ne("").mean() < 0.1
