"""The perceptron inside every layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pyhybrid import checks
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.nn import batch_norm
from pyhybrid.nn.packing import packed, unpacked

_NORMS: dict[str | None, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm1d,
    "layer": nn.LayerNorm,
    None: nn.Identity,
}


def _is_torch_function(thing: Any) -> bool:
    return not isinstance(thing, type) and str(getattr(thing, "__module__", "")).startswith("torch")


class MLP(nn.Module):
    """`depth` times a linear map, a normalisation and an activation, on the last dim of any kind of tensor.

    Only a sparse or masked tensor's entries are computed, and only they enter the statistics.

    Args:
        in_channels: The size of the last dim.
        out_channels: That of the result, and of the hidden layers.
        depth: The number of linear maps.
        norm: `"batch"`, `"layer"` or None.
        activation: Makes the activation's module.

    >>> from pyhybrid.nn import MLP
    >>> MLP(3, 8)(MaskedTensor.from_list([torch.ones(2, 3), torch.ones(1, 3)])).shape
    torch.Size([2, 2, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        norm: str | None = "batch",
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        if not isinstance(norm, str | None) or norm not in _NORMS:
            raise InputError(f"norm is {norm!r}; use 'batch', 'layer' or None")
        if isinstance(activation, nn.Module) or not callable(activation) or _is_torch_function(activation):
            raise InputError(f"activation is {activation!r}; pass a class, such as torch.nn.ReLU")
        for name, size in (("in_channels", in_channels), ("out_channels", out_channels), ("depth", depth)):
            if checks.size(size, name) < 1:
                raise InputError(f"{name} is {size}; it must be at least 1")
        widths = [in_channels] + [out_channels] * (depth - 1)
        # Batch normalisation would subtract a bias again.
        self.linears: Any = nn.ModuleList(nn.Linear(width, out_channels, bias=norm != "batch") for width in widths)
        self.norms = nn.ModuleList(_NORMS[norm](out_channels) for _ in widths)
        self.activations = nn.ModuleList(activation() for _ in widths)

    def forward(self, x: Any) -> Any:
        """Return a tensor of the same kind and entries."""
        entries = packed(x) if isinstance(x, HybridTensor) else None  # type: ignore[arg-type]
        rows, first = checks.tensor(x, "x") if entries is None else entries._stored(), self.linears[0]
        if rows.shape[-1:] != (first.in_features,) or (entries is not None and not entries.dense_dim):
            raise InputError(f"the input has shape {list(x.shape)}; it must end in a dense dim of {first.in_features}")
        out = self.finish(first(rows.reshape(-1, first.in_features))).view(*rows.shape[:-1], first.out_features)
        return out if entries is None else unpacked(out, entries, x)

    def finish(self, rows: Tensor) -> Tensor:
        """Apply all that comes after the first linear map, to `[rows, out_channels]`."""
        for number, (norm, activation) in enumerate(zip(self.norms, self.activations, strict=True)):
            rows = self.linears[number](rows) if number else rows
            rows = batch_norm.activated(norm, activation, rows)
        return rows
