"""The loss that `fit` minimises: Pyro's ELBO over the terms that a batch asks for."""

from typing import Any, cast

import pyro
import torch
from pyro.infer import ELBO, Trace_ELBO
from pyro.poutine.messenger import unwrap
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import SettingError
from pyro_ehr.inference.pair import Pair
from pyro_ehr.runtime import unchecked


class Objective(nn.Module):
    """A module that returns the loss, as DistributedDataParallel needs. The loss is per training stay.

    Attributes:
        of_guide: the guide's parameters, with those that it keeps in Pyro's store.
        of_offset: the parameters that the model's `offset` depends on.
        quick: those, and an AutoGuide's. Each is a quantity of its own, which a network's small steps would not reach.
        idle: sites that the guide draws and the present stage's model does not.
    """

    def __init__(self, pair: Pair, probe: Batch, elbo: ELBO | None = None) -> None:
        super().__init__()
        self.pair, self.parts, self.idle = pair, pair.modules, set[str]()
        if elbo is not None and not (isinstance(elbo, ELBO) and hasattr(elbo, "differentiable_loss")):
            raise SettingError(f"elbo must be an instance such as Trace_ELBO(num_particles=2), not {elbo!r}")
        self.elbo = cast(Any, elbo or getattr(unwrap(pair.guide), "ELBO", Trace_ELBO)())
        in_guide, in_model = pair.store_parameters(probe)
        stored = _as_parameters(in_guide | in_model)
        self.stored = nn.ParameterList(stored.values())
        self.of_guide = [stored[name] for name in in_guide]
        self.of_guide += self.parts["guide"].parameters() if "guide" in self.parts else ()
        with pair.evaluating(), torch.enable_grad():
            # Pyro checks a changed model and guide here, so that the training loop need not pay for that.
            self.elbo.loss(pair.model, pair.guide, probe)
            guide, model = pair.traces(probe)
            self.of_offset = self._upstream_of(model.nodes["offset"]["value"]) if "offset" in model else []
            names = [name for name in guide.param_nodes if name.startswith("Auto")]
        by_name, known = pair.stored(), set(self.parameters())
        if any(by_name[name] not in known for name in guide.param_nodes if name.startswith("pyro_ehr.")):
            raise SettingError(
                "the guide calls a Guide that cannot be found, so it would not be trained or saved; call it by name "
                "from the guide's own function, or make it a part of an nn.Module"
            )
        self.quick = {*self.of_offset, *(by_name[name] for name in names)}

    def forward(self, batch: Batch) -> Tensor:
        guide = pyro.poutine.block(self.pair.guide, hide=list(self.idle)) if self.idle else self.pair.guide
        with unchecked():
            loss = self.elbo.differentiable_loss(self.pair.model, guide, batch)
        # With no term to score, Pyro returns a plain 0.
        return torch.as_tensor(loss) / self._stays(batch)

    def begin_stage(self, batch: Batch) -> bool:
        """Find the idle sites, as a hand-written guide knows nothing of stages. Returns whether anything can learn."""
        with self.pair.evaluating(), torch.enable_grad():
            guide, model = self.pair.traces(batch)
            drawn = {name: guide.nodes[name]["infer"] or {} for name in guide.stochastic_nodes}
            idle = {name for name, infer in drawn.items() if name not in model and not infer.get("is_auxiliary")}
            self.idle = idle | {f"{name}_unconstrained" for name in idle}
            return self(batch).requires_grad

    def held_out_loss(self, batch: Batch) -> float:
        """Minus the log factor of the observed per-stay sites, summed over the batch. Priors do not judge a fit."""
        with unchecked():
            total = self.pair.traces(batch)[1].log_prob_sum(
                lambda _, site: site["is_observed"] and any(frame.name == "stays" for frame in site["cond_indep_stack"])
            )
        return -float(total) * len(batch) / self._stays(batch)

    def _stays(self, batch: Batch) -> int:
        return max(self.pair.core.schema.stays, len(batch))

    def _upstream_of(self, value: Tensor | None) -> list[Tensor]:
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if value is None or not value.requires_grad:
            return []
        gradients = torch.autograd.grad(value.sum(), learning, allow_unused=True)
        return [parameter for parameter, gradient in zip(learning, gradients, strict=True) if gradient is not None]


def _as_parameters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make these entries of Pyro's store `nn.Parameter`s, so that a module can hold the very tensors that it reads."""
    store = pyro.get_param_store()
    parameters = {name: old if isinstance(old, nn.Parameter) else nn.Parameter(old) for name, old in tensors.items()}
    constraints = store.get_state()["constraints"]
    store.set_state({"params": dict(parameters), "constraints": {name: constraints[name] for name in parameters}})
    return dict(parameters)
