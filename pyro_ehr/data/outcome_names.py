"""Whether an input's name says that it is an outcome."""

import re
import unicodedata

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


def words(name: str) -> str:
    """The lower-case words of a name: 'ICU_DischargeTime2' gives 'icu discharge time 2'."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def is_outcome(name: str) -> bool:
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    spaced = _ORDINARY.sub("other", words(unaccented))
    parts = spaced.split()
    # A stem may span words, as 'length of stay' does, but not from the middle of one, as in 'failure admission'.
    stem = any(_OUTCOME_STEM.search(word) or _OUTCOME_STEM.match("".join(parts[at:])) for at, word in enumerate(parts))
    return stem or bool(_OUTCOME_WORD.search(spaced) or _OUTCOME_ALONE.fullmatch("".join(parts)))


def names_event(name: str, kind: str) -> bool:
    """Whether `name` has the words of a kind of event, as 'SepsisLabel' and 'onset_of_sepsis' have 'sepsis'."""
    return name.casefold() == kind.casefold() or bool(words(kind) and f" {words(kind)} " in f" {words(name)} ")
