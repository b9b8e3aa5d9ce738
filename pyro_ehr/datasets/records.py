"""The PhysioNet challenges' layout: one small text file for each stay, in a folder or an archive."""

import lzma
import re
import tarfile
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from pyro_ehr.errors import DataError, SettingError

ARCHIVES = (".tar.gz", ".tgz", ".tar.xz", ".tar", ".zip")


def set_letters(sets: str, known: str) -> str:
    """Check a choice of sets such as "ab", and return it in lower case."""
    letters = "".join(sets).lower()
    if not letters or set(letters) - set(known) or len(set(letters)) < len(letters):
        raise SettingError(f"sets={sets!r} must be some of the letters {', '.join(known)}, such as 'a' or 'ab'")
    return letters


def read_records(folder: Path, names: Sequence[str], pattern: str) -> dict[str, bytes]:
    """The files that match `pattern` in each named folder or archive, sorted by file name."""
    records: dict[str, bytes] = {}
    for source in [_find(folder, name) for name in names]:
        before = len(records)
        try:
            for file, content in _members(source, re.compile(pattern)):
                if file in records:
                    raise DataError(f"{source}: the record {file} appears more than once")
                records[file] = content
        except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"{source} is cut off or damaged: {str(error).splitlines()[0]}") from error
        if len(records) == before:
            raise DataError(f"{source} holds no records")
    return dict(sorted(records.items()))


def parse_records(records: Mapping[str, bytes], columns: Mapping[str, pa.DataType], delimiter: str) -> pd.DataFrame:
    """Every file's rows in one table, with the file's position in the column `record`."""
    header = delimiter.join(columns).encode()
    bodies, counts = [], []
    for file, content in records.items():
        first, *lines = list(filter(None, content.removeprefix(BOM_UTF8).splitlines())) or [b""]
        if first != header:
            found = first[:80].decode(errors="replace")
            raise DataError(f"{file} must begin with the line {header.decode()!r} in UTF-8, not {found!r}")
        bodies.append(b"\n".join(lines))
        counts.append(len(lines))

    def parse(*parts: bytes) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(b"\n".join([header, *parts, b""])),
            csv.ReadOptions(use_threads=False),
            csv.ParseOptions(delimiter=delimiter, quote_char=False),
            csv.ConvertOptions(column_types=columns, null_values=["", "NaN"]),
        )

    # One call for all files is many times faster than one for each, which is kept for naming the broken file.
    try:
        table = parse(*bodies)
    except pa.ArrowInvalid:
        for file, body in zip(records, bodies, strict=True):
            try:
                parse(body)
            except pa.ArrowInvalid as error:
                raise DataError(f"{file}: {error}") from error
        raise
    rows = table.to_pandas()
    rows["record"] = np.repeat(np.arange(len(counts)), counts)
    return rows


def _find(folder: Path, name: str) -> Path:
    # The publisher keeps the 2019 sets one level down, in training/.
    for path in (parent / f"{name}{ending}" for parent in (folder, folder / "training") for ending in ("", *ARCHIVES)):
        if path.exists():
            return path
    raise DataError(f"{folder} holds neither the folder {name} nor an archive of that name ({', '.join(ARCHIVES)})")


def _members(source: Path, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    if source.is_dir():
        yield from ((path.name, path.read_bytes()) for path in source.rglob("*") if pattern.fullmatch(path.name))
    elif source.suffix == ".zip":
        with zipfile.ZipFile(source) as zipped:
            for member in zipped.namelist():
                if pattern.fullmatch(name := member.rpartition("/")[2]):
                    yield name, zipped.read(member)
    else:
        with tarfile.open(source) as tar:
            for entry in tar:
                if pattern.fullmatch(name := entry.name.rpartition("/")[2]) and (file := tar.extractfile(entry)):
                    yield name, file.read()
            # tarfile stops short of the compressed stream's checksum, and takes a damaged header for the end.
            if tar.fileobj is not None:
                tar.fileobj.read(-1)
