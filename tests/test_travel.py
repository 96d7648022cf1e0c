"""Plans cross from one process to another with their tensors, and never enter a file."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

from pyhybrid import MaskedTensor, SparseTensor, clear_caches, contract, use_kernels
from pyhybrid._planning import planner, travel
from pyhybrid._planning.paths import PathPlan


@pytest.fixture
def planned(monkeypatch):
    """The equations that were planned."""
    equations, build = [], planner.build
    monkeypatch.setattr(planner, "build", lambda *arguments: equations.append(arguments[0]) or build(*arguments))
    return equations


def graph(entries, nodes=30, dense=(5,)):
    pattern = SparseTensor(torch.randint(nodes, (2, entries)), None, (nodes, nodes))
    return pattern.with_values(torch.randn(pattern.nnz, *dense))


def sent(thing):
    return pickle.loads(ForkingPickler.dumps(thing))


def model(A, X):
    leaves = [part._values.detach().requires_grad_() for part in (A, X)]
    A, X = A.with_values(leaves[0]), X.with_values(leaves[1])
    Y = contract("ik,kj->ij", X, A, onto=X, aggr="mean") + contract("ik,kj->ij", A, X).transpose(0, 1)
    out = Y.reduce("max", 1).to_dense() + X.reduce("any", 0).to_dense()
    return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)


def worker_planning(seed):
    torch.manual_seed(seed)
    A, X = graph(60), graph(200)
    return A, X, model(A, X)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_plans_arrive_in_whatever_order_the_operands_are_sent(planned, masked, order):
    operands = [graph(60), graph(200).to_masked() if masked else graph(200)]
    expected = model(*operands)
    arrived = [sent(operand) for operand in operands[::order]][::order]
    planned.clear()
    assert all(map(torch.equal, model(*arrived), expected, strict=True))
    assert not planned


def test_a_loaders_workers_can_plan(planned):
    for A, X, expected in DataLoader([0, 1], batch_size=None, collate_fn=worker_planning, num_workers=1):
        assert all(map(torch.equal, model(A, X), expected, strict=True))
    assert not planned


def test_a_plan_serves_only_copies_of_its_own_operands():
    A, X, other = graph(60), graph(200), graph(60)
    model(A, X)
    assert all(map(torch.equal, model(sent(other), sent(X)), model(other, X), strict=True))


def test_an_unlisted_product_keeps_its_route(as_if_large, planned, monkeypatch):
    A = graph(200, dense=())
    expected, arrived = A @ A, sent(A)
    planned.clear()
    monkeypatch.setattr(PathPlan, "_as_list", None)
    assert torch.equal((arrived @ arrived).to_dense(), expected.to_dense())
    assert not planned


def test_the_receiver_cannot_write_to_the_senders_structures():
    A = graph(200, dense=())
    square = A @ A
    arrived = sent(A)
    assert (arrived @ arrived)._structure.tensor.data_ptr() != square._structure.tensor.data_ptr()
    assert not square._structure.tensor.is_shared()


def test_clearing_the_caches_drops_what_has_arrived(planned):
    A = graph(200)
    A.sum(0)
    arrived = sent(A)
    planned.clear()
    clear_caches()
    arrived.sum(0)
    assert planned


def test_large_leftovers_stay_behind(monkeypatch, planned):
    monkeypatch.setattr("pyhybrid._runtime.cache.BUDGET", 0)
    star = SparseTensor([[0] * 300 + list(range(1, 301)), list(range(1, 301)) + [0] * 300])
    star @ star
    star.sum(0)
    arrived = sent(star)
    planned.clear()
    arrived.sum(0)
    assert not planned
    assert sum(parcel.buffer.nbytes for parcel in arrived._structure.cache.parcels) < 16 * star.indices.nbytes


@pytest.mark.parametrize("saved", ["torch", "pickle", "deepcopy"])
def test_files_hold_no_plans(planned, monkeypatch, saved):
    operands = graph(60), graph(200)
    model(*operands)
    operands = sent(operands)
    monkeypatch.setattr(travel, "_Unpacker", None)
    if saved == "torch":
        file = io.BytesIO()
        torch.save(operands, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=True)
    else:
        loaded = copy.deepcopy(operands) if saved == "deepcopy" else pickle.loads(pickle.dumps(operands))
    planned.clear()
    model(*loaded)
    assert planned


def test_a_file_cannot_name_what_unpacks_plans():
    class Forged:
        def __reduce__(self):
            return travel.Belongings, (b"", None, ())

    file = io.BytesIO()
    torch.save(Forged(), file)
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError, match="Belongings"):
        torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "equation", ["ik,kj->ij", "ki,jk->ji", "bik,bkj->bij", "ikl,lkj->ij", "ijk,kl->ijl", "ik,kj->j"]
)
@pytest.mark.parametrize("is_restricted", [False, True])
def test_the_cpu_and_a_device_put_the_terms_in_one_order(equation, is_restricted):
    """Otherwise the bits of a step would depend on whether a worker had planned it."""
    target, *operands = [
        SparseTensor(torch.randint(6, (len(labels), 6 ** len(labels) // 2)), None, (6,) * len(labels))._structure
        for labels in planner.roles_of(equation)
    ]

    def terms(kernels):
        with use_kernels(kernels):
            plan, _ = planner.build(equation, [target if is_restricted else None, *operands])
            walks = [plan.walk(role) for role in range(3)]
        columns = [walk.column(role).tolist() for walk in walks for role in range(3) if role != walk.role]
        return columns, [(walk.starts().tolist(), walk.longest) for walk in walks]

    assert terms("numba") == terms("torch")


class Reduced(MaskedTensor):
    def __reduce__(self):
        return MaskedTensor, (self.data + 1, self.mask)


class Flipped(MaskedTensor):
    def __setstate__(self, state):
        super().__setstate__(state)
        MaskedTensor.__init__(self, self.data, ~self.mask)


def test_a_subclass_that_restores_other_entries_gets_no_plans():
    tensor = Flipped(torch.ones(3), [True, False, False])
    assert tensor.to_sparse().nnz == 1
    assert sent(tensor).to_sparse().nnz == 2


def test_a_subclass_keeps_its_own_way_of_pickling():
    assert sent(Reduced(torch.zeros(2))).data.tolist() == [1, 1]
