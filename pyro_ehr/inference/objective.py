"""The loss that `fit` minimises: Pyro's ELBO over the terms that a batch asks for."""

from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.inference.pair import Pair
from pyro_ehr.inference.runtime import unchecked


class _WithoutIdleSites(Trace_ELBO):
    """A hand-written guide knows nothing of stages, and may draw latents that the model skips in this one."""

    def _get_trace(self, *args: Any) -> Any:
        model_trace, guide_trace = super()._get_trace(*args)
        for name in guide_trace.stochastic_nodes:
            if name not in model_trace and not guide_trace.nodes[name]["infer"].get("is_auxiliary"):
                guide_trace.remove_node(name)
        return model_trace, guide_trace


class Objective(nn.Module):
    """A module that returns the loss, as DistributedDataParallel needs. The loss is per training stay."""

    def __init__(self, pair: Pair, store_parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self.pair, self.parts, self.is_stock = pair, pair.modules, pair.is_stock()
        # Analytic KL terms are right only for a guide that is known to keep the model's order.
        self.elbo = TraceMeanField_ELBO() if self.is_stock else _WithoutIdleSites()
        for position, tensor in enumerate(store_parameters.values()):
            self._parameters[f"store_{position}"] = tensor  # type: ignore[assignment]

    def forward(self, batch: Batch) -> Tensor:
        with unchecked():
            loss = self.elbo.differentiable_loss(self.pair.model, self.pair.guide, batch)
        # With no term to score, Pyro returns a plain 0.
        return torch.as_tensor(loss) / self._stays(batch)

    def held_out_loss(self, batch: Batch) -> float:
        """Minus the log factor of the observed per-stay sites, summed over the batch. Priors do not judge a fit."""
        with unchecked():
            guide_trace = pyro.poutine.trace(self.pair.guide).get_trace(batch)
            trace = pyro.poutine.trace(pyro.poutine.replay(self.pair.model, guide_trace)).get_trace(batch)
            total = trace.log_prob_sum(
                lambda _, site: site["is_observed"] and any(frame.name == "stays" for frame in site["cond_indep_stack"])
            )
        return -float(total) * len(batch) / self._stays(batch)

    def _stays(self, batch: Batch) -> int:
        return max(self.pair.core.schema.stays, len(batch))
