"""The message that a feature `x` sends along an edge with the features `e`."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyhybrid.checks import InputError

MessageFunction = Callable[[Tensor, Tensor], Tensor]
Message = str | MessageFunction


def gine(x: Tensor, e: Tensor) -> Tensor:
    """Return the message of GINE."""
    return torch.relu(x + e)


#: None is the product that `contract` takes by default.
_NAMED: dict[str, MessageFunction | None] = {"product": None, "gine": gine}


def product_of(message: Message) -> MessageFunction | None:
    """Check a layer's `message`, and return it as the `product` of `contract`."""
    if isinstance(message, str) and message in _NAMED:
        return _NAMED[message]
    if isinstance(message, str | type) or not callable(message):
        raise InputError(f"message is {message!r}; use 'product', 'gine', or a function or module of (x, e)")
    return message
