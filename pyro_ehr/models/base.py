"""What the models share: their data, the weighted terms of their objective, and the sites that `Posterior` reads."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import logit
from torch import Tensor, nn

from pyro_ehr.arguments import whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.hiding import hide_for_training
from pyro_ehr.data.onsets import in_steps
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.time import Duration, step_index
from pyro_ehr.data.training_stays import TrainingStays
from pyro_ehr.errors import SettingError
from pyro_ehr.gp import MultitaskGP, Solver, time_kernels
from pyro_ehr.gp.variogram import match_moments
from pyro_ehr.models import stages
from pyro_ehr.models.additive import Additive, plenty
from pyro_ehr.models.additive_hazards import AdditiveHazards
from pyro_ehr.models.experts import Risk, Weights, aligned, judge, judge_in_time
from pyro_ehr.models.parameters import register
from pyro_ehr.models.point_additive import PointAdditive
from pyro_ehr.models.settings import Settings
from pyro_ehr.models.sites import per_stay, predicting, unchecked_normal
from pyro_ehr.models.start import SAMPLE_STEPS, longest_horizon, sample_of, start_summaries
from pyro_ehr.nn.emission import GaussianEmission, QuantileEmission, at_targets
from pyro_ehr.nn.quantiles import pinball_surprise
from pyro_ehr.nn.summaries import Inputs, Summaries
from pyro_ehr.outcomes import Binary, Hazard
from pyro_ehr.runtime import HOST, seeded

MODELS: dict[str, type[Model]] = {}


def registered_name(cls: type) -> str:
    """This package's classes go by their bare names, so that saved models outlive a move of the files."""
    return cls.__name__ if cls.__module__.startswith("pyro_ehr.") else f"user.{cls.__qualname__}"


