"""The samplers on some roots of one large graph."""

import functools

import pytest
import torch
from torch.testing import assert_close

from pyhybrid import InputError, SparseTensor, nn
from pyhybrid.data import EdgeRooted, KHop, ShortestPaths, subgraphs
from tests.conftest import require

samplers = pytest.mark.parametrize("sampler", [KHop(0), KHop(2), EdgeRooted(0), EdgeRooted(1)], ids=str)


def random_graph(nodes, edges):
    return SparseTensor(torch.randint(nodes, (2, edges)), None, (nodes, nodes))


@samplers
@pytest.mark.parametrize("nodes", [30, 3000])
@pytest.mark.parametrize("roots", [[], [7], [29, 3, 3, 0, 11]])
def test_roots_keep_their_own_tuples(sampler, nodes, roots):
    A = random_graph(nodes, 2 * nodes)
    whole = sampler(A)
    mask = torch.zeros(nodes, dtype=torch.bool)
    mask[roots] = True
    kept = mask[whole.indices[0]]
    for given in (roots, set(roots), mask, torch.tensor(roots, dtype=torch.int32)):
        X = sampler(A, roots=given)
        assert X.shape == whole.shape
        assert_close([X.indices, X.values], [whole.indices[:, kept], whole.values[kept]])


@pytest.mark.parametrize(("nodes", "spacing"), [(6000, 1), (6000, 4096), (1500, 1)])
def test_subgraphs_that_outgrow_the_first_table_equal_scipys(nodes, spacing):
    A, roots = random_graph(nodes, 8 * nodes), torch.arange(0, nodes, 150)
    paths = require("scipy.sparse.csgraph").dijkstra(A.to_scipy(), indices=roots.tolist(), unweighted=True, limit=4)
    expected = torch.from_numpy(paths)
    X = KHop(4)(SparseTensor(A.indices * spacing, None, (nodes * spacing,) * 2), roots=roots * spacing)
    row, node = expected.isfinite().nonzero().T
    assert row.bincount().max() > 1024
    assert_close([X.indices, X.values], [torch.stack([roots[row], node]) * spacing, expected[row, node].long()])


@samplers
def test_nothing_is_allocated_for_each_node(sampler):
    A, roots, spacing = random_graph(30, 70), torch.tensor([4, 20, 9]), 10**11
    small = subgraphs(A, sampler, roots)
    vast = subgraphs(SparseTensor(A.indices * spacing, None, (30 * spacing,) * 2), sampler, roots * spacing)
    assert_close([vast.node_ids, vast.roots], [small.node_ids * spacing, small.roots])
    assert_close([vast.A.to_dense(), vast.X.to_dense()], [small.A.to_dense(), small.X.to_dense()])


@samplers
@pytest.mark.parametrize("roots", [[], [17, 2, 17, 5]])
def test_the_edges_are_the_induced_ones(sampler, roots):
    dense = (torch.randn(20, 20, 2) * (torch.rand(20, 20, 1) < 0.1)).requires_grad_()
    part = subgraphs(SparseTensor.from_dense(dense, 2), sampler, roots)
    assert part.node_ids[part.roots].tolist() == roots
    results = part.A.to_dense(), dense[part.node_ids][:, part.node_ids]
    assert_close(*results)
    ours, theirs = (torch.autograd.grad(result.square().sum(), dense) for result in results)
    assert_close(ours, theirs)


@pytest.mark.parametrize(("kind", "sampler"), [(nn.NGNNConv, KHop(2)), (nn.I2Conv, EdgeRooted(1))])
def test_a_batch_of_roots_gets_what_the_whole_graph_gives(kind, sampler):
    A, x, roots = random_graph(40, 90), torch.randn(40, 3), [31, 4, 12]
    layer = kind(3, 3, norm="layer")

    def pooled(A, X, x):
        start = x[X.indices[-1]] + X.values.view(X.nnz, -1)[:, :1]
        return layer(A, layer(A, X.with_values(start))).sum(list(range(1, X.sparse_dim)))

    (part,) = torch.utils.data.DataLoader(roots, 3, collate_fn=functools.partial(subgraphs, A, sampler))
    part = part.to(A.device)
    assert_close(pooled(part.A, part.X, x[part.node_ids])[part.roots], pooled(A, sampler(A), x)[roots])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: KHop()(A, roots=[5]), "roots holds 5, out of range"),
        (lambda A: EdgeRooted()(A, roots=[-1]), "cannot be negative"),
        (lambda A: KHop()(A, roots=[0.5]), "pass integers"),
        (lambda A: KHop()(A, roots=[True, False]), r"must be \[5\]"),
        (lambda A: KHop()(A, roots=[[0], [1]]), r"must be \[roots\]"),
        (lambda A: subgraphs(A, ShortestPaths(), [0]), "one that takes roots"),
        (lambda A: subgraphs(A.with_fill(1), KHop(), [0]), "fill value"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call(random_graph(5, 8))
