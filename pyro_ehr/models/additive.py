"""The additive expert: a Bayesian logistic regression on the running summaries, whose prior learns what matters."""

import pyro
import torch
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.schema import Schema
from pyro_ehr.models.informed_normal import InformedNormal, Precision
from pyro_ehr.models.settings import Settings
from pyro_ehr.models.sites import unchecked_normal
from pyro_ehr.nn.ramps import Ramps
from pyro_ehr.nn.summaries import Inputs, Summaries


class Additive(nn.Module):
    """log odds_t = sum over columns j of column_tj (w_j + w'_j drift_t), with drift_t <= 0 the log of the time so far.

    The columns are the summaries, the context, `Ramps` of both, and a 1. Each belongs to a source (a feature, a
    covariate, a treatment or the time) and a channel (such as the last value's ramps). A weight is its entry of the
    site "effects" ~ Normal(0, 1) times a scale: a base, times learned factors for its source, its channel, and
    for all. Each factor ** -2 has a Gamma prior with the mean 1.

    Like a GPyTorch model it keeps its own posterior, for a guide to draw from: Normal, with the prior's precision plus
    the data's information, `factor` factor' + diag(`rest`).

    Attributes:
        site: the name of its effects' site.
        sources: their names.
        share: the network's share of the pooled log odds.
    """

    RANK = 128
    RAMP_GAIN, CONTEXT_GAIN, INTERCEPT_SCALE = 0.63, 2.0, 0.5
    # `effect_scale` holds for this many features, and the prior's spread of the log odds is the same for any number.
    USUAL_FEATURES = 35
    # A few hundred small steps of an optimiser must carry the mean over tens of standard deviations.
    MEAN_GAIN = 40.0
    # A posterior takes the model's form for granted. Against known risks on real records, the log odds were also off by
    # about this share of their distance from the event rate's, however many stays there were.
    MISFIT = 0.22
    base: Tensor
    groups: Tensor
    strengths: Tensor
    context_centre: Tensor
    factor: Tensor
    rest: Tensor
    share: Tensor

    def __init__(self, summaries: Summaries, schema: Schema, settings: Settings, kind: str | None = None) -> None:
        super().__init__()
        self.site = "effects" if kind is None else f"effects on {kind}"
        # The extremes are left to the network: here they add more noise than signal.
        self.channels = channels = summaries.channels - summaries.extremes
        self.ramps, features = Ramps(summaries), summaries.features
        self.sources = [*schema.features, *schema.static_columns, *schema.treatments, "time"]
        static, treatments, time = len(schema.static_columns), len(schema.treatments), len(self.sources) - 1
        of_context = [*range(features, features + static), *[*range(time - treatments, time)] * 3]
        of_context += [time] * summaries.clocks
        by_feature = settings.effect_scale * (self.USUAL_FEATURES / features) ** 0.5
        # For each column, its source, its channel and its base scale.
        lines = [(source, channel, by_feature) for channel in range(channels) for source in range(features)]
        ramped = [(source, channel + summaries.graded, scale) for source, channel, scale in lines]
        ramped = ramped[-summaries.graded * features :]
        lines += [
            (source, channels + summaries.graded, self.CONTEXT_GAIN * settings.effect_scale) for source in of_context
        ]
        ramped += [(source, channels + summaries.graded + 1, settings.effect_scale) for source in of_context]
        columns = lines + [(source, channel, self.RAMP_GAIN * scale) for source, channel, scale in ramped] * Ramps.COUNT
        source, channel, base = (torch.tensor(part) for part in zip(*columns, strict=True))

        # All factors lie in one vector: the sources', the channels' and the overall one. The intercept has none.
        count = len(self.sources) + int(channel.max()) + 2
        groups = torch.stack([source, len(self.sources) + channel, torch.full_like(source, count - 1)])
        strengths = torch.full((count,), settings.relevance_prior)
        self.register_buffer("groups", F.pad(groups, (0, 1), value=count).repeat(1, 2), persistent=False)
        self.register_buffer("strengths", strengths, persistent=False)
        self.register_buffer("base", F.pad(base, (0, 1), value=self.INTERCEPT_SCALE).repeat(2), persistent=False)
        self.log_factors = nn.Parameter(torch.zeros(count))
        self.register_buffer("context_centre", torch.zeros(summaries.context_size))

        # A direction for every few stays, so that none can be one stay's record.
        size, rank = len(self.base), max(1, min(self.RANK, len(self.base), schema.labelled // 5))
        self.whitened_mean = nn.Parameter(torch.zeros(size))
        self.log_information = nn.Parameter(torch.zeros(rank + 1))
        self.register_buffer("factor", torch.randn(size, rank))
        self.register_buffer("rest", torch.zeros(size))
        events = schema.events if kind is None else schema.onsets[kind]
        # A hazard's scores are departures from its baseline already.
        self.base_log_odds = float(logit(schema.event_rate)) if kind is None else 0.0
        # A network needs more events than this expert does.
        self.expected_share = 0.52 * events / (events + 25) * plenty(events)
        self.register_buffer("share", torch.tensor(self.expected_share))

    def forward(self, inputs: Inputs, effects: Tensor) -> Tensor:
        """From `effects` [..., weight] to the log odds [..., 1, stay, step], less those of the event rate."""
        steady, drifting = self.parts(self.columns(inputs), effects).split(1, -3)
        return steady + drifting * drift(inputs)

    def parts(self, columns: Tensor, effects: Tensor) -> Tensor:
        """[..., 2, stay, step] the sums over the steady weights and over the drifting ones."""
        return torch.einsum("...kc,...stc->...kst", (effects * self.scales()).unflatten(-1, (2, -1)), columns)

    def columns(self, inputs: Inputs) -> Tensor:
        """[..., stay, step, column]."""
        series = inputs.series[..., -self.channels :, :].flatten(-2)
        context = (inputs.context - self.context_centre).expand(*series.shape[:-1], -1)
        return torch.cat([series, context, self.ramps(inputs), torch.ones_like(series[..., :1])], -1)

    def scales(self) -> Tensor:
        """[weight] the prior's standard deviations: the steady weights', then the drifting ones'."""
        return self.base * F.pad(self.log_factors, (0, 1))[self.groups].sum(0).exp()

    def log_prior(self) -> Tensor:
        """Of the factors' logarithms, up to a constant."""
        return -(self.strengths * (self.log_factors + (-2 * self.log_factors).exp() / 2)).sum()

    def sample_prior(self) -> Tensor:
        effects = pyro.sample(self.site, unchecked_normal(torch.zeros_like(self.base), 1.0).to_event(1))
        # Particles come with an axis of size 1 in the place of the stays.
        return effects if effects.dim() == 1 else effects.squeeze(-2)

    def sample_posterior(self) -> None:
        pyro.sample(self.site, self.posterior())

    def posterior(self) -> InformedNormal:
        gains = self.log_information.exp()
        precision = Precision(self.factor * gains[1:], self.rest * gains[0], self.scales())
        return InformedNormal(self.MEAN_GAIN * self.whitened_mean, precision)

    def weigh(self, inputs: Inputs) -> Inputs:
        """The inputs for a network: each feature at the size that the evidence gives it."""
        return weighed(inputs, self.log_factors)

    def centre(self, log_odds: Tensor) -> Tensor:
        """The pooled mean of `log_odds` [..., row], whose last row is this expert's."""
        return torch.lerp(log_odds[..., -1], log_odds[..., :-1].mean(-1), self.share)

    def pooled(self, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """From the experts' draws [..., draw, row]: the log odds of the risk, and their variance.

        The experts learn from the same stays, so pooling hardly averages this one's uncertainty away. The network adds
        its own. Their disagreement and `MISFIT` stand for what the model's form cannot express.
        """
        own, network, risk = log_odds[..., -1], log_odds[..., :-1].flatten(-2), self.centre(log_odds.mean(-2))
        of_network = network.var(-1, correction=0) + (network.mean(-1) - own.mean(-1)).square()
        of_form = (self.MISFIT * (risk - self.base_log_odds)).square()
        return risk, torch.lerp(own.var(-1, correction=0), of_network, self.share**2) + of_form

    def moments(self, log_odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `pooled` log odds, and the mean and spread of their draws."""
        risk, variance = self.pooled(log_odds)
        # The calibrated risk is a mean of risks, so the mean of their log odds lies farther out (MacKay, 1992).
        return risk, risk * (1 + torch.pi / 8 * variance).sqrt(), variance.sqrt()

    def drawn(self, log_odds: Tensor) -> Tensor:
        """[..., draw] with those `moments`. They move with this expert's draws, and so together for like stays."""
        (_, mean, spread), own = self.moments(log_odds), log_odds[..., -1]
        scores = (own - own.mean(-1, keepdim=True)) / own.std(-1, correction=0, keepdim=True).clamp(min=1e-6)
        return mean[..., None] + spread[..., None] * scores

    @torch.no_grad()
    def initialise(self, sample: Inputs, measured: Tensor, information: Tensor, drifts: Tensor | None = None) -> None:
        """From a `sample` of steps, each of which has this much `information` on its log odds. No label is needed."""
        self.ramps.place(sample, measured)
        self.context_centre.copy_(sample.context.mean(0))
        self.inform(self.columns(sample), drift(sample) if drifts is None else drifts, information, rounds=2)

    @torch.no_grad()
    def inform(self, columns: Tensor, drifts: Tensor, information: Tensor, rounds: int = 1) -> None:
        """Take the posterior's precision from rows of `columns`, by subspace iteration from the present `factor`."""
        chance = (information * (24 * self.RANK / information.sum().clamp(min=1e-12))).clamp(max=1)
        # Evenly spaced along the running sum, so that each row is taken with its chance.
        taken = chance.double().cumsum(0).floor().diff(prepend=chance.new_zeros(1)).nonzero()[:, 0]
        rows = columns[taken] * (information[taken] / chance[taken]).sqrt()[:, None]
        rows = F.pad(torch.cat([rows, rows * drifts[taken, None]], -1), (0, 0, 0, self.factor.shape[1]))
        for _ in range(rounds):
            leading = torch.linalg.qr(rows @ (self.factor * self.scales().square()[:, None])).Q
            self.factor.copy_(rows.mT @ leading)
        self.rest.copy_((rows.square().sum(0) - self.factor.square().sum(1)).clamp(min=0))
        self.log_information.zero_()


def plenty(events: float) -> float:
    """From 0 to 1, how far this many events can teach more than the simplest form of the risk."""
    return min(1.0, events / 200)


def weighed(inputs: Inputs, log_factors: Tensor) -> Inputs:
    relevance = log_factors[: inputs.series.shape[-1]]
    return inputs._replace(series=inputs.series * (relevance - relevance.mean()).exp().clamp(max=3))


def drift(inputs: Inputs) -> Tensor:
    """[stay, step] half the log of the share of a usual stay that has passed."""
    return inputs.context[..., -1] - 0.5
