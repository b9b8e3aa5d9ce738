"""The readers' arguments as options. One that is not given is not passed on, so the defaults are the readers' own."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import Any, NamedTuple

# The function in `datasets` for each --source.
READERS = {
    "table": "read_table",
    "physionet2012": "physionet2012",
    "physionet2019": "physionet2019",
    "mimic3": "mimic3",
    "mimic4": "mimic4",
    "meds": "read_meds",
}
TABLE, MEDS, MIMIC = ("table",), ("meds",), ("mimic3", "mimic4")
LANDMARKS = ("physionet2019", *MIMIC)
LABEL_MEANINGS = {"0": 0, "1": 1, "none": None}


class Option(NamedTuple):
    sources: tuple[str, ...]
    settings: dict[str, Any]


def flag(name: str) -> str:
    # Each --onset names one kind of event.
    return "--onset" if name == "onsets" else "--" + name.replace("_", "-")


def pair(text: str) -> tuple[str, str]:
    left, _, right = text.rpartition("=")
    if not left or not right:
        raise ArgumentTypeError(f"{text!r} must be two names joined by '='")
    return left, right


def _onset(text: str) -> tuple[str, str]:
    return pair(text) if "=" in text else (text, text)


def _label_value(text: str) -> tuple[str, int | None]:
    spelling, meaning = pair(text)
    if meaning.lower() not in LABEL_MEANINGS:
        raise ArgumentTypeError(f"{text!r} must end in =1, =0 or =none")
    return spelling, LABEL_MEANINGS[meaning.lower()]


def _one(metavar: str | None, help: str, sources: tuple[str, ...] = TABLE, **settings: Any) -> Option:
    return Option(sources, {"metavar": metavar, "help": help, **settings})


def _many(metavar: str, help: str, sources: tuple[str, ...] = TABLE, **settings: Any) -> Option:
    return _one(metavar, help, sources, nargs="+", action="extend", **settings)


GROUPS = {
    "what the data holds": {
        "window": _one(
            "DURATION",
            "how long each stay is observed, such as 48h, or 'all'. A labelled table needs it; a model has its own",
            tuple(READERS),
        ),
        "stay": _one("COLUMN", "the stay's id (default: stay)"),
        "time": _many("COLUMN", "the time, or a date and a clock column (default: time)"),
        "feature": _one("COLUMN", "what was measured, in a long table (default: feature)"),
        "value": _one("COLUMN", "the result, in a long table (default: value)"),
        "label": _one("COLUMN", "the outcome (default: label, if there is such a column)"),
        "labels": _one("FILE", "a table of stays and their outcomes, or a MEDS label table", TABLE + MEDS),
        "onsets": _many(
            "[NAME=]COLUMN",
            "in the place of a label, a kind of event and its column of times, or its label that turns on",
            type=_onset,
        ),
        "horizon": _one(
            "DURATION",
            "for events in time, how far ahead a risk looks: in training the longest (default: 24 steps or 24h), and "
            "else one of those wanted. For a landmark task, how long after the window the outcome counts",
            LANDMARKS,
            action="append",
        ),
        "static": _many("NAME", "columns or features known at admission, or one file of them"),
        "treatments": _many("NAME", "columns or features, or one file of them; for MEDS, NAME=CODE", TABLE + MEDS),
        "treatment": _one("COLUMN", "what was given, in a file of treatments (default: treatment, or as --feature)"),
        "treatment_start": _one("COLUMN", "when it was given or began (default: as --time)"),
        "treatment_stop": _one("COLUMN", "when it stopped; an empty cell means that it is still running"),
        "features": _many(
            "NAME", "the only measurements to use; for MEDS, codes or how many", ("table", "physionet2012", "meds")
        ),
        "pairs": _many("NAME=A/B", "features with values such as 120/80, as in BP=SBP/DBP", type=pair),
        "by_unit": _many("NAME", "features that become one for each of their units"),
        "start": _one(
            "COLUMN", "the admission; for MEDS its code; for MIMIC 'icu' or 'hospital'", TABLE + MIMIC + MEDS
        ),
        "end": _one("COLUMN", "the discharge; for MEDS its code", TABLE + MEDS),
        "patient": _one("COLUMN", "the patient's id, so that splits keep a patient's stays together"),
        "rename": _many("OLD=NEW", "new names for columns and features, applied first", type=pair),
        "keep": _many("NAME", "names to use although they look like an outcome, an id or a covariate"),
        "drop": _many("NAME", "columns and features to leave out, if they are there"),
    },
    "how a table is written": {
        "encoding": _one("NAME", "of text files, such as cp1252 (default: utf-8)"),
        "sheet": _many("SHEET", "a workbook's sheet, or events=SHEET labels=SHEET static=SHEET treatments=SHEET"),
        "missing": _many("TEXT", "more spellings of a missing value"),
        "decimal": _one("MARK", "the decimal mark: . or ,"),
        "day_first": Option(TABLE, {"action": BooleanOptionalAction, "help": "whether 03/04/2021 is 3 April"}),
        "date_format": _one("LAYOUT", "such as %%Y%%m%%d%%H%%M, or 'excel' for a spreadsheet's day numbers"),
        "time_unit": _one(
            "UNIT",
            "of times that are plain numbers: s, min, h, d, w, mo or y (default: by name, or h)",
        ),
        "time_zone": _one("ZONE", "of dates that have no offset, such as Europe/Paris"),
        "clock_change": _one("WHICH", "'earlier' or 'later', for a time that the zone's clocks repeat or skip"),
        "label_values": _many("TEXT=0|1|none", "what other labels mean, as in died=1 home=0", type=_label_value),
        "two_labels": _one("RULE", "'any' (1 wins) or 'unlabelled', for a stay that has both labels"),
    },
    "public sources": {
        "sets": _one("LETTERS", "PhysioNet's sets, such as b or ab (default: a)", ("physionet2012", "physionet2019")),
        "task": _one("NAME", "'mortality' (the default) or 'ventilation'", ("physionet2012", *MIMIC)),
        "timed": Option(
            tuple(READERS)[1:], {"action": "store_true", "help": "read the outcome as events in time, not as a label"}
        ),
        "mimic_preset": _one("NAME", "a paper's window, step and start: 'vrnn' (the default) or 'mgp-ms'", MIMIC),
        "items": _one("FILE", "your own mapping from MIMIC's items to features", MIMIC),
        "split": _one("NAME", "a MEDS split, such as train or held_out", MEDS),
    },
}
OPTIONS = {name: option for group in GROUPS.values() for name, option in group.items()}


def add_data_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a CSV, TSV, Parquet or Excel table, or a folder of a --source")
    parser.add_argument("--source", choices=READERS, default="table", help="what DATA is (default: table)")
    parser.add_argument("--no-labels", action="store_true", help="leave the outcomes out; a fit then gives an imputer")
    parser.add_argument(
        "--accept",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="inputs to keep although they are flagged as a leak or their unit is doubted; also 'length' and 'outcome'",
    )
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for name, option in options.items():
            group.add_argument(flag(name), dest=name, default=SUPPRESS, **option.settings)
