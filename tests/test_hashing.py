import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhybrid import InputError, decodehash, decodehash_tight, indicehash, indicehash_tight


@st.composite
def points(draw):
    dims = draw(st.integers(1, 5))
    coordinate = st.integers(0, 2 ** (63 // dims) - 1)
    return dims, draw(st.lists(st.tuples(*[coordinate] * dims), max_size=8))


@given(points())
def test_hashes_keep_the_order_and_invert(drawn):
    dims, columns = drawn
    indices = torch.tensor(sorted(set(columns)), dtype=torch.long).view(-1, dims).T
    hashed = indicehash(indices)
    assert hashed.diff().gt(0).all()
    assert torch.equal(decodehash(hashed, dims), indices)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_tight_hashes_are_flat_positions(shape):
    indices = torch.ones(shape).nonzero().T
    hashed = indicehash_tight(indices.to(torch.int8), torch.tensor(shape))
    assert torch.equal(hashed, torch.arange(indices.shape[1]))
    assert torch.equal(decodehash_tight(hashed, shape), indices)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (indicehash, ([[2**31], [0]],), "holds 2147483648, out of range"),
        (indicehash, ([[-1], [0]],), "cannot be negative"),
        (indicehash, ([1, 2],), r"must be \[sparse_dim, nnz\]"),
        (decodehash, ([1], 0), "between 1 and 63"),
        (decodehash, ([2**62], 2), "out of range"),
        (indicehash_tight, ([[3], [0]], [3, 5]), "holds 3, out of range"),
        (indicehash_tight, ([[0], [0]], [3]), "one size a row"),
        (indicehash_tight, ([[0]] * 4, [100_000] * 4), r"at most 2\*\*63"),
        (decodehash_tight, ([15], [3, 5]), "holds 15, out of range"),
    ],
)
def test_limits(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
