"""Sparse and masked tensors as buffers, parameters and outputs of modules."""

import copy
import dataclasses
import io
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract
from pyhybrid.nn import HybridBuffer, HybridParameter
from tests.oracle import Dense, check, close, sample

KINDS = ["sparse", "masked"]
FORMS = ["registered", "buffer", "parameter"]


class Propagate(nn.Module):
    def __init__(self, tensor, form):
        super().__init__()
        if form == "registered":
            self.register_buffer("A", tensor)
        else:
            self.A = {"buffer": HybridBuffer, "parameter": HybridParameter}[form](tensor)

    @property
    def tensor(self):
        return self.A() if callable(self.A) else self.A

    def forward(self, x):
        return contract("ij,j->i", self.tensor, x, onto=x)


def matrix(density=0.6):
    return sample((4, 4), dtype=torch.float32, ties=False, density=density)


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
class TestEveryForm:
    def test_to(self, form, kind):
        A = matrix()
        module = Propagate(A.build(kind), form)
        assert module.double().tensor.dtype is torch.float64
        assert module.to(torch.float32).tensor.dtype is torch.float32
        check(module.tensor, A)
        assert module.to("meta").tensor.device.type == "meta"

    @pytest.mark.parametrize("assign", [False, True])
    def test_loading_other_entries(self, form, kind, assign):
        A, x = matrix(), torch.randn(4)
        module = Propagate(matrix(0.2).build(kind), form)
        parameters = list(module.parameters())
        module(x)
        module.load_state_dict(through_a_file(Propagate(A.build(kind), form).state_dict()), assign=assign)
        check(module.tensor, A)
        close(module(x), (A.values * A.present) @ x)
        if form == "parameter" and not assign:
            module(x).sum().backward()
            close(module.tensor.with_values(parameters[0].grad).to_dense(), A.present * x)

    def test_copies_are_independent(self, form, kind):
        A = matrix()
        module = Propagate(A.build(kind), form)
        for twin in (copy.deepcopy(module), through_a_file(module, weights_only=False)):
            check(twin.tensor, A)
            other = matrix(0.3)
            twin.load_state_dict(Propagate(other.build(kind), form).state_dict())
            check(twin.tensor, other)
            check(module.tensor, A)

    def test_another_shape_is_refused(self, form, kind):
        state = Propagate(sample((3, 3)).build(kind), form).state_dict()
        with pytest.raises((InputError, RuntimeError), match=r"\[3, 3\]"):
            Propagate(matrix().build(kind), form).load_state_dict(state)

    def test_calls_share_their_plans(self, form, kind):
        module = Propagate(matrix().build(kind), form)
        assert module.tensor._structure is module.tensor._structure


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["buffer", "parameter"])
def test_compile_and_export(form, kind):
    A, x = matrix(), torch.randn(4)
    module = Propagate(A.build(kind), form)
    torch.compiler.reset()
    close(torch.compile(module, backend="aot_eager", fullgraph=True)(x), (A.values * A.present) @ x)
    close(torch.export.export(module, (x,)).module()(2 * x), 2 * module(x))


class Named(SparseTensor):
    pass


@pytest.mark.parametrize("form", FORMS)
def test_the_fill_value_and_metadata_are_kept(form):
    def built(fill):
        tensor = Named([[1, 0], [0, 1]], [1.0, 2.0], fill_value=torch.tensor([[fill], [0.0]]), attrs={"year": 2024})
        tensor.name = "ring"
        return Propagate(tensor, form).double()

    module = built(3.0)
    module.load_state_dict(built(7.0).state_dict())
    assert (type(module.tensor), module.tensor.name, module.tensor.attrs) == (Named, "ring", {"year": 2024})
    close(module.tensor.to_dense(), [[7, 2], [1, 0]])


def test_a_buffer_without_values_or_persistence():
    buffer = HybridBuffer(SparseTensor([[0, 2]]), persistent=False)
    assert buffer().values is None
    assert not buffer.state_dict()
    assert not list(buffer.parameters())


def test_a_parameter_has_no_padding_and_leaves_its_source_alone():
    A = matrix()
    source = A.build("masked")
    learnt = HybridParameter(source)
    learnt().sum().backward()
    torch.optim.SGD(learnt.parameters(), 1.0).step()
    close(learnt.data, (A.values - 1) * A.present)
    check(source, A)


@pytest.mark.parametrize("kind", KINDS)
def test_functional_call(kind):
    A, x = matrix(), torch.randn(4)
    module = Propagate(A.build(kind), "parameter")
    doubled = {name: 2 * parameter for name, parameter in module.named_parameters()}
    close(torch.func.functional_call(module, doubled, x), 2 * module(x))


@pytest.mark.parametrize("indices", [[[0, 1]], [[1, 0]]])
def test_a_registered_tensor_keeps_following_its_parameter(indices):
    def built(values):
        module = nn.Module()
        module.weights = nn.Parameter(torch.tensor(values))
        module.register_buffer("A", SparseTensor(indices, module.weights))
        return module

    module = built([1.0, 2.0])
    module.load_state_dict(built([5.0, 7.0]).state_dict())
    module.A.square().sum().backward()
    close(module.weights.grad, [10, 14])
    with pytest.raises(InputError, match="follows a Parameter"):
        module.A.copy_(2 * module.A)


def test_errors():
    A = SparseTensor([[0, 1]])
    with pytest.raises(InputError, match="got a Tensor"):
        HybridParameter(torch.ones(2))
    with pytest.raises(InputError, match="must be a SparseTensor too"):
        A.copy_(A.to_masked())
    with pytest.raises(InputError, match="has shape"):
        A.copy_(A[:1])


def test_a_tensor_is_no_dataclass_to_other_code():
    record = dataclasses.make_dataclass("Record", ["tensor"])(MaskedTensor([1.0]))
    assert isinstance(dataclasses.asdict(record)["tensor"], MaskedTensor)


class Partly(nn.Module):
    """Returns a sparse or masked tensor, and has a parameter that it never uses."""

    def __init__(self, kind, seed):
        super().__init__()
        torch.manual_seed(seed)
        present = (torch.randperm(16) < 9).view(4, 4)
        self.fixed = HybridBuffer(Dense(torch.randn(4, 4), present).build(kind))
        self.learnt = HybridParameter(Dense(torch.randn(4, 4), present).build(kind))
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {"out": self.fixed() * self.learnt() * x}


def gradients(model, ranks):
    found = []
    for step in range(2):
        model.zero_grad()
        for rank in ranks:
            loss = model(torch.arange(4.0) + rank + step)["out"].square().mean()
            (loss / len(ranks)).backward()
        found.append([parameter.grad for parameter in model.parameters()])
    return found


def worker(rank, folder):
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timedelta(minutes=10), world_size=2, rank=rank)
    # Each process starts with other entries, and gets those of the first.
    models = [DistributedDataParallel(Partly(kind, rank), find_unused_parameters=True) for kind in KINDS]
    torch.save([gradients(model, [rank]) for model in models], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_get_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    expected = [gradients(Partly(kind, 0), [0, 1]) for kind in KINDS]
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


@pytest.mark.parametrize("wrap", [nn.Parameter, nn.Buffer])
def test_what_a_module_would_ignore_is_refused(wrap):
    for tensor in (SparseTensor([[0]], [1.0]), MaskedTensor([1.0], [True])):
        with pytest.raises(InputError, match="HybridParameter or HybridBuffer"):
            wrap(tensor)
