"""The library's messages as single lines that name options where they named Python arguments."""

import ast
import errno
import re
import shlex
import sys

from pyro_ehr.cli.data_options import OPTIONS, flag
from pyro_ehr.errors import PyroEHRError

# Advice that has no option of the same name.
_PHRASES = {
    "day_first=True or False": "--day-first or --no-day-first",
    "label=None": "--no-labels",
    "`cohort.with_labels(None)`": "--no-labels",
    "`with_onsets` or `timed=True`": "--onset or --timed",
    "`Cohort.with_onsets`": "--onset and --timed",
    "timed=True": "--timed",
    "`from_cohort(horizon=)`": "--horizon",
    "`trajectory`": "predict --trajectory",
    "Choose one on other stays with `alarm_threshold`": "Choose one by evaluating other stays",
    "`cohort.until`": "a shorter --window",
    "`step`": "--step",
    "`landmark`": "a landmark task",
    "kernel='ou' or 'matern52'": "--preset default",
    "readout='step'": "--preset default",
    "pass `rebuild=` to `load`": "it opens only in Python, with load(path, rebuild=...)",
    "define or import it before `load`": "it opens only in Python, once that class is imported",
    "max_gb=": "",
    "ask for fewer draws, take stays in parts with `cohort.select`, or use `pyro-ehr impute`": "ask for fewer --draws",
    "lower `draws` or `hold_out`, name some `features`, or check a part with `cohort.select`": "use fewer stays",
    "write cohort.select(cohort.labels.notna()) and the rest apart": "pass --no-labels",
    "the fraction to split off": "--validation",
}
# torch, the C++ library and the loader each report this as an error of another kind.
_NO_MEMORY = re.compile(
    r"(?i)out of memory|(?:can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|failed to map segment"
)
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST, _ENTRY = rf"\[(?:(?:{_TEXT}),? ?)*\]", rf"(?:{_TEXT}): (?:{_TEXT}|\d+|None)"
_LITERAL = rf"{_TEXT}|{_LIST}|\{{{_ENTRY}(?:, {_ENTRY})*\}}|\d+"
_METHOD = re.compile(rf"`cohort\.(drop|accept)\(({_LIST})\)`")
_NAMES = "|".join([*OPTIONS, "step", "device", "at", "event", "silence", "threshold", "false_alarms_per_day"])
# Quoted text is the user's own and stays as it is. So does a path such as data/split=train/.
_ARGUMENT = re.compile(rf"(?<!\w)(?:{_TEXT})(?!\w)|(?<![\w/-])({_NAMES})=({_LITERAL})?(?![\w/]|\.\w)")


def in_options(text: str) -> str:
    """Turn `time=['Day', 'Clock time']` into `--time Day 'Clock time'`."""
    for phrase, replacement in _PHRASES.items():
        text = text.replace(phrase, replacement)
    text = _METHOD.sub(lambda found: _as_option(*found.groups()), text)
    return _ARGUMENT.sub(lambda found: _as_option(*found.groups()) if found[1] else found[0], text)


def _as_option(name: str, literal: str | None) -> str:
    value = ast.literal_eval(literal or "[]")
    if isinstance(value, dict):
        value = [f"{left}={'none' if right is None else right}" for left, right in value.items()]
    words = [shlex.quote(str(word)) for word in (value if isinstance(value, list) else [value])]
    # argparse would take a bare -inf for an option.
    dashed = [f"{flag(name)}={word}" for word in words if word.startswith("-")]
    plain = [word for word in words if not word.startswith("-")]
    return " ".join([flag(name), *plain, *dashed] if plain or not dashed else dashed)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a failure to get memory on any device."""
    if error is None:
        return False
    # Our own messages quote the user's text.
    foreign = not isinstance(error, PyroEHRError) and not getattr(error, "filename", None)
    says_so = foreign and _NO_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError) or says_so or is_out_of_memory(error.__cause__)


def one_line(text: str) -> str:
    """A name from a file must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.splitlines()))


def say(text: str) -> None:
    print(one_line(text), flush=True)


def complain(kind: str, problem: object) -> None:
    if isinstance(problem, OSError) and problem.strerror:
        # Files are written through `atomic_path`, which names them.
        place = problem.filename or ("standard output" if problem.errno == errno.ENOSPC else None)
        problem = f"{place}: {problem.strerror}" if place else problem.strerror
    print(one_line(f"pyro-ehr: {kind}: {in_options(str(problem))}"), file=sys.stderr)
