"""What the page shows, in order, with a plain sentence on how to read each part."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from pyro_ehr.evaluation.names import IMPUTATION_SCORES, RISK_SCORES
from pyro_ehr.evaluation.plots import imputation, model, risk, stay, trajectories
from pyro_ehr.evaluation.plots.style import size_for_rows
from pyro_ehr.evaluation.reporting.blocks import Picture, Section, Table, breakdown, number, with_intervals
from pyro_ehr.evaluation.reporting.warning_section import alarms, early_warning
from pyro_ehr.evaluation.subgroups import SMALLEST_GROUP
from pyro_ehr.evaluation.weighted import CALIBRATION_BINS

if TYPE_CHECKING:
    from pyro_ehr.evaluation.reporting.metrics import Measured
    from pyro_ehr.inference.results import Results

BREAKDOWN = {score: RISK_SCORES[score][0] for score in ("auroc", "auprc", "brier", "calibration_intercept")}


def sections(results: Results, measured: Measured) -> list[Section]:
    parts = (_risk, _over_time, _subgroups, early_warning, alarms, _imputation, _data, _model, _examples)
    return [section for part in parts if (section := part(results, measured)) and section.blocks]


def _risk(results: Results, measured: Measured) -> Section | None:
    if measured.risk is None:
        return None
    overall, cases = measured.risk.overall, (results.risk, results.cohort)
    titles, readings = zip(*(RISK_SCORES[name] for name in overall.index), strict=True)
    cells = pd.DataFrame(
        {"Estimate": list(with_intervals(overall)), "Meaning": readings}, pd.Index(titles, name="Score")
    )
    blocks: list[Picture | Table] = [
        Table(
            "Scores",
            f"A stay is flagged at a risk of {100 * measured.settings['threshold']:g}% or more. Brackets hold 95% "
            "intervals from resampling patients; n/a marks a score that these stays do not define.",
            cells,
        ),
        Picture.of_plot(
            "Reliability",
            "Each point is a group of stays with similar risk. Points on the dashed line mean that a risk can be taken "
            "at face value; points below it, that the risk is too high. Bars are 95% intervals.",
            risk.plot_reliability,
            *cases,
            bins=int(min(CALIBRATION_BINS, max(1, results.cohort.labels.count() // SMALLEST_GROUP))),
        ),
        Picture.of_plot(
            "Decision curve",
            "Find the risk at which you would act. The model helps there if its line is above both grey lines.",
            risk.plot_decision_curve,
            measured.risk.decision_curve,
        ),
    ]
    if results.cohort.labels.nunique() == 2:
        blocks += [
            Picture.of_plot(
                "ROC curve",
                "Each point is a threshold. The nearer the curve comes to the top left, the more events are caught "
                "for few false alarms.",
                risk.plot_roc,
                *cases,
            ),
            Picture.of_plot(
                "Precision and recall",
                "Choose the share of events to catch; the height is the share of flags that would then be right.",
                risk.plot_precision_recall,
                *cases,
            ),
        ]
    return Section("Risk", "One risk for each labelled stay, from all of its record in the window.", blocks)


def _over_time(results: Results, measured: Measured) -> Section:
    blocks: list[Picture | Table] = []
    if measured.risk and (by_hour := measured.risk.by_hour) is not None:
        for score in ("auroc", "auprc") if results.cohort.labels.nunique() == 2 else ():
            blocks.append(
                Picture.of_plot(
                    f"{RISK_SCORES[score][0]} by hour",
                    f"{RISK_SCORES[score][1]} The band is a 95% interval.",
                    risk.plot_scores_by_hour,
                    by_hour,
                    score,
                )
            )
        reading = "Stays that have ended drop out, so later rows describe other patients than earlier ones."
        blocks.append(Table("Scores by hour", reading, breakdown(by_hour, "Hour", BREAKDOWN).rename("{:g}".format)))
    if measured.trajectories is not None:
        means, stays = measured.trajectories, (results.trajectory, results.cohort)
        cells = pd.DataFrame(
            {
                "Stays": means["stays"].map("{:,}".format),
                "Slope": (100 * means["slope"]).map(number),
                "Consistency": (100 * means["consistency"]).map(number),
                "Squared error": means["mse"].map(lambda value: number(value, ".5f")),
                "Robustness": means["robustness"].map(lambda value: number(value, ".5f")),
            }
        )
        blocks += [
            Picture.of_plot(
                "Mean risk by outcome",
                "Lines are means, and bands hold the middle half of the stays. The sooner the outcomes part, the "
                "earlier the warning.",
                trajectories.plot_mean_trajectory,
                *stays,
            ),
            Picture.of_plot(
                "Slope against robustness",
                "Each point is an unnamed stay. To the right its risk rose, to the left it fell; the lower the point, "
                "the more the risk strayed from a straight line.",
                trajectories.plot_slope_against_robustness,
                *stays,
            ),
            Table(
                "Trend of the risk",
                "Means over stays, from a line fitted to each stay's risk. Slope, and consistency (its size), are in "
                "percentage points per hour. A flat risk is perfectly robust, so these do not rank models.",
                cells.rename(str.capitalize).rename_axis("Outcome"),
            ),
        ]
    return Section(
        "Risk over time",
        "The risk at each hour uses nothing measured later, and is scored on the stays still under observation.",
        blocks,
    )


def _subgroups(results: Results, measured: Measured) -> Section:
    tables = measured.risk.by_subgroup if measured.risk else {}
    return Section(
        "Risk by subgroup",
        "Look for a group whose interval lies apart from the others, or whose calibration intercept is clearly below 0 "
        "(risks too high) or above it (too low). Among many, some will stand out by chance. Groups of fewer than "
        f"{SMALLEST_GROUP} stays are not shown.",
        [Table(name, "", breakdown(table, "Group", BREAKDOWN)) for name, table in tables.items()],
    )


def _imputation(results: Results, measured: Measured) -> Section | None:
    if (tables := measured.imputation) is None:
        return None
    pearson, spearman, _ = tables.error_uncertainty
    return Section(
        "Imputation",
        f"{len(tables.cells):,} measurements were hidden from the model, which then predicted them. Errors and widths "
        "are in standard deviations of each feature.",
        [
            Table(
                "Scores",
                "MAE and RMSE are errors of the median, and CRPS of the whole distribution: lower is better. A higher "
                "log score is better. Intervals should hold about the share that they state; ties are shared out. "
                "A wild value, far from all others of its feature, is counted and not scored.",
                _imputation_cells(tables.overall.rename({"all": "All features"}), ""),
            ),
            Picture.of_plot(
                "Coverage",
                "Below the dashed line the intervals are too narrow; above it, too wide.",
                imputation.plot_coverage,
                tables.cells,
            ),
            Picture.of_plot(
                "Where the hidden values fall",
                "The bars should be level. A U means overconfidence, a hump too much caution, and a slope a bias.",
                imputation.plot_pit,
                tables.cells,
            ),
            Picture.of_plot(
                "Error against uncertainty",
                "A rising line means that the model knows which of its guesses are poor. Across stays, mean error and "
                f"mean uncertainty correlate at {number(pearson, '.2f')} (by rank, {number(spearman, '.2f')}).",
                imputation.plot_error_against_uncertainty,
                tables.cells,
            ),
            Table(
                "By time since the last measurement",
                "As the last value of a feature ages, the width should grow with the error, and coverage should hold.",
                _imputation_cells(tables.by_gap, "Last measured"),
            ),
            Table(
                "By feature",
                "Good overall scores can hide a poor feature. Rows with few hidden values are rough.",
                _imputation_cells(tables.by_feature, "Feature"),
            ),
        ],
    )


def _data(results: Results, measured: Measured) -> Section:
    cohort = results.cohort
    blocks: list[Picture | Table] = [
        Picture.of_plot(
            "Completeness",
            "Wide bars are the share of stays in which a feature was ever measured, narrow bars the share of hours. "
            "Where they are short, most values of that feature are the model's guesses.",
            imputation.plot_completeness,
            cohort,
            size=size_for_rows(len(cohort.features)),
        )
    ]
    if cohort.notes:
        counts = pd.Series(cohort.notes).map("{:,}".format).rename_axis("Reason").to_frame("Count")
        blocks.append(Table("Left out", "Counted when the data was read, before any split.", counts))
    return Section("The data", "", blocks)


def _model(results: Results, measured: Measured) -> Section:
    diagnostics = results.diagnostics
    blocks: list[Picture | Table] = []
    if "correlation" in diagnostics:
        blocks.append(
            Picture.of_plot(
                "Learned correlations",
                "Red features rise together, and blue ones move against each other. The model uses this to fill in "
                "one feature from another; it says nothing of cause.",
                model.plot_correlation,
                diagnostics,
                size=model.size_for_matrix(diagnostics.sizes["feature"]),
            )
        )
    if "attention" in diagnostics:
        blocks.append(
            Picture.of_plot(
                "Attention over time",
                "Brighter means that the model lets more of that feature through at that hour. The weight follows "
                "how certain the value is, not how much it matters to the risk.",
                model.plot_attention,
                diagnostics,
                size=size_for_rows(diagnostics.sizes["feature"]),
            )
        )
    if not results.history.empty:
        reading = "Both losses should fall. A validation loss that is still falling at the end asks for more epochs."
        blocks.append(Picture.of_panels("Training history", reading, model.plot_history, results.history))
    return Section("The model", "", blocks)


def _examples(results: Results, measured: Measured) -> Section | None:
    if results.examples is None:
        return None
    return Section(
        "Single stays",
        "These were asked for. They are patients' own records, so share this page only as you would share those.",
        [
            Picture.of_panels(
                f"Stay {name}",
                "Dots are measurements, and the band is where the model expects the values between them. Crosses "
                "were hidden from it; most should fall inside the band.",
                stay.plot_stay,
                results.examples,
                name,
                trajectory=results.trajectory,
                checks=results.checks,
                cohort=results.cohort,
                horizon=measured.warning.horizon if measured.warning else None,
            )
            for name in results.examples.get_index("stay")
        ],
    )


def _imputation_cells(table: pd.DataFrame, heading: str) -> pd.DataFrame:
    def text(name: str) -> pd.Series:
        form = ",.0f" if name in ("cells", "wild") else ".1%" if "coverage" in name else ".3f"
        return table[name].map(lambda value: number(value, form))

    return pd.DataFrame({title: text(name) for name, title in IMPUTATION_SCORES.items()}).rename_axis(heading)
