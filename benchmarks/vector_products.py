"""Products whose elements are vectors."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Row, Workload, compiled, forward_only, nbytes, with_backward
from benchmarks.inputs import Source, random_graph
from benchmarks.peers import installed
from pyhybrid import Bilinear, SparseTensor, spmm

_CHANNELS, _DEGREES = 32, [0, 1, 2]


def _cross(channels: tuple[int, ...], backward: bool) -> Workload:
    nodes, product = 10_000, Bilinear.cross()
    row, column = indices = random_graph(nodes, 200_000)
    A = SparseTensor(indices, None, (nodes, nodes))

    def plain(a: Tensor, x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add_(0, row, torch.linalg.cross(a, x.index_select(0, column)))

    forms = {
        "pyhybrid": lambda a, x: spmm(A.with_values(a), 1, x, product=product),
        "linalg.cross": plain,
        "torch.compile": compiled(plain),
    }
    inputs = torch.randn(A.nnz, *(1,) * len(channels), 3), torch.randn(nodes, *channels, 3)
    return (with_backward if backward else forward_only)(forms, *inputs)


def _as_e3nn(features: Tensor) -> Tensor:
    return torch.cat([part.flatten(1) for part in features.split([1, 3, 5], -1)], 1)


def _convolution(backward: bool) -> Workload:
    nodes, o3 = 800, installed("e3nn.o3")
    row, column = indices = random_graph(nodes, 16_000)
    A, product = SparseTensor(indices, None, (nodes, nodes)), Bilinear.convolution(_DEGREES, _DEGREES, _DEGREES)
    paths = [
        (*p, "uvu", True) for p in itertools.product(_DEGREES, repeat=3) if abs(p[0] - p[1]) <= p[2] <= p[0] + p[1]
    ]
    node, edge = (o3.Irreps([(count, (degree, 1)) for degree in _DEGREES]) for count in (_CHANNELS, 1))
    theirs = o3.TensorProduct(node, edge, node, paths, shared_weights=False, internal_weights=False)

    def ours(a: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return spmm(A.with_values(a), 1, x, product=product.weighted(A.with_values(w)))

    def plain(a: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add_(0, row, theirs(x.index_select(0, column), a, w))

    # Each library gets the same numbers in its own layout.
    a, w = torch.randn(A.nnz, 9), torch.randn(A.nnz, len(paths), _CHANNELS)
    x, upstream = torch.randn(2, nodes, _CHANNELS, 9)

    def step(forward: object, upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
        out = forward(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream)] if backward else [out]

    own = [part.clone().requires_grad_(backward) for part in (a, x, w)]
    other = [part.clone().requires_grad_(backward) for part in (a, _as_e3nn(x), w.flatten(1))]
    contenders = {
        "pyhybrid": partial(step, ours, upstream, *own),
        "e3nn": partial(step, plain, _as_e3nn(upstream), *other),
    }
    return Workload(contenders, nbytes(own, upstream) if backward else nbytes(own))


def _one_layout(results: list[Tensor]) -> list[Tensor]:
    return [_as_e3nn(part) if part.shape[1:] == (_CHANNELS, 9) else part.flatten(1) for part in results]


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    yield Row("cross product, 16 channels, forward", partial(_cross, (16,), False), 15)
    yield Row("cross product, 16 channels, with backward", partial(_cross, (16,), True), None, 2)
    yield Row("cross product, 1 channel, forward", partial(_cross, (), False), 3)
    if installed("e3nn"):
        yield Row("Clebsch-Gordan convolution, forward", partial(_convolution, False), 10, None, _one_layout)
        yield Row("Clebsch-Gordan convolution, with backward", partial(_convolution, True), 8, 2, _one_layout)
