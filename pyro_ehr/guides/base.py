"""What the guides share: a Gaussian posterior over the read-out's weights."""

import math
import zlib
from typing import ClassVar

import torch
from pyro.infer import ELBO, TraceMeanField_ELBO
from torch import nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import SettingError
from pyro_ehr.models import Model
from pyro_ehr.models.base import registered_name
from pyro_ehr.models.parameters import register
from pyro_ehr.models.sites import unchecked_normal
from pyro_ehr.runtime import HOST, seeded

GUIDES: dict[str, type[Guide]] = {}


class Guide(nn.Module):
    """A Pyro guide for one model. A subclass writes `sample_latents`, and `build` if it has networks of its own."""

    MODEL: ClassVar[type[Model]] = Model
    # What `fit` trains with. Analytic KL terms need a guide that draws its sites in the model's order.
    ELBO: ClassVar[type[ELBO]] = TraceMeanField_ELBO

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        GUIDES[registered_name(cls)] = cls

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, self.MODEL):
            raise SettingError(f"{type(self).__name__} needs a {self.MODEL.__name__}, not {type(model).__name__}")
        # In a tuple, so that the model's parameters do not count as the guide's.
        self._model = (model,)
        # The model's seed decides the guide's start too.
        with seeded(zlib.crc32(b"guide %d" % model.seed), HOST), HOST:
            if model.predicts_risk:
                # The width that a logistic regression's posterior would have; an optimiser would be slow to find it.
                rate = model.schema.event_rate
                information = model.schema.labelled * rate * (1 - rate) * model.weight_information
                start = -math.log(information + model.weight_scale**-2) / 2
                self.weight_mean = nn.Parameter(0.1 * model.weight_scale * torch.randn(model.weight_shape))
                self.weight_log_scale = nn.Parameter(torch.full(model.weight_shape, start))
            self.build()
        self.to(model.device, model.dtype)

    @property
    def model(self) -> Model:
        return self._model[0]

    def build(self) -> None:
        """Make any networks."""

    def sample_latents(self, batch: Batch) -> None:
        """Sample the per-stay sites."""

    def forward(self, batch: Batch) -> None:
        register(self, "guide")
        if self.model.needs_risk(batch):
            normal = unchecked_normal(self.weight_mean, self.weight_log_scale.exp())
            self.model.sample_weights(normal.to_event(2), batch)
        self.sample_latents(batch)


GUIDES["Guide"] = Guide
