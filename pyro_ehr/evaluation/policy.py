"""What a threshold and a silencing time would have done to each stay."""

import numpy as np

from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.evaluation.steps import Steps
from pyro_ehr.evaluation.weighted import ratio

SCORES = ("sensitivity", "lead_time", "precision", "false_alarms_per_day", "alarms_per_day")


class AlarmScores:
    """Maps weights [resample, stay] to `SCORES` [resample, threshold, score], with NaN where one is undefined.

    Attributes:
        alarms: their number [threshold, stay].
        has_event: by stay, whether a step lies within the horizon before its event.
    """

    def __init__(self, steps: Steps, thresholds: np.ndarray, silence: float) -> None:
        shape = len(steps.patients), len(thresholds)
        quiet_until, (lead, true, false, alarms) = np.zeros(shape), np.zeros((4, *shape))
        weight = np.nan_to_num(steps.weight)
        for hour in steps.hours():
            time, stays = steps.time[hour.start], steps.stay[hour]
            row, level = np.nonzero((steps.risk[hour, None] >= thresholds) & (quiet_until[stays] <= time + TOLERANCE))
            cell, step = (stays[row], level), hour.start + row
            quiet_until[cell] = time + silence
            alarms[cell] += 1
            true[cell] += weight[step] * steps.label[step]
            false[cell] += weight[step] * ~steps.label[step]
            lead[cell] = np.maximum(lead[cell], np.where(steps.label[step], steps.left[step], 0))
        self.alarms, self.has_event = alarms.T, steps.by_stay(steps.label) > 0
        self._sums = np.stack([lead > 0, lead, true, false, alarms])
        days = [
            steps.by_stay(counted) * steps.length / 24 for counted in (~np.isnan(steps.weight), np.ones(len(steps)))
        ]
        self._totals = np.stack([self.has_event, *days])[..., None]

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        caught, lead, true, false, alarms = weights @ self._sums
        events, scorable_days, days = weights @ self._totals
        shares = [(caught, events), (lead, caught), (true, true + false), (false, scorable_days), (alarms, days)]
        return np.stack([ratio(*share) for share in shares], -1)

    def estimates(self) -> dict[str, np.ndarray]:
        """Each score by threshold."""
        return dict(zip(SCORES, self(np.ones((1, len(self.has_event))))[0].T, strict=True))
