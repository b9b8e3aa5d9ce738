"""Telling the codes whose events have only a date, which MEDS writes as midnight."""

import pandas as pd

# Fewer events than this may all fall on midnight by chance.
FEWEST_EVENTS = 3


def dated_codes(codes: pd.DataFrame) -> pd.Index:
    """From each code's count of `timed` events and of those at `midnight`.

    A rare code, such as one of "PROCEDURE//ICD//10", is judged with the others below the same parent.
    """
    counts = codes[["timed", "midnight"]]
    if counts["timed"].equals(counts["midnight"]):
        # The whole dataset counts in days, and so do its prediction times.
        return codes.index[:0]
    family = counts.groupby(codes.index.str.replace(r"(.*)//.*", r"\1", regex=True)).transform("sum")
    own, shared = ((n["midnight"] == n["timed"]) & (n["timed"] >= FEWEST_EVENTS) for n in (counts, family))
    return codes.index[own | shared]
