"""The variational RNN with an uncertainty-gated GRU (Jun et al., 2020)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import pyro
import torch
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch, Memory
from pyro_ehr.data.schema import Schema
from pyro_ehr.gp import MultitaskGP, time_kernels
from pyro_ehr.models import latents
from pyro_ehr.models.base import Model
from pyro_ehr.models.measured import Measured
from pyro_ehr.models.rollout import Rollout
from pyro_ehr.models.settings import Settings
from pyro_ehr.models.sites import (
    normal_draw,
    per_stay,
    plate_shape,
    remembered,
    unchecked_normal,
)
from pyro_ehr.models.stage import Stage, emission_stages, risk_stage
from pyro_ehr.models.transition import Transition
from pyro_ehr.nn.additive import AdditiveRisk
from pyro_ehr.nn.emission import at_targets
from pyro_ehr.nn.gaussian import GaussianNet
from pyro_ehr.nn.gru_u import Filler, GRUCell, UncertaintyAttention
from pyro_ehr.nn.outcome import OutcomeLoss
from pyro_ehr.nn.risk import Embedding, StepReadout
from pyro_ehr.nn.stacked import StackedLinear
from pyro_ehr.nn.summaries import Summaries, at_steps


@dataclass(frozen=True, kw_only=True)
class VRNNSettings(Settings):
    """Attributes, beside those of `Settings`:

    hidden, latent_size: the sizes of h and z.
    layers: the hidden layers of the inference and generation networks.
    directions: 2 adds a backward lane to each member.
    latent: "vae" hides the recurrent state from the prior, the inference network and the decoder.
    uncertainty_gate: false gives a plain GRU, without alpha and the mask.
    attention: the form of W_alpha.
    focal_exponent: 0 gives cross-entropy.
    trajectory_probe: whether the read-out for each step learns without changing the recurrence.
    """

    hidden: int = 64
    latent_size: int = 16
    layers: tuple[int, ...] = (64,)
    batch_norm: bool = False
    directions: Literal[1, 2] = 1
    latent: Literal["vrnn", "vae"] = "vrnn"
    uncertainty_gate: bool = True
    attention: Literal["diagonal", "full"] = "diagonal"
    focal_exponent: float = 0.5
    trajectory_probe: bool = False


class VRNN(Model):
    """For each step, z_t ~ p(z | h), x_t ~ p(x | z_t, h), and h moves on from the filled x_t and its uncertainty.

    Sites: "weights" (the read-out); in the plate "stays", "z_0", "z_1", ... [lane, latent], "x" (every measured cell),
    and the factors "consistency", "imputation", "outcome" (the focal loss) and "emission".
    Parts to replace: `prior`, `decoder`, `filler`, `attention`, `cell`, `readout`, `emission`.
    """

    PRESETS = {  # noqa: RUF012
        "default": VRNNSettings(
            weights={"elbo": 0.002, "consistency": 0.1, "imputation": 0.01, "outcome": 1.0}
            | {"emission": 0.01, "weights": 1.0, "penalty": 1.0},
            members=2,
            precision=10.0,
        ),
        "paper": VRNNSettings(
            # The paper's consistency and imputation losses are means over a batch of 64 stays; the others are sums.
            weights={"elbo": 1e-5, "consistency": 1 / 64, "imputation": 0.01 / 64, "outcome": 0.25}
            | {"emission": 0.0, "weights": 1e-3, "penalty": 0.0},
            tail=0.02,
            unskew=False,
            emission="gaussian",
            summaries=False,
            dropout=0.2,
            late_emphasis=0.0,
            hide_rate=0.05,
            recipe="paper",
            layers=(32, 16),
            batch_norm=True,
            directions=2,
            focal_exponent=5.0,
            trajectory_probe=True,
        ),
    }
    settings: VRNNSettings

    def __init__(self, schema: Schema, settings: VRNNSettings) -> None:
        super().__init__(schema, settings)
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
            sizes = len(schema.treatments), len(schema.static_columns), schema.usual_steps
            self.summaries = Summaries(features, *sizes, estimated=False)
            inputs = features * self.summaries.channels, self.summaries.context_size
            self.embedding = Embedding(settings.members, *inputs, hidden, settings.feature_dropout)
            self.additive = AdditiveRisk(self.summaries) if self.predicts_risk else None
        self.readout, self.loss = StepReadout(hidden), OutcomeLoss(settings.focal_exponent)
        # One row for each member's trajectory; then, unless those serve, one for each lane's last state (eq. 22).
        self.final_rows = lanes if settings.directions == 2 or settings.trajectory_probe else 0
        self.weight_shape, self.weight_scale = (settings.members + self.final_rows, hidden + 1), 4 / hidden**0.5
        self.weight_information = 0.3
        self.gp = MultitaskGP(features, time_kernels("ou+ou+ou", schema.step, schema.usual_steps))
        self.gp.freeze()

    def story(self, batch: Batch) -> None:
        if batch.query == "replicate":
            return self._generate(batch)
        weights = None
        if self.needs_risk(batch):
            weights = self.readout_weights(batch, [self.embedding] if self.summaries else [])
        if self._needs_rollout(batch):
            with self.stays(batch):
                rollout = latents.from_prior(self, batch)
                self._score_measurements(batch, rollout)
                if weights is not None:
                    self._risk(batch, rollout, weights)
        if self.needs_emission(batch):
            mean, scale = remembered(batch, "estimates", lambda: self._estimates(batch, rollout))
            self.emit(batch, mean, scale)

    def infer(self, batch: Batch, propose: latents.Proposal, encoder: nn.Module | None = None) -> None:
        """The guide's side of the recurrence: draw each z_t from the Gaussian that `propose(rollout)` gives.

        `propose` returns a mean and a scale [lane, stay, latent]; it may read `rollout.evidence` and `rollout.hidden`.
        If all that it does is `Transition.encode`, naming its `encoder` lets training run fused.
        """
        if self._needs_rollout(batch):
            with self.stays(batch):
                latents.from_proposal(self, batch, propose, encoder)

    def stages(self) -> list[Stage]:
        terms = frozenset(self.weights) - {"emission"}
        stage = risk_stage(self.schema, terms, epochs=10, rate=3e-3)
        stage = replace(stage, name="vrnn", hide_rate=self.settings.hide_rate)
        if not self.predicts_risk:
            stage = replace(stage, judged_by=frozenset({"imputation"}))
        if self.settings.recipe == "paper":
            stage = replace(stage, epochs=80, batch_size=64, patience=20, decay=lambda at, _: 0.5 ** (at // 20))
            stage = replace(stage, optimizer=lambda p: torch.optim.RAdam(p, 1e-3, weight_decay=1e-3, foreach=True))
        rest = tuple(part for part in self.children() if part is not self.emission)
        emission = emission_stages(self.schema, self.emission, frozen=rest)
        return [stage, *(replace(later, main=False, epochs=8) for later in emission)]

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        if "attention" not in sites:
            return {}
        attention, valid = sites["attention"].reshape(-1, *batch.values.shape).mean(0), batch.valid[..., None]
        return {"attention": (("time", "feature"), (attention * valid).sum(0) / valid.sum(0))}

    @property
    def paths(self) -> int:
        return 2

    @property
    def capacity(self) -> tuple[int, int]:
        # Each step of the recurrence has a fixed cost, so long stays may take more memory to share it among many.
        steps, stays = super().capacity
        return 4 * steps, min(stays, max(steps // self.schema.usual_steps, 128))

    @property
    def has_final_readout(self) -> bool:
        return self.final_rows > 0

    @property
    def is_incremental(self) -> bool:
        return True

    def _needs_rollout(self, batch: Batch) -> bool:
        return not (batch.terms == {"emission"} and batch.cache)

    def _score_measurements(self, batch: Batch, rollout: Rollout) -> None:
        if self.scores(batch, "elbo"):
            mean, scale = (rollout.stacked(part).transpose(-4, -3) for part in ("mean", "scale"))
            values, mask = (part.permute(2, 0, 1, 3) for part in (rollout.values, rollout.mask))
            with latents.elbo_weight(self):
                pyro.sample("x", Measured(mean, scale, mask), obs=values)
            if batch.terms is None:
                pyro.deterministic("replicate", normal_draw(mean[..., 0, :, :], scale[..., 0, :, :]), 2)
        consistent = self.settings.directions == 2 and self.scores(batch, "consistency")
        if consistent or self.scores(batch, "imputation"):
            filled = rollout.in_time_order(rollout.stacked("filled"))
        if consistent:
            forward, backward = filled.chunk(2, -4)
            distance = ((forward - backward).abs().mean(-1).sum(-3) * batch.valid).sum(-1) / batch.valid.sum(-1)
            self.factor("consistency", -distance)
        if self.scores(batch, "imputation"):
            errors = (at_targets(filled, batch) - batch.target_values).abs()
            self.factor("imputation", -per_stay(errors.sum(-2), batch))

    def _risk(self, batch: Batch, rollout: Rollout, weights: Tensor) -> None:
        members, hidden = self.settings.members, rollout.stacked("hidden")
        keep = None if rollout.keep is None else rollout.keep[:, :, None]
        forward = hidden.detach() if self.settings.trajectory_probe else hidden
        forward = forward[..., :members, :, :, :] if self.settings.directions == 2 else forward
        forward = forward if keep is None else forward * keep[:members]
        last, inputs = batch.last[:, None], rollout.inputs
        if batch.query == "risk":
            forward, inputs = at_steps(forward, last), inputs and inputs.at_steps(last)
        log_factor, log_odds = self.outcome(
            batch, self.readout(weights[..., :members, :], forward, batch.static), inputs
        )
        if batch.query == "objective":
            steps = torch.arange(batch.steps, device=last.device)
            log_factor = (log_factor * self.step_weights(batch, steps)).sum(-1)
            log_odds = at_steps(log_odds[..., None], last)[..., 0]
        if self.final_rows and batch.query != "trajectory":
            final = rollout.last_hidden()
            scores = self.readout(weights[..., members:, :], final if keep is None else final * keep, batch.static)
            final_factor, by_lane = self.outcome(batch, scores, rollout.inputs and rollout.inputs.at_steps(last))
            log_factor, log_odds = (
                log_factor + final_factor[..., 0],
                by_lane.unflatten(-3, (self.settings.directions, -1)).mean(-4),
            )
        if batch.query == "objective":
            self.factor("outcome", log_factor)
        self.report_risk(log_odds)

    def _estimates(self, batch: Batch, rollout: Rollout) -> Tensor:
        """[2, ..., stay, time, feature] the lanes' mean x-hat and sigma; a forecast takes only forward lanes."""
        lanes = self.settings.members if batch.query == "forecast" else self.lanes
        if self.attention and batch.query == "imputation":
            with self.stays(batch):
                pyro.deterministic("attention", rollout.stacked("attention")[..., 0, :, :, :], event_dim=2)
        both = torch.stack([rollout.in_time_order(rollout.stacked(part)) for part in ("filled", "scale")])
        return both[..., :lanes, :, :, :].mean(-4)

    def _generate(self, batch: Batch) -> None:
        """The site "replicate": new stays, with each drawn x_t fed back where `batch.mask` has a measurement."""
        with self.stays(batch):
            shape, memory, drawn = plate_shape(), Memory(), []
            # The summaries take drawn values in, so each particle needs a copy of the stays.
            copies = batch.repeated(math.prod(shape[:-1]))
            transition, hidden = Transition(self), batch.values.new_zeros(self.lanes, len(copies), self.settings.hidden)
            for step in pyro.markov(range(batch.steps)):
                mean, scale = (
                    part.transpose(0, 1).unflatten(0, shape) for part in self.prior(transition.condition(hidden))
                )
                prior = unchecked_normal(mean, scale)
                latent = pyro.sample(f"z_{step}", prior.to_event(2)).expand(prior.batch_shape).flatten(0, -3)
                _, mean, scale = transition.decode(latent.transpose(0, 1), hidden, None)
                drawn.append(normal_draw(mean[0], scale[0])[:, None])
                blank = copies.step(step)
                rollout = Rollout(self, replace(blank, values=drawn[-1] * blank.mask, memory=memory))
                rollout.advance(latent)
                hidden, memory = rollout.hidden, memory.after(1)
            pyro.deterministic("replicate", torch.cat(drawn, 1).unflatten(0, shape), event_dim=2)
