"""CSV and its kin, read as text."""

import csv
import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pyro_ehr.datasets.tables.header import SEARCHED_ROWS, Needed, find_header, no_header
from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.table import Table
from pyro_ehr.errors import DataError, SettingError

SEPARATORS = ",;\t|"


def read_delimited(path: Path, needed: Needed, reading: Reading) -> Table:
    """The separator is the one that splits a line into the needed column names."""
    try:
        with _open_text(path, reading) as file:
            lines = [line.removeprefix("\N{BYTE ORDER MARK}") for line in islice(file, SEARCHED_ROWS)]
        seen: list[list[str]] = []
        for separator in SEPARATORS:
            parser = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            numbered = [(row, parser.line_num) for row in parser]
            rows = [row for row, _ in numbered]
            if (header := find_header(rows, needed, reading)) is not None:
                if not lines[numbered[header][1] - 1].endswith(("\n", "\r")):
                    raise DataError(f"{path} has no rows below its header")
                return _parse(path, separator, *numbered[header], reading)
            seen += rows
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {reading.encoding} text; pass its encoding=, such as 'cp1252' for a Windows export or "
            "'utf-16' for Excel's Unicode text"
        ) from error
    raise no_header(str(path), seen, needed, reading)


def _open_text(path: Path, reading: Reading) -> io.TextIOWrapper:
    try:
        return io.TextIOWrapper(pa.input_stream(path), reading.encoding, newline="")
    except LookupError as error:
        raise SettingError(f"encoding={reading.encoding!r} is not a known text encoding") from error


def _parse(path: Path, separator: str, header: list[str], header_line: int, reading: Reading) -> Table:
    def check_lines() -> None:
        with _open_text(path, reading) as file:
            _check_lines(path, islice(file, header_line, None), header_line, separator, len(header))

    positions = [str(position) for position in range(len(header))]
    try:
        cells = pyarrow.csv.read_csv(
            pa.input_stream(path),
            # Arrow's worker threads would call the Python handler below, which can abort the interpreter at exit.
            pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=header_line, column_names=positions, encoding=reading.encoding
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.replace(separator, "").strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        check_lines()
        raise
    # Arrow lets an unclosed quote in the last column swallow the rows below it.
    if pc.any(pc.match_substring(cells.columns[-1], "\n")).as_py():
        check_lines()
    return Table(str(path), [reading.renamed(name) for name in header], cells.columns, reading, separator)


def _check_lines(path: Path, lines: Iterable[str], header_line: int, separator: str, width: int) -> None:
    """Name the first faulty line. Arrow counts rows, which are not the lines that an editor shows."""
    parser = csv.reader(lines, delimiter=separator, strict=True)
    line = header_line + 1
    try:
        for row in parser:
            if len(row) != width and "".join(row).strip():
                raise DataError(f"{path}, line {line}: the row has {len(row)} cells and the header has {width}")
            line = header_line + parser.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: a quote is misplaced or never closed ({error})") from error
