"""A model and its guide, as users pass them: perhaps subclassed, wrapped in handlers or written by hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import is_not
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import unwrap
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch, Query
from pyro_ehr.errors import SettingError
from pyro_ehr.guides import Guide
from pyro_ehr.inference.runtime import seeded, unchecked
from pyro_ehr.inference.shared_draws import SharedDraws
from pyro_ehr.models import Model
from pyro_ehr.nn.shortcuts import is_unpatched

Program = Callable[[Batch], Any]


@dataclass(frozen=True, eq=False)
class Pair:
    model: Program
    guide: Program

    def __post_init__(self) -> None:
        core, guide = self.core, unwrap(self.guide)
        for role, program in [("model", self.model), ("guide", self.guide)]:
            if isinstance(program, type) or not callable(program):
                raise SettingError(f"the {role} must be an instance or a function that takes a batch, not {program!r}")
        if isinstance(guide, Guide) and guide.model is not core:
            raise SettingError("the guide was built for another model")

    @cached_property
    def core(self) -> Model:
        """The model inside any handlers or wrapping function."""
        for candidate in (unwrap(self.model), getattr(unwrap(self.guide), "model", None)):
            if isinstance(candidate, Model):
                return candidate
        raise SettingError(f"expected a model such as VRNN.from_cohort(train), not {type(self.model).__name__}")

    @cached_property
    def modules(self) -> nn.ModuleDict:
        guide = unwrap(self.guide)
        return nn.ModuleDict({"model": self.core} | ({"guide": guide} if isinstance(guide, nn.Module) else {}))

    def is_stock(self) -> bool:
        """Whether all of it is this package's own code, so that a shortcut cannot bypass a user's change."""
        bare = self.model is self.core and isinstance(self.guide, Guide) and not pyro.poutine.runtime.am_i_wrapped()
        return bare and all(
            type(part).__module__.partition(".")[0] in ("pyro_ehr", "torch", "gpytorch") and is_unpatched(part)
            for part in self._parts()
        )

    def store_parameters(self, batch: Batch) -> dict[str, Tensor]:
        """The unconstrained `pyro.param`s of hand-written code, by name, found by one run on `batch`."""
        with pyro.poutine.trace(param_only=True) as capture, seeded(0, self.core.device), self.evaluating():
            pyro.infer.Trace_ELBO().loss(self.model, self.guide, batch)
        own = set(self.modules.parameters())
        values: dict[str, Any] = {name: site["value"] for name, site in capture.trace.nodes.items()}
        found = {name: value.unconstrained() for name, value in values.items()}
        return {name: tensor for name, tensor in found.items() if tensor not in own}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradient; afterwards each part is back in the mode that it had."""
        training = [part for part in self._parts() if part.training]
        for part in training:
            vars(part)["training"] = False
        try:
            with torch.no_grad():
                yield
        finally:
            for part in training:
                vars(part)["training"] = True

    def asking(self, batch: Batch, query: Query) -> Batch:
        """A batch for `run`, on the model's device. Runs on it share their work, unless a change might reach that."""
        is_stock = self.is_stock()
        return self.core.place(replace(batch.asking(query), is_stock=is_stock, cache={} if is_stock else None))

    def run(self, batch: Batch, global_draws: int, guided: bool = True) -> dict[str, Tensor]:
        """The value of every site when the model is replayed against the guide, for many draws at once.

        Draws add leading axes: [path] for sites in the plate of stays, and [draw, 1] for the others.
        """
        draws = SharedDraws(global_draws, self.core.paths, batch.start + batch.steps)
        with self.evaluating(), seeded(0, batch.values.device), unchecked(), draws:
            if guided:
                self.guide(batch)
            self.model(batch)
        return draws.values

    def _parts(self) -> list[nn.Module]:
        # Several times faster than `modules()`, which builds names; a live update would notice.
        parts: list[Any] = [self.modules]
        for part in parts:
            if part._modules:
                parts.extend(filter(partial(is_not, None), part._modules.values()))
        return parts
