"""A cohort on a model's time grid, stored without padding, and its batches."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pyro_ehr.data.batch import Batch, Rows
from pyro_ehr.data.cohort import Cohort
from pyro_ehr.data.episodes import treatments_by_step
from pyro_ehr.data.events import Events, cell_means, ranks_within
from pyro_ehr.data.onsets import in_steps
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.time import step_index
from pyro_ehr.errors import LimitError

MAX_STEPS = 10_000
ROW_WIDTH = 12


@dataclass(frozen=True, eq=False)
class Ragged:
    """The layout of stays of unequal size that lie end to end along an array's first axis."""

    sizes: NDArray[np.int64]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, sizes: NDArray) -> Ragged:
        return cls(sizes, np.cumsum(sizes) - sizes)

    def index(self, positions: NDArray) -> tuple[NDArray, NDArray]:
        """Where these stays' entries lie, [stay, longest], and which are real. Padding repeats a stay's last entry."""
        sizes, offsets = self.sizes[positions, None], np.arange(self.sizes[positions].max())
        return self.starts[positions, None] + np.minimum(offsets, sizes - 1), offsets < sizes


class Grid:
    """Step means of a cohort's measurements. `own_times` keeps the single measurements for the GP as well."""

    def __init__(
        self,
        schema: Schema,
        measurements: Events,
        treatments: Events,
        lengths: NDArray[np.int64],
        static: NDArray[np.float32],
        labels: NDArray,
        ids: NDArray,
        own_times: bool = False,
    ) -> None:
        self.schema, self.static, self.labels, self.steps = schema, static, labels, Ragged.of(lengths)
        self.ids = ids
        # See `Batch.withheld`.
        self.withheld: NDArray[np.intp] | None = None
        # As from `in_steps`. A stay of which no outcome is known is followed for no time.
        self.onsets = np.zeros((len(lengths), 2))
        total, width = lengths.sum(), len(schema.features)
        step = self._step_of(measurements)
        cells, self._means, counts = cell_means(step * width + measurements.series, measurements.value)
        self._cells = cells
        self.values = np.zeros((total, width), np.float32)
        self.values.flat[cells] = schema.scaling.to_model(self._means, cells % width)
        self.counts = np.zeros((total, width), np.uint8)
        self.counts.flat[cells] = np.minimum(counts, 255)
        self.treatments = np.zeros((total, len(schema.treatments)), bool)
        self.treatments[self._step_of(treatments), treatments.series] = True
        if own_times:
            scaled = schema.scaling.to_model(measurements.value, measurements.series)
            order = np.lexsort((scaled, measurements.series, measurements.time, step))
            is_learned = schema.scaling.learned[measurements.series]
            order = order[is_learned[order]]
            self._pack(step[order], measurements.series[order], measurements.time[order], scaled[order])
        else:
            cells = cells[schema.scaling.learned[cells % width]]
            self._pack(cells // width, cells % width, None, None)

    @classmethod
    def of(cls, cohort: Cohort, schema: Schema, own_times: bool = False, extra_steps: int = 0) -> Grid:
        """Features are matched by name. `extra_steps` adds empty steps to each stay, for a forecast."""
        lengths = step_index(cohort.lengths, schema.step) + 1 + extra_steps
        if lengths.max() > MAX_STEPS:
            raise LimitError(
                f"stay {cohort.stays[lengths.argmax()]} has {lengths.max():,} steps of {schema.step:g} h and the limit "
                f"is {MAX_STEPS:,}; look for a mistyped date, or use `cohort.until` or a longer `step`"
            )
        given = treatments_by_step(cohort, schema.step)
        events = cohort.measurements.renamed_to(schema.features), given.renamed_to(schema.treatments)
        by_stay = schema.encode_static(cohort.static), cohort.labels.to_numpy(), cohort.stays.to_numpy()
        grid = cls(schema, *events, lengths, *by_stay, own_times)
        if schema.onsets and cohort.onsets is not None:
            grid.onsets = in_steps(cohort.onsets, list(schema.onsets), schema.step)
        return grid

    @classmethod
    def empty(cls, schema: Schema) -> Grid:
        """One step of one stay of which nothing is known."""
        none = Events((), np.zeros(0, np.int32), np.zeros(0), np.zeros(0, np.int32), np.zeros(0))
        static = np.zeros((1, len(schema.static_columns)), np.float32)
        return cls(schema, none, none, np.ones(1, np.int64), static, np.full(1, np.nan), np.full(1, None))

    def __len__(self) -> int:
        return len(self.static)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.steps.sizes

    def batch(self, positions: NDArray[np.intp]) -> Batch:
        index, valid = self.steps.index(positions)
        row_index, real = self._rows.index(positions)
        counts = self.counts[index] * (valid[..., None] & self.schema.scaling.learned)
        labels, tensor = self.labels[positions], torch.from_numpy
        cell = np.where(real[..., None], self._row_cell[row_index], -1)
        rows = Rows(
            gap=tensor(self._row_gap[row_index] * real),
            cell=tensor(cell).long(),
            value=None if self._row_value is None else tensor(self._row_value[row_index]),
            last=tensor(self._last_row[index] - self._rows.starts[positions, None]),
            sizes=(cell >= 0).sum((1, 2)),
        )
        return Batch(
            values=tensor(self.values[index] * valid[..., None]),
            mask=tensor(counts > 0),
            counts=tensor(counts).float(),
            treatments=tensor(self.treatments[index] & valid[..., None]).float(),
            static=tensor(self.static[positions]),
            valid=tensor(valid),
            labels=tensor(labels == 1).float(),
            labelled=tensor(~np.isnan(labels)),
            rows=rows,
            targets=tensor(np.zeros(0, np.int64)),
            target_values=tensor(np.zeros(0, np.float32)),
            ids=self.ids[positions],
            positions=positions,
            lengths=self.lengths[positions],
            withheld=None if self.withheld is None else tensor(self.withheld[positions]),
            onsets=tensor(self.onsets[positions]).float() if self.schema.onsets else None,
        )

    def measured(self, positions: NDArray[np.intp]) -> NDArray[np.float64]:
        """[stay, time, feature] step means in the user's units, unclipped, with NaN for none."""
        index, valid = self.steps.index(positions)
        seen = (self.counts[index] > 0) & valid[..., None]
        stay, time, feature = seen.nonzero()
        means = np.full(seen.shape, np.nan)
        means[seen] = self._means[np.searchsorted(self._cells, index[stay, time] * seen.shape[-1] + feature)]
        return means

    def moments(self) -> tuple[NDArray, NDArray]:
        """Each feature's mean and standard deviation over the measured cells, in the user's units.

        A long tail counts in full. Wild values do not: the few beyond a gap much wider than the range of the rest.
        """

        def kept(rising: NDArray) -> int:
            outer = min(len(rising) // 50 + 2, (len(rising) - 1) // 2)
            rest = rising[-outer - 1 : -1] - rising[outer]
            rest[rest == 0] = abs(rising[outer]) or np.inf
            # A few values leave wide gaps by chance.
            wild = np.diff(rising[-outer - 1 :]) > rest * max(1.5, 60 / len(rising))
            return len(rising) - outer + int(wild.argmax()) if wild.any() else len(rising)

        moments = np.zeros((2, len(self.schema.features)))
        feature = self._cells % moments.shape[1]
        for one in np.unique(feature):
            values = np.sort(self._means[feature == one])
            values = values[len(values) - kept(-values[::-1]) : kept(values)]
            moments[:, one] = values.mean(), values.std()
        return moments[0], moments[1]

    def groups(self, size: int, rng: np.random.Generator | None = None) -> list[NDArray[np.intp]]:
        """Share all stays out into groups of like length and at most `size`; at random if `rng` is given."""
        # Some noise on the lengths varies the groups from one epoch to the next, at the cost of a little padding.
        lengths = self.lengths if rng is None else rng.uniform(1, 1.3, len(self)) * self._uncut_lengths(rng)
        groups = np.array_split(np.argsort(lengths, kind="stable"), -(-len(self) // size))
        return groups if rng is None else [rng.permutation(groups[i]) for i in rng.permutation(len(groups))]

    def groups_within(self, steps: int, stays: int, wanted: NDArray | None = None) -> list[NDArray[np.intp]]:
        """Share all stays, or the `wanted`, out into groups of like length, within `stays` and `steps` when padded."""
        # At their own times, a stay's measurements may take far more rows than it has steps.
        work = np.maximum(self.lengths, self._rows.sizes // 2)
        order, groups = np.lexsort((-self._rows.sizes, -work)), []
        order = order if wanted is None else order[wanted[order]]
        while len(order):
            size = np.clip(steps // work[order[0]], 1, stays)
            groups.append(order[:size])
            order = order[size:]
        return groups

    def _uncut_lengths(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """A stay that an event ends borrows a longer one's length, or whole batches would have their event at once."""
        if not (cut := self.onsets[:, 1] > 0).any():
            return self.lengths
        ordered = np.sort(self.lengths)
        return np.where(cut, ordered[rng.integers(ordered.searchsorted(self.lengths), len(self))], self.lengths)

    def _step_of(self, events: Events) -> NDArray[np.int64]:
        within = np.minimum(step_index(events.time, self.schema.step), self.lengths[events.stay] - 1)
        return self.steps.starts[events.stay] + within

    def _pack(self, step: NDArray, series: NDArray, time: NDArray | None, value: NDArray | None) -> None:
        """Lay measurements, sorted by step and time, out as `Rows`."""
        features, within = len(self.schema.features), ranks_within(self.lengths)
        width, ends = min(ROW_WIDTH, features), (within + 1) * self.schema.step
        time = ends[step] if time is None else np.minimum(time, ends[step])
        new_time = np.ones(len(step), bool)
        new_time[1:] = (step[1:] != step[:-1]) | (time[1:] != time[:-1])
        slot = ranks_within(np.diff(np.flatnonzero(new_time), append=len(step))) % width
        opens = slot == 0
        needs_closing_row = np.ones(len(ends), bool)
        needs_closing_row[step[time == ends[step]]] = False
        rows_per_step = np.bincount(step[opens], minlength=len(ends)) + needs_closing_row
        row = np.cumsum(opens) - 1 + (np.cumsum(needs_closing_row) - needs_closing_row)[step]

        self._last_row = np.cumsum(rows_per_step) - 1
        self._rows = Ragged.of(np.add.reduceat(rows_per_step, self.steps.starts))
        row_time = np.repeat(ends, rows_per_step)
        row_time[row] = time
        self._row_gap = np.diff(row_time, prepend=0.0).astype(np.float32)
        self._row_gap[self._rows.starts] = row_time[self._rows.starts]
        self._row_cell = np.full((len(row_time), width), -1, np.int32)
        self._row_cell[row, slot] = within[step] * features + series
        self._row_value = None
        if value is not None:
            self._row_value = np.zeros(self._row_cell.shape, np.float32)
            self._row_value[row, slot] = value
