"""Emissions: from a model's Gaussian estimates of the grid to the distribution of each cell to impute.

An emission is called as `emission(mean, scale, batch)`, with `mean` and `scale` [..., stay, time, feature],
and returns the knots [..., target, KNOTS] (see `quantiles`) of `batch.targets`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.batch import Batch
from pyro_ehr.nn.quantiles import KNOTS, MIDDLE, SPACING, gaussian_knots
from pyro_ehr.nn.surroundings import ANCHORS, FACTS, Surroundings, surroundings


def at_targets(grid: Tensor, batch: Batch) -> Tensor:
    """From [..., stay, time, feature] to [..., target]."""
    return grid.flatten(-3).index_select(-1, batch.targets)


def _channels_at_targets(grid: Tensor, batch: Batch) -> Tensor:
    """From [..., stay, time, feature, channel] to [..., target, channel]."""
    return grid.flatten(-4, -2).index_select(-2, batch.targets)


class GaussianEmission(nn.Module):
    """The estimate as it stands, as in both papers."""

    def forward(self, mean: Tensor, scale: Tensor, batch: Batch) -> Tensor:
        return gaussian_knots(at_targets(mean, batch), at_targets(scale, batch))


class _FromOthers(nn.Linear):
    """Several linear functions for each feature, of all the features but itself."""

    others: Tensor

    def __init__(self, features: int, lines: int) -> None:
        super().__init__(features, features * lines)
        self.register_buffer("others", (1 - torch.eye(features)).repeat_interleave(lines, 0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.others, self.bias)


class PanelRegression(nn.Module):
    """Each feature as a linear function of the others at its step, corrected by how that missed in this very stay.

    It finds sums such as mean pressure = (2 diastolic + systolic) / 3, and the stays in which they hold exactly.
    """

    LINES = 2
    ANCHORS, FACTS = 2 * LINES, 4 * LINES

    def __init__(self, features: int) -> None:
        super().__init__()
        self.lines = _FromOthers(features, self.LINES)
        with torch.no_grad():
            self.lines.weight.mul_(0.1)

    def forward(self, filled: Tensor, batch: Batch, around: Surroundings) -> tuple[Tensor, Tensor]:
        """From `filled` [..., stay, time, feature] to more anchors and facts [..., target, channel]."""
        fitted = self.lines(filled).unflatten(-1, (-1, self.LINES))
        mask = batch.mask[..., None].to(filled.dtype)
        misses, count = (batch.values[..., None] - fitted) * mask, mask.sum(-3, keepdim=True).clamp(min=1)
        usual = misses.sum(-3, keepdim=True) / count
        scatter = ((misses - usual).abs() * mask).sum(-3, keepdim=True) / count
        usual, scatter = (part.flatten(-4, -2).index_select(-2, around.series) for part in (usual, scatter))
        before, after = (misses.flatten(-4, -2).index_select(-2, side) for side in around.neighbours)
        here, estimate = _channels_at_targets(fitted, batch), at_targets(filled, batch)[..., None]
        differences = _compressed(torch.cat([before - usual, after - usual, here + usual - estimate], -1))
        anchors = torch.cat([here + usual, here + (before + after) / 2], -1)
        return anchors, torch.cat([(scatter + 0.02).log() / 2, differences], -1)


class QuantileEmission(nn.Module):
    """A network that reshapes the estimate from a cell's neighbours, its stay's habits and the rest of its step.

    The median is a weighted choice among anchors (the estimate, the neighbours, the stay's mean, regressions) plus a
    shift, so it can repeat a neighbour exactly, as charted scores and settings do.
    """

    CROSS = 3
    # So many stay in a CPU's cache on their way through the network.
    TARGETS_AT_ONCE = 4096
    DENSE = ("input", "middle", "last")

    def __init__(self, features: int, static: int, steps: int, width: int = 96) -> None:
        super().__init__()
        self.steps, self.anchors = steps, 1 + ANCHORS + PanelRegression.ANCHORS
        self.regression = PanelRegression(features)
        self.cross = nn.Linear(3 * features, self.CROSS * features)
        self.step_context = nn.Linear(3 * features + static, width // 4)
        facts = 1 + FACTS + PanelRegression.FACTS + self.CROSS + width // 4
        self.input = nn.Linear(2 * self.anchors + facts, width)
        self.identity = nn.Embedding(features, 2 * width)
        self.middle = nn.Linear(width, width)
        self.last = nn.Linear(width, width)
        self.output = nn.Linear(width, self.anchors + 3 + 2 * (KNOTS - 1))
        with torch.no_grad():
            self.identity.weight.mul_(0.3)
            self.cross.weight.mul_(0.2)
            self.output.weight.mul_(0.1)
            self.output.bias.zero_()[0] = 2.0
            self.output.bias[-(KNOTS - 1) :] = -3.0

    def forward(self, mean: Tensor, scale: Tensor, batch: Batch) -> Tensor:
        around, features = surroundings(batch, self.steps), batch.values.shape[-1]
        filled = torch.where(batch.mask, batch.values, mean)
        step_view = torch.cat([around.step_view.expand(*filled.shape[:-1], -1), filled], -1)
        cross = _channels_at_targets(self.cross(step_view).unflatten(-1, (-1, self.CROSS)), batch)
        static = batch.static[:, None].expand(*filled.shape[:-1], -1)
        context = self.step_context(torch.cat([step_view, static], -1)).flatten(-3, -2)
        context = context.index_select(-2, batch.targets // features)
        regressed, regression_facts = self.regression(filled, batch, around)

        mean, scale = at_targets(mean, batch)[..., None], at_targets(scale, batch)[..., None]
        near, facts = (part.expand(*mean.shape[:-1], -1) for part in (around.anchors, around.facts))
        anchors = torch.cat([mean, near, regressed], -1)
        facts = torch.cat([facts, regression_facts, cross, context], -1)
        parts = (batch.targets % features)[:, None], anchors, scale, facts, cross
        size = self.TARGETS_AT_ONCE if mean.is_cpu else max(len(batch.targets), 1)
        return torch.cat([self._knots(*some) for some in zip(*(p.split(size, -2) for p in parts), strict=True)], -2)

    def _knots(self, feature: Tensor, anchors: Tensor, scale: Tensor, facts: Tensor, cross: Tensor) -> Tensor:
        """All are [..., target, channel]."""
        before, after, between = anchors[..., 1:4].split(1, -1)
        inputs = [anchors / 2, _compressed(anchors - between), scale.log(), facts]
        shift, gain = self.identity(feature[:, 0]).chunk(2, -1)
        hidden = F.silu(self.input(torch.cat(inputs, -1)) + shift)
        hidden = hidden + F.silu(self.middle(hidden) * (1 + gain))
        hidden = hidden + F.silu(self.last(hidden))
        choice, rest, widths, jumps = self.output(hidden).split([self.anchors, 3, KNOTS - 1, KNOTS - 1], -1)

        spread = scale * rest[..., :1].clamp(-6, 3).exp()
        median = (choice.softmax(-1) * anchors).sum(-1, keepdim=True) + spread * rest[..., 1:2]
        median = median + cross[..., :1] * rest[..., 2:]
        rises = spread * SPACING * F.softplus(2 * widths + 0.5) + (after - before).abs() * jumps.sigmoid() + 1e-3
        knots = F.pad(rises.cumsum(-1), (1, 0))
        return knots - knots[..., MIDDLE, None] + median


def _compressed(difference: Tensor) -> Tensor:
    """asinh(10 x) / 2, which tells an exact tie from a near one. torch's own asinh is many times slower on a CPU."""
    size = 10 * difference.abs()
    return torch.copysign((size + (size.square() + 1).sqrt()).log() / 2, difference)
