"""What the models share: their data, the weighted terms of their objective, and the sites that `Posterior` reads."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import logit
from torch import Tensor, nn

from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.hiding import hide_for_training
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.time import Duration
from pyro_ehr.errors import SettingError
from pyro_ehr.gp import MultitaskGP, Solver
from pyro_ehr.gp.variogram import match_moments
from pyro_ehr.models.parameters import register
from pyro_ehr.models.settings import Settings
from pyro_ehr.models.sites import per_stay, unchecked_normal
from pyro_ehr.models.stage import Stage
from pyro_ehr.nn.additive import AdditiveRisk
from pyro_ehr.nn.emission import GaussianEmission, QuantileEmission, at_targets
from pyro_ehr.nn.outcome import OutcomeLoss
from pyro_ehr.nn.quantiles import pinball_loss
from pyro_ehr.nn.summaries import Inputs, Summaries

MODELS: dict[str, type["Model"]] = {}
# `from_cohort` reads starting values off at most this many steps of the training stays.
SAMPLE_STEPS = 50_000
# An additive model's weight in the log odds, beside a network's.
ADDITIVE_SHARE = 0.6


def registered_name(cls: type) -> str:
    """This package's classes go by their bare names, so that saved models outlive a move of the files."""
    return cls.__name__ if cls.__module__.startswith("pyro_ehr.") else f"user.{cls.__qualname__}"


