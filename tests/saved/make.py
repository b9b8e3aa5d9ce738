"""Write tiny models of each kind, with inputs and their results on them, into a folder named after the release.

    python tests/saved/make.py

Commit the folder when releasing, and never change it: it is the test that later releases open this one's files.
"""

import json
from pathlib import Path

import pandas as pd
import xarray as xr

from pyro_ehr import Cohort, __version__, datasets
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.inference import fit, load
from pyro_ehr.models import MGPMS, VRNN

RECURRENT = {"hidden": 8, "latent_size": 2, "layers": (8,)}
ATTENTIVE = {"width": 8, "layers": 1, "heads": 2, "feed_forward": 8}
# The learned emission is most of a tiny model's file, so only the first two have one.
PLAIN = {"emission": "gaussian"}
MODELS = {
    "vrnn": (VRNN, VRNNGuide, RECURRENT | {"members": 1}),
    "mgp-ms": (MGPMS, MGPMSGuide, ATTENTIVE | {"members": 1}),
    "vrnn-paper": (VRNN, VRNNGuide, RECURRENT | {"preset": "paper"}),
    "mgp-ms-paper": (MGPMS, MGPMSGuide, ATTENTIVE | {"preset": "paper", "draws": 4, "step": 2.0}),
    "vrnn-members": (VRNN, VRNNGuide, RECURRENT | PLAIN | {"members": 3}),
    "mgp-ms-members": (MGPMS, MGPMSGuide, ATTENTIVE | PLAIN | {"members": 3}),
    "vrnn-directions": (VRNN, VRNNGuide, RECURRENT | PLAIN | {"members": 2, "directions": 2}),
    "mgp-ms-gru": (MGPMS, MGPMSGuide, PLAIN | {"width": 8, "head": "gru", "own_times": True, "draws": 2}),
    "vrnn-timed": (VRNN, VRNNGuide, RECURRENT | PLAIN | {"horizon": "4h"}),
    "mgp-ms-timed": (MGPMS, MGPMSGuide, ATTENTIVE | PLAIN | {"members": 2, "horizon": "4h"}),
}
UPDATES = [
    ("20min", {"HR": 112, "Lactate": 3.1}, []),
    ("2h", {"HR": 125}, ["Vasopressor"]),
    ("3.5h", {"MAP": 58, "Temp": 38.9}, []),
]


def results(posterior, cohort):
    return {name: getattr(posterior, name)(cohort) for name in ("predict", "trajectory", "impute")}


def followed(monitor):
    """The risks of a restored monitor, as it was saved and after one more measurement."""
    return [list(monitor.update(*update)[:4]) for update in [("3.5h",), ("6h", {"HR": 90})]]


def write_inputs(cohort, folder):
    tables = {
        "measurements": cohort.to_frame(),
        "treatments": cohort.treatments.to_frame("treatment", cohort.stays),
        "stays": cohort.static.assign(length=cohort.lengths).reset_index(),
    }
    (folder / "inputs.json").write_text(json.dumps({name: table.to_dict("list") for name, table in tables.items()}))


def read_inputs(folder):
    tables = {name: pd.DataFrame(table) for name, table in json.loads((folder / "inputs.json").read_text()).items()}
    static = tables.pop("stays").set_index("stay")
    return Cohort.from_frame(**tables, stays=static.index, lengths=static.pop("length"), static=static)


def write_model(name, train, folder, epochs):
    model_class, guide_class, settings = MODELS[name]
    model, path = model_class.from_cohort(train, **settings), folder / f"{name}.zip"
    fit(model, guide_class(model), train, epochs=epochs, validation=0.2, device="cpu", progress=False).save(path)
    xr.DataTree.from_dict(results(load(path), read_inputs(folder))).to_netcdf(path.with_suffix(".nc"))


def write_monitor(folder):
    """One stay's saved record, and what each model makes of it."""
    monitor = load(folder / "vrnn.zip").monitor({"Age": 71, "Admission": "emergency"}, interval=0.8)
    for update in UPDATES:
        monitor.update(*update)
    monitor.save(folder / "monitor.json")
    risks = {name: followed(load(folder / f"{name}.zip").restore_monitor(folder / "monitor.json")) for name in MODELS}
    (folder / "monitor-risks.json").write_text(json.dumps(risks))


def write(folder, epochs=5):
    folder.mkdir()
    train, test = datasets.simulate(104, hours=8).split(0.04)
    write_inputs(test, folder)
    timed = datasets.simulate(100, hours=8, seed=1, timed=True)
    for name, (_, _, settings) in MODELS.items():
        write_model(name, timed if "horizon" in settings else train, folder, epochs)
    write_monitor(folder)


if __name__ == "__main__":
    write(Path(__file__).parent / __version__)
