"""What a cohort holds, as text and as HTML."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pyro_ehr.data.events import Events
from pyro_ehr.data.giveaways import giveaways
from pyro_ehr.data.per_stay import level_names
from pyro_ehr.data.time import TOLERANCE, step_index

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

_LEVELS_SHOWN, _NOTES_SHOWN = 5, 6
_SHARES = ("stays", "steps")


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """The result of `Cohort.describe`. Print it, or read its tables.

    Attributes:
        summary: a few lines on stays, outcomes and lengths.
        flags: a sentence for each input that all but gives the label away.
        features: by feature, its count, the share of stays and of steps (hours, unless the cohort has a step) that
            have it, and its range.
        treatments: likewise, without the range.
        static: by covariate, the share of stays that have it, and its range or commonest levels.
        notes: counts of what was not used, by reason.
    """

    summary: list[str]
    flags: list[str]
    features: pd.DataFrame
    treatments: pd.DataFrame
    static: pd.DataFrame
    notes: Mapping[str, int]

    def __repr__(self) -> str:
        blocks = ["\n".join(self.summary + [f"Possible leak: {flag}" for flag in self.flags])]
        for rows in self._tables():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = (
                "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)])
                for name, *rest in rows
            )
            blocks.append("\n".join(lines))
        # A name from a file must not be able to steer the terminal.
        return "".join(char if char.isprintable() or char == "\n" else "?" for char in "\n\n".join(blocks))

    def to_html(self) -> str:
        parts = [f"<p>{'<br>'.join(map(escape, self.summary))}</p>"]
        parts += [f"<p><strong>Possible leak:</strong> {escape(flag)}</p>" for flag in self.flags]
        for header, *rows in self._tables():
            body = "".join(_html_row(row, "td") for row in rows)
            parts.append(f"<table><thead>{_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>")
        # The classes keep notebooks from typesetting text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    _repr_html_ = to_html

    def _tables(self) -> Iterator[list[list[str]]]:
        notes = pd.DataFrame({"count": self.notes}).rename_axis("note")
        for table in (self.features, self.treatments, self.static, notes):
            if len(table):
                body = [[name, *map(_cell, table.columns, cells, strict=True)] for name, *cells in table.itertuples()]
                yield [[str(table.index.name), *table.columns], *body]


def describe(cohort: Cohort) -> Description:
    values = pd.Series(cohort.measurements.value).groupby(cohort.measurements.series)
    ranges = values.agg(["min", "median", "max"]).reindex(range(len(cohort.features)))
    step = cohort.step or 1.0
    features = completeness_of(cohort, cohort.measurements, step).rename_axis("feature")
    static = pd.DataFrame(
        {"stays": cohort.static.notna().mean(), "values": {name: _spread(c) for name, c in cohort.static.items()}}
    )
    return Description(
        _summary(cohort),
        giveaways(cohort),
        features.join(ranges.set_axis(features.index)),
        completeness_of(cohort, cohort.treatments, step).rename_axis("treatment"),
        static.rename_axis("static"),
        cohort.notes,
    )


def one_line(cohort: Cohort) -> str:
    notes = [f"{reason}: {count:,}" for reason, count in list(cohort.notes.items())[:_NOTES_SHOWN]]
    notes += [f"{len(cohort.notes) - len(notes)} more in .notes"] * (len(cohort.notes) > len(notes))
    outcomes = f"{cohort.labels.count():,} labelled, {cohort.labels.sum():,.0f} events"
    if cohort.onsets is not None:
        outcomes = "onsets: " + ", ".join(f"{count:,} {end}" for end, count in _ends(cohort.onsets))
    sizes = f"{len(cohort):,} stays, {len(cohort.features)} features, {len(cohort.measurements):,} measurements"
    return f"Cohort({'; '.join([f'{sizes}, {outcomes}', *notes])})"


def _ends(onsets: pd.DataFrame) -> list[tuple[str, int]]:
    """How many stays end in each way."""
    spared = np.isinf(onsets["time"][onsets["event"].isna()])
    others = [("censored", int((~spared).sum())), ("ended without an event", int(spared.sum()))]
    by_kind = [(str(kind), count) for kind, count in onsets["event"].value_counts(sort=False).items()]
    return by_kind + [(end, count) for end, count in others if count]


def _outcome_lines(cohort: Cohort) -> list[str]:
    if cohort.onsets is not None:
        ends = ", ".join(f"{count:,} {end} ({count / len(cohort):.1%})" for end, count in _ends(cohort.onsets))
        return [f"Onsets: {ends}", f"{cohort.lengths.sum():,.0f} hours on record and at risk"]
    if not (labels := cohort.labels).count():
        return ["No labels"]
    return [f"{labels.count():,} labelled; {labels.sum():,.0f} events ({labels.mean():.1%})"]


def _summary(cohort: Cohort) -> list[str]:
    lengths = cohort.lengths
    lines = [
        f"{_counted(len(cohort), 'stay')} of {_counted(cohort.patients.nunique(), 'patient')}; "
        f"{len(cohort.measurements):,} measurements of {len(cohort.features)} features",
        *_outcome_lines(cohort),
        f"Hours observed: {_spread(lengths)}",
    ]
    if cohort.window is None:
        lines.append(f"No window: {'whole records' if cohort.onsets is None else 'records run while at risk'}")
    elif cohort.onsets is not None:
        lines.append(f"Window: {cohort.window:g} h; later onsets are kept")
    else:
        short = (lengths < cohort.window - TOLERANCE).sum()
        fate = " by design" if cohort.lengths_by_design else " and have no label"
        lines.append(f"Window: {cohort.window:g} h; {short:,} stays end inside it{fate * bool(short)}")
    if empty := len(cohort) - len(pd.unique(cohort.measurements.stay)):
        lines.append(f"{empty:,} stays have no measurements")
    if cohort.accepted:
        lines.append(f"Accepted: {', '.join(map(repr, cohort.accepted))}")
    return lines + [cohort.population] * bool(cohort.population)


def completeness_of(cohort: Cohort, events: Events, step: float) -> pd.DataFrame:
    """By name: the count of events, and the shares of the cohort's stays and steps that have one."""
    width, steps = len(events.names), step_index(cohort.lengths, step) + 1

    def filled(slots: np.ndarray) -> np.ndarray:
        # Sorting is several times faster than the hashing in `unique`.
        cells = np.sort(slots.astype(np.int64) * width + events.series)
        return np.bincount(cells[np.diff(cells, prepend=-1) > 0] % max(width, 1), minlength=width)

    columns = {
        "count": np.bincount(events.series, minlength=width),
        "stays": filled(events.stay) / len(cohort),
        "steps": filled((np.cumsum(steps) - steps)[events.stay] + step_index(events.time, step)) / steps.sum(),
    }
    return pd.DataFrame(columns, pd.Index(events.names))


def _spread(column: pd.Series) -> str:
    if not column.count():
        return ""
    if pd.api.types.is_numeric_dtype(column.dtype):
        low, median, high = column.dropna().astype(float).quantile([0, 0.5, 1])
        return f"{_number(low)} to {_number(high)}, median {_number(median)}"
    shares = level_names(column).value_counts(normalize=True)
    shown = [f"{level} {share:.0%}" for level, share in shares.head(_LEVELS_SHOWN).items()]
    return ", ".join(shown + [f"{len(shares) - len(shown)} more"] * (len(shares) > len(shown)))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _cell(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "" if np.isnan(value) else f"{value:.1%}" if column in _SHARES else _number(value)


def _html_row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
