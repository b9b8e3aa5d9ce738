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

_LEVELS_SHOWN = 5
_SHARES = ("stays", "steps")


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """The result of `Cohort.describe`. Print it, or read its tables.

    Attributes:
        summary: a few lines on stays, labels and lengths.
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
            lines = ("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows)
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
                body = [[name, *map(_cell, table.columns, cells)] for name, *cells in table.itertuples()]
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


def _summary(cohort: Cohort) -> list[str]:
    labels, lengths = cohort.labels, cohort.lengths
    lines = [
        f"{_counted(len(cohort), 'stay')} of {_counted(cohort.patients.nunique(), 'patient')}; "
        f"{len(cohort.measurements):,} measurements of {len(cohort.features)} features",
        f"{labels.count():,} labelled; {labels.sum():,.0f} events ({labels.mean():.1%})"
        if labels.count()
        else "No labels",
        f"Hours observed: {_spread(lengths)}",
    ]
    if cohort.window is None:
        lines.append("No window: whole records")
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
