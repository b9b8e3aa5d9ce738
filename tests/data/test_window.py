"""Stays that end inside the window."""

import numpy as np
import pytest

from pyro_ehr import Cohort, datasets
from pyro_ehr.data.cohort import ENDED_EARLY
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import DataError

LABELS, LENGTHS = [1, 1, 0, 1, 0, 0], [1, 3, 3, 4, 4, 4]
AT_HOUR_4 = [np.nan, np.nan, np.nan, 1, 0, 0]


def cohort_of(**details):
    return Cohort.from_arrays(np.ones((6, 4, 1)), **{"labels": LABELS, "lengths": LENGTHS} | details)


@pytest.mark.parametrize(
    "build",
    [
        cohort_of,
        lambda: cohort_of(window="all").until("4h"),
        lambda: cohort_of(labels=None).with_labels(LABELS),
        lambda: cohort_of().until("4h").with_labels(LABELS),
        lambda: Cohort.from_frame(cohort_of().to_frame(), labels=LABELS, window="4h"),
        lambda: Cohort.from_xarray(cohort_of(window="all").to_xarray(), window="4h"),
    ],
)
def test_they_stay_in_the_cohort_without_their_labels(build):
    cohort = build()
    np.testing.assert_array_equal(cohort.labels, AT_HOUR_4)
    assert cohort.notes[ENDED_EARLY] == 3
    assert "3 stays end inside it and have no label" in str(cohort.describe())


def test_a_shorter_window_gives_labels_back():
    cohort = cohort_of().select([5, 1, 0]).until("2h")
    np.testing.assert_array_equal(cohort.labels, [0, 1, np.nan])
    assert cohort.notes[ENDED_EARLY] == 1
    assert cohort_of().with_labels(None).until("1h").labels.count() == 0


def test_a_landmark_counts_them_once():
    cohort = cohort_of().landmark([np.nan, 3, np.nan, 4, np.nan, np.nan], "2h")
    assert cohort.labels.tolist() == [1, 0, 1, 0, 0]
    assert cohort.notes["stays that ended within the window"] == 1
    assert ENDED_EARLY not in cohort.notes


def test_whole_records_and_lengths_by_design_keep_their_labels():
    assert cohort_of(window="all").labels.tolist() == LABELS
    simulated = datasets.simulate(40, 12)
    assert simulated.lengths.min() < 10
    assert Cohort.from_xarray(simulated.to_xarray()).until("10h").labels.equals(simulated.labels)


def test_padded_arrays_are_whole_records_unless_their_lengths_tell():
    rng = np.random.default_rng(0)
    values, labels, lengths = np.ones((300, 20, 1)), rng.random(300) < 0.3, rng.integers(8, 21, 300)
    padded = Cohort.from_arrays(values, labels=labels, lengths=lengths)
    assert (padded.window, padded.labels.count()) == (None, 300)
    with pytest.raises(DataError, match="lengths tell their labels; give window="):
        Cohort.from_arrays(values, labels=labels, lengths=lengths - 5 * labels)


def test_a_window_that_no_stay_outlasts_does_not_train_an_imputer():
    with pytest.raises(DataError, match=r"6 stays end inside the window.*shorter window="):
        Schema.learn(cohort_of(window="9h"))
