"""The distribution of one imputed cell: a rising, piecewise linear function of a standard normal variable.

It is given by its `knots` [..., KNOTS], the quantiles at evenly spaced normal scores, and goes on straight past the
outer ones. It can be skewed, heavy-tailed or nearly discrete, and its quantiles cost one look-up.
"""

import math

import torch
from torch import Tensor

KNOTS = 15
SPACING = 0.4
MIDDLE = KNOTS // 2


def knot_scores(like: Tensor) -> Tensor:
    return (torch.arange(KNOTS, dtype=like.dtype, device=like.device) - MIDDLE) * SPACING


def gaussian_knots(mean: Tensor, scale: Tensor) -> Tensor:
    return mean[..., None] + scale[..., None] * knot_scores(mean)


def value_at(knots: Tensor, scores: Tensor) -> Tensor:
    """The quantiles [cell, n] at the normal `scores` [cell, n]; standard normal scores give draws."""
    rises = knots.diff(dim=-1)
    position = (scores / SPACING).add_(MIDDLE)
    piece = position.clamp(0, KNOTS - 2).long()
    at_zero = knots[..., :-1] - rises * torch.arange(KNOTS - 1, device=knots.device)
    return at_zero.gather(-1, piece).addcmul_(rises.gather(-1, piece), position)


def log_density(knots: Tensor, values: Tensor) -> Tensor:
    """[cell] at `values` [cell]."""
    left = ((knots <= values[..., None]).sum(-1, keepdim=True) - 1).clamp(0, KNOTS - 2)
    slope = knots.diff(dim=-1).gather(-1, left)[..., 0].clamp(min=1e-6) / SPACING
    score = (left[..., 0] - MIDDLE) * SPACING + (values - knots.gather(-1, left)[..., 0]) / slope
    return -score.square() / 2 - slope.log() - math.log(2 * math.pi) / 2


def pinball_loss(knots: Tensor, values: Tensor) -> Tensor:
    """[..., cell] summed over the knots. It is least at the true quantiles, so it trains calibration directly."""
    error = values[..., None] - knots
    return (error * (torch.special.ndtr(knot_scores(knots)) - (error < 0).to(error.dtype))).sum(-1)


def pinball_surprise(knots: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    """The loss in units of each cell's `scale`, so that the long gaps do not drown out the short ones.

    The logarithm normalises it as a density, so nothing is gained by inflating the scale. Its factor is the mean loss
    of a standard normal variable at its own knots.
    """
    scale = scale.clamp(min=0.1)
    return pinball_loss(knots, values) / scale + scale.log() / SPACING
