"""Every kind of public call, on every case, beside the best way to do it with other libraries."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pyhybrid as ph
from benchmarks.harness import Contender, Row, Workload, nbytes
from benchmarks.inputs import Source
from benchmarks.sparse_products import installed, join_and_filter
from benchmarks.sweep_inputs import CASES, Case, Inputs

Forms = dict[str, Contender]


class Call(NamedTuple):
    """One kind of call."""

    forms: Callable[[Inputs], Forms]
    applies: Callable[[Case], bool]
    #: The attributes of `Inputs` that it must read in full. One that names none reads as much as it writes.
    reads: tuple[str, ...]

    def workload(self, inputs: Callable[[], Inputs]) -> Workload:
        """Return the contenders on a case's inputs."""
        contenders = self.forms(inputs())
        read = [getattr(inputs(), name) for name in self.reads] or contenders["pyhybrid"]()
        return Workload(contenders, nbytes(read))


CALLS: dict[str, Call] = {}


def _matrix(case: Case) -> bool:
    return len(case.shape) == 2


def _call(
    name: str, applies: Callable[[Case], bool] = lambda case: True, reads: tuple[str, ...] = ("values",)
) -> Callable[..., Any]:
    return lambda forms: CALLS.setdefault(name, Call(forms, applies, reads))


def _scattered(values: Tensor, index: Tensor, size: int, aggr: str, starts: Tensor | None) -> Forms:
    """Return the peers of a reduction by index."""
    wide, zeros = index.view(-1, *(1,) * (values.ndim - 1)).expand_as(values), (size, *values.shape[1:])
    name = {"max": "amax", "min": "amin", "mul": "prod"}.get(aggr, aggr)
    start = values.new_ones if aggr == "mul" else values.new_zeros
    forms = {
        "scatter_reduce": lambda: start(zeros).scatter_reduce_(
            0, wide, values, name, include_self=aggr in ("sum", "mul")
        )
    }
    if aggr == "sum":
        forms["index_add_"] = lambda: start(zeros).index_add_(0, index, values)
    if starts is not None and aggr != "mul" and (torch_scatter := installed("torch_scatter")):
        forms["torch_scatter"] = lambda: torch_scatter.segment_csr(values, starts, reduce=aggr)
    return forms


def _reduce(aggr: str, last: bool, s: Inputs) -> Forms:
    dims = list(range(len(s.shape) - 1)) if last else list(range(1, len(s.shape)))
    peers = _scattered(s.values, s.column if last else s.row, s.shape[-last], aggr, None if last else s.starts)
    return {"pyhybrid": lambda: s.A.reduce(aggr, dims), **peers}


for _aggr, _last in (("sum", False), ("sum", True), ("mean", False), ("max", False), ("min", True), ("mul", False)):
    _call(f"sparse {_aggr} to the {'last' if _last else 'first'} dim")(functools.partial(_reduce, _aggr, _last))


@_call("torch_scatter_reduce", reads=("values", "column"))
def _(s: Inputs) -> Forms:
    size = s.shape[-1]
    return {
        "pyhybrid": lambda: ph.torch_scatter_reduce(0, s.values, s.column, size),
        **_scattered(s.values, s.column, size, "sum", None),
    }


@_call("spmm, vector values", _matrix, reads=("values", "x"))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.spmm(s.A, 1, s.x),
        "index_add_": lambda: s.zeros(s.shape[0]).index_add_(0, s.row, s.values * s.x.index_select(0, s.column)),
    }


@_call("@, scalar values", _matrix, reads=("x",))
def _(s: Inputs) -> Forms:
    weights, x = s.values.reshape(s.A.nnz, -1)[:, 0].contiguous(), s.x.reshape(len(s.x), -1)
    A, column, starts = s.A.with_values(weights), s.column.int(), s.starts.int()
    forms = {
        "pyhybrid": lambda: A @ x,
        "embedding_bag": lambda: F.embedding_bag(
            column, x, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        ),
    }
    csr = torch.sparse_csr_tensor(starts, column, weights, s.shape)
    return forms if x.dtype is torch.bfloat16 else forms | {"torch CSR": lambda: csr @ x}


@_call("spspmm onto a pattern", lambda case: _matrix(case) and case.skew == 1 and case.entries < 1e6)
def _(s: Inputs) -> Forms:
    (out, i, j), target = join_and_filter(s.indices, s.indices, s.indices, s.shape[0]), s.A.indices
    return {
        "pyhybrid": lambda: ph.spspmm(s.A, 1, s.A, 0, tar_ind=target).values,
        "index_add_": lambda: s.zeros(s.A.nnz).index_add_(
            0, out, s.values.index_select(0, i) * s.values.index_select(0, j)
        ),
    }


