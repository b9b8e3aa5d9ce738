"""Activations that are faster than torch's own on a CPU."""

from torch import Tensor


def tanh(x: Tensor) -> Tensor:
    """2 sigmoid(2x) - 1. On AMD CPUs torch's tanh takes five times as long as its sigmoid."""
    if x.requires_grad or not x.is_cpu:
        return x.tanh()
    return (x + x).sigmoid_().mul_(2).sub_(1)
