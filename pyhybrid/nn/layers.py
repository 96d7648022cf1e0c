"""The layers. `X[i, j]` is node j's feature in the subgraph of root i, and `A[k, j]` is the edge from k to j.

In the formulas, `|` concatenates, `MP(X)_ij = agg_k X_ik·A_kj`, `CP(X)_ij = agg_k A_ik·X_kj`,
`R(X)_i = pool_j X_ij` and `C(X)_j = pool_i X_ij`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, is_integral
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Full
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract
from pyhybrid.masked import MaskedTensor
from pyhybrid.nn.mlp import MLP
from pyhybrid.nn.packing import packed, unpacked
from pyhybrid.sparse import SparseTensor

T = TypeVar("T", SparseTensor, MaskedTensor)
#: Part of a concatenation: `"ij"` and a row for each tuple, or `"i"` or `"j"` and a row for each node.
Part = tuple[str, Tensor]


class Layer(nn.Module):
    """What all layers share. Each is built as `Layer(in_channels, out_channels)` and called as `layer(A, X)`.

    Args:
        in_channels: The size of X's dense dim.
        out_channels: That of the result.
        aggr: The reduction of messages.
        pool: The reduction of tuples to nodes.
        edge_channels: The size of A's features, to be mapped linearly to that of the messages. Without
            it, A has no values, one weight an edge, or features of the messages' size.
        depth: The number of linear maps in each `MLP`.
        norm: Their normalisation: `"batch"`, `"layer"` or None.
        activation: Makes their activation's module.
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
        depth: int = 1,
        norm: str | None = "batch",
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = checks.size(in_channels, "in_channels"), out_channels
        self.aggr, self.pool = checks.reduction(aggr, "aggr"), checks.reduction(pool, "pool")
        self._message_channels = self._build(lambda inputs, outputs: MLP(inputs, outputs, depth, norm, activation))
        self.edge = None
        if edge_channels is not None and self._message_channels:
            self.edge = nn.Linear(checks.size(edge_channels, "edge_channels"), self._message_channels)

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        """Make the parameters. Return the size of the features that meet A's."""
        raise NotImplementedError

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        """Return one row for each entry of X."""
        raise NotImplementedError

    def forward(self, A: SparseTensor | MaskedTensor, X: T) -> T:
        """Return new features on X's entries. `A` is `[*batch, n, n]` and `X` is `[*batch, n, n, in_channels]`."""
        self._check(X)
        shape, nodes = checks.instance(A, HybridTensor, "A")._structure.shape, X._structure.shape[-1]
        if shape[-2:] != (nodes, nodes) or len(shape) - 2 > len(X._structure.shape) - self.order:
            raise InputError(
                f"A has the structural shape {list(shape)} and X has {list(X._structure.shape)}; "
                f"{type(self).__name__} takes [*batch, n, n] and [*batch{', n' * self.order}]"
            )
        edges, entries = packed(A), packed(X)
        wanted = [(), (1,), (self._message_channels,)] if self.edge is None else [(self.edge.in_features,)]
        if is_integral(edges.dtype) and edges.dtype is not torch.bool:
            raise InputError(f"A holds {edges.dtype}; embed categories first, or use A.float() if they are weights")
        if self.edge is not None and not edges.dense_dim and self.edge.in_features == 1:
            edges = edges.unsqueeze(-1)
        if tuple(edges.denseshape) not in wanted:
            raise InputError(
                f"A has the dense shape {list(edges.denseshape)}, and this layer takes {list(wanted[-1])}; "
                "build it with the edge_channels= that fits A, or without it for A with no features"
            )
        if self.edge is not None:
            edges = edges.tuplewiseapply(self.edge)
        elif edges.values is not None and edges.dtype != X.dtype and not torch.is_autocast_enabled(X.device.type):
            edges = edges.to(X.dtype)
        return unpacked(self._rows(edges, entries), entries, X)

    def _check(self, X: Any) -> None:
        shape = checks.instance(X, HybridTensor, "X")._structure.shape
        if tuple(X.denseshape) != (self.in_channels,) or not X.dtype.is_floating_point:
            raise InputError(
                f"X holds {X.dtype} of dense shape {list(X.denseshape)}, and this layer takes floats of "
                f"[{self.in_channels}]; embed the sampler's values first"
            )
        if len(shape) < self.order or any(size != shape[-1] for size in shape[-self.order :]):
            raise InputError(f"X has the structural shape {list(shape)}; it must end in {self.order} equal sizes")

    def _inside(self, A: SparseTensor, X: SparseTensor) -> SparseTensor:
        """Return MP(X)."""
        return contract("...ik,...kj->...ij", X, A, onto=X, aggr=self.aggr)

    def _pooled(self, X: SparseTensor, kept: str) -> Tensor:
        """Return R(X) for `"i"`, and C(X) for `"j"`."""
        return X.reduce(self.pool, X.sparse_dim - (1 if kept == "i" else 2))

    def _joined(self, X: SparseTensor, *parts: Part) -> Tensor:
        """Return `f` of a concatenation."""
        f: Any = self.f
        return f.finish(_affine(X, parts, f.linears[0].weight, f.linears[0].bias))

    def extra_repr(self) -> str:
        """Describe the options."""
        return f"{self.in_channels}, {self.out_channels}, aggr={self.aggr!r}, pool={self.pool!r}"


