import numpy as np
import pytest

from pyro_ehr import Cohort, datasets

COHORT = datasets.simulate(60, 24)
KNOWN = COHORT.select(range(20)).fingerprints()
EXPECTED = [True] * 20 + [False] * 40


@pytest.mark.parametrize("cut", ["24h", "10h", "3h", "1h"])
def test_a_stay_is_known_whichever_side_was_cut(cut):
    short = COHORT.until(cut)
    expected = (EXPECTED & short.stays.isin(short.measurements.stay)).tolist()
    assert KNOWN.overlap(short).tolist() == expected
    assert short.select(range(20)).fingerprints().overlap(COHORT).tolist() == expected


def test_it_goes_by_the_record_and_not_by_the_id_or_the_order():
    frame = COHORT.to_frame().sample(frac=1, random_state=0)
    assert KNOWN.overlap(Cohort.from_frame(frame.assign(stay=frame["stay"] + 500))).tolist() == EXPECTED
    assert not KNOWN.overlap(datasets.simulate(60, 24, seed=1)).any()


def test_dull_records_do_not_match_by_chance():
    first, second = (Cohort.from_arrays(np.ones((5, 50, 1)), stays=range(start, start + 5)) for start in (0, 5))
    assert not first.fingerprints().overlap(second).any()


def test_a_patients_other_stays_count_and_sets_join():
    paired = Cohort.from_frame(COHORT.to_frame(), patients=np.arange(60) % 50)
    known = KNOWN | COHORT.select([30]).fingerprints()
    assert np.flatnonzero(known.overlap(paired)).tolist() == [*range(20), 30, *range(50, 60)]


def test_stays_without_measurements_match_nothing():
    empty = Cohort.from_arrays(np.full((2, 2, 1), np.nan))
    assert not empty.fingerprints().overlap(empty).any()
