"""Putting new stays under a saved model's names."""

from collections.abc import Sequence
from dataclasses import replace

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import Events
from pyro_ehr.data.schema import Schema
from pyro_ehr.datasets.tables.text import match, quoted
from pyro_ehr.errors import DataError

Names = dict[str, list[str]]


def names_in(schema: Schema) -> Names:
    """By the option that lists each kind."""
    return {"features": list(schema.features), "treatments": list(schema.treatments), "static": schema.covariates}


def matched(cohort: Cohort, schema: Schema, strict: bool) -> Cohort:
    """Take the model's spellings, and leave out and count what it does not know, such as a column of labels.

    If `strict`, refuse an unknown name that may be one of the model's under another name or in another role.
    """
    known = names_in(schema)
    measurements = _respelled(cohort.measurements, known["features"])
    treatments = _respelled(cohort.treatments, known["treatments"])
    static = cohort.static.set_axis(_spellings(list(cohort.static), known["static"]), axis="columns")
    found = {"features": list(measurements.names), "treatments": list(treatments.names), "static": list(static)}
    unknown, absent = _without(found, known), _without(known, found)
    if absent["features"] == known["features"]:
        raise DataError(
            f"the data has none of the model's features ({quoted(known['features'])}), "
            f"only {quoted(found['features'])}; see --rename"
        )
    if strict:
        _require_unambiguous(unknown, absent)
    if (episodes := cohort.episodes) is not None:
        spellings = dict(zip(cohort.treatments.names, treatments.names, strict=True))
        episodes = episodes.assign(treatment=episodes["treatment"].map(spellings))
    return replace(
        cohort,
        measurements=measurements.renamed_to([name for name in known["features"] if name in measurements.names]),
        treatments=treatments.renamed_to(known["treatments"]),
        static=static.drop(columns=unknown["static"]),
        episodes=episodes,
        units={
            spelled: cohort.units[name]
            for name, spelled in zip(cohort.features, measurements.names, strict=True)
            if name in cohort.units
        },
    ).noting(
        {f"--{kind} that the model does not know ({quoted(names)})": len(names) for kind, names in unknown.items()}
    )


def _require_unambiguous(unknown: Names, absent: Names) -> None:
    for kind, names in unknown.items():
        for other in absent.keys() - {kind}:
            if misplaced := [name for name in names if match(name, absent[other])]:
                raise DataError(
                    f"the model has {quoted(misplaced)} among its --{other}; pass that option as in training"
                )
        if names and absent[kind]:
            raise DataError(
                f"the data has the unknown --{kind} {quoted(names)} and lacks the model's {quoted(absent[kind])}; "
                "join them with --rename OLD=NEW, or pass --ignore-unknown"
            )


def _spellings(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each name as the model spells it, unless another name has that spelling already."""
    spelled: list[str] = []
    for name in names:
        spelled.append(
            match(name, [other for other in known if other == name or other not in [*names, *spelled]]) or name
        )
    return spelled


def _respelled(events: Events, known: Sequence[str]) -> Events:
    return replace(events, names=tuple(_spellings(events.names, known)))


def _without(names: Names, others: Names) -> Names:
    return {kind: [name for name in listed if name not in others[kind]] for kind, listed in names.items()}
