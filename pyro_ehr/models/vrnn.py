"""The variational RNN with an uncertainty-gated GRU (Jun et al., 2020). Equation numbers are the paper's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import pyro
import torch
from torch import Tensor
from torch.nn import functional as F

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.schema import Schema
from pyro_ehr.models import stages
from pyro_ehr.models.base import Model
from pyro_ehr.models.experts import Risk, Weights
from pyro_ehr.models.presets import VRNN_PRESETS
from pyro_ehr.models.recurrence import Run, alive_by_step, in_time_order
from pyro_ehr.models.settings import VRNNSettings
from pyro_ehr.models.sites import lane_normal, per_stay, predicting, remembered, unchecked_normal, unless_predicting
from pyro_ehr.nn.emission import at_targets
from pyro_ehr.nn.gaussian import GaussianNet
from pyro_ehr.nn.gru_u import Filler, GRUCell, UncertaintyAttention
from pyro_ehr.nn.neighbours import previous_step, steps_since
from pyro_ehr.nn.risk import Embedding, StepReadout, keep_mask
from pyro_ehr.nn.stacked import Alive, StackedLinear
from pyro_ehr.nn.summaries import Inputs, Running, at_steps
from pyro_ehr.outcomes import Binary


class Given(NamedTuple):
    """What a step takes from the data alone, each [lane, stay, channel]."""

    values: Tensor
    missing: Tensor
    trust: Tensor
    gates: Tensor
    evidence: Tensor
    alive: Alive


class Step(NamedTuple):
    """What a step computes, each [..., lane, stay, channel]."""

    mean: Tensor
    scale: Tensor
    filled: Tensor
    attention: Tensor
    hidden: Tensor


class Record(NamedTuple):
    """A batch as the lanes read it. `values` and `mask` are [lane, stay, time, feature], in each lane's direction."""

    values: Tensor
    mask: Tensor
    age: Tensor
    inputs: Inputs | None
    given: list[Given]


class State(NamedTuple):
    """What a later batch needs of the steps so far."""

    hidden: Tensor
    age: Tensor
    summaries: Running | None


