"""Pooling from tuples to nodes, and from nodes to graphs."""

from typing import Any

from torch import Tensor

from pyhybrid import checks
from pyhybrid.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.masked import MaskedTensor
from pyhybrid.products import spmm
from pyhybrid.sparse import SparseTensor


def pool_tuples(X: SparseTensor | MaskedTensor, aggr: str = "mean", batch_dims: int | None = None) -> Any:
    """Pool the tuples of each root node: `h[i] = aggr X[i, ...]`.

    A sparse `X` gives a plain `[N, channels]`, and a masked one a masked `[B, n, channels]`. `batch_dims` is
    the number of dims before the root's: by default 1 in a masked tensor of three masked dims or more, else 0.

    >>> from pyhybrid.nn import pool_tuples
    >>> pool_tuples(SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 3.0, 5.0]))
    tensor([2., 5.])
    """
    count = len(checks.instance(X, HybridTensor, "X")._structure.shape)
    root = (
        int(isinstance(X, MaskedTensor) and count > 2) if batch_dims is None else checks.size(batch_dims, "batch_dims")
    )
    if count < root + 2:
        raise InputError(f"X has {count} sparse or masked dims; tuples need two or more after {root} batch dims")
    return X.reduce(aggr, range(root + 1, count))


def pool_nodes(h: Any, nodes: SparseTensor | MaskedTensor, aggr: str = "sum") -> Tensor:
    """Pool each graph's node features into a plain `[B, channels]`. `nodes` is that of the `Batch`.

    >>> from pyhybrid.nn import pool_nodes
    >>> pool_nodes(torch.tensor([1.0, 2.0, 4.0]), SparseTensor([[0, 0, 1], [0, 1, 2]]))
    tensor([3., 4.])
    """
    if len(checks.instance(nodes, HybridTensor, "nodes")._structure.shape) != 2:
        raise InputError(f"nodes has shape {list(nodes.shape)}; pass the batch's nodes, which are [graphs, nodes]")
    # A node without tuples counts as zeros in both layouts.
    h = h.to_dense() if isinstance(h, HybridTensor) else checks.tensor(h, "h")
    if isinstance(nodes, SparseTensor):
        return spmm(nodes, 1, h, aggr)
    return nodes.with_values(h).reduce(aggr, 1).to_dense()
