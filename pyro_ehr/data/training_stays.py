"""Which stays a model has learned from, for as long as the process lives."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import pandas as pd

from pyro_ehr.data.cohort import Cohort
from pyro_ehr.data.fingerprints import Fingerprints
from pyro_ehr.data.giveaways import flags_of, require_no_giveaways
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import DataError


class TrainingStays:
    """Fingerprints identify patients, so a copy keeps them and a pickle does not.

    Attributes:
        built_from: those of the cohort that gave the model its scales.
        trained_on: those of the stays that set its weights, or stopped its training.
        gradient_passes: how often the model has run for a gradient.
    """

    def __init__(self) -> None:
        self.built_from = self.trained_on = Fingerprints.none()
        self.gradient_passes = 0
        self._admitted: WeakKeyDictionary[Cohort, Cohort] = WeakKeyDictionary()
        self._added: WeakSet[Cohort] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainingStays:
        twin = copy(self)
        twin.built_from, twin.trained_on = self.built_from, self.trained_on
        return twin

    def admit(self, schema: Schema, cohort: Cohort) -> tuple[Schema, Cohort]:
        """The schema with the flags that `cohort` accepts, and the conformed cohort. An open flag is refused."""
        if not isinstance(cohort, Cohort) or cohort not in self._admitted:
            conformed = schema.conform(cohort)[0]
            schema.check_outcome(conformed)
            require_no_giveaways(conformed)
            self._admitted[cohort] = conformed
            if added := conformed.accepted.keys() - schema.accepted.keys():
                flags = {flag.name: conformed.accepted[flag.name] for flag in flags_of(conformed) if flag.name in added}
                schema = replace(schema, accepted=schema.accepted | flags)
        return schema, self._admitted[cohort]

    def add(self, cohort: Cohort) -> None:
        if cohort not in self._added:
            self.trained_on |= cohort.fingerprints()
            self._added.add(cohort)

    def watching[T](self, cohort: Cohort, batches: Iterable[T]) -> Iterator[T]:
        """Add `cohort` once one of its batches is trained on. A validation loss takes no gradient, so adds none."""
        for batch in batches:
            before = self.gradient_passes
            try:
                yield batch
            finally:
                if self.gradient_passes > before:
                    self.add(cohort)

    def overlap(self, cohort: Cohort) -> pd.Series:
        return (self.built_from | self.trained_on).overlap(cohort)


def require_unseen(seen: pd.Series, role: str) -> None:
    if seen.any():
        raise DataError(
            f"{seen.sum():,} of the {len(seen):,} {role} stays, such as {seen.idxmax()}, are among the training stays "
            "or share a patient with one; hold stays out with `cohort.split` before `from_cohort`"
        )
