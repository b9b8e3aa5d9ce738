"""All that a model's tensors do not say about it: its classes, their code, plain attributes, hooks and handlers."""

import inspect
from functools import partial
from types import CodeType
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_ehr.guides import Guide
from pyro_ehr.inference.pair import Pair
from pyro_ehr.outcomes import Binary
from pyro_ehr.runtime import HOST, seeded

# GPyTorch keeps its constraints' bounds as buffers. They are constants, under names that are not ours to keep.
BOUNDS = "_constraint."


def is_ours(code: Any, packages: tuple[str, ...] = ("pyro_ehr",)) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in packages


def user_functions(part: nn.Module) -> list[Any]:
    """A module's hooks, and any function that was set on the instance."""
    held = [item for value in vars(part).values() for item in (value.values() if isinstance(value, dict) else [value])]
    return [item for item in held if callable(item) and not isinstance(item, nn.Module | type) and _is_users(item)]


def outline(pair: Pair) -> list[Any]:
    """It is the same in another process that builds the same pair."""
    lines: list[Any] = [_described(pair.model), _described(pair.guide)]
    for name, tensor in pair.modules.state_dict().items():
        lines.append((name, tensor.float().tolist() if BOUNDS in name else tuple(tensor.shape)))
    for name, part in pair.modules.named_modules():
        attributes = {key: _described(value) for key, value in vars(part).items() if _is_a_choice(key, value)}
        lines.append((name, _described(type(part)), attributes, _described(user_functions(part))))
    return lines


def follows_from_settings(pair: Pair) -> bool:
    """Whether the classes, the schema and the settings alone would build this very pair."""
    model, guide = pair.core, pair.guide
    if pair.model is not model or not isinstance(guide, Guide):
        return False
    with seeded(0, HOST), HOST:
        try:
            fresh = type(model)(model.schema, model.settings)
            return outline(pair) == outline(Pair(fresh, type(guide)(fresh)))
        except TypeError:
            # A subclass takes arguments of its own.
            return False


def _is_users(code: Any) -> bool:
    return not is_ours(code, ("pyro_ehr", "pyro", "gpytorch", "torch", "builtins", "abc", "None", ""))


def _is_a_choice(key: str, value: Any) -> bool:
    """Such as a kernel's smoothness, as opposed to passing state."""
    public = not key.startswith("_") and key not in ("training", "seed")
    return public and (inspect.isroutine(value) or isinstance(value, int | float | str | Binary))


def _described(thing: Any) -> Any:
    if isinstance(thing, type):
        members = [member for cls in thing.__mro__ if _is_users(cls) for member in vars(cls).items()]
        members = [(key, value.fget if isinstance(value, property) else value) for key, value in members]
        return thing.__qualname__, _described([m for m in members if inspect.isfunction(m[1]) or _is_a_choice(*m)])
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_names, _described(thing.co_consts)
    if isinstance(thing, partial):
        return _described([thing.func, thing.args, thing.keywords])
    if isinstance(thing, Messenger):
        return type(thing).__name__, _described({k: v for k, v in vars(thing).items() if not k.startswith("_")})
    if isinstance(thing, dict):
        return _described(list(thing.items()))
    if isinstance(thing, list | tuple):
        return [_described(item) for item in thing]
    if isinstance(thing, set | frozenset):
        # Their own order differs from one process to the next.
        return sorted(map(repr, map(_described, thing)))
    if isinstance(thing, Tensor):
        return thing.tolist()
    if inspect.isroutine(thing):
        return thing.__name__, _described(getattr(thing, "__code__", None)) if _is_users(thing) else None
    return thing if isinstance(thing, int | float | str | Binary | None) else _described(type(thing))
