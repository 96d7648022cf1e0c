"""A batch's fields beside its adjacency matrix and beside PyG's batches, and cutting tensors by graph."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pyhybrid import InputError, MaskedTensor, SparseTensor
from pyhybrid.data import Batch, Collate, KHop, Resistance, ShortestPaths
from tests.conftest import require

layouts = pytest.mark.parametrize("layout", ["sparse", "masked"])
BACKWARDS = {"edge_index": [[1, 0], [0, 1]], "num_nodes": 3}


def shuffled_edges(nodes, count):
    places = torch.randperm(nodes * nodes)[:count]
    return torch.stack([places // nodes, places % nodes])


def reloaded(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return torch.load(io.BytesIO(file.getvalue()))


@layouts
@pytest.mark.parametrize("passed", [lambda batch: batch, reloaded, copy.deepcopy, lambda batch: batch.to("cpu")])
def test_edge_fields_follow_the_entries(layout, passed):
    graphs = []
    for nodes, count in ((4, 7), (2, 0), (5, 5), (3, 4)):
        edges = shuffled_edges(nodes, count)
        code = 10 * edges[0] + edges[1]
        fields = {"edge_attr": code.float(), "edge_weight": code.double(), "edge_type": code, "time": code[:, None]}
        graphs.append({"edge_index": edges, "num_nodes": nodes, "bond_names": code.tolist(), **fields})
    del graphs[1]["edge_type"]
    batch = passed(Collate(layout=layout)(graphs))

    starts = tensor([0, 4, 6, 11]).repeat_interleave(tensor([7, 0, 5, 4]))
    local = batch.A.indices[1:] if layout == "masked" else batch.A.indices - starts
    assert_close(batch.edge_index, local + starts)
    expected = (10 * local[0] + local[1]).tolist()
    for values in (batch.A.values, batch.edge_attr, batch.edge_weight, batch.edge_type, batch.time[:, 0]):
        assert values.tolist() == expected
    assert [name for names in batch.bond_names for name in names] == expected
    assert_close(batch.unbatch(), graphs, rtol=0, atol=0)


def test_repeated_edges_are_one_entry_in_every_field():
    fields = {"edge_attr": tensor([1.0, 2, 4]), "edge_type": tensor([7, 8, 7]), "edge_id": tensor([0, 1, 2])}
    graph = {"edge_index": tensor([[1, 0, 1], [0, 1, 0]]), "num_nodes": 2, **fields}
    batch = reloaded(Collate()([graph]))
    assert (batch.edge_index.tolist(), batch.edge_type.tolist()) == ([[0, 1], [1, 0]], [8, 7])
    assert batch.edge_attr.tolist() == batch.A.values.tolist() == [2, 5]
    with pytest.raises(InputError, match="several values of edge_id"):
        _ = batch.edge_id
    assert_close(batch.unbatch(), [graph])


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_length_that_may_be_chance_is_not_guessed_from(nodes):
    graph = BACKWARDS | {"num_nodes": nodes, "y": tensor([5, 6])}
    with pytest.raises(InputError, match=r"edge_fields=\['y'\]"):
        _ = Collate()([graph]).y
    assert Collate(edge_fields=["y"])([graph]).y.tolist() == [6, 5]
    assert Collate(edge_fields=[])([graph]).y.tolist() == [5, 6]


def test_fields_of_nodes_and_of_other_pairs_keep_their_order():
    fields = {name: tensor([5, 6]) for name in ("x", "pos", "node_type", "edge_label")}
    batch = Collate()([BACKWARDS | fields | {"num_nodes": 2, "edge_label_index": tensor([[1, 1], [1, 0]])}])
    assert [batch[name].tolist() for name in fields] == [[5, 6]] * 4
    assert batch.edge_label_index.tolist() == [[1, 1], [1, 0]]


def test_no_field_is_hidden():
    batch = Collate()([BACKWARDS | {"split": "train", "to": np.ones(1), "_fields": "mine"}] * 2)
    assert (batch["split"], batch["to"].tolist(), batch["_fields"]) == (["train"] * 2, [1, 1], ["mine"] * 2)
    assert ("split" in batch, "y" in batch, batch.num_nodes) == (True, False, 6)
    for name in ("A", "X", "nodes", "sizes"):
        with pytest.raises(InputError, match=f"field named '{name}'"):
            Collate()([BACKWARDS | {name: tensor([1])}])


@layouts
def test_pygs_increments_and_dims(layout):
    pyg = require("torch_geometric.data")

    class Paired(pyg.Data):
        def __inc__(self, key, value, *arguments, **keywords):
            steps = {"root": self.num_nodes, "centre": self.num_nodes, "match": tensor([[self.num_nodes], [2]])}
            return steps[key] if key in steps else super().__inc__(key, value, *arguments, **keywords)

        def __cat_dim__(self, key, value, *arguments, **keywords):
            dims = {"match": 1, "summary": None, "edge_bands": -1}
            return dims[key] if key in dims else super().__cat_dim__(key, value, *arguments, **keywords)

    def fields(nodes):
        usual = {"edge_index": shuffled_edges(nodes, nodes + 3), "num_nodes": nodes, "ring_batch": tensor([0, 0, 1])}
        usual |= {"face": torch.randint(nodes, (3, 2)), "pair_index": torch.randint(nodes, (2, nodes))}
        own = {"root": tensor([1]), "centre": 2, "match": torch.randint(2, (2, 3)), "summary": torch.randn(2, 2)}
        return usual | own

    for kind in (Paired, pyg.Data):
        graphs = [kind(**fields(nodes)) for nodes in (3, 5, 4)]
        ours, theirs = Collate(layout=layout)(graphs), pyg.Batch.from_data_list(graphs)
        for name in fields(3).keys() - {"edge_index", "num_nodes"}:
            assert_close(torch.as_tensor(ours[name]), theirs[name])
        for back, graph in zip(ours.unbatch(), graphs, strict=True):
            assert_close(back | {"centre": int(back["centre"])}, graph.to_dict())
    edges = shuffled_edges(3, 5)
    batch = Collate()([Paired(edge_index=edges, edge_bands=edges.clone(), num_nodes=3)])
    assert_close(batch.edge_bands, batch.A.indices)


@pytest.mark.parametrize("nodes", [4, 5])
def test_positions_of_edges_follow_them(nodes):
    pyg = require("torch_geometric.data")

    class Reversible(pyg.Data):
        def __inc__(self, key, *arguments, **keywords):
            return self.num_edges if key == "rev_edge_index" else self.num_nodes

    edges = tensor([[2, 1, 0, 1], [1, 2, 1, 0]])
    graph = Reversible(edge_index=edges, rev_edge_index=tensor([1, 0, 3, 2]), root=tensor([0]), num_nodes=nodes)
    batch = Collate()([graph, graph])
    assert_close(batch.edge_index[:, batch.rev_edge_index], batch.edge_index.flip(0))
    assert batch.root.tolist() == [0, nodes]
    assert batch.unbatch()[1]["rev_edge_index"].tolist() == [1, 0, 3, 2]


def test_increments_reach_only_node_numbers_and_do_not_overflow():
    fields = {"root_index": tensor([1], dtype=torch.int8), "refractive_index": tensor([1.5]), "z": torch.ones(200)}
    batch = Collate()([require("torch_geometric.data").Data(edge_index=tensor([[0], [1]]), **fields)] * 2)
    assert (batch.root_index.tolist(), batch.refractive_index.tolist()) == ([1, 201], [1.5, 1.5])


def test_adding_edges_is_alike_in_both_layouts():
    graphs = [{"edge_index": [[1, 0], [2, 1]], "edge_attr": tensor([1, 0])}, {"num_nodes": 1}]
    distance, bond = torch.nn.Embedding(3, 4), torch.nn.Embedding(2, 4)
    expected = distance.weight[tensor([0, 1, 2, 0, 1, 0, 0])].index_add(0, tensor([1, 4]), bond.weight)
    for layout in ("sparse", "masked"):
        batch = Collate(KHop(2), layout)(graphs)
        total = distance(batch.X) + bond(batch.A)
        assert type(total) is type(batch.X)
        assert_close(total.to_sparse().values, expected)


def stacked(A, sizes):
    return torch.stack([ShortestPaths()(A, sizes).float(), Resistance()(A, sizes)], -1)


@layouts
@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (stacked, r"sampler's result has the sparse shape \[6, 6, 2\]"),
        (lambda A, sizes: ShortestPaths()(A), r"sampler's tuple \[0, 3\] has nodes of two graphs"),
        (lambda A, sizes: A.to_dense(), "sampler's result must be a SparseTensor"),
    ],
)
def test_a_samplers_result_must_be_tuples_of_one_graph(layout, sampler, message):
    with pytest.raises(InputError, match=message):
        Collate(sampler, layout)([BACKWARDS] * 2)


@layouts
def test_a_samplers_fill_value_adds_no_tuples(layout):
    batch = Collate(lambda A, sizes: A.with_fill(0), layout)([BACKWARDS] * 2)
    assert batch.X.mean().item() == 1


def test_bad_edge_fields_and_newer_batches():
    with pytest.raises(InputError, match="a list of names"):
        Collate(edge_fields="y")
    with pytest.raises(InputError, match="one row for each edge"):
        Collate(edge_fields=["y"])([BACKWARDS | {"y": [1]}])
    with pytest.raises(InputError, match="upgrade pyhybrid"):
        Batch().__setstate__(Collate()([BACKWARDS]).__getstate__() | {"_version": 3})


KINDS = {
    "plain": lambda x: x,
    "sparse": lambda x: SparseTensor.from_dense(x.relu(), 2, attrs={"unit": "m"}).with_fill(7),
    "sparse rows": lambda x: SparseTensor.from_dense(x, 1),
    "masked": lambda x: MaskedTensor(x, x[..., 0] > 0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", [1, 2])
def test_splitting_equals_slicing(kind, dims):
    x = torch.randn(6, 6, 2, requires_grad=True)
    whole = KINDS[kind](x)
    parts = Collate()([{"num_nodes": size} for size in (2, 0, 3, 1)]).split(whole, dims)
    sliced = [whole[(slice(*span),) * dims] for span in ((0, 2), (2, 2), (2, 5), (5, 6))]
    results = []
    for pieces in (parts, sliced):
        assert all(getattr(piece, "attrs", None) == getattr(whole, "attrs", None) for piece in pieces)
        dense = [piece.to_dense() for piece in pieces]
        results.append([dense, torch.autograd.grad(sum(part.sin().sum() for part in dense), x, retain_graph=True)])
    assert_close(*results)


class Written(TorchDispatchMode):
    """Counts the elements in the results of torch's operators."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@layouts
@pytest.mark.parametrize("name", ["x", "A", "X"])
def test_backward_through_a_split_is_linear(layout, name):
    def work(count):
        graph = BACKWARDS | {"x": torch.ones(3, 4), "edge_attr": torch.ones(2, 4)}
        batch = Collate(KHop(1), layout)([graph] * count)
        scale = torch.ones((), requires_grad=True)
        parts = batch.split(getattr(batch, name) * scale)
        total = torch.stack([part.to_dense().sum() for part in parts]).sum()
        with Written() as written:
            total.backward()
        return written.count

    assert work(40) <= 4 * work(10)
