"""One step of the VRNN's recurrence, and the whole of it as a single autograd operation."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_ehr.nn.activations import tanh
from pyro_ehr.nn.gaussian import GaussianNet
from pyro_ehr.nn.gru_u import Filler, GRUCell, OtherFeatures, UncertaintyAttention
from pyro_ehr.nn.shortcuts import is_unpatched, plain_view
from pyro_ehr.nn.stacked import Alive, StackedBatchNorm, StackedLinear
from pyro_ehr.nn.tape import Tape, tanh_gradient
from pyro_ehr.nn.threads import threads_for

if TYPE_CHECKING:
    from pyro_ehr.models.vrnn import VRNN

_PARTS = ("latent_features", "decoder", "filler", "value_features", "attention", "cell")
_WITH_BACKWARD = (
    Filler,
    OtherFeatures,
    GRUCell,
    UncertaintyAttention,
    GaussianNet,
    StackedBatchNorm,
    StackedLinear,
    nn.ModuleList,
)


class Given(NamedTuple):
    """What a step takes from the data alone, each [lane, stay, channel]. The last three have gradients."""

    values: Tensor
    missing: Tensor
    trust: Tensor
    gates: Tensor
    evidence: Tensor


class Step(NamedTuple):
    """What a step computes, each [lane, stay, channel]."""

    mean: Tensor
    scale: Tensor
    filled: Tensor
    hidden: Tensor
    attention: Tensor


class Transition:
    """Eqs. 4-21 through the model's parts. With a `tape` they run without a graph, for `backward`."""

    def __init__(self, model: "VRNN", tape: Tape | None = None, is_stock: bool = False) -> None:
        self.parts = [getattr(model, name) for name in _PARTS]
        parts = [part and plain_view(part) for part in self.parts] if is_stock else self.parts
        self.latent_features, self.decoder, self.filler, self.value_features, self.attention, self.cell = parts
        self.recurrent, self.tape, self.taped = model.settings.latent == "vrnn", tape, [tape] if tape else []

    def can_fuse(self, encoder: nn.Module) -> bool:
        """Whether every part is a stock one, whose `backward` matches its `forward`, and no hook watches it."""
        return not nn.modules.module._has_any_global_hook() and all(
            type(part) in _WITH_BACKWARD and is_unpatched(part)
            for outer in (encoder, *self.parts)
            if outer
            for part in outer.modules()
        )

    def condition(self, hidden: Tensor) -> Tensor:
        """What the prior, the inference network and the decoder see of the past: nothing, in the VAE ablation."""
        return hidden if self.recurrent else torch.zeros_like(hidden)

    def encode(self, encoder: nn.Module, evidence: Tensor, hidden: Tensor, alive: Alive) -> tuple[Tensor, Tensor]:
        """The mean and scale of z_t (eq. 4)."""
        return encoder(torch.cat([evidence, self.condition(hidden)], -1), alive, *self.taped)

    def decode(self, latent: Tensor, hidden: Tensor, alive: Alive) -> tuple[Tensor, Tensor, Tensor]:
        """F^z(z_t), and the mean and scale of x_t (eq. 6)."""
        features = tanh(self.latent_features(latent, *self.taped))
        mean, scale = self.decoder(torch.cat([features, self.condition(hidden)], -1), alive, *self.taped)
        return features, mean, scale

    def step(self, given: Given, latent: Tensor, hidden: Tensor, alive: Alive) -> Step:
        latent_features, mean, scale = self.decode(latent, hidden, alive)
        filled = self.filler(mean, given.values, given.missing, given.trust, *self.taped)
        value_features = tanh(self.value_features(filled, *self.taped))
        attention = self.attention(given.missing * scale, *self.taped) if self.attention else given.missing[..., :0]
        inputs = torch.cat([value_features, attention, latent_features], -1)
        hidden = self.cell(inputs, given.gates, hidden, *self.taped)
        if self.tape:
            self.tape.save((value_features, latent_features, given.missing, attention.shape[-1]))
        return Step(mean, scale, filled, hidden, attention)

    def backward(
        self, of_mean: Tensor, of_scale: Tensor, of_filled: Tensor, of_hidden: Tensor, tape: Tape
    ) -> tuple[Tensor, ...]:
        """From the gradients of a `Step` to those of its z, the hidden state before it, `trust` and `gates`."""
        value_features, latent_features, missing, gated = tape.take()
        of_inputs, of_gates, of_hidden = self.cell.backward(of_hidden, tape)
        size = latent_features.shape[-1]
        of_values, of_attention, of_latent = of_inputs.split_with_sizes([value_features.shape[-1], gated, size], -1)
        if self.attention:
            of_scale = torch.addcmul(of_scale, missing, self.attention.backward(of_attention, tape))
        of_filled = self.value_features.backward(tanh_gradient(of_values, value_features), tape).add_(of_filled)
        of_estimate, of_trust = self.filler.backward(of_filled, tape)
        of_decoded = self.decoder.backward(of_estimate.add_(of_mean), of_scale, tape)
        of_features = self.take_condition(of_decoded, of_hidden).add_(of_latent)
        of_latent = self.latent_features.backward(tanh_gradient(of_features, latent_features), tape)
        return of_latent, of_hidden, of_trust, of_gates

    def take_condition(self, of_joined: Tensor, of_hidden: Tensor) -> Tensor:
        """Back through a concatenation with `condition(hidden)`: add to `of_hidden`, and return the other part's."""
        width = of_hidden.shape[-1]
        of_own, of_condition = of_joined.split_with_sizes([of_joined.shape[-1] - width, width], -1)
        if self.recurrent:
            of_hidden.add_(of_condition)
        return of_own


