"""What each plot draws, read back from its axes."""

import warnings
from io import BytesIO

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.special import expit, logit
from scipy.stats import binom, norm
from sklearn.metrics import precision_recall_curve, roc_curve

from pyro_ehr import Cohort, evaluation
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.plots.style import literal

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def ax():
    return Figure().subplots()


def line(ax, label):
    return next(drawn for drawn in ax.lines if drawn.get_label().startswith(label)).get_xydata().T


def test_without_axes_a_plot_makes_a_figure_that_a_notebook_shows(calibrated):
    ax = evaluation.plot_roc(*calibrated)
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


@pytest.mark.parametrize("decimals", [1, 15])
def test_the_curves_are_scikit_learns_with_and_without_ties(calibrated, decimals):
    risk, cohort = calibrated[0].round(decimals), calibrated[1]
    left, right = Figure().subplots(1, 2)
    expected = roc_curve(cohort.labels, risk, drop_intermediate=False)[:2]
    np.testing.assert_allclose(line(evaluation.plot_roc(risk, cohort, ax=left), "Model"), expected)
    precision, sensitivity, _ = precision_recall_curve(cohort.labels, risk)
    drawn = line(evaluation.plot_precision_recall(risk, cohort, ax=right), "Model")
    np.testing.assert_allclose(drawn, [sensitivity[::-1], precision[::-1]])
    assert right.lines[0].get_drawstyle() == "steps-pre"


@pytest.mark.parametrize("cells", [3, 2000])
def test_the_range_of_chance_of_a_pit_bar_is_binomial(normal_checks, ax, cells):
    band = evaluation.plot_pit(normal_checks(cells), ax=ax).patches[-1].get_bbox()
    assert band.intervaly * cells / 20 == pytest.approx(binom.interval(0.95, cells, 1 / 20))


def test_two_models_share_a_reliability_diagram(calibrated, ax):
    risk, cohort = calibrated
    evaluation.plot_reliability(risk, cohort, label="True", ax=ax)
    evaluation.plot_reliability(risk / 2, cohort, label="Halved", color="black", ax=ax)
    (risks, rates), (halved, _) = (bars.lines[0].get_data() for bars in ax.containers)
    assert list(rates) == pytest.approx(list(risks), abs=0.07)
    assert list(halved) == pytest.approx(list(risks / 2))
    assert sorted(text.get_text() for text in ax.get_legend().texts) == ["Halved", "Perfect calibration", "True"]


