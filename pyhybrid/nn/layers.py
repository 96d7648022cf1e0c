"""The layers. `X[i, j]` is node j's feature in the subgraph of root i, and `A[k, j]` is the edge from k to j.

In the formulas, `|` concatenates, `MP(X)_ij = agg_k X_ik·A_kj`, `CP(X)_ij = agg_k A_ik·X_kj`,
`R(X)_i = pool_j X_ij` and `C(X)_j = pool_i X_ij`. A layer's `message` takes the place of `·`.

A new layer subclasses `Layer`, makes its modules in `_build`, and computes on sparse tensors in `_rows`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyhybrid import checks
from pyhybrid._engine.aggregate import is_integral
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract
from pyhybrid.masked import MaskedTensor
from pyhybrid.nn.concatenation import Part, affine, concatenated, spread
from pyhybrid.nn.messages import Message, product_of
from pyhybrid.nn.mlp import MLP, Norm, first_map
from pyhybrid.nn.packing import packed, unpacked
from pyhybrid.nn.submodules import is_plain, reset_children
from pyhybrid.sparse import SparseTensor


class Layer(nn.Module):
    """What all layers share. Each is built as `Layer(in_channels, out_channels)` and called as `layer(A, X)`.

    Args:
        in_channels: The size of X's dense dim.
        out_channels: That of the result.
        aggr: The reduction of messages.
        pool: The reduction of tuples to nodes.
        edge_channels: The size of A's features, to be mapped linearly to that of the messages. Without
            it, A has no values, one weight an edge, or features of the messages' size.
        message: What a feature `x` sends along an edge with the features `e`: `"product"` for `x * e`, `"gine"` for
            `relu(x + e)`, or a function or module of `(x, e)`, which gets `[..., channels]` and keeps x's size.
        depth: The number of linear maps in each `MLP`.
        norm: Their normalisation: `"batch"`, `"layer"`, None, or what makes a module from the number of channels.
        activation: Makes their activation's module.
        dropout: The probability that training zeroes a value after each activation.
    """

    #: The number of nodes in a tuple.
    order = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        aggr: str = "sum",
        pool: str = "mean",
        edge_channels: int | None = None,
        message: Message = "product",
        depth: int = 1,
        norm: Norm = "batch",
        activation: Callable[[], nn.Module] = nn.ReLU,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = checks.size(in_channels, "in_channels"), out_channels
        self.aggr, self.pool = checks.reduction(aggr, "aggr"), checks.reduction(pool, "pool")
        self._message_channels = self._build(
            lambda inputs, outputs: MLP(inputs, outputs, depth, norm, activation, dropout)
        )
        self.edge = None
        if edge_channels is not None and self._message_channels:
            self.edge = nn.Linear(checks.size(edge_channels, "edge_channels"), self._message_channels)
        product_of(message)
        self.message = message

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "message"):  # pickled by 0.1.0
            self.message = "product"

    def reset_parameters(self) -> None:
        """Draw new weights, those of a `message` module too, and forget the running statistics."""
        reset_children(self)

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        """Make the parameters. Return the size of the features that meet A's."""
        raise NotImplementedError

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        """Return one row for each entry of X."""
        raise NotImplementedError

    def forward[T: (SparseTensor, MaskedTensor)](self, A: SparseTensor | MaskedTensor, X: T) -> T:
        """Return new features on X's entries. `A` is `[*batch, n, n]` and `X` is `[*batch, n, n, in_channels]`."""
        self._check(X)
        shape, nodes = checks.instance(A, HybridTensor, "A")._structure.shape, X._structure.shape[-1]
        if shape[-2:] != (nodes, nodes) or len(shape) - 2 > len(X._structure.shape) - self.order:
            raise InputError(
                f"A has the structural shape {list(shape)} and X has {list(X._structure.shape)}; "
                f"{type(self).__name__} takes [*batch, n, n] and [*batch{', n' * self.order}]"
            )
        entries = packed(X)
        return unpacked(self._rows(self._edge_features(packed(A), X.dtype), entries), entries, X)

    def _edge_features(self, A: SparseTensor, dtype: torch.dtype) -> SparseTensor:
        """Check A's values, and return them as the messages take them."""
        if is_integral(A.dtype) and A.dtype is not torch.bool:
            raise InputError(f"A holds {A.dtype}; embed categories first, or use A.float() if they are weights")
        width = A.denseshape[0] if A.dense_dim else 1
        if self.edge is not None:
            # An adapter around the linear map need not tell its size.
            wanted = [getattr(self.edge, "in_features", width)]
        elif isinstance(self.message, str):
            wanted = [1, self._message_channels]
        else:
            wanted = [width]
        if A.dense_dim > 1 or width not in wanted:
            raise InputError(
                f"A has the dense shape {list(A.denseshape)}, and this layer takes [{wanted[-1]}]; "
                "build it with the edge_channels= that fits A, or without it for A with no features"
            )
        # Only the built-in product knows that no values mean ones, and that a weight serves all channels.
        if not A.dense_dim and (self.edge is not None or product_of(self.message) is not None):
            A = A.with_values(A._stored()[:, None])
        left_to_autocast = A.dtype is not torch.bool and torch.is_autocast_enabled(A.device.type)
        if A.values is not None and A.dtype != dtype and not left_to_autocast:
            A = A.to(dtype)
        return A if self.edge is None else A.tuplewiseapply(self.edge)

    def _check(self, X: Any) -> None:
        shape = checks.instance(X, HybridTensor, "X")._structure.shape
        if tuple(X.denseshape) != (self.in_channels,) or not X.dtype.is_floating_point:
            raise InputError(
                f"X holds {X.dtype} of dense shape {list(X.denseshape)}, and this layer takes floats of "
                f"[{self.in_channels}]; embed the sampler's values first"
            )
        if len(shape) < self.order or any(size != shape[-1] for size in shape[-self.order :]):
            raise InputError(f"X has the structural shape {list(shape)}; it must end in {self.order} equal sizes")

    def _passed(self, equation: str, x: Any, e: Any, onto: SparseTensor | MaskedTensor | None = None) -> Any:
        """Reduce the messages of `x` and `e`, which the equation names in that order."""
        out = contract(equation, x, e, onto=onto, aggr=self.aggr, product=product_of(self.message))
        if out.ndim != x.ndim or out.shape[-1] != x.shape[-1]:
            raise InputError(f"message must keep x's {x.shape[-1]} channels, but the result is {list(out.shape)}")
        return out

    def _inside(self, A: SparseTensor, X: SparseTensor) -> SparseTensor:
        """Return MP(X)."""
        return self._passed("...ik,...kj->...ij", X, A, onto=X)

    def _pooled(self, X: SparseTensor, kept: str) -> Tensor:
        """Return R(X) for `"i"`, and C(X) for `"j"`."""
        return X.reduce(self.pool, X.sparse_dim - (1 if kept == "i" else 2))

    def _joined(self, X: SparseTensor, *parts: Part) -> Tensor:
        """Return `f` of a concatenation."""
        f: Any = self.f
        first = first_map(f)
        if first is None:
            return f(concatenated(X, parts))
        return f.finish(affine(X, parts, first.weight, first.bias))

    def _options(self) -> str:
        return f"aggr={self.aggr!r}, pool={self.pool!r}"

    def extra_repr(self) -> str:
        """Describe the options."""
        options = f"{self.in_channels}, {self.out_channels}, {self._options()}"
        if isinstance(self.message, nn.Module) or self.message == "product":
            return options
        return f"{options}, message={self.message!r}"


