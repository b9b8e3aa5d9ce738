"""Whether two spellings name one unit."""

import re
import unicodedata

# In order, on lower-case text without spaces.
_RESPELLINGS = (
    (r"[°º\[\](){}]|\.(?!\d)|deg(ree)?s?", ""),
    (r"μ|micro|mc(?=[glm])", "u"),
    (r"milli", "m"),
    (r"kilo", "k"),
    (r"lit(er|re)s?", "l"),
    (r"gram(me)?s?", "g"),
    (r"^(percent|pct)$", "%"),
    (r"^(celsius|centigrade|cel)$", "c"),
    (r"^fahrenheit$", "f"),
    (r"per", "/"),
    (r"minutes?", "min"),
    (r"hours?|hr", "h"),
    (r"^sec(ond)?s?$", "s"),
    (r"^(years?|yrs?|a)$", "y"),
    (r"^(bpm|(1|beats?|breaths?|insp|resp)/min)$", "/min"),
    (r"^torr$", "mmhg"),
    (r"^cc", "ml"),
    (r"^(iu|units?)(?=/|$)", "u"),
    # Equal for sodium, potassium and the like; for calcium the values themselves differ.
    (r"^meq", "mmol"),
    (r"/(mm\^?3|cumm)$", "/ul"),
    (r"^[x*\N{MULTIPLICATION SIGN}]?10(\^|\*+|e)?(?=\d)", "10^"),
    (r"^((k|thou(sand)?s?|10\^3)/ul|/nl)$", "10^9/l"),
    (r"^(m|10\^6)/ul$", "10^12/l"),
    (r"^ng/ml$", "ug/l"),
    (r"^pg/ml$", "ng/l"),
    (r"^ug/ml$", "mg/l"),
)


def same_unit(first: str, second: str) -> bool:
    return _spelled(first) == _spelled(second)


def _spelled(unit: str) -> str:
    text = "".join(unicodedata.normalize("NFKC", unit).casefold().split())
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text