def test_a_legend_keeps_the_models_together(calibrated, ax):
    risk, cohort = calibrated
    evaluation.plot_roc(risk, cohort, label="First", ax=ax)
    evaluation.plot_roc(1 - risk, cohort, label="Second", ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["First", "Second", "Guessing"]


def test_scores_by_hour_show_their_stays_and_events(results, ax):
    table = evaluation.risk_scores_by_hour(results.trajectory, results.cohort, [6, 24], resamples=0)
    evaluation.plot_scores_by_hour(table, "brier", ax=ax)
    assert list(line(ax, "Model")[1]) == list(table.xs("brier", level="score")["estimate"])
    last = results.cohort.labels[results.cohort.lengths == 24]
    counts = {tick.get_position()[0]: tick.get_text() for tick in ax.child_axes[0].get_xticklabels()}
    assert counts[24] == f"{len(last)}\n{last.sum():.0f}"


def test_each_subgroup_has_its_row(calibrated, ax):
    table = evaluation.risk_scores_by_subgroup(*calibrated, "Unit", resamples=0)
    evaluation.plot_scores_by_subgroup(table, ax=ax)
    drawn = dict(zip([tick.get_text() for tick in ax.get_yticklabels()], ax.lines[0].get_xdata(), strict=True))
    assert drawn == table.xs("auroc", level="score")["estimate"].to_dict()


def test_mean_trajectories_part_by_outcome_and_hide_small_groups(results, ax):
    labels = results.cohort.labels
    evaluation.plot_mean_trajectory(results.trajectory, results.cohort.with_labels(labels.iloc[1:]), ax=ax)
    events = results.trajectory["risk"].sel(stay=labels.index[1:][labels.iloc[1:] == 1])
    np.testing.assert_allclose(line(ax, "Event")[1], events.mean("stay"))
    assert len(ax.lines) == 2


def test_overconfidence_draws_a_u_and_a_sagging_curve(normal_checks):
    checks, axes = normal_checks(stated=0.5), Figure().subplots(3)
    bars = evaluation.plot_pit(checks, feature="x", ax=axes[0]).containers[0].datavalues
    assert min(bars[0], bars[-1]) > 4 * bars[10]
    stated, held = line(evaluation.plot_coverage(checks, ax=axes[1]), "Model")
    assert (held < stated).all()
    stated, error = line(evaluation.plot_error_against_uncertainty(checks, ax=axes[2]), "Median error")
    assert [np.median(stated), np.median(error)] == pytest.approx([0.5, 0.6745], abs=0.04)


def test_completeness_counts_each_hour_once_and_only_within_the_stay(ax):
    values = np.full((2, 8, 3), np.nan)
    values[0, :3, 0] = values[:, 0, 1] = 1
    cohort = Cohort.from_arrays(values, ["a", "b", "never"], step="30min", lengths=[4, 1])
    assert evaluation.completeness(cohort).to_numpy().tolist() == [[3, 0.5, 0.4], [2, 1, 0.4], [0, 0, 0]]
    assert list(evaluation.plot_completeness(cohort, ax=ax).containers[0].datavalues) == [0.5, 1, 0]


def test_one_stay_shows_its_own_measurements_truths_and_risk(results):
    axes = evaluation.plot_stay(
        results.examples, 0, trajectory=results.trajectory, checks=results.checks, features=["<b>"], figure=Figure()
    )
    series = results.examples.sel(stay=0, feature="<b>")
    hidden = results.checks["observed_data"]["measurement"]
    hidden = hidden[(hidden["stay"] == 0) & (hidden["feature"] == "<b>")]
    assert hidden.size
    np.testing.assert_allclose(line(axes[0], "Measured")[1], series["value"][series["observed"]])
    np.testing.assert_allclose(line(axes[0], "Hidden"), [hidden["time"], hidden])
    np.testing.assert_allclose(line(axes[1], "Risk")[1], results.trajectory["risk"].sel(stay=0))


def test_heat_maps_keep_features_on_their_rows(results):
    top, bottom = Figure().subplots(2)
    evaluation.plot_attention(results.diagnostics, ax=top)
    np.testing.assert_allclose(top.collections[0].get_array(), results.diagnostics["attention"].T)
    evaluation.plot_correlation(results.diagnostics, ax=bottom)
    np.testing.assert_allclose(bottom.images[0].get_array(), results.diagnostics["correlation"])
    assert [tick.get_text() for tick in top.get_yticklabels()][:2] == ["a$b$", "<b>"]


@pytest.fixture
def straight_effect():
    """A slope in the log odds that is Normal(0.1, 0.02) for each unit above 37."""
    values, slopes = np.linspace(34.5, 40.5, 7), norm.ppf((np.arange(2000) + 0.5) / 2000, 0.1, 0.02)
    curve = xr.Dataset({"effect_curve": (("chain", "draw", "point"), np.outer(slopes, values - 37)[None])})
    constants = xr.Dataset({"held": ("point", values), "typical": 37.0, "unit": "°C", "event_rate": 0.2})
    groups = {"posterior": curve, "constant_data": constants}
    return xr.DataTree.from_dict({name: group.expand_dims(curve=["a$b$"]) for name, group in groups.items()})


@pytest.mark.parametrize(("baseline", "at_typical"), [(None, 0.2), (0.05, 0.05)])
def test_an_effect_is_drawn_as_a_risk_in_the_users_units(straight_effect, ax, baseline, at_typical):
    values, risks = line(evaluation.plot_effect(straight_effect, "a$b$", baseline=baseline, ax=ax), "Model")
    np.testing.assert_allclose(risks, expit(logit(at_typical) + 0.1 * (values - 37)))
    band = ax.collections[0].get_paths()[0].vertices
    expected = expit(logit(at_typical) + 3.5 * np.array(norm.interval(0.9, 0.1, 0.02)))
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 40.5, 1]), expected, atol=1e-4)
    assert (ax.get_xlabel(), ax.xaxis.label.get_parse_math()) == ("a$b$ (°C)", False)
    assert ax.get_ylim()[0] == 0 and ax.get_ylim()[1] > expected[1]


def test_an_effect_needs_a_known_name_and_a_possible_baseline(straight_effect):
    with pytest.raises(SettingError, match=r"choose from \['a"):
        evaluation.plot_effect(straight_effect, "Pulse")
    with pytest.raises(SettingError, match="between 0 and 1"):
        evaluation.plot_effect(straight_effect, "a$b$", baseline=20)


def test_history_has_axes_for_each_stage_and_lines_for_each_fold(results):
    folds = results.history.loc[results.history.index.repeat(2)].assign(fold=[1, 2] * 6)
    first, second = evaluation.plot_history(folds, figure=Figure())
    assert [len(first.lines), len(second.lines)] == [2, 4]
    assert list(line(second, "Validation")[1]) == pytest.approx([1.2, 0.6, 0.4])


@pytest.mark.parametrize("name", ["a$b$", r"$\bad{$", "乳酸", "tab\there", "\U0010fffd"])
def test_any_name_is_drawn_as_text_without_a_warning(name, ax):
    evaluation.plot_completeness(Cohort.from_arrays(np.ones((1, 1, 1)), [name]), ax=ax)
    with warnings.catch_warnings(action="error"):
        ax.figure.savefig(BytesIO(), dpi=20)
    assert not ax.get_yticklabels()[0].get_parse_math()


