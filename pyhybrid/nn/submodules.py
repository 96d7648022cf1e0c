"""What layers do with the modules inside them."""

from torch import Tensor, nn

from pyhybrid._engine.linear import linear
from pyhybrid._runtime import private


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether calling a module does no more than `kind.forward`, so that a shortcut may replace the call.

    Pruning and `spectral_norm` add hooks, parametrizations change the class, and adapters wrap it or replace `forward`.
    """
    return type(module) is kind and "forward" not in module.__dict__ and not private.has_hooks(module)


def mapped(module: nn.Module, rows: Tensor) -> Tensor:
    """Call what stands for a linear map."""
    if isinstance(module, nn.Linear) and is_plain(module, nn.Linear):
        return linear(rows, module.weight, module.bias)
    return module(rows)


def reset_children(module: nn.Module) -> None:
    """Reset each module inside that has `reset_parameters`, looking into those that have none."""
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
