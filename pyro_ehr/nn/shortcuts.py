"""When a module may be run by a faster path."""

from typing import TypeVar

from torch import nn

Part = TypeVar("Part", bound=nn.Module)


def is_unpatched(part: nn.Module) -> bool:
    """Whether this instance does just what its class says: it has no hook, and no method of its own."""
    hooks = part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks
    return not any(hooks) and not any(callable(getattr(type(part), name, None)) for name in vars(part))


def plain_view(part: Part) -> Part:
    """A shallow copy whose parameters and children are plain attributes, which a time loop reads ten times as fast."""
    children = {name: None if child is None else plain_view(child) for name, child in part._modules.items()}
    if isinstance(part, nn.ModuleList):
        return list(children.values())  # type: ignore[return-value]
    view = object.__new__(type(part))
    vars(view).update(vars(part) | part._parameters | part._buffers | children)
    return view
