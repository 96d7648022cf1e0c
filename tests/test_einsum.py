"""What `torch.einsum` costs, returns and refuses. `test_references.py` checks its values on random equations."""

import pytest
import torch

from pyhybrid import InputError, SparseTensor
from pyhybrid._functions import einsum
from tests.oracle import Dense, check, close, sample


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.parametrize("equation", ["ijc,jc->ic", "ijc,jc->ci", "ijc,jc->i"])
def test_dense_dims_stay_dense_and_get_gradients(monkeypatch, layout, equation):
    equations, multiply = [], einsum.multiply

    def watched(equation, *arguments, **keywords):
        equations.append(equation)
        return multiply(equation, *arguments, **keywords)

    monkeypatch.setattr(einsum, "multiply", watched)
    a, x = sample((4, 5), (3,), grad=True), sample((5, 3), grad=True).values
    expected = torch.einsum(equation, a.values * a.fullmask, x)
    check(torch.einsum(equation, a.build(layout), x).to_dense(), Dense(expected, None), [a.values, x])
    assert equations == ["ij,j->i"]


def test_a_huge_tensor_needs_no_large_intermediate():
    size = 200_000
    T = SparseTensor(torch.randint(size, (3, 50)), torch.randn(50), (size,) * 3)
    B, C = torch.randn(2, size, 2)
    i, j, k = T.indices
    close(torch.einsum("ijk,jr,kr->ir", T, B, C), torch.zeros(size, 2).index_add(0, i, T.values[:, None] * B[j] * C[k]))
    close(torch.einsum("ijk,jr,kr->", T, B, C), T.values @ (B[j] * C[k]).sum(1))
    # A result on a sparse operand's own entries stays sparse.
    close(torch.einsum("ijk,jr,kr->ijk", T, B, C).values, T.values * (B[j] * C[k]).sum(1))


def test_sublists_and_compiling():
    A, x = sample((4, 5), (3,)).build("sparse"), sample((5, 3)).values
    expected = torch.einsum("ijc,jc->ic", A.to_dense(), x)
    close(torch.einsum(x, [1, 2], A, [0, 1, 2], [0, 2]), expected)
    torch.compiler.reset()
    compiled = torch.compile(lambda A, x: torch.einsum("ijc,jc->ic", A, x), fullgraph=True, backend="aot_eager")
    close(compiled(A, x), expected)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ijc->i", "names 1 operands, but got 2"),
        ("ij,j->i", "must name all 3 dims of operand 1"),
        ("ijc,j1->i", "only letters"),
        ("ijc,jc->ii", "repeats 'i' in the result"),
        ("ijc,jc->k", "'k' in the result but in no operand"),
        ("iic,jc->i", "repeats 'i' in one operand"),
        ("ijc,ic->i", "gives 'i' the sizes 4 and 5"),
    ],
)
def test_bad_equations(equation, message):
    with pytest.raises(InputError, match=message):
        torch.einsum(equation, sample((4, 5), (3,)).build("sparse"), torch.ones(5, 3))
