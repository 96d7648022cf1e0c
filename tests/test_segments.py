import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhybrid import InputError, coalesce, deg2batch, ptr2batch, torch_scatter_reduce
from tests import oracle
from tests.oracle import REDUCTIONS, Dense, close, sample


@pytest.mark.parametrize("aggr", REDUCTIONS)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_scatter(kernels, aggr, dim):
    x, index = sample((7,), (1, 3), "plain", grad=True), torch.tensor([3, 0, 3, 3, 1, 0, 3], dtype=torch.int32)
    membership = Dense(torch.ones(5, 7), index == torch.arange(5)[:, None])
    result = torch_scatter_reduce(dim, x.values.movedim(0, dim), index, 5, aggr)
    oracle.check(result.movedim(dim, 0), oracle.contract("ij,j->i", membership, x, aggr=aggr), [x.values])


@pytest.mark.parametrize("aggr", ["sum", "mean", "amax", "amin", "prod"])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5), (4, 1), (1, 5, 3), (4, 1, 3), (1, 1)])
def test_scatter_by_an_index_of_several_dims(aggr, dim, shape):
    src = torch.randn(4, 5, 3, dtype=torch.float64, requires_grad=True)
    index = torch.randint(3, shape, dtype=torch.int32)
    wide = index.long().view(*shape, *(1,) * (3 - len(shape))).expand_as(src)
    sizes = list(src.shape)
    sizes[dim] = 6
    expected = src.new_full(sizes, aggr == "prod").scatter_reduce(dim, wide, src, aggr, include_self=False)
    results = torch_scatter_reduce(dim, src, index, 6, aggr), expected
    close(*results)
    close(*[torch.autograd.grad(result.square().sum(), src)[0] for result in results])
    close(torch_scatter_reduce(dim, src, index, None, aggr), expected.narrow(dim, 0, int(index.max()) + 1))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 5, 1), (4, 1, 3), (4, 5, 3)])
def test_scatter_by_an_expanded_index(as_if_large, dim, shape):
    src = torch.randn(4, 5, 3, dtype=torch.float64)
    index = torch.randint(3, shape).expand_as(src)
    expected = src.new_zeros([6 if other == dim else size for other, size in enumerate(src.shape)])
    close(torch_scatter_reduce(dim, src, index, 6), expected.scatter_add(dim, index, src))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_scatter_by_an_empty_index_of_several_dims(shape):
    index = torch.zeros(shape, dtype=torch.long)
    assert torch.equal(torch_scatter_reduce(1, torch.ones(*shape, 2), index, 4), torch.zeros(shape[0], 4, 2))
    assert torch_scatter_reduce(1, torch.ones(shape), index, None).shape == (shape[0], 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_of_several_dims_is_checked_at_each_call(compiled):
    def scatter(src, index):
        return torch_scatter_reduce(1, src, index, 2)

    if compiled:
        scatter = torch.compile(scatter, backend="aot_eager", fullgraph=True)
    src = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    index = torch.tensor([[0, 0], [1, 0]])
    assert scatter(src, index).tolist() == [[3, 0], [4, 3]]
    index[0, 0] = 1
    assert scatter(src, index).tolist() == [[2, 1], [4, 3]]
    index[0, 0] = 2  # It must not land in the next line's groups.
    with pytest.raises(InputError, match="holds 2"):
        scatter(src, index)


def test_a_mask_is_not_taken_for_indices():
    with pytest.raises(InputError, match="nonzero"):
        torch_scatter_reduce(0, torch.ones(2), torch.tensor([True, False]), 2)


def test_bad_scatter(kernels):
    for index, message in [([0, 2], "ind holds 2"), ([0], "1 indices but src has size 2"), ([[0, 1]], "be a vector")]:
        with pytest.raises(InputError, match=message):
            torch_scatter_reduce(0, torch.ones(2), torch.tensor(index), 2, "sum")
    with pytest.raises(MemoryError):
        torch_scatter_reduce(0, torch.ones(1), torch.tensor([0]), 10**15, "sum")


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 5, 2**20, 2**40, 2**62])] * 3), max_size=20))
def test_coalesce(kernels, points):
    indices, values = torch.tensor(points, dtype=torch.long).view(-1, 3).T, torch.arange(len(points))
    merged, (sums, counts) = coalesce(indices, [values, torch.ones(len(points), 3)])
    expected = sorted(set(points))
    assert merged.T.tolist() == [list(point) for point in expected]
    assert sums.tolist() == [sum(n for n, other in enumerate(points) if other == point) for point in expected]
    assert counts[:, 0].tolist() == [points.count(point) for point in expected]
    assert coalesce(indices, values, "any")[1].tolist() == [points.index(point) for point in expected]
    assert coalesce(indices)[1] is None


@pytest.mark.large
@pytest.mark.parametrize("high", [3, 300, 300_000])
def test_coalesce_many_entries(kernels, high):
    indices, values = torch.randint(high, (2, 200_000)), torch.randint(9, (200_000,)).float()
    expected = torch.sparse_coo_tensor(indices, values, check_invariants=True).coalesce()
    merged, sums = coalesce(indices, values)
    assert torch.equal(merged, expected.indices())
    close(sums, expected.values())


def test_ptr2batch():
    assert ptr2batch(torch.tensor([0, 0, 2, 2, 3], dtype=torch.int32), 3).tolist() == [1, 1, 3]
    assert ptr2batch(torch.tensor([0]), 0).tolist() == []
    for ptr, size, message in [([1, 2], 2, "start at 0"), ([0, 2, 1], 1, "never fall"), ([0, 2], 3, "ends at 2")]:
        with pytest.raises(InputError, match=message):
            ptr2batch(torch.tensor(ptr), size)


def test_deg2batch():
    assert deg2batch(torch.tensor([0, 2, 0, 1], dtype=torch.int32), 3).tolist() == [1, 1, 3]
    assert deg2batch(torch.tensor([], dtype=torch.long)).tolist() == []
    for deg, size, message in [([2, -1], None, "holds -1"), ([2, 1], 4, "adds up to 3"), ([[1]], 1, "groups")]:
        with pytest.raises(InputError, match=message):
            deg2batch(torch.tensor(deg), size)
