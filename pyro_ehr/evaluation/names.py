"""What each score is called in plots and in the report, and how to read it."""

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
