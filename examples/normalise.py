"""Run a function written for plain tensors on a tensor that is sparse in its last dim.

The fill value follows each step, one number a row, so the zeros are rescaled without being stored.
"""

from typing import Any

import torch

from pyhybrid import MaskedTensor, SparseTensor


def rescale(rows: Any) -> Any:
    """Map each row onto [0, 1]. Nothing here depends on the kind of tensor."""
    low = torch.min(rows, dim=-1, keepdim=True).values
    span = torch.max(rows, dim=-1, keepdim=True).values - low
    return (rows - low) / span.clamp_min(1e-12)


def main() -> None:
    """Rescale the same numbers with their zeros counted, skipped and masked."""
    dense = torch.zeros(2, 3, 1000)
    dense[0, 0, :3] = torch.tensor([-2.0, 6.0, 2.0])
    dense[1, 2, 500:502] = torch.tensor([4.0, 8.0])

    sparse = SparseTensor.from_dense(dense)
    result = rescale(sparse)
    print(f"stored: {result.nnz} of {result.numel()}")
    print("equals the dense result:", torch.allclose(result.to_dense(), rescale(dense)))
    print("zeros counted:", result[0, 0, :4].to_dense().tolist())
    print("zeros skipped:", rescale(sparse.with_fill(None))[0, 0].values.tolist())
    print("zeros masked:", rescale(MaskedTensor(dense, dense != 0))[0, 0, :3].data.tolist())


if __name__ == "__main__":
    main()
