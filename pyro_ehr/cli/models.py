"""Training and opening models as the options say."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Collection
from typing import Any

from pyro_ehr.cli.messages import complain
from pyro_ehr.cli.parser import DEFAULT_MODEL
from pyro_ehr.data import Cohort
from pyro_ehr.data.time import to_hours
from pyro_ehr.guides import Guide, MGPMSGuide, VRNNGuide
from pyro_ehr.inference import Posterior, fit, load
from pyro_ehr.models import MGPMS, VRNN, Model
from pyro_ehr.runtime import usable_device

CLASSES: dict[str, tuple[type[Model], type[Guide]]] = {"vrnn": (VRNN, VRNNGuide), "mgp-ms": (MGPMS, MGPMSGuide)}
# How the warning begins that `fit` gives in the place of raising.
_INTERRUPTED = "fit was interrupted"


class Unfinished(KeyboardInterrupt):
    """Ctrl-C ended a fit, which kept its best weights. A command may save those, but must then stop."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior


def train(cohort: Cohort, args: Namespace, **changes: Any) -> Posterior:
    """`changes` take the place of options."""
    options = vars(args) | changes

    def given(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names if name in options}

    model_class, guide_class = CLASSES[options.get("model", DEFAULT_MODEL)]
    longest = max(horizons(args, cohort.kinds) or [], default=None)
    model = model_class.from_cohort(cohort, horizon=longest, **given("preset", "step", "seed"))
    settings = given("seed", "epochs", "batch_size", "device", "validation", "checkpoints")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _INTERRUPTED)
        posterior = fit(model, guide_class(model), cohort, progress=sys.stderr.isatty(), **settings)
    for warning in caught:
        complain("warning", warning.message)
    if any(str(warning.message).startswith(_INTERRUPTED) for warning in caught):
        raise Unfinished(posterior)
    return posterior


def horizons(args: Namespace, kinds: Collection[str]) -> list[float] | None:
    """The hours of each --horizon, if it is for these `kinds` of event and not for a landmark task."""
    return [to_hours(text, "horizon") for text in args.horizon] if kinds and "horizon" in args else None


def open_saved(args: Namespace) -> Posterior:
    return load(args.saved, str(usable_device(args.device)))
