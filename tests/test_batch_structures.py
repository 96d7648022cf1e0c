"""Batches of graphs that bring structures of their own: indices, sparse tensors, hyperedges and second sides."""

import copy

import pytest
import torch
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from pyhybrid import InputError, MaskedTensor, SparseTensor, spmm
from pyhybrid.data import Batch, Collate, EdgeRooted, KHop, Resistance
from tests.conftest import require
from tests.test_batch_fields import layouts, reloaded, shuffled_edges

PAIR = {"edge_index": [[1, 0], [0, 1]], "num_nodes": 2}


@pytest.fixture
def pyg():
    return require("torch_geometric.data")


def graphs_with(fields=lambda nodes, edges: {}):
    graphs = []
    for nodes, count in ((4, 7), (2, 0), (5, 6)):
        edges = shuffled_edges(nodes, count)
        graphs.append({"edge_index": edges, "x": torch.randn(nodes, 2), **fields(nodes, edges)})
    return graphs


def scattered(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.5)


def joined(blocks, layout):
    if layout == "sparse":
        return torch.block_diag(*blocks)
    rows, columns = (max(block.shape[dim] for block in blocks) for dim in (0, 1))
    pad = torch.nn.functional.pad
    return torch.stack([pad(block, (0, columns - block.shape[1], 0, rows - len(block))) for block in blocks])


def matrix(index, *shape):
    return torch.zeros(shape).index_put_(tuple(index), tensor(1.0))


@layouts
def test_named_samplers(layout):
    samplers = {"X": KHop(1), "resistance": Resistance(), "triples": EdgeRooted(1)}
    graphs = graphs_with()
    batch = reloaded(Collate(samplers, layout)(graphs)).to("cpu")
    for name, sampler in samplers.items():
        alone = Collate(sampler, layout)(graphs).X
        assert type(getattr(batch, name)) is type(alone)
        assert_close(getattr(batch, name).to_dense(), alone.to_dense())
    assert batch.unbatch()[0].keys() == {"edge_index", "x", "num_nodes"}
    assert Collate({"near": KHop()}, layout)(graphs).X is None


CONVERSIONS = {
    "own": SparseTensor.from_dense,
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "scipy": lambda dense: require("scipy.sparse").csr_array(dense.numpy()),
    "torch_sparse": lambda dense: require("torch_sparse").SparseTensor.from_dense(dense),
}


@layouts
@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_fields_are_block_diagonal(layout, kind):
    dense = [scattered(*shape) for shape in ((3, 2), (0, 4), (2, 0), (4, 5))]
    batch = reloaded(Collate(layout=layout)([{"num_nodes": len(one), "B": CONVERSIONS[kind](one)} for one in dense]))
    assert_close(batch.B.to_dense(), joined(dense, layout))
    assert_close([graph["B"].to_dense() for graph in batch.unbatch()], dense)


@layouts
def test_precomputed_tuples_equal_sampled_ones_and_have_gradients(layout):
    graphs = graphs_with()
    scale = torch.ones(2, requires_grad=True)
    for graph in graphs:
        graph["triples"] = Collate(EdgeRooted(1))([graph]).X * scale
    batch = Collate(EdgeRooted(1), layout)(graphs)
    expected = batch.X.to_dense().float()
    assert_close(batch.triples.to_dense(), expected)
    assert_close(torch.autograd.grad(batch.triples.sum(), scale)[0], expected.view(-1, 2).sum(0))


def test_shared_dims_and_tensors_that_do_not_fit():
    bags = [scattered(2, 5), scattered(3, 5)]
    graphs = [{"num_nodes": len(bag), "bag": SparseTensor.from_dense(bag)} for bag in bags]
    assert_close(Collate(index_sizes={"bag": ["num_nodes", None]})(graphs).bag.to_dense(), torch.cat(bags))
    assert isinstance(Collate()([graph | {"bag": graph["bag"] + 1} for graph in graphs]).bag, list)


