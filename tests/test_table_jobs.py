"""Whole jobs on a table with gaps and on a matrix of scores, checked against NumPy, SciPy and plain torch."""

import numpy as np
import pytest
import torch

from pyhybrid import MaskedTensor, SparseTensor
from tests.conftest import require
from tests.oracle import close


def test_imputing_and_standardising_a_table_with_missing_values():
    raw = torch.randn(40, 6, dtype=torch.float64) * torch.arange(1, 7) + 10
    raw[torch.rand(40, 6) < torch.tensor([0, 0.2, 0.2, 0.3, 0.3, 0.9])] = torch.nan
    raw[3, 0] = 1e6
    raw.requires_grad_()

    table = MaskedTensor(raw, ~raw.isnan())
    table = table[:, table.count(0) >= 20]
    low, high = table.quantile(torch.tensor([0.25, 0.75]), 0)
    table = table.filter((table - table.quantile(0.5, 0)).abs() <= 3 * (high - low))
    imputed = torch.where(table.mask, table, table.quantile(0.5, 0))
    standardised = (imputed - table.mean(0)) / table.std(0)

    array = np.ma.masked_invalid(raw.detach().numpy())
    columns = array.count(0) >= 20
    array = array[:, columns]
    spread = np.subtract(*np.nanquantile(array.filled(np.nan), [0.75, 0.25], 0))
    array = np.ma.masked_where((abs(array - np.ma.median(array, 0)) > 3 * spread).filled(True), array)
    filled = np.where(array.mask, np.ma.median(array, 0), array.data)
    assert standardised.shape == (40, 5)
    assert standardised.mask.all()
    assert not table.mask[3, 0]
    close(standardised.data, ((filled - array.mean(0)) / array.std(0, ddof=1)).data)

    expected = []
    for column, valid in zip(raw[:, columns].T, torch.from_numpy(~array.mask).T, strict=True):
        known = column[valid]
        expected.append((column.where(valid, known.quantile(0.5)) - known.mean()) / known.std())
    results = standardised.data, torch.stack(expected, 1)
    close(*[torch.autograd.grad(result.sin().sum(), raw)[0] for result in results])


@pytest.mark.parametrize("layout", ["sparse", "masked"])
def test_top_k_sparsification(layout):
    sparse = require("scipy.sparse")
    k = 3
    edges = torch.rand(30, 30) < torch.linspace(0, 0.8, 30)[:, None]
    scores = torch.randn(30, 30, dtype=torch.float64, requires_grad=True)
    features = torch.randn(30, 4, dtype=torch.float64, requires_grad=True)

    A = SparseTensor(edges.nonzero().T, scores[edges], (30, 30)) if layout == "sparse" else MaskedTensor(scores, edges)
    nearest = A.remove_diagonal().keep_topk(k, dim=1)
    out = (nearest.softmax(1) @ features).to_dense()

    matrix = sparse.csr_array((scores * edges).detach().numpy())
    matrix.setdiag(0)
    matrix.eliminate_zeros()
    for row in np.split(matrix.data, matrix.indptr[1:-1]):
        row[np.argsort(row)[:-k]] = 0
    close(nearest.to_dense(), matrix.toarray())
    assert nearest.count(1).tolist() == np.diff(matrix.indptr).clip(max=k).tolist()

    allowed = edges & ~torch.eye(30, dtype=torch.bool)
    best = scores.where(allowed, -1e30).topk(k)
    real = allowed.gather(1, best.indices)
    expected = ((best.values.softmax(1) * real)[..., None] * features[best.indices]).sum(1)
    close(out, expected)
    assert torch.equal(A.remove_diagonal().topk(k).indices.to_dense(), best.indices * real)
    gradients = [torch.autograd.grad(result.sin().sum(), [scores, features]) for result in (out, expected)]
    torch.testing.assert_close(*gradients)