class VRNN(Model):
    """For each step, z_t ~ p(z | h), x_t ~ p(x | z_t, h), and h moves on from the filled x_t and its uncertainty.

    Each member and direction is a lane with weights of its own: first the members' forward lanes, then the backward.
    Parts to replace: `prior`, `decoder`, `filler`, `attention`, `cell`, `readout`, `emission`.
    """

    PRESETS = VRNN_PRESETS
    LEARNS_ONSETS = True
    settings: VRNNSettings
    weight_information = 0.3
    paths = 2

    def __init__(self, schema: Schema, settings: VRNNSettings) -> None:
        super().__init__(schema, settings, Binary(settings.focal_exponent))
        features, hidden, latent = len(schema.features), settings.hidden, settings.latent_size
        self.lanes = lanes = settings.members * settings.directions
        self.evidence_size = hidden // 2 or 1
        self.value_features = StackedLinear(lanes, features, self.evidence_size)
        self.latent_features = StackedLinear(lanes, latent, latent)
        self.prior = GaussianNet(lanes, hidden, settings.layers[:1], latent, batch_norm=False)
        self.decoder = GaussianNet(lanes, latent + hidden, settings.layers, features, settings.batch_norm, floor=0.05)
        self.filler = Filler(lanes, features)
        gated = features * settings.uncertainty_gate
        self.attention = UncertaintyAttention(lanes, features, settings.attention == "full") if gated else None
        self.cell = GRUCell(lanes, self.evidence_size + gated + latent, gated + hidden * settings.summaries, hidden)
        if settings.summaries:
            summaries = self.add_summaries(estimated=False)
            inputs = features * summaries.channels, summaries.context_size
            self.embedding = Embedding(settings.members, *inputs, hidden, settings.feature_dropout)
        self.readout = StepReadout(hidden)
        # One row for each member's trajectory; then, unless those serve, one for each lane's last state.
        self.has_final_readout = (settings.directions == 2 or settings.trajectory_probe) and not self.hazard
        self.weight_shape = settings.members * self.outputs + lanes * self.has_final_readout, hidden + 1

    def story(self, batch: Batch) -> State | None:
        w = self.readout_weights(batch, [self.embedding] if self.summaries else []) if self.needs_risk(batch) else None
        run = self.unroll(batch)
        with self.stays(batch):
            if self.needs_latents(batch):
                with self.term(batch, "elbo"):
                    for t in pyro.markov(range(batch.steps)):
                        mean, scale = self.prior(self.past(run.hidden))  # eq. 3
                        prior = lane_normal(mean, scale, batch.valid_at(t))
                        run.advance(pyro.sample(f"z_{batch.start + t}", prior))  # eqs. 6-21, in `step`
                    measured, values = self.measured(run)
                    x = pyro.sample("x", measured, obs=unless_predicting(values))  # eq. 23
                if predicting():
                    pyro.deterministic("replicate", x[..., 0, :, :], event_dim=2)
                if self.scores(batch, "consistency") and self.settings.directions == 2:
                    self.factor("consistency", -self.disagreement(run))
                if self.scores(batch, "imputation"):
                    self.factor("imputation", -self.hidden_error(run))  # eq. 24
            if w is not None:
                risk = self.risk(batch, w, run)  # eq. 22
                if risk.onsets:
                    with self.term(batch, "outcome"):
                        pyro.sample("outcome", risk.onsets, obs=unless_predicting(batch.onsets))
                elif self.scores(batch, "outcome"):
                    self.factor("outcome", risk.log_factor)  # eq. 25: the focal loss
                self.report_risk(risk.log_odds)
        if self.needs_emission(batch):
            self.emit(batch, *remembered(batch, "estimates", lambda: self.estimates(run)))
        return self.state_after(run)

    def step(self, z: Tensor, h: Tensor, given: Given) -> Step:
        """Tensors are [..., lane, stay, channel]."""
        fz, mean, scale = self.decode(z, h, given.alive)
        filled = self.filler(mean, given.values, given.missing, given.trust)  # eqs. 8-13
        alpha = self.attention(given.missing * scale) if self.attention else scale[..., :0]  # eqs. 14, 21
        inputs = torch.cat([self.value_features(filled).tanh(), alpha, fz], -1)
        return Step(mean, scale, filled, alpha, self.cell(inputs, given.gates, h))  # eqs. 16-19

    def decode(self, z: Tensor, h: Tensor, alive: Alive) -> tuple[Tensor, Tensor, Tensor]:
        """F^z(z_t), and the mean and scale of x_t (eq. 6)."""
        fz = self.latent_features(z).tanh()
        return fz, *self.decoder(torch.cat([fz, self.past(h)], -1), alive)

    def past(self, h: Tensor) -> Tensor:
        """What the prior, the inference network and the decoder see of the past: nothing, in the VAE ablation."""
        return h if self.settings.latent == "vrnn" else torch.zeros_like(h)

    def prepare(self, batch: Batch) -> Record:
        """The terms that no latent reaches, for all steps at once."""
        settings, past, usual = self.settings, batch.state, self.schema.usual_steps
        training = self.cell.training and batch.is_training
        values, seen = (
            self.in_time_order(part.expand(self.lanes, -1, -1, -1), batch) for part in (batch.values, batch.mask)
        )
        gaps = steps_since(previous_step(seen), past and past.age, batch.start)  # eq. 2
        mask, age = seen.to(values.dtype), gaps[:, :, -1:] * ~seen[:, :, -1:]
        known, inputs = mask if settings.uncertainty_gate else mask[..., :0], None
        if self.summaries:
            inputs = self.summaries(batch, past=past and past.summaries)
            context = F.gelu(self.embedding(self.for_network(inputs), batch.seed if training else None))
            # The summaries look forward in time, so the backward lanes go without.
            known = torch.cat([known, F.pad(context, (0, 0, 0, 0, 0, 0, 0, self.lanes - len(context)))], -1)
        # Time comes first in these rows, so that a step's slice is one piece of memory.
        x, m, delta, known = (part.transpose(1, 2).flatten(1, 2) for part in (values, mask, gaps, known))
        trust = self.filler.prepare(m, delta.clamp(max=usual).to(m.dtype) / usual)
        parts = x, 1 - m, trust, self.cell.prepare(known), self.value_features(x).tanh()
        by_step = [part.unflatten(1, (batch.steps, -1)).unbind(1) for part in parts]
        alive = alive_by_step(batch) if training and settings.batch_norm else [None] * batch.steps
        return Record(values, seen, age, inputs, list(map(Given, *by_step, alive, strict=True)))

    def unroll(self, batch: Batch) -> Run:
        """A run from h_0 = 0, or from the batch's state."""
        first = batch.values.new_zeros(self.lanes, len(batch), self.settings.hidden)
        return Run(batch, self.step, self.prepare, batch.state.hidden if batch.state else first)

    def state_after(self, run: Run) -> State | None:
        if not run.steps:
            return None
        return State(run.hidden, run.record.age, run.record.inputs and run.record.inputs.state)

    def needs_latents(self, batch: Batch) -> bool:
        """False while only the additive expert is wanted, or only the emission on estimates that are cached."""
        fresh = self.needs_emission(batch) and not batch.cache
        terms = any(self.covers(batch, term) for term in ("elbo", "consistency", "imputation"))
        return terms or fresh or self.needs_network(batch)

    def infer(self, batch: Batch, propose: Callable[[Run], tuple[Tensor, Tensor]]) -> None:
        """For your own guide: draw each z_t from the mean and scale [..., lane, stay, latent] of `propose(run)`."""
        if self.needs_latents(batch):
            run = self.unroll(batch)
            with self.stays(batch), self.term(batch, "elbo"):
                for t in pyro.markov(range(batch.steps)):
                    run.advance(pyro.sample(f"z_{batch.start + t}", lane_normal(*propose(run), batch.valid_at(t))))

    def measured(self, run: Run) -> tuple[pyro.distributions.TorchDistribution, Tensor]:
        """p(x | z, h) at the measured cells, and their values, as one event [lane, time, feature] for each stay."""
        parts = run.path("mean"), run.path("scale"), run.record.mask, run.record.values
        mean, scale, mask, values = (part.transpose(-4, -3) for part in parts)
        return unchecked_normal(mean, scale).mask(mask).to_event(3), values

    def disagreement(self, run: Run) -> Tensor:
        """[..., stay] the mean distance between the two directions' x-hat."""
        forward, backward = self.in_time_order(run.path("filled"), run.batch).chunk(2, -4)
        return ((forward - backward).abs().mean(-1).sum(-3) * run.batch.valid).sum(-1) / run.batch.valid.sum(-1)

    def hidden_error(self, run: Run) -> Tensor:
        """[..., stay] the absolute error of x-hat at the cells that the batch hides."""
        filled = at_targets(self.in_time_order(run.path("filled"), run.batch), run.batch)
        return per_stay((filled - run.batch.target_values).abs().sum(-2), run.batch)

    def risk(self, batch: Batch, w: Weights, run: Run) -> Risk:
        """Score each step from the forward lanes and, with a final read-out, each stay from every lane's last state."""
        members, last = self.settings.members, batch.last[:, None]
        if not self.needs_network(batch):
            return self.experts(batch, w, None, self.summaries(batch) if self.summaries else None)
        hidden, inputs = run.path("hidden"), run.record.inputs
        if self.training and batch.is_training:
            hidden = hidden * keep_mask(
                (self.lanes, len(batch), 1, hidden.shape[-1]), self.settings.dropout, hidden, batch.seed + 1
            )
        steps = None if batch.is_training or batch.every_step else last
        forward = (hidden.detach() if self.settings.trajectory_probe else hidden)[..., :members, :, :, :]
        scores = self.read_out(
            self.readout, w.readout[..., : members * self.outputs, :], at_steps(forward, steps), batch
        )
        risk = self.experts(batch, w, scores, inputs and inputs.at_steps(steps), steps)
        if not self.has_final_readout or batch.every_step:
            return risk
        scores = self.readout(w.readout[..., members:, :], at_steps(hidden, last), batch.static)
        final = self.judge_network(batch, w, scores, last, batch.labels.new_ones(()))
        by_member = final.log_odds.unflatten(-3, (self.settings.directions, -1)).mean(-4)
        log_odds = torch.cat([by_member, risk.log_odds[..., members:, :, :]], -3)
        return Risk(risk.log_factor + final.log_factor, log_odds)

    def estimates(self, run: Run) -> Tensor:
        """[2, ..., stay, time, feature] the lanes' mean x-hat and sigma; a forecast takes only forward lanes."""
        batch = run.batch
        if self.attention and batch.query == "imputation":
            with self.stays(batch):
                pyro.deterministic("attention", run.path("attention")[..., 0, :, :, :], event_dim=2)
        both = self.in_time_order(torch.stack([run.path("filled"), run.path("scale")]), batch)
        return both[..., : self.settings.members if batch.query == "forecast" else self.lanes, :, :, :].mean(-4)

    def in_time_order(self, by_lane: Tensor, batch: Batch) -> Tensor:
        return in_time_order(by_lane, batch, self.settings.directions)

    def generate(self, batch: Batch) -> None:
        """Each drawn x_t is fed back where `batch.mask` has a measurement."""
        with self.stays(batch):
            sizes = {frame.dim: frame.size for frame in pyro.poutine.runtime.get_plates() if frame.dim is not None}
            shape = [sizes.get(dim, 1) for dim in range(min(sizes), 0)]
            # The summaries take drawn values in, so each particle needs a copy of the stays.
            copies, state, drawn = batch.repeated(math.prod(shape[:-1])), None, []
            for t in pyro.markov(range(batch.steps)):
                blank = replace(copies.step(t), state=state)
                h = self.unroll(blank).hidden
                mean, scale = (part.unflatten(1, shape).movedim(0, -3) for part in self.prior(self.past(h)))
                prior = lane_normal(mean, scale, True)
                z = pyro.sample(f"z_{t}", prior).expand(prior.shape()).flatten(0, -3)
                _, mean, scale = self.decode(z.transpose(0, 1), h, None)
                drawn.append(unchecked_normal(mean[0], scale[0]).rsample()[:, None].detach())
                run = self.unroll(replace(blank, values=drawn[-1] * blank.mask))
                run.advance(z)
                state = self.state_after(run)
            pyro.deterministic("replicate", torch.cat(drawn, 1).unflatten(0, shape), event_dim=2)

    def stages(self) -> list[stages.Stage]:
        return stages.of_vrnn(self)

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        if "attention" not in sites:
            return {}
        attention, valid = sites["attention"].reshape(-1, *batch.values.shape).mean(0), batch.valid[..., None]
        return {"attention": (("time", "feature"), (attention * valid).sum(0) / valid.sum(0))}

    @property
    def capacity(self) -> tuple[int, int]:
        # Each step of the recurrence has a fixed cost, so long stays may take more memory to share it among many.
        steps, stays = super().capacity
        return 4 * steps, min(stays, max(steps // self.schema.usual_steps, 128))
