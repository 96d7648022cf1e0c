"""Takes other libraries' tensors apart into coordinates or masks and values, and puts them together."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.broadcast import spread
from pyhybrid._kernels import kernels_for
from pyhybrid._kernels.walk import index_dtype
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import outside_modes, tracing, under_transform, unwrapped
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError

Parts = tuple[Tensor | Pattern, Tensor | None, Sequence[int]]


def of_torch(matrix: Any, layout: torch.layout) -> Parts:
    """Return the indices, values and shape of one of torch's sparse tensors."""
    if checks.instance(matrix, Tensor, "A").layout is not layout:
        raise InputError(f"A has layout {matrix.layout}; convert it with A.to_{str(layout)[6:]}() first")
    if matrix.layout is torch.sparse_coo:
        matrix = matrix.coalesce()
        return matrix.indices(), matrix.values(), matrix.shape
    columns, values = matrix.col_indices(), matrix.values()
    if columns.ndim == 1 and not tracing():
        return of_compressed_rows(matrix.crow_indices(), columns, values, matrix.shape)
    batch = torch.ones(columns.shape, dtype=torch.bool, device=columns.device).nonzero().T[:-1]
    rows = torch.repeat_interleave(matrix.crow_indices().diff().flatten().long()) % max(matrix.shape[len(batch)], 1)
    return torch.cat([batch, rows[None], columns.view(1, -1).long()]), values.flatten(0, len(batch)), matrix.shape


def of_compressed_rows(pointers: Tensor, columns: Tensor, values: Any, shape: Sequence[int] | None) -> Parts:
    """Return the parts of a matrix in CSR, which nobody need have checked."""
    rows, entries = len(pointers) - 1, len(columns)
    if shape is None:
        shape = (max(rows, 0), max(int(columns.max()) + 1, 0) if entries else 0)
    sizes = checks.sizes(shape, "shape")
    if rows >= 0 and sizes[:1] != (rows,):
        raise InputError(f"shape is {list(sizes)}, but the row pointers describe {rows} rows")
    if rows > 0 and entries and len(sizes) > 1 and not tracing() and kernels_for(columns.device).streams:
        pattern = outside_modes(_of_sorted_rows, unwrapped(pointers), unwrapped(columns), sizes[:2])
        if pattern is not None:
            return pattern, values, sizes
    starts = pointers.long()
    if rows < 0 or starts[0] != 0 or starts[-1] != entries or (starts[1:] < starts[:-1]).any():
        raise InputError(f"the row pointers must rise from 0 to {entries}, the number of entries")
    return torch.stack([torch.repeat_interleave(starts.diff(), output_size=entries), columns.long()]), values, sizes


def _of_sorted_rows(pointers: Tensor, columns: Tensor, shape: tuple[int, ...]) -> Pattern | None:
    """Return a pattern that stays compressed, if the matrix is sound and sorted."""
    found = kernels_for(columns.device).keys.sorted_rows(pointers, columns, shape[1])
    return None if found is None else Pattern.around(found[1][None], shape, found[0])


