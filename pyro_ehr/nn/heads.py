"""MGP-MS's sequence networks. Each maps tokens [member, stay, step, width] to the same shape and never looks ahead."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.nn.stacked import MemberLinear


def sinusoidal_positions(steps: Tensor, width: int) -> Tensor:
    """[..., width] for `steps` [...], as in Vaswani et al. (2017)."""
    rates = 10_000 ** -(torch.arange(0, width, 2, dtype=steps.dtype, device=steps.device) / width)
    angles = steps[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :width]


class _EncoderLayer(nn.Module):
    """Causal self-attention and a feed-forward network. Normalising their inputs lets a deep stack train unwarmed."""

    def __init__(self, members: int, width: int, heads: int, feed_forward: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.project, self.merge = MemberLinear(members, width, 3 * width), MemberLinear(members, width, width)
        self.widen, self.narrow = (
            MemberLinear(members, width, feed_forward),
            MemberLinear(members, feed_forward, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(F.layer_norm(x, x.shape[-1:])).flatten(0, 1).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.dropout(self.merge(attended.transpose(1, 2).reshape(x.shape)))
        return x + self.narrow(self.dropout(F.gelu(self.widen(F.layer_norm(x, x.shape[-1:])))))


class TransformerHead(nn.Module):
    def __init__(self, members: int, width: int, layers: int, heads: int, feed_forward: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_EncoderLayer(members, width, heads, feed_forward, dropout) for _ in range(layers))

    def forward(self, tokens: Tensor) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens)
        return tokens


class GRUHead(nn.Module):
    """The head of MGP-GRU (Futoma et al., 2017)."""

    def __init__(self, members: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between = dropout if layers > 1 else 0.0
        self.members = nn.ModuleList(
            nn.GRU(width, width, layers, batch_first=True, dropout=between) for _ in range(members)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.stack([gru(own)[0] for gru, own in zip(self.members, tokens, strict=True)])


class ConvolutionHead(nn.Module):
    """The head of MGP-TCN (Moor et al., 2019): residual causal convolutions of two taps, with doubling dilation."""

    def __init__(self, members: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MemberLinear(members, 2 * width, width) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            earlier = F.pad(tokens, (0, 0, 2**depth, 0))[..., : tokens.shape[-2], :]
            tokens = tokens + self.dropout(F.gelu(layer(torch.cat([tokens, earlier], -1))))
        return tokens