@_call("contract, sampled", _matrix, reads=("x",))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.contract("i,j->ij", s.x, s.x, onto=s.A).values,
        "index_select": lambda: s.x.index_select(0, s.row).mul_(s.x.index_select(0, s.column)),
    }


@_call(
    "Bilinear.dot", lambda case: _matrix(case) and len(case.dense) == 1 and case.dense[0] < 64, reads=("values", "x")
)
def _(s: Inputs) -> Forms:
    dot = ph.Bilinear.dot(s.dense[0])
    return {
        "pyhybrid": lambda: ph.spmm(s.A, 1, s.x, product=dot),
        "index_add_": lambda: s.x.new_zeros(s.shape[0]).index_add_(
            0, s.row, (s.values * s.x.index_select(0, s.column)).sum(1)
        ),
    }


@_call("unpooling", reads=("x",))
def _(s: Inputs) -> Forms:
    last = len(s.shape) - 1
    return {
        "pyhybrid": lambda: s.A.unpooling_fromdense1dim(last, s.x).values,
        "index_select": lambda: s.x.index_select(0, s.column),
    }


@_call("diag", _matrix, reads=())
def _(s: Inputs) -> Forms:
    entries = (s.row == s.column).nonzero()[:, 0]
    rows = s.row[entries]
    return {
        "pyhybrid": s.A.diag,
        "index_copy_": lambda: s.zeros(s.shape[0]).index_copy_(0, rows, s.values.index_select(0, entries)),
    }


@_call("constructor", reads=("shuffled",))
def _(s: Inputs) -> Forms:
    indices, values = s.shuffled
    return {
        "pyhybrid": lambda: ph.SparseTensor(indices.clone(), values, s.shape).values,
        "torch.sparse": lambda: torch.sparse_coo_tensor(indices.clone(), values, s.A.shape).coalesce().values(),
    }


@_call("spspmm_ind", lambda case: _matrix(case) and case.skew == 1 and case.entries < 1e6, reads=("indices",))
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        counts = s.starts.diff()[s.column]
        i = torch.repeat_interleave(counts)
        j = torch.arange(len(i)) + (s.starts[s.column] + counts - counts.cumsum(0))[i]
        keys, order = (s.row[i] * s.shape[1] + s.column[j]).sort(stable=True)
        keys, out = keys.unique_consecutive(return_inverse=True)
        return torch.stack([keys // s.shape[1], keys % s.shape[1]]), torch.stack([out, i[order], j[order]])

    return {"pyhybrid": lambda: ph.spspmm_ind(s.indices, 1, s.indices, 0), "join in torch": plain}


@_call("hash and decode", reads=("indices",))
def _(s: Inputs) -> Forms:
    def plain() -> Tensor:
        keys = functools.reduce(lambda key, dim: key * s.shape[dim] + s.indices[dim], range(1, len(s.shape)), s.row)
        return torch.stack(torch.unravel_index(keys, s.shape))

    return {"pyhybrid": lambda: ph.decodehash_tight(ph.indicehash_tight(s.indices, s.shape), s.shape), "torch": plain}


@_call("ptr2batch", reads=("starts",))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.ptr2batch(s.starts, s.A.nnz),
        "repeat_interleave": lambda: torch.repeat_interleave(s.starts.diff(), output_size=s.A.nnz),
    }


@_call("+ on two patterns", reads=("A", "B"))
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: (s.A + s.B).values, "torch.sparse": lambda: (s.coo[0] + s.coo[1]).coalesce().values()}


@_call("spsphadamard", reads=("A",))
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: ph.spsphadamard(s.A, s.B).sum(None),
        "torch.sparse": lambda: (s.coo[0] * s.coo[1]).coalesce().values().sum(0),
    }


@_call("elementwise")
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: torch.relu(2 * s.A + s.A).values,
        "on the values": lambda: torch.relu(2 * s.values + s.values),
    }


@_call("catvalue", lambda case: bool(case.dense))
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: s.A.catvalue(s.A).values, "on the values": lambda: torch.cat([s.values, s.values], -1)}


@_call(
    "softmax", lambda case: _matrix(case) and case.dtype is not torch.bfloat16 and bool(installed("torch_geometric"))
)
def _(s: Inputs) -> Forms:
    softmax = installed("torch_geometric").utils.softmax
    return {
        "pyhybrid": lambda: s.A.softmax(1).values,
        "PyG, index": lambda: softmax(s.values, s.row, num_nodes=s.shape[0]),
        "PyG, ptr": lambda: softmax(s.values, ptr=s.starts),
    }


@_call("torch.max with positions", lambda case: _matrix(case) and bool(installed("torch_scatter")))
def _(s: Inputs) -> Forms:
    segment_max, columns = installed("torch_scatter").segment_max_csr, F.pad(s.column, (0, 1), value=-1)

    def peer() -> list[Tensor]:
        values, entries = segment_max(s.values, s.starts)
        return [values, columns[entries]]

    return {"pyhybrid": lambda: list(torch.max(s.A, 1)), "torch_scatter": peer}


