"""Bringing a model of format 1 up to date. Its results depend on values that the file lacks; they are pinned here."""

import warnings
from typing import Any

import torch
from torch import Tensor

from pyro_ehr.files import PathLike
from pyro_ehr.models import Model
from pyro_ehr.models.point_additive import PointAdditive
from pyro_ehr.outcomes import Binary


def upgraded(config: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings, rate = config["settings"] | {"extremes": False}, config["schema"]["event_rate"]
    if "latent_size" in settings:
        outcome = Binary(settings["focal_exponent"])
        settings["readout_scale"] = 4 * (1 + 1 / settings["hidden"]) ** 0.5
    elif "kernel" in settings:
        outcome = Binary(positive_weight=1 / rate - 1 if settings["class_weights"] and rate else 1.0)
        settings |= {"tokens": 8, "readout_scale": 1.0 if settings["readout"] == "triangular" else 2.0}
        settings["layers"] = max(settings["layers"], 3 if settings["head"] == "tcn" else 1)
    else:
        outcome = Binary()
    scores = torch.linspace(-12, 12, 4801, dtype=torch.float64, device="cpu")
    stages = config["history"]["stage"]
    added = {
        "model.base_score": scores[(outcome.log_odds(scores).sigmoid() - rate).abs().argmin()],
        # A model without a history was trained by hand, on the whole objective.
        "model.emission_is_trained": torch.tensor(
            "emission" in stages if stages else settings["weights"].get("emission", 0) > 0
        ),
    }
    renamed = {f"model.additive.{name}": f"model.additive.ramps.{name}" for name in ("slopes", "offsets", "centres")}
    renamed["model.additive.ramps"] = "model.additive.ramp_weights"
    settings["additive"] = "point" if "model.additive.ramps" in tensors else False
    return config | {"settings": settings}, {renamed.get(name, name): part for name, part in tensors.items()} | added


def warn_of_narrow_intervals(path: PathLike, model: Model) -> None:
    """Point estimates stay so when they are saved again. A model without them would be the same one if built anew."""
    if isinstance(model.additive, PointAdditive):
        warnings.warn(
            f"{path} holds a model of format 1. Its risks are unchanged, but their intervals are too narrow until it "
            "is refitted: build a new model with `from_cohort`, and fit that",
            stacklevel=4,
        )
