"""What `torch.nn.Module` asks of its inputs, buffers and outputs."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from pyhybrid._engine import lookup
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor import containers
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError


def _refuse_mark(tensor: object, mark: bool) -> None:
    raise InputError(
        "a module would ignore nn.Parameter or nn.Buffer of a sparse or masked tensor; "
        "use pyhybrid.nn.HybridParameter or HybridBuffer"
    )


class ModuleMember[S: (Pattern, Mask)](HybridTensor[S]):
    """Lets sparse and masked tensors pass through torch's modules, and be their buffers."""

    #: torch's Transformer layers ask this of their input.
    is_nested = False
    __dataclass_fields__ = containers.FieldsForDistributed()
    #: `nn.Parameter` and `nn.Buffer` only set these marks on anything but a plain tensor, and modules then overlook it.
    _is_param = property(fset=_refuse_mark)
    _is_buffer = property(fset=_refuse_mark)

    @property
    def is_meta(self) -> bool:
        """Whether the tensor is on the meta device."""
        return self.device.type == "meta"

    def is_floating_point(self) -> bool:
        """Tell whether the values are real floats."""
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        """Tell whether the values are complex."""
        return self.dtype.is_complex

    def copy_(self, src: Self, non_blocking: bool = False) -> Self:
        """Take the entries, fill value and `attrs` of `src`, and a copy of its values, as `load_state_dict` asks.

        The dtype and the device stay. Tensors that shared this one's values keep theirs.

        >>> SparseTensor([[0]], [1.0], (3,)).copy_(SparseTensor([[1, 2]], [5, 7])).to_dense()
        tensor([0., 5., 7.])
        """
        if not isinstance(src, HybridTensor) or src._is_masked != self._is_masked:
            raise InputError(f"src must be a {type(self).__name__} too, got a {type(src).__name__}")
        if src.shape != self.shape:
            raise InputError(f"src has shape {list(src.shape)}; it must have this tensor's, {list(self.shape)}")
        source: Any = src.to(self.device, self.dtype, non_blocking)
        # Equal entries keep their plans.
        structure = lookup.recognised(source._structure, self._structure)
        if self._unsorted is not None or isinstance(self._values, Parameter):
            # A module loads its parameters before its buffers.
            if structure is self._structure and torch.equal(self._entries(), source._entries()):
                return self
            raise InputError(
                "this tensor follows a Parameter, which other values would cut it off from; register it with "
                "persistent=False, or hold it in a pyhybrid.nn.HybridParameter"
            )
        source = source._each(structure, Tensor.clone)
        self._structure = structure
        self._members = source._members
        self._attrs = source._attrs
        return self._overwritten(source)
