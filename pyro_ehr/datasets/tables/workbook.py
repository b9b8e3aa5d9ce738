"""Excel workbooks, read as text."""

from datetime import date, datetime, time
from pathlib import Path
from typing import Any

import pyarrow as pa

from pyro_ehr.datasets.tables.header import SEARCHED_ROWS, Needed, find_header, no_header
from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.table import Table
from pyro_ehr.datasets.tables.text import cell_text
from pyro_ehr.errors import DataError
from pyro_ehr.extras import require

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")


def read_workbook(path: Path, needed: Needed, reading: Reading, sheet: str | None) -> Table:
    """Read `sheet`, or else the only sheet that has the needed columns."""
    calamine = require("python_calamine", "excel")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise DataError(f"{path} has no sheet {sheet!r}; it has {book.sheet_names}")
            names = book.sheet_names if sheet is None else [sheet]
            sheets = {name: _rows(book.get_sheet_by_name(name, load_merged_cells=True)) for name in names}
    except calamine.CalamineError as error:
        raise DataError(f"{path} cannot be read as a workbook: {error}") from error
    headers = {name: row for name, rows in sheets.items() if (row := find_header(rows, needed, reading)) is not None}
    if not headers:
        raise no_header(str(path), [row for rows in sheets.values() for row in rows[:SEARCHED_ROWS]], needed, reading)
    if len(headers) > 1:
        raise DataError(f"{path} has a table on each of the sheets {list(headers)}; choose with sheet=")
    [(name, header)] = headers.items()
    columns = list(zip(*sheets[name][header:], strict=True))
    arrays = [pa.chunked_array([[cell or None for cell in column[1:]]], pa.string()) for column in columns]
    return Table(f"{path}, sheet {name!r}", [reading.renamed(column[0]) for column in columns], arrays, reading)


def _texts(cells: tuple[Any, ...]) -> list[str]:
    """A workbook holds midnight as a date, which among times would be taken for one that has no time of day."""
    timed = any(isinstance(cell, datetime) for cell in cells)
    return [cell_text(datetime.combine(cell, time()) if timed and type(cell) is date else cell) for cell in cells]


def _rows(sheet: Any) -> list[list[str]]:
    columns = map(_texts, zip(*sheet.to_python(skip_empty_area=False), strict=True))
    rows = [list(row) for row in zip(*columns, strict=True)]
    # A merged cell holds for each of its rows, but is one value, so it is not copied sideways.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows
