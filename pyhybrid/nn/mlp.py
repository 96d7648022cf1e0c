"""The perceptron inside every layer."""

import numbers
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pyhybrid import checks
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.nn import batch_norm
from pyhybrid.nn.packing import packed, unpacked
from pyhybrid.nn.submodules import is_plain, mapped, reset_children

#: A name, None, or what makes a module from the number of channels.
Norm = str | Callable[[int], nn.Module] | None

_NORMS: dict[str | None, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm1d,
    "layer": nn.LayerNorm,
    None: nn.Identity,
}


def _is_torch_function(thing: Any) -> bool:
    return not isinstance(thing, type) and str(getattr(thing, "__module__", "")).startswith("torch")


def _is_factory(thing: object) -> bool:
    return callable(thing) and not isinstance(thing, nn.Module) and not _is_torch_function(thing)


def _norm_factory(norm: Norm) -> Callable[[int], nn.Module]:
    if isinstance(norm, str | None):
        if norm in _NORMS:
            return _NORMS[norm]
    elif _is_factory(norm):
        return norm
    raise InputError(f"norm is {norm!r}; use 'batch', 'layer', None, or a class such as torch.nn.RMSNorm")


class MLP(nn.Module):
    """`depth` times a linear map, a normalisation, an activation and dropout, on the last dim of any kind of tensor.

    Only a sparse or masked tensor's entries are computed, and only they enter the statistics.

    Args:
        in_channels: The size of the last dim.
        out_channels: That of the result, and of the hidden layers.
        depth: The number of linear maps.
        norm: `"batch"`, `"layer"`, None, or a class or function that makes a module from the number of channels.
        activation: Makes the activation's module.
        dropout: The probability that training zeroes a value after each activation.

    >>> from pyhybrid.nn import MLP
    >>> MLP(3, 8)(MaskedTensor.from_list([torch.ones(2, 3), torch.ones(1, 3)])).shape
    torch.Size([2, 2, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        norm: Norm = "batch",
        activation: Callable[[], nn.Module] = nn.ReLU,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        make_norm = _norm_factory(norm)
        if not _is_factory(activation):
            raise InputError(f"activation is {activation!r}; pass a class, such as torch.nn.ReLU")
        for name, size in (("in_channels", in_channels), ("out_channels", out_channels), ("depth", depth)):
            if checks.size(size, name) < 1:
                raise InputError(f"{name} is {size}; it must be at least 1")
        if not isinstance(dropout, numbers.Real) or not 0 <= dropout <= 1:
            raise InputError(f"dropout is {dropout!r}; it must be a probability, from 0 to 1")
        widths = [in_channels] + [out_channels] * (depth - 1)
        norms = [checks.instance(make_norm(out_channels), nn.Module, "what norm makes") for _ in widths]
        # Batch normalisation would subtract a bias again.
        bias = not isinstance(norms[0], nn.BatchNorm1d)
        self.linears: Any = nn.ModuleList(nn.Linear(width, out_channels, bias=bias) for width in widths)
        self.norms: nn.ModuleList = nn.ModuleList(norms)
        self.activations: nn.ModuleList = nn.ModuleList(activation() for _ in widths)
        self.dropout: nn.Module = nn.Dropout(dropout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "dropout"):  # pickled by 0.1.0
            self.dropout = nn.Dropout(0.0).train(self.training)

    def reset_parameters(self) -> None:
        """Draw new weights, and forget the running statistics."""
        reset_children(self)

    def forward(self, x: Any) -> Any:
        """Return a tensor of the same kind and entries."""
        entries = packed(x) if isinstance(x, HybridTensor) else None  # type: ignore[arg-type]
        rows = checks.tensor(x, "x") if entries is None else entries._stored()
        first = self.linears[0]
        # An adapter around the linear map need not tell its size.
        width = getattr(first, "in_features", rows.shape[-1] if rows.ndim else 1)
        if rows.shape[-1:] != (width,) or (entries is not None and not entries.dense_dim):
            raise InputError(f"the input has shape {list(x.shape)}; it must end in a dense dim of {width}")
        out = self.finish(mapped(first, rows.reshape(-1, width)))
        out = out.reshape(*rows.shape[:-1], out.shape[-1])
        return out if entries is None else unpacked(out, entries, x)

    def finish(self, rows: Tensor) -> Tensor:
        """Apply all that comes after the first linear map, to `[rows, out_channels]`."""
        for number, (norm, activation) in enumerate(zip(self.norms, self.activations, strict=True)):
            if number:
                rows = mapped(self.linears[number], rows)
            rows = self.dropout(batch_norm.activated(norm, activation, rows))
        return rows


def first_map(mlp: nn.Module) -> nn.Linear | None:
    """Return an MLP's first linear map, if a layer may apply its weights and `finish` in place of calling the two."""
    if isinstance(mlp, MLP) and is_plain(mlp, MLP) and is_plain(mlp.linears[0], nn.Linear):
        return mlp.linears[0]
    return None
