"""Cells and names as people type them."""

import unicodedata
from collections.abc import Iterable, Sequence
from datetime import timedelta

MISSING = frozenset(
    {"", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "?", "___", "\\n", "<na>"}
    | {"na", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "(null)", "none", "missing", "unknown"}
)
_YES = ("yes", "y", "true", "positive", "ja", "oui", "si", "sí", "sì", "sim")
_NO = ("no", "n", "false", "negative", "nein", "nee", "nej", "non", "não")
YES_NO = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)
# Among measurements and covariates, F is more often a sex.
FLAGS = YES_NO | {"t": 1.0, "f": 0.0}

_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"))


def clean(text: str) -> str:
    """Drop stray spaces and compose accents. Letters and digits stay as they are."""
    if text.startswith(' "') and text.endswith('"'):  # A space after the separator hides quotes from the parser.
        text = text[2:-1]
    return " ".join(unicodedata.normalize("NFC", text.translate(_INVISIBLE)).split())


def key(name: str) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", clean(name)).casefold().rstrip(".")


def match(name: str, names: Iterable[str]) -> str | None:
    """The entry of `names` that is spelled as `name`, or else differs from it only in case and spaces."""
    similar = [other for other in names if key(other) == key(name)]
    return next((other for other in similar if clean(other) == clean(name)), similar[0] if similar else None)


def commonest_spellings(texts: Sequence[str], counts: Iterable[int]) -> list[str]:
    """Each text as it is most often spelled, so that 'Male' and 'male' become one."""
    spellings: dict[str, str] = {}
    for _, _, text in sorted((-count, text != key(text), text) for count, text in zip(counts, texts, strict=True)):
        spellings.setdefault(key(text), text)
    return [spellings[key(text)] for text in texts]


def quoted(names: Sequence[str], most: int = 20) -> str:
    """The first few names, for a message."""
    return ", ".join(repr(name[:60]) for name in names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def cell_text(cell: object) -> str:
    """A typed cell as a CSV file would hold it."""
    if cell is None:
        return ""
    if isinstance(cell, timedelta):
        return f"{cell.total_seconds():f}s"
    if isinstance(cell, float):
        # Past 2 ** 53 a float has lost digits, which the exponent should go on showing.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else str(float(cell))
    return str(cell)
