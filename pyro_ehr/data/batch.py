"""What a model and its guide are called with."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Query = Literal["objective", "risk", "trajectory", "imputation", "forecast", "replicate"]


class _Tensors:
    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Move every tensor, and give the floating ones `dtype`."""

        def moved(item: Any) -> Any:
            if isinstance(item, dict):
                return {name: moved(value) for name, value in item.items()}
            if isinstance(item, Tensor):
                return item.to(device, dtype if item.is_floating_point() else None)
            return item.to(device, dtype) if isinstance(item, _Tensors) else item

        return type(self)(**{part.name: moved(getattr(self, part.name)) for part in fields(self)})  # type: ignore[arg-type]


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
class Memory:
    """The state that lets a later batch go on where an earlier one stopped. Parts read `past` and write `present`."""

    start: int = 0
    past: dict[str, Any] = field(default_factory=dict)
    present: dict[str, Any] = field(default_factory=dict)

    def after(self, steps: int) -> "Memory":
        return Memory(self.start + steps, self.past | self.present)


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
        positions, lengths: each stay's place in its cohort and its number of steps, kept on the host.
        seed: for randomness that model and guide must share, such as dropout.
        query: "objective" in training; otherwise the one result that `Posterior` wants.
        terms: the terms of the objective to score, or None for all.
        is_stock: whether model and guide are unchanged, which allows shortcuts such as one site for all steps.
        cache: results of frozen parts, which `fit` keeps between epochs and `Posterior` between runs.
        memory: set when a stay is followed live.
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
    positions: NDArray[np.intp]
    lengths: NDArray[np.int64]
    seed: int = 0
    query: Query = "objective"
    terms: frozenset[str] | None = None
    is_stock: bool = False
    cache: dict[str, Any] | None = None
    memory: Memory | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return self.values.shape[-2]

    @property
    def start(self) -> int:
        """The number of steps before this batch's first."""
        return self.memory.start if self.memory else 0

    @property
    def last(self) -> Tensor:
        """[stay] the index of each stay's last step."""
        return self.valid.sum(-1) - 1

    def step(self, step: int) -> "Batch":
        """One step of the grids; `rows` and `targets` stay as they are."""
        grids = {
            name: getattr(self, name)[:, step : step + 1]
            for name in ("values", "mask", "counts", "treatments", "valid")
        }
        return replace(self, lengths=(self.lengths > step).astype(np.int64), **grids)

    def repeated(self, copies: int) -> "Batch":
        """The grids, `static` and `lengths` of all stays, `copies` times over."""
        names = ("values", "mask", "counts", "treatments", "valid", "static")
        grids: dict[str, Any] = {name: torch.cat([getattr(self, name)] * copies) for name in names}
        return replace(self, lengths=np.tile(self.lengths, copies), **grids)

    def asking(self, query: Query) -> "Batch":
        """The batch for a result rather than for training. It has no labels, so that they cannot affect the result."""
        blank = torch.zeros_like
        return replace(self, query=query, labels=blank(self.labels), labelled=blank(self.labelled))

    def hiding(self, hidden: Tensor) -> "Batch":
        """Take the measurements under `hidden` [stay, time, feature] out of sight, and make them the targets."""
        targets = (hidden & self.mask).flatten().nonzero()[:, 0]
        mask = self.mask & ~hidden
        shown = {"values": self.values * mask, "counts": self.counts * mask, "mask": mask}
        return replace(self, targets=targets, target_values=self.values.flatten()[targets], **shown)  # type: ignore[arg-type]