def test_long_names_stay_apart():
    (first, second), _ = literal(["x" * 100 + " (serum)", "x" * 100 + " (urine)"])
    assert first != second
    assert len(first) <= 32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: evaluation.plot_stay(r.examples, "0"), DataError, "no stay '0'"),
        (lambda r: evaluation.plot_stay(r.examples, 0, features=["Nope"]), SettingError, "Nope"),
        (lambda r: evaluation.plot_stay(r.risk, 0), DataError, "imputation"),
        (lambda r: evaluation.plot_roc(r.risk, r.cohort.with_labels([0] * 300)), DataError, "every label is 0"),
        (lambda r: evaluation.plot_effect(r.checks, "HR"), DataError, "additive expert"),
        (lambda r: evaluation.plot_history(r.history.iloc[:0]), DataError, "SVI"),
        (lambda r: evaluation.plot_attention(r.diagnostics[["correlation"]]), DataError, "no attention"),
        (lambda r: evaluation.plot_scores_by_hour(r.history, "accuracy"), SettingError, "auroc"),
    ],
)
def test_bad_input_names_its_cause(results, call, error, message):
    with pytest.raises(error, match=message):
        call(results)


def test_the_plots_of_timed_tables_draw_their_numbers(timed_results):
    cases = timed_results.trajectory.isel(event=0, horizon=1), timed_results.cohort
    first, second, third = Figure().subplots(3)
    curve = evaluation.alarm_curve(*cases, resamples=20)
    expected = curve["estimate"].unstack()[["false_alarms_per_day", "sensitivity"]].T
    np.testing.assert_allclose(line(evaluation.plot_alarm_curve(curve, ax=first), "Model"), expected)
    table = evaluation.horizon_reliability(*cases, resamples=0)
    drawn = evaluation.plot_horizon_reliability(table, ax=second).containers[0].lines[0].get_xydata()
    np.testing.assert_allclose(drawn, table[["risk", "event_rate"]])
    bands = evaluation.horizon_scores_by_hour(*cases, [(0, 6), (6, None)], resamples=0)
    evaluation.plot_scores_by_hour(bands, "observed", ax=third)
    np.testing.assert_allclose(line(third, "Model")[1], bands.xs("observed", level="score")["estimate"])
    assert [text.get_text() for text in third.get_xticklabels()] == ["0\N{EN DASH}6", "over 6"]
    with pytest.raises(DataError, match="event= and horizon="):
        evaluation.plot_alarm_curve(evaluation.alarm_curve(timed_results.trajectory, cases[1], [0.1], resamples=0))


def test_event_curves_lie_over_their_replicates(timed_results, results, ax):
    evaluation.plot_event_curves(timed_results.checks, event="乳酸", ax=ax).figure.savefig(BytesIO())
    observed = timed_results.checks["observed_data"]["event_curve"][1]
    np.testing.assert_allclose(line(ax, "Observed")[1], observed)
    (band,) = ax.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(1.09 * observed.max().item())
    with pytest.raises(DataError, match="event_curve"):
        evaluation.plot_event_curves(results.checks)


def test_one_stays_incidence_starts_from_nothing(timed_results, ax):
    incidence = timed_results.trajectory.sel(time=10, drop=True).rename(horizon="ahead")
    incidence["hour"] = "stay", np.full(600, 10.0)
    ends = timed_results.cohort.onsets["time"]
    evaluation.plot_incidence(incidence, ends.idxmax(), ax=ax).figure.savefig(BytesIO())
    risk = incidence["risk"].sel(stay=ends.idxmax()).isel(event=0).to_numpy()
    np.testing.assert_allclose(line(ax, "Risk of <b>"), [[0, 3, 6], [0, *risk]])
    with pytest.raises(DataError, match="not at risk"):
        evaluation.plot_incidence(incidence, ends.idxmin())


def test_a_timed_stay_has_a_panel_for_each_event_and_its_onset_marked(timed_results, make_timed):
    cohort, trajectory = make_timed({"a$b$": [np.nan, 7.5]}, [24, 24]), timed_results.trajectory
    options = {"trajectory": trajectory, "cohort": cohort, "features": ["a$b$"]}
    axes = evaluation.plot_stay(timed_results.examples, 1, horizon="6h", figure=Figure(), **options)
    axes[0].figure.savefig(BytesIO())
    assert axes[1].get_title("left") == "Risk of <b>a$b$ within 6 h"
    np.testing.assert_allclose(line(axes[2], "Risk")[1], trajectory["risk"].sel(stay=1, horizon=6, event="乳酸"))
    assert [line(ax, "Onset of a$b$")[0, 0] for ax in axes] == [7.5] * 3
    spared = evaluation.plot_stay(timed_results.examples, 0, figure=Figure(), **options)
    assert not any("Onset" in drawn.get_label() for drawn in spared[0].lines)
