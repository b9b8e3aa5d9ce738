"""`pyro-ehr impute`, which holds only a chunk of the result in memory at a time."""

import shutil
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from pyro_ehr.cli.messages import say
from pyro_ehr.cli.models import open_saved
from pyro_ehr.cli.netcdf import write_netcdf
from pyro_ehr.cli.outputs import require_suffix, require_writable
from pyro_ehr.cli.reading import announce, read_for
from pyro_ehr.data.time import step_index
from pyro_ehr.errors import SettingError
from pyro_ehr.files import atomic_path, write_csv
from pyro_ehr.inference.distributed import is_writer

NUMBERS_IN_A_CHUNK = 4_000_000


def run(args: Namespace) -> None:
    if not is_writer():
        return
    as_csv = require_suffix(args.out, (".nc", ".csv")) == ".csv"
    if as_csv and args.draws:
        raise SettingError("--draws needs a netCDF file; end --out in .nc")
    require_writable(args.out, args)
    posterior = open_saved(args)
    schema = posterior.schema
    cohort = read_for(schema, args)
    announce(cohort)
    # The units were judged on all stays, and a chunk may hold just the one with a typing error.
    cohort = replace(cohort, accepted=dict.fromkeys(cohort.inputs, ""))
    steps = int(step_index(cohort.lengths.max(), schema.step)) + 1
    size = max(1, NUMBERS_IN_A_CHUNK // (steps * len(schema.features) * (4 + args.draws)))
    chunks = (
        posterior.impute(cohort.select(cohort.stays[first : first + size]), args.draws, args.interval, args.seed)
        for first in range(0, len(cohort), size)
    )
    with atomic_path(args.out) as scratch:
        if as_csv:
            _write_csv(chunks, scratch)
        else:
            whole = {"stay": cohort.stays.to_numpy(), "time": schema.times(steps), "feature": np.array(schema.features)}
            write_netcdf(chunks, whole | ({"draw": np.arange(args.draws)} if args.draws else {}), scratch)
    say(f"Wrote {args.out}")


def _write_csv(chunks: Iterable[xr.Dataset], path: Path) -> None:
    part = path.with_suffix(".part")
    with path.open("wb") as whole:
        for chunk in chunks:
            write_csv(chunk.to_dataframe().dropna(), part)
            with part.open("rb") as rows:
                if whole.tell():
                    rows.readline()
                shutil.copyfileobj(rows, whole)