class Model(nn.Module):
    """A Pyro model of a `Batch`. A subclass builds its parts and writes `story`.

    Attributes:
        schema: the features, scales and step, from the training cohort.
        settings: the sizes and options. They and the schema are all that `load` needs to rebuild the model.
        weights: the weight of each term of the objective; change them freely.
        outcome: the likelihood of the network's scores.
        hazard: for outcomes in time, their baseline and the form of their hazards; otherwise None.
        outputs: how many scores each member gives at a step: 1, or two for each kind of event.
        gp: the copula that ties imputed cells together. A model may bring a GP of its own for that.
        emission: the distribution of an imputed cell; see `nn.emission`.
        weight_shape, weight_scale: the shape of the read-out's weights, and their prior standard deviation.
    """

    PRESETS: ClassVar[Mapping[str, Any]] = {"default": Settings()}
    # Whether `story` observes `Risk.onsets`, and the read-out gives `outputs` scores.
    LEARNS_ONSETS: ClassVar[bool] = False
    weight_shape: tuple[int, int]
    # The rough mean square of what each weight multiplies, for the guide's starting width.
    weight_information = 0.5
    # How many draws of the per-stay latents a result needs.
    paths = 1
    # Whether `predict` differs from the last step of `trajectory`.
    has_final_readout = False
    seed = 0
    base_score: Tensor
    emission_is_trained: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MODELS[registered_name(cls)] = cls

    def __init__(
        self, schema: Schema, settings: Settings, outcome: Binary | None = None, gp: MultitaskGP | None = None
    ) -> None:
        super().__init__()
        self.schema, self.settings, self.weights = schema, settings, dict(settings.weights)
        self.outcome, features = outcome or Binary(), len(schema.features)
        kernels = "ou+ou+ou", schema.step, schema.usual_steps
        self.gp = gp or MultitaskGP(features, time_kernels(*kernels)).requires_grad_(False)
        self.emission: nn.Module = GaussianEmission()
        if settings.emission == "quantile":
            self.emission = QuantileEmission(features, len(schema.static_columns), schema.steps)
        self.hazard, self.outputs = None, 2 * len(schema.onsets) or 1
        if settings.horizon:
            self.hazard = Hazard(list(schema.onsets.values()), schema.steps, round(settings.horizon / schema.step))
        self.additive: Additive | AdditiveHazards | PointAdditive | None = None
        self.summaries: Summaries | None = None
        self.register_buffer("base_score", self.outcome.score(torch.tensor(self.base_log_odds)))
        self.register_buffer("emission_is_trained", torch.tensor(False))
        self._passes, self.training_stays = 0, TrainingStays()

    @classmethod
    def from_cohort(
        cls,
        cohort: Cohort,
        preset: str = "default",
        step: Duration | None = None,
        seed: int = 0,
        *,
        horizon: Duration | None = None,
        **changes: Any,
    ) -> Self:
        """Learn the features and their scales from `cohort` alone. `changes` override the preset's settings.

        For outcomes in time, `horizon` is the longest that a risk can be asked for; by default 24 steps or 24 hours,
        whichever is longer.
        """
        if preset not in cls.PRESETS:
            raise SettingError(f"unknown preset {preset!r}; choose from {list(cls.PRESETS)}")
        timed = isinstance(cohort, Cohort) and cohort.onsets is not None
        if timed and not cls.LEARNS_ONSETS:
            raise SettingError(f"{cls.__name__} has no likelihood for outcomes in time; use `cohort.landmark`")
        if horizon is not None and not timed:
            raise SettingError("horizon= is for outcomes in time, and this cohort has none; see `Cohort.with_onsets`")
        settings = (cls.PRESETS[preset].in_time() if timed else cls.PRESETS[preset]).changed(changes, cls.__name__)
        schema = Schema.learn(cohort, settings.step if step is None else step, settings.tail, settings.unskew)
        if timed:
            settings = replace(settings, horizon=longest_horizon(cohort, horizon, schema.step))
        cohort = schema.conform(cohort)[0]
        # On the host, so that a seed gives one model whatever the device.
        with seeded(seed, HOST), HOST, torch.no_grad():
            model = cls(schema, settings)
            model.seed, model.training_stays.built_from = seed, cohort.fingerprints()
            model.initialise(model.grid(sample_of(cohort, schema.usual_steps)))
            if model.hazard:
                lengths = step_index(cohort.lengths, schema.step) + 1
                model.hazard.tabulate(lengths, in_steps(cohort.onsets, cohort.kinds, schema.step))
        return model.to(torch.get_default_device())

    def initialise(self, sample: Grid) -> None:
        """Take starting values from some training stays."""
        in_one_batch = min(len(sample), max(1, SAMPLE_STEPS // self.schema.steps))
        match_moments(self.gp, sample.batch(np.arange(in_one_batch)), self.schema.step)
        if self.summaries:
            start_summaries(self, self.summaries, sample)

    def for_network(self, inputs: Inputs) -> Inputs:
        return self.additive.weigh(inputs) if self.additive else inputs

    def add_summaries(self, estimated: bool) -> Summaries:
        """Give the model running summaries and, as its settings say, the additive expert on them."""
        schema = self.schema
        sizes = len(schema.features), len(schema.treatments), len(schema.static_columns), schema.usual_steps
        self.summaries = Summaries(*sizes, estimated, self.settings.extremes, schema.steps if self.hazard else 0)
        if self.predicts_risk and self.settings.additive == "point":
            self.additive = PointAdditive(self.summaries)
        elif self.predicts_risk and self.settings.additive:
            self.additive = (AdditiveHazards if self.hazard else Additive)(self.summaries, schema, self.settings)
        return self.summaries

    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """What the model adds to `Summaries`, if anything."""
        return None

    def story(self, batch: Batch) -> Any:
        """The sample statements. Returns the state that a later batch can go on from, or None."""
        raise NotImplementedError

    def generate(self, batch: Batch) -> None:
        """The site "replicate" [..., stay, time, feature]: stays drawn from the model alone."""
        raise NotImplementedError

    def offset(self, batch: Batch) -> Tensor | float:
        """Log odds that broadcast to [..., stay, step], added to every expert. It may call `pyro.sample`."""
        return 0.0

    def stages(self) -> list[stages.Stage]:
        """The plan of `fit`."""
        return stages.all_then_emission(self)

    def diagnostics(self, batch: Batch, sites: Mapping[str, Tensor]) -> dict[str, tuple[tuple[str, ...], Tensor]]:
        """Quantities worth a plot, each with the names of its axes, given the `sites` of an imputation of `batch`."""
        return {}

    def forward(self, batch: Batch) -> Any:
        if any(frame.f_globals.get("__name__") == "pyro.ops.jit" for frame, _ in traceback.walk_stack(None)):
            raise SettingError(
                "a Jit ELBO cannot run this model: it would fix one batch's stays and steps in its trace, and batches "
                "differ in both. Use TraceMeanField_ELBO or Trace_ELBO"
            )
        register(self, "model")
        self.training_stays.gradient_passes += batch.is_training and torch.is_grad_enabled()
        try:
            return self.generate(batch) if batch.query == "replicate" else self.story(batch)
        finally:
            batch.memo.clear()

    @property
    def predicts_risk(self) -> bool:
        return self.schema.labelled > 0

    @property
    def additives(self) -> list[Additive]:
        """The Bayesian additive expert of the label, or of each kind of event."""
        return [part for part in self.additive.modules() if isinstance(part, Additive)] if self.additive else []

    @property
    def learns_emission(self) -> bool:
        return any(True for _ in self.emission.parameters())

    @property
    def has_offset(self) -> bool:
        return getattr(self.offset, "__func__", None) is not Model.offset

    @property
    def base_log_odds(self) -> float:
        return float(logit(self.schema.event_rate)) if self.predicts_risk and not self.hazard else 0.0

    @property
    def weight_scale(self) -> float:
        return self.settings.readout_scale / self.weight_shape[1] ** 0.5

    @property
    def precision(self) -> float:
        """Of the prior on the risk networks' weights. The full one would silence them in a small cohort."""
        return self.settings.precision * min(1, self.schema.labelled / 2000) ** 0.5

    @property
    def capacity(self) -> tuple[int, int]:
        """The most steps, and stays, to score at once."""
        return (25_000 if self.device.type == "cpu" else 400_000) // self.paths, 4096

    @property
    def device(self) -> torch.device:
        return self.base_score.device

    @property
    def dtype(self) -> torch.dtype:
        return self.base_score.dtype

    def grid(self, cohort: Cohort, extra_steps: int = 0) -> Grid:
        return Grid.of(cohort, self.schema, self.settings.own_times, extra_steps)

    def solver(self, batch: Batch, past: Any = None) -> Solver:
        """The GP conditioned on `batch`. A result's story and its copula share it through the batch's cache."""
        if batch.cache is None or batch.is_training:
            return self.gp.condition(batch, past)
        if "solver" not in batch.cache:
            # Without the cache, which would then hold itself.
            batch.cache["solver"] = self.gp.condition(replace(batch, cache=None), past)
        return batch.cache["solver"]

    def place(self, batch: Batch) -> Batch:
        """Move a batch to the model's device and precision."""
        return batch.to(self.device, self.dtype)

    def batches(
        self, cohort: Cohort, batch_size: int = 64, seed: int | None = None, shuffle: bool = True
    ) -> Iterator[Batch]:
        """One pass over `cohort` for `SVI.step`. Without a seed, each call shuffles and hides cells anew.

        With `shuffle=False` the stays keep their order and no cell is hidden, as `Predictive` needs.
        """
        size = whole_number("batch_size", batch_size, 1)
        self.schema, cohort = self.training_stays.admit(self.schema, cohort)
        grid = self.grid(cohort)
        if not shuffle:
            groups = np.split(np.arange(len(grid)), range(size, len(grid), size))
            return self.training_stays.watching(cohort, (self.place(grid.batch(group)) for group in groups))
        self._passes += seed is None
        rng = np.random.default_rng([self._passes, 0] if seed is None else [seed, 1])
        hiding = self.settings.hide_rate, self.learns_emission
        hidden = (hide_for_training(grid.batch(group), rng, *hiding) for group in grid.groups(size, rng))
        return self.training_stays.watching(cohort, map(self.place, hidden))

    def stays(self, batch: Batch) -> AbstractContextManager:
        """The plate of per-stay sites. It scales them up to the training cohort, so global sites need no scale."""
        positions = torch.arange(len(batch), device=batch.values.device)
        # Making a plate records a site under its name. Hiding that lets a story ask for this plate more than once.
        with pyro.poutine.block():
            return pyro.plate("stays", max(self.schema.stays, len(batch)), subsample=positions, dim=-1)

    def covers(self, batch: Batch, term: str) -> bool:
        """Whether `term` is part of the objective that this batch is for."""
        return batch.is_training and self.weights[term] > 0 and (batch.terms is None or term in batch.terms)

    def scores(self, batch: Batch, term: str) -> bool:
        """Whether this call is to add `term` to the objective."""
        return self.covers(batch, term) and not predicting()

    def term(self, batch: Batch, name: str) -> AbstractContextManager:
        """Give the sites within the weight of the term `name`. Where training leaves it out, hide the observed ones."""
        handlers = ExitStack()
        handlers.enter_context(pyro.poutine.scale(scale=max(self.weights[name], 1e-12)))
        if batch.is_training and not self.covers(batch, name):
            handlers.enter_context(pyro.poutine.block(hide_fn=lambda site: bool(site.get("is_observed"))))
        return handlers

    def factor(self, term: str, value: Tensor, name: str | None = None) -> None:
        pyro.factor(name or term, self.weights[term] * value)

    def needs_risk(self, batch: Batch) -> bool:
        return self.predicts_risk and (batch.query in ("risk", "trajectory") or self.covers(batch, "outcome"))

    def needs_network(self, batch: Batch) -> bool:
        return self.needs_risk(batch) and "network" in batch.experts

    def needs_additive(self, batch: Batch) -> bool:
        return self.needs_risk(batch) and "additive" in batch.experts

    def sample_weights(self, distribution: dist.TorchDistribution, batch: Batch | None = None) -> Tensor:
        """For a guide: draw "weights" [..., row, size] from `distribution`, and "effects" from their own posterior."""
        weights = self._sample_readout(distribution)
        if self.additive and (batch is None or self.needs_additive(batch)):
            self.additive.sample_posterior()
        return weights

    def _sample_readout(self, distribution: dist.TorchDistribution) -> Tensor:
        with pyro.poutine.scale(scale=max(self.weights["weights"], 1e-12)):
            weights = pyro.sample("weights", distribution)
        # Particles come with an axis of size 1 in the place of the stays.
        return weights if weights.dim() == 2 else weights.squeeze(-3)

    def readout_weights(self, batch: Batch, penalised: Sequence[nn.Module] = ()) -> Weights:
        """p(w): draw the risk's global sites, and score the priors on `penalised` parts and the additive scales."""
        if self.scores(batch, "penalty"):
            matrices = [p for part in penalised for name, p in part.named_parameters() if "bias" not in name]
            log_prior = -self.precision / 2 * sum((p.square().sum() for p in matrices), batch.values.new_zeros(()))
            self.factor("penalty", log_prior + (self.additive.log_prior() if self.additive else 0))
        prior = unchecked_normal(batch.values.new_zeros(self.weight_shape), self.weight_scale)
        readout = self._sample_readout(prior.to_event(2))
        effects = self.additive.sample_prior() if self.additive and self.needs_additive(batch) else None
        if not self.has_offset:
            return Weights(readout, effects, None)
        try:
            offset = self.offset(batch)
        except (LookupError, TypeError, ValueError) as error:
            if batch.ids[0] is not None:
                raise
            raise SettingError(
                f"`offset` failed ({error!r}) on a stay whose id is None. `save`, `load` and a monitor without `stay=` "
                "run the model on such a stay; give it a value, as with site_of.get(stay, 0)"
            ) from error
        offset = aligned(torch.as_tensor(offset, dtype=self.dtype, device=self.device), readout, batch)
        with self.stays(batch):
            return Weights(readout, effects, pyro.deterministic("offset", offset, event_dim=1))

    def step_weights(self, batch: Batch, steps: Tensor, additive: bool = False) -> Tensor:
        """The weight in the outcome's loss of a score at `steps` [stay, step]. A usual stay's steps weigh 1 together.

        It must not depend on the stay's own length, which would tilt early risks toward the outcomes of short stays.
        For outcomes in time each step is an origin with outcomes of its own, and weighs 1.
        """
        if self.hazard:
            return (steps <= batch.last[:, None]).to(batch.values.dtype)
        usual, power = self.schema.usual_steps, self.settings.late_emphasis
        if additive:
            # Its weights drift with time, so early steps cost the late ones nothing, if there are events to learn both
            # from. Few are spent on the window's end.
            power *= 4 - 3.5 * plenty(self.schema.events) if self.schema.window else 0.5
        weight = (steps + 1).clamp(max=usual).to(batch.values.dtype) ** power
        return weight * (steps <= batch.last[:, None]) / sum(step**power for step in range(1, usual + 1))

    def experts(
        self,
        batch: Batch,
        w: Weights,
        scores: Tensor | None,
        inputs: Inputs | None = None,
        steps: Tensor | None = None,
        stride: int = 1,
    ) -> Risk:
        """The network's `scores` [..., row, stay, step] and the additive expert's, on `inputs`, as one `Risk`.

        `steps` [stay, step] says which steps they are for, by default all, and each stands for `stride` of them.
        """
        if steps is None:
            steps = torch.arange(batch.steps, device=batch.values.device).expand(len(batch), -1)
        weight, additive = self.step_weights(batch, steps) * stride, None
        if self.additive and inputs and self.needs_additive(batch):
            additive = self.additive(inputs, w.effects) + self.base_log_odds
        if self.hazard:
            if self.outcome != Binary():
                raise SettingError("`model.outcome` is a label's likelihood, and has no effect on outcomes in time")
            share = (
                torch.stack([one.share for one in self.additives])
                if self.additive
                else self.base_score.new_ones(self.hazard.kinds)
            )
            network = [] if scores is None else [(scores, self._unless_withheld(batch, weight), share)]
            beside = [] if additive is None else [(additive, weight, 1 - share)]
            return judge_in_time(batch, self.hazard, network + beside, w.offset, steps)
        risk = None
        if additive is not None:
            own_weight = self.step_weights(batch, steps, additive=True) * stride
            risk = judge(batch, Binary(), additive, w.offset, steps, own_weight)
        if scores is not None:
            risk = self.judge_network(batch, w, scores, steps, weight).beside(risk)
        assert risk is not None
        return risk

    def judge_network(self, batch: Batch, w: Weights, scores: Tensor, steps: Tensor, weight: Tensor) -> Risk:
        weight = self._unless_withheld(batch, weight, scores.shape[-3] // self.settings.members)
        return judge(batch, self.outcome, scores + self.base_score, w.offset, steps, weight)

    def _unless_withheld(self, batch: Batch, weight: Tensor, rows_of_a_member: int = 1) -> Tensor:
        if batch.withheld is None:
            return weight
        member = torch.arange(self.settings.members, device=weight.device).repeat(rows_of_a_member)
        return weight * (member[:, None] != batch.withheld)[..., None]

    def read_out(self, readout: nn.Module, weights: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """`readout` once for each of the `outputs`: its rows of `weights` and of the result lie together."""
        return torch.cat([readout(own, hidden, batch.static) for own in weights.chunk(self.outputs, -2)], -3)

    def report_risk(self, log_odds: Tensor) -> None:
        """From [..., row, stay, step] to the site "log_odds" [..., stay, row, step]. `Predictive` gets an outcome."""
        pyro.deterministic("log_odds", log_odds.transpose(-3, -2), event_dim=2)
        if predicting() and not self.hazard:
            assert not isinstance(self.additive, AdditiveHazards)
            rows = log_odds[..., -1].mT
            self.outcome.replicate(self.additive.centre(rows) if self.additive else rows.mean(-1))

    def needs_emission(self, batch: Batch) -> bool:
        return batch.query in ("imputation", "forecast") or (self.learns_emission and self.scores(batch, "emission"))

    def reshapes_estimates(self, batch: Batch) -> bool:
        """Whether a learned emission is in use. One that was never trained would only spoil the model's estimates."""
        return self.learns_emission and (batch.is_training or bool(self.emission_is_trained))

    def emit(self, batch: Batch, mean: Tensor, scale: Tensor) -> None:
        """Impute `batch.targets` from the model's estimates [..., stay, time, feature]; see `nn.emission`."""
        usable = self.reshapes_estimates(batch) or not isinstance(self.emission, QuantileEmission)
        knots = (self.emission if usable else GaussianEmission())(mean, scale, batch)
        if not batch.is_training:
            pyro.deterministic("knots", knots.unsqueeze(-3), event_dim=2)
            return
        if knots.requires_grad:
            knots.register_hook(self._note_emission_trained)
        with self.stays(batch):
            surprise = pinball_surprise(knots, batch.target_values, at_targets(scale, batch))
            self.factor("emission", -per_stay(surprise, batch))

    def _note_emission_trained(self, gradient: Tensor) -> None:
        self.emission_is_trained.fill_(True)
