"""What each score is called in plots and in the report, and how to read it."""

import pandas as pd

RISK_SCORES = {
    "auroc": ("AUROC", "The chance that a stay with the event is ranked above one without. 0.5 is guessing."),
    "auprc": ("AUPRC", "The average precision over all thresholds. Guessing gives the event rate."),
    "brier": ("Brier score", "The mean squared gap between risk and outcome. Lower is better."),
    "log_loss": ("Log loss", "Like the Brier score, but harder on confident mistakes. Lower is better."),
    "calibration_slope": ("Calibration slope", "1 is right. Below 1, risks are too extreme; above 1, too cautious."),
    "calibration_intercept": ("Calibration intercept", "0 is right. Below 0, risks are too high; above 0, too low."),
    "calibration_error": (
        "Calibration error",
        "The mean gap between risk and event rate in ten groups. Chance inflates it, and its interval more so.",
    ),
    "sensitivity": ("Sensitivity", "The share of stays with the event that are flagged."),
    "specificity": ("Specificity", "The share of stays without the event that are not flagged."),
    "precision": ("Precision", "The share of flagged stays that have the event."),
    "net_benefit": ("Net benefit", "Events caught for each stay, less false alarms weighted by the threshold's odds."),
}

HORIZON_SCORES = {
    "auroc": ("AUROC", "The chance that a step before the event is ranked above another. 0.5 is guessing."),
    "auprc": ("AUPRC", "The average precision over all thresholds. Guessing gives the observed share."),
    "brier": RISK_SCORES["brier"],
    "observed": ("Observed", "The share of steps that the event followed."),
    "expected": ("Expected", "The mean risk."),
    "observed_over_expected": ("Observed over expected", "1 is right. Below 1, risks are too high; above 1, too low."),
    "calibration_slope": RISK_SCORES["calibration_slope"],
}

ALARM_SCORES = {
    "sensitivity": ("Events caught", "The share of events with an alarm in the horizon before their onset."),
    "lead_time": ("Lead time (hours)", "The mean time from a caught event's first true alarm to its onset."),
    "precision": ("Alarms that are true", "The share of alarms that the event followed within the horizon."),
    "false_alarms_per_day": ("False alarms per patient-day", "The other alarms, for each day that a stay is at risk."),
    "alarms_per_day": ("Alarms per patient-day", "True and false together."),
}

IMPUTATION_SCORES = {
    "cells": "Hidden",
    "wild": "Wild, left out",
    "mae": "MAE",
    "rmse": "RMSE",
    "crps": "CRPS",
    "log_score": "Log score",
    "adjusted_coverage_50": "In 50% interval",
    "adjusted_coverage_90": "In 90% interval",
    "width_90": "90% width",
}


def band_name(hours: pd.Interval) -> str:
    return f"over {hours.left:g}" if hours.right == float("inf") else f"{hours.left:g}\N{EN DASH}{hours.right:g}"
