"""Tiny models and cohorts, for the tests and for the scripts that they start."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyro_ehr import Cohort, datasets
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.inference import fit
from pyro_ehr.models import MGPMS, VRNN

RECURRENT = {"hidden": 8, "latent_size": 3, "layers": (8,)}
ATTENTIVE = {"width": 8, "layers": 2, "heads": 2, "feed_forward": 8}
KINDS = {
    "vrnn": (VRNN, VRNNGuide, RECURRENT | {"members": 2}),
    "vrnn-paper": (VRNN, VRNNGuide, RECURRENT | {"preset": "paper"}),
    "mgp": (MGPMS, MGPMSGuide, ATTENTIVE | {"members": 2}),
    "mgp-paper": (MGPMS, MGPMSGuide, ATTENTIVE | {"preset": "paper", "draws": 4}),
}
DEFAULTS = ["vrnn", "mgp"]
HOURS = 16
# `hour` and `caution` are about the whole record, and about who knows the training stays.
BAND = ["risk", "low", "high"]


def build(kind, cohort, **changes):
    model_class, guide_class, settings = KINDS[kind]
    if "head" in changes:
        settings = {name: size for name, size in settings.items() if name not in ("heads", "feed_forward")}
    model = model_class.from_cohort(cohort, **settings | changes)
    return model, guide_class(model)


def quick_fit(model, guide, cohort, **options):
    return fit(model, guide, cohort, **{"epochs": 2, "progress": False, "device": "cpu"} | options)


def treatments_of(cohort):
    return cohort.treatments.to_frame("treatment", cohort.stays)


def edited(cohort, measurements=None, **changes):
    """`cohort` built again from its tables, some of which are replaced."""
    parts = {name: getattr(cohort, name) for name in ("stays", "features", "lengths", "labels", "static", "step")}
    parts |= {"treatments": treatments_of(cohort), "treatment_names": cohort.treatments.names}
    return Cohort.from_frame(cohort.to_frame() if measurements is None else measurements, **parts | changes)


def simulated(stays, hours=HOURS, seed=0):
    """Stays with text ids, and with enough events and treatments for a tiny cohort."""
    cohort, rng = datasets.simulate(stays, hours, seed), np.random.default_rng(seed)
    ids = np.array([f"icu-{seed}-{stay}" for stay in cohort.stays], object)
    frame = cohort.to_frame()
    given = frame[rng.random(len(frame)) < 0.05][["stay", "time"]]
    given["treatment"] = rng.choice(cohort.treatments.names, len(given))
    risk = cohort.truth["risk"].to_numpy()
    return edited(
        cohort,
        frame.assign(stay=ids[frame["stay"]]),
        stays=ids,
        treatments=given.assign(stay=ids[given["stay"]]),
        lengths=cohort.lengths.to_numpy(),
        labels=risk > np.quantile(risk, 0.6),
        static=cohort.static.set_axis(ids),
    )


TRAIN, TEST = simulated(40), simulated(8, seed=1)


@cache
def fitted(kind):
    """Shared by many tests, so none may change it."""
    return quick_fit(*build(kind, TRAIN), TRAIN, validation=0.25)


def measurement(stay, time, feature, value):
    return pd.DataFrame({"stay": [stay], "time": [float(time)], "feature": [feature], "value": [float(value)]})


def weights_of(model, guide):
    state = torch.nn.ModuleDict({"model": model, "guide": guide}).state_dict()
    return {name: tensor.clone() for name, tensor in state.items()}


def assert_same_weights(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_close(first, second, tolerance=1e-5):
    """Risks agree to `tolerance`, and values in the user's units to that share of their size."""
    xr.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)


def run_python(*arguments, **environment):
    """Run a new interpreter in this folder, on one thread."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
