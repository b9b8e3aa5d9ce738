"""One run of the VRNN's recurrence over a batch, which the guide takes and the model reuses."""

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.batch import Batch
from pyro_ehr.models.transition import FusedRecurrence, Given, Step, Transition
from pyro_ehr.nn.activations import tanh
from pyro_ehr.nn.neighbours import previous_step
from pyro_ehr.nn.risk import keep_mask
from pyro_ehr.nn.stacked import Alive

if TYPE_CHECKING:
    from pyro_ehr.models.vrnn import VRNN


class Rollout:
    """All lanes (members, forward and then backward) advance together. A backward lane starts at its stay's own end.

    The networks see [lane, stay, channel], with any particles folded into the stays. Sites hold
    [..., stay, lane, channel]; `as_site` and `as_lanes` convert.

    Attributes:
        values, mask: [lane, time, stay, feature] in each lane's own direction.
        latents: the z that each step was given, as its site holds it.
        fused: after `run_fused`, each field of `Step` for all steps, [lane, time, stay, channel].
    """

    def __init__(self, model: "VRNN", batch: Batch) -> None:
        self.model, self.batch, self.with_gradient = model, batch, torch.is_grad_enabled()
        # Plain views of the parts take longer to make than one step saves.
        self.transition = Transition(model, is_stock=batch.is_stock and batch.steps > 1)
        self.latents: list[Tensor] = []
        self.steps: list[Step] = []
        self.fused: dict[str, Tensor] = {}
        self.particles: tuple[int, ...] = ()
        self.shortest = batch.lengths.min()
        settings, training = model.settings, model.cell.training and batch.query == "objective"
        generator = torch.Generator().manual_seed(batch.seed) if training else None

        now = torch.arange(batch.steps, device=batch.values.device)
        if settings.directions == 2:
            starts = torch.arange(len(batch), device=now.device)[:, None] * batch.steps
            self._mirror = (starts + torch.where(batch.valid, batch.last[:, None] - now, now)).flatten()
        seen = self._in_lanes(batch.mask)
        # Time comes first from here on, so that a step's slice is one piece of memory.
        values, mask, gaps = (
            part.transpose(1, 2).to(batch.values.dtype, memory_format=torch.contiguous_format).contiguous()
            for part in (self._in_lanes(batch.values), seen, self._gaps(seen, now))
        )
        self.values, self.mask = values, mask
        known, self.inputs = mask if settings.uncertainty_gate else mask[..., :0], None
        if model.summaries:
            self.inputs = model.summaries(batch)
            context = F.gelu(model.embedding(self.inputs, generator)).transpose(1, 2)
            if settings.directions == 2:
                # The summaries look forward in time, so the backward lanes go without.
                context = torch.cat([context, torch.zeros_like(context)])
            known = torch.cat([known, context], -1)
        evidence = tanh(model.value_features(values))
        # All steps' gates would outgrow a CPU's cache, so a result prepares each step's as it comes.
        self._gates_by_step = batch.is_stock and values.is_cpu and batch.query != "objective"
        gates = known if self._gates_by_step else model.cell.prepare(known)
        self._given = (values, 1 - mask, model.filler.prepare(mask, gaps), gates, evidence)

        self.first = values.new_zeros(model.lanes, len(batch), settings.hidden)
        self.keep = keep_mask(self.first.shape, settings.dropout, self.first, generator) if generator else None
        self._alive: list[Alive] = [None] * batch.steps
        if training and settings.batch_norm:
            longest_first = batch.last.argsort(descending=True, stable=True)
            counts = (batch.lengths > np.arange(batch.steps)[:, None]).sum(1).tolist()
            # One stay has no batch statistics.
            self._alive = [None if n < 2 else True if n == len(batch) else longest_first[:n] for n in counts]
        if batch.memory and "vrnn.hidden" in batch.memory.past:
            particles, hidden = batch.memory.past["vrnn.hidden"]
            self._widen(particles)
            self.first = hidden

    def __len__(self) -> int:
        return self.batch.steps if self.fused else len(self.steps)

    @property
    def hidden(self) -> Tensor:
        """h before the step to come."""
        return self.steps[-1].hidden if self.steps else self.first

    @property
    def given(self) -> Given:
        """What the data say at the step to come."""
        given = self._by_step[len(self)]
        if self._gates_by_step:
            given = given._replace(gates=self.transition.cell.prepare(given.gates))
        return Given._make(_wider(part, (), self.particles) for part in given) if self.particles else given

    @property
    def evidence(self) -> Tensor:
        """F^x of eq. 4 for the step to come."""
        evidence = self._by_step[len(self)].evidence
        return _wider(evidence, (), self.particles) if self.particles else evidence

    @property
    def alive(self) -> Alive:
        """What batch norm needs at the step to come."""
        return self._alive[len(self)]

    def advance(self, latent: Tensor) -> None:
        """Take the next step (eqs. 6-21) with z_t as its site holds it."""
        if latent.shape[:-3] != self.particles:
            self._widen(torch.broadcast_shapes(latent.shape[:-3], self.particles))
        self.steps.append(self.transition.step(self.given, self.as_lanes(latent), self.hidden, self.alive))
        self.latents.append(latent)
        if self.batch.memory:
            self.batch.memory.present["vrnn.hidden"] = self.particles, self.hidden

    def keep_only_hidden(self) -> None:
        """Free the rest of the latest step, so that the next one works in memory that is still in the CPU's cache."""
        nothing = self.first[..., :0]
        self.steps[-1] = Step(mean=nothing, scale=nothing, filled=nothing, hidden=self.hidden, attention=nothing)

    def run_fused(self, encoder: nn.Module) -> list[Tensor]:
        """Take all steps, with z_t from `encoder`. Returns q's mean and scale, and z: [stay, lane, time, latent]."""
        noise = self.first.new_empty(self.batch.steps, *self.first.shape[:2], self.model.settings.latent_size).normal_()
        parameters = [p for part in (encoder, *self.transition.parts) if part for p in part.parameters()]
        results = FusedRecurrence.apply(self.model, encoder, self.first, noise, self._alive, *self._given, *parameters)
        self.fused = dict(zip(Step._fields, results[3:], strict=False))
        return [part.permute(2, 0, 1, 3) for part in results[:3]]

    def rewind(self, steps: int) -> None:
        """Keep only the first `steps` steps."""
        del self.steps[steps:], self.latents[steps:]
        if self.fused:
            latents, self.latents, self.fused = self.latents, [], {}
            for latent in latents:
                self.advance(latent)

    def as_site(self, lanes: Tensor) -> Tensor:
        """From [lane, stay, ...] to [particles..., stay, lane, ...]."""
        moved = lanes.transpose(0, 1)
        return moved.unflatten(0, (*self.particles, -1)) if self.particles else moved

    def as_lanes(self, site: Tensor) -> Tensor:
        if self.particles or site.shape[:-2] != (len(self.batch),):
            site = site.expand(*self.particles, len(self.batch), -1, -1).flatten(0, -3)
        return site.transpose(0, 1)

    def priors(self) -> list[Tensor]:
        """The mean and scale of p(z_t | h) at every step taken, each [particles..., stay, lane, time, latent]."""
        before = torch.cat([self.first[:, None], self._over_time("hidden")[:, :-1]], 1)
        return [self.as_site(part.transpose(1, 2)) for part in self.model.prior(self.transition.condition(before))]

    def next_prior(self) -> list[Tensor]:
        return [self.as_site(part) for part in self.model.prior(self.transition.condition(self.hidden))]

    def stacked(self, part: str) -> Tensor:
        """One field of `Step` as [particles..., lane, stay, time, channel], in each lane's own direction."""
        return self._by_stay(self._over_time(part))

    def last_hidden(self) -> Tensor:
        """[particles..., lane, stay, 1, hidden] after each stay's own last step."""
        hidden = self._over_time("hidden")
        last = self.batch.last.repeat(math.prod(self.particles))[:, None].expand_as(hidden[:, :1])
        return self._by_stay(hidden.gather(1, last))

    def in_time_order(self, stacked: Tensor) -> Tensor:
        """Turn the backward lanes of a `stacked` result round."""
        if self.model.settings.directions == 1:
            return stacked
        forward, backward = stacked.chunk(2, -4)
        mirrored = backward.flatten(-3, -2).index_select(-2, self._mirror).view(forward.shape)
        return torch.cat([forward, mirrored], -4)

    @cached_property
    def _by_step(self) -> list[Given]:
        return list(map(Given._make, zip(*(part.unbind(1) for part in self._given), strict=True)))

    def _by_stay(self, over_time: Tensor) -> Tensor:
        return over_time.transpose(1, 2).unflatten(1, (*self.particles, -1)).movedim(0, -4)

    def _over_time(self, part: str) -> Tensor:
        return self.fused[part] if self.fused else torch.stack([getattr(step, part) for step in self.steps], 1)

    def _in_lanes(self, grid: Tensor) -> Tensor:
        return self.in_time_order(grid.expand(self.model.lanes, -1, -1, -1))

    def _gaps(self, seen: Tensor, now: Tensor) -> Tensor:
        """Eq. 2 in each lane's own direction, as a share of a usual stay and no more than one."""
        memory, now = self.batch.memory, now[:, None] + self.batch.start
        seen_at = previous_step(seen)
        if memory:
            before = memory.past.get("vrnn.seen_at", -1)
            seen_at = torch.where(seen_at < 0, before, seen_at + memory.start)
            memory.present["vrnn.seen_at"] = torch.where(seen, now, seen_at)[..., -1:, :]
        usual = self.model.schema.usual_steps
        return (now.to(self.batch.values.dtype) - seen_at).clamp_(max=usual).div_(usual)

    def _widen(self, particles: tuple[int, ...]) -> None:
        """Repeat the stays for each particle."""
        if particles == self.particles:
            return

        wider = partial(_wider, old=self.particles, new=particles)
        self.steps = [Step._make(map(wider, step)) for step in self.steps]
        copies = torch.arange(0, math.prod(particles) * len(self.batch), len(self.first[0]), device=self.first.device)
        self._alive = [(copies[:, None] + rows).flatten() if isinstance(rows, Tensor) else rows for rows in self._alive]
        self.first, self.particles = wider(self.first), tuple(particles)


def _wider(part: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    """From [lane, stays of the `old` particles, channel] to the same for the `new` ones."""
    lanes, _, channels = part.shape
    split = part.unflatten(1, (*[1] * (len(new) - len(old)), *old, -1))
    return split.expand(lanes, *new, split.shape[-2], channels).flatten(1, -2)
