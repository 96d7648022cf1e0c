"""The operations of SuiteSparse:GraphBLAS that the benchmarks time, on float32 and float64.

GraphBLAS runs in non-blocking mode, and each result is waited for. That makes it do the work that it would put off,
sorting included. The package's `api` raises on a bad status, and frees an object when its handle is dropped.
This module imports without the package, but nothing in it can then be called.
"""

import importlib.util
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

#: The optional package that holds the C library.
PACKAGE = "suitesparse_graphblas"

if importlib.util.find_spec(PACKAGE):
    from suitesparse_graphblas import api, check_status, ffi, initialize, is_initialized, lib, utils

    if not is_initialized():
        initialize(blocking=False)
    # Run only the kernels that the library was built with, so that no compiler starts on the clock.
    api.global_options.global_set_int32(lib.GxB_JIT_C_CONTROL, lib.GxB_JIT_RUN)

#: GraphBLAS's names of NumPy's types. Indices are never negative, so they can be read as unsigned.
_TYPES = {np.float32: "FP32", np.float64: "FP64", np.int32: "UINT32", np.int64: "UINT64"}


def use_threads(count: int) -> None:
    """Set how many threads GraphBLAS may use."""
    api.global_options.global_set_int32(lib.GxB_GLOBAL_NTHREADS, count)


def _type(dtype: np.dtype) -> Any:
    return getattr(lib, f"GrB_{_TYPES[dtype.type]}")


def _operator(name: str, dtype: np.dtype) -> Any:
    """Return a built-in binary operator, monoid or semiring, such as "plus", "max_monoid" or "min_plus_semiring"."""
    return getattr(lib, f"GrB_{name.upper()}_{_TYPES[dtype.type]}")


def _selection(index: slice | np.ndarray, size: int) -> tuple[Any, int, int]:
    """Return an index as GraphBLAS's list, the length or the code that goes with that, and how many it selects."""
    if isinstance(index, np.ndarray):
        return ffi.from_buffer("GrB_Index[]", np.ascontiguousarray(index, np.int64)), len(index), len(index)
    span = range(size)[index]
    if span.step != 1 or not span:
        raise ValueError(f"a slice must have a step of 1 and select something, but got {index}")
    if len(span) == size:
        return lib.GrB_ALL, size, size
    return ffi.new("GrB_Index[]", [span[0], span[-1]]), lib.GxB_RANGE, len(span)


def _lend(array: np.ndarray, vector: Any) -> None:
    """Make a raw vector a read-only view of a contiguous array, which must outlive it."""
    data = ffi.new("void**", ffi.from_buffer(array))
    status = lib.GxB_Vector_load(
        vector, data, _type(array.dtype), array.size, array.nbytes, lib.GxB_IS_READONLY, ffi.NULL
    )
    check_status(vector, status)


