"""The tables behind the reliability diagram and the decision curve."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_ehr.arguments import whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.evaluation.bootstrap import bootstrap
from pyro_ehr.evaluation.cases import Risk, labelled_cases, require_fraction
from pyro_ehr.evaluation.intervals import wilson_interval
from pyro_ehr.evaluation.risk import CONFIDENCE, RESAMPLES
from pyro_ehr.evaluation.weighted import CALIBRATION_BINS, benefit, bin_numbers


def reliability(
    risk: Risk, cohort: Cohort, *, bins: int = CALIBRATION_BINS, confidence: float = CONFIDENCE
) -> pd.DataFrame:
    """Stays in bins of equal count: columns risk (the mean), event_rate, low, high, stays and events.

    The interval is Wilson's, since a bootstrap gives a bin without events an interval of no width. It counts each
    patient once, which errs on the wide side when a patient has several stays in a bin.
    """
    require_fraction(confidence, "confidence")
    bins = whole_number("bins", bins, 1)
    cases = labelled_cases(risk, cohort)
    table = cases.groupby(bin_numbers(cases["risk"].to_numpy(), bins)).agg(
        risk=("risk", "mean"),
        event_rate=("label", "mean"),
        stays=("label", "size"),
        events=("label", "sum"),
        patients=("patient", "nunique"),
    )
    low, high = wilson_interval(table["event_rate"].to_numpy(), table.pop("patients").to_numpy(), confidence)
    table.insert(2, "low", low)
    table.insert(3, "high", high)
    return table.astype({"events": int}).rename_axis("bin")


def decision_curve(
    risk: Risk,
    cohort: Cohort,
    thresholds: ArrayLike | None = None,
    *,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Net benefit by threshold t: (true positives - false positives * t / (1 - t)) / stays.

    Columns net_benefit, low, high and flag_all, the net benefit of flagging every stay. Flagging none has 0.
    """
    levels = np.arange(1, 81) / 100 if thresholds is None else np.atleast_1d(np.asarray(thresholds, float))
    require_fraction(levels, "thresholds")
    cases = labelled_cases(risk, cohort)
    label = cases["label"].to_numpy()
    parts = benefit(cases["risk"].to_numpy(), label, levels)
    table = bootstrap(
        lambda weights: weights @ parts / weights.sum(1, keepdims=True), cases["patient"], resamples, confidence, seed
    )
    table["flag_all"] = benefit(np.ones(len(label)), label, levels).mean(0)
    return table.rename(columns={"estimate": "net_benefit"}).set_axis(pd.Index(levels, name="threshold"))
