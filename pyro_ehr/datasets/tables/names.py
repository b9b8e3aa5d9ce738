"""What the name of a column or feature says about it."""

import re

from pyro_ehr.data.outcome_names import words

_DEATH = re.compile(r"(patient )?(expired|died|dead|deceased|death)( expired| in hospital)?")
_IDENTIFIER = re.compile(r"\b(id|mrn)$|^(unnamed \d+|index|index level \d+|row|row number)$")
_PATIENT = re.compile(r"(patient|person|subject|pat|pt)(id|nr|no|number|key)|patient|subject|mrn|uniquepid")
# 'min time' is a minimum, and pandas calls a joined table's column 'time_y'.
_TIME_UNITS = {
    "s": r"seconds|secs?|(?<= )s$",
    "min": r"minutes?|mins|min$",
    "h": r"hours?|hrs?|(?<= )h$",
    "d": r"(?<!of )day|days|(?<= )d$",
    "w": r"weeks?",
    "mo": r"months?",
    "y": r"years?|yrs?",
}


def is_death(level: str) -> bool:
    """Whether a category is how a stay ended."""
    return bool(_DEATH.fullmatch(words(level)))


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(words(name)))


def is_patient(name: str) -> bool:
    return bool(_PATIENT.fullmatch(words(name).replace(" ", "")))


def time_unit_in(name: str) -> str | None:
    """The unit of 'minutes_in' or 'LOS (d)', if the name states exactly one."""
    units = [unit for unit, said in _TIME_UNITS.items() if re.search(rf"\b({said})\b", words(name))]
    return units[0] if len(units) == 1 else None
