"""Time `datasets.read_table` against a bare `pandas.read_csv` on long CSV files of simulated measurements."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from pyro_ehr import datasets

ROWS_PER_STAY, FEATURES, HOURS = 250, 40, 48


def tables(rows: int) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Each case's name, its table, and the arguments that read it."""
    rng = np.random.default_rng(0)
    stay = np.arange(rows) // ROWS_PER_STAY
    minutes = np.sort(stay * HOURS * 60 + rng.integers(0, HOURS * 60, rows)) % (HOURS * 60)
    clean = pd.DataFrame(
        {
            "stay": stay + 100_000,
            "time": (minutes / 60).round(3),
            "feature": pd.Categorical.from_codes(rng.integers(0, FEATURES, rows), [f"lab{n}" for n in range(FEATURES)]),
            "value": rng.lognormal(3, 1, rows).round(2),
            "label": (stay % 7 == 0).astype(int),
        }
    )
    yield "hours, sorted", clean, {}
    yield "hours, shuffled", clean.sample(frac=1, random_state=0), {}

    admitted = np.datetime64("2020-01-01", "s") + rng.integers(0, 365 * 1440, stay[-1] + 1)[stay] * 60
    codes, values = pd.factorize(clean["value"])
    dirty = np.where(rng.random(rows) < 0.01, len(values) + rng.integers(0, 2, rows), codes)
    spelled = pd.Categorical.from_codes(dirty, [*map(str, values), "<0.01", "haemolysed"])
    dated = clean.assign(time=admitted + minutes * 60, admitted=admitted, value=spelled)
    yield "timestamps, 1% text values", dated, {"start": "admitted"}


def seconds(read: Callable[[], object]) -> float:
    start = time.perf_counter()
    read()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print(f"{options.rows:,} rows, median of {options.repeats}; pandas {pd.__version__}, pyarrow {pa.__version__}")
    with TemporaryDirectory() as folder:
        path = Path(folder) / "events.csv"
        for name, table, arguments in tables(options.rows):
            unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
            pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), path, unquoted)
            readers = partial(pd.read_csv, path), partial(datasets.read_table, path, window=HOURS, **arguments)
            runs = [[seconds(read) for read in readers] for _ in range(options.repeats)]
            bare, ours = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:28} read_csv {bare:.2f} s   read_table {ours:.2f} s   {ours / bare:.2f}x")


if __name__ == "__main__":
    main()
