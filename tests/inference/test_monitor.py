"""The monitor against the batch code."""

import json
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

from pyro_ehr.errors import DataError, LimitError, ModelFileError, SettingError
from pyro_ehr.inference import Posterior
from pyro_ehr.inference.monitor import KEPT_STEPS

from .tiny import BAND, DEFAULTS, TRAIN, build, edited, fitted, measurement, quick_fit, simulated, treatments_of


def busy_stay():
    """Treatments, several values of a feature within a step and on a step's edge, and steps with nothing."""
    stay = simulated(8, seed=6).select("icu-6-0")
    repeats = [(0, 70), (0.9, 120), (5.2, 130), (5.6, 150), (6, 145)]
    added = [measurement("icu-6-0", time, "HR", value) for time, value in repeats]
    given = {"stay": "icu-6-0", "time": [1.5, 1.7, 4, 12.2], "treatment": np.array(stay.treatments.names)[[0, 0, 1, 0]]}
    return edited(stay, pd.concat([stay.to_frame(), *added]), treatments=pd.DataFrame(given), lengths=[16])


STAY = busy_stay()
STATIC = STAY.static.iloc[0]


def updates(stay):
    """(time, measurements, treatments) in order."""
    frame, given = stay.to_frame(), treatments_of(stay)
    return [
        (
            time,
            frame[frame["time"] == time].set_index("feature")["value"].to_dict(),
            list(given["treatment"][given["time"] == time]),
        )
        for time in sorted({*frame["time"], *given["time"]})
    ]


def replayed(posterior, stay):
    monitor = posterior.monitor(STATIC)
    for update in updates(stay):
        monitor.update(*update)
    return monitor


def assert_matches(found, trajectory, step=-1):
    np.testing.assert_allclose(found[1:], trajectory[BAND].isel(stay=0, time=step).to_dataarray(), atol=1e-4, rtol=0)


def assert_follows_the_trajectory(posterior, stay):
    trajectory = posterior.trajectory(stay, interval=0.8)
    monitor, waiting = posterior.monitor(STATIC, interval=0.8), updates(stay)
    for step, end in enumerate(trajectory["time"].to_numpy()):
        while waiting and waiting[0][0] <= end:
            monitor.update(*waiting.pop(0))
        assert_matches(monitor.update(end), trajectory, step)
    assert np.ptp(trajectory["risk"].to_numpy()) > 2e-4


def test_it_follows_the_trajectory(posterior):
    assert_follows_the_trajectory(posterior, STAY)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("vrnn", {"step": "40min"}),
        ("vrnn", {"step": "3h", "directions": 2, "own_times": True}),
        ("mgp", {"step": "20min"}),
        ("mgp", {"step": "3h", "own_times": True}),
        ("mgp", {"own_times": True, "kernel": "matern52+ou"}),
        ("mgp", {"step": "2h", "summaries": False}),
        ("mgp", {"step": "4h", "head": "gru", "draws": 2}),
    ],
    ids=str,
)
def test_it_follows_the_trajectory_with_other_settings(kind, changes):
    few = TRAIN.select(TRAIN.stays[:12])
    assert_follows_the_trajectory(quick_fit(*build(kind, few, **changes), few, epochs=1), STAY)


def test_it_follows_the_trajectory_in_double_precision():
    model, guide = build("mgp", TRAIN)
    assert_follows_the_trajectory(Posterior(model.double(), guide.double()), STAY)


def test_within_a_step_it_gives_the_risk_of_what_is_known_so_far(posterior):
    known = STAY.until(6.4)
    found = replayed(posterior, known).update(6.4)
    assert found.time == 6.4
    assert_matches(found, posterior.trajectory(known))


def test_the_order_of_arrival_does_not_matter(posterior):
    stay = STAY.until("8h")
    monitor, waiting = posterior.monitor(STATIC), updates(stay)
    for position in np.random.default_rng(0).permutation(len(waiting)):
        monitor.update(*waiting[position])
    assert_matches(monitor.update(8), posterior.trajectory(stay))


def test_a_result_may_be_corrected_or_withdrawn(posterior):
    stay = STAY.until("8h")
    monitor, drug = replayed(posterior, stay), stay.treatments.names[0]
    original = monitor.update(8)
    monitor.update(0, {"Lactate": 0.5})
    corrected = monitor.update(0, {"Lactate": 6, drug: 1})
    given = pd.DataFrame({"stay": stay.stays, "time": 0.0, "treatment": drug})
    amended = edited(
        stay,
        pd.concat([stay.to_frame(), measurement(stay.stays[0], 0, "Lactate", 6)]),
        treatments=pd.concat([treatments_of(stay), given]),
    )
    assert corrected.time == 8
    assert corrected != pytest.approx(original, abs=1e-5)
    assert_matches(corrected, posterior.trajectory(amended))
    assert monitor.update(0, {"Lactate": None}, {drug: 0}) == pytest.approx(original, abs=1e-6)


