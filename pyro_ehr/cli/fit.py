"""`pyro-ehr fit`."""

from argparse import Namespace

from pyro_ehr.cli.messages import say
from pyro_ehr.cli.models import Unfinished, train
from pyro_ehr.cli.outputs import require_writable
from pyro_ehr.cli.reading import announce, read
from pyro_ehr.errors import SettingError
from pyro_ehr.inference import Posterior
from pyro_ehr.inference.distributed import is_writer


def run(args: Namespace) -> None:
    if is_writer():
        require_writable(args.out, args)
        if args.out.exists() and not args.overwrite:
            raise SettingError(f"{args.out} exists; pass --overwrite to replace it")
        if "checkpoints" in args and args.checkpoints.resolve().is_relative_to(args.out.resolve()):
            raise SettingError(f"--out {args.out} will be a file, so --checkpoints cannot lie there")
    cohort = read(args)
    if is_writer():
        announce(cohort)
    try:
        _save(train(cohort, args), args)
    except Unfinished as unfinished:
        _save(unfinished.posterior, args)
        raise


def _save(posterior: Posterior, args: Namespace) -> None:
    if is_writer():
        posterior.save(args.out)
        caveat = "" if posterior.schema.labelled else ". With no labels, it imputes and gives no risk"
        if posterior.horizon:
            caveat = (
                f". It gives the risk of {' or '.join(posterior.schema.onsets)} up to {posterior.horizon:g} h ahead"
            )
        say(f"Saved {posterior} to {args.out}{caveat}")
