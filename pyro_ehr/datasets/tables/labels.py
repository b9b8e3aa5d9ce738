"""Each stay's label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.numbers import read_values, with_words
from pyro_ehr.datasets.tables.reading import require_choice
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import FLAGS, cell_text, key


def read_flags(
    column: Column, label_values: Mapping[Any, int | None] | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """By row: 0, 1 or NaN, and whether the cell holds something else."""
    meanings = dict(FLAGS)
    for spelling, label in (label_values or {}).items():
        require_choice(f"label_values[{spelling!r}]", label, (0, 1, None))
        meanings[key(cell_text(spelling))] = np.nan if label is None else float(label)
    numbers = read_values(column)
    if label_values or numbers.text.any():
        numbers = with_words(column, numbers, meanings)
    values = numbers.value
    return values, numbers.text | numbers.bound | ~(np.isnan(values) | (values == 0) | (values == 1))


def read_labels(
    rows: Rows, column: Column, label_values: Mapping[Any, int | None] | None, two_labels: str | None
) -> NDArray[np.float64]:
    """0, 1 or NaN by stay."""
    require_choice("two_labels", two_labels, (None, "any", "unlabelled"))
    values, wrong = read_flags(column, label_values)
    if wrong.any():
        example = column.text_at(wrong.argmax())
        raise column.error(
            f"{example!r} is not 0, 1, yes or no; say what each label means, as in "
            f"label_values={{{example!r}: 0}} for no event or label_values={{{example!r}: 1}} for the event"
        )
    if two_labels is None:
        return rows.per_stay(column, values, "pass two_labels='any' or two_labels='unlabelled'")
    low, high = rows.extremes(values)
    column.reading.note(
        f"stays with two labels, taken as {'1' if two_labels == 'any' else two_labels}", (low < high).sum()
    )
    return high if two_labels == "any" else np.where(low < high, np.nan, high)
