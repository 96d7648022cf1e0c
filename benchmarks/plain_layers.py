"""The seven layers in plain torch, on precomputed indices, with the parameters of pyhybrid's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.sparse_products import join_and_filter
from pyhybrid import nn


class Indices(NamedTuple):
    """All that the layers need to know about a batch. `inside`, `across` and `square` are terms sorted by output."""

    nodes: int
    edges: Tensor
    tuples: Tensor
    inside: Tensor
    across: Tensor
    square: Tensor
    diagonal: Tensor
    row_counts: Tensor
    column_counts: Tensor


def precomputed(nodes: int, edges: Tensor, tuples: Tensor) -> Indices:
    """List the terms of every product. For triples, the first two nodes count as one root."""
    pairs = tuples[-2:] if len(tuples) == 2 else torch.stack([(tuples[0] * nodes + tuples[1]), tuples[2]])
    inside = join_and_filter(pairs, edges, pairs, nodes)
    across, square = (
        join_and_filter(left, pairs, pairs, nodes) if len(tuples) == 2 else inside for left in (edges, pairs)
    )
    counts = [torch.bincount(row, minlength=nodes).clamp_min(1)[:, None].float() for row in tuples[:2]]
    return Indices(nodes, edges, tuples, inside, across, square, (tuples[0] == tuples[1]).nonzero()[:, 0], *counts)


def _mlp(module: nn.MLP, x: Tensor) -> Tensor:
    for linear, norm, activation in zip(module.linears, module.norms, module.activations, strict=True):
        x = norm(linear(x))
        x = x.relu_() if isinstance(activation, torch.nn.ReLU) else activation(x)
    return x


def _product(terms: Tensor, x: Tensor, y: Tensor, rows: int) -> Tensor:
    return x.new_zeros(rows, x.shape[1]).index_add_(
        0, terms[0], x.index_select(0, terms[1]) * y.index_select(0, terms[2])
    )


def pooled(at: Indices, x: Tensor, dim: int) -> Tensor:
    """Return the mean over each root's tuples for `dim=0`, and over each node's for `dim=1`."""
    return x.new_zeros(at.nodes, x.shape[1]).index_add_(0, at.tuples[dim], x) / (at.row_counts, at.column_counts)[dim]


def forward(layer: Any, at: Indices, a: Tensor, x: Tensor) -> Tensor:
    """Return the layer's formula on rows of edge and tuple features."""

    def spread(nodes: Tensor, dim: int) -> Tensor:
        return nodes.index_select(0, at.tuples[dim])

    if isinstance(layer, nn.NGNNConv):
        return _product(at.inside, _mlp(layer.f, x), a, len(x))
    if isinstance(layer, nn.PPGNConv):
        return _product(at.square, _mlp(layer.f, x), _mlp(layer.g, x), len(x))
    h = _product(at.inside, _mlp(layer.g, x) if hasattr(layer, "g") else x, a, len(x))
    if isinstance(layer, nn.SSWLConv):
        return _mlp(layer.f, torch.cat([x, h, _product(at.across, a, x, len(x))], 1))
    if isinstance(layer, nn.DSSGNNConv):
        messages = a * pooled(at, x, 1).index_select(0, at.edges[1])
        shared = x.new_zeros(at.nodes, x.shape[1]).index_add_(0, at.edges[0], messages)
        return _mlp(layer.f, torch.cat([h, spread(shared, 1)], 1))
    if isinstance(layer, nn.GNNAKConv):
        roots = torch.cat([pooled(at, h, 0), h.index_select(0, at.diagonal)], 1)
        return _mlp(layer.f, torch.cat([spread(roots, 0), spread(pooled(at, h, 1), 1)], 1))
    own = x.index_select(0, at.diagonal)
    nodes = [spread(pooled(at, x, 1), 1), spread(pooled(at, x, 0), 0), spread(pooled(at, h, 1), 1)]
    joined = torch.cat([x, spread(own, 0), spread(own, 1), h, *nodes], 1)
    mapped = layer.off_diagonal(joined).index_copy_(
        0, at.diagonal, layer.on_diagonal(joined.index_select(0, at.diagonal))
    )
    return _mlp(layer.f, mapped)
