"""What a model predicts. An outcome owns its likelihood, its link to a probability and its replicates."""

from pyro_ehr.outcomes.binary import Binary
from pyro_ehr.outcomes.hazard import Hazard, Onsets

__all__ = ["Binary", "Hazard", "Onsets"]
