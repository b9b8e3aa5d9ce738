import numpy as np
import pytest
from scipy.special import logit

from pyro_ehr import datasets
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.inference import Posterior, fit
from pyro_ehr.models import MGPMS, VRNN


@pytest.mark.parametrize(("model_class", "guide_class"), [(VRNN, VRNNGuide), (MGPMS, MGPMSGuide)])
def test_it_learns_the_simulators_risk(model_class, guide_class):
    train, test = datasets.simulate(600, hours=10, seed=0), datasets.simulate(300, hours=10, seed=1)
    model = model_class.from_cohort(train, emission="gaussian")
    posterior = fit(model, guide_class(model), train, epochs=5, batch_size=32, device="cpu", progress=False)

    def agreement():
        return np.corrcoef(logit([posterior.predict(test).risk, test.truth.risk]))[0, 1]

    assert agreement() > 0.75
    assert posterior.predict(test).risk.values.mean() == pytest.approx(test.truth.risk.values.mean(), abs=0.06)
    # The networks must have learned it too, and not only the regression beside them.
    model.additive = None
    posterior = Posterior(model, posterior.guide)
    assert agreement() > 0.7
