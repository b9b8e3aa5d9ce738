"""How the training stays were recorded, and the ways in which a new record can be unlike them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data.events import Events

# Each limit lies this far past what all but a few training stays reached.
QUANTILE, MARGIN = 0.995, 1.25
# Silence of the whole record is the likeliest fault, so it gets most of the cautions that honest records can bear.
SILENCE_QUANTILE = 0.99
MIN_STAYS, MIN_REPEATS = 30, 16

# Which stays a caution is for, and its text.
Finding = tuple[NDArray[np.intp], str]


@dataclass(frozen=True)
class Habits:
    """Limits past which a record gets a caution. One that is absent is not known, or does not apply.

    Attributes:
        silence: the hours without any measurement at a record's end.
        sparsest: measurements per hour.
        silences: by feature that is measured all along, the hours since its last value.
        repeats: by feature that varies, how often in a row its last value may come.
    """

    silence: float | None = None
    sparsest: float = 0.0
    silences: dict[str, float] = field(default_factory=dict)
    repeats: dict[str, float] = field(default_factory=dict)

    @classmethod
    def learn(cls, events: Events, lengths: NDArray, step: float) -> Habits:
        counts = np.bincount(events.stay, minlength=len(lengths))
        if np.count_nonzero(counts) < MIN_STAYS:
            return cls()
        silences, repeats = {}, {}
        for name, rows in zip(events.names, events.rows_by_name(), strict=True):
            _, silent, repeated = _endings(events, rows, lengths)
            if len(silent) >= MIN_STAYS:
                # The fewer the stays, the likelier that one of many features' limits is too tight by chance.
                doubt = 1 + MIN_STAYS / len(silent)
                if (limit := _limit(silent * doubt, 4 * step)) < 0.75 * np.median(lengths):
                    silences[name] = limit
                if np.median(repeated) == 1 and len(rows) > 4 * len(silent):
                    repeats[name] = _limit(2 * doubt * repeated, MIN_REPEATS)
        rates = (counts / np.maximum(lengths, step))[counts > 0]
        silence = _limit(_endings(events, np.arange(len(events)), lengths)[1], 2 * step, SILENCE_QUANTILE)
        return cls(silence, float(f"{np.quantile(rates, 1 - QUANTILE) / 3:.2g}"), silences, repeats)

    def departures(self, events: Events, lengths: NDArray, usual_length: float) -> Iterator[Finding]:
        counts = np.bincount(events.stay, minlength=len(lengths))
        yield np.flatnonzero(counts == 0), "there are no measurements"
        limit = usual_length / 2 if self.silence is None else self.silence
        stays, silent, _ = _endings(events, np.arange(len(events)), lengths)
        dead = stays[silent > limit]
        yield dead, f"nothing was measured for over {limit:g} h at the end"
        sparse = np.flatnonzero((counts > 0) & (counts < self.sparsest * lengths))
        yield np.setdiff1d(sparse, dead), "there are far fewer measurements than in training"
        for name, rows in zip(events.names, events.rows_by_name(), strict=True):
            if len(rows) and (name in self.silences or name in self.repeats):
                stays, silent, repeated = _endings(events, rows, lengths)
                if len(stopped := stays[silent > self.silences.get(name, np.inf)]):
                    yield np.setdiff1d(stopped, dead), f"{name!r} stopped over {self.silences[name]:g} h ago"
                yield stays[repeated > self.repeats.get(name, np.inf)], f"{name!r} is stuck at one value"


def _endings(events: Events, rows: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The stays among these rows, the hours since each one's last row, and how often in a row its value came."""
    stay, value = events.stay[rows], events.value[rows]
    last = np.flatnonzero(np.diff(stay, append=-1))
    changes = np.flatnonzero((np.diff(stay, prepend=-1) != 0) | (np.diff(value, prepend=0) != 0))
    repeated = last + 1 - changes[np.searchsorted(changes, last, side="right") - 1]
    return stay[last], lengths[stay[last]] - events.time[rows[last]], repeated


def _limit(values: NDArray, least: float, quantile: float = QUANTILE) -> float:
    # A few hundred stays do not show the far tail, so it is taken to be exponential at the least.
    tail = max(np.quantile(values, quantile), 2.5 * np.quantile(values, 0.9))
    return float(f"{max(MARGIN * tail, least):.2g}")
