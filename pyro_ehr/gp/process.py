"""The multitask GP's kernels and noise, as GPyTorch modules."""

from collections.abc import Iterable, Sequence

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import IndexKernel, Kernel, MaternKernel, RBFKernel
from gpytorch.likelihoods import HadamardGaussianLikelihood
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.gp import state_space
from pyro_ehr.gp.cholesky import CholeskySolver
from pyro_ehr.gp.kalman import Filtered, KalmanSolver
from pyro_ehr.gp.solver import Solver

KERNELS = {"ou": 0.5, "matern32": 1.5, "matern52": 2.5, "se": None}
# On standardised values. It keeps K well conditioned in float32 when a feature never changes.
MIN_NOISE = 1e-3
MAX_FACTORED = 4_000
MAX_CROSS_ENTRIES = 50_000_000


def _above(bound: float) -> GreaterThan:
    # On a log scale an optimiser's step changes a 400-hour scale by the same share as a 1-hour one.
    return GreaterThan(bound, transform=torch.exp, inv_transform=torch.log)


def time_kernels(names: str, step: float, steps: int) -> list[Kernel]:
    """The terms of a sum such as "ou+ou+se". Their length scales start spread from about one step to many stays."""
    terms = names.lower().replace(" ", "").split("+")
    scales = np.geomspace(1.5, 8 * steps, len(terms)) if len(terms) > 1 else [max(steps / 6, 1)]
    return [time_kernel(name, float(scale * step)) for name, scale in zip(terms, scales, strict=True)]


def time_kernel(name: str, length_scale: float) -> Kernel:
    """One of `KERNELS`, with its length scale in hours."""
    if name not in KERNELS:
        raise SettingError(f"unknown kernel {name!r}; choose from {list(KERNELS)}, joined by '+' for a sum")
    shared = {"lengthscale_constraint": _above(0.0)}
    kernel = RBFKernel(**shared) if name == "se" else MaternKernel(KERNELS[name], **shared)
    kernel.lengthscale = length_scale
    return kernel


class MultitaskGP(gpytorch.Module):
    """A zero-mean GP over (time, feature) with covariance sum_k B_k[d, d'] k_k(t, t'), and noise for each feature.

    Attributes:
        time_kernels: the k_k, over hours. Any GPyTorch kernel will do; Matern ones get the Kalman solver.
        feature_kernels: the full-rank B_k.
    """

    feature_kernels: Iterable[IndexKernel]

    def __init__(self, features: int, time_kernels: Sequence[Kernel]) -> None:
        super().__init__()
        self.features = features
        self.time_kernels = nn.ModuleList(time_kernels)
        self.feature_kernels = nn.ModuleList(
            IndexKernel(features, rank=features, var_constraint=_above(1e-4)) for _ in time_kernels
        )
        self.likelihood = HadamardGaussianLikelihood(features, noise_constraint=_above(MIN_NOISE))
        share = torch.eye(features).expand(len(time_kernels), -1, -1) / len(time_kernels)
        self.set_covariances(0.9 * share, torch.full((features,), 0.1))

    @property
    def is_markov(self) -> bool:
        return all(map(state_space.is_markov, self.time_kernels))

    @property
    def stays_at_once(self) -> int:
        """How many stays' state covariances fit a CPU's cache, or fill a GPU."""
        entries = 1_500_000 if self.likelihood.raw_noise.is_cpu else 20_000_000
        return int(np.clip(entries // self._state_size**2, 1, 1024)) if self.is_markov else 16

    @property
    def _state_size(self) -> int:
        blocks = sum(map(state_space.order, self.time_kernels)) if self.is_markov else len(self.time_kernels)
        return blocks * self.features

    def condition(self, batch: Batch, past: Filtered | None = None) -> Solver:
        """Nothing is solved until a result is asked for. `past` is the `state` of the batch before."""
        if self.is_markov:
            return KalmanSolver(self, batch, past)
        # The solver factors one matrix over the measurements and one over the rows, of which each step has one or more.
        size, rows = int(batch.rows.sizes.max()), batch.rows.cell.shape[1]
        if max(size, rows) > MAX_FACTORED or size * rows * self.features > MAX_CROSS_ENTRIES:
            raise LimitError(
                f"a stay of {size:,} measurements over {batch.steps:,} steps is too large for a kernel that is not "
                f"Matern (limits: {MAX_FACTORED:,} measurements; {MAX_FACTORED:,} steps and sampling times; "
                f"{MAX_CROSS_ENTRIES:,} for the product of the two and the features); use kernel='ou' or "
                "'matern52', a longer step, or a shorter window"
            )
        return CholeskySolver(self, batch)

    def noise_shape(self, batch: Batch) -> tuple[int, int]:
        """The standard normal numbers in one draw of one stay: for each row, its slots and the state."""
        _, rows, slots = batch.rows.cell.shape
        return rows, slots + self._state_size

    def feature_covariances(self) -> Tensor:
        """[component, feature, feature]."""
        return torch.stack([k.covar_factor @ k.covar_factor.mT + torch.diag(k.var) for k in self.feature_kernels])

    def feature_factors(self) -> Tensor:
        return torch.linalg.cholesky_ex(self.feature_covariances()).L

    def feature_correlation(self) -> Tensor:
        """[feature, feature] of the noise-free process at one time."""
        covariance = self.feature_covariances().sum(0)
        spread = covariance.diagonal().sqrt()
        return covariance / spread / spread[:, None]

    def log_hyperprior(self) -> Tensor | float:
        """The density of any GPyTorch priors on the kernels, which `pyro.module` would ignore."""
        return sum(prior.log_prob(value(module)).sum() for _, module, prior, value, _ in self.named_priors())

    @torch.no_grad()
    def set_covariances(self, covariances: Tensor, noise: Tensor) -> None:
        """Start from `covariances` [component, feature, feature], a little shrunk to their diagonals, and `noise`."""
        for kernel, covariance in zip(self.feature_kernels, covariances, strict=True):
            values, vectors = torch.linalg.eigh(0.9 * covariance)
            kernel.covar_factor.copy_(vectors * values.clamp(min=0).sqrt() @ vectors.mT)
            kernel.var = (0.1 * covariance.diagonal() + 2e-4).to(kernel.raw_var)
        self.likelihood.noise = noise.clamp(min=2 * MIN_NOISE).to(self.likelihood.raw_noise)
