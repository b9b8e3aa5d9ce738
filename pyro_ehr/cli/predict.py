"""`pyro-ehr predict`."""

from argparse import Namespace
from collections import Counter

from pyro_ehr.cli.messages import say
from pyro_ehr.cli.models import open_saved
from pyro_ehr.cli.outputs import require_suffix, require_writable
from pyro_ehr.cli.reading import announce, read_for
from pyro_ehr.datasets import write_meds_predictions
from pyro_ehr.errors import SettingError
from pyro_ehr.files import write_csv
from pyro_ehr.inference.distributed import is_writer


def run(args: Namespace) -> None:
    if not is_writer():
        return
    as_meds = require_suffix(args.out, (".csv", ".parquet") if args.source == "meds" else (".csv",)) == ".parquet"
    if as_meds and args.trajectory:
        raise SettingError("MEDS predictions hold one risk for each stay; write a --trajectory to a .csv file")
    require_writable(args.out, args)
    posterior = open_saved(args)
    cohort = read_for(posterior.schema, args)
    announce(cohort)
    risks = (posterior.trajectory if args.trajectory else posterior.predict)(
        cohort, args.interval, past_window="window" in args
    )
    cautions = Counter(part for text in risks["caution"].to_numpy() for part in text.split("; ") if part)
    for text, count in cautions.most_common():
        say(f"  stays with the caution that {text}: {count:,}")
    if as_meds:
        write_meds_predictions(risks, cohort, args.out, threshold=args.threshold)
    else:
        write_csv(risks.drop_vars(["hour"] if args.trajectory else []).to_dataframe().dropna(), args.out)
    say(f"Wrote {args.out}")
