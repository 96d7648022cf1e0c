import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import pyhybrid
from pyhybrid import InputError, MaskedTensor, SparseTensor, contract
from tests.oracle import check, sample


@pytest.fixture(params=["sparse", "masked"])
def kind(request):
    return request.param


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


COPIES = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
    "torch.save": lambda value: torch.load(saved(value)),
}


@pytest.mark.parametrize("name", COPIES)
def test_copies_are_whole_and_independent(kind, name):
    x = sample((4, 4), (3,))
    X = x.build(kind)
    first, second = COPIES[name]([X, X.with_values(2 * X._values)])
    X._values.zero_()
    check(first, x)
    check(second, x._replace(values=2 * x.values))
    assert first._structure is second._structure


def test_caches_are_not_saved(kind):
    X = sample((9, 9), (3,)).build(kind)
    before = len(saved(X).getvalue())
    contract("ik,kj->ij", X, X)
    assert len(saved(X).getvalue()) == before


def test_map_location(kind):
    X = sample((4, 4), (3,)).build(kind)
    assert torch.load(saved(X), map_location="cpu").device.type == "cpu"
    on_meta = torch.load(saved(X), map_location="meta")
    assert (on_meta.device.type, on_meta.shape) == ("meta", X.shape)


def test_format_1_opens():
    stored = torch.load(Path(__file__).parent / "data" / "format_1.pt")
    sparse, bare, masked = stored["sparse"], stored["bare"], stored["masked"]
    assert (sparse.shape, sparse.indices.tolist()) == ((3, 4, 2), [[0, 2], [3, 1]])
    assert (sparse.values.tolist(), sparse.dtype) == ([[1, 2], [3, 4]], torch.bfloat16)
    assert (bare.values, bare.shape, bare.indices.tolist()) == (None, (2**40,), [[7]])
    assert (masked.data.tolist(), masked.mask.tolist()) == ([[1, -1], [3, 4]], [[True, False], [True, True]])
    assert stored["stack"].to_dense().tolist() == [[1, 2], [3, 1]]
    assert [member.attrs for member in stored["stack"]] == [{"name": "a"}, {"name": "b"}]


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("sparse", lambda state: state.update(version=2), "upgrade pyhybrid"),
        ("sparse", lambda state: state.pop("checksum"), "damaged: it must hold"),
        ("sparse", lambda state: state["arguments"].update(indices=torch.tensor([[0, 10**9]])), "out of range"),
        ("sparse", lambda state: state["arguments"].update(indices=torch.tensor([[2, 0]])), "unsorted"),
        ("sparse", lambda state: state["arguments"].update(indices=torch.tensor([[0, 1]])), "differ from those"),
        ("sparse", lambda state: state["arguments"].update(values=torch.ones(5)), "values has shape"),
        ("sparse", lambda state: state["arguments"].pop("indices"), "damaged"),
        ("masked", lambda state: state["arguments"].update(mask=torch.ones(9, dtype=torch.bool)), "must start with"),
        ("masked", lambda state: state["arguments"].update(mask=torch.ones(2)), "pass booleans"),
        ("masked", lambda state: state["arguments"].update(members={"ids": [0, 7], "table": []}), "does not fit"),
        ("masked", lambda state: state.update(arguments=None), "damaged"),
    ],
)
def test_a_damaged_file_is_refused(monkeypatch, kind, damage, message):
    tensor = SparseTensor([[0, 2]], [1.0, 2.0]) if kind == "sparse" else MaskedTensor([1.0, 2.0], [True, False])
    state = tensor.__getstate__()
    damage(state)
    monkeypatch.setattr(type(tensor), "__getstate__", lambda self: state)
    with pytest.raises(InputError, match=message):
        torch.load(saved(tensor))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_tensors_pass_through_data_loader_workers(start):
    x = sample((4, 4), (3,))
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": start, "timeout": 120}
    loaded = list(torch.utils.data.DataLoader([x.build("sparse"), x.build("masked")], **options))
    assert [type(tensor) for tensor in loaded] == [SparseTensor, MaskedTensor]
    for tensor in loaded:
        check(tensor, x)


def test_pin_memory(kind, monkeypatch):
    x = sample((4, 4), (3,))
    pinned, pin = [], torch.Tensor.pin_memory if torch.cuda.is_available() else torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(pin(tensor)) or pinned[-1])
    (result,) = torch.utils.data._utils.pin_memory.pin_memory([x.build(kind).to("cpu")])
    assert [id(tensor) for tensor in pinned] == [id(result._structure.tensor), id(result._values)]
    check(result.to(x.values.device, non_blocking=True), x)


@pytest.mark.parametrize(
    "name", ["products\nspmm", "segments\ncoalesce", "terms\nfilterind", "index.hashing\nindicehash"]
)
def test_functions_pickled_in_format_version_1(name):
    assert pickle.loads(f"cpyhybrid.{name}\n.".encode()) is getattr(pyhybrid, name.split()[1])
