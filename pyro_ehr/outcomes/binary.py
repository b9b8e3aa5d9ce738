"""One yes-or-no label for each stay."""

import math
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Binary:
    """Focal loss (VRNN eqs. 25-26) with a weight on the positive class (MGP-MS). The defaults give cross-entropy."""

    exponent: float = 0.0
    positive_weight: float = 1.0

    def log_factor(self, score: Tensor, label: Tensor) -> Tensor:
        """Minus the loss: weight * (1 - p)^exponent * log p, with p the probability given to the true label."""
        signed = score * (2 * label - 1)
        factor = F.logsigmoid(signed) * (1 + (self.positive_weight - 1) * label)
        return factor * (self.exponent * F.logsigmoid(-signed)).exp() if self.exponent else factor

    def log_odds(self, score: Tensor) -> Tensor:
        """The true log odds for which `score` minimises the loss (Charoenphakdee et al., 2021)."""
        if self.exponent:
            score = score.clamp(-30, 30)
            score = (1 + self.exponent) * score - self._correction(score) + self._correction(-score)
        return score - math.log(self.positive_weight)

    def score(self, log_odds: Tensor) -> Tensor:
        """The inverse of `log_odds`. That is nearly a line, so each round gains about a digit."""
        score = torch.zeros_like(log_odds)
        for _ in range(8 if self.exponent else 1):
            score = score + (log_odds - self.log_odds(score)) / (1 + self.exponent)
        return score

    def replicate(self, log_odds: Tensor) -> Tensor:
        """The site "outcome", drawn, from `log_odds` [..., stay]."""
        return pyro.sample("outcome", dist.Bernoulli(logits=log_odds))

    def _correction(self, score: Tensor) -> Tensor:
        return torch.log1p(self.exponent * score.exp() * F.softplus(-score))
