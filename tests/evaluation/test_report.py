import json
import os
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from sklearn.metrics import roc_auc_score

from pyro_ehr import evaluation
from pyro_ehr.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error")
MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((folder / "report.html").read_text("utf-8"))
        self.text = " ".join(self.texts)
        self.pictures = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def write(results, folder, **options):
    metrics = evaluation.report(results, folder, resamples=50, **options)
    assert json.loads((folder / "metrics.json").read_text("utf-8"), parse_constant=pytest.fail) == metrics
    return metrics, Page(folder)


def global_state():
    return dict(matplotlib.rcParams.copy()), pyplot.get_fignums(), np.random.get_state()[1].tolist()


@pytest.fixture(scope="module")
def full(results, tmp_path_factory):
    cohort = results.cohort
    static = cohort.static.assign(**{MARKUP: np.where(cohort.stays % 2, "<i>", "&amp;"), "Name": cohort.patients})
    marked = replace(results, cohort=replace(cohort, static=static).noting({MARKUP: 3}), model=MARKUP, folds=5)
    before = global_state()
    return *write(marked, tmp_path_factory.mktemp("full") / "new" / "folder"), before == global_state()


@pytest.fixture
def plain(results):
    """Results with the fewest pictures, since drawing is most of a report's time."""
    unchecked = results.checks.isel(cell=slice(0))
    return replace(results, checks=unchecked, examples=None, diagnostics=xr.Dataset(), history=results.history.iloc[:0])


def test_the_page_and_the_metrics_give_the_true_scores(results, full):
    metrics, page, _ = full
    auroc = roc_auc_score(results.cohort.labels, results.risk["risk"])
    assert metrics["risk"]["auroc"]["estimate"] == pytest.approx(auroc)
    assert f"{auroc:.3f} (" in page.text
    last = metrics["risk"]["by_hour"][-1]
    assert (last["time"], last["stays"]) == (24, (results.cohort.lengths == 24).sum())
    assert metrics["imputation"]["adjusted_coverage_90"] == pytest.approx(0.9, abs=0.02)
    assert set(metrics["imputation"]["by_feature"]) == set(results.cohort.features)
    for statement in [results.population, "first 24 hours", "never ordered", "5-fold", "not a medical device"]:
        assert statement in page.text
    assert "training cohort" not in page.text


def test_the_page_is_self_contained_and_explains_each_picture(full):
    page = full[1]
    addresses = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert all(address.startswith(("data:", "#")) for address in addresses)
    tags = [tag for tag, _ in page.tags]
    assert [tags[place + 1] for place, tag in enumerate(tags) if tag == "img"] == ["figcaption"] * 17
    assert page.pictures[-2:] == ["Stay 1", "Stay 0"]


def test_users_text_stays_text(full):
    page = full[1]
    assert not {"script", "b", "i"} & {tag for tag, _ in page.tags}
    assert {MARKUP, "<b>", "<i>", "&amp;", "a$b$", "乳酸 µg"} <= set(page.texts)


def test_a_covariate_that_names_patients_is_not_broken_down(full):
    assert list(full[0]["risk"]["by_subgroup"]) == ["Age", "Admission", MARKUP]


def test_global_state_is_left_alone(full):
    assert full[2]


def test_an_imputer(results, plain, tmp_path):
    metrics, page = write(replace(plain, risk=None, trajectory=None, checks=results.checks, window=None), tmp_path)
    assert (metrics["risk"], metrics["trajectories"], metrics["cautions"]) == (None, None, [])
    assert "only imputes" in page.text
    assert "Coverage" in page.pictures
    assert "Single stays" not in page.text


def test_a_cohort_without_labels(plain, tmp_path):
    metrics, page = write(replace(plain, cohort=plain.cohort.with_labels(None), is_training_cohort=True), tmp_path)
    assert (metrics["risk"], metrics["imputation"]) == (None, None)
    assert metrics["trajectories"]["unlabelled"]["stays"] == 300
    assert "no labels" in page.text
    assert "This is the training cohort" in page.text


def test_one_class(plain, tmp_path):
    metrics, page = write(replace(plain, cohort=plain.cohort.with_labels([0] * 300), window=12.0), tmp_path)
    assert metrics["risk"]["auroc"] == {"estimate": None, "low": None, "high": None}
    assert metrics["risk"]["brier"]["estimate"] == pytest.approx((plain.risk["risk"] ** 2).mean().item())
    assert "ROC curve" not in page.pictures
    assert "same outcome" in page.text
    assert "trained on the first 12 hours" in page.text
    assert "nan" not in page.text.split()


def test_three_labels_and_one_hidden_value(results, plain, tmp_path):
    cohort = plain.cohort.with_labels({0: 1, 1: 0, 2: 0})
    metrics, page = write(replace(plain, cohort=cohort, checks=results.checks.isel(cell=[0])), tmp_path)
    assert (metrics["risk"]["stays"], metrics["risk"]["by_hour"], metrics["risk"]["by_subgroup"]) == (3, [], {})
    assert metrics["imputation"]["error_uncertainty"]["pearson"] is None
    assert "scores are rough" in page.text


