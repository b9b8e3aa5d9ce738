"""metrics.json and report.html, from one `Results`."""

from __future__ import annotations

import json
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, StrictUndefined

from pyro_ehr.data.time import Duration
from pyro_ehr.errors import DataError
from pyro_ehr.evaluation.overlap import for_report
from pyro_ehr.evaluation.reporting.metrics import as_json, measure
from pyro_ehr.evaluation.reporting.sections import sections
from pyro_ehr.evaluation.reporting.warning import Choices
from pyro_ehr.evaluation.risk import RESAMPLES
from pyro_ehr.files import PathLike, atomic_path

if TYPE_CHECKING:
    from pyro_ehr.inference.results import Results


def report(
    results: Results,
    folder: PathLike,
    *,
    threshold: float | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    event: str | None = None,
    horizon: Duration | None = None,
    false_alarms_per_day: float | None = None,
    silence: Duration | None = None,
) -> dict[str, Any]:
    """Write `metrics.json` and a self-contained `report.html` into `folder`, and return the metrics.

    Whatever the results cannot support, such as an AUROC without labels, is left out of the page and is null in the
    metrics. Single stays appear only if `results.examples` holds them.

    Args:
        threshold: the risk at which a stay is flagged, 0.2 by default; for outcomes in time, at which an alarm sounds.
        resamples: for the bootstrap intervals; those by hour and by subgroup use at most 200.
        event, horizon: for outcomes in time, what the alarms and the plots are for; by default the first event and
            the shortest horizon that is at least as long as the silence.
        false_alarms_per_day: without a threshold, one is chosen on these stays to keep within this budget, by default
            0.5. The page says so.
        silence: how long an alarm keeps the next one from sounding, by default 4 hours.
    """
    if not hasattr(results, "checks"):
        raise DataError(f"expected Results from Posterior.assess or cross_validate, not a {type(results).__name__}")
    scored = for_report(results)
    measured = measure(scored, Choices(event, horizon, threshold, false_alarms_per_day, silence), resamples, seed)
    metrics = as_json(results, measured)
    template = files(__name__).joinpath("page.html").read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(template).render(metrics, sections=sections(scored, measured))
    # Nested, so that neither file replaces its forerunner until both are written.
    with atomic_path(Path(folder) / "metrics.json") as numbers, atomic_path(Path(folder) / "report.html") as html:
        numbers.write_text(json.dumps(metrics, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")
        html.write_text(page, "utf-8")
    return metrics
