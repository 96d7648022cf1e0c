import numpy as np
import pytest
import torch

from pyhybrid import InputError, SparseTensor
from pyhybrid.data import Collate, EdgeRooted, KHop, Resistance, ShortestPaths
from tests.conftest import require
from tests.oracle import Dense, check, close


@pytest.fixture
def graphs():
    """Directed graphs with self-loops, isolated nodes and several components, and ones without edges or nodes."""
    made = []
    for nodes, density in ((9, 0.12), (0, 0), (3, 0), (6, 0.3), (1, 1), (9, 0.2)):
        edges = (torch.rand(nodes, nodes) < density).nonzero().T
        edges = edges[:, torch.randperm(edges.shape[1])]
        fields = {"x": torch.randn(nodes, 2), "edge_attr": torch.randn(edges.shape[1], 3), "y": torch.randn(())}
        made.append({"edge_index": edges, "num_nodes": nodes, "name": f"{nodes} nodes", **fields})
    return made


def adjacency(graph):
    return torch.zeros(graph["num_nodes"], graph["num_nodes"]).index_put_(tuple(graph["edge_index"]), torch.ones(()))


def distances(graph):
    lengths = (1 / adjacency(graph)).fill_diagonal_(0)
    for k in range(len(lengths)):
        lengths = lengths.minimum(lengths[:, k, None] + lengths[k])
    return lengths


def expected(sampler, graph):
    lengths = distances(graph)
    everywhere = torch.ones_like(lengths).bool()
    if isinstance(sampler, KHop):
        return Dense(lengths, lengths <= sampler.hops)
    if isinstance(sampler, ShortestPaths):
        return Dense(lengths.nan_to_num(posinf=-1) if sampler.cutoff is None else lengths.clamp(max=3), everywhere)
    if isinstance(sampler, EdgeRooted):
        pair = torch.stack(torch.broadcast_tensors(lengths[:, None], lengths[None]), -1)
        return Dense(pair.clamp(max=3), (pair <= 2).any(-1) & adjacency(graph).bool()[..., None])
    undirected = graph | {"edge_index": torch.cat([graph["edge_index"], graph["edge_index"].flip(0)], 1)}
    links = adjacency(undirected).double()
    inverse = torch.linalg.pinv(links.sum(1).diag() - links, rtol=1e-9)
    resistance = inverse.diag()[:, None] + inverse.diag() - 2 * inverse
    return Dense(resistance.where(distances(undirected).isfinite(), -1), everywhere)


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.parametrize(
    "sampler", [KHop(0), KHop(2), EdgeRooted(2), ShortestPaths(), ShortestPaths(2), Resistance()], ids=str
)
def test_samplers(graphs, sampler, layout):
    for chosen in (graphs, graphs[1:2], graphs[2:3]):
        batch = Collate(sampler, layout)(chosen)
        for tuples, graph in zip(batch.split(batch.X), chosen, strict=True):
            check(tuples, expected(sampler, graph))


def test_a_long_path_is_searched_on_several_threads():
    nodes = 20_000
    X = KHop(2)(SparseTensor.from_edge_index(torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])))
    assert X.nnz == 3 * nodes - 3
    assert torch.equal(X.values, X.indices[1] - X.indices[0])


@pytest.mark.parametrize("layout", ["sparse", "masked"])
def test_unbatching_gives_the_graphs_back(graphs, layout):
    batch = Collate(layout=layout)(graphs)
    assert (len(batch), batch.y.shape, batch.name[0], batch.X) == (6, (6,), "9 nodes", None)
    for graph, back, x, A in zip(graphs, batch.unbatch(), batch.split(batch.x), batch.split(batch.A), strict=True):
        assert back.pop("name") == graph.pop("name")
        torch.testing.assert_close(back, graph, rtol=0, atol=0)
        close(x.to_dense(), graph["x"])
        close(A.to_dense()[tuple(graph["edge_index"])], graph["edge_attr"])


class Graphs(list):
    """A spawned worker imports this module for the class, and can then import PyG for the items."""


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_pyg_graphs_through_workers(graphs, start, monkeypatch):
    Data, collate = require("torch_geometric.data").Data, Collate(KHop(2), "masked" if start == "fork" else "sparse")
    direct = collate(graphs)
    options = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120}
    (batch,) = torch.utils.data.DataLoader(Graphs(Data(**one) for one in graphs), 6, collate_fn=collate, **options)
    close(batch.X.to_dense(), direct.X.to_dense())
    close(Data(**batch.unbatch()[0]).edge_index, graphs[0]["edge_index"])
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    batch = torch.utils.data._utils.pin_memory.pin_memory(batch)
    assert {id(batch.y), id(batch.X._values), id(batch.A._structure.tensor)} <= set(map(id, pinned))


def test_arrays_repeated_edges_and_graphs_without_features():
    batch = Collate()([{"edge_index": np.array([[0, 0], [1, 1]], "int32")}, {"num_nodes": 1}])
    assert (batch.x, batch.A.to_dense().tolist()) == (None, [[0, 2, 0], [0, 0, 0], [0, 0, 0]])


def test_pygs_node_count_missing_attributes_and_saving(tmp_path):
    Data = require("torch_geometric.data").Data
    edges = torch.tensor([[0], [1]])
    graphs = [Data(edge_index=edges, edge_attr=torch.ones(1, 2), node_type=torch.zeros(5)), Data(num_nodes=2)]
    torch.save(Collate(KHop())(graphs), tmp_path / "batch.pt")
    assert torch.load(tmp_path / "batch.pt").A.shape == (7, 7, 2)


EDGE = {"edge_index": [[0], [1]]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Collate()([EDGE | {"num_nodes": 1}, EDGE]), r"graph 0 has 1 nodes, and the edge \[0, 1\]"),
        (lambda: Collate()([EDGE, EDGE | {"edge_attr": [1.0]}]), "edge_attr must have one shape"),
        (lambda: Collate()([EDGE | {"x": [1, 2, 3], "num_nodes": 2}]), "2 nodes, but 3 rows of x"),
        (lambda: Collate()([{"edge_index": [[0, 0], [1, 1]], "edge_attr": [1, 2]}]), "repeats an edge"),
        (lambda: Collate()([{"edge_index": [[0, 1]]}]), r"edge_index\.T"),
        (lambda: Collate()(["CCO"]), "a graph must be"),
        (lambda: Collate()([]), "no graphs"),
        (lambda: Collate(KHop), "an instance"),
        (lambda: Collate(layout="dense"), "layout is"),
        (lambda: Collate()([EDGE]).split(torch.ones(3)), r"must start \[2\]"),
        (lambda: KHop(-1), "hops is -1"),
        (lambda: KHop()(SparseTensor([[0], [1]])), r"\[nodes, nodes\]"),
        (lambda: ShortestPaths()(SparseTensor.from_edge_index([[0], [1]]), [1, 1]), "joins two graphs"),
        (lambda: Resistance()(SparseTensor.from_edge_index([[0], [1]]), [3]), "2 in all"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
