"""From a path or a data frame to a Table."""

import csv
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from pyro_ehr.datasets.tables import workbook
from pyro_ehr.datasets.tables.delimited import read_delimited
from pyro_ehr.datasets.tables.header import Needed
from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.table import Table
from pyro_ehr.datasets.tables.text import cell_text, match
from pyro_ehr.errors import DataError


def load(source: Any, role: str, needed: Needed, reading: Reading, sheet: str | None) -> Table:
    """Read the table that was passed as `role`; it must have the needed columns."""
    if isinstance(source, str | os.PathLike):
        table = _from_file(Path(source).expanduser(), needed, reading, sheet)
    else:
        table = _from_memory(source, f"the {role} table", needed, reading)
    for argument, name in needed.items():
        table.require(name, argument)
    return table


def _from_file(path: Path, needed: Needed, reading: Reading, sheet: str | None) -> Table:
    if not path.exists():
        raise DataError(f"there is no file {path}")
    try:
        if path.suffix.lower() in workbook.SUFFIXES:
            return workbook.read_workbook(path, needed, reading, sheet)
        if path.suffix.lower() in (".parquet", ".pq"):
            return _from_arrow(pyarrow.parquet.read_table(path), str(path), reading)
        return read_delimited(path, needed, reading)
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def _from_memory(source: Any, name: str, needed: Needed, reading: Reading) -> Table:
    if isinstance(source, Mapping) and not any(map(pd.api.types.is_list_like, source.values())):
        source = pd.Series(source).rename_axis(needed["stay"])
    if isinstance(source, pd.Series) and source.name is None:
        source = source.rename("label")
    if isinstance(source, pd.Series | pd.DataFrame | Mapping):
        frame = pd.DataFrame(source)
        names = [reading.renamed(str(column)) for column in frame.columns]
        levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        if levels:
            frame = frame.reset_index(levels)
        elif (
            len(needed) == 1
            and match(needed["stay"], names) is None
            and not frame.index.identical(pd.RangeIndex(len(frame)))
        ):
            frame = frame.rename_axis(needed["stay"]).reset_index()
        arrays = [_from_pandas(column) for _, column in frame.items()]
        return _from_arrow(pa.table(arrays, names=list(map(str, frame.columns))), name, reading)
    if hasattr(source, "__arrow_c_stream__"):
        return _from_arrow(pa.table(source), name, reading)
    raise DataError(f"{name} must be a path or a data frame, not {type(source).__name__}")


def _from_pandas(column: pd.Series) -> pa.Array:
    if column.dtype != object or pd.api.types.infer_dtype(column) in ("string", "floating", "boolean"):
        with suppress(pa.ArrowException, TypeError):
            array = pa.array(column, from_pandas=True)
            if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
                return array
    # Cells of mixed types, such as 2.5 beside '<0.01', go the way of a file's.
    return pa.array(map(cell_text, column.astype(object).where(column.notna(), "")), pa.string())


def _from_arrow(cells: pa.Table, source: str, reading: Reading) -> Table:
    names = [reading.renamed(name) for name in cells.column_names]
    return Table(source, names, [_plain(array) for array in cells.columns], reading)


def _plain(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """Undo the encodings that only save memory, and make every missing cell a null."""
    kind = array.type
    if pa.types.is_dictionary(kind) and array.num_chunks:
        parts = [_plain(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in array.chunks]
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)
    if pa.types.is_floating(kind):
        doubles = array.cast(pa.float64())
        return pc.if_else(pc.is_nan(doubles), None, doubles)
    if pa.types.is_nested(kind):
        return pa.chunked_array([map(cell_text, array.to_pylist())], pa.large_string())
    if pa.types.is_string_view(kind) or pa.types.is_null(kind) or pa.types.is_decimal(kind) or pa.types.is_time(kind):
        return array.cast(pa.large_string())
    return array
