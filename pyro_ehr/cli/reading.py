"""From the data options to a cohort."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_ehr import datasets
from pyro_ehr.cli.data_options import LANDMARKS, OPTIONS, READERS, flag, pair
from pyro_ehr.cli.matching import matched, names_in
from pyro_ehr.cli.messages import complain, in_options, say
from pyro_ehr.data import Cohort
from pyro_ehr.data.events import require_unique
from pyro_ehr.data.schema import Schema
from pyro_ehr.datasets.tables.extract import ROLES
from pyro_ehr.datasets.tables.onsets import NoSuchOnsetsError
from pyro_ehr.datasets.tables.text import match
from pyro_ehr.errors import SettingError


def read(args: Namespace) -> Cohort:
    return _accepted(_read(args, _given(args, timed=False)), args)


def read_for(schema: Schema, args: Namespace) -> Cohort:
    """Read stays for a saved model: over its window unless another is given, and under its names."""
    arguments: dict[str, Any] = {"window": schema.window or "all"} | _given(args, timed=bool(schema.onsets))
    if args.source == "table":
        # The leak rules had their say in training. In a short file they could take a steady vital sign for a covariate.
        arguments["keep"] = [
            *arguments.get("keep", ()),
            *(name for names in names_in(schema).values() for name in names),
        ]
    if args.source == "meds":
        # The commonest codes of this dataset need not be those of the training data.
        arguments.setdefault("features", sys.maxsize)
    if args.source != "table" and schema.onsets:
        arguments["timed"] = True
    try:
        cohort = _read(args, arguments)
    except NoSuchOnsetsError:
        if args.command != "predict":
            raise
        cohort = _read(args, _without_onsets(arguments))
        cohort = cohort.noting({"stays taken as at risk throughout, as a column of --onset is not there": len(cohort)})
    # Only in the user's own tables can a name be misspelt.
    cohort = matched(cohort, schema, strict=args.source == "table" and not args.ignore_unknown)
    # It was read over the model's window, or one that the user asked for.
    cohort = schema.conform(_accepted(cohort, args), cut=False)[0]
    if args.command != "impute":
        schema.check_outcome(cohort)
    # A table's sentence has its own counts, so it differs from one month's file to the next.
    if args.source != "table" and schema.population and cohort.population != schema.population:
        complain("warning", f"the model is for: {schema.population} But these stays are: {cohort.population}")
    return cohort


def announce(cohort: Cohort) -> None:
    """Show what was read, what was left out, and what was accepted."""
    labelled = f"; {cohort.labels.count():,} labelled, {cohort.labels.sum():,.0f} events" * bool(cohort.labels.count())
    if cohort.onsets is not None:
        counts = cohort.onsets["event"].value_counts(sort=False)
        labelled = "; " + ", ".join(f"{kind} in {count:,}" for kind, count in counts.items())
        labelled += f", no event seen in {len(cohort) - counts.sum():,}"
    window = f"the first {cohort.window:g} h" if cohort.window else "whole records"
    say(f"Read {len(cohort):,} stays ({window}), {len(cohort.features)} features{labelled}")
    for reason, count in cohort.notes.items():
        say(f"  {reason}: {count:,}")
    for text in cohort.accepted.values():
        say(f"  accepted: {in_options(text)}")


def _accepted(cohort: Cohort, args: Namespace) -> Cohort:
    return cohort.accept(args.accept) if args.accept else cohort


def _read(args: Namespace, arguments: dict[str, Any]) -> Cohort:
    path = Path(args.data).expanduser()
    if args.source == "table" and path.is_dir() and path.suffix != ".parquet":
        raise SettingError(
            f"{path} is a folder; say what it holds with --source, one of {', '.join(list(READERS)[1:])}"
        )
    cohort = getattr(datasets, READERS[args.source])(path, **arguments)
    if dropped := [name for text in getattr(args, "drop", ()) if (name := match(text, cohort.inputs))]:
        cohort = cohort.drop(dropped)
    cohort = replace(cohort, notes={in_options(reason): count for reason, count in cohort.notes.items()})
    return cohort.with_labels(None) if args.no_labels else cohort


def _given(args: Namespace, timed: bool) -> dict[str, Any]:
    """The reader's arguments, from the options that were given. `timed` is whether a saved model is."""
    given = {name: value for name, value in vars(args).items() if name in OPTIONS}
    # Only the table reader takes names to leave out; `_read` drops them from the other sources' cohorts.
    if args.source != "table":
        given.pop("drop", None)
    # The horizon of events in time is the model's, and only a landmark task's is the reader's.
    if timed or "timed" in given or "onsets" in given:
        given.pop("horizon", None)
    elif "horizon" in given and args.source not in LANDMARKS:
        raise SettingError(
            f"--horizon does not go with --source {args.source} unless the outcome is in time; see --onset and --timed"
        )
    for name in given:
        if args.source not in (sources := OPTIONS[name].sources):
            raise SettingError(f"{flag(name)} does not go with --source {args.source}, only with {', '.join(sources)}")
    if args.source == "table" and (args.no_labels or args.command in ("predict", "impute")):
        given = _without_labels(given)
    arguments = {name.removeprefix("mimic_"): _as_argument(name, value, args.source) for name, value in given.items()}
    return (
        _without_onsets(arguments) if "onsets" in given and (args.no_labels or args.command == "impute") else arguments
    )


def _without_onsets(arguments: dict[str, Any]) -> dict[str, Any]:
    """Their columns still are no inputs."""
    return arguments | {"onsets": None, "drop": [*arguments.get("drop", ()), *arguments["onsets"].values()]}


def _without_labels(given: dict[str, Any]) -> dict[str, Any]:
    """Let the options of training serve for stays whose outcome is not known yet. A label still is no input."""
    given = dict(given)
    names = [given["label"]] if "label" in given else []
    # A file of labels is still read, as it may hold each stay's start and end.
    if "labels" in given and not Path(given["labels"]).expanduser().exists():
        names.append(given.pop("labels"))
    return given | {"label": None, "drop": [*given.get("drop", ()), *names]}


def _as_argument(name: str, value: Any, source: str) -> Any:
    match name, value:
        case "features", [count] if source == "meds" and count.isdecimal():
            return int(count)
        case "treatments", _ if source == "meds":
            return _codes_by_treatment(value)
        case (("static" | "treatments"), [name_or_file]):
            return name_or_file
        case (("rename" | "pairs" | "label_values"), _):
            return dict(value)
        case "onsets", _:
            require_unique(pd.Index([kind for kind, _ in dict.fromkeys(value)]), "kind of event in --onset")
            return dict(value)
        case "horizon", [*_, last]:
            return last
        case "sheet", _:
            return dict(map(_role_and_sheet, value))
    return value


def _role_and_sheet(text: str) -> tuple[str, str]:
    role, _, sheet = text.partition("=")
    return (role, sheet) if role in ROLES and sheet else ("events", text)


def _codes_by_treatment(texts: list[str]) -> dict[str, list[str]]:
    codes = defaultdict(list)
    try:
        for name, code in map(pair, texts):
            codes[name].append(code)
    except ArgumentTypeError as error:
        raise SettingError(f"--treatments takes NAME=CODE for MEDS: {error}") from error
    return dict(codes)
