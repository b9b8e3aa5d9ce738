"""A folder of MIMIC's CSV or gzip tables, read a block at a time."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from pyro_ehr.errors import DataError

BLOCK_BYTES = 16 << 20
TIME = pa.timestamp("us")


class Database:
    """The tables in a folder or its modules (`hosp/`, `icu/`), in either letter case."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = [path for module in ("", "core", "hosp", "icu") for path in (folder / module).glob("*")]
        self._paths = {
            path.name.lower().removesuffix(ending): path
            for ending in (".csv.gz", ".csv")
            for path in files
            if path.name.lower().endswith(ending) and path.is_file()
        }

    def __contains__(self, table: str) -> bool:
        return table in self._paths

    def header(self, table: str) -> list[str]:
        """The names of its columns, in lower case."""
        if table not in self:
            raise DataError(f"{self.folder} holds neither {table}.csv nor {table}.csv.gz")
        path = self._paths[table]
        try:
            return [name.lower() for name in pd.read_csv(path, nrows=0).columns]
        except (ValueError, OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path} is empty, cut off or damaged: {error}") from error

    def blocks(self, table: str, columns: Mapping[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
        """These columns, as these types."""
        header, path = self.header(table), self._paths[table]
        if absent := [name for name in columns if name not in header]:
            raise DataError(f"{path} lacks the columns {absent}; is it from this version of MIMIC?")
        try:
            with csv.open_csv(
                path,
                csv.ReadOptions(column_names=header, skip_rows=1, block_size=BLOCK_BYTES, use_threads=False),
                csv.ParseOptions(newlines_in_values=True),
                # MIMIC-IV writes ___ over what it withholds.
                csv.ConvertOptions(
                    column_types=columns, include_columns=columns, null_values=["", "___"], strings_can_be_null=True
                ),
            ) as reader:
                yield from reader
        except (pa.ArrowInvalid, OSError) as error:
            raise DataError(f"{path} cannot be read: {error}") from error

    def frame(self, table: str, columns: Mapping[str, pa.DataType]) -> pd.DataFrame:
        """A small table, whole."""
        return pa.Table.from_batches(self.blocks(table, columns), pa.schema(columns)).to_pandas()
