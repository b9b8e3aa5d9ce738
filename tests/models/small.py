"""Both models in both presets, small enough to run many times, and ways to look inside a run."""

from dataclasses import replace
from functools import cache

import numpy as np
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.poutine.messenger import Messenger

from pyro_ehr import datasets
from pyro_ehr.data.hiding import hide_for_training
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.models import MGPMS, VRNN
from pyro_ehr.models.informed_normal import InformedNormal

ATTENTION = {"heads": 2, "feed_forward": 12}
HEAD = {"width": 8, **ATTENTION}
KINDS = {
    "vrnn": (VRNN, VRNNGuide, {"hidden": 8, "latent_size": 3}),
    "vrnn-paper": (VRNN, VRNNGuide, {"preset": "paper", "hidden": 8, "latent_size": 3}),
    "mgpms": (MGPMS, MGPMSGuide, HEAD),
    "mgpms-paper": (MGPMS, MGPMSGuide, {"preset": "paper", "layers": 2, "draws": 3, "step": 2.0, **HEAD}),
}
NO_DROPOUT = {"dropout": 0.0, "feature_dropout": 0.0}


@cache
def cohort(hours=6):
    """Twelve stays of unequal length, of which one has no label."""
    return datasets.simulate(12, hours, seed=0).with_labels([1, 0, np.nan, 0, 1, 0, 0, 0, 1, 0, 0, 0])


def build(kind, stays=None, classes=None, **changes):
    """A model and its guide. Jitter moves the weights that start at zero, which would hide mistakes."""
    model_class, guide_class = classes or KINDS[kind][:2]
    sizes = {name: size for name, size in KINDS[kind][2].items() if name not in ATTENTION or "head" not in changes}
    model = model_class.from_cohort(stays or cohort(), **sizes | changes)
    guide, generator = guide_class(model), torch.Generator().manual_seed(0)
    for parameter in parameters(model, guide).values():
        parameter.data.add_(0.02 * torch.randn(parameter.shape, generator=generator))
    return model, guide


def parameters(model, guide):
    named = [*model.named_parameters("model"), *guide.named_parameters("guide")]
    return {name: parameter for name, parameter in named if parameter.numel() and parameter.requires_grad}


def batch_for(model, stays=None, lengths=None):
    """The first stays, with hidden cells, cut to `lengths` hours. By default two of five run to the end."""
    stays = stays or cohort()
    lengths = lengths or [int(stays.window * share) for share in (0.35, 1, 0.7, 0.85, 1)]
    stays = stays.select(stays.stays[: len(lengths)])
    grid = model.grid(replace(stays, lengths=stays.lengths * 0 + lengths).until(stays.window))
    return model.place(hide_for_training(grid.batch(np.arange(len(grid))), np.random.default_rng(0), 0.2, False))


def gaussian_of(site):
    normal = site["fn"]
    while hasattr(normal, "base_dist"):
        normal = normal.base_dist
    return normal


def noise_of(guide_trace):
    """The standard normal numbers behind each of a guide's draws."""

    def noise(normal, value):
        if isinstance(normal, InformedNormal):
            return normal.precision.whiten(value - normal.mean)
        return (value - normal.loc) / normal.scale

    sites = [guide_trace.nodes[name] for name in guide_trace.stochastic_nodes]
    return {site["name"]: noise(gaussian_of(site), site["value"]).detach() for site in sites}


class FixedNoise(Messenger):
    """Make a guide's draws from the numbers that `noise_of` gave."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def _pyro_sample(self, site):
        if site["name"] in self.noise:
            normal = gaussian_of(site)
            noise = self.noise[site["name"]].to(normal.mean)
            informed = isinstance(normal, InformedNormal)
            site["value"] = normal.from_noise(noise) if informed else normal.loc + normal.scale * noise


def traces(model, guide, batch):
    guide_trace = pyro.poutine.trace(guide).get_trace(batch)
    model_trace = pyro.poutine.trace(pyro.poutine.replay(model, guide_trace)).get_trace(batch)
    model_trace.compute_log_prob()
    return model_trace, guide_trace


def gradients(loss, model, guide):
    named = parameters(model, guide)
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))


def train_by_svi(model, guide, batch, steps=2, elbo=None):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo or Trace_ELBO())
    return [svi.step(batch) for _ in range(steps)]


def snapshot(model, guide):
    return {name: parameter.detach().clone() for name, parameter in parameters(model, guide).items()}


def unchanged(before, model, guide):
    return [name for name, parameter in parameters(model, guide).items() if torch.equal(parameter, before[name])]
