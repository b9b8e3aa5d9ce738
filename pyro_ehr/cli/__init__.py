"""The `pyro-ehr` command. Each subcommand is the function `run` of the module of its name."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from pyro_ehr.cli.messages import complain, is_out_of_memory
from pyro_ehr.cli.parser import build_parser
from pyro_ehr.errors import PyroEHRError

FAILED, INTERRUPTED, PIPE_CLOSED = 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A feature's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            # Imported only now, so that --help needs no pandas and `describe` no torch.
            import_module(f"pyro_ehr.cli.{args.command}").run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except Exception as error:
        if is_out_of_memory(error):
            complain("error", "out of memory; use fewer stays, a shorter --window or a longer --step")
        elif isinstance(error, PyroEHRError | OSError):
            complain("error", error)
        else:
            raise
        return FAILED
    except KeyboardInterrupt:
        complain("error", "interrupted")
        return INTERRUPTED
    return 0
