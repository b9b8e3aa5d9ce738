"""Training, results and the monitor run the same statements, under whatever defaults torch has."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.poutine.messenger import Messenger

from pyro_ehr.inference import Posterior, load
from pyro_ehr.inference.pair import Pair
from pyro_ehr.inference.record import ONLY_STAY, Record

from .tiny import DEFAULTS, TEST, TRAIN, build, quick_fit

FEW = TRAIN.select(TRAIN.stays[:12]).until("4h")


class Latents(Messenger):
    """The names of the sites that are drawn, and of the one that holds the measurements."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def _pyro_sample(self, site):
        if not site["is_observed"] or site["name"] in ("x", "measurements"):
            self.names.add(site["name"])


def test_the_sites_have_the_same_names_everywhere(kind):
    model, guide = build(kind, FEW)
    story, posterior = type(model).story, Posterior(model, guide)

    def names(call):
        seen = Latents()
        with mock.patch.object(type(model), "story", lambda *arguments: seen(story)(*arguments)):
            call()
        return seen.names

    expected = {"weights", "measurements", *["paths"] * (kind == "mgp-paper")}
    if "vrnn" in kind:
        expected = {"weights", "x", "z_0", "z_1", "z_2", "z_3"}
    expected |= {"effects"} if kind in DEFAULTS else set()
    svi = SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO())
    assert names(lambda: svi.step(next(model.batches(FEW)))) == expected
    assert names(lambda: quick_fit(model, guide, FEW, epochs=1)) == expected
    assert names(lambda: posterior.predict(FEW)) == names(lambda: posterior.trajectory(FEW)) == expected
    assert names(lambda: posterior.monitor().update(4, {"HR": 90})) == expected


@pytest.mark.parametrize("kind", ["vrnn", "vrnn-paper", "mgp"])
def test_a_stay_in_pieces_equals_the_whole(posterior):
    pair, rng = Pair(posterior.model, posterior.guide), np.random.default_rng(0)
    record = Record(pair.core, {"Age": 70})
    for step in (0, 1, 3, 4, 8, 9):
        measured = {"HR": rng.normal(100, 20)} | ({"Lactate": rng.uniform(1, 5)} if step % 3 else {})
        record.steps[step] = record.amended(step + 0.5, measured, TRAIN.treatments.names[: step % 2])

    def run(start, steps, state):
        batch = pair.asking(record.grid(start, steps).batch(ONLY_STAY), "trajectory")
        sites, state = pair.run(replace(batch, start=start, state=state), 2)
        return sites["log_odds"], state

    whole, state = run(0, 11, None)[0], None
    for start, steps in [(0, 2), (2, 1), (3, 5), (8, 3)]:
        # Twice from one state, which must be left as it was.
        for found, after in [run(start, steps, state), run(start, steps, state)]:
            torch.testing.assert_close(found, whole[..., start : start + steps], atol=1e-4, rtol=0)
            state = after


@pytest.fixture
def double_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_double_precision_by_default(kind, double_by_default, tmp_path):
    model, guide = build(kind, TRAIN)
    assert np.isfinite(SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).step(next(model.batches(FEW))))
    posterior = quick_fit(model, guide, FEW, epochs=1, validation=0.25)
    assert {parameter.dtype for parameter in [*model.parameters(), *guide.parameters()]} == {torch.float64}
    assert np.isfinite(posterior.assess(TEST, examples=TEST.stays[0], draws=2).risk["risk"]).all()
    assert posterior.forecast(FEW, draws=2)["sample"].notnull().any()
    assert np.isfinite(posterior.monitor().update(2, {"HR": 90})).all()
    posterior.save(tmp_path / "model")
    assert load(tmp_path / "model").predict(TEST).identical(posterior.predict(TEST))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_model_on_the_host_makes_no_tensor_on_the_default_device(kind, tmp_path):
    """`meta` holds no numbers, so any tensor that forgets its device is an error here."""
    model, guide = build(kind, FEW)
    posterior = quick_fit(model, guide, FEW, epochs=1)
    with torch.device("meta"):
        posterior.save(tmp_path / "model")
        loaded = load(tmp_path / "model")
        found = loaded.assess(FEW, examples=FEW.stays[0], draws=2).risk
        loaded.forecast(FEW, draws=2)
        loaded.monitor().update(2, {"HR": 90})
        assert len(next(loaded.model.batches(FEW)).targets)
    assert found.identical(posterior.predict(FEW))


def test_a_hand_written_guides_parameter_follows_the_model():
    model = build("mgp", FEW)[0].double()

    def guide(batch):
        mean = pyro.param("mean", torch.zeros(model.weight_shape))
        scale = pyro.param("scale", torch.tensor(0.1), dist.constraints.positive)
        model.sample_weights(dist.Normal(mean, scale).to_event(2))

    with pyro.get_param_store().scope():
        assert np.isfinite(quick_fit(model, guide, FEW, epochs=1).predict(FEW)["risk"]).all()
        assert pyro.param("mean").dtype == pyro.param("scale").dtype == torch.float64
        assert pyro.param("mean").any()
        assert 0 < abs(pyro.param("scale") - 0.1) < 0.05
