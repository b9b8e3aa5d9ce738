"""What the name of a column or feature says about it."""

import re
import unicodedata

from pyro_ehr.datasets.tables.text import words

# Clinical terms that contain an outcome's word.
_ORDINARY = re.compile(
    r"dead ?space|survivin(?!g)|(cell|programmed) ?death|time ?to ?(peak|positivity)|pre ?icu ?los( ?days)?"
    r"|los pre icu|(?<!hos)pre ?admi|(care|where|score|[st]ure)admi"
    r"|(wound|vaginal|nasal|urethral|nipple|ear|eye|purulent|epileptiform|periodic) ?discharges?"
)
# Long enough to be no part of another word, so they are sought however the words are joined.
_OUTCOME_STEM = re.compile(
    r"outcome|death|deceased|mortalit|mortalid|surviv|discharg|disch(time|date|loc|stat|disp)|disposition|readmi"
    r"|(length|duration)of(icu|hospital|hosp)?stay|lengthofhospitali|stay(length|duration)|expired?(flag|ind$|yn$)"
    r"|followup|vitalstatus|(icu|hospital|hosp|vent|ventilator)(free)?days|passedaway|censor"
    r"|(?<!stu)(?<!bo)died|exitus|verstorben|sterbe|entlass|overleden|ontslag|fallecid"
)
_SETTING = r"(?:actual|total|is|has|was|in|at|patient|pt|icu|hospital|hosp|unit|ward)"
_QUALIFIER = rf"(?:{_SETTING}|flag|status|date|time|days?|hours?|d|h|\d+)"
# Parts of other words, as in 'losartan', so they must be a whole word, give or take those that say where and when.
_OUTCOME_WORD = re.compile(
    rf"\b{_SETTING}*(los|dead|alive|dod|mort|dispo|disch|out ?time|futime|fatal|deces|decede|muerte|obito|tod)"
    rf"{_QUALIFIER}*\b|labels?\b|\b(time|days|hours) (to|until) \w+"
)
# 'Expired CO2' and 'Target temperature' are measurements.
_OUTCOME_ALONE = re.compile(rf"y|target|event|status|end(time|date)?|{_QUALIFIER}*expired?{_QUALIFIER}*")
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


def is_outcome(name: str) -> bool:
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    spaced = _ORDINARY.sub("other", words(unaccented))
    parts = spaced.split()
    # A stem may span words, as 'length of stay' does, but not from the middle of one, as in 'failure admission'.
    stem = any(_OUTCOME_STEM.search(word) or _OUTCOME_STEM.match("".join(parts[at:])) for at, word in enumerate(parts))
    return stem or bool(_OUTCOME_WORD.search(spaced) or _OUTCOME_ALONE.fullmatch("".join(parts)))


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
