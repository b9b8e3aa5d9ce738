"""The commands and their options. Only the standard library is imported, so that --help is quick."""

import shlex
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pyro_ehr import __version__
from pyro_ehr.cli.data_options import add_data_options
from pyro_ehr.cli.messages import complain

MODEL_NAMES = ("vrnn", "mgp-ms")
DEFAULT_MODEL = "mgp-ms"
# Absent from the parsed arguments unless they were given.
TRAINING_OPTIONS = ("model", "preset", "step", "epochs", "batch_size", "validation", "checkpoints")
ALARM_OPTIONS = ("event", "false_alarms_per_day", "silence")
BAD_USAGE = 2


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message} (see {self.prog} --help)")
        raise SystemExit(BAD_USAGE)

    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        """A line of an @file is written as in the shell."""
        try:
            return shlex.split(arg_line, comments=True)
        except ValueError as error:
            self.error(f"{error} in the line {arg_line!r}")


def build_parser() -> ArgumentParser:
    parser = Parser(
        prog="pyro-ehr",
        description="Risks and imputations, with their uncertainty, from irregular hospital time series.",
        epilog="@FILE reads more arguments from FILE. This is research software, not a medical device.",
        fromfile_prefix_chars="@",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pyro-ehr {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for synopsis, add_options, summary in [
        ("demo", _demo, "train both models on simulated stays and report on them"),
        ("describe DATA", add_data_options, "show what is read, what is left out, and any leak of the label"),
        ("fit DATA --out MODEL", _fit, "train a model and save it"),
        ("predict MODEL DATA --out FILE", _predict, "write each stay's risk"),
        ("impute MODEL DATA --out FILE", _impute, "fill in each feature at each step"),
        ("evaluate (MODEL DATA | DATA --folds N)", _evaluate, "report on a saved model, or on cross-validation"),
    ]:
        # argparse's own usage line puts DATA last, where an option that takes a list would swallow it.
        name, usage = synopsis.split()[0], f"{parser.prog} {synopsis} [options]"
        add_options(commands.add_parser(name, usage=usage, help=summary, description=summary, allow_abbrev=False))
    return parser


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default="demo-output", metavar="DIR", help="(default: %(default)s)")
    parser.add_argument("--stays", type=_whole(40), default=900, metavar="N", help="from 40 (default: %(default)s)")
    parser.add_argument("--hours", type=_whole(6), default=24, metavar="N", help="from 6 (default: %(default)s)")
    parser.add_argument("--timed", action="store_true", help="simulate events in time, and warn of them")
    _add_epochs(parser)
    _add_seed(parser)
    _add_device(parser)


def _fit(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the file to save the model in")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    _add_training(parser, "training")
    add_data_options(parser)


def _predict(parser: ArgumentParser) -> None:
    _add_saved_model(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv, or for MEDS data a .parquet")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--trajectory", action="store_true", help="give the risk at every step, from what came before")
    when.add_argument(
        "--at",
        metavar="HOUR",
        help="give each event's cumulative incidence from this hour on, or from each record's 'end'",
    )
    _add_interval(parser)
    parser.add_argument(
        "--threshold",
        type=_fraction,
        default=0.5,
        metavar="RISK",
        help="at which a MEDS prediction is true (default: %(default)s)",
    )
    _add_device(parser)
    add_data_options(parser)


def _impute(parser: ArgumentParser) -> None:
    _add_saved_model(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .nc (netCDF) or a .csv")
    parser.add_argument(
        "--draws", type=_whole(0, 100_000), default=0, metavar="N", help="joint draws to add to a netCDF file"
    )
    _add_interval(parser)
    _add_seed(parser)
    _add_device(parser)
    add_data_options(parser)


def _evaluate(parser: ArgumentParser) -> None:
    _add_saved_model(parser, nargs="?")
    parser.add_argument("--out", type=Path, default="report", metavar="DIR", help="(default: %(default)s)")
    parser.add_argument("--folds", type=_whole(2), metavar="N", help="cross-validate, in the place of a MODEL")
    parser.add_argument(
        "--show-stays", nargs="+", default=[], metavar="ID", help="put these stays' records in the page"
    )
    level = parser.add_mutually_exclusive_group()
    level.add_argument(
        "--threshold",
        type=_fraction,
        metavar="RISK",
        help="at which a stay is flagged (default: 0.2), or an alarm sounds",
    )
    level.add_argument(
        "--false-alarms-per-day",
        type=float,
        default=SUPPRESS,
        metavar="N",
        help="for events in time: choose the threshold that keeps within this, for each patient (default: 0.5)",
    )
    parser.add_argument(
        "--resamples", type=_whole(0), default=1000, metavar="N", help="of the bootstrap (default: %(default)s)"
    )
    alarms = parser.add_argument_group("alarms, for events in time", argument_default=SUPPRESS)
    alarms.add_argument("--event", metavar="NAME", help="the kind that they warn of (default: the first)")
    alarms.add_argument("--silence", metavar="DURATION", help="after an alarm, before the next can sound (default: 4h)")
    _add_training(parser, "training, with --folds")
    add_data_options(parser)


def _add_saved_model(parser: ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument("saved", nargs=nargs, metavar="MODEL", help="a file from `pyro-ehr fit`")
    parser.add_argument("--ignore-unknown", action="store_true", help="leave out names that the model does not know")


def _add_training(parser: ArgumentParser, title: str) -> None:
    _add_seed(parser)
    _add_device(parser)
    _add_epochs(parser)
    group = parser.add_argument_group(title, argument_default=SUPPRESS)
    group.add_argument("--model", choices=MODEL_NAMES, help=f"(default: {DEFAULT_MODEL})")
    group.add_argument("--preset", metavar="NAME", help="'default', or 'paper' for the paper's settings")
    group.add_argument("--step", metavar="DURATION", help="of the time grid, such as 2h (default: to suit the data)")
    group.add_argument("--batch-size", type=_whole(1), metavar="N", help="stays in a batch")
    group.add_argument("--validation", type=float, metavar="SHARE", help="of the stays to hold out; 0 for none")
    group.add_argument("--checkpoints", type=Path, metavar="DIR", help="save after each epoch, and resume from there")


def _add_epochs(parser: ArgumentParser) -> None:
    parser.add_argument("--epochs", type=_whole(1), default=SUPPRESS, metavar="N", help="(default: the model's plan)")


def _add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=_whole(0, 2**63 - 1), default=0, metavar="N", help="(default: %(default)s)")


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")


def _add_interval(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--interval", type=_fraction, default=0.9, metavar="SHARE", help="between low and high (default: %(default)s)"
    )


def _whole(least: int, most: int = 10**9) -> Callable[[str], int]:
    # argparse names the function when it refuses a value.
    def count(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"{text} must lie between {least} and {most:,}")
        return int(text)

    return count


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} must be a number between 0 and 1")
