"""Draws of a model's latents that depend on nothing but the site's name, so that batch-mates cannot matter."""

import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_ehr.data.grid import MAX_STEPS
from pyro_ehr.models.informed_normal import InformedNormal


class SharedDraws(Messenger):
    """Draw each latent once, for guide and model alike, and give all stays the same Gaussian noise.

    Attributes:
        values: of every site so far, by name.
    """

    def __init__(self, global_draws: int, paths: int, steps: int, fixed: dict[Any, Tensor] | None) -> None:
        super().__init__()
        self.global_draws, self.paths, self.steps = global_draws, paths, steps
        self.values: dict[str, Tensor] = {}
        self.fixed = {} if fixed is None else fixed

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.values[msg["name"]] if msg["name"] in self.values else self._draw(msg)
            msg["done"] = True

    def _pyro_post_sample(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]

    def _draw(self, msg: Any) -> Tensor:
        fn = normal = msg["fn"]
        per_stay = any(frame.name == "stays" for frame in msg["cond_indep_stack"])
        leading = (self.paths, 1) if per_stay else (self.global_draws, 1, 1)
        if isinstance(fn, InformedNormal):
            like = fn.whitened_mean
            if (key := (msg["name"], leading, like.device, like.dtype)) not in self.fixed:
                noise = _noise(msg["name"], leading[0], tuple(fn.event_shape), like.device, like.dtype)
                self.fixed[key] = fn.from_noise(noise).view(*leading, -1)
            return self.fixed[key]
        while isinstance(normal, torch.distributions.Independent | dist.MaskedDistribution):
            normal = normal.base_dist
        if not isinstance(normal, torch.distributions.Normal) or (fn.batch_shape and not per_stay):
            return fn.expand(torch.broadcast_shapes(fn.batch_shape, leading)).sample()
        (series, _, step), shape = msg["name"].rpartition("_"), tuple(fn.event_shape)
        if per_stay and step.isdecimal() and int(step) < MAX_STEPS:
            # Sites numbered by step share one table, so that the time loop sends nothing to a GPU.
            rows = 2 ** max(int(step), self.steps - 1).bit_length()
            noise = _noise(series, leading[0], (rows, *shape), normal.loc.device, normal.loc.dtype)[:, int(step)]
        else:
            noise = _noise(msg["name"], leading[0], shape, normal.loc.device, normal.loc.dtype)
        return torch.addcmul(normal.loc, normal.scale, noise.view(*leading, *shape))


@lru_cache(maxsize=16)
def _noise(name: str, draws: int, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[draw, *shape] in opposite pairs. A longer first axis only adds numbers, so later steps leave earlier ones be."""
    half = np.random.default_rng(zlib.crc32(name.encode())).standard_normal((*shape, (draws + 1) // 2), np.float32)
    paired = np.moveaxis(np.concatenate([half, -half], -1)[..., :draws], -1, 0)
    return torch.from_numpy(paired.copy()).to(device, dtype)
