"""`pyro-ehr evaluate`."""

from argparse import Namespace
from collections.abc import Collection
from itertools import count
from typing import Any

from pyro_ehr import evaluation
from pyro_ehr.cli.data_options import flag
from pyro_ehr.cli.messages import in_options, say
from pyro_ehr.cli.models import horizons, open_saved, train
from pyro_ehr.cli.outputs import REPORT_FILES, require_writable
from pyro_ehr.cli.parser import ALARM_OPTIONS, TRAINING_OPTIONS
from pyro_ehr.cli.reading import announce, read, read_for
from pyro_ehr.data import Cohort
from pyro_ehr.data.giveaways import require_no_giveaways
from pyro_ehr.data.time import to_hours
from pyro_ehr.errors import SettingError
from pyro_ehr.evaluation.alarms import checked_budget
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
    choices = {name: getattr(args, name) for name in ("threshold", "resamples", "seed", *ALARM_OPTIONS) if name in args}
    metrics = evaluation.report(results, args.out, **choices)
    if warning := metrics["early_warning"]:
        say(f"For {warning['event']} within {warning['horizon']:g} h, over all steps at risk:")
    for name, score in headline(metrics).items():
        say(f"{name}: {score:.3f}")
    for caution in metrics["cautions"]:
        say(in_options(caution))
    say(f"Wrote {' and '.join(str(args.out / name) for name in REPORT_FILES)}")


def headline(metrics: dict[str, Any]) -> dict[str, float]:
    """The report's main scores, as far as it has them."""
    risk, imputation = metrics["risk"] or metrics["early_warning"], metrics["imputation"]
    scores = {name: risk[name]["estimate"] for name in ("auroc", "auprc", "brier") if risk}
    if alarms := risk and risk.get("alarms"):
        scores["alarm_threshold"] = alarms["threshold"]
        scores |= {f"alarm_{name}": alarms[name]["estimate"] for name in ("sensitivity", "precision")}
        scores["false_alarms_per_day"] = alarms["false_alarms_per_day"]["estimate"]
    scores |= {f"imputation_{name}": imputation[name] for name in ("mae", "adjusted_coverage_90") if imputation}
    return {name: score for name, score in scores.items() if score is not None}


def _assessed(args: Namespace) -> Results:
    posterior = open_saved(args)
    kinds = posterior.schema.onsets
    _check_alarm_options(args, kinds)
    cohort = read_for(posterior.schema, args)
    announce(cohort)
    return posterior.assess(cohort, _shown(cohort, args), seed=args.seed, horizon=horizons(args, kinds))


def _cross_validated(args: Namespace) -> Results:
    cohort, folds = read(args), count(1)
    if is_writer():
        announce(cohort)
    _check_alarm_options(args, cohort.kinds)
    # A flag may be too faint to show in every fold.
    require_no_giveaways(cohort)

    def train_fold(part: Cohort) -> Posterior:
        fold = next(folds)
        if is_writer():
            say(f"Fold {fold} of {args.folds}")
        own = {"checkpoints": args.checkpoints / f"fold-{fold}"} if "checkpoints" in args else {}
        return train(part, args, **own)

    return cross_validate(
        train_fold, cohort, args.folds, args.seed, _shown(cohort, args), horizon=horizons(args, cohort.kinds)
    )


def _check_alarm_options(args: Namespace, kinds: Collection[str]) -> None:
    """The report would refuse them only after all the training."""
    if not kinds and (given := [flag(name) for name in ALARM_OPTIONS if name in args]):
        raise SettingError(f"{given[0]} is for events in time; see --onset and --timed")
    if "event" in args and args.event not in kinds:
        raise SettingError(f"--event {args.event} must be one of {', '.join(kinds)}")
    if "silence" in args:
        to_hours(args.silence, "silence", allow_zero=True)
    if "false_alarms_per_day" in args:
        checked_budget(args.false_alarms_per_day)


def _shown(cohort: Cohort, args: Namespace) -> list[Any]:
    """Ids are typed as text, and a cohort's may be numbers."""
    by_text = dict(zip(cohort.stays.astype(str), cohort.stays, strict=True))
    return [by_text.get(text, text) for text in dict.fromkeys(args.show_stays)]
