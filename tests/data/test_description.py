import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import Cohort, datasets

LABELS = np.arange(100) % 4 == 0


def noise(features=2):
    return np.random.default_rng(0).normal(size=(100, 4, features))


def test_completeness_and_ranges():
    values = np.full((2, 2, 2), np.nan)
    values[0, :, 0] = [60, 100]
    cohort = Cohort.from_arrays(values, ["HR", "K"], [1, 0], {"sex": ["f", None]}, notes={"rows with no time": 1234})
    description = cohort.describe()
    np.testing.assert_array_equal(description.features, [[2, 0.5, 0.5, 60, 80, 100], [0, 0, 0, *[np.nan] * 3]])
    lines = [" ".join(line.split()) for line in str(description).splitlines()]
    expected = {
        "2 labelled; 1 events (50.0%)",
        "HR 2 50.0% 50.0% 60 80 100",
        "sex 50.0% f 100%",
        "rows with no time 1,234",
    }
    assert expected <= set(lines)


def test_only_the_levels_that_some_stay_has_are_listed():
    cohort = Cohort.from_arrays(np.ones((2, 1, 1)), static={"unit": pd.Categorical(["burns", "medical"])})
    assert cohort.select([1]).describe().static.loc["unit", "values"] == "medical 100%"


def test_a_feature_whose_presence_tells_is_flagged():
    values = noise()
    values[LABELS | (np.arange(100) % 4 == 1) & (np.arange(100) < 72), :, 1] = np.nan
    [flag] = Cohort.from_arrays(values, ["HR", "RespRate"], LABELS).describe().flags
    assert "presence of 'RespRate'" in flag
    assert "AUROC 0.88" in flag


def test_a_length_that_tells_is_flagged_even_when_only_the_silence_shows_it():
    short = Cohort.from_arrays(noise(), labels=LABELS, lengths=np.where(LABELS, 2, 4), window="all")
    assert "length of the record" in short.describe().flags[0]
    values = noise()
    values[LABELS, 2:] = np.nan
    silent = Cohort.from_arrays(values, labels=LABELS, lengths=np.full(len(LABELS), 4))
    assert "time of the last measurement" in silent.describe().flags[0]


@pytest.mark.parametrize("column", [LABELS * 3.0, np.where(LABELS, "morgue", "home")])
def test_a_covariate_that_restates_the_label_is_flagged(column):
    [flag] = Cohort.from_arrays(noise(), labels=LABELS, static={"went": column}).describe().flags
    assert "'went'" in flag


def test_honest_and_tiny_cohorts_raise_no_flag():
    assert datasets.simulate(300, 24).describe().flags == []
    assert Cohort.from_arrays(noise(200)[:8], labels=LABELS[:8]).describe().flags == []


def test_users_text_stays_text():
    text = "<img src=x>\x1b[2J"
    cohort = Cohort.from_arrays(
        LABELS[:, None, None] * 1.0,
        [text],
        LABELS,
        {text: [text] * 100},
        treatments={text: np.ones((100, 1))},
        population=text,
        notes={text: 1},
    )
    html = cohort._repr_html_()
    assert "<img" not in html
    assert html.count("&lt;img src=x&gt;") == 7
    assert "\x1b" not in str(cohort.describe())


def test_reading_and_describing_do_not_import_torch():
    code = (
        "import sys, pyro_ehr.files; assert 'pandas' not in sys.modules; from pyro_ehr import datasets;"
        "datasets.read_table({'stay': [1], 'time': [1], 'HR': [80]})._repr_html_(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
