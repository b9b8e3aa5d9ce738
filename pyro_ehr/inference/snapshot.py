"""A model and guide as they stood at one moment, which is what makes a `Posterior` a value."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import transform_to

from pyro_ehr.errors import SettingError
from pyro_ehr.inference.outline import follows_from_settings, is_ours, user_functions
from pyro_ehr.inference.pair import Pair, Program
from pyro_ehr.runtime import TURN


class Snapshot(Pair):
    """Modules are copied. A function or a hook may reach the originals, so then those are shared, and watched.

    Attributes:
        parameters: the unconstrained value and the constraint of each `pyro.param` of hand-written code.
        watched: the weights of shared modules; None for copies.
    """

    def __init__(self, model: Program, guide: Program) -> None:
        with TURN:
            live = Pair(model, guide)
            copies = _copies(live)
            super().__init__(*copies or (model, guide))
            self.watched = None if copies else {name: w.clone() for name, w in live.modules.state_dict().items()}
            if copies:
                self.modules.eval()
            self.fixed_draws = {}
            stored = pyro.get_param_store().get_state()
            self.parameters = {
                name: (tensor.detach().clone(), stored["constraints"][name])
                for name, tensor in stored["params"].items()
                if not name.startswith("pyro_ehr.") and not self.is_plain
            }

    @cached_property
    def is_plain(self) -> bool:
        """Whether this package's classes and the settings alone would build this pair."""
        return is_ours(type(self.model)) and is_ours(type(self.guide)) and self.needs_no_code

    @cached_property
    def needs_no_code(self) -> bool:
        return follows_from_settings(self)

    @cached_property
    def may_carry_state(self) -> bool:
        """Whether the story's state is all that a later step needs. Only the class that wrote it can know."""
        model = type(self.core)
        vouched = "story" in vars(model) and not self.core.has_offset
        return vouched and is_ours(type(self.guide)) and self.needs_no_code

    def stored(self) -> dict[str, Tensor]:
        return super().stored() | {name: tensor for name, (tensor, _) in self.parameters.items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating(), _KeptParameters(self):
            if self.watched:
                present = self.modules.state_dict()
                for name, kept in self.watched.items():
                    _require_unchanged(name, present.get(name), kept)
            yield


class _KeptParameters(Messenger):
    """Give each `pyro.param` the value that it had. A module uses its own tensors whatever we give, so check those."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot

    def _pyro_param(self, msg: Any) -> None:
        if msg["name"] in self.snapshot.parameters:
            kept, constraint = self.snapshot.parameters[msg["name"]]
            for own in msg["args"][1:2]:
                if isinstance(own, nn.Parameter):
                    _require_unchanged(msg["name"], own, kept)
            core = self.snapshot.core
            msg["value"] = transform_to(constraint)(kept).to(core.device, core.dtype)


def _copies(pair: Pair) -> tuple[Program, Program] | None:
    parts = list(pair.modules.modules())
    bare = pair.model is pair.core and isinstance(pair.guide, nn.Module)
    # A PyroModule reads its weights from the global store.
    if bare and not any(isinstance(part, PyroModule) or user_functions(part) for part in parts):
        # torch cannot copy a module that holds a tensor from the middle of a graph.
        with suppress(RuntimeError, TypeError):
            return deepcopy((pair.model, pair.guide))
    return None


def _require_unchanged(name: str, present: Tensor | None, kept: Tensor) -> None:
    same_shape = present is not None and present.shape == kept.shape
    if present is None or not same_shape or not torch.allclose(present.to(kept), kept, 0, 0, equal_nan=True):
        raise SettingError(
            f"{name} has changed since this Posterior was made, and it cannot keep a copy of hand-written code. Make "
            "a new one with Posterior(model, guide); to keep a posterior's answers, `save` it before training further"
        )