def _diagonal(X: SparseTensor) -> Tensor:
    return X.diag([X.sparse_dim - 2, X.sparse_dim - 1])


class NGNNConv(Layer):
    """Nested GNN: `MP(f(X))`. Edge features have `out_channels`.

    >>> from pyhybrid.nn import NGNNConv
    >>> A = SparseTensor.from_edge_index([[0, 1], [1, 0]])
    >>> NGNNConv(4, 8)(A, SparseTensor([[0, 0, 1], [0, 1, 1]], torch.randn(3, 4))).shape
    torch.Size([2, 2, 8])
    """

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f = mlp(self.in_channels, self.out_channels)
        return self.out_channels

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        return self._inside(A, self.f(X))._stored()


class I2Conv(NGNNConv):
    """I²-GNN, on triples `[*batch, n, n, n, in_channels]`: `Y_ijl = agg_k f(X_ijk)·A_kl`."""

    order = 3

    def _inside(self, A: SparseTensor, X: SparseTensor) -> SparseTensor:
        return self._passed("...ijk,...kl->...ijl", X, A, onto=X)


class SSWLConv(Layer):
    """Subgraph Weisfeiler-Lehman: `f(X | MP(X) | CP(X))`."""

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f = mlp(3 * self.in_channels, self.out_channels)
        return self.in_channels

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        across = self._passed("...kj,...ik->...ij", X, A, onto=X)
        return self._joined(X, *[("ij", part._stored()) for part in (X, self._inside(A, X), across)])


