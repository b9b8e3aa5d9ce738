"""New stays, leaks and overlap with training, through `fit`, `Posterior`, the monitor and the scores."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.optim import Adam

from pyro_ehr import datasets, evaluation
from pyro_ehr.data.fingerprints import SEEN
from pyro_ehr.errors import DataError
from pyro_ehr.inference import Posterior, cross_validate

from .tiny import build, edited, quick_fit

WHOLE = datasets.simulate(160, hours=8)
TRAIN, TEST = WHOLE.split(0.4)
MIXED = WHOLE.select([*TRAIN.stays[:20], *TEST.stays])
LONG = datasets.simulate(3, hours=24, seed=1)
LEAKY = replace(TRAIN, static=TRAIN.static.assign(Days=TRAIN.static["Age"] + 100 * TRAIN.labels))
STATIC = {"Age": 70, "Admission": "medical"}


@pytest.fixture(scope="module")
def posterior():
    return quick_fit(*build("mgp", TRAIN, weights={"emission": 0}), TRAIN, epochs=1, validation=0.2)


def test_a_flag_stops_training_until_it_is_accepted_and_then_stands_in_the_report(tmp_path):
    model, guide = build("mgp", LEAKY)
    for train in (lambda: quick_fit(model, guide, LEAKY), lambda: model.batches(LEAKY)):
        with pytest.raises(DataError, match=r"cohort.accept\(\['Days'\]\)"):
            train()
    results = quick_fit(model, guide, LEAKY.accept("Days"), epochs=1).assess(TEST, draws=2)
    assert "Accepted by the analyst: The static covariate 'Days'" in str(
        evaluation.report(results, tmp_path, resamples=0)["cautions"]
    )


def test_risks_stop_at_the_window_and_a_short_stay_keeps_its_hour(posterior):
    cut = posterior.predict(LONG)
    assert cut.identical(posterior.predict(LONG.until(8)))
    assert cut["hour"].values.tolist() == [8] * 3
    assert posterior.trajectory(LONG)["time"].max() == 8
    assert posterior.impute(LONG)["time"].max() == LONG.lengths.max()
    early = posterior.predict(LONG.until(3))
    assert early["hour"].values.tolist() == [3] * 3
    np.testing.assert_allclose(early["risk"], posterior.trajectory(LONG)["risk"].sel(time=3), atol=1e-5)


def test_a_risk_past_the_window_has_a_caution(posterior):
    result = posterior.trajectory(LONG, past_window=True)
    assert result["hour"].values.tolist() == LONG.lengths.tolist()
    assert result["caution"].to_series().str.contains("only up to hour 8").all()
    monitor = posterior.monitor(STATIC)
    inside, outside = monitor.update(1, {"HR": 90}), monitor.update(8.5, {"HR": 91})
    assert (inside.caution, "only up to hour 8" in outside.caution) == ("", True)


def test_a_code_for_no_value_counts_as_none_everywhere(posterior):
    stay = TEST.select(TEST.stays[:1])
    frame = stay.to_frame()
    coded = edited(stay, pd.concat([frame, frame[:1].assign(feature="Temp", value=999.0)]))
    for method in (posterior.predict, posterior.impute):
        assert method(coded).equals(method(stay))
    assert posterior.monitor().update(2, {"Temp": 999}) == posterior.monitor().update(2)


def test_labels_of_another_outcome_are_refused(posterior):
    task = datasets.simulate(20, hours=16, seed=2).landmark("Vasopressor", "8h")
    with pytest.raises(DataError, match="a first Vasopressor"):
        posterior.assess(task)
    assert posterior.predict(task.accept("outcome")).equals(posterior.predict(task.with_labels(None)))


def test_training_stays_are_marked_and_left_out_of_the_scores(posterior, tmp_path):
    risk, seen = posterior.predict(MIXED), [True] * 20 + [False] * len(TEST)
    assert risk["caution"].to_series().str.contains(SEEN).tolist() == posterior.seen(MIXED).tolist() == seen
    assert posterior.seen(TRAIN.select(TRAIN.stays[1:])).all()
    honest = evaluation.risk_scores(posterior.predict(TEST), TEST, resamples=0)
    for form in (risk, risk["risk"]):
        with pytest.warns(UserWarning, match="trained on 20 of"):
            found = evaluation.risk_scores(form, MIXED, resamples=0)
        pd.testing.assert_frame_equal(found, honest.assign(seen=20), atol=1e-4)
    results = posterior.assess(MIXED, draws=2)
    metrics = evaluation.report(results, tmp_path, resamples=0)
    assert (results.seen, results.is_training_cohort, metrics["risk"]["stays"]) == (20, False, len(TEST))
    assert metrics["risk"]["auroc"]["estimate"] == pytest.approx(honest["estimate"]["auroc"])
    assert "among the training stays" in metrics["cautions"][0]
    assert "Wild, left out" in (tmp_path / "report.html").read_text("utf-8")


def test_training_stays_alone_are_scored_and_marked(posterior):
    with pytest.warns(UserWarning, match="flatters"):
        scores = evaluation.risk_scores(posterior.predict(TRAIN), TRAIN, resamples=0)
    assert scores.loc["auroc", ["stays", "seen"]].tolist() == [len(TRAIN)] * 2


def test_training_stays_cannot_validate(posterior):
    with pytest.raises(DataError, match=r"20 of the .* validation stays"):
        posterior.recalibrate(MIXED)
    with pytest.raises(DataError, match=r"20 of the .* validation stays"):
        quick_fit(*build("mgp", TRAIN), TRAIN, validation=MIXED)


def test_a_pickle_holds_no_fingerprint(posterior):
    content = pickle.dumps(posterior)
    assert not any(number.tobytes() in content for number in TRAIN.fingerprints().openings)
    assert not pickle.loads(content).seen(MIXED).any()


def test_stock_svi_knows_the_stays_that_it_stepped_on():
    model, guide = build("mgp", TRAIN)
    svi = SVI(model, guide, Adam({}), TraceMeanField_ELBO())
    for batch in model.batches(TEST):
        svi.evaluate_loss(batch)
    before = Posterior(model, guide)
    for batch in model.batches(TEST):
        svi.step(batch)
    assert (before.seen(MIXED).sum(), Posterior(model, guide).seen(MIXED).sum()) == (20, len(MIXED))


def test_cross_validation_reports_the_stays_as_the_models_saw_them():
    results = cross_validate(lambda part: Posterior(*build("mgp", part.until(6).accept("Days"))), LEAKY, folds=2)
    assert (results.cohort.window, list(results.cohort.accepted), results.seen) == (6, ["Days"], 0)
    assert results.risk["hour"].values.tolist() == LEAKY.lengths.clip(upper=6).tolist()


def test_an_emission_that_was_never_trained_is_not_used(posterior):
    model, guide = build("mgp", TRAIN, emission="gaussian")
    for part, trained in [(model, posterior.model), (guide, posterior.guide)]:
        part.load_state_dict(trained.state_dict(), strict=False)
    np.testing.assert_allclose(posterior.impute(LONG)["value"], Posterior(model, guide).impute(LONG)["value"], 1e-5)


def test_the_monitor_refuses_other_units_and_counts_a_true_extreme(posterior):
    monitor = posterior.monitor(STATIC)
    usual = monitor.update(2, {"Lactate": 1.5})
    with pytest.raises(DataError, match=r"accept=\['Temp'\]"):
        monitor.update(3, {"Temp": 98.6})
    assert monitor.time == 2
    assert monitor.update(2, {"Lactate": 27}).risk != usual.risk
    assert "'Temp' is far outside" in posterior.monitor(accept="Temp").update(2, {"Temp": 98.6}).caution
    named = Posterior(*build("mgp", replace(TRAIN, units={"Lactate": "mmol/L"})))
    with pytest.raises(DataError, match="'mg/dL'"):
        named.monitor(units={"Lactate": "mg/dL"})


def test_the_monitors_caution_is_that_of_predict(posterior):
    static = {"Age": 70, "Admission": "MEDICAL"}
    monitor, plain = posterior.monitor(static), posterior.monitor(STATIC)
    assert monitor.update(1, {"HR": 90}) == plain.update(1, {"HR": 90})
    time, *_ = result = monitor.update(8)
    frame = pd.DataFrame({"stay": [0], "time": 1.0, "feature": "HR", "value": 90.0})
    stay = WHOLE.from_frame(frame, lengths=[time], static=pd.DataFrame([static]))
    assert "nothing was measured" in result.caution
    assert result.caution == pickle.loads(pickle.dumps(result)).caution == posterior.predict(stay)["caution"].item()


def test_a_started_treatment_runs_until_it_is_stopped(posterior, tmp_path):
    running, repeated = posterior.monitor(STATIC), posterior.monitor(STATIC)
    running.start(1.5, "Vasopressor")
    for hour in (2, 3, 4, 5):
        repeated.update(hour, treatments="Vasopressor")
    assert running.update(5) == pytest.approx(repeated.update(5), abs=1e-6)
    running.save(tmp_path / "bed.json")
    assert json.loads((tmp_path / "bed.json").read_text())["format"] == 2
    for monitor in (running, posterior.restore_monitor(tmp_path / "bed.json")):
        assert monitor.update(8) != pytest.approx(repeated.update(8), abs=1e-6)
        assert monitor.stop(4.2, "Vasopressor") == pytest.approx(repeated.update(8), abs=1e-6)


def test_a_mistyped_time_is_taken_back(posterior):
    monitor = posterior.monitor(STATIC)
    before = monitor.update(2, {"HR": 120})
    monitor.update(200, {"HR": 90})
    assert monitor.update(200, {"HR": None}) == pytest.approx(before, abs=1e-6)
    monitor.update(30)
    assert monitor.retract(30) == pytest.approx(before, abs=1e-6)
    with pytest.raises(DataError, match="nothing was entered at hour 30"):
        monitor.retract(30)
