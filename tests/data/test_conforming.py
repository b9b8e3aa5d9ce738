import json
import os
from dataclasses import MISSING, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import Cohort, datasets
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.unit_names import same_unit
from pyro_ehr.errors import DataError

FEATURES = ["HR", "Temp", "Glucose", "Creatinine", "Lactate"]


def cohort_of(stays, seed=1, hours=24, change=None, static=(), names=FEATURES, **details):
    rng = np.random.default_rng(seed)
    latent = 0.8 * rng.normal(size=(stays, 1, 5)) + 0.6 * rng.normal(size=(stays, hours, 5))
    values = np.exp(latent * [0.17, 0.016, 0.3, 0.6, 0.5]) * [85, 37, 125, 1, 1.7]
    if change:
        change(values)
    table = {"Weight": rng.normal(80, 15, stays), "Smoker": rng.choice(["yes", "no", "former"], stays)}
    return Cohort.from_arrays(values, names, static=table | dict(static), **details)


def setting(where, value):
    return lambda values: values.__setitem__(where, value)


def converting(name, factor, shift=0):
    def change(values):
        """One value stays in the old unit."""
        column = values[..., FEATURES.index(name)]
        column[:], column[0, 0] = column * factor + shift, column[0, 0]

    return change


def as_released(schema):
    required = [part.name for part in fields(Schema) if part.default is part.default_factory is MISSING]
    return Schema.from_json({name: schema.to_json()[name] for name in required})


@pytest.fixture(scope="module")
def schema():
    return Schema.learn(cohort_of(400, seed=0, units={"Glucose": "mg/dL"}, origin="start"))


@pytest.mark.parametrize("stays", [1, 3, 19, 100])
@pytest.mark.parametrize("conversion", [("Temp", 1.8, 32), ("Glucose", 1 / 18), ("Creatinine", 88.4), ("HR", 1 / 60)])
def test_other_units_are_refused(schema, stays, conversion):
    with pytest.raises(DataError, match=f"'{conversion[0]}'.*check its unit"):
        schema.conform(cohort_of(stays, change=converting(*conversion)))


@pytest.mark.parametrize("conversion", [("Temp", 1.8, 32), ("Glucose", 1 / 18), ("Creatinine", 88.4)])
def test_under_any_name_and_by_a_released_model(schema, conversion):
    coded = Schema.learn(cohort_of(400, seed=0, names=list("abcde")))
    for model, names in [(coded, list("abcde")), (as_released(schema), FEATURES)]:
        assert model.conform(cohort_of(1, names=names))[1].tolist() == [""]
        with pytest.raises(DataError, match="check its unit"):
            model.check(cohort_of(1, change=converting(*conversion), names=names))


def test_overlapping_units_show_in_a_cohort_and_can_be_vouched_for(schema):
    pounds = cohort_of(15, static={"Weight": np.linspace(55, 110, 15) * 2.2})
    with pytest.raises(DataError, match=r"'Weight'.*accept\(\['Weight'\]\)"):
        schema.check(pounds)
    schema.check(pounds.accept("Weight"))


def test_single_values_follow_the_same_rule(schema):
    assert [schema.conform_value(*pair) for pair in [("Lactate", 27), ("Temp", 29), ("HR", 0)]] == [27, 29, 0]
    for arguments in [("Temp", 98.6), ("Glucose", 7.2), ("Creatinine", 60), ("Glucose", 40, "mmol/L")]:
        with pytest.raises(DataError, match="check its unit"):
            schema.conform_value(*arguments)
    with pytest.raises(DataError, match=r"'Weight'.*check its unit"):
        schema.conform_static({"Weight": 80_000})


def test_a_true_extreme_counts_and_a_typing_error_refuses_nothing(schema):
    extreme, _ = schema.conform(cohort_of(1, change=setting(np.s_[..., 4], 27)))
    assert (extreme.measurements.value == 27).sum() == 24
    schema.check(cohort_of(1, change=setting(np.s_[0, 3, 1], 370)))
    lone = cohort_of(3, change=setting(np.s_[..., 1], [[370] + [np.nan] * 23, [np.nan] * 24, [np.nan] * 24]))
    assert "'Temp' is far outside" in schema.conform(lone)[1][0]


def test_the_units_name_and_the_origin_are_compared(schema):
    schema.check(cohort_of(2, units={"Glucose": "MG/DL", "HR": "bpm"}, origin="start"))
    with pytest.raises(DataError, match="'Glucose' is in 'mmol/L' and the model learned it in 'mg/dL'"):
        schema.check(cohort_of(2, units={"Glucose": "mmol/L"}))
    released = replace(as_released(schema), population="Stays from a table of 400, timed from 'admitted'.")
    for model in (schema, released):
        with pytest.raises(DataError, match="give start="):
            model.check(cohort_of(2, origin="first record"))


def test_spellings_of_units():
    same = [("µmol/L", "umol/l"), ("°C", "deg. C"), ("K/uL", "x10^9/L"), ("bpm", "/min"), ("mm[Hg]", "mm Hg")]
    assert all(same_unit(*pair) for pair in [*same, ("10⁹/L", "10*9/l"), ("mEq/L", "mmol/L")])
    assert not any(same_unit(*pair) for pair in [("g/dL", "g/L"), ("°C", "°F"), ("mmol/L", "µmol/L"), ("kg", "lb")])


