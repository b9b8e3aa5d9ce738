"""What a model and its guide are called with."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Query = Literal["objective", "risk", "trajectory", "imputation", "forecast", "replicate"]
EXPERTS = frozenset({"network", "additive"})


class _Tensors:
    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Move every tensor, and give the floating ones `dtype`."""

        def moved(item: Any) -> Any:
            if isinstance(item, dict):
                return {name: moved(value) for name, value in item.items()}
            if isinstance(item, Tensor):
                return item.to(device, dtype if item.is_floating_point() else None)
            return item.to(device, dtype) if isinstance(item, _Tensors) else item

        parts = {part.name: moved(getattr(self, part.name)) for part in fields(self) if part.init}  # type: ignore[arg-type]
        return type(self)(**parts)


@dataclass(frozen=True, eq=False)
class Rows(_Tensors):
    """The measurements in time order, packed a few to a row, so that a GP's work follows the data and not the grid.

    A row's measurements share one time. Each step ends with a row, so what was known by then is a prefix of the rows.

    Attributes:
        gap: [stay, row] hours since the row before.
        cell: [stay, row, slot] step * features + feature of each measurement, or -1 for an empty slot.
        value: [stay, row, slot] for measurements at their own times; None where they are the step's mean.
        last: [stay, time] the last row of each step.
        sizes: the number of measurements of each stay, kept on the host.
    """

    gap: Tensor
    cell: Tensor
    value: Tensor | None
    last: Tensor
    sizes: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Batch(_Tensors):
    """Stays on the model's grid and scale, padded to the longest. No tensor holds a NaN.

    Attributes:
        values: [stay, time, feature] the mean of each step's measurements; 0 where `mask` is false.
        mask: [stay, time, feature] whether the model may see a measurement there.
        counts: [stay, time, feature] how many measurements the mean is of.
        treatments: [stay, time, treatment] 0 or 1.
        static: [stay, column] as `Schema.encode_static` gives.
        valid: [stay, time] false for padding.
        labels: [stay] 0 or 1; 0 where `labelled` is false.
        labelled: [stay].
        rows: the same measurements for a GP.
        targets: [target] the cells to impute, as positions in the flattened [stay, time, feature].
        target_values: [target] their true values, for cells that were hidden in training.
        ids, positions, lengths: each stay's id, its place in its cohort and its number of steps, kept on the host.
        seed: for randomness that model and guide must share, such as dropout.
        query: "objective" in training; otherwise the one result that `Posterior` wants.
        terms: the terms of the objective to score, or None for all.
        experts: the experts whose risk is wanted.
        withheld: [stay] the member of the network that `fit` keeps from learning each stay's label, if any.
        cache: results of frozen parts, which `fit` keeps between epochs.
        onsets: [stay, 2] for outcomes in time, as from `data.onsets.in_steps`.
        start, state: the steps that went before, and what the model returned for them, when a stay is followed live.
        memo: work that the guide leaves for the model. A copy of the batch starts without it.
    """

    values: Tensor
    mask: Tensor
    counts: Tensor
    treatments: Tensor
    static: Tensor
    valid: Tensor
    labels: Tensor
    labelled: Tensor
    rows: Rows
    targets: Tensor
    target_values: Tensor
    ids: NDArray
    positions: NDArray[np.intp]
    lengths: NDArray[np.int64]
    seed: int = 0
    query: Query = "objective"
    terms: frozenset[str] | None = None
    experts: frozenset[str] = EXPERTS
    cache: dict[str, Any] | None = None
    withheld: Tensor | None = None
    onsets: Tensor | None = None
    start: int = 0
    state: Any = None
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return self.values.shape[-2]

    @property
    def is_training(self) -> bool:
        return self.query == "objective"

    @property
    def every_step(self) -> bool:
        """Whether a risk is wanted for every step, and not only for each stay's last."""
        return self.query == "trajectory"

    def valid_at(self, step: int) -> Tensor | bool:
        """[stay] which stays have this step, or True if all do."""
        return True if step < self.lengths.min() else self.valid[:, step]

    @property
    def last(self) -> Tensor:
        """[stay] the index of each stay's last step."""
        return self.valid.sum(-1) - 1

    def step(self, step: int) -> Batch:
        """One step of the grids; `rows` and `targets` stay as they are."""
        grids = {
            name: getattr(self, name)[:, step : step + 1]
            for name in ("values", "mask", "counts", "treatments", "valid")
        }
        return replace(self, lengths=(self.lengths > step).astype(np.int64), start=self.start + step, **grids)

    def repeated(self, copies: int) -> Batch:
        """The grids, `static` and `lengths` of all stays, `copies` times over."""
        names = ("values", "mask", "counts", "treatments", "valid", "static")
        grids: dict[str, Any] = {name: torch.cat([getattr(self, name)] * copies) for name in names}
        return replace(self, lengths=np.tile(self.lengths, copies), **grids)

    def asking(self, query: Query) -> Batch:
        """The batch for a result rather than for training. It has no outcomes, so that none can affect it."""
        blank = torch.zeros_like
        return replace(self, query=query, labels=blank(self.labels), labelled=blank(self.labelled), onsets=None)

    def hiding(self, hidden: Tensor) -> Batch:
        """Take the measurements under `hidden` [stay, time, feature] out of sight, and make them the targets."""
        targets = (hidden & self.mask).flatten().nonzero()[:, 0]
        mask = self.mask & ~hidden
        shown = {"values": self.values * mask, "counts": self.counts * mask, "mask": mask}
        return replace(self, targets=targets, target_values=self.values.flatten()[targets], **shown)  # type: ignore[arg-type]
