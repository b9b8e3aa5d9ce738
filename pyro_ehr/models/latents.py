"""The sites of the VRNN's latents z_t, for guide and model. The two share one run of the recurrence."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.models.rollout import Rollout
from pyro_ehr.models.sites import plate_shape, unchecked_normal
from pyro_ehr.models.step_normal import Steps
from pyro_ehr.nn.threads import threads_for

if TYPE_CHECKING:
    from pyro_ehr.models.vrnn import VRNN

Proposal = Callable[[Rollout], tuple[Tensor, Tensor]]
# The guide's latest run, until the model takes it. Like Pyro's handler stack it is global, so no module holds a graph.
_HANDOVER: list[Rollout] = []


def elbo_weight(model: "VRNN") -> AbstractContextManager:
    return pyro.poutine.scale(scale=max(model.weights["elbo"], 1e-12))


def from_proposal(model: "VRNN", batch: Batch, propose: Proposal, encoder: nn.Module | None) -> None:
    """The guide's side; see `VRNN.infer`."""
    rollout, taken, for_result = Rollout(model, batch), [], batch.query != "objective"
    _HANDOVER[:] = [rollout]
    with elbo_weight(model):
        if for_result and batch.is_stock and not batch.memory:
            return _advance_on_noise(rollout, propose)
        if not for_result and encoder and len(plate_shape()) == 1 and rollout.transition.can_fuse(encoder):
            *taken, latents = rollout.run_fused(encoder)
            if batch.is_stock:
                with _AlreadyDrawn([latents]):
                    return _sample_all_steps(batch, *taken)
            rollout.latents = list(latents.unbind(-2))
        with _AlreadyDrawn(rollout.latents):
            _sample_each_step(rollout, taken, lambda: map(rollout.as_site, propose(rollout)))


def from_prior(model: "VRNN", batch: Batch) -> Rollout:
    """The model's side: draw z_t from its prior (eq. 3), on the guide's steps if it took them on this batch."""
    rollout, wanted = _HANDOVER.pop() if _HANDOVER else None, (model, batch, torch.is_grad_enabled())
    if rollout is None or (rollout.model, rollout.batch, rollout.with_gradient) != wanted:
        rollout = Rollout(model, batch)
    with elbo_weight(model):
        if batch.is_stock and rollout.fused:
            _sample_all_steps(batch, *rollout.priors())
        elif not (batch.is_stock and batch.query != "objective" and len(rollout)):
            _sample_each_step(rollout, rollout.priors() if len(rollout) else [], rollout.next_prior)
    return rollout


def _sample_each_step(rollout: Rollout, taken: list[Tensor], coming: Callable[[], Iterable[Tensor]]) -> None:
    """A site for each step. A step that was already taken stands only if its site gives that very tensor.

    `taken` is the mean and scale for those steps, [..., time, latent], and `coming()` gives them for a new one.
    """
    batch, known = rollout.batch, Steps(*taken, drawn=rollout.latents).sites() if taken else []
    for step in pyro.markov(range(batch.steps)):
        stands = step < len(rollout)
        normal = known[step] if stands else unchecked_normal(*coming()).to_event(2)
        masked = normal if step < rollout.shortest else normal.mask(batch.valid[:, step])
        latent = pyro.sample(f"z_{batch.start + step}", masked)
        if not (stands and latent is rollout.latents[step]):
            rollout.rewind(step)
            rollout.advance(latent)


def _sample_all_steps(batch: Batch, mean: Tensor, scale: Tensor) -> None:
    pyro.sample("z", unchecked_normal(mean, scale).mask(batch.valid[:, None, :, None]).to_event(3))


def _advance_on_noise(rollout: Rollout, propose: Proposal) -> None:
    """A result needs no densities, so one site draws all steps' noise. Named "z", it gets that of z_0, z_1, ..."""
    zeros = rollout.first.new_zeros(rollout.batch.steps, rollout.model.lanes, rollout.model.settings.latent_size)
    noise = pyro.sample("z", unchecked_normal(zeros, 1.0).to_event(3))
    with threads_for(rollout.first):
        for own in noise.unbind(-3):
            mean, scale = map(rollout.as_site, propose(rollout))
            rollout.advance(torch.addcmul(mean, scale, own))
            if rollout.batch.query in ("risk", "trajectory"):
                rollout.keep_only_hidden()


class _AlreadyDrawn(Messenger):
    """Give sites, in turn, the values that were already drawn for them. An outer handler may still replace one."""

    def __init__(self, values: list[Tensor]) -> None:
        super().__init__()
        self.values, self.used = values, 0

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and self.used < len(self.values):
            msg["value"], msg["done"] = self.values[self.used], True
        self.used += 1
