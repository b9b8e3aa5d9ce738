"""PyPOTS and stock GPyTorch, set up for the same work as ours."""

import logging
import warnings

import gpytorch
import numpy as np
import tabular
import torch
from pypots import classification, imputation
from pypots.imputation.brits.data import DatasetForBRITS
from pypots.optim import Adam
from pypots.utils.logging import logger
from torch.utils.data import DataLoader

logger.setLevel(logging.ERROR)
__all__ = ["Adam", "classification", "imputation"]
# BRITS predicts fastest in large batches.
PREDICTION_BATCH = 1024


def arrays(train, *others, hours=48):
    """PyPOTS's inputs: hourly means, winsorised at the 2nd and 98th percentiles and standardised on `train`."""
    grids = [tabular.hourly(cohort, hours)[..., : len(train.features)] for cohort in (train, *others)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        bounds = np.nanpercentile(grids[0], [2, 98], axis=(0, 1))
        grids = [grid.clip(*bounds) for grid in grids]
        mean, spread = np.nanmean(grids[0], (0, 1)), np.nanstd(grids[0], (0, 1))
    labels = [cohort.labels.to_numpy(int) for cohort in (train, *others)]
    return [{"X": ((x - mean) / spread).astype(np.float32), "y": y} for x, y in zip(grids, labels, strict=True)]


class BRITS(classification.BRITS):
    """PyPOTS 1.5's classifier validates on its training set, so it never stops before it has overfitted."""

    def fit(self, train_set, val_set=None):
        self._train_model(self.loader(train_set, shuffle=True), val_set and self.loader(val_set, shuffle=False))
        self.model.load_state_dict(self.best_model_dict)

    def loader(self, inputs, shuffle):
        return DataLoader(DatasetForBRITS(inputs, return_X_ori=False, return_y=True), self.batch_size, shuffle)


def brits(features=35, device="cpu", batch_size=64, **options):
    return BRITS(48, features, 2, rnn_hidden_size=64, batch_size=batch_size, device=device, **options)


def brits_step(inputs, device="cpu", batch_size=64):
    """One optimiser step on a batch that is already assembled, as in PyPOTS's own loop."""
    peer = brits(inputs["X"].shape[-1], device, batch_size)
    batch = peer._assemble_input_for_training(next(iter(peer.loader(inputs, shuffle=False))))
    peer.model.train()

    def step():
        peer.optimizer.zero_grad()
        loss = peer.model(batch, calc_criterion=True)["loss"].sum()
        loss.backward()
        peer.optimizer.step()
        return loss.item()

    return step


def csdi():
    """At its published size for PhysioNet 2012."""
    sizes = {"d_time_embedding": 128, "d_feature_embedding": 16, "d_diffusion_embedding": 128}
    return imputation.CSDI(48, 35, n_layers=4, n_heads=8, n_channels=64, n_diffusion_steps=50, device="cpu", **sizes)


class _Exact(gpytorch.models.ExactGP):
    def __init__(self, points, values, gp):
        likelihood = gpytorch.likelihoods.HadamardGaussianLikelihood(gp.features, task_feature_index=1)
        likelihood.noise_covar = gp.likelihood.noise_covar
        super().__init__(points, values, likelihood)
        self.time_kernel, self.feature_kernel = gp.time_kernels[0], gp.feature_kernels[0]

    def forward(self, points):
        covariance = self.time_kernel(points[:, :1]).mul(self.feature_kernel(points[:, 1:]))
        return gpytorch.distributions.MultivariateNormal(points.new_zeros(len(points)), covariance)


def _points(step, feature):
    return torch.stack([step + 1.0, feature.float()], -1)


def exact_gp_draws(gp, batch, stay, draws):
    """Draws of one stay's hourly grid from a stock ExactGP with `gp`'s own kernel and noise, with exact solves."""
    step, feature = batch.mask[stay].nonzero().T
    model = _Exact(_points(step, feature), batch.values[stay][batch.mask[stay]], gp).eval()
    step, feature = torch.ones_like(batch.mask[stay]).nonzero().T
    settings = gpytorch.settings
    with (
        settings.fast_computations(False, False, False),
        settings.detach_test_caches(False),
        settings.cholesky_jitter(1e-4),
    ):
        return model(_points(step, feature)).rsample(torch.Size([draws]))
