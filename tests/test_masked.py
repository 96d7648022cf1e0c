import pytest
import torch

from pyhybrid import InputError, MaskedTensor, filterinf
from tests.oracle import close


@pytest.mark.parametrize("padding", [100, torch.nan, torch.inf])
@pytest.mark.parametrize("is_filled", [False, True])
def test_padding_takes_no_part(kernels, padding, is_filled):
    data = torch.tensor([1, 2, padding], dtype=torch.float32, requires_grad=True)
    x = MaskedTensor(data, [True, True, False], is_filled=is_filled)
    assert [x.sum(0).data.item(), x.min(0).data.item(), x.mean(0).data.item()] == [3, 1, 1.5]
    close(torch.autograd.grad(x.sum(0).data, data)[0], [1, 1, 0])
    close(torch.autograd.grad(x.tuplewiseapply(torch.log).sum(0).data, data)[0], [1, 0.5, 0])


def test_properties():
    x = MaskedTensor(torch.ones(2, 3, 4, 5, dtype=torch.int16), torch.eye(2, 3, dtype=torch.bool), padvalue=-1)
    assert (x.maskedshape, x.denseshape, x.masked_dim, x.dense_dim) == ((2, 3), (4, 5), 2, 2)
    assert x.fullmask.shape == (2, 3, 1, 1)
    assert (x.data.dtype, x.padvalue) == (torch.int16, -1)
    assert x.data[:, :, 0, 0].tolist() == [[1, -1, -1], [-1, 1, -1]]


def test_functions_see_zeros_and_padding_is_filled_again():
    seen = []
    x = MaskedTensor([1.0, torch.nan], [True, False], padvalue=7)
    result = x.tuplewiseapply(lambda data: seen.append(data.tolist()) or data + 1)
    assert (seen, result.data.tolist()) == ([[1, 0]], [2, 7])


def test_filling_in_place_changes_no_other_tensor():
    data = torch.tensor([1.0, 2.0])
    x = MaskedTensor(data, [True, False])
    sibling, before = x.with_values(data), x.data
    x.fill_masked_(torch.inf)
    assert (x.data.tolist(), x.padvalue) == ([1, torch.inf], torch.inf)
    assert (data.tolist(), sibling.data.tolist(), before.tolist()) == ([1, 2], [1, 0], [1, 0])
    assert x.to(torch.int64).data.tolist() == [1, 0]


def test_data_follows_an_update_of_the_values():
    data = torch.ones(2)
    x = MaskedTensor(data, [True, False])
    assert x.data.tolist() == [1, 0]
    data += 1
    assert x.data.tolist() == [2, 0]


def test_data_read_without_gradients_keeps_them_for_later():
    x = MaskedTensor(torch.ones(2, requires_grad=True), [True, False])
    with torch.no_grad():
        assert not x.data.requires_grad
    assert x.data.requires_grad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0, 2.0], [1, 0]), "pass booleans"),
        (([1.0, 2.0], [True]), r"data has shape \[2\]; it must start with \[1\]"),
        (([1.0], [[True]]), r"must start with \[1, 1\]"),
        (([1], [True], torch.inf), "a number that torch.int64 can hold"),
        (([1], [True], 0.5), "a number that torch.int64 can hold"),
        (([1.0], [True], "0"), "padvalue is '0'"),
    ],
)
def test_bad_construction(arguments, message):
    with pytest.raises(InputError, match=message):
        MaskedTensor(*arguments)


def test_filterinf():
    close(filterinf(torch.tensor([torch.inf, -torch.inf, torch.nan, 2])), [0, 0, torch.nan, 2])


def test_a_write_to_the_padding_of_data_reaches_no_result():
    sums = MaskedTensor([[1.0, 2.0], [3.0, 4.0]], [[True, True], [False, False]]).sum(1)
    sums.data[1] = 5
    assert (sums.to_dense().tolist(), sums.add(MaskedTensor([1.0, 1.0])).data.tolist()) == ([3, 0], [4, 1])


def test_the_data_of_a_complex_result_has_a_gradient():
    data = torch.tensor([[1j, 2]], requires_grad=True)
    MaskedTensor(data, [[True, False]]).sum(1).data.imag.sum().backward()
    assert data.grad.tolist() == [[1j, 0]]
