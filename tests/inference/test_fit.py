import logging
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pyro
import pytest
import torch

from pyro_ehr.errors import TrainingError
from pyro_ehr.inference import Posterior, load
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.objective import Objective
from pyro_ehr.inference.training import StageRun

from ..models.small import parameters
from .tiny import DEFAULTS, TEST, TRAIN, assert_same_weights, build, quick_fit, weights_of

FEW = TRAIN.select(TRAIN.stays[:16]).until("6h")
both_models = pytest.mark.parametrize("kind", DEFAULTS)


def main_stage_alone(model, monkeypatch, **changes):
    stage = replace(next(stage for stage in model.stages() if stage.main), **changes)
    monkeypatch.setattr(type(model), "stages", lambda self: [stage])


def by_gradient(history):
    return history[history["stage"] != "additive"]


def assert_kept(model, guide, weights):
    """The network's share is set after the last epoch."""
    unshared = {"model.additive.share": None}
    assert_same_weights(weights_of(model, guide) | unshared, weights | unshared)


def script_validation(monkeypatch, model, guide, losses):
    """Give the epochs these validation losses, or raise one. Returns a list of the weights after each."""
    weights, losses = [], iter(losses)

    def validate(run):
        weights.append(weights_of(model, guide))
        loss = next(losses)
        if isinstance(loss, BaseException):
            raise loss
        return loss

    monkeypatch.setattr(StageRun, "_validate", validate)
    return weights


def test_the_history_has_a_row_for_each_epoch_of_each_stage(kind, posterior):
    history = posterior.history
    assert list(history.columns) == ["stage", "epoch", "train_loss", "validation_loss", "seconds"]
    planned = [(stage.name, epoch) for stage in posterior.model.stages() for epoch in (1, 2)]
    if kind in DEFAULTS:
        planned.insert(planned.index(("vrnn" if kind == "vrnn" else "risk", 1)), ("additive", 1))
    assert list(zip(history["stage"], history["epoch"], strict=True)) == planned
    assert np.isfinite(history[["train_loss", "seconds"]]).all(axis=None)
    assert np.isfinite(history["validation_loss"]).equals(history["stage"] != "additive")
    assert posterior.calibrations["risk"] != Calibration()


def test_the_seed_decides_the_result(kind):
    def weights(seed, ambient_seed):
        torch.manual_seed(ambient_seed)
        model, guide = build(kind, FEW)
        quick_fit(model, guide, FEW, seed=seed, epochs=1, validation=0.25)
        return weights_of(model, guide)

    first = weights(0, ambient_seed=0)
    assert_same_weights(weights(0, ambient_seed=1), first)
    assert any(not tensor.equal(first[name]) for name, tensor in weights(1, ambient_seed=0).items())


def test_early_stopping_restores_the_best_weights(kind, monkeypatch):
    model, guide = build(kind, FEW)
    main_stage_alone(model, monkeypatch, patience=2)
    weights = script_validation(monkeypatch, model, guide, [3.0, 1.0, 2.0, 1.5, 0.0])
    posterior = quick_fit(model, guide, FEW, epochs=9, validation=0.25)
    assert list(by_gradient(posterior.history)["validation_loss"]) == [3, 1, 2, 1.5]
    assert_kept(model, guide, weights[1])
    assert not weights[1]["guide.weight_mean"].equal(weights[3]["guide.weight_mean"])


@both_models
def test_the_validation_loss_judges_the_held_out_labels(kind, monkeypatch):
    monkeypatch.setattr("pyro_ehr.inference.fitting.require_unseen", lambda *_: None)

    def losses(validation):
        model, guide = build(kind, FEW)
        main_stage_alone(model, monkeypatch, patience=2)
        posterior = quick_fit(model, guide, FEW, epochs=10, batch_size=4, validation=validation)
        return by_gradient(posterior.history)["validation_loss"]

    # On the training stays learning can only help, and with their labels turned round it can only hurt.
    same, turned = losses(FEW), losses(FEW.with_labels(1 - FEW.labels))
    assert same.iloc[-1] < same.iloc[0]
    assert turned.iloc[-1] > turned.iloc[0]
    assert len(turned) < len(same)


@both_models
def test_ctrl_c_keeps_the_best_weights(kind, monkeypatch):
    model, guide = build(kind, FEW)
    main_stage_alone(model, monkeypatch)
    weights = script_validation(monkeypatch, model, guide, [1.0, 2.0, KeyboardInterrupt()])
    with pytest.warns(UserWarning, match="interrupted"):
        posterior = quick_fit(model, guide, FEW, epochs=9, validation=0.25)
    assert len(by_gradient(posterior.history)) == 2
    assert_kept(model, guide, weights[0])
    assert parameters(model, guide).keys() == parameters(*build(kind, FEW)).keys()