class FusedRecurrence(torch.autograd.Function):
    """The guide's whole run, with z_t = mean + scale * noise_t.

    Takes `Given`'s fields as [lane, time, stay, channel], then the parts' parameters. Returns, in that layout, the
    mean and scale of q(z), z, and the mean, scale, filled values and hidden state of each `Step`.
    """

    @staticmethod
    def forward(
        ctx: Any, model: "VRNN", encoder: GaussianNet, hidden: Tensor, noise: Tensor, alive: list, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        transition, encoder, results = Transition(model, Tape(), is_stock=True), plain_view(encoder), []
        givens = map(Given._make, zip(*(part.unbind(1) for part in tensors[:5]), strict=True))
        with torch.inference_mode(), threads_for(hidden):
            for given, own_noise, own_alive in zip(givens, noise, alive, strict=True):
                mean, scale = transition.encode(encoder, given.evidence, hidden, own_alive)
                latent = torch.addcmul(mean, scale, own_noise)
                step = transition.step(given, latent, hidden, own_alive)
                results.append((mean, scale, latent, *step[:4]))
                hidden = step.hidden
        ctx.run = transition, encoder, noise, tensors[5:]
        return tuple(torch.stack(part, 1) for part in zip(*results, strict=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        transition, encoder, noise, parameters = ctx.run
        tape, carried, results = transition.tape, 0.0, []
        tape.rewind()
        by_step = zip(noise, *(gradient.contiguous().unbind(1) for gradient in gradients), strict=True)
        with torch.inference_mode(), threads_for(gradients[-1][:, 0]):
            for own_noise, of_mean, of_scale, of_site, *of_step, of_hidden in reversed(list(by_step)):
                of_latent, carried, of_trust, of_gates = transition.backward(*of_step, of_hidden + carried, tape)
                of_latent.add_(of_site)
                of_encoded = encoder.backward(of_mean + of_latent, torch.addcmul(of_scale, of_latent, own_noise), tape)
                results.append((of_trust, of_gates, transition.take_condition(of_encoded, carried)))
        of_given = (torch.stack(part[::-1], 1) for part in zip(*results, strict=True))
        return *[None] * 7, *of_given, *map(tape.gradient, parameters)
