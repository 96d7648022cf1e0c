"""Pooling from tuples to nodes, and from nodes to graphs."""

from typing import Any

from torch import Tensor

from pyhybrid import checks
from pyhybrid._tensor.base import HybridTensor, as_plain
from pyhybrid.backend.products import spmm
from pyhybrid.checks import InputError
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor


def _padded(nodes: Any) -> bool:
    if len(checks.instance(nodes, HybridTensor, "nodes")._structure.shape) != 2:
        raise InputError(f"nodes has shape {list(nodes.shape)}; pass the batch's nodes, which are [graphs, nodes]")
    return isinstance(nodes, MaskedTensor)


def pool_tuples(X: SparseTensor | MaskedTensor, nodes: SparseTensor | MaskedTensor, aggr: str = "mean") -> Any:
    """Pool the tuples of each root node: `h[i] = aggr X[i, ...]`, which is 0 for a node without any.

    `nodes` is that of the `Batch`. The result is laid out as its `x` is: plain `[N, channels]`, or masked
    `[B, n, channels]`.

    >>> from pyhybrid.nn import pool_tuples
    >>> pool_tuples(SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 3.0, 5.0]), SparseTensor([[0, 0], [0, 1]]))
    tensor([2., 5.])
    """
    shape, roots = checks.instance(X, HybridTensor, "X")._structure.shape, 1 + _padded(nodes)
    if len(shape) <= roots or shape[:roots] != nodes._structure.shape[-roots:]:
        raise InputError(f"X has the structural shape {list(shape)}, which is not tuples of {list(nodes.shape)} nodes")
    h = as_plain(X.reduce(aggr, range(roots, len(shape))))
    return nodes.with_values(h) if roots == 2 else h


def pool_nodes(h: Any, nodes: SparseTensor | MaskedTensor, aggr: str = "sum") -> Tensor:
    """Pool each graph's node features into a plain `[B, channels]`. `nodes` is that of the `Batch`.

    >>> from pyhybrid.nn import pool_nodes
    >>> pool_nodes(torch.tensor([1.0, 2.0, 4.0]), SparseTensor([[0, 0, 1], [0, 1, 2]]))
    tensor([3., 4.])
    """
    padded = _padded(nodes)
    if isinstance(h, HybridTensor) and len(h._structure.shape) > 1 + padded:
        raise InputError(f"h has the structural shape {list(h._structure.shape)}; pool tuples with pool_tuples first")
    h = h.to_dense() if isinstance(h, HybridTensor) else checks.tensor(h, "h")
    return (
        spmm(nodes, 1, h, aggr) if isinstance(nodes, SparseTensor) else nodes.with_values(h).reduce(aggr, 1).to_dense()
    )
