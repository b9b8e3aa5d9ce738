"""Writing files so that a crash or a full disk leaves the earlier file whole."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_SCRATCH = ".partial-"
# What a spreadsheet would run as a formula. A signed number is only a number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path to write; it replaces `path` only if the block ends without an error, which names `path`."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=target.parent, prefix=_SCRATCH) as folder:
            scratch = Path(folder) / target.name
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
    except OSError as error:
        # A failed write names no file, and a failed open the scratch one.
        if error.errno and (error.filename is None or _SCRATCH in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise


def write_csv(frame: pd.DataFrame, path: PathLike) -> None:
    """Write the columns, and any named index, atomically. Text that looks like a formula gets a leading apostrophe."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    safe = (frame.reset_index(named) if named else frame).rename(columns=_as_text)
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind not in "biufcmM":
            safe.isetitem(position, safe.iloc[:, position].astype("category").map(_as_text, na_action="ignore"))
    with atomic_path(path) as scratch:
        # With this line end, a cell that holds either half of it is quoted, and so cannot start a new row.
        safe.to_csv(scratch, index=False, lineterminator="\r\n")


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
