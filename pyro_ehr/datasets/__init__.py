"""One reader for each source, and the simulator. All return Cohorts."""

from pyro_ehr.datasets.challenge2012 import physionet2012
from pyro_ehr.datasets.challenge2019 import physionet2019
from pyro_ehr.datasets.download import download_physionet2012, download_physionet2019
from pyro_ehr.datasets.meds import read_meds, write_meds_predictions
from pyro_ehr.datasets.mimic import mimic3, mimic4
from pyro_ehr.datasets.record_risk import risk_given_record
from pyro_ehr.datasets.simulator import simulate
from pyro_ehr.datasets.tables import read_table

__all__ = [
    "download_physionet2012",
    "download_physionet2019",
    "mimic3",
    "mimic4",
    "physionet2012",
    "physionet2019",
    "read_meds",
    "read_table",
    "risk_given_record",
    "simulate",
    "write_meds_predictions",
]
