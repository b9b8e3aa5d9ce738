"""MGP-MS (Zhang et al., 2022): a multitask GP whose posterior feeds a Transformer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.gp import Marginal, MultitaskGP, Solver, time_kernels
from pyro_ehr.gp.kalman import Filtered
from pyro_ehr.models import stages
from pyro_ehr.models.base import Model
from pyro_ehr.models.experts import Risk
from pyro_ehr.models.presets import MGP_MS_PRESETS
from pyro_ehr.models.settings import MGPMSSettings
from pyro_ehr.models.sites import PerStay, predicting, remembered, unchecked_normal, unless_predicting
from pyro_ehr.nn.heads import ConvolutionHead, GRUHead, TransformerHead, sinusoidal_positions
from pyro_ehr.nn.risk import Embedding, StepReadout, TriangularReadout
from pyro_ehr.nn.summaries import Inputs, Running, at_steps
from pyro_ehr.outcomes import Binary


class State(NamedTuple):
    """What a later batch needs of the steps so far. `tokens` has an entry for each earlier batch."""

    gp: Filtered | None = None
    summaries: Running | None = None
    tokens: tuple[Tensor, ...] = ()


class MGPMS(Model):
    """p(x) p(f | x) p(y | f, w) p(w), with the head's input at t conditioned only on the data up to t.

    Parts to replace: `gp`, `head`, `readout`, `emission`.
    """

    PRESETS = MGP_MS_PRESETS
    LEARNS_ONSETS = True
    settings: MGPMSSettings

    def __init__(self, schema: Schema, settings: MGPMSSettings) -> None:
        features, width = len(schema.features), settings.width
        outcome = Binary(
            positive_weight=1 / schema.event_rate - 1 if settings.class_weights and schema.labelled else 1.0
        )
        gp = MultitaskGP(features, time_kernels(settings.kernel, schema.step, schema.usual_steps))
        super().__init__(schema, settings, outcome, gp)
        self.paths = max(settings.draws, 1)
        if not self.predicts_risk:
            return
        series, context, gain = features, len(schema.treatments), 1.0
        if settings.summaries:
            summaries = self.add_summaries(estimated=True)
            series, context, gain = features * summaries.channels, summaries.context_size, 3.0
        self.embedding = Embedding(settings.members, series, context, width, settings.feature_dropout, gain)
        self.head = _head(settings)
        triangular, static = settings.readout == "triangular", len(schema.static_columns)
        self.readout = TriangularReadout(width, schema.steps, static) if triangular else StepReadout(width)
        self.weight_shape = settings.members * self.outputs, self.readout.size
        self.weight_information = 4.0 if triangular else 0.5
        # Summaries cover the steps in between, so tokens can be far apart; each step still gets its own risk.
        self.stride = max(1, round(schema.usual_steps / settings.tokens)) if self.summaries and not triangular else 1

    def story(self, batch: Batch) -> State | None:
        past, state = batch.state or State(), None
        gp = self.solver(batch, past.gp)
        if self.scores(batch, "measurements") and any(True for _ in self.gp.named_priors()):
            self.factor("measurements", torch.as_tensor(self.gp.log_hyperprior()), name="kernel_prior")
        with self.stays(batch), self.term(batch, "measurements"):
            x = pyro.sample("measurements", Marginal(gp), obs=unless_predicting(batch.values))  # p(x)
            gp = gp if predicting() else gp.given(x)
            if predicting():
                pyro.deterministic("replicate", x, event_dim=2)
        if self.needs_risk(batch):
            w = self.readout_weights(batch, [self.embedding, self.head])  # p(w)
            with self.stays(batch):
                f, spread = self.filtered(batch, gp)  # p(f_t | x up to t)
                steps, scores = self.scored_steps(batch), None
                inputs = self.inputs(batch, steps, f, spread, past.summaries)
                if self.needs_network(batch):
                    tokens = (*past.tokens, self.tokens(batch, steps, inputs))
                    scores = self.read(batch, w.readout, tokens)  # the head, and its read-out
                    if batch.every_step and not self.settings.draws and gp.state:
                        state = State(gp.state, inputs.state, tokens)
                risk = self.over_paths(batch, self.experts(batch, w, scores, inputs, steps, self.stride))
                if risk.onsets:
                    with self.term(batch, "outcome"):
                        pyro.sample("outcome", risk.onsets, obs=unless_predicting(batch.onsets))
                elif self.scores(batch, "outcome"):
                    self.factor("outcome", risk.log_factor)  # p(y | f, w)
                self.report_risk(risk.log_odds)
        if self.needs_emission(batch):
            self.emit(batch, *remembered(batch, "smoothed", lambda: self.smoothed(batch, gp)))
        return state

    def sample_paths(self, batch: Batch) -> Tensor:
        """The site "paths", inside `stays`. The exact posterior is its prior, so model and guide both call this."""
        # `Posterior` brings its own axis of draws.
        draws = self.settings.draws if batch.is_training else 1
        zeros = batch.values.new_zeros(()).expand(draws, *self.gp.noise_shape(batch))
        return pyro.sample("paths", PerStay(unchecked_normal(zeros, 1.0).to_event(3), True))

    def filtered(self, batch: Batch, gp: Solver) -> tuple[Tensor, Tensor]:
        """The site "f": given the data up to each step, the grid [..., stay, time, feature]; and its spread.

        It is the posterior mean, or draws by Matheron's rule. In training those add a first axis.
        """
        if self.settings.draws:
            f = gp.draws(self.sample_paths(batch).movedim(-3, 0), causal=True)
            spread = gp.variance(causal=True).sqrt() if self.summaries else f
        else:
            f, spread = remembered(batch, "filtered", lambda: _mean_and_spread(gp)).unsqueeze(1)
        if not self.settings.joint:
            f, spread = gp.fixed(f, causal=True), spread.detach()
        f = pyro.deterministic("f", f.movedim(0, -3), event_dim=3).movedim(-3, 0)
        return (f if self.settings.draws and batch.is_training else f[0]), spread.reshape(-1, *batch.values.shape)[0]

    def over_paths(self, batch: Batch, risk: Risk) -> Risk:
        """The Monte Carlo mean over training's draws of f."""
        return risk.over_first_axis() if self.settings.draws and batch.is_training else risk

    def scores_every_step(self, batch: Batch) -> bool:
        """Drawing an onset takes the hazard of each step in turn."""
        return batch.every_step or (self.hazard is not None and predicting())

    def scored_steps(self, batch: Batch) -> Tensor:
        """[stay, token]: every step for a trajectory, else every `stride`-th, in phase with the last or at random."""
        device = batch.values.device
        if self.scores_every_step(batch):
            return torch.arange(batch.steps, device=device).expand(len(batch), -1)
        phase = batch.last % self.stride
        # An event chooses its stay's last step, so a hazard is never judged in phase with that.
        if (self.training or self.hazard) and self.scores(batch, "outcome"):
            at_random = np.random.default_rng(batch.seed).integers(self.stride, size=len(batch))
            phase = torch.from_numpy(at_random).to(device)
        return phase[:, None] + self.stride * torch.arange(-(-batch.steps // self.stride), device=device)

    def inputs(self, batch: Batch, steps: Tensor, f: Tensor, spread: Tensor, past: Running | None) -> Inputs:
        steps = steps.clamp(max=batch.steps - 1)
        if self.summaries:
            return self.summaries(batch, steps, (f, spread), past)
        return Inputs(at_steps(f, steps).unsqueeze(-2), at_steps(batch.treatments, steps))

    def tokens(self, batch: Batch, steps: Tensor, inputs: Inputs) -> Tensor:
        """[member, ..., stay, token, width]. Summaries hold the elapsed time, so they need no positions."""
        tokens = self.embedding(self.for_network(inputs), batch.seed if batch.is_training else None)
        if self.summaries:
            return F.gelu(tokens)
        return tokens + sinusoidal_positions((steps + batch.start).to(tokens.dtype), tokens.shape[-1])

    def read(self, batch: Batch, weights: Tensor, tokens: tuple[Tensor, ...]) -> Tensor:
        """The scores [..., member, stay, token] of the last entry of `tokens`. Steps of different phase never meet."""
        if isinstance(self.readout, TriangularReadout) and batch.start + batch.steps > self.readout.steps:
            raise LimitError(
                f"the triangular read-out has weights for {self.readout.steps} steps and a stay has "
                f"{batch.start + batch.steps}; use `cohort.until`, or readout='step'"
            )
        joined, spacing = torch.cat(tokens, -2), self.stride if self.scores_every_step(batch) else 1
        total, new = joined.shape[-2], torch.arange(tokens[-1].shape[-2], device=joined.device)
        length, wanted = -(-total // spacing), new + total - len(new)
        # [phase, token] a sequence for each phase that has a new token.
        order = wanted[:spacing, None] % spacing + spacing * torch.arange(length, device=new.device)
        apart = joined.index_select(-2, order.clamp(max=total - 1).flatten())
        hidden = self.head(apart.view(len(apart), -1, length, apart.shape[-1])).reshape(apart.shape)
        scores = self.read_out(self.readout, weights, hidden.movedim(0, -4), batch)
        return scores.index_select(-1, new % spacing * length + wanted // spacing)

    def smoothed(self, batch: Batch, gp: Solver) -> Tensor:
        """[2, stay, time, feature] the mean and spread of a measurement, given the whole record."""
        # A learned emission does as well with the filtered variance, at half the cost. No `no_grad` here: the solver
        # keeps what it computes, and the measurements' likelihood is read from it later.
        mean = gp.fixed(gp.mean(causal=False), causal=False)
        variance = gp.variance(causal=self.reshapes_estimates(batch)) + self.gp.likelihood.noise
        return torch.stack([mean, variance.detach().sqrt()])

    def generate(self, batch: Batch) -> None:
        with self.stays(batch):
            pyro.deterministic("replicate", pyro.sample("measurements", Marginal(self.solver(batch))), event_dim=2)

    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        mean, spread = _mean_and_spread(self.solver(batch))
        return mean, spread

    def stages(self) -> list[stages.Stage]:
        return stages.of_mgp_ms(self)

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        return {"correlation": (("feature", "other_feature"), self.gp.feature_correlation())}

    @property
    def capacity(self) -> tuple[int, int]:
        return super().capacity[0], self.gp.stays_at_once


def _mean_and_spread(gp: Solver) -> Tensor:
    return torch.stack([gp.mean(causal=True), gp.variance(causal=True).sqrt()])


def _head(settings: MGPMSSettings) -> nn.Module:
    members, width, layers, dropout = settings.members, settings.width, settings.layers, settings.dropout
    if settings.head != "transformer":
        return (GRUHead if settings.head == "gru" else ConvolutionHead)(members, width, layers, dropout)
    if width % settings.heads:
        raise SettingError(f"width={width} must be a multiple of heads={settings.heads}")
    return TransformerHead(members, width, layers, settings.heads, settings.feed_forward, dropout)
