"""`pyro-ehr evaluate`."""

from argparse import Namespace
from itertools import count
from typing import Any

from pyro_ehr import evaluation
from pyro_ehr.cli.data_options import flag
from pyro_ehr.cli.messages import in_options, say
from pyro_ehr.cli.models import open_saved, train
from pyro_ehr.cli.outputs import REPORT_FILES, require_writable
from pyro_ehr.cli.parser import TRAINING_OPTIONS
from pyro_ehr.cli.reading import announce, read, read_for
from pyro_ehr.data import Cohort
from pyro_ehr.data.giveaways import require_no_giveaways
from pyro_ehr.errors import SettingError
from pyro_ehr.inference import Posterior, Results, cross_validate
from pyro_ehr.inference.distributed import is_writer


def run(args: Namespace) -> None:
    if (args.saved is None) == (args.folds is None):
        raise SettingError("give either MODEL DATA, or DATA and --folds")
    if args.saved is not None and (unused := [flag(name) for name in TRAINING_OPTIONS if name in args]):
        raise SettingError(f"a saved model is not trained again, so {unused[0]} goes only with --folds")
    if not is_writer():
        if args.folds:
            _cross_validated(args)
        return
    for name in REPORT_FILES:
        require_writable(args.out / name, args)
    results = _cross_validated(args) if args.folds else _assessed(args)
    metrics = evaluation.report(results, args.out, threshold=args.threshold, resamples=args.resamples, seed=args.seed)
    for name, score in headline(metrics).items():
        say(f"{name}: {score:.3f}")
    for caution in metrics["cautions"]:
        say(in_options(caution))
    say(f"Wrote {' and '.join(str(args.out / name) for name in REPORT_FILES)}")


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The report's main scores, as far as it has them."""
    risk, imputation = metrics["risk"], metrics["imputation"]
    scores = {name: risk[name]["estimate"] for name in ("auroc", "auprc", "brier") if risk}
    scores |= {f"imputation_{name}": imputation[name] for name in ("mae", "adjusted_coverage_90") if imputation}
    return {name: score for name, score in scores.items() if score is not None}


def _assessed(args: Namespace) -> Results:
    posterior = open_saved(args)
    cohort = read_for(posterior.schema, args)
    announce(cohort)
    return posterior.assess(cohort, _shown(cohort, args), seed=args.seed)


def _cross_validated(args: Namespace) -> Results:
    cohort, folds = read(args), count(1)
    if is_writer():
        announce(cohort)
    # A flag may be too faint to show in every fold.
    require_no_giveaways(cohort)

    def train_fold(part: Cohort) -> Posterior:
        fold = next(folds)
        if is_writer():
            say(f"Fold {fold} of {args.folds}")
        own = {"checkpoints": args.checkpoints / f"fold-{fold}"} if "checkpoints" in args else {}
        return train(part, args, **own)

    return cross_validate(train_fold, cohort, args.folds, args.seed, _shown(cohort, args))


def _shown(cohort: Cohort, args: Namespace) -> list[Any]:
    """Ids are typed as text, and a cohort's may be numbers."""
    by_text = dict(zip(cohort.stays.astype(str), cohort.stays, strict=True))
    return [by_text.get(text, text) for text in dict.fromkeys(args.show_stays)]