@cache
def long_stay():
    """A gap of more steps than the monitor keeps."""
    frame = STAY.to_frame()
    return edited(STAY, frame.assign(time=frame["time"] + (frame["time"] > 6) * KEPT_STEPS), lengths=[KEPT_STEPS + 16])


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_long_gap_and_results_later_than_the_kept_steps(posterior):
    stay = long_stay()
    monitor = replayed(posterior, stay)
    assert_matches(monitor.update(stay.lengths.iloc[0]), posterior.trajectory(stay))
    for time in (80.5, 2.5):
        stay = edited(stay, pd.concat([stay.to_frame(), measurement(stay.stays[0], time, "Lactate", time / 10 + 4)]))
        assert_matches(monitor.update(time, {"Lactate": time / 10 + 4}), posterior.trajectory(stay))
    assert len(monitor._states) <= KEPT_STEPS + 2


@pytest.mark.parametrize("kind", DEFAULTS)
def test_an_update_runs_only_the_steps_that_it_changes(posterior):
    monitor, story = posterior.monitor(), type(posterior.model).story
    monitor.update(10)
    with mock.patch.object(type(posterior.model), "story", autospec=True, side_effect=story) as spy:
        for time in (10.5, 11, 12, 9.5):
            monitor.update(time, {"HR": 100})
    batches = [call.args[1] for call in spy.call_args_list]
    assert [(batch.start, batch.steps) for batch in batches] == [(10, 1), (10, 1), (11, 1), (9, 2), (11, 1)]


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_changed_model_takes_effect(kind):
    model, guide = build(kind, TRAIN)
    stay = STAY.until("4h")
    plain = Posterior(model, guide).trajectory(stay)
    weights = torch.full(model.weight_shape, 0.3)
    conditioned = Posterior(pyro.condition(model, {"weights": weights}), guide)
    assert abs(conditioned.trajectory(stay)["risk"] - plain["risk"]).max() > 1e-3
    assert_matches(replayed(conditioned, stay).update(4), conditioned.trajectory(stay))
    monitor = replayed(Posterior(model, guide), stay)
    with pyro.condition(data={"weights": weights}):
        inside = monitor.update(4)
    assert_matches(inside, conditioned.trajectory(stay))
    assert_matches(monitor.update(4), plain)


def test_its_estimates_are_the_imputation_of_the_current_step(posterior):
    stay = STAY.until(7.5)
    monitor = replayed(posterior, stay)
    monitor.update(7.5)
    expected = posterior.impute(stay).isel(stay=0, time=-1, drop=True).to_dataframe()
    pd.testing.assert_frame_equal(monitor.estimates(), expected, rtol=1e-5)


def test_a_restored_monitor_goes_on_as_the_saved_one(posterior, tmp_path):
    monitor = posterior.monitor({"Age": np.float32(71), "Admission": None}, interval=0.5)
    for update in updates(STAY.until("6h")):
        monitor.update(*update)
    monitor.update(7, treatments=STAY.treatments.names[0])
    monitor.save(tmp_path / "bed.json")
    restored = posterior.restore_monitor(tmp_path / "bed.json")
    for update in [(3, {"HR": 140}), (9, {"pH": 7.1})]:
        assert restored.update(*update) == pytest.approx(monitor.update(*update), abs=1e-6)


def test_a_damaged_or_newer_monitor_file_is_refused(tmp_path, full_disk):
    posterior, path = fitted("mgp"), tmp_path / "bed.json"
    monitor = replayed(posterior, STAY.until("2h"))
    monitor.save(path)
    text = path.read_text()
    with full_disk():
        monitor.save(path)
    assert path.read_text() == text
    for content, cause in [
        (text[:-9], "cut off"),
        ("[]", "not a saved monitor"),
        (json.dumps(json.loads(text) | {"record": [[1]]}), "not a saved monitor"),
        ('{"format": 99}', "upgrade"),
    ]:
        path.write_text(content)
        with pytest.raises(ModelFileError, match=cause):
            posterior.restore_monitor(path)


def test_a_failed_update_names_its_cause_and_changes_nothing(posterior, kind):
    monitor, drug = posterior.monitor(), STAY.treatments.names[0]
    before = monitor.update("2h", {"HR": 90})
    failures = [
        ((3, {"HR": 150, "Pulse": 1}), DataError, r"unknown features \['Pulse'\]"),
        ((3, {"HR": 150}, ["Leeches"]), DataError, "unknown treatments"),
        ((1, {"HR": 150, "pH": "high"}), DataError, "'pH' is 'high'"),
        ((3, {"HR": np.inf}), DataError, "infinite"),
        ((3, {drug: 0.3}), DataError, "must be 1"),
        ((3, [150]), DataError, "must map names to values"),
        ((-1, {"HR": 150}), SettingError, "time=-1"),
        ((1e30, {"HR": 150}), LimitError, "past the limit"),
    ]
    if kind == "mgp-paper":
        failures.append(((100, {"HR": 150}), LimitError, "triangular read-out"))
    for arguments, error, cause in failures:
        with pytest.raises(error, match=cause):
            monitor.update(*arguments)
    story = mock.patch.object(type(posterior.model), "story", side_effect=KeyboardInterrupt)
    with story, pytest.raises(KeyboardInterrupt):
        monitor.update(1, {"HR": 150})
    assert monitor.update(0) == pytest.approx(before, abs=1e-6)


def test_bad_static_covariates_are_refused():
    for static, cause in [({"Ward": 1}, "unknown static"), ({"Age": "old"}, "numbers"), ({"Age": np.inf}, "infinite")]:
        with pytest.raises(DataError, match=cause):
            fitted("mgp").monitor(static)