def _take(vector: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """Move a raw vector's memory into an array. Without a `dtype`, it holds indices of either width."""
    data, kind, handling = ffi.new("void**"), ffi.new("GrB_Type*"), ffi.new("int*")
    count, size = ffi.new("uint64_t*"), ffi.new("uint64_t*")
    check_status(vector, lib.GxB_Vector_unload(vector, data, kind, count, size, handling, ffi.NULL))
    if dtype is None:
        dtype = np.dtype(np.int32 if kind[0] in (lib.GrB_INT32, lib.GrB_UINT32) else np.int64)
    return utils.claim_buffer(ffi, data[0], count[0], dtype, handling[0] - lib.GrB_DEFAULT)


class _Stored:
    """What vectors and matrices share."""

    handle: Any
    dtype: np.dtype
    shape: tuple[int, ...]

    def to_coo(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the coordinates and the values of the entries."""
        kind = "vector" if len(self.shape) == 1 else "matrix"
        extract = getattr(getattr(api, kind), f"{kind}_extract_tuples_{_TYPES[self.dtype.type].lower()}")
        *coordinates, values = extract(self.handle)
        return [part.view(np.int64) for part in coordinates], values

    def to_dense(self, fill: float) -> np.ndarray:
        """Return an array that has `fill` in place of the absent entries."""
        coordinates, values = self.to_coo()
        dense = np.full(self.shape, fill, self.dtype)
        dense[tuple(coordinates)] = values
        return dense


class Vector(_Stored):
    """A vector of GraphBLAS, which starts empty."""

    def __init__(self, dtype: np.dtype, size: int) -> None:
        self.handle, self.dtype, self.shape = api.vector.vector_new(_type(dtype), size), dtype, (size,)

    @classmethod
    def from_dense(cls, array: np.ndarray) -> Self:
        """Copy an array, into the full format."""
        array, out = np.ascontiguousarray(array), cls(array.dtype, len(array))
        _lend(array, out.handle[0])
        out.handle = api.vector.vector_dup(out.handle)
        return out.wait()

    def wait(self) -> Self:
        """Finish the work that was put off."""
        api.vector.vector_wait(self.handle, lib.GrB_MATERIALIZE)
        return self


class Matrix(_Stored):
    """A matrix of GraphBLAS, which starts empty."""

    def __init__(self, dtype: np.dtype, *shape: int) -> None:
        self.handle, self.dtype, self.shape = api.matrix.matrix_new(_type(dtype), *shape), dtype, shape

    @classmethod
    def from_coo(cls, row: np.ndarray, column: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> Self:
        """Sort entries, and add up duplicates."""
        out = cls(values.dtype, *shape)
        row, column = np.ascontiguousarray(row, np.int64), np.ascontiguousarray(column, np.int64)
        build = getattr(api.matrix, f"matrix_build_{_TYPES[out.dtype.type].lower()}")
        build(out.handle, row, column, np.ascontiguousarray(values), len(values), _operator("plus", out.dtype))
        return out.wait()

    @classmethod
    def from_dense(cls, array: np.ndarray) -> Self:
        """Copy an array, into the full format."""
        return cls._copied(array.shape, lib.GxB_FULL, x=array)

    @classmethod
    def from_scipy(cls, csr: Any) -> Self:
        """Copy SciPy's CSR matrix, which must be canonical. Its indices are not widened, checked or sorted again."""
        return cls._copied(csr.shape, lib.GxB_SPARSE, p=csr.indptr, i=csr.indices, x=csr.data)

    @classmethod
    def _copied(cls, shape: Sequence[int], layout: int, **parts: np.ndarray) -> Self:
        """Copy the arrays of a matrix that is stored by rows. They have the names of a container's fields."""
        parts = {name: np.ascontiguousarray(part) for name, part in parts.items()}
        out, owner = cls(parts["x"].dtype, *shape), api.container.container_new()
        box = owner[0]
        box.nrows, box.ncols = shape
        box.nvals, box.format, box.orientation = parts["x"].size, layout, lib.GrB_ROWMAJOR
        for name, part in parts.items():
            _lend(part, getattr(box, name))
        check_status(out.handle, lib.GxB_load_Matrix_from_Container(out.handle[0], box, ffi.NULL))
        # GraphBLAS copies on all its threads, and NumPy would on one.
        out.handle = api.matrix.matrix_dup(out.handle)
        return out.wait()

    @classmethod
    def vstack(cls, parts: Sequence[Matrix]) -> Self:
        """Put matrices one below the other."""
        out = cls(parts[0].dtype, sum(part.shape[0] for part in parts), parts[0].shape[1])
        api.matrix.matrix_concat(out.handle, [part.handle for part in parts], len(parts), 1)
        return out.wait()

    def to_scipy(self) -> Any:
        """Return SciPy's CSR matrix. It takes over the arrays of one copy, with indices as narrow as they are here."""
        from scipy.sparse import csr_array

        copy, owner = api.matrix.matrix_dup(self.handle), api.container.container_new()
        box = owner[0]
        api.matrix.matrix_set_format(copy, lib.GxB_BY_ROW)
        api.matrix.matrix_set_sparsity_control(copy, lib.GxB_SPARSE)
        api.matrix.matrix_wait(copy, lib.GrB_MATERIALIZE)
        check_status(copy, lib.GxB_unload_Matrix_into_Container(copy[0], box, ffi.NULL))
        starts, columns, values = _take(box.p), _take(box.i), _take(box.x, self.dtype)
        # Where all values are equal, just one is stored.
        values = values[:1].repeat(box.nvals) if box.iso else values
        return csr_array((values, columns, starts), shape=self.shape)

    def wait(self) -> Self:
        """Finish the work that was put off."""
        api.matrix.matrix_wait(self.handle, lib.GrB_MATERIALIZE)
        return self

    def mxv(self, x: Vector) -> Vector:
        """Return the product with a vector."""
        out = Vector(self.dtype, self.shape[0])
        api.vector.vector_mxv(out.handle, _operator("plus_times_semiring", self.dtype), self.handle, x.handle)
        return out.wait()

    def mxm(
        self,
        other: Matrix,
        semiring: str = "plus_times",
        *,
        mask: Matrix | None = None,
        transposed: Literal["left", "right"] | None = None,
        add_to: Matrix | None = None,
        wait: bool = True,
    ) -> Matrix:
        """Return the product with a matrix, only on the entries of `mask` if there is one, whatever their values.

        GraphBLAS is told which operand is `transposed`, and with the right one and a mask it computes dot products.
        The product is added in place to `add_to`, which need not have been waited for.
        """
        rows, columns = self.shape[transposed == "left"], other.shape[transposed != "right"]
        out = add_to or Matrix(self.dtype, rows, columns)
        flags = ("S" if mask else "") + {None: "", "left": "T0", "right": "T1"}[transposed]
        api.matrix.matrix_mxm(
            out.handle,
            _operator(f"{semiring}_semiring", self.dtype),
            self.handle,
            other.handle,
            mask=mask.handle if mask else None,
            accum=_operator("plus", self.dtype) if add_to else None,
            desc=getattr(lib, f"GrB_DESC_{flags}") if flags else None,
        )
        return out.wait() if wait else out

    def add(self, other: Matrix) -> Matrix:
        """Return the sum, on the entries of either."""
        out = Matrix(self.dtype, *self.shape)
        api.matrix.matrix_ewise_add(out.handle, _operator("plus", self.dtype), self.handle, other.handle)
        return out.wait()

    def multiply(self, other: Matrix) -> Matrix:
        """Return the elementwise product, on the entries of both."""
        out = Matrix(self.dtype, *self.shape)
        api.matrix.matrix_ewise_mult(out.handle, _operator("times", self.dtype), self.handle, other.handle)
        return out.wait()

    def reduce(self, monoid: str, dim: int) -> Vector:
        """Reduce a dim by "plus", "times", "min" or "max"."""
        out, flags = Vector(self.dtype, self.shape[1 - dim]), lib.GrB_DESC_T0 if dim == 0 else None
        api.matrix.matrix_reduce(out.handle, _operator(f"{monoid}_monoid", self.dtype), self.handle, desc=flags)
        return out.wait()

    def transpose(self) -> Matrix:
        """Return the transpose, with its entries moved."""
        out = Matrix(self.dtype, *self.shape[::-1])
        api.matrix.matrix_transpose(out.handle, self.handle)
        return out.wait()

    def extract(self, rows: slice | np.ndarray = slice(None), columns: slice = slice(None)) -> Matrix:
        """Return some rows and columns. A slice goes to GraphBLAS as its two ends."""
        (*i, height), (*j, width) = _selection(rows, self.shape[0]), _selection(columns, self.shape[1])
        out = Matrix(self.dtype, height, width)
        api.matrix.matrix_extract(out.handle, self.handle, *i, *j)
        return out.wait()

    def row(self, index: int) -> Vector:
        """Return one row, which GraphBLAS finds as a column of the transpose."""
        out = Vector(self.dtype, self.shape[1])
        api.matrix.matrix_col_extract(out.handle, self.handle, lib.GrB_ALL, self.shape[1], index, desc=lib.GrB_DESC_T0)
        return out.wait()

    def diagonal(self) -> Vector:
        """Return the main diagonal."""
        out = Vector(self.dtype, min(self.shape))
        api.vector.vector_diag(out.handle, self.handle)
        return out.wait()

    def triu(self) -> Matrix:
        """Return the entries on and above the main diagonal."""
        out = Matrix(self.dtype, *self.shape)
        status = lib.GrB_Matrix_select_INT64(
            out.handle[0], ffi.NULL, ffi.NULL, lib.GrB_TRIU, self.handle[0], 0, ffi.NULL
        )
        check_status(out.handle, status)
        return out.wait()
