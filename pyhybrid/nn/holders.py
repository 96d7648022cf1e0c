"""Modules that hold a sparse or masked tensor as plain buffers and parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor


class _Holder[T: SparseTensor | MaskedTensor](nn.Module):
    """Keeps the arguments of a tensor's constructor. Its plans are cached on the indices or mask."""

    sizes: Tensor

    def __init__(self, tensor: T, learnable: bool, persistent: bool = True) -> None:
        super().__init__()
        if not isinstance(tensor, SparseTensor | MaskedTensor):
            raise InputError(f"tensor must be a SparseTensor or a MaskedTensor, got a {type(tensor).__name__}")
        self._kind: type[T] = type(tensor)
        self._shape = tuple(tensor.shape)
        self._attributes = tensor._attributes()
        self._members = tensor._members
        self._settings: dict[str, Any] = {"attrs": dict(tensor.attrs)}
        self._parts: list[str] = []

        source: Hybrid = tensor.detach()
        if learnable or source._values is not None:
            # Padding becomes 0, since weight decay and clipping read the whole parameter.
            source = source._like(source._structure, source._entries())
        for name, argument in source._arguments().items():
            if not isinstance(argument, Tensor):
                self._settings[name] = argument
                continue
            self._parts.append(name)
            copy = argument.clone(memory_format=torch.contiguous_format)
            if learnable and argument is source._values:
                self.register_parameter(name, nn.Parameter(copy))
            else:
                self.register_buffer(name, copy, persistent)
        if isinstance(tensor, SparseTensor):
            # A checkpoint's indices don't tell its shape.
            self.register_buffer(
                "sizes", torch.tensor(self._shape, dtype=torch.int64, device=tensor.device), persistent
            )
            if persistent:
                self.register_load_state_dict_pre_hook(_make_room)

    def forward(self) -> T:
        """Return the tensor as it is now."""
        tensor = object.__new__(self._kind)
        tensor._restore(self._settings | {name: getattr(self, name) for name in self._parts})
        tensor._adopt(self._attributes)
        tensor._members = self._members
        return tensor

    def extra_repr(self) -> str:
        """Name the tensor's class and shape."""
        return f"{self._kind.__name__}, shape={list(self._shape)}"


def _make_room(holder: _Holder[SparseTensor], state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let a sparse tensor be loaded from a checkpoint of its shape that has another number of entries."""
    sizes = state.get(prefix + "sizes")
    if sizes is not None and tuple(sizes.tolist()) != holder._shape:
        raise InputError(
            f"{prefix}sizes is {sizes.tolist()} in the checkpoint, but {list(holder._shape)} in the module"
        )
    indices = state.get(prefix + "indices")
    own = holder.get_buffer("indices")
    if indices is None or indices.shape == own.shape:
        return
    count = indices.shape[-1]
    holder.indices = own.new_zeros(len(own), count)
    if "values" in holder._parts:
        # The parameter stays the same object, which an optimiser may already hold.
        values: Any = holder.values
        values.data = values.new_zeros(count, *values.shape[1:])
        values.grad = None


class HybridBuffer[T: SparseTensor | MaskedTensor](_Holder[T]):
    """Holds a copy of a sparse or masked tensor as part of a module's state. Call it to get the tensor.

    It follows `.to()`, `state_dict`, `deepcopy` and `DistributedDataParallel`, which see only plain tensors.

    Args:
        tensor: What to hold.
        persistent: Whether it is in the `state_dict`.

    >>> graph = HybridBuffer(SparseTensor([[0, 1], [1, 0]], [2.0, 3.0]))
    >>> graph.double()().values
    tensor([2., 3.], dtype=torch.float64)
    """

    def __init__(self, tensor: T, persistent: bool = True) -> None:
        super().__init__(tensor, learnable=False, persistent=persistent)


class HybridParameter[T: SparseTensor | MaskedTensor](_Holder[T]):
    """Like `HybridBuffer`, with the values as a parameter. The entries and any fill value are not learnt.

    The parameter is `values` for a sparse tensor, and `data` for a masked one. Missing values start as ones.

    >>> weights = HybridParameter(SparseTensor([[0, 1], [1, 0]]))
    >>> (weights() @ torch.tensor([5.0, 7.0])).sum().backward()
    >>> weights.values.grad
    tensor([7., 5.])
    """

    def __init__(self, tensor: T) -> None:
        super().__init__(tensor, learnable=True)
