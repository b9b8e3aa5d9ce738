"""A hierarchical site effect, written as an `offset`, is recovered from 400 stays by `fit` and by stock `SVI`."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy.special import expit

from pyro_ehr import datasets
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import fit
from pyro_ehr.models import MGPMS

EFFECTS = np.array([-2.0, -1.0, 1.0, 2.0])


class WithSites(MGPMS):
    def offset(self, batch):
        spread = pyro.sample("spread", dist.HalfNormal(batch.values.new_tensor(2.0)))
        effect = pyro.sample("effect", dist.Normal(batch.values.new_zeros(4), spread[..., None]).to_event(1))
        return effect[..., [(stay or 0) % 4 for stay in batch.ids], None]


@pytest.fixture(scope="module")
def train():
    """The site alone sets the risk, and each has exactly its expected events. Free draws would move it by 0.3."""
    cohort, rng = datasets.simulate(400, hours=4), np.random.default_rng(0)
    labels = np.zeros(400, bool)
    for site, effect in enumerate(EFFECTS):
        labels[site::4] = rng.permutation(100) < round(100 * expit(effect))
    return cohort.with_labels(labels)


def by_fit(model, guide, train):
    fit(model, guide, train, device="cpu", progress=False)


def by_svi(model, guide, train):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(75):
        for batch in model.batches(train, batch_size=100):
            svi.step(batch)


@pytest.mark.parametrize("training", [by_fit, by_svi])
def test_they_are_recovered(training, train):
    model = WithSites.from_cohort(train, emission="gaussian")
    added, stock = AutoNormal(pyro.poutine.block(model, expose=["spread", "effect"])), MGPMSGuide(model)

    def guide(batch):
        added(batch)
        stock(batch)

    training(model, guide, train)
    assert added.median()["effect"].numpy() == pytest.approx(EFFECTS, abs=0.4)
