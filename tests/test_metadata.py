import copy
import io

import pytest
import torch

from pyhybrid import InputError, MaskedTensor, SparseTensor, contract


class NamedSparse(SparseTensor):
    def __init__(self, extra, data, **options):
        super().__init__(data.nonzero().T, data[data != 0], data.shape, **options)
        self.extra = extra


class NamedMasked(MaskedTensor):
    def __init__(self, extra, data, **options):
        super().__init__(data, data != 0, **options)
        self.extra = extra


@pytest.fixture(params=[NamedSparse, NamedMasked])
def make(request):
    return lambda name: request.param(name.upper(), torch.eye(2), attrs={"name": name, "unit": "m"})


def names(tensors):
    assert all(tensor.extra == tensor.attrs["name"].upper() for tensor in tensors)
    return "".join(tensor.attrs["name"] for tensor in tensors)


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    with torch.serialization.safe_globals([NamedSparse, NamedMasked]):
        return torch.load(file)


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: 1 - t.exp(),
        lambda t: t * t.T,
        lambda t: t @ t,
        lambda t: t[1:, None],
        lambda t: t.flatten(),
        lambda t: t.to(torch.float64).detach(),
        lambda t: t.softmax(1),
        lambda t: t.unsqueeze(-1).catvalue(t.unsqueeze(-1)).sum(-1),
        lambda t: torch.cat([t, t], 1),
        lambda t: contract("ik,kj->ij", torch.eye(2), t, onto=t),
        copy.deepcopy,
        reloaded,
    ],
)
def test_class_attributes_and_attrs_follow(make, operation):
    tensor = make("a")
    result = operation(tensor)
    assert (type(result), result.extra, result.attrs) == (type(tensor), "A", {"name": "a", "unit": "m"})
    result.attrs["name"] = "changed"
    assert tensor.attrs["name"] == "a"


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda s: s, "abc"),
        (lambda s: s[1:], "bc"),
        (lambda s: s[[2, 0, 0]], "caa"),
        (lambda s: s[torch.tensor([True, False, True])], "ac"),
        (lambda s: torch.cat([s[2:], s]), "cabc"),
        (lambda s: s.permute(1, 2, 0).unbind(2), "abc"),
        (lambda s: torch.stack([s, s[[2, 1, 0]]], 1)[:, 1], "cba"),
        (lambda s: s.flatten(0, 1), "aabbcc"),
        (lambda s: (2 * s).relu().double(), "abc"),
        (lambda s: s @ s, "abc"),
        (lambda s: s.diag([1, 2], True) if isinstance(s, SparseTensor) else s.diag([1, 2]), "abc"),
        (lambda s: s.sum(2, return_sparse=True) if isinstance(s, SparseTensor) else s.sum(2), "abc"),
        (lambda s: s * s[0], "abc"),
        (reloaded, "abc"),
    ],
)
def test_members_get_their_own_back(make, operation, expected):
    stack = torch.stack([make(name) for name in "abc"])
    assert stack.attrs == {"unit": "m"}
    assert names(list(operation(stack))) == expected


def test_members_along_a_dense_dim_and_mixed_ones(make):
    a, b = make("a").unsqueeze(-1), make("b").unsqueeze(-1)
    assert names(torch.stack([a, b], -1).unbind(-1)) == "ab"
    assert names([torch.cat([a, b])[2:]]) == "b"
    assert torch.cat([a, b])[1:3].attrs == {"unit": "m"}
    assert torch.stack([a, b]).reduce("sum", 0, **({"return_sparse": True} if isinstance(a, SparseTensor) else {}))[
        0
    ].attrs == {"unit": "m"}


def test_operands_merge_their_attrs_and_the_subclass_wins():
    plain = SparseTensor(torch.tensor([[0], [0]]), None, (2, 2), attrs={"weights": torch.ones(2)})
    named = NamedSparse("X", torch.eye(2), attrs={"name": "x"})
    result = plain + named
    assert (type(result), result.extra, set(result.attrs)) == (NamedSparse, "X", {"weights", "name"})
    assert [type(part) for part in torch.stack([plain, named])] == [SparseTensor, NamedSparse]
    assert torch.stack([plain, named]).to_masked()[1].attrs == named.attrs
    with pytest.raises(InputError, match="attrs must be a Mapping"):
        MaskedTensor([1.0], attrs="name")
