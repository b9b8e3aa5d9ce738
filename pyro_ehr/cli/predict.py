"""`pyro-ehr predict`."""

from argparse import Namespace
from collections import Counter

import pandas as pd
import xarray as xr

from pyro_ehr.cli.messages import say
from pyro_ehr.cli.models import horizons, open_saved
from pyro_ehr.cli.outputs import require_suffix, require_writable
from pyro_ehr.cli.reading import announce, read_for
from pyro_ehr.data import Cohort
from pyro_ehr.datasets import write_meds_predictions
from pyro_ehr.errors import SettingError
from pyro_ehr.files import write_csv
from pyro_ehr.inference import Posterior
from pyro_ehr.inference.distributed import is_writer


def run(args: Namespace) -> None:
    if not is_writer():
        return
    as_meds = require_suffix(args.out, (".csv", ".parquet") if args.source == "meds" else (".csv",)) == ".parquet"
    if as_meds and args.trajectory:
        raise SettingError("MEDS predictions hold one risk for each stay; write a --trajectory to a .csv file")
    if args.at is not None and "horizon" in args:
        raise SettingError("--at gives every horizon, so it does not go with --horizon")
    require_writable(args.out, args)
    posterior = open_saved(args)
    if as_meds and posterior.horizon:
        raise SettingError("MEDS predictions hold one risk for each label; write events in time to a .csv file")
    cohort = read_for(posterior.schema, args)
    announce(cohort)
    risks = _risks(posterior, cohort, args)
    cautions = Counter(part for text in risks["caution"].to_numpy() for part in text.split("; ") if part)
    for text, count in cautions.most_common():
        say(f"  stays with the caution that {text}: {count:,}")
    if as_meds:
        write_meds_predictions(risks, cohort, args.out, threshold=args.threshold)
    else:
        write_csv(_rows(risks), args.out)
    say(f"Wrote {args.out}")


def _risks(posterior: Posterior, cohort: Cohort, args: Namespace) -> xr.Dataset:
    if args.at is not None:
        return posterior.incidence(cohort, None if args.at == "end" else args.at, args.interval).rename(ahead="horizon")
    method = posterior.trajectory if args.trajectory else posterior.predict
    return method(cohort, args.interval, past_window="window" in args, horizon=horizons(args, posterior.schema.onsets))


def _rows(risks: xr.Dataset) -> pd.DataFrame:
    """A stay that has no risk keeps its rows, whose caution says why. A trajectory has only the steps at risk."""
    keys = [name for name in ("stay", "time", "event", "horizon") if name in risks.coords]
    risks = risks.expand_dims([name for name in keys if name not in risks.dims])
    return risks.drop_vars("hour").to_dataframe(keys).dropna() if "time" in keys else risks.to_dataframe(keys)
