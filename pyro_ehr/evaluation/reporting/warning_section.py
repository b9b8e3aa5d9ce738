"""What the page shows for outcomes in time."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from pyro_ehr.evaluation.names import ALARM_SCORES, HORIZON_SCORES, band_name
from pyro_ehr.evaluation.plots import onsets, risk
from pyro_ehr.evaluation.reporting.blocks import Picture, Section, Table, breakdown, with_intervals

if TYPE_CHECKING:
    from pyro_ehr.evaluation.reporting.metrics import Measured
    from pyro_ehr.evaluation.reporting.warning import WarningTables
    from pyro_ehr.inference.results import Results

BY_HOUR_SCORES = ("auroc", "auprc", "observed_over_expected")
FORMS = dict.fromkeys(["observed", "expected"], ".2%") | dict.fromkeys(["sensitivity", "precision"], ".1%")
FORMS |= {"brier": ".4f", "lead_time": ".1f"}


def early_warning(results: Results, measured: Measured) -> Section | None:
    if (tables := measured.warning) is None:
        return None
    blocks: list[Picture | Table] = [_scores(tables, event) for event in tables.overall.index.unique("event")]
    if not tables.reliability.empty:
        blocks.append(
            Picture.of_plot(
                "Calibration",
                "Each point is a group of steps with similar risk. Points on the dashed line mean that a risk can be "
                "taken at face value; points below it, that the risk is too high. Bars are 95% intervals.",
                onsets.plot_horizon_reliability,
                tables.reliability,
            )
        )
    if onsets.has_event_curves(results.checks):
        blocks.append(
            Picture.of_plot(
                "Event curves",
                "The line is what happened, and the band what the model's own draws of events give. A line that "
                "leaves its band shows hours at which the model expects too many events, or too few.",
                onsets.plot_event_curves,
                results.checks,
            )
        )
    return Section(
        "Early warning",
        "At every step at which a stay is at risk, the model gives the chance that an event comes first within a "
        "horizon, from nothing measured later. Stays whose follow-up ends inside the horizon are stood in for by "
        "those followed for longer, which assumes that they were at no higher or lower risk. Calibration and the "
        f"scores by hour are for {_target(tables)}.",
        blocks + _by_hour(tables),
    )


def alarms(results: Results, measured: Measured) -> Section | None:
    if (tables := measured.warning) is None:
        return None
    blocks: list[Picture | Table] = []
    if policy := tables.policy:
        counts = policy.scores.iloc[0]
        reading = f"{counts['alarms']:,.0f} alarms and {counts['events']:,.0f} events."
        if counts["unreachable"]:
            reading += (
                f" Another {counts['unreachable']:,.0f} had no step in the horizon before them, and do not count."
            )
        if policy.budget is not None:
            reading += (
                f" The threshold was chosen on these same stays, to catch the most events with at most "
                f"{policy.budget:g} false alarms for each patient-day."
            )
        cells = _with_meanings({"Estimate": policy.scores}, ALARM_SCORES)
        blocks.append(Table(f"At a threshold of {100 * policy.threshold:.3g}%", reading, cells))
    if tables.curve["events"].iloc[0]:
        blocks += [
            Picture.of_plot(
                "Alarm curve",
                "Find the false alarms that a ward can bear; the height is the share of events then caught. The band "
                "is a 95% interval.",
                onsets.plot_alarm_curve,
                tables.curve,
            ),
            Picture.of_plot(
                "Alarms that are true",
                "At the same cost in false alarms, the height is the share of all alarms that the event follows.",
                onsets.plot_alarm_curve,
                tables.curve,
                "precision",
            ),
        ]
    return Section(
        "Alarms",
        f"An alarm sounds when the risk of {_target(tables)} reaches the threshold, unless one sounded less than "
        f"{tables.silence:g} hours before. It is true if the event then comes within the horizon.",
        blocks,
    )


def _target(tables: WarningTables) -> str:
    return f"{tables.event} within {tables.horizon:g} hours"


def _scores(tables: WarningTables, event: str) -> Table:
    rows = tables.overall.xs(event, level="event")
    columns = {f"Within {hours:g} h": rows.xs(hours, level="horizon") for hours in rows.index.unique("horizon")}
    counts = [
        f"{heading}: {part['steps'].iloc[0]:,} steps and {part['events'].iloc[0]:,} events."
        for heading, part in columns.items()
    ]
    reading = "Brackets hold 95% intervals from resampling patients; n/a marks a score that these stays do not define."
    return Table(f"Scores for {event}", " ".join([reading, *counts]), _with_meanings(columns, HORIZON_SCORES))


def _by_hour(tables: WarningTables) -> list[Picture | Table]:
    if tables.by_hour.empty:
        return []
    blocks: list[Picture | Table] = [
        Picture.of_plot(
            f"{HORIZON_SCORES[score][0]} by hour",
            f"{HORIZON_SCORES[score][1]} The band is a 95% interval.",
            risk.plot_scores_by_hour,
            tables.by_hour,
            score,
        )
        for score in ("auroc", "observed_over_expected")
        if tables.by_hour.xs(score, level="score")["estimate"].notna().any()
    ]
    cells = breakdown(tables.by_hour, "Hours", {score: HORIZON_SCORES[score][0] for score in BY_HOUR_SCORES})
    reading = (
        "Later rows describe other patients than earlier ones. An event counts in each row that has a step in the "
        "horizon before it."
    )
    return [
        *blocks,
        Table("Scores by hour", reading, cells.set_axis(pd.Index(map(band_name, cells.index), name="Hours"))),
    ]


def _with_meanings(columns: dict[str, pd.DataFrame], names: dict[str, tuple[str, str]]) -> pd.DataFrame:
    cells = pd.DataFrame({heading: with_intervals(table, FORMS) for heading, table in columns.items()})
    titles, meanings = zip(*(names[score] for score in cells.index), strict=True)
    return cells.assign(Meaning=meanings).set_axis(pd.Index(titles, name="Score"))
