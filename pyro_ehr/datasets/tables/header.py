"""Finding the header under a title, export details or a row of group names."""

from collections.abc import Mapping, Sequence

from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.table import no_such_column
from pyro_ehr.datasets.tables.text import match
from pyro_ehr.errors import DataError

SEARCHED_ROWS = 100

Needed = Mapping[str, str]  # For each argument, the column that it names.


def find_header(rows: Sequence[Sequence[str]], needed: Needed, reading: Reading) -> int | None:
    """The first row that names every needed column; the lowest, where a header is merged over several rows."""
    found = None
    for number, row in enumerate(rows[:SEARCHED_ROWS]):
        if len(row) > 1 and not _absent(row, needed, reading):
            found = number
        elif found is not None:
            break
    return found


def no_header(source: str, rows: Sequence[Sequence[str]], needed: Needed, reading: Reading) -> DataError:
    """The error to raise when `find_header` fails, about the row that is most like a header."""
    filled = [row for row in rows if any(cell.strip() for cell in row)]
    if not filled:
        return DataError(f"{source} is empty")
    row = max(filled, key=lambda row: (-len(_absent(row, needed, reading)), sum(map(bool, row))))
    if absent := _absent(row, needed, reading):
        return no_such_column(source, needed[absent[0]], absent[0], row)
    return DataError(f"{source} has only one column")


def _absent(row: Sequence[str], needed: Needed, reading: Reading) -> list[str]:
    names = [reading.renamed(cell) for cell in row]
    return [argument for argument, name in needed.items() if match(name, names) is None]
