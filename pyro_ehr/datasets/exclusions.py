"""Leaving rows out by rule, and counting them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray


def passing(rules: Mapping[str, ArrayLike], notes: Counter[str], prefix: str = "") -> NDArray[np.bool_]:
    """A mask of the rows that break no rule. Each other row is counted once in `notes`, under the first that it breaks.

    `rules` maps a reason to a mask of the rows that it leaves out.
    """
    masks = np.broadcast_arrays(*rules.values())
    kept = np.ones(masks[0].shape, bool)
    for reason, broken in zip(rules, masks, strict=True):
        notes[prefix + reason] += (kept & broken).sum()
        kept &= ~broken
    return kept