def test_a_dicts_indices_are_joined_as_pygs(pyg):
    graphs = graphs_with(lambda n, _: {"angle_index": torch.randint(n, (3, n + 5)), "root_index": tensor([n - 1])})
    theirs = pyg.Batch.from_data_list([pyg.Data(**graph) for graph in graphs])
    listed = [graph | {"angle_index": graph["angle_index"].tolist(), "sample_index": 9} for graph in graphs]
    ours = Collate()(listed)
    for name in ("angle_index", "root_index", "batch", "ptr", "num_graphs", "num_nodes"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert ours.sample_index == [9] * 3


@pytest.mark.parametrize("empty", [[], [[], []], torch.empty(2, 0)])
def test_an_empty_index_still_shifts_the_next(pyg, empty):
    graphs = [PAIR | {"pair_index": index} for index in (empty, tensor([[0], [1]]))]
    for given in (graphs, [pyg.Data(**graph) for graph in graphs]):
        assert_close(Collate()(given).pair_index, tensor([[2], [3]]))


def test_declared_edge_fields_are_not_padded():
    assert Collate(layout="masked", edge_fields=["time"])([PAIR | {"time": tensor([5, 6])}]).time.tolist() == [6, 5]


def test_an_index_never_points_into_another_graph():
    graphs = [PAIR | {"triple_index": tensor([[0], [7], [1]])}] * 2
    with pytest.raises(InputError, match=r"graph 0 has 7 in triple_index.*index_sizes"):
        _ = Collate()(graphs).triple_index
    batch = Collate(index_sizes={"triple_index": ["num_nodes", None, "num_nodes"]})(graphs)
    assert batch.triple_index.tolist() == [[0, 2], [7, 7], [1, 3]]


def test_an_index_that_a_graph_without_edges_lacks_is_not_left_unshifted(pyg):
    linked = pyg.Data(edge_index=tensor([[0], [1]]), edge_label_index=tensor([[1], [0]]), num_nodes=2)
    assert isinstance(Collate()([linked, pyg.Data(num_nodes=1), linked]).edge_label_index, list)


@pytest.mark.parametrize("counted_by", ["hyperedge_attr", "num_hyperedges", "largest"])
def test_hyperedges(pyg, counted_by):
    blocks = [tensor([[1.0, 0], [1, 1], [0, 1]]), tensor([[1.0, 0, 1], [0, 1, 1]])]
    graphs = []
    for block in blocks:
        counts = {"hyperedge_attr": block.sum(0), "num_hyperedges": block.shape[1], "largest": None}
        graphs.append({"num_nodes": len(block), "hyperedge_index": block.nonzero().T, counted_by: counts[counted_by]})
    for given in (graphs, [pyg.Data(**graph) for graph in graphs]):
        assert_close(matrix(Collate()(given).hyperedge_index, 5, 5), torch.block_diag(*blocks))


@layouts
def test_pygs_hypergraphs(layout):
    kind = require("torch_geometric.data.hypergraph_data").HyperGraphData
    # There are as many hyperedges as pairs, and in the first graph as many as nodes, one of which is in none.
    blocks = [tensor([[1.0, 1], [0, 0]]), tensor([[0.0, 1], [1, 0], [0, 0]])]
    features = [torch.randn(2, 3), torch.randn(2, 3)]
    graphs = [
        kind(x=torch.ones(len(block), 1), edge_index=block.nonzero().T.flip(1), edge_attr=rows)
        for block, rows in zip(blocks, features, strict=True)
    ]
    batch = Collate(layout=layout)(graphs)
    assert_close(batch.A.to_dense(), joined(blocks, layout))
    assert_close(batch.edge_attr, torch.cat(features))


@layouts
@pytest.mark.parametrize("told_by", ["__inc__", "index_sizes"])
def test_bipartite_edges(pyg, layout, told_by):
    class Bipartite(pyg.Data):
        def __inc__(self, key, *arguments, **keywords):
            return tensor([[len(self.x_s)], [len(self.x_t)]]) if key == "edge_index" else 0

    blocks = [scattered(2, 5), scattered(4, 3)]
    graphs = []
    for block in blocks:
        edges = block.nonzero().T.flip(1)
        sides = {"x_s": torch.randn(len(block), 2), "x_t": torch.randn(block.shape[1], 2)}
        graphs.append({"edge_index": edges, "edge_attr": block[tuple(edges)], **sides})
    options = {"layout": layout, "node_fields": ["x_s", "x_t"]}
    if told_by == "__inc__":
        batch = Collate(**options)([Bipartite(**graph) for graph in graphs])
    else:
        batch = Collate(**options, index_sizes={"edge_index": ["x_s", "x_t"]})(graphs)
    assert batch.sizes == [2, 4]
    assert_close(batch.A.to_dense(), joined(blocks, layout))
    targets = [graph["x_t"] for graph in graphs]
    assert_close(batch.x_t.to_dense(), torch.cat(targets) if layout == "sparse" else pad_sequence(targets, True))
    assert_close(reloaded(batch).unbatch(), [graph | {"num_nodes": len(graph["x_s"])} for graph in graphs])


@pytest.mark.parametrize("told_by", ["num_edges", "edge_code", "__inc__"])
@pytest.mark.parametrize("chosen", [slice(None), slice(1)])
def test_the_boundaries_of_cells_follow_their_edges(pyg, told_by, chosen):
    class Complex(pyg.Data):
        def __inc__(self, key, *arguments, **keywords):
            return (
                tensor([[self.num_edges], [self.num_rings]])
                if key == "ring_index"
                else super().__inc__(key, *arguments, **keywords)
            )

    def fields(nodes, edges):
        rings = torch.stack([torch.arange(edges.shape[1]), torch.randint(2, edges.shape[1:])])
        return {"ring_index": rings, "num_rings": 2}

    graphs = graphs_with(fields)[chosen]
    if told_by == "__inc__":
        batch = Collate()([Complex(**graph) for graph in graphs])
    else:
        graphs = [graph | {"edge_code": graph["edge_index"][0]} for graph in graphs]
        batch = Collate(index_sizes={"ring_index": [told_by, "num_rings"]})(graphs)
    given = batch.unbatch()
    edges = [graph["edge_index"] + start for graph, start in zip(given, batch.ptr, strict=False)]
    assert_close(batch.edge_index[:, batch.ring_index[0]], torch.cat(edges, 1))
    assert_close(batch.ring_index[1], torch.cat([graph["ring_index"][1] + 2 * n for n, graph in enumerate(given)]))


def test_an_incidence_matrix_follows_its_edges():
    def incidence(nodes, edges):
        return {"B": SparseTensor(torch.stack([edges[0], torch.arange(edges.shape[1])]), None, (nodes, edges.shape[1]))}

    graphs = graphs_with(incidence)
    with pytest.raises(InputError, match="index_sizes"):
        _ = Collate()(graphs[:1]).B
    for batch in (Collate()(graphs), Collate(index_sizes={"B": ["num_nodes", "num_edges"]})(graphs[:1])):
        assert_close(spmm(batch.B, 0, batch.x), batch.x[batch.edge_index[0]])


def test_node_fields_are_padded():
    names = ("pos", "atom_type", "random_walk_pe", "charge", "y", "edge_summary")
    graphs = graphs_with(lambda nodes, _: {name: torch.randn(nodes, 3) for name in names})

    def padded(graphs, **options):
        batch = Collate(layout="masked", **options)(graphs)
        found = [name for name in names if isinstance(batch[name], MaskedTensor)]
        for name in found:
            assert_close(batch[name].data, pad_sequence([graph[name] for graph in graphs], True))
            assert_close(batch[name].mask, batch.x.mask)
        return found

    assert padded(graphs) == ["pos", "atom_type", "random_walk_pe", "charge"]
    assert padded(graphs[:1], node_fields=["y", "charge"]) == ["charge", "y"]
    alone = Collate(layout="masked")(graphs[:1])
    assert alone.pos.shape == alone.random_walk_pe.shape == (1, 4, 3)
    with pytest.raises(InputError, match=r"node_fields=\['charge'\]"):
        _ = alone.charge


@layouts
def test_from_pygs_own_batch(pyg, layout):
    graphs = [pyg.Data(**graph, y=torch.randn(1), name="a") for graph in graphs_with()]
    collate = Collate(KHop(2), layout)
    theirs = pyg.Batch.from_data_list(graphs, follow_batch=["y"])
    ours, direct = collate(theirs), collate(graphs)
    for name in ("x", "A", "X", "y", "edge_index"):
        assert_close(getattr(ours, name).to_dense(), getattr(direct, name).to_dense())
    assert_close([ours.batch, ours.ptr, ours.y_batch], [theirs.batch, theirs.ptr, theirs.y_batch])
    assert (ours.num_graphs, ours.name) == (3, ["a"] * 3)

    edges = theirs.edge_index
    for name, value in (("pe", theirs.x), ("edge_index", edges[:, 1:]), ("edge_index", edges.repeat(1, 2))):
        changed = copy.copy(theirs)
        changed[name] = value
        with pytest.raises(InputError, match="on each graph before batching"):
            collate(changed)


def test_a_graphs_own_batch_is_not_hidden():
    assert Collate()([PAIR | {"batch": "B7"}]).batch == ["B7"]


@layouts
def test_a_batch_is_a_pytree(layout):
    graphs = graphs_with(lambda n, _: {"name": "a", "y": torch.randn(1), "B": scattered(n, 3).to_sparse()})
    batch = Collate({"X": KHop(1), "far": Resistance()}, layout)(graphs)
    batch.extra = torch.ones(1)
    leaves, spec = pytree.tree_flatten(batch)
    assert all(type(leaf) is torch.Tensor for leaf in leaves)
    assert spec == pytree.tree_structure(pytree.tree_unflatten(leaves, spec))
    assert len({pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(batch)}) == len(leaves)

    doubled = pytree.tree_map(lambda leaf: leaf.double() if leaf.is_floating_point() else leaf, batch)
    assert type(doubled) is Batch
    for name in ("x", "y", "far", "B", "extra"):
        assert_close(getattr(doubled, name).to_dense(), getattr(batch, name).to_dense().double())
    assert (doubled.name, doubled.sizes, doubled.unbatch()[2]["x"].dtype) == (["a"] * 3, [4, 2, 5], torch.float64)


def test_a_model_of_a_batch_compiles_and_exports():
    class Model(torch.nn.Module):
        def forward(self, batch):
            return spmm(batch.A, 0, batch.x) * batch.y[batch.batch, None]

    batch = Collate()(graphs_with(lambda *_: {"y": torch.randn(1)}))
    expected = batch.A.to_dense().T @ batch.x * batch.y[batch.batch, None]
    assert_close(torch.compile(Model(), backend="eager", fullgraph=True)(batch), expected)
    assert_close(torch.export.export(Model(), (batch,)).module()(batch), expected)


RING = PAIR | {"ring_index": tensor([[0], [0]]), "B": SparseTensor([[0], [0]], None, (2, 3))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": {"A": KHop()}}, "a sampler is named 'A'"),
        ({"sampler": {"split": KHop()}}, "a sampler is named 'split'"),
        ({"sampler": {"B": KHop()}}, "both named 'B'"),
        ({"sampler": [KHop()]}, "a dict of them"),
        ({"sampler": KHop(), "index_sizes": {"edge_index": ["num_nodes"] * 2}}, "is bipartite"),
        ({"index_sizes": ["ring_index"]}, "pass a dict"),
        ({"index_sizes": {"ring_index": [2, 3]}}, "pass names"),
        ({"index_sizes": {"ring_index": ["num_nodes", "num_rings"]}}, "by 'num_rings', but a graph has only"),
        ({"index_sizes": {"ring_index": ["num_nodes"] * 3}}, "gives it 3 rows"),
        ({"index_sizes": {"B": "num_nodes"}}, r"\[2, 3\], but index_sizes gives \[2, 2\]"),
        ({"index_sizes": {"edge_index": ["num_nodes", None]}}, "its sources and its targets"),
        ({"node_fields": "pos"}, "a list of names"),
        ({"node_fields": ["y"], "edge_fields": ["y"]}, "in both"),
    ],
)
def test_errors(options, message):
    with pytest.raises(InputError, match=message):
        Collate(**options)([RING])
