"""Inputs that nothing was tuned to, and the modes in which they are used."""

import enum
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.graphblas import PACKAGE
from benchmarks.harness import GRAPHBLAS, Contender, renewed
from benchmarks.inputs import Source, pointers
from pyhybrid import MaskedTensor, SparseTensor, coalesce

#: Up to here, a call's time is Python's.
_MOST_TINY_ENTRIES = 1000


class Mode(enum.StrEnum):
    """How a call is made."""

    #: Plans exist, and peers have precomputed whatever depends only on the indices.
    WARM = "warm"
    #: Pyhybrid meets new indices. Peers have their own stored format, and nothing more.
    FIRST = "first call"
    #: Warm, and with the gradients of all operands.
    BACKWARD = "with backward"


_WARM, _ALL = (Mode.WARM,), tuple(Mode)
_AND_FIRST, _AND_BACKWARD = (Mode.WARM, Mode.FIRST), (Mode.WARM, Mode.BACKWARD)


@dataclass(frozen=True)
class Case:
    """A tensor with random values, and unless `indices` are given, random entries. A `skew` above 1 makes hubs."""

    name: str
    entries: int
    shape: tuple[int, ...]
    dense: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    skew: float = 1
    strided: bool = False
    threads: int | None = None
    modes: tuple[Mode, ...] = _WARM
    indices: Tensor | None = field(default=None, compare=False)

    @property
    def tiny(self) -> bool:
        """Whether a call has next to nothing to compute."""
        return self.entries <= _MOST_TINY_ENTRIES

    @property
    def width(self) -> int:
        """The number of values in an entry."""
        return math.prod(self.dense)

    @functools.cached_property
    def terms(self) -> float:
        """About how many terms A·A has. Infinite if there is no such product, or if random hubs make it huge."""
        if len(self.shape) != 2 or self.shape[0] != self.shape[1] or self.skew != 1:
            return math.inf
        if self.indices is None:
            return self.entries**2 / self.shape[0]
        leaving, arriving = (torch.bincount(ends, minlength=self.shape[0]) for ends in self.indices)
        return int((leaving * arriving).sum())


# To keep the sweep short, the other two modes get only the cases that stress them. The cost of a first call depends on
# the pattern, and shows most beside narrow values. That of a backward pass depends on the width, and on long columns.
RANDOM_CASES = (
    Case("ten entries", 10, (5, 5), (3,), modes=_ALL),
    Case("ten million entries", 10_000_000, (700_000, 700_000)),
    Case("1 channel", 900_000, (70_000, 70_000), (1,), modes=_AND_FIRST),
    Case("3 channels", 700_000, (90_000, 90_000), (3,)),
    Case("17 channels", 300_000, (40_000, 40_000), (17,), modes=_ALL),
    Case("512 channels", 15_000, (2500, 2500), (512,)),
    Case("hubs", 400_000, (30_000, 30_000), (24,), skew=4, modes=_AND_BACKWARD),
    Case("mostly empty rows", 60_000, (900_000, 900_000), (6,), modes=_AND_FIRST),
    Case("1 sparse dim", 400_000, (3_000_000,), (5,)),
    Case("3 sparse dims", 400_000, (300, 250, 400), (12,), modes=_ALL),
    Case("4 sparse dims", 400_000, (40, 50, 30, 90), (12,)),
    Case("float64", 300_000, (40_000, 40_000), (20,), torch.float64),
    Case("bfloat16", 300_000, (40_000, 40_000), (48,), torch.bfloat16),
    Case("strided values", 300_000, (40_000, 40_000), (20,), strided=True),
    Case("one thread", 300_000, (40_000, 40_000), (40,), threads=1),
)


def cases(source: Source) -> Iterator[Case]:
    """Yield the random cases, then the source's graphs and matrices, with a scalar for each entry."""
    yield from RANDOM_CASES
    for name, (edges, nodes) in source.networks.items():
        modes = _ALL if edges is source.network.edge_index else _AND_FIRST
        yield Case(name, edges.shape[1], (nodes, nodes), modes=modes, indices=edges)
    yield from map(_matrix_market, source.matrices)


def _matrix_market(path: Path) -> Case:
    from scipy.io import mmread

    with torch.device("cpu"):
        A = SparseTensor.from_scipy(mmread(path, spmatrix=False))
    modes = _AND_FIRST if A.nnz > _MOST_TINY_ENTRIES else _WARM
    return Case(path.stem, A.nnz, A.sparseshape, modes=modes, indices=A.indices)