@_call("var", _matrix)
def _(s: Inputs) -> Forms:
    counts = s.starts.diff().clamp_min(1).view(-1, *(1,) * len(s.dense)).to(s.values.dtype)

    def plain() -> Tensor:
        mean = s.zeros(s.shape[0]).index_add_(0, s.row, s.values) / counts
        return s.zeros(s.shape[0]).index_add_(0, s.row, (s.values - mean.index_select(0, s.row)).square_()) / counts

    return {"pyhybrid": lambda: s.A.var(1, correction=0), "index_add_": plain}


@_call("permute", lambda case: len(case.shape) > 1)
def _(s: Inputs) -> Forms:
    return {
        "pyhybrid": lambda: s.A.transpose(0, 1).values,
        "torch.sparse": lambda: s.coo[0].transpose(0, 1).coalesce().values(),
    }


@_call("index rows", reads=())
def _(s: Inputs) -> Forms:
    rows = torch.randperm(s.shape[0])[: s.shape[0] // 3].sort().values
    return {
        "pyhybrid": lambda: s.A[rows].values,
        "torch.sparse": lambda: s.coo[0].index_select(0, rows).coalesce().values(),
    }


@_call("cat", reads=("A", "B"))
def _(s: Inputs) -> Forms:
    return {"pyhybrid": lambda: torch.cat([s.A, s.B]).values, "torch.sparse": lambda: torch.cat(s.coo)._values()}


@_call("to_dense and from_dense", _matrix, reads=("M",))
def _(s: Inputs) -> Forms:
    A = s.M.to_sparse()
    indices = tuple(A.indices)

    def plain() -> Tensor:
        dense = A.values.new_zeros(A.shape).index_put_(indices, A.values)
        return dense[dense.reshape(*A.sparseshape, -1).any(-1).nonzero(as_tuple=True)]

    return {"pyhybrid": lambda: ph.SparseTensor.from_dense(A.to_dense(), 3).values, "index_put_": plain}


def _masked(aggr: str, dim: int, s: Inputs) -> Forms:
    data, padding = s.M._values, ~s.M.fullmask
    empty = padding.all(dim)
    plain = {
        "sum": lambda: data.masked_fill(padding, 0).sum(dim),
        "max": lambda: data.masked_fill(padding, -torch.inf).amax(dim).masked_fill_(empty, 0),
    }
    return {"pyhybrid": lambda: s.M.reduce(aggr, dim).data, "masked_fill": plain[aggr]}


for _aggr, _dim in itertools.product(("sum", "max"), (1, 2)):
    _call(f"masked {_aggr} over dim {_dim}", _matrix, reads=("M",))(functools.partial(_masked, _aggr, _dim))


@_call("mamamm", _matrix, reads=("M",))
def _(s: Inputs) -> Forms:
    data, padding, mask = s.M._values, ~s.M.fullmask, s.M.mask

    def plain() -> Tensor:
        filled = data.masked_fill(padding, 0)
        return torch.einsum("bik...,bkj...->bij...", filled, filled)

    return {"pyhybrid": lambda: ph.mamamm(s.M, 2, s.M, 1, mask).data, "einsum": plain}


@_call("masked softmax", lambda case: _matrix(case) and case.dtype is not torch.bfloat16, reads=("M",))
def _(s: Inputs) -> Forms:
    data, padding = s.M._values, ~s.M.fullmask
    return {
        "pyhybrid": lambda: s.M.softmax(2).data,
        "masked_fill": lambda: data.masked_fill(padding, -torch.inf).softmax(2).masked_fill_(padding, 0),
    }


@_call("batched_tensordot", _matrix, reads=("M",))
def _(s: Inputs) -> Forms:
    a, b = s.M._values.flatten(0, 1), s.M._values[0]
    return {
        "pyhybrid": lambda: ph.batched_tensordot(a, 2, 1, b, 2, 0),
        "einsum": lambda: torch.einsum("ik...,kj...->ij...", a, b),
    }


def rows(source: Source) -> Iterator[Row]:
    """Yield each call on each case that it applies to. A tiny call may take twice its peer's time, or 15 µs."""
    threads = torch.get_num_threads()
    for case in CASES:
        inputs = functools.cache(functools.partial(Inputs, case))
        torch.set_num_threads(case.threads or threads)
        tiny = case.entries <= 10
        for name, call in CALLS.items():
            if call.applies(case):
                yield Row(
                    f"{name}; {case.name}",
                    functools.partial(call.workload, inputs),
                    0.5 if tiny else 0.9,
                    tolerance=0.3 if case.dtype is torch.bfloat16 else 2e-3,
                    fast_enough=15e-6 if tiny else 0.0,
                )
    torch.set_num_threads(threads)