class Model(nn.Module):
    """A Pyro model of a `Batch`. A subclass writes `story` and `stages`, and names its `PRESETS`.

    Attributes:
        schema: the features, scales and step, from the training cohort.
        settings: the sizes and options. They and the schema are all that `load` needs to rebuild the model.
        weights: the weight of each term of the objective; change them freely.
        gp: a multitask GP. It is the copula that ties imputed cells together.
        emission: the distribution of an imputed cell; see `nn.emission`.
        weight_shape, weight_scale: the shape of the read-out's weights, and their prior standard deviation.
        weight_information: the rough mean square of what each weight multiplies, for the guide's starting width.
    """

    PRESETS: ClassVar[Mapping[str, Any]]
    gp: MultitaskGP
    loss: OutcomeLoss
    weight_shape: tuple[int, int]
    weight_scale: float
    weight_information: float
    seed = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MODELS[registered_name(cls)] = cls

    def __init__(self, schema: Schema, settings: Settings) -> None:
        super().__init__()
        self.schema, self.settings, self.weights = schema, settings, dict(settings.weights)
        self.emission: nn.Module = GaussianEmission()
        if settings.emission == "quantile":
            self.emission = QuantileEmission(len(schema.features), len(schema.static_columns), schema.steps)
        self.additive: AdditiveRisk | None = None
        self.summaries: Summaries | None = None
        self._passes = 0

    @classmethod
    def from_cohort(
        cls, cohort: Cohort, preset: str = "default", step: Duration | None = None, seed: int = 0, **changes: Any
    ) -> Self:
        """Learn the features and their scales from `cohort` alone. `changes` override the preset's settings."""
        if preset not in cls.PRESETS:
            raise SettingError(f"unknown preset {preset!r}; choose from {list(cls.PRESETS)}")
        settings = cls.PRESETS[preset]
        known = [field.name for field in fields(settings)]
        if unknown := sorted(set(changes) - set(known)):
            raise SettingError(f"unknown settings {unknown}; {cls.__name__} has {known}")
        if unknown := sorted(set(changes.get("weights", ())) - set(settings.weights)):
            raise SettingError(f"unknown terms {unknown}; {cls.__name__} has {list(settings.weights)}")
        settings = replace(settings, **changes | {"weights": {**settings.weights, **changes.get("weights", {})}})
        schema = Schema.learn(cohort, settings.step if step is None else step, settings.tail, settings.unskew)
        # The order of the ids, not of the rows, picks the sample.
        by_id = cohort.stays[np.argsort(cohort.stays.astype(str))]
        sample = cohort.select(np.random.default_rng(0).permutation(by_id)[: max(1, SAMPLE_STEPS // schema.steps)])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = cls(schema, settings)  # type: ignore[call-arg]
        model.seed = seed
        with torch.no_grad():
            model.initialise(model.grid(sample))
        return model

    def initialise(self, sample: Grid) -> None:
        """Take starting values from some training stays."""
        match_moments(self.gp, sample.batch(np.arange(len(sample))), self.schema.step)
        if self.summaries:
            batch = sample.batch(np.arange(min(len(sample), max(1, SAMPLE_STEPS // 4 // self.schema.steps))))
            series, context = (part[batch.valid] for part in self.summaries(batch, None, self.estimate(batch)))
            self.summaries.standardise(series)
            if self.additive:
                self.additive.place_ramps(Inputs(self.summaries.standardised_(series), context))

    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """What the model adds to `Summaries`, if anything."""
        return None

    def story(self, batch: Batch) -> None:
        """The sample statements."""
        raise NotImplementedError

    def stages(self) -> list[Stage]:
        raise NotImplementedError

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        """Quantities worth a plot, each with the names of its axes, given the `sites` of an imputation of `batch`."""
        return {}

    def forward(self, batch: Batch) -> None:
        register(self, "model")
        self.story(batch)

    @property
    def predicts_risk(self) -> bool:
        return self.schema.labelled > 0

    @property
    def learns_emission(self) -> bool:
        return any(True for _ in self.emission.parameters())

    @property
    def paths(self) -> int:
        """How many draws of the per-stay latents a result needs."""
        return 1

    @property
    def capacity(self) -> tuple[int, int]:
        """The most steps, and stays, to score at once."""
        return (25_000 if self.device.type == "cpu" else 400_000) // self.paths, 4096

    @property
    def has_final_readout(self) -> bool:
        """Whether `predict` differs from the last step of `trajectory`."""
        return False

    @property
    def is_incremental(self) -> bool:
        """Whether one-step batches that share a `Memory` give what the whole stay would."""
        return False

    @property
    def device(self) -> torch.device:
        return self.gp.likelihood.raw_noise.device

    @property
    def dtype(self) -> torch.dtype:
        return self.gp.likelihood.raw_noise.dtype

    def grid(self, cohort: Cohort, extra_steps: int = 0) -> Grid:
        return Grid.of(cohort, self.schema, self.settings.own_times, extra_steps)

    def solver(self, batch: Batch) -> Solver:
        """The GP conditioned on `batch`. The runs that make up one result share it through the batch's cache."""
        if batch.cache is None or batch.query == "objective":
            return self.gp.condition(batch)
        if "solver" not in batch.cache:
            batch.cache["solver"] = self.gp.condition(batch)
        return batch.cache["solver"]

    def place(self, batch: Batch) -> Batch:
        """Move a batch to the model's device and precision."""
        return batch.to(self.device, self.dtype)

    def batches(self, cohort: Cohort, batch_size: int = 64, seed: int | None = None) -> Iterator[Batch]:
        """One pass over `cohort` for `SVI.step`. Without a seed, each call shuffles and hides cells anew."""
        if batch_size < 1:
            raise SettingError(f"batch_size must be at least 1, not {batch_size}")
        self.schema.check(cohort)
        self._passes += seed is None
        grid, rng = self.grid(cohort), np.random.default_rng([self._passes, 0] if seed is None else [seed, 1])
        hiding = self.settings.hide_rate, self.learns_emission
        return (
            self.place(hide_for_training(grid.batch(group), rng, *hiding)) for group in grid.groups(batch_size, rng)
        )

    def stays(self, batch: Batch) -> AbstractContextManager:
        """The plate of per-stay sites. It scales them up to the training cohort, so global sites need no scale."""
        positions = torch.arange(len(batch), device=batch.values.device)
        # Making a plate records a site under its name. Hiding that lets a story ask for this plate more than once.
        with pyro.poutine.block():
            return pyro.plate("stays", max(self.schema.stays, len(batch)), subsample=positions, dim=-1)

    def scores(self, batch: Batch, term: str) -> bool:
        """Whether this call is to add `term` to the objective."""
        return batch.query == "objective" and self.weights[term] > 0 and (batch.terms is None or term in batch.terms)

    def needs_risk(self, batch: Batch) -> bool:
        return self.predicts_risk and (batch.query in ("risk", "trajectory") or self.scores(batch, "outcome"))

    def factor(self, term: str, value: Tensor, name: str | None = None) -> None:
        pyro.factor(name or term, self.weights[term] * value)

    def sample_weights(self, distribution: dist.TorchDistribution) -> Tensor:
        """The site "weights", for model and guide alike. Returns [..., row, size]."""
        with pyro.poutine.scale(scale=max(self.weights["weights"], 1e-12)):
            weights = pyro.sample("weights", distribution)
        # Particles come with an axis of size 1 in the place of the stays.
        return weights if weights.dim() == 2 else weights.squeeze(-3)

    def readout_weights(self, batch: Batch, penalised: list[nn.Module]) -> Tensor:
        """Draw the read-out's weights, and score the Gaussian prior on the point-estimated `penalised` parts."""
        if self.scores(batch, "penalty"):
            matrices = [p for part in penalised for name, p in part.named_parameters() if "bias" not in name]
            log_prior = -self.precision / 2 * sum((p.square().sum() for p in matrices), batch.values.new_zeros(()))
            self.factor("penalty", log_prior + (self.additive.log_prior() if self.additive else 0))
        zeros = batch.values.new_zeros(self.weight_shape)
        return self.sample_weights(unchecked_normal(zeros, self.weight_scale).to_event(2))

    def step_weights(self, batch: Batch, steps: Tensor) -> Tensor:
        """The weight in the outcome's loss of a score at `steps` [stay, step]. A usual stay's steps weigh 1 together.

        It must not depend on the stay's own length, which would tilt early risks toward the outcomes of short stays.
        """
        usual, power = self.schema.usual_steps, self.settings.late_emphasis
        weight = (steps + 1).clamp(max=usual).to(batch.values.dtype) ** power
        return weight * (steps <= batch.last[:, None]) / sum(step**power for step in range(1, usual + 1))

    def outcome(self, batch: Batch, scores: Tensor, inputs: Inputs | None) -> tuple[Tensor, Tensor]:
        """From the read-out's `scores` [..., row, stay, step]: their log factor [..., stay, step], and their log odds.

        Each row, and each additive model on `inputs`, has a loss of its own. They meet only in the log odds, which have
        a row for every pairing of the two, so that their disagreement widens the interval.
        """
        scores, labels = scores + self.base_score, batch.labels[:, None]
        log_odds, log_factor = self.loss.log_odds(scores), torch.zeros_like(labels)
        wanted = self.scores(batch, "outcome")
        if wanted:
            log_factor = self.loss.log_factor(scores, labels).sum(-3)
        if self.additive and inputs:
            additive = self.additive(inputs) + float(logit(self.schema.event_rate))
            log_odds = (
                (1 - ADDITIVE_SHARE) * log_odds.unsqueeze(-3) + ADDITIVE_SHARE * additive.unsqueeze(-4)
            ).flatten(-4, -3)
            if wanted:
                log_factor = log_factor + OutcomeLoss().log_factor(additive, labels).sum(-3)
        return log_factor * batch.labelled[:, None], log_odds

    def report_risk(self, log_odds: Tensor) -> None:
        """From [..., member, stay, step] to the site "log_odds" [..., stay, member, step]."""
        pyro.deterministic("log_odds", log_odds.transpose(-3, -2), event_dim=2)

    def needs_emission(self, batch: Batch) -> bool:
        return batch.query in ("imputation", "forecast") or (self.learns_emission and self.scores(batch, "emission"))

    def emit(self, batch: Batch, mean: Tensor, scale: Tensor) -> None:
        """Impute `batch.targets` from the model's estimates [..., stay, time, feature]; see `nn.emission`."""
        knots = self.emission(mean, scale, batch)
        if batch.query != "objective":
            pyro.deterministic("knots", knots.unsqueeze(-3), event_dim=2)
            return
        # In units of the estimate's own spread, so that the long gaps do not drown out the short ones.
        loss = pinball_loss(knots, batch.target_values) / at_targets(scale, batch).detach().clamp(min=0.1)
        with self.stays(batch):
            self.factor("emission", -per_stay(loss, batch))

    @property
    def precision(self) -> float:
        """Of the prior on the risk networks' weights. The full one would silence them in a small cohort."""
        return self.settings.precision * min(1, self.schema.labelled / 2000) ** 0.5

    @cached_property
    def base_score(self) -> float:
        return self.loss.score_for(self.schema.event_rate)
