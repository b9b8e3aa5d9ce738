"""Treatments that run from a start to a stop, as marks on a stay's clock."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events, ranks_within

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

# `Cohort.treatments` marks a running treatment this often, so that every step of at least this length sees it.
TICK_HOURS = 0.25


def ticks(episodes: pd.DataFrame, every: float = TICK_HOURS) -> tuple[NDArray, NDArray[np.float64], NDArray]:
    """The stay, hour and series of each episode's start, its stop, and each tick of the stay's clock between them.

    No mark before the stop depends on when that is, so none tells how long the treatment will go on.
    """
    start, stop = episodes["start"].to_numpy(), episodes["stop"].to_numpy()
    first = np.floor(start / every)
    counts = np.where(stop > start, np.ceil(stop / every) - first + 1, 1).astype(np.int64)
    episode = np.repeat(np.arange(len(counts)), counts)
    hours = np.clip((first[episode] + ranks_within(counts)) * every, start[episode], stop[episode])
    return episodes["stay"].to_numpy()[episode], hours, episodes["series"].to_numpy()[episode]


def treatments_by_step(cohort: Cohort, step: float) -> Events:
    """The cohort's treatments, with a mark in every step that an episode touches."""
    given, episodes = cohort.treatments, cohort.episodes
    if episodes is None or step >= TICK_HOURS:
        return given
    stay, series = cohort.stays.get_indexer(episodes["stay"]), pd.Index(given.names).get_indexer(episodes["treatment"])
    lengths = cohort.lengths.to_numpy()[stay]
    episodes = episodes.assign(stay=stay, series=series, stop=np.minimum(episodes["stop"], lengths))
    added = ticks(episodes[(stay >= 0) & (series >= 0) & (episodes["start"] <= lengths)], step)
    stay, hours, series = np.r_[given.stay, added[0]], np.r_[given.time, added[1]], np.r_[given.series, added[2]]
    return Events.checked(given.names, cohort.stays, stay, hours, series, np.ones(len(hours)))
