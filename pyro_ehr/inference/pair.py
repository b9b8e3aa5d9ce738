"""A model and its guide, as users pass them: perhaps subclassed, wrapped in handlers or written by hand."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger, unwrap
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch, Query
from pyro_ehr.errors import SettingError
from pyro_ehr.guides import Guide
from pyro_ehr.inference.shared_draws import SharedDraws
from pyro_ehr.models import Model
from pyro_ehr.runtime import seeded, unchecked

Program = Callable[[Batch], Any]


@dataclass(eq=False)
class Pair:
    model: Program
    guide: Program
    # Draws that are costly to make, where the weights cannot change.
    fixed_draws: dict[Any, Tensor] | None = None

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
        if inspect.isfunction(guide):
            # A function that calls the model's own guide, as beside an AutoGuide, has that guide's weights too.
            names = inspect.getclosurevars(guide)
            named = [unwrap(value) for value in (*names.nonlocals.values(), *names.globals.values())]
            guide = next((value for value in named if isinstance(value, Guide) and value.model is self.core), guide)
        return nn.ModuleDict({"model": self.core} | ({"guide": guide} if isinstance(guide, nn.Module) else {}))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout, no gradient and a fixed seed; afterwards each part is back in the mode that it had."""
        with seeded(0, self.core.device), torch.no_grad(), _ParametersOn(self.core):
            modes = [part for part in self.modules.modules() if part.training]
            for part in modes:
                part.training = False
            try:
                yield
            finally:
                for part in modes:
                    part.training = True

    def traces(self, batch: Batch) -> tuple[pyro.poutine.Trace, pyro.poutine.Trace]:
        """Of the guide, and of the model replayed against it."""
        guide = pyro.poutine.trace(self.guide).get_trace(batch)
        return guide, pyro.poutine.trace(pyro.poutine.replay(self.model, guide)).get_trace(batch)

    def store_parameters(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The unconstrained `pyro.param`s of the guide's and the model's own code, by name, from one run on `batch`."""
        with self.evaluating():
            traces = self.traces(batch)
        own, stored = set(self.modules.parameters()), self.stored()
        in_modules = {name for name, tensor in pyro.get_param_store().named_parameters() if tensor in own}
        guide, model = (
            {name: stored[name] for name in trace.param_nodes if name not in in_modules} for trace in traces
        )
        return guide, model

    def stored(self) -> dict[str, Tensor]:
        """The unconstrained tensors that `pyro.param` reads."""
        return dict(pyro.get_param_store().named_parameters())

    def asking(self, batch: Batch, query: Query) -> Batch:
        """A batch for `run`, on the model's device."""
        return self.core.place(replace(batch.asking(query), cache={}))

    def run(self, batch: Batch, global_draws: int, guided: bool = True) -> tuple[dict[str, Tensor], Any]:
        """The value of every site when the model is replayed against the guide, and the state that it returns.

        Many draws are taken at once. They add leading axes: [path] in the plate of stays, and [draw, 1] outside it.
        """
        draws = SharedDraws(global_draws, self.core.paths, batch.start + batch.steps, self.fixed_draws)
        if batch.cache:
            batch.cache.clear()
        with self.evaluating(), unchecked(), draws:
            if guided:
                self.guide(batch)
            return draws.values, self.model(batch)


class _ParametersOn(Messenger):
    """Move each `pyro.param` of hand-written code to the model's device and precision, in the store."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def _pyro_post_param(self, msg: Any) -> None:
        value, where = msg["value"], (self.model.device, self.model.dtype)
        of_a_module = any(isinstance(start, nn.Parameter) for start in msg["args"])
        if value.is_floating_point() and (value.device, value.dtype) != where and not of_a_module:
            store = pyro.get_param_store()
            store[msg["name"]] = value.detach().to(*where)
            msg["value"] = store[msg["name"]]
