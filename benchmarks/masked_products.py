"""Products with masked tensors."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Row, Workload, compiled, forward_only, with_backward, without_padding
from benchmarks.inputs import Source
from benchmarks.sparse_products import CHANNELS, gather_scatter
from pyhybrid import MaskedTensor, SparseTensor, mamamm, spmamm


def _mamamm(mask: Tensor, channels: int, backward: bool) -> Workload:
    padding, full = ~mask[..., None], bool(mask.all())

    def einsum(x: Tensor, y: Tensor) -> Tensor:
        # Zeros in the operands' padding leave zeros in the result's.
        if not full:
            x, y = x.masked_fill(padding, 0), y.masked_fill(padding, 0)
        return torch.einsum("bikc,bkjc->bijc", x, y)

    forms = {
        "pyhybrid": lambda x, y: mamamm(MaskedTensor(x, mask), 2, MaskedTensor(y, mask), 1, mask).data,
        "einsum": einsum,
        "torch.compile": compiled(einsum),
    }
    x, y = torch.randn(2, *mask.shape, channels)
    if backward:
        upstream = torch.randn_like(x)
        return without_padding(with_backward(forms, x, y, upstream=upstream), [x, y, upstream], mask)
    return without_padding(forward_only(forms, x, y), [x, y], mask)


def _spmamm(source: Source) -> Workload:
    adjacency, mask = source.padded(128)
    A, size = SparseTensor(adjacency.nonzero().T, None, mask.shape), mask.shape[1]
    graph, k, j = A.indices
    edge, root = mask[graph, :, k].nonzero().T
    start = (graph[edge] * size + root) * size
    terms = torch.stack([start + j[edge], start + k[edge], edge])
    peers = gather_scatter(terms[:, terms[0].argsort(stable=True)], mask.numel(), "sum")
    forms = {"pyhybrid": lambda x, a: spmamm(A.with_values(a), 1, MaskedTensor(x, mask), 2).data}
    for name, peer in peers.items():
        forms[name] = lambda x, a, peer=peer: peer(x.view(-1, CHANNELS), a).view(x.shape)
    x, upstream = torch.randn(2, *mask.shape, CHANNELS)
    workload = with_backward(forms, x, torch.randn(A.nnz, CHANNELS), upstream=upstream)
    return without_padding(workload, [x, upstream], mask)


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    yield Row("mamamm, 32 molecules, forward", lambda: _mamamm(source.padded(32)[1], 64, False), 4)
    yield Row("mamamm, 32 molecules, with backward", lambda: _mamamm(source.padded(32)[1], 64, True), None, 2)
    yield Row(
        "mamamm, full 256 × 256, forward", lambda: _mamamm(torch.ones(2, 256, 256, dtype=torch.bool), 64, False), 1
    )
    yield Row("spmamm, molecules, with backward", partial(_spmamm, source), 5, 2)
