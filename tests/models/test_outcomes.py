import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit
from torch.nn import functional as F
from torch.testing import assert_close

from pyro_ehr.outcomes import Binary


@pytest.mark.parametrize("risk", [0.002, 0.14, 0.5, 0.97])
@pytest.mark.parametrize("weight", [1.0, 6.0])
@pytest.mark.parametrize("exponent", [0.0, 0.5, 2.0, 5.0])
def test_the_score_that_minimises_the_loss_maps_back_to_the_true_risk(exponent, weight, risk):
    loss = Binary(exponent, weight)

    def expected_loss(score):
        by_label = loss.log_factor(torch.tensor(score, dtype=torch.float64), torch.tensor([1.0, 0.0]).double())
        return -(risk * by_label[0] + (1 - risk) * by_label[1]).item()

    best = minimize_scalar(expected_loss, bounds=(-10, 10), options={"xatol": 1e-7}).x
    assert expit(loss.log_odds(torch.tensor(best)).item()) == pytest.approx(risk, rel=1e-4)
    assert loss.score(torch.tensor(risk).double().logit()).item() == pytest.approx(best, abs=1e-4)


def test_it_is_weighted_cross_entropy_times_the_focal_weight():
    score, label = 3 * torch.randn(50), torch.rand(50).round()
    entropy = F.binary_cross_entropy_with_logits(score, label, pos_weight=torch.tensor(4.0), reduction="none")
    assert_close(Binary(2.0, 4.0).log_factor(score, label), -entropy * (label - score.sigmoid()) ** 2)


@pytest.mark.parametrize("exponent", [0.0, 0.5, 5.0])
def test_extreme_scores_stay_finite_and_in_order(exponent):
    loss, score = Binary(exponent), torch.linspace(-200, 200, 401, requires_grad=True)
    assert torch.autograd.grad(loss.log_factor(score, torch.ones(())).sum(), score)[0].isfinite().all()
    assert (loss.log_odds(score).diff() >= 0).all()
