"""Random bad input. Each call must give the right value or a clear error, and never reach a kernel unchecked."""

import contextlib
import io
import pickle
import random

import torch

import pyhybrid
from pyhybrid import InputError, SparseTensor
from tests import oracle


def _indices(rng, rows, count, bound):
    index = torch.randint(bound, (rows, count))
    if index.numel() and rng.random() < 0.4:
        index.view(-1)[rng.randrange(index.numel())] = rng.choice([-1, bound, 2**31, 2**32 + 1, -(2**63), 2**63 - 1])
    return rng.choice([index, index, index, index.int(), index.T, index.double(), index[None], index.T.contiguous().T])


def indices(rng):
    count = rng.randint(0, 4)
    index, values = _indices(rng, 2, count, 3), torch.randn(count + (rng.random() < 0.1))
    tensor = SparseTensor(index, values, (3, 3), is_coalesced=rng.random() < 0.2)
    assert ((index >= 0) & (index < 3)).all()
    oracle.close(tensor.sum(1), torch.zeros(3).index_add_(0, index[0].long(), values))


def segments(rng):
    index = _indices(rng, 1, 4, 3)[0]
    result = pyhybrid.torch_scatter_reduce(0, torch.ones(4), index, 3)
    oracle.close(result, torch.bincount(index, minlength=3))


def plans(rng):
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], torch.randn(3))
    terms = _indices(rng, rng.choice([3, 3, 3, 2]), rng.randint(0, 5), 3)
    result = pyhybrid.spspmm(A, 1, A, 0, tar_ind=A.indices, acd=terms)
    out, i, j = terms.long()
    oracle.close(result.values, torch.zeros(3).index_add_(0, out, A.values[i] * A.values[j]))


def equations(rng):
    parts = ["".join(rng.choices("ijk", k=rng.choice([2, 2, 2, 2, 1, 3]))) for _ in range(3)]
    text = list("{},{}->{}".format(*parts))
    if rng.random() < 0.3:
        text.insert(rng.randrange(len(text)), rng.choice([*",->.é1\0", "->", ".."]))
    a, b = (oracle.sample((rng.choice([2, 2, 2, 3]), 2)) for _ in range(2))
    kinds = [rng.choice(["sparse", "masked"]) for _ in range(2)]
    oracle.check(
        pyhybrid.contract("".join(text), a.build(kinds[0]), b.build(kinds[1])), oracle.contract("".join(text), a, b)
    )


def files(rng):
    file = io.BytesIO()
    torch.save(torch.stack([oracle.sample((3, 3)).build(rng.choice(["sparse", "masked"]))] * 2), file)
    content = bytearray(file.getvalue())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    try:
        tensor = torch.load(io.BytesIO(content))
    except (
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        OSError,
        AssertionError,
    ):
        return  # torch's own reader has many ways to refuse a file
    if hasattr(tensor, "_structure"):
        oracle.close(torch.sum(tensor, 1).to_dense(), tensor.to_dense().sum(1))


def run(seed):
    """Try one input of each kind, and return how many were accepted."""
    rng, accepted = random.Random(seed), 0
    torch.manual_seed(seed)
    for attempt in (indices, segments, plans, equations, files):
        with contextlib.suppress(InputError):
            attempt(rng)
            accepted += 1
    return accepted
