"""The files in `data/` that release 0.1.0 saved. Every later release opens them whole, so never write them again."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from pyhybrid import SparseTensor, nn
from pyhybrid.data import Collate, EdgeRooted, KHop

DATA = Path(__file__).parent / "data"
LAYERS = ("NGNNConv", "SSWLConv", "DSSGNNConv", "GNNAKConv", "SUNConv", "PPGNConv", "I2Conv")
GRAPH = {
    "edge_index": [[1, 0, 2, 1], [0, 1, 1, 2]],
    "x": torch.eye(3),
    "y": torch.ones(1),
    "edge_type": torch.arange(4),
}


@pytest.fixture
def plain():
    return torch.load(DATA / "weights_only.pt")


@pytest.fixture
def objects():
    return torch.load(DATA / "objects.pt", weights_only=False)


def run(layer):
    batch = Collate(EdgeRooted(1) if isinstance(layer, nn.I2Conv) else KHop(2))([GRAPH])
    return layer(batch.A, batch.X.with_values(torch.arange(batch.X.nnz * 4.0).view(-1, 4).sin())).to_dense()


def test_tensors(plain):
    assert_close([tensor.to_dense() for tensor in plain["tensors"]], plain["dense"])
    assert plain["tensors"][1][1].attrs == {"n": 1}


@pytest.mark.parametrize(("number", "layout"), [(0, "sparse"), (1, "masked")])
def test_batches_become_todays(plain, number, layout, tmp_path):
    torch.save(plain["batches"][number], tmp_path / "again.pt")
    new = Collate(KHop(2), layout)([GRAPH, GRAPH])
    for old in (plain["batches"][number], torch.load(tmp_path / "again.pt")):
        assert_close(old.unbatch(), [GRAPH | {"edge_index": torch.tensor(GRAPH["edge_index"]), "num_nodes": 3}] * 2)
        assert (old.edge_type.tolist(), old.y.tolist(), type(old.A)) == ([1, 0, 3, 2] * 2, [1, 1], SparseTensor)
        assert_close([old.edge_index, old.A.indices], [new.edge_index, new.A.indices])
        for name in ("x", "A", "X", "nodes"):
            assert_close(getattr(old, name).to_dense(), getattr(new, name).to_dense())


def test_batches_open_on_the_meta_device():
    batches = torch.load(DATA / "weights_only.pt", map_location="meta")["batches"]
    assert [batch.edge_index.shape for batch in batches] == [(2, 8)] * 2


@pytest.mark.parametrize("name", LAYERS)
def test_weights_and_pickled_layers(plain, objects, name):
    layer, pickled = getattr(nn, name)(4, 4, depth=2), objects["layers"][name]
    layer.load_state_dict(plain["weights"][name])
    assert_close([run(layer.eval()), run(pickled.eval())], [plain["outputs"][name]] * 2, atol=1e-4, rtol=1e-4)
    assert repr(pickled) == repr(layer)
    for module in (layer, pickled):
        torch.manual_seed(0)
        module.reset_parameters()
    assert_close(run(pickled.train()), run(layer.train()))


def test_other_objects(objects):
    assert_close(objects["product"](*torch.eye(3)[:2]), torch.eye(3)[2])
    assert objects["collate"]([GRAPH]).X.nnz == 9


def test_an_exported_program():
    program = torch.export.load(DATA / "exported.pt2").module()
    assert_close(program(torch.tensor([1.0, 10.0])), (torch.tensor([21.0, 53.0]), torch.tensor([20.0, 3.0])))