def test_a_full_disk_leaves_both_earlier_files(plain, tmp_path, monkeypatch):
    earlier = {"metrics.json": "earlier metrics", "report.html": "earlier page"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)

    def write_text(path, text, encoding):
        path.write_bytes(text[:10].encode())
        if path.suffix == ".html":
            raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", write_text)
    with pytest.raises(OSError, match="No space"):
        evaluation.report(replace(plain, risk=None, trajectory=None), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_only_results_make_a_report(results, tmp_path):
    with pytest.raises(DataError, match="expected Results"):
        evaluation.report(results.risk, tmp_path)


def test_each_step_imports_only_what_it_needs_and_none_needs_a_display(tmp_path):
    script = """
import sys, types, pandas
from pyro_ehr import datasets
assert not {"scipy", "xarray", "tqdm"} & set(sys.modules)
import xarray
from pyro_ehr import evaluation
assert "matplotlib" not in sys.modules and "report" in dir(evaluation) and not hasattr(evaluation, "plot_nothing")
from pyro_ehr.evaluation import *
cohort = datasets.simulate(30, 4)
results = types.SimpleNamespace(
    cohort=cohort, model="Oracle", window=4.0, population="", risk=cohort.truth[["risk"]], trajectory=None,
    checks=xarray.DataTree.from_dict({"observed_data": None}), history=pandas.DataFrame(), diagnostics=xarray.Dataset(),
    folds=None, is_training_cohort=False, examples=None, seen=0,
)
evaluation.report(results, ".", resamples=0)
print([name for name in ("torch", "matplotlib.pyplot", "sklearn", "scipy.stats") if name in sys.modules])
"""
    environment = os.environ | {"MPLBACKEND": "TkAgg", "DISPLAY": ""}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "[]\n"), run.stderr
    assert "ROC curve" in Page(tmp_path).pictures


def test_flags_stand_in_the_report_whether_accepted_or_not(plain, tmp_path):
    labels = plain.cohort.labels
    cohort = replace(plain.cohort, static=plain.cohort.static.assign(went=labels, bill=labels)).accept("went")
    metrics, page = write(replace(plain, cohort=cohort), tmp_path)
    accepted, possible = (text for text in metrics["cautions"] if "gives away" in text)
    assert accepted.startswith("Accepted by the analyst: The static covariate 'went'")
    assert possible.startswith("Possible leak: The static covariate 'bill'")
    assert accepted in page.text


def test_outcomes_in_time_get_their_own_sections(timed_results, tmp_path):
    metrics, page = write(timed_results, tmp_path, false_alarms_per_day=1, silence="5h")
    cohort, warning = timed_results.cohort, metrics["early_warning"]
    event = cohort.kinds[0]
    cases = timed_results.trajectory.sel(event=event, horizon=6), cohort
    auroc = evaluation.horizon_scores(*cases, resamples=0).loc["auroc", "estimate"]
    assert warning["auroc"]["estimate"] == warning["by_horizon"][1]["auroc"]["estimate"] == pytest.approx(auroc)
    assert [(row["event"], row["horizon"]) for row in warning["by_horizon"]] == [
        (kind, hours) for kind in cohort.kinds for hours in (3, 6)
    ]
    assert [row["time"] for row in warning["by_hour"]] == [[0, 3], [3, 6], [6, 12], [12, 18]]
    assert warning["alarms"]["threshold"] == evaluation.alarm_threshold(*cases, 1, "5h")
    assert 0.5 < warning["alarms"]["false_alarms_per_day"]["estimate"] <= 1
    assert (metrics["risk"], metrics["trajectories"], metrics["predicts_risk"]) == (None, None, True)
    assert metrics["cohort"]["onsets"]["censored"] == cohort.onsets["event"].isna().sum()
    assert {"Calibration", "Event curves", "AUROC by hour", "Alarm curve", "Stay 1"} <= set(page.pictures)
    for statement in [f"{auroc:.3f} (", "chosen on these same stays", f"{event}: {(cohort.strata == 1).sum()};"]:
        assert statement in page.text
    assert not any(text in page.text for text in ["labelled", "only imputes", "give the outcome away", " nan"])
    assert "b" not in {tag for tag, _ in page.tags}


def test_a_given_threshold_and_stays_that_were_trained_on(timed_results, tmp_path):
    trajectory = timed_results.trajectory.sel(event="乳酸", horizon=3)
    trajectory["risk"].attrs["seen"] = [str(stay) for stay in range(400)]
    marked = replace(timed_results, trajectory=trajectory, examples=None, seen=400)
    metrics, page = write(marked, tmp_path, threshold=0.085)
    rest = timed_results.cohort.select(range(400, 600))
    expected = evaluation.alarm_scores(trajectory, rest, 0.085, resamples=0)
    assert metrics["early_warning"]["alarms"]["precision"]["estimate"] == expected.loc["precision", "estimate"]
    assert "silence is longer than the horizon" in page.text
    assert "chosen on these" not in page.text
    assert "left out of the scores" in page.text


def test_timed_results_that_support_less(timed_results, make_timed, tmp_path):
    bare = replace(timed_results, examples=None, trajectory=timed_results.trajectory.isel(event=0, horizon=0))
    none = {timed_results.cohort.kinds[0]: np.full(30, np.nan)}
    for change, statement in [
        ({"cohort": replace(bare.cohort, onsets=None)}, "no onsets"),
        ({"cohort": make_timed(none, np.full(30, 3.0))}, "Hardly any stay"),
        ({"cohort": make_timed(none, np.full(30, 9.0))}, "Only 0 onsets"),
        ({"trajectory": bare.trajectory * 0 + 0.1}, "No threshold keeps"),
    ]:
        metrics, page = write(replace(bare, **change), tmp_path)
        assert statement in page.text
        assert not (metrics["early_warning"] or {}).get("alarms")


def test_options_that_cannot_apply_are_refused(results, timed_results, tmp_path):
    with pytest.raises(SettingError, match="silence= is for outcomes in time"):
        evaluation.report(results, tmp_path, silence="2h")
    with pytest.raises(SettingError, match="not both"):
        evaluation.report(timed_results, tmp_path, threshold=0.1, false_alarms_per_day=1)
    with pytest.raises(SettingError, match=r"are for \[3.0, 6.0\]"):
        evaluation.report(timed_results, tmp_path, horizon="5h")
