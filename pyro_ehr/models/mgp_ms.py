"""MGP-MS (Zhang et al., 2022): a multitask GP whose posterior feeds a Transformer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.gp import MultitaskGP, Solver, time_kernels
from pyro_ehr.models.base import Model
from pyro_ehr.models.settings import Settings
from pyro_ehr.models.sites import plate_shape, remembered, unchecked_normal
from pyro_ehr.models.stage import Stage, adam, emission_stages, risk_stage
from pyro_ehr.nn.additive import AdditiveRisk
from pyro_ehr.nn.heads import ConvolutionHead, GRUHead, TransformerHead, sinusoidal_positions
from pyro_ehr.nn.outcome import OutcomeLoss
from pyro_ehr.nn.risk import Embedding, StepReadout, TriangularReadout
from pyro_ehr.nn.summaries import Inputs, Summaries, at_steps

TERMS = {"measurements": 1.0, "emission": 1.0, "outcome": 1.0, "weights": 1.0, "penalty": 1.0}
# The default head looks back over about this many tokens of a usual stay.
TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class MGPMSSettings(Settings):
    """Attributes, beside those of `Settings`:

    kernel: a sum of "ou", "matern32", "matern52" and "se"; each term has its own feature covariance.
    draws: Monte Carlo draws of the grid for each stay. With 0 the head gets the posterior mean and spread.
    joint: whether the outcome's gradient reaches the GP.
    head: the sequence network; `width`, `layers`, `heads` and `feed_forward` are its sizes.
    readout: "triangular" is the paper's, with weights for each step; "step" reads the newest token alone.
    class_weights: whether both classes weigh the same in the loss.
    """

    kernel: str = "ou+ou+ou"
    draws: int = 0
    joint: bool = False
    head: Literal["transformer", "gru", "tcn"] = "transformer"
    width: int = 96
    layers: int = 1
    heads: int = 2
    feed_forward: int = 96
    readout: Literal["step", "triangular"] = "step"
    class_weights: bool = False


class MGPMS(Model):
    """p(x) p(f | x) p(y | f, w) p(w), with the head's input at t conditioned only on the data up to t.

    Sites: "weights" (w); in the plate "stays", "measurements" (the GP's marginal likelihood of x), "paths" (standard
    normal noise that Matheron's rule turns into exact draws of f, if `draws` > 0), "outcome" and "emission".
    Parts to replace: `gp`, `head`, `readout`, `emission`.
    """

    PRESETS = {  # noqa: RUF012
        "default": MGPMSSettings(weights=TERMS, members=4),
        "paper": MGPMSSettings(
            weights=TERMS | {"emission": 0.0, "penalty": 0.0},
            step=4.0,
            unskew=False,
            emission="gaussian",
            summaries=False,
            feature_dropout=0.0,
            dropout=0.3,
            late_emphasis=0.0,
            hide_rate=0.0,
            recipe="paper",
            kernel="se",
            draws=50,
            joint=True,
            width=512,
            layers=6,
            heads=8,
            feed_forward=2048,
            readout="triangular",
            class_weights=True,
        ),
    }
    settings: MGPMSSettings

    def __init__(self, schema: Schema, settings: MGPMSSettings) -> None:
        super().__init__(schema, settings)
        features, treatments, static = len(schema.features), len(schema.treatments), len(schema.static_columns)
        self.gp = MultitaskGP(features, time_kernels(settings.kernel, schema.step, schema.usual_steps))
        if not self.predicts_risk:
            return
        series, context, width = features, treatments, settings.width
        if settings.summaries:
            self.summaries = Summaries(features, treatments, static, schema.usual_steps, estimated=True)
            series, context = features * self.summaries.channels, self.summaries.context_size
            self.additive = AdditiveRisk(self.summaries)
        self.embedding = Embedding(
            settings.members, series, context, width, settings.feature_dropout, 3.0 if self.summaries else 1.0
        )
        self.head = _head(settings)
        triangular = settings.readout == "triangular"
        self.readout = TriangularReadout(width, schema.steps, static) if triangular else StepReadout(width)
        self.weight_shape = settings.members, self.readout.size
        self.weight_scale = (1 if triangular else 2) / self.readout.size**0.5
        self.weight_information = 4.0 if triangular else 0.5
        self.loss = OutcomeLoss(positive_weight=1 / schema.event_rate - 1 if settings.class_weights else 1.0)
        # Summaries cover the steps in between, so tokens can be far apart; each step still gets its own risk.
        self.stride = max(1, round(schema.usual_steps / TOKENS)) if self.summaries and not triangular else 1

    def story(self, batch: Batch) -> None:
        solver = cache(lambda: self.solver(batch))
        if self.scores(batch, "measurements"):
            if any(True for _ in self.gp.named_priors()):
                self.factor("measurements", torch.as_tensor(self.gp.log_hyperprior()), name="kernel_prior")
            with self.stays(batch):
                self.factor("measurements", solver().log_likelihood())
        if self.needs_risk(batch):
            weights = self.readout_weights(batch, [self.embedding, self.head])
            with self.stays(batch):
                self._risk(batch, solver, weights)
        if self.needs_emission(batch):
            mean, scale = remembered(batch, "smoothed", lambda: self._smoothed(solver))
            self.emit(batch, mean, scale)
        if batch.query == "replicate" or (batch.query == "objective" and batch.terms is None):
            self._replicate(batch, solver())

    def sample_paths(self, batch: Batch) -> Tensor:
        """The site "paths", inside `stays`. The exact posterior is its prior, so model and guide both call this."""
        # `Posterior` brings its own axis of draws.
        draws = self.settings.draws if batch.query == "objective" else 1
        zeros = batch.values.new_zeros(()).expand(draws, *self.gp.noise_shape(batch))
        return pyro.sample("paths", unchecked_normal(zeros, 1.0).to_event(3))

    def stages(self) -> list[Stage]:
        settings, stays = self.settings, self.schema.stays
        gp, outcome = frozenset({"measurements"}), frozenset({"outcome"})
        # The filter's memory for the gradient grows with the steps and the square of its state.
        batch_size = int(np.clip(2e8 / self.schema.steps / (3 * self.gp.features) ** 2 / 4, 1, 16))
        per_epoch = min(stays, 80 * batch_size)
        epochs = int(np.clip(160 * batch_size // per_epoch, 4, 12))
        alone = not self.predicts_risk and not self.learns_emission
        first = Stage("gp", gp, gp, epochs, batch_size, adam(0.02), stays=per_epoch, main=alone)
        emission = emission_stages(self.schema, self.emission, frozen=(self.gp,))
        if not self.predicts_risk:
            return [first, *emission]
        risk = risk_stage(self.schema, outcome | {"weights", "penalty"}, epochs=10, rate=1.5e-3)
        if settings.recipe == "paper":
            # The paper gives 0.03, far above the rates at which Adam trains a Transformer of this size.
            risk = replace(
                risk,
                epochs=100,
                batch_size=50,
                optimizer=adam(3e-4, 1e-3),
                decay=lambda at, _: 0.95 ** int(at),
                patience=10,
            )
        if settings.joint:
            return [replace(risk, terms=risk.terms | gp), *emission]
        return [first, *emission, replace(risk, frozen=(self.gp,), reuse=1_000_000)]

    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        mean, spread = _mean_and_spread(self.solver(batch))
        return mean, spread

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        return {"correlation": (("feature", "other_feature"), self.gp.feature_correlation())}

    @property
    def paths(self) -> int:
        return max(self.settings.draws, 1)

    @property
    def capacity(self) -> tuple[int, int]:
        return super().capacity[0], self.gp.stays_at_once

    @property
    def is_incremental(self) -> bool:
        parts = isinstance(self.head, TransformerHead) and isinstance(self.readout, StepReadout)
        return parts and self.gp.is_markov and not self.settings.draws

    def _risk(self, batch: Batch, solver: Callable[[], Solver], weights: Tensor) -> None:
        if isinstance(self.readout, TriangularReadout) and batch.steps > self.readout.steps:
            raise LimitError(
                f"the triangular read-out has weights for {self.readout.steps} steps and a stay has {batch.steps}; "
                "use `cohort.until`, or readout='step'"
            )
        steps = self._token_steps(batch)
        known = steps.clamp(max=batch.steps - 1)
        inputs = self._inputs(batch, known, *self.filtered(batch, solver))
        tokens = self.embedding(inputs, torch.Generator().manual_seed(batch.seed))
        if self.summaries:
            tokens = F.gelu(tokens)
        else:
            tokens = tokens + sinusoidal_positions((known + batch.start).to(tokens.dtype), tokens.shape[-1])
        scores = self.readout(weights, self._encoded(batch, tokens).movedim(0, -4), batch.static)
        log_factor, log_odds = self.outcome(batch, scores, inputs)
        if batch.query == "objective":
            if self.settings.draws:
                log_factor, log_odds = log_factor.mean(0), log_odds.mean(0)
            self.factor("outcome", (log_factor * self.step_weights(batch, steps)).sum(-1) * self.stride)
        if batch.query == "trajectory":
            self.report_risk(log_odds[..., : batch.steps])
        else:
            newest = ((steps <= batch.last[:, None]).sum(-1, keepdim=True) - 1).clamp(min=0)
            self.report_risk(log_odds.gather(-1, newest.expand(*log_odds.shape[:-1], 1)))

    def _token_steps(self, batch: Batch) -> Tensor:
        """[stay, token]: every step for a trajectory, else every `stride`-th, in phase with the last or at random."""
        count, device = -(-batch.steps // self.stride), batch.values.device
        if batch.query == "trajectory" or batch.memory:
            return torch.arange(1 if batch.memory else count * self.stride, device=device).expand(len(batch), -1)
        phase = batch.last % self.stride
        if self.training and batch.query == "objective":
            phase = torch.from_numpy(np.random.default_rng(batch.seed).integers(self.stride, size=len(batch))).to(
                device
            )
        return phase[:, None] + self.stride * torch.arange(count, device=device)

    def filtered(self, batch: Batch, solver: Callable[[], Solver]) -> tuple[Tensor, Tensor]:
        """Given the data up to each step, the grid [..., stay, time, feature], drawn or as its mean, and its spread.

        In the objective, the Monte Carlo draws add a first axis.
        """
        if self.settings.draws:
            noise = self.sample_paths(batch).movedim(-3, 0)
            grid = solver().draws(noise if batch.query == "objective" else noise[0], causal=True)
            spread = solver().variance(causal=True).sqrt() if self.summaries else grid
        else:
            grid, spread = remembered(batch, "filtered", lambda: _mean_and_spread(solver()))
        return (grid, spread) if self.settings.joint else (grid.detach(), spread.detach())

    def _inputs(self, batch: Batch, steps: Tensor, grid: Tensor, spread: Tensor) -> Inputs:
        if self.summaries:
            return self.summaries(batch, steps, (grid, spread))
        return Inputs(at_steps(grid, steps).unsqueeze(-2), at_steps(batch.treatments, steps))

    def _encoded(self, batch: Batch, tokens: Tensor) -> Tensor:
        """Run the head on `tokens` [member, ..., stay, token, width]. Steps of different phase never meet."""
        sequences = tokens.flatten(1, -3)
        if batch.memory:
            key = f"attention.{batch.start % self.stride}"
            batch.memory.present[key] = dict(batch.memory.past.get(key, {}))
            return self.head(sequences, batch.memory.present[key]).view(tokens.shape)
        phases = self.stride if batch.query == "trajectory" else 1
        apart = sequences.unflatten(2, (-1, phases)).transpose(2, 3)
        return self.head(apart.flatten(1, 2)).reshape(apart.shape).transpose(2, 3).reshape(tokens.shape)

    @torch.no_grad()
    def _smoothed(self, solver: Callable[[], Solver]) -> Tensor:
        mean = solver().mean(causal=False)
        # A learned emission does as well with the filtered variance, at half the cost.
        variance = solver().variance(causal=self.learns_emission)
        return torch.stack([mean, (variance + self.gp.likelihood.noise).sqrt()])

    @torch.no_grad()
    def _replicate(self, batch: Batch, solver: Solver) -> None:
        with self.stays(batch):
            noise = batch.values.new_empty(*plate_shape(), *self.gp.noise_shape(batch)).normal_()
            process = solver.prior_draws(noise)
            pyro.deterministic("replicate", process + torch.randn_like(process) * self.gp.likelihood.noise.sqrt(), 2)


def _mean_and_spread(solver: Solver) -> Tensor:
    return torch.stack([solver.mean(causal=True), solver.variance(causal=True).sqrt()])


def _head(settings: MGPMSSettings) -> nn.Module:
    members, width, layers, dropout = settings.members, settings.width, settings.layers, settings.dropout
    if settings.head == "gru":
        return GRUHead(members, width, layers, dropout)
    if settings.head == "tcn":
        return ConvolutionHead(members, width, max(layers, 3), dropout)
    if width % settings.heads:
        raise SettingError(f"width={width} must be a multiple of heads={settings.heads}")
    return TransformerHead(members, width, layers, settings.heads, settings.feed_forward, dropout)