def _diagonal(X: SparseTensor) -> Tensor:
    return X.diag([X.sparse_dim - 2, X.sparse_dim - 1])


def _spread(X: SparseTensor, labels: str, nodes: Tensor) -> Tensor:
    """Give each tuple the row of its node `"i"` or `"j"`, or for `"ii"`, only the tuples on the diagonal."""
    batch = letters(X.sparse_dim - 2)
    equation = f"{batch}{labels[0]}->{batch}{'ii' if labels == 'ii' else 'ij'}"
    return aggregate(
        lookup.plan_onto(equation, X._structure, Full(tuple(nodes.shape[:-1]), X.device)), nodes, None, "sum"
    )


def _affine(X: SparseTensor, parts: Sequence[Part], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply an affine map to a concatenation without making it. Node features are mapped before they are repeated."""
    blocks = list(zip(parts, weight.chunk(len(parts), 1), strict=True))
    total = None
    for kind in ("i", "j"):
        chosen = [(rows, block) for (labels, rows), block in blocks if labels == kind]
        if chosen:
            nodes, matrix = (torch.cat(side, -1) for side in zip(*chosen, strict=True))
            term, bias = _spread(X, kind, F.linear(nodes, matrix, bias)), None
            total = term if total is None else total.add_(term)
    for (labels, rows), block in blocks:
        if labels == "ij":
            total = (
                F.linear(rows, block, bias)
                if total is None
                else total.addmm_(rows.to(total.dtype), block.T.to(total.dtype))
            )
    assert total is not None
    return total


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
        return contract("...ijk,...kl->...ijl", X, A, onto=X, aggr=self.aggr)


class SSWLConv(Layer):
    """Subgraph Weisfeiler-Lehman: `f(X | MP(X) | CP(X))`."""

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f = mlp(3 * self.in_channels, self.out_channels)
        return self.in_channels

    def _rows(self, A: SparseTensor, X: SparseTensor) -> Tensor:
        across = contract("...ik,...kj->...ij", A, X, onto=X, aggr=self.aggr)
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
        shared = contract("...jk,...k->...j", A, nodes, aggr=self.aggr)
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
        H, own, first = self._inside(A, self.g(X)), _diagonal(X), self.f.linears[0]
        pooled = [("j", self._pooled(X, "j")), ("i", self._pooled(X, "i")), ("j", self._pooled(H, "j"))]
        parts = [("ij", X._stored()), ("i", own), ("j", own), ("ij", H._stored()), *pooled]
        # L and f's first map are multiplied into one. On the diagonal, everything is a node's feature.
        on, off = self.on_diagonal, self.off_diagonal
        nodes = torch.cat([own, own, own, _diagonal(H), *[part for _, part in pooled]], -1)
        change = F.linear(nodes, first.weight @ (on.weight - off.weight), first.weight @ (on.bias - off.bias))
        total = _affine(X, parts, first.weight @ off.weight, first(off.bias))
        return self.f.finish(total.add_(_spread(X, "ii", change)))


class PPGNConv(Layer):
    """Provably powerful graph network: `agg_k f(X_ik)·g(X_kj)`. It reads the graph from X alone, and ignores `A`."""

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f, self.g = mlp(self.in_channels, self.out_channels), mlp(self.in_channels, self.out_channels)
        return 0

    def forward(self, A: SparseTensor | MaskedTensor | None, X: T) -> T:
        """Return new features on X's entries. A masked product lists no terms, so a masked X stays masked for it."""
        self._check(X)
        entries = packed(X)
        left, right = (unpacked(mlp(entries._stored()), entries, X) for mlp in (self.f, self.g))
        return contract("...ik,...kj->...ij", left, right, onto=left, aggr=self.aggr)
