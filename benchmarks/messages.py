"""Products whose message is the user's own function, and products under `torch.func`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import OURS, Row, Workload, nbytes, with_backward
from benchmarks.inputs import Source
from benchmarks.sparse_products import CHANNELS, Message, gather_scatter, join_and_filter
from pyhybrid import SparseTensor, contract

ARITHMETIC: dict[str, Message] = {
    "relu(x + a)": lambda x, a: torch.relu(x + a),
    "(x - a)²": lambda x, a: (x - a).square(),
    "abs(x - a)": lambda x, a: (x - a).abs(),
    "x / (1 + a²)": lambda x, a: x / (1 + a * a),
    "where(a > 0, x · a, x / 2)": lambda x, a: torch.where(a > 0, x * a, 0.5 * x),
}
TRANSCENDENTAL: dict[str, Message] = {
    "exp(-(x - a)²)": lambda x, a: torch.exp(-(x - a).square()),
    "tanh(x + a)": lambda x, a: torch.tanh(x + a),
    "x · sigmoid(a)": lambda x, a: x * torch.sigmoid(a),
}


class _Product:
    """X·A or X·X onto X, on a batch of molecules."""

    def __init__(self, source: Source, square: bool) -> None:
        nodes, edges, tuples = source.batch(128)
        self.X = SparseTensor(tuples, None, (nodes, nodes))
        self.A = self.X if square else SparseTensor(edges, None, (nodes, nodes))
        self.terms = join_and_filter(tuples, tuples if square else edges, tuples, nodes)
        self.inputs = torch.randn(self.X.nnz, CHANNELS), torch.randn(self.A.nnz, CHANNELS)
        self.upstream = torch.randn(self.X.nnz, CHANNELS)

    def ours(self, message: Message | None) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the public call with that message, or with `*`."""

        def call(x: Tensor, a: Tensor) -> Tensor:
            X = self.X.with_values(x)
            return contract("ik,kj->ij", X, self.A.with_values(a), onto=X, product=message).values

        return call

    def workload(self, forwards: dict[str, Callable[[Tensor, Tensor], Tensor]]) -> Workload:
        """Return the calls with their backward passes."""
        return with_backward(forwards, *self.inputs, upstream=self.upstream)


def _against_peers(source: Source, message: Message) -> Workload:
    product = _Product(source, square=False)
    peers = gather_scatter(product.terms, product.X.nnz, "sum", message)
    return product.workload({OURS: product.ours(message), **peers})


def _against_our_product(source: Source, square: bool, message: Message) -> Workload:
    product = _Product(source, square)
    plain = gather_scatter(product.terms, product.X.nnz, "sum", message)["index_add_"]
    workload = product.workload({OURS: product.ours(message), "index_add_": plain})
    return workload._replace(yardsticks=product.workload({"our own *": product.ours(None)}).contenders)


def _functional_gradient(source: Source) -> Workload:
    product = _Product(source, square=False)
    forward = product.ours(None)
    leaves = [tensor.clone().requires_grad_() for tensor in product.inputs]

    def loss(x: Tensor, a: Tensor) -> Tensor:
        return torch.dot(forward(x, a).flatten(), product.upstream.flatten())

    contenders = {
        OURS: partial(torch.func.grad(loss, argnums=(0, 1)), *product.inputs),
        "our own backward": lambda: torch.autograd.grad(loss(*leaves), leaves),
    }
    return Workload(contenders, nbytes(product.inputs, product.upstream))


def rows(source: Source) -> Iterator[Row]:
    """Yield the workloads."""
    yield Row("relu(x + a) in X·A, with backward", partial(_against_peers, source, ARITHMETIC["relu(x + a)"]), 8, 2)
    for product, square in (("X·A", False), ("X·X", True)):
        for messages, target in ((ARITHMETIC, 0.6), (TRANSCENDENTAL, 0.25)):
            for name, message in messages.items():
                build = partial(_against_our_product, source, square, message)
                yield Row(f"message {name} in {product}, with backward", build, target)
    yield Row("torch.func.grad of X·A", partial(_functional_gradient, source), 0.6)
