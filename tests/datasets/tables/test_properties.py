from datetime import datetime, timedelta

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_ehr import datasets

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
measurements = st.lists(
    st.tuples(
        st.sampled_from(["007", "7", "9223372036854775809", "=A1", "é 1"]),
        st.integers(0, 5000),
        st.sampled_from(["Na", "pH", "a,b;c"]),
        st.floats(allow_nan=False, allow_infinity=False),
    ),
    min_size=1,
    max_size=12,
)


def sorted_rows(cohort):
    return sorted(map(tuple, cohort.to_frame().to_numpy().tolist()))


def test_a_cohort_survives_its_own_frame():
    cohort = datasets.simulate(30, 12)
    pd.testing.assert_frame_equal(datasets.read_table(cohort.to_frame()).to_frame(), cohort.to_frame())


@quick
@given(
    measurements, st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("|", ",")]), st.sampled_from(["\n", "\r\n"])
)
def test_any_values_survive_any_dialect(tmp_path_factory, rows, dialect, line_end):
    path, (separator, decimal) = tmp_path_factory.mktemp("dialect") / "events.csv", dialect
    frame = pd.DataFrame(rows, columns=["stay", "time", "feature", "value"])
    frame.to_csv(path, index=False, sep=separator, decimal=decimal, lineterminator=line_end)
    assert sorted_rows(datasets.read_table(path, decimal=decimal)) == sorted(set(rows))


@quick
@given(
    measurements,
    st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1)),
    st.sampled_from(["%Y-%m-%dT%H:%M", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M"]),
)
def test_any_dates_give_their_hours(rows, admitted, layout):
    table = [(s, f"{admitted + timedelta(minutes=m):{layout}}", f, v, f"{admitted:{layout}}") for s, m, f, v in rows]
    frame = pd.DataFrame(table, columns=["stay", "time", "feature", "value", "in"])
    cohort = datasets.read_table(frame, start="in", day_first=layout.startswith("%d"))
    assert sorted_rows(cohort) == sorted((s, m / 60, f, v) for s, m, f, v in set(rows))


@quick
@given(measurements, st.integers(1, 5000))
def test_every_row_is_used_or_counted(rows, window):
    cohort = datasets.read_table(
        pd.DataFrame([*rows, ("7", 0, "Na", 1.0)], columns=["stay", "time", "feature", "value"]), window=window
    )
    assert cohort.notes.get("measurements after the window", 0) == sum(time > window for _, time, _, _ in rows)
    assert len(cohort.measurements) + sum(cohort.notes.values()) == len(rows) + 1
