"""The VRNN's inference network."""

import pyro
import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.guides.base import Guide
from pyro_ehr.models import VRNN
from pyro_ehr.models.recurrence import Run
from pyro_ehr.models.sites import lane_normal
from pyro_ehr.nn.gaussian import GaussianNet


class VRNNGuide(Guide):
    """q(w) times q(z_t | x_t, h_{t-1}) at each step."""

    MODEL = VRNN
    model: VRNN

    def build(self) -> None:
        model, settings = self.model, self.model.settings
        inputs = model.evidence_size + settings.hidden
        self.encoder = GaussianNet(model.lanes, inputs, settings.layers, settings.latent_size, settings.batch_norm)

    def propose(self, run: Run) -> tuple[Tensor, Tensor]:
        """The mean and scale [..., lane, stay, latent] of the next z (eq. 4)."""
        return self.encoder(torch.cat([run.evidence, self.model.past(run.hidden)], -1), run.alive)

    def sample_latents(self, batch: Batch) -> None:
        """z_t ~ q(z | x_t, h), and then the model's own step."""
        model = self.model
        if model.needs_latents(batch):
            run = model.unroll(batch)
            with model.stays(batch), model.term(batch, "elbo"):
                for t in pyro.markov(range(batch.steps)):
                    q = lane_normal(*self.propose(run), batch.valid_at(t))  # eq. 5
                    run.advance(pyro.sample(f"z_{batch.start + t}", q))