@pytest.mark.parametrize("written", ["yes", "YES ", 1, 1.0, True])
def test_a_level_is_known_however_it_was_read(schema, written):
    cohort = cohort_of(1, static={"Smoker": [written]})
    assert schema.encode_static(cohort.static)[0, 2:].tolist() == [0, 0, 1]
    assert schema.conform(cohort)[1].tolist() == [""]


def test_levels_are_learned_whatever_their_case_and_yes_is_one_among_numbers():
    schema = Schema.learn(cohort_of(12, static={"Smoker": ["Ex"] * 4 + ["ex"] * 3 + ["no"] * 5, "Flu": [0, 1] * 6}))
    assert schema.categorical == {"Smoker": ["Ex", "no"]}
    assert schema.conform_static({"Flu": "Yes"})["Flu"].tolist() == [1]


def test_a_new_level_and_an_absent_feature_are_reported(schema):
    cohort, cautions = schema.conform(cohort_of(2, static={"Smoker": ["current", "no"]}))
    assert cautions.tolist() == ["'Smoker' has a level that the model did not learn", ""]
    cohort, cautions = schema.conform(cohort_of(20).drop("Lactate"))
    assert cohort.notes == {"stays without 'Lactate', which the model uses": 20}
    assert cautions.str.contains("no stay has 'Lactate'").all()


@pytest.mark.parametrize(
    ("where", "value", "text"),
    [
        (np.s_[0], np.nan, "there are no measurements"),
        (np.s_[0, 8:], np.nan, "nothing was measured for over 2 h at the end"),
        (np.s_[0, 8:, 0], np.nan, "'HR' stopped over 4 h ago"),
        (np.s_[0, :, 0], 80, "'HR' is stuck at one value"),
        (np.s_[0, :, 0], np.nan, "'HR' was never measured"),
        (np.s_[0, :-1], np.nan, "there are far fewer measurements than in training"),
    ],
)
def test_a_record_unlike_training_has_a_caution(schema, where, value, text):
    cohort, cautions = schema.conform(cohort_of(3, change=setting(where, value)))
    assert cautions.tolist() == [text, "", ""]
    one = cohort.select([0])
    assert schema.caution(one.measurements, 24, one.static) == text


def test_stays_are_cut_at_the_window_and_short_ones_keep_their_hour(schema):
    long = cohort_of(2, hours=60, lengths=[60, 8], labels=[1, 1], window="all")
    cohort, cautions = schema.conform(long)
    assert (cohort.lengths.tolist(), cohort.labels.count(), cautions.tolist()) == ([24, 8], 1, ["", ""])
    assert "longer than any in training" in schema.conform(long, cut=False)[1][0]


def test_what_few_patients_have_is_not_learned_or_saved():
    def rare(values):
        values[4:, :, 4] = np.nan

    static = {"Year": [1997.0] * 4 + [np.nan] * 36}
    schema = Schema.learn(cohort_of(40, change=rare, static=static, units={"Lactate": "mmol/L"}))
    assert schema.scaling.learned.tolist() == [True] * 4 + [False]
    text = json.dumps(schema.to_json())
    assert (text.count("Lactate"), text.count("Year"), text.count(": 1997")) == (1, 1, 0)
    assert len(np.unique(schema.encode_static(pd.DataFrame({"Year": [1997, np.nan]})), axis=0)) == 1


@pytest.mark.parametrize("stays", [5, 6, 21, 501])
def test_no_patients_value_stands_in_the_schema(stays):
    cohort, numbers = cohort_of(stays, change=setting(np.s_[0, :, 3], 14.25)), []
    json.loads(json.dumps(Schema.learn(cohort).to_json()), parse_float=lambda text: numbers.append(float(text)))
    assert not np.isin(numbers, np.r_[cohort.measurements.value, cohort.static["Weight"]]).any()


def test_one_wild_value_does_not_set_a_small_cohorts_scale():
    weights = np.linspace(50, 110, 100)
    clean, dirty = (Schema.learn(cohort_of(100, static={"Weight": np.r_[weights[:-1], last]})) for last in (110, 8080))
    assert dirty.numeric == clean.numeric


@pytest.mark.skipif("PYRO_EHR_DATA" not in os.environ, reason="PYRO_EHR_DATA is not set")
def test_physionet_2012_set_b_suits_a_schema_from_set_a():
    folder = Path(os.environ["PYRO_EHR_DATA"]) / "physionet2012"
    train, test = (datasets.physionet2012(folder, sets=letter) for letter in "ab")
    schema = Schema.learn(train)
    cautions = schema.conform(test)[1]
    assert train.describe().flags == []
    assert cautions.ne("").mean() < 0.02
    # A stay that is refused alone has a value far outside its range.
    for stay in test.stays[cautions.str.contains("far outside")]:
        assert schema.conform(test.select([stay]))[1].tolist() == [cautions[stay]]
