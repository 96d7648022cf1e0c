"""Reductions over a dim, and coalescing."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Row, Workload, compiled, forward_only, with_backward, without_padding
from benchmarks.inputs import Source, pointers
from benchmarks.peers import built_for_the_device, installed
from benchmarks.sparse_products import CHANNELS
from pyhybrid import MaskedTensor, SparseTensor, coalesce


def _sparse(source: Source, aggr: str, dim: int, backward: bool) -> Workload:
    nodes, _, tuples = source.batch(128)
    X, index = SparseTensor(tuples, None, (nodes, nodes)), tuples[1 - dim].contiguous()
    counts, starts = torch.bincount(index, minlength=nodes).clamp_min(1)[:, None].float(), pointers(tuples[0], nodes)

    def plain(x: Tensor) -> Tensor:
        zeros = x.new_zeros(nodes, CHANNELS)
        if aggr == "max":
            return zeros.scatter_reduce_(0, index[:, None].expand_as(x), x, "amax", include_self=False)
        return zeros.index_add_(0, index, x) if aggr == "sum" else zeros.index_add_(0, index, x) / counts

    forms = {
        "pyhybrid": lambda x: X.with_values(x).reduce(aggr, dim),
        "scatter_reduce" if aggr == "max" else "index_add_": plain,
        "torch.compile": compiled(plain),
    }
    if dim == 1 and (torch_scatter := built_for_the_device("torch_scatter")):
        forms["torch_scatter"] = lambda x: torch_scatter.segment_csr(x, starts, reduce=aggr)
    return (with_backward if backward else forward_only)(forms, torch.randn(X.nnz, CHANNELS))


def _masked(aggr: str, backward: bool) -> Workload:
    nodes = torch.arange(40) < torch.randint(16, 41, (128, 1))
    mask = nodes[:, :, None] & nodes[:, None]
    padding, counts, empty = ~mask[..., None], mask.sum(2)[..., None].clamp_min(1).float(), ~nodes[..., None]

    def plain(x: Tensor) -> Tensor:
        if aggr == "max":
            return x.masked_fill(padding, -torch.inf).amax(2).masked_fill(empty, 0)
        return x.masked_fill(padding, 0).sum(2) if aggr == "sum" else x.masked_fill(padding, 0).sum(2) / counts

    forms = {
        "pyhybrid": lambda x: MaskedTensor(x, mask).reduce(aggr, 2).data,
        "masked_fill": plain,
        "torch.compile": compiled(plain),
    }
    x = torch.randn(*mask.shape, 64)
    return without_padding((with_backward if backward else forward_only)(forms, x), [x], mask)


def _coalesce() -> Workload:
    nodes = 100_000

    def by_torch(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        merged = torch.sparse_coo_tensor(indices, values, (nodes, nodes), check_invariants=False).coalesce()
        return merged.indices(), merged.values()

    forms = {"pyhybrid": coalesce, "torch.sparse": by_torch}
    if geometric := installed("torch_geometric"):
        forms["PyG"] = lambda indices, values: geometric.utils.coalesce(indices, values, nodes)
    indices = torch.randint(nodes, (2, 1_600_000))
    indices = torch.cat([indices, indices[:, :400_000]], 1)[:, torch.randperm(2_000_000)]
    return forward_only(forms, indices, torch.randn(2_000_000))


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    for aggr in ("sum", "mean", "max"):
        for dim in (0, 1):
            yield Row(f"sparse {aggr} over dim {dim}, forward", partial(_sparse, source, aggr, dim, False), 2)
        yield Row(f"sparse {aggr} over dim 1, with backward", partial(_sparse, source, aggr, 1, True))
    for aggr in ("sum", "mean", "max"):
        yield Row(f"masked {aggr}, half padding, forward", partial(_masked, aggr, False), 2)
        yield Row(f"masked {aggr}, half padding, with backward", partial(_masked, aggr, True))
    yield Row("coalesce, 2 million entries", _coalesce, 2)
