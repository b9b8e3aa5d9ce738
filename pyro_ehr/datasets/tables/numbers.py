"""Cells to numbers: decimal marks, thousands, assay bounds, and yes or no."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.table import Column, mask
from pyro_ehr.datasets.tables.text import clean, key

_PLAIN = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([., '])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)([.,])([0-9]+))?")
_BOUND = re.compile(r"(?:[<>]=?|[≤≥]) ?")
# Not all of NFKC, which would turn 10² into 102.
_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: "-", 0x2013: "-", 0x2019: "'"}


@dataclass(frozen=True)
class Numbers:
    """One entry per row. `value` is NaN for a missing cell and for text, which `text` tells apart."""

    value: NDArray[np.float64]
    text: NDArray[np.bool_]
    bound: NDArray[np.bool_]


def read_values(column: Column) -> Numbers:
    """Numbers, without those that `missing=` names."""
    numbers = read_numbers(column)
    codes = [float(word.replace(",", ".")) for word in column.reading.missing if re.fullmatch(f"{_PLAIN}|-?inf", word)]
    value = np.where(np.isin(numbers.value, codes), np.nan, numbers.value) if codes else numbers.value
    return Numbers(value, numbers.text, numbers.bound)


def check_values(column: Column, values: NDArray[np.float64], bound: NDArray[np.bool_]) -> None:
    if np.isinf(values).any():
        raise column.error("a value is infinite; to leave such values out, pass missing=['inf', '-inf']")
    column.reading.note("values such as <0.01, read at their bound", bound.sum())


def with_words(column: Column, numbers: Numbers, meanings: Mapping[str, float]) -> Numbers:
    """Give a number to each cell that is one of these words, which are spelled as by `key`."""
    meant = np.array([meanings.get(key(text), np.inf) for text in column.texts])[column.codes]
    known = ~np.isinf(meant)
    return Numbers(np.where(known, meant, numbers.value), numbers.text & ~known, numbers.bound)


def read_numbers(column: Column) -> Numbers:
    if (value := _at_once(column)) is not None:
        return Numbers(value, np.zeros(len(value), bool), np.zeros(len(value), bool))
    cells = column.distinct
    value, (text, bound) = np.full(len(cells), np.nan), np.zeros((2, len(cells)), bool)
    plain = mask(cells, _PLAIN) & ~mask(cells, _AMBIGUOUS)
    value[plain] = pc.replace_substring(cells.filter(plain), ",", ".").cast(pa.float64()).to_numpy()
    is_decimal: dict[str, bool] = {}
    for position, cell in zip(np.flatnonzero(~plain), cells.filter(~plain).to_pylist(), strict=True):
        number, bound[position] = _bare(cell)
        if re.fullmatch(_AMBIGUOUS, number):
            if (mark := number[-4]) not in is_decimal:
                is_decimal[mark] = _is_decimal_mark(column, number)
            value[position] = float(number.replace(mark, "." if is_decimal[mark] else ""))
        elif re.fullmatch(_PLAIN, number):
            value[position] = float(number.replace(",", "."))
        elif grouped := _GROUPED.fullmatch(number):
            value[position] = float(f"{grouped[1].replace(grouped[2], '')}.{grouped[4] or 0}")
        elif re.fullmatch(r"[+-]?inf(inity)?", number.lower()):
            value[position] = float(number)
        else:
            text[position], bound[position] = not column.reading.is_missing(clean(cell)), False
    return Numbers(value[column.codes], text[column.codes], bound[column.codes])


def _at_once(column: Column) -> NDArray[np.float64] | None:
    """A column that is typed, or plainly written with decimal points, needs no look at each cell."""
    if pa.types.is_temporal(column.array.type):
        return None
    if column.is_text and (column.reading.decimal == "," or "." not in _marks(column.array[:1000].drop_null())[0]):
        return None
    with suppress(pa.ArrowException):
        return column.array.cast(pa.float64(), safe=False).to_numpy()
    return None


def _bare(cell: str) -> tuple[str, bool]:
    text = clean(cell).translate(_ASCII)
    bound = _BOUND.match(text)
    return text[bound.end() if bound else 0 :], bound is not None


def _marks(cells: pa.Array | pa.ChunkedArray) -> tuple[Counter[str], Counter[str]]:
    """How many of these cells show, beyond doubt, each mark to be decimal, and to separate thousands."""
    cells = pc.utf8_trim(cells, " <>=+-")
    decimal, thousands = Counter[str](), Counter[str]()
    for mark, other in (".,", ",."):
        whole = rf"[1-9][0-9]{{0,2}}(?:[{other} '\x{{a0}}\x{{202f}}][0-9]{{3}})+"
        decimal[mark] = int((mask(cells, f"(?:[0-9]*|{whole})[{mark}][0-9]+") & ~mask(cells, _AMBIGUOUS)).sum())
        grouped = f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+(?:[{mark}][0-9]{{3}}|[{other}][0-9]+)"
        thousands[mark] = int(mask(cells, grouped).sum())
    return +decimal, +thousands


def _is_decimal_mark(column: Column, number: str) -> bool:
    """Settle a number such as 1,234 by how its column, or else the other columns of numbers in use, use that mark."""
    mark = number[-4]
    if column.reading.decimal is not None:
        return mark == column.reading.decimal
    decimal, thousands = Counter[str](), Counter[str]()
    other_mark = "." if mark == "," else ","
    for columns in ([column], filter(_holds_numbers, column.witnesses())):
        for found in (_marks(other.distinct) for other in columns if other.is_text):
            decimal, thousands = decimal + found[0], thousands + found[1]
        if decimal[mark] > decimal[other_mark] and not thousands[mark]:
            return True
        if thousands[mark] and not decimal[mark]:
            return False
        if decimal[other_mark]:
            break
    # Semicolons are how spreadsheets save where the comma is the decimal mark.
    if mark == "." and not thousands and "," not in decimal and column.table.separator != ";":
        return True
    raise column.error(
        f"{number!r} may be {number.replace(mark, '')} or the fraction {number.replace(mark, '.')}; "
        "say which mark is decimal with decimal='.' or decimal=','"
    )


def _holds_numbers(column: Column) -> bool:
    cells = column.first_cells()
    return 2 * sum(bool(re.fullmatch(r"[-+\d., ']+", _bare(cell)[0])) for cell in cells) > len(cells)
