import json

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import Cohort
from pyro_ehr.data.schema import MAX_FEATURES, Schema
from pyro_ehr.errors import DataError, LimitError

VALUES = np.random.default_rng(0).normal([80, 37], [10, 0.5], (30, 6, 2))
STATIC = {"Age": np.r_[np.nan, np.arange(41.0, 70)], "Unit": ["surgical"] * 18 + ["medical"] * 10 + ["Room 7"] * 2}


def cohort_of(values=VALUES, features=("HR", "Temp"), **details):
    details = {"labels": np.arange(len(values)) % 3 == 0, "static": STATIC} | details
    return Cohort.from_arrays(values, features, **details)


@pytest.fixture(scope="module")
def schema():
    return Schema.learn(cohort_of())


def test_it_describes_the_training_cohort():
    labels = np.r_[np.ones(5), np.zeros(15), np.full(10, np.nan)]
    schema = Schema.learn(cohort_of(labels=labels, lengths=[6] * 15 + [1.5] * 15, window="all"), step="2h")
    assert (schema.features, schema.step, schema.steps, schema.usual_steps) == (("HR", "Temp"), 2, 3, 2)
    assert (schema.stays, schema.labelled, schema.event_rate) == (30, 20, 0.25)
    assert schema.times(3).tolist() == [2, 4, 6]


def test_it_survives_json_and_holds_no_rare_level(schema):
    text = json.dumps(schema.to_json(), allow_nan=False)
    assert Schema.from_json(json.loads(text)) == schema
    assert "Room 7" not in text


def test_a_level_is_rare_by_patients_and_not_by_stays():
    assert Schema.learn(cohort_of(patients=[*range(18), *[99] * 12])).categorical == {"Unit": ["surgical"]}


def test_static_covariates_are_matched_by_name_and_may_be_unknown(schema):
    assert schema.static_columns == ["Age", "Age unknown", "Unit=medical", "Unit=surgical"]
    table = pd.DataFrame({"Unit": ["medical", "burns", None], "Age": [55, np.nan, 55]})
    np.testing.assert_allclose(schema.encode_static(table), [[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], atol=1e-6)
    assert schema.encode_static(pd.DataFrame(index=[0])).tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        (pd.Categorical([0, 1]), pd.Categorical([0.0, 1.0, np.nan])),
        (pd.Categorical([0.0, 1.0]), pd.array([0, 1, None], "Int64")),
        (np.array([False, True]), [0, 1, np.nan]),
        (np.array([False, True]), pd.array([False, True, None], "boolean")),
        (pd.array(["f", "m"], "string"), pd.array(["f", "m", None], "string")),
    ],
)
def test_a_level_is_known_however_pandas_holds_it(trained, later):
    schema = Schema.learn(cohort_of(static={"code": trained.repeat(15)}))
    cohort = cohort_of(VALUES[:3], static={"code": later})
    for static in (cohort.static, Cohort.from_xarray(cohort.to_xarray()).static):
        assert schema.encode_static(static).tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(("every", "hours", "step"), [(2, 48, 1), (0.1, 48, 1), (48, 480, 24), (24, 24, 4)])
def test_the_default_step_suits_the_density_and_the_length(every, hours, step):
    table = pd.DataFrame({"stay": 0, "time": np.linspace(every, hours, round(hours / every)), "feature": "HR"})
    assert Schema.learn(Cohort.from_frame(table.assign(value=80.0))).step == step


@pytest.mark.parametrize(
    ("cohort", "error", "message"),
    [
        (lambda: VALUES, DataError, "expected a Cohort"),
        (lambda: cohort_of(VALUES * np.nan), DataError, "no measurements"),
        (lambda: cohort_of(labels=np.zeros(30)), DataError, "one class only"),
        (lambda: cohort_of(np.ones((30, 1, MAX_FEATURES + 1)), None), LimitError, "features and the limit"),
    ],
)
def test_a_cohort_that_cannot_be_learned_from(cohort, error, message):
    with pytest.raises(error, match=message):
        Schema.learn(cohort())


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"features": ["HR", "Pulse"]}, r"unknown features \['Pulse'\]"),
        ({"treatments": {"Oxygen": np.ones((30, 6))}}, r"unknown treatments \['Oxygen'\]"),
        ({"static": {"Height": np.ones(30)}}, r"unknown static covariates \['Height'\]"),
        ({"values": VALUES * [1, 1.8] + [0, 32]}, r"'Temp'.*check its unit"),
        ({"static": {"Age": STATIC["Age"] * 365}}, r"'Age'.*check its unit"),
    ],
)
def test_a_cohort_that_would_be_misread_is_refused(schema, details, message):
    with pytest.raises(DataError, match=message):
        schema.check(cohort_of(**details))


def test_a_few_extreme_stays_are_not_taken_for_another_unit(schema):
    feverish = cohort_of(VALUES + np.array([0, 5]))
    schema.check(feverish.select(range(5)))
    with pytest.raises(DataError, match="check its unit"):
        schema.check(feverish)