@both_models
def test_ctrl_c_before_there_is_a_model_returns_none(kind, monkeypatch):
    model, guide = build(kind, FEW)
    before = weights_of(model, guide)
    script_validation(monkeypatch, model, guide, [KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        quick_fit(model, guide, FEW)
    # The VRNN's additive expert was finished by then.
    kept = [name for name in before if kind == "mgp" or "additive" not in name]
    assert_same_weights(*([weights[name] for name in kept] for weights in (weights_of(model, guide), before)))


@both_models
@pytest.mark.filterwarnings("ignore:Encountered NaN")
@pytest.mark.parametrize("spoil", [lambda loss: loss + torch.inf, lambda loss: loss + (0 * loss).abs().sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_is_an_error_that_names_the_step(kind, spoil, monkeypatch):
    model, guide = build(kind, FEW)
    main_stage_alone(model, monkeypatch)
    weights, forward = script_validation(monkeypatch, model, guide, [1.0]), Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: spoil(forward(*args)) if weights else forward(*args))
    with pytest.raises(TrainingError, match=r"not finite at step 1 of epoch 2 .* likely cause"):
        quick_fit(model, guide, FEW, validation=0.25)
    assert_same_weights(weights_of(model, guide), weights[0])


def test_a_validation_loss_that_is_not_finite_is_an_error(monkeypatch):
    model, guide = build("mgp", FEW)
    script_validation(monkeypatch, model, guide, [np.nan])
    with pytest.raises(TrainingError, match="validation loss is not finite after epoch 1"):
        quick_fit(model, guide, FEW, validation=0.25)


def test_a_stage_with_nothing_to_train_is_skipped():
    model, guide = build("mgp", FEW, weights={"emission": 0})
    model.gp.requires_grad_(False)
    assert set(quick_fit(model, guide, FEW).history["stage"]) == {"additive", "risk"}
    assert not any(parameter.requires_grad for parameter in model.gp.parameters())


def test_a_validation_loss_that_cannot_change_does_not_stop_the_fit(monkeypatch):
    model, guide = build("vrnn", FEW, weights={"outcome": 0})
    main_stage_alone(model, monkeypatch, patience=1)
    assert len(quick_fit(model, guide, FEW, epochs=3, validation=0.25).history.query("stage == 'vrnn'")) == 3


@pytest.mark.parametrize("additive", [True, False])
def test_a_held_out_share_with_no_event_does_not_recalibrate(additive):
    cohort = FEW.with_labels(np.arange(len(FEW)) == 0)
    posterior = quick_fit(*build("mgp", cohort, members=1, additive=additive), cohort, epochs=1, validation=0.2)
    assert posterior.calibrations["risk"] == Calibration()


def test_the_networks_are_not_trained_on_held_out_stays():
    model, guide = build("mgp", FEW)
    with mock.patch("pyro_ehr.inference.fitting.StageRun", wraps=StageRun) as spy:
        quick_fit(model, guide, FEW, epochs=1, validation=0.25)
    assert {tuple(map(len, call.args[2:4])) for call in spy.call_args_list} == {(12, 4)}


def test_the_progress_bar_shows_each_stage_unless_it_is_off(capsys):
    model, guide = build("mgp", FEW)
    quick_fit(model, guide, FEW, epochs=1)
    assert capsys.readouterr() == ("", "")
    quick_fit(model, guide, FEW, epochs=1, progress=True)
    shown = capsys.readouterr().err
    assert all(f"{stage.name}: 100%" in shown for stage in model.stages())


def global_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "random": random.getstate(),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        "checks": (torch.distributions.Distribution._validate_args, pyro.distributions.is_validation_enabled()),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "pyro": (pyro.settings.get(), pyro.poutine.runtime.am_i_wrapped()),
        "own parameter": (id(pyro.param("own")), pyro.param("own").tolist(), pyro.param("own").grad),
    }


def test_global_state_is_left_as_it_was(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    with pyro.get_param_store().scope():
        pyro.param("own", torch.ones(2))
        before = global_state()
        posterior = quick_fit(*build(kind, FEW), FEW, epochs=1, validation=0.25, checkpoints=tmp_path)
        posterior.assess(FEW, draws=2)
        posterior.forecast(FEW, draws=2)
        posterior.monitor().update(1, {"HR": 90})
        posterior.save(tmp_path / "model.zip")
        load(tmp_path / "model.zip")
        assert global_state() == before


def test_scoring_leaves_the_model_as_it_was_and_ready_to_train(kind):
    model, guide = build(kind, TRAIN)
    model.emission.eval()
    before, modes = weights_of(model, guide), [part.training for part in model.modules()]
    posterior = Posterior(model, guide)
    posterior.monitor().update(1, {"HR": 90})
    posterior.assess(TEST, draws=2)
    assert_same_weights(weights_of(model, guide), before)
    assert [part.training for part in model.modules()] == modes
    assert np.isfinite(quick_fit(model, guide, FEW, epochs=1).history["train_loss"]).all()