class Inputs:
    """A case's tensors for one mode, each made on first need.

    Only pyhybrid's call uses `A`, `B`, `W` and `M`, and it reads them anew each time, since `renew` replaces them.
    """

    def __init__(self, case: Case, mode: Mode) -> None:
        self.case = case
        self.mode = mode
        self.shape, self.dense = case.shape, case.dense
        self.indices = self._random_indices() if case.indices is None else case.indices.to(torch.get_default_device())
        self.row, self.column = self.indices[0], self.indices[-1]
        self.nnz = len(self.row)
        self.values = self.random(self.nnz)
        self.A = SparseTensor(self.indices, self.values, self.shape)
        #: How to renew the arguments of the present call.
        self.renewals: list[Callable[[], None]] = []

    def _random_indices(self) -> Tensor:
        spots = torch.rand(len(self.shape), self.case.entries, dtype=torch.float64) ** self.case.skew
        return coalesce((spots * torch.tensor(self.shape)[:, None]).long())[0]

    def random(self, *rows: int) -> Tensor:
        """Return values of the case's dense shape, dtype and strides."""
        if self.mode is Mode.BACKWARD:
            # Libraries share out the gradient of a tied maximum differently, so these have no ties.
            return torch.randn(*rows, *self.dense, dtype=self.case.dtype, requires_grad=True)
        # Sums of small integers are exact.
        values = torch.randint(-2, 3, (*rows, *self.dense)).to(self.case.dtype)
        return torch.stack([values, values], -1)[..., 0] if self.case.strided else values

    def zeros(self, *rows: int) -> Tensor:
        """Return a peer's empty result."""
        return self.values.new_zeros(rows + self.dense)

    def precomputed[T](self, compute: Callable[[], T]) -> Callable[[], T]:
        """Let a peer keep what it derives from the indices, except on a first call."""
        return compute if self.mode is Mode.FIRST else functools.cache(compute)

    def argument(self, given: Any, copy: Callable[[Any], Any] = torch.clone) -> Callable[[], Any]:
        """Return a function that gives pyhybrid's argument: `given`, or on first calls a new copy of it each time."""
        current = given

        def renew() -> None:
            nonlocal current
            current = copy(given)

        self.renewals.append(renew)
        return lambda: current

    def renew(self) -> None:
        """Put pyhybrid's operands on new patterns and masks."""
        for name in vars(self).keys() & {"A", "B", "W", "M"}:
            setattr(self, name, renewed(getattr(self, name)))
        for renew in self.renewals:
            renew()

    @property
    def suits_libraries(self) -> bool:
        """Whether MKL, SciPy and GraphBLAS can compete on `W`. They have no gradients, and no bfloat16."""
        return len(self.shape) == 2 and self.mode is not Mode.BACKWARD and self.case.dtype is not torch.bfloat16

    @property
    def scalar(self) -> bool:
        """Whether they can also compete on `A`, since it has one value an entry."""
        return self.suits_libraries and self.case.width == 1

    def libraries(
        self, scipy: Callable[..., Any] | None = None, graphblas: Callable[..., Any] | None = None, both: bool = False
    ) -> dict[str, Contender]:
        """Return those of the two libraries that can compete. Each is called on its form of A, or of A and B."""
        forms = {}
        for name, package, function, convert in (
            ("SciPy", "scipy", scipy, peers.as_scipy),
            (GRAPHBLAS, PACKAGE, graphblas, peers.as_graphblas),
        ):
            if function and self.scalar and peers.on_the_cpu(package):
                operands = [self.A, self.B] if both else [self.A]
                forms[name] = functools.partial(
                    function, *[convert(X.with_values(X.values.flatten())) for X in operands]
                )
        return forms

    def by_sorting(self, peer: Contender) -> dict[str, Contender]:
        """Return a peer from torch.sparse that sorts all entries, unless it would take seconds to lose to SciPy."""
        hopeless = self.case.entries > 1e6 and self.scalar and peers.on_the_cpu("scipy")
        return {} if hopeless else {"torch.sparse": peer}

    @functools.cached_property
    def starts(self) -> Tensor:
        """The CSR pointers of the first dim."""
        return pointers(self.row, self.shape[0])

    @functools.cached_property
    def x(self) -> Tensor:
        """One row for each position of the last sparse dim."""
        return self.random(self.shape[-1])

    @functools.cached_property
    def y(self) -> Tensor:
        """One row for each position of the first sparse dim."""
        return self.random(self.shape[0])

    @functools.cached_property
    def weights(self) -> Tensor:
        """A scalar for each entry."""
        return self.values.detach().reshape(self.nnz, -1)[:, 0].clone().requires_grad_(self.mode is Mode.BACKWARD)

    @functools.cached_property
    def W(self) -> SparseTensor:
        """A's entries with those scalars."""
        return self.A.with_values(self.weights)

    @functools.cached_property
    def B(self) -> SparseTensor:
        """Another tensor, which has half of A's entries and as many others."""
        indices = coalesce(torch.cat([self.indices[:, ::2], self._random_indices()[:, ::2]], 1))[0]
        return SparseTensor(indices, self.random(indices.shape[1]), self.shape)

    @functools.cached_property
    def other_values(self) -> Tensor:
        """B's values."""
        return self.B.values

    @functools.cached_property
    def coo(self) -> tuple[Tensor, Tensor]:
        """A and B in torch's COO layout."""
        return self.A.to_torch_sparse_coo(), self.B.to_torch_sparse_coo()

    @functools.cached_property
    def shuffled(self) -> tuple[Tensor, Tensor]:
        """A's entries in random order, some of them twice."""
        order = torch.randint(self.nnz, (self.nnz,))
        return self.indices[:, order], self.values[order]

    @functools.cached_property
    def mask(self) -> Tensor:
        """That of a padded batch of matrices with about as many elements as A has."""
        size = min(max(round(self.case.entries ** (1 / 3)), 2), 48)
        count = math.ceil(min(self.case.entries, 2_000_000) / size**2)
        valid = torch.arange(size) < torch.randint(size // 2, size + 1, (count, 1))
        return valid[:, :, None] & valid[:, None]

    @functools.cached_property
    def padded(self) -> Tensor:
        """The batch's values, padding included."""
        return self.random(*self.mask.shape)

    @functools.cached_property
    def padding(self) -> Tensor:
        """True at the padding. It broadcasts against the values."""
        return ~self.mask.view(*self.mask.shape, *(1,) * len(self.dense))

    @functools.cached_property
    def M(self) -> MaskedTensor:
        """The batch as a masked tensor."""
        return MaskedTensor(self.padded, self.mask)
