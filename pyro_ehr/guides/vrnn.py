"""The VRNN's inference network."""

from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.guides.base import Guide
from pyro_ehr.models import VRNN
from pyro_ehr.models.rollout import Rollout
from pyro_ehr.nn.gaussian import GaussianNet


class VRNNGuide(Guide):
    """q(w) times q(z_t | x_t, h_{t-1}) at each step (eqs. 4-5). The model owns the recurrence; this calls it."""

    MODEL = VRNN
    model: VRNN

    def build(self) -> None:
        model, settings = self.model, self.model.settings
        inputs = model.evidence_size + settings.hidden
        self.encoder = GaussianNet(model.lanes, inputs, settings.layers, settings.latent_size, settings.batch_norm)

    def propose(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """The mean and scale [lane, stay, latent] of the next z."""
        return rollout.transition.encode(self.encoder, rollout.evidence, rollout.hidden, rollout.alive)

    def sample_latents(self, batch: Batch) -> None:
        unchanged = getattr(self.propose, "__func__", None) is VRNNGuide.propose
        self.model.infer(batch, self.propose, self.encoder if unchanged else None)
