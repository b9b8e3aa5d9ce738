"""`pyro-ehr demo`."""

from argparse import Namespace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pyro_ehr import datasets, evaluation
from pyro_ehr.cli.evaluate import headline
from pyro_ehr.cli.messages import say
from pyro_ehr.cli.models import train
from pyro_ehr.cli.outputs import REPORT_FILES, require_writable
from pyro_ehr.cli.parser import MODEL_NAMES
from pyro_ehr.data import Cohort
from pyro_ehr.files import atomic_path, write_csv
from pyro_ehr.inference import Posterior
from pyro_ehr.inference.distributed import is_writer

SCORES, PLOT, CHECKS = "scores.csv", "stay.png", "checks.nc"


def run(args: Namespace) -> None:
    files = [args.out / SCORES]
    files += [args.out / model / name for model in MODEL_NAMES for name in (PLOT, CHECKS, *REPORT_FILES)]
    training, test = datasets.simulate(args.stays, args.hours, args.seed, timed=args.timed).split(1 / 3, args.seed)
    # No stay is followed for a horizon that is as long as the records.
    args.horizon = [args.hours // 2]
    if is_writer():
        for path in files:
            require_writable(path, args)
        say(f"Training {' and '.join(MODEL_NAMES)} on {len(training):,} simulated stays; {len(test):,} are held out")
    posteriors = {model: train(training, args, model=model) for model in MODEL_NAMES}
    if not is_writer():
        return
    scores = {model: _report(posterior, test, args.out / model, args.seed) for model, posterior in posteriors.items()}
    if test.truth is not None and "risk" in test.truth:
        best = evaluation.risk_scores(test.truth["risk"].to_series(), test, resamples=0)["estimate"]
        scores["true risk"] = best[["auroc", "auprc", "brier"]].to_dict()
    table = pd.DataFrame.from_dict(scores, orient="index").rename_axis("model")
    write_csv(table, args.out / SCORES)
    print(f"\n{table.reset_index().to_string(index=False, float_format='{:.3f}'.format, na_rep='')}\n")
    for path in files:
        say(f"Wrote {path}")


def _report(posterior: Posterior, test: Cohort, folder: Path, seed: int) -> dict[str, float]:
    if test.kinds:
        risks = posterior.trajectory(test)["risk"].sel(event=test.kinds[0]).max("time")
    else:
        risks = posterior.predict(test)["risk"]
    stay = risks.to_series().idxmax()
    results = posterior.assess(test, examples=[stay], seed=seed)
    if results.examples is not None:
        figure = Figure()
        evaluation.plot_stay(
            results.examples,
            stay,
            trajectory=results.trajectory,
            checks=results.checks,
            features=["HR", "MAP", "Lactate"],
            cohort=test,
            figure=figure,
        )
        with atomic_path(folder / PLOT) as scratch:
            figure.savefig(scratch, dpi=120)
    with atomic_path(folder / CHECKS) as scratch:
        scratch.write_bytes(results.checks.to_netcdf(engine="h5netcdf"))
    return headline(evaluation.report(results, folder, seed=seed))
