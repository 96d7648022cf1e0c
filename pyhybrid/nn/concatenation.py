"""Concatenations of tuples' and nodes' features, and affine maps of them that skip making them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, reduce_message
from pyhybrid._engine.linear import add_linear, linear
from pyhybrid._engine.messages import applying
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Full
from pyhybrid.sparse import SparseTensor

#: Part of a concatenation: `"ij"` and a row for each tuple, or `"i"` or `"j"` and a row for each node.
Part = tuple[str, Tensor]


def spread(X: SparseTensor, labels: str, nodes: Tensor) -> Tensor:
    """Give each tuple the row of its node `"i"` or `"j"`, or for `"ii"`, only the tuples on the diagonal."""
    batch = letters(X.sparse_dim - 2)
    equation = f"{batch}{labels[0]}->{batch}{'ii' if labels == 'ii' else 'ij'}"
    plan = lookup.plan_onto(equation, X._structure, Full(tuple(nodes.shape[:-1]), X.device))
    return aggregate(plan, nodes)


def _spread_sum(X: SparseTensor, nodes: dict[str, Tensor]) -> Tensor:
    """Give each tuple the row of its node `"i"`, that of `"j"`, or in one pass the sum of the two."""
    if len(nodes) == 1:
        return spread(X, *nodes.popitem())
    batch, rows = letters(X.sparse_dim - 2), Full(tuple(nodes["i"].shape[:-1]), X.device)
    plan = lookup.plan_onto(f"{batch}i,{batch}j->{batch}ij", X._structure, rows, rows)
    return reduce_message(plan, applying("add", (1, 2)), (nodes["i"], nodes["j"]))


def concatenated(X: SparseTensor, parts: Sequence[Part]) -> Tensor:
    """Return the concatenation, with one row for each entry of X."""
    return torch.cat([rows if labels == "ij" else spread(X, labels, rows) for labels, rows in parts], -1)


def affine(X: SparseTensor, parts: Sequence[Part], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply an affine map to a concatenation without making it. Node features are mapped before they are repeated."""
    blocks = list(zip(parts, weight.chunk(len(parts), 1), strict=True))
    of_nodes = {}
    for kind in ("i", "j"):
        chosen = [(rows, block) for (labels, rows), block in blocks if labels == kind]
        if chosen:
            nodes, matrix = (torch.cat(side, -1) for side in zip(*chosen, strict=True))
            of_nodes[kind], bias = linear(nodes, matrix, bias), None
    total = _spread_sum(X, of_nodes) if of_nodes else None
    for (labels, rows), block in blocks:
        if labels == "ij":
            total = linear(rows, block, bias) if total is None else add_linear(total, rows, block)
    assert total is not None
    return total
