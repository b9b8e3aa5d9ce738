import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_ehr import Cohort
from pyro_ehr.errors import DataError, LimitError

MEANS = [[[85, np.nan], [np.nan, 4]], [[70, np.nan], [np.nan, np.nan]]]


@pytest.fixture
def cohort():
    rows = [("007", 0, "HR", 80), ("007", 1, "HR", 90), ("007", 1.25, "K", 4), ("8", 0.5, "HR", 70)]
    return Cohort.from_frame(
        pd.DataFrame(rows, columns=["stay", "time", "feature", "value"]),
        treatments=pd.DataFrame({"stay": ["007"], "time": [0.5], "treatment": ["drug"]}),
        lengths=[1.5, 0.75],
        lengths_by_design=True,
        labels=[1, 0],
        static={"age": [70, np.nan], "sex": [None, "f"]},
        patients=["A", "A"],
        window="2h",
        population="Adults.",
    )


def test_xarray_holds_step_means(cohort):
    data = cohort.to_xarray()
    np.testing.assert_array_equal(data["value"].transpose("stay", "time", "feature"), MEANS)
    assert data["time"].values.tolist() == [1, 2]
    assert cohort.to_xarray("30min")["value"].sel(stay="007", feature="HR", time=0.5) == 80


def test_a_cohort_comes_back_from_netcdf(cohort, tmp_path):
    cohort.to_xarray().to_netcdf(tmp_path / "cohort.nc", engine="h5netcdf")
    back = Cohort.from_xarray(xr.load_dataset(tmp_path / "cohort.nc"))
    assert back.to_frame().to_numpy().tolist() == [["007", 1, "HR", 85], ["007", 1.5, "K", 4], ["8", 0.75, "HR", 70]]
    assert back.static.isna().to_numpy().tolist() == [[False, True], [True, False]]
    xr.testing.assert_identical(back.to_xarray(), cohort.to_xarray())
    assert not back.notes


def test_other_layouts_of_xarray():
    time = pd.to_timedelta(["30min", "5h"])
    data = xr.Dataset({"HR": (("time", "stay"), [[80], [90]]), "bed": ("stay", [3])}, {"time": time, "stay": ["A"]})
    for form in (data, data[["HR"]].to_dataarray("feature")):
        assert Cohort.from_xarray(form).to_frame().to_numpy().tolist() == [["A", 0.5, "HR", 80], ["A", 5, "HR", 90]]
    assert Cohort.from_xarray(data).notes == {"the variable 'bed' was not used": 1}
    for wrong in (data.rename(stay="id"), data["HR"], data.drop_vars("time"), data.assign(label=data["HR"] > 85)):
        with pytest.raises(DataError):
            Cohort.from_xarray(wrong)


def test_pypots_arrays(cohort):
    data = cohort.to_pypots()
    np.testing.assert_array_equal(data["X"], MEANS)
    assert (data["y"].dtype, data["y"].tolist()) == (np.int64, [1, 0])
    np.testing.assert_equal(Cohort.from_pypots(data, cohort.features).to_pypots(), data)
    assert list(cohort.with_labels(None).to_pypots()) == ["X"]
    with pytest.raises(DataError, match="1 have none"):
        cohort.with_labels([1, None]).to_pypots()


def test_a_huge_array_is_refused_before_it_is_made(cohort):
    with pytest.raises(LimitError, match="longer `step`"):
        cohort.to_xarray(1e-9)


def test_units_and_origin_go_wherever_the_stays_go():
    details = {"units": {"Temp": "C", "Gone": "kg"}, "origin": "start"}
    cohort = Cohort.from_arrays(np.ones((3, 4, 2)), ["HR", "Temp"], **details)
    changed = Cohort.from_xarray(cohort.select([2, 0]).until("3h").landmark([2.5, np.nan], "2h").to_xarray())
    assert (changed.units, changed.origin) == ({"Temp": "C"}, "start")
