"""Probabilistic models of irregular, mostly missing hospital time series."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyro_ehr import datasets, evaluation, guides, inference, models
    from pyro_ehr.data import Cohort

__version__ = "0.2.0.dev0"
__all__ = ["Cohort", "datasets", "evaluation", "guides", "inference", "models"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `pyro-ehr --help` imports neither torch nor pandas.
    if name == "Cohort":
        return import_module("pyro_ehr.data").Cohort
    if name in __all__:
        return import_module(f"pyro_ehr.{name}")
    raise AttributeError(f"module 'pyro_ehr' has no attribute {name!r}")
