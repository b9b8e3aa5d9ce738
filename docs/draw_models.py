"""Draw both papers' models over three steps. It needs Graphviz, and the Python package `graphviz`."""

from dataclasses import replace
from pathlib import Path

import pyro

from pyro_ehr import datasets
from pyro_ehr.models import MGPMS, VRNN

stays = datasets.simulate(stays=40, hours=3)
for name, model_class, likelihood in [("vrnn", VRNN, "elbo"), ("mgp-ms", MGPMS, "measurements")]:
    model = model_class.from_cohort(stays, preset="paper", step="1h")
    # The other terms are penalties, and "log_odds" is only a report.
    batch = replace(next(model.batches(stays, 2, shuffle=False)), terms=frozenset({likelihood, "outcome"}))
    graph = pyro.render_model(pyro.poutine.block(model, hide=["log_odds"]), (batch,), render_deterministic=True)
    Path(__file__).with_name(f"{name}-graph.png").write_bytes(graph.pipe("png"))