def _compressed(pattern: Pattern, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return copies of a matrix's pointers and columns."""
    pointers = pattern.pointers()
    if pointers is None:
        pointers = kernels_for(pattern.device).keys.compress(pattern.tensor[0], pattern.shape[0])
    return pointers.to(dtype, copy=True), memory.empty(pattern.rows, dtype, pattern.device).copy_(pattern.later_dims[0])


def _require_matrix(tensor: HybridTensor[Pattern], name: str) -> None:
    if tensor._structural_dim != 2:
        raise InputError(f"{name} needs 2 sparse dims, and got {tensor._structural_dim}; reshape or index first")


def matrix_parts(tensor: HybridTensor[Pattern], name: str) -> tuple[Tensor, Tensor | None]:
    """Return a copy of the indices, and the values, for a matrix format whose absent entries are zeros."""
    _require_matrix(tensor, name)
    return tensor._structure.new_copy(), tensor._factors(name)


def to_coo(tensor: HybridTensor[Pattern]) -> Tensor:
    """Return a coalesced `torch.sparse_coo` tensor."""
    if math.prod(tensor.shape) >= 2**63:
        raise InputError(f"the shape {list(tensor.shape)} has more than 2**63 - 1 elements, which torch cannot hold")
    tensor._factors("torch's COO layout")
    indices = tensor._structure.new_copy()
    return torch.sparse_coo_tensor(indices, tensor._stored(), tensor.shape, is_coalesced=True, check_invariants=False)


def to_csr(tensor: HybridTensor[Pattern]) -> Tensor:
    """Return a `torch.sparse_csr` tensor."""
    _require_matrix(tensor, "torch's CSR layout")
    tensor._factors("torch's CSR layout")
    values = tensor._stored()
    if tracing() or under_transform() or values.requires_grad:
        return to_coo(tensor).to_sparse_csr()
    parts = _compressed(tensor._structure, torch.int64)
    return torch.sparse_csr_tensor(*parts, values, tensor.shape, device=values.device, check_invariants=False)


def of_scipy(matrix: Any) -> Parts:
    """Return copies of the indices and values of a SciPy sparse array or matrix, and its shape."""
    if not hasattr(matrix, "tocoo"):
        raise InputError(
            f"expected a SciPy sparse array, got a {type(matrix).__name__}; use from_dense for a dense one"
        )
    if matrix.format == "csr" and matrix.ndim == 2:
        # These two are only read, so they are copied only if torch cannot view them.
        pointers, columns = (
            torch.from_numpy(np.require(part, requirements=["W"]).ravel())
            for part in (matrix.indptr, matrix.indices[: matrix.nnz])
        )
        values = checks.tensor(matrix.data[: matrix.nnz], "the matrix")
        return of_compressed_rows(pointers, columns, values, matrix.shape)
    listed = matrix.tocoo()
    return torch.from_numpy(np.stack(listed.coords)), checks.tensor(listed.data, "the matrix"), listed.shape


def to_scipy(tensor: HybridTensor[Pattern]) -> Any:
    """Return a `csr_array` for a matrix and a `coo_array` otherwise, from a tensor without dense dims."""
    from scipy import sparse

    tensor._factors("SciPy")
    pattern, values = tensor._structure, tensor._stored()
    values = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
    data = values.numpy(force=True).copy()
    if tensor.ndim != 2:
        return sparse.coo_array((data, tuple(pattern.new_copy().numpy(force=True))), pattern.shape)
    memory.require(8 * pattern.shape[0], torch.device("cpu"), "the rows' pointers", "use to_torch_sparse_coo")
    pointers, columns = _compressed(pattern, index_dtype(max(*pattern.shape, *pattern.rows)))
    return sparse.csr_array((data, columns.numpy(force=True), pointers.numpy(force=True)), pattern.shape)


def of_torch_sparse(matrix: Any) -> Parts:
    """Return the indices, values and sparse sizes of a `torch_sparse.SparseTensor`."""
    if not hasattr(matrix, "sparse_sizes"):
        raise InputError(f"expected a torch_sparse.SparseTensor, got a {type(matrix).__name__}")
    rows, columns, values = matrix.coo()
    return torch.stack([rows, columns]), values, matrix.sparse_sizes()


def to_torch_sparse(tensor: HybridTensor[Pattern]) -> Any:
    """Return a `torch_sparse.SparseTensor`."""
    try:
        import torch_sparse
    except AttributeError as error:
        raise ImportError("torch_sparse needs the set-up in the manual's page on conversions") from error

    (rows, columns), values = matrix_parts(tensor, "torch_sparse")
    return torch_sparse.SparseTensor(rows, None, columns, values, tensor._structure.shape, is_sorted=True)


def of_torch_masked(masked: Any, masked_dim: int | None) -> tuple[Tensor, Tensor]:
    """Return the data of a `torch.masked.MaskedTensor`, and its mask over the first `masked_dim` dims."""
    masked = checks.instance(masked, torch.masked.MaskedTensor, "the tensor")
    data = masked.get_data().to_dense()
    mask = masked.get_mask().to_dense()
    count = mask.ndim if masked_dim is None else checks.dim(masked_dim, mask.ndim + 1, "masked_dim")
    rows = mask.reshape(*mask.shape[:count], math.prod(mask.shape[count:]))
    if (rows.any(-1) & ~rows.all(-1)).any():
        raise InputError(f"masked_dim is {masked_dim}, but the mask varies along the dims after those")
    return data, rows.all(-1)


def of_masked_array(array: np.ma.MaskedArray | Tensor, mask: object) -> tuple[Tensor, Tensor]:
    """Return the data of a `numpy.ma` or `torch.masked` array, and where both its own mask and `mask` are valid."""
    if isinstance(array, Tensor):
        data, valid = of_torch_masked(array, None)
    else:
        data = checks.tensor(np.asarray(array.data), "data")
        valid = checks.tensor(np.asarray(~np.ma.getmaskarray(array)), "the mask of data").to(data.device)
    if mask is None:
        return data, valid
    given = Mask.of(mask, "mask")
    if data.shape[: len(given.shape)] != given.shape:
        raise InputError(f"data has shape {list(data.shape)}; it must start with {list(given.shape)}, the mask's shape")
    return data, valid & spread(given.tensor.to(valid.device), valid.ndim)


def padded_batch(tensors: Sequence[Any], masked_dim: int | None) -> tuple[Tensor, Tensor]:
    """Return tensors padded to one shape and stacked, and the mask over the first `masked_dim` dims of that."""
    items = [checks.tensor(tensor, "an item of tensors") for tensor in tensors]
    if not items or any(item.ndim != items[0].ndim for item in items):
        raise InputError(f"tensors must hold at least one, all with equally many dims; got {[x.ndim for x in items]}")
    for item in items:
        checks.same_device(items[0].device, item.device, "the tensors")
    sizes = torch.tensor([item.shape for item in items], dtype=torch.int64, device=items[0].device)
    varying = [dim + 2 for dim, column in enumerate(sizes.T) if (column != column[0]).any()]
    count = (
        max([min(2, items[0].ndim + 1), *varying]) if masked_dim is None else checks.integer(masked_dim, "masked_dim")
    )
    if not max([1, *varying]) <= count <= items[0].ndim + 1:
        raise InputError(f"masked_dim is {count}; these tensors need {max([1, *varying])} to {items[0].ndim + 1}")
    mask = mask_of_lengths(sizes[:, : count - 1], sizes[:, : count - 1].amax(0).tolist())
    rows = torch.cat([item.reshape(math.prod(item.shape[: count - 1]), *item.shape[count - 1 :]) for item in items])
    return unpacked(rows, mask), mask


def unpacked(rows: Tensor, mask: Tensor) -> Tensor:
    """Return zeros of the mask's shape, with `rows` in order where it is True."""
    return rows.new_zeros(mask.shape + rows.shape[1:]).index_put_((mask,), rows)


def mask_of_lengths(lengths: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the `[batch, *sizes]` mask that is True below `lengths[batch, dim]` in each dim."""
    mask = torch.ones(len(lengths), dtype=torch.bool, device=lengths.device)
    for dim, size in enumerate(sizes):
        below = torch.arange(size, device=lengths.device) < lengths[:, dim, None]
        mask = mask[..., None] & below.view(len(lengths), *(1,) * dim, size)
    return mask