class DSSGNNConv(Layer):
    """DSS-GNN: `f(MP(X)_ij | agg_k A_jk·C(X)_k)`."""

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f = mlp(2 * self.in_channels, self.out_channels)
        return self.in_channels

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        nodes = self._pooled(X, "j")
        # A plain operand has as many batch dims as the other one.
        if X.sparse_dim > A.sparse_dim:
            A = A[(None,) * (X.sparse_dim - A.sparse_dim)]
        shared = self._passed("...k,...jk->...j", nodes, A)
        return self._joined(X, ("ij", self._inside(A, X)._stored()), ("j", shared))


class GNNAKConv(Layer):
    """GNN as kernel: with `H = MP(g(X))`, `f(R(H)_i | H_ii | C(H)_j)`."""

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.g, self.f = mlp(self.in_channels, self.in_channels), mlp(3 * self.in_channels, self.out_channels)
        return self.in_channels

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        H = self._inside(A, self.g(X))
        return self._joined(X, ("i", self._pooled(H, "i")), ("i", _diagonal(H)), ("j", self._pooled(H, "j")))


class SUNConv(Layer):
    """Subgraph union network: with `H = MP(g(X))`, `f(L(X_ij | X_ii | X_jj | H_ij | C(X)_j | R(X)_i | C(H)_j))`.

    `L` is the affine map `on_diagonal` where `i = j`, and `off_diagonal` elsewhere.
    """

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        width = self.in_channels
        self.g, self.f = mlp(width, width), mlp(width, self.out_channels)
        self.on_diagonal, self.off_diagonal = nn.Linear(7 * width, width), nn.Linear(7 * width, width)
        return width

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        H, own = self._inside(A, self.g(X)), _diagonal(X)
        pooled = [("j", self._pooled(X, "j")), ("i", self._pooled(X, "i")), ("j", self._pooled(H, "j"))]
        parts = [("ij", X._stored()), ("i", own), ("j", own), ("ij", H._stored()), *pooled]
        # On the diagonal, everything is a node's feature.
        nodes = torch.cat([own, own, own, _diagonal(H), *[part for _, part in pooled]], -1)
        first, on, off = first_map(self.f), self.on_diagonal, self.off_diagonal
        if first is None or not all(is_plain(linear, nn.Linear) and linear.bias is not None for linear in (on, off)):
            is_diagonal = X._diagonal_flags()[:, None]
            return self.f(torch.where(is_diagonal, spread(X, "ii", on(nodes)), off(concatenated(X, parts))))
        # L and f's first map are multiplied into one.
        change = F.linear(nodes, first.weight @ (on.weight - off.weight), first.weight @ (on.bias - off.bias))
        total = affine(X, parts, first.weight @ off.weight, first(off.bias))
        return self.f.finish(total.add_(spread(X, "ii", change)))


class PPGNConv(Layer):
    """Provably powerful graph network: `agg_k f(X_ik)·g(X_kj)`. It reads the graph from X alone, and ignores `A`.

    Its `message` gets `f(X_ik)` as `x`, and `g(X_kj)` as `e`.
    """

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f, self.g = mlp(self.in_channels, self.out_channels), mlp(self.in_channels, self.out_channels)
        return 0

    def forward[T: (SparseTensor, MaskedTensor)](self, A: SparseTensor | MaskedTensor | None, X: T) -> T:
        """Return new features on X's entries. A masked product lists no terms, so a masked X stays masked for it."""
        self._check(X)
        entries = packed(X)
        left, right = (unpacked(mlp(entries._stored()), entries, X) for mlp in (self.f, self.g))
        return self._passed("...ik,...kj->...ij", left, right, onto=left)
