import numpy as np
import pytest

from pyro_ehr import Cohort
from pyro_ehr.data.schema import Schema

RNG = np.random.default_rng(0)
SHAPE = 200, 10, 1
TEMPERATURE, GLUCOSE = RNG.normal(37, 0.6, SHAPE), RNG.lognormal(4.9, 0.45, SHAPE).round()


def with_code(values, code, count):
    values = values.astype(float)
    values.flat[np.arange(count) * 31] = code
    return values


@pytest.mark.parametrize(
    ("values", "code", "count"),
    [
        (TEMPERATURE, 999, 60),
        (TEMPERATURE, 9999, 1),
        (TEMPERATURE, -1, 2),
        (GLUCOSE, 999, 60),
        (RNG.integers(3, 16, SHAPE), 99, 20),
        (RNG.integers(0, 11, SHAPE), -1, 20),
        (RNG.normal(0, 4, SHAPE), -999, 3),
    ],
)
def test_a_code_is_counted_and_not_learned_from_nor_scored(values, code, count):
    cohort = Cohort.from_arrays(with_code(values, code, count))
    assert cohort.notes == {f"values of 'feature_0' that are {code}, a code for no value": count}
    schema = Schema.learn(cohort)
    assert schema.scaling == Schema.learn(Cohort.from_arrays(with_code(values, np.nan, count))).scaling
    new, _ = schema.conform(Cohort.from_arrays([[[code], [values[1, 1, 0]]]]))
    assert new.measurements.value.tolist() == [values[1, 1, 0]]
    assert np.isnan(schema.conform_value("feature_0", code))


@pytest.mark.parametrize(
    ("values", "true"),
    [
        (RNG.normal(0, 4, SHAPE).round(), -1),
        (RNG.integers(-1, 3, SHAPE), -1),
        (RNG.choice([-1, 1], SHAPE), -1),
        (RNG.normal(250, 70, SHAPE).round(), 999),
        (RNG.lognormal(4.3, 1, SHAPE).round(), 999),
        (RNG.integers(92, 101, SHAPE), 99),
    ],
    ids=["base excess", "short scale", "signs", "platelets", "urine", "saturation"],
)
def test_a_true_value_is_kept(values, true):
    cohort = Cohort.from_arrays(with_code(values, true, 4))
    assert len(cohort.measurements) == values.size
    assert Schema.learn(cohort).conform_value("feature_0", true) == true


def test_in_static_covariates():
    age = RNG.integers(18, 95, 200).astype(float)
    cohort = Cohort.from_arrays(TEMPERATURE, static={"Age": np.r_[999, -1, age[2:]]})
    np.testing.assert_array_equal(cohort.static["Age"], np.r_[np.nan, np.nan, age[2:]])
    schema = Schema.learn(cohort)
    one = Cohort.from_arrays(TEMPERATURE[:1], static={"Age": [9999]})
    assert schema.encode_static(one.static).tolist() == [[0, 1]]
    assert schema.conform(one)[0].static["Age"].isna().all()
    assert schema.conform_static({"Age": -1})["Age"].isna().all()
