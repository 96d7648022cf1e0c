"""Compiles and launches the row loop. Nothing here waits for the device once a walk has been used."""

import hashlib
import linecache
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyhybrid._kernels import choice, fused
from pyhybrid._kernels.task import Coefficients, Operands, Task, per_task
from pyhybrid._kernels.triton.source import PIECE, Source, Tiling, compares_terms
from pyhybrid._kernels.walk import Form, Walk

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: Beyond this many coefficients, compiling them would take too long.
_MOST_ENTRIES = 1024


def reduce_rows(walk: Walk, task: Task, operands: Operands) -> list[Tensor]:
    """Reduce each row's terms; see `pyhybrid._kernels.reduce_rows`."""
    is_too_large = isinstance(task.message, Coefficients) and len(task.message.values) > _MOST_ENTRIES
    if task.dtype.is_complex or task.dtype is torch.int64 or is_too_large:
        return choice.after("triton", walk.device).rows.reduce_rows(walk, task, operands)
    return _DRIVER.reduce_rows(walk, task, operands)


@per_task
def _native(task: Task) -> Task:
    return fused.with_dtypes(task, lambda dtype: dtype in (*FLOATS, torch.int32, torch.int64))


class Jitted(Protocol):
    """What `triton.jit` returns."""

    def __getitem__(self, grid: tuple[int]) -> Callable[..., object]: ...


class _Kernel(NamedTuple):
    function: Jitted
    tiling: Tiling
    #: The roles whose rows it finds.
    roles: tuple[int, ...]
    #: Whether the compiler may merge a multiplication with an addition.
    may_fuse: bool


_FUNCTIONS: dict[str, Jitted] = {}


def jitted(source: Source) -> Jitted:
    """Define the function. Triton reads its text back, as it would from a file."""
    name = f"<pyhybrid kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    namespace = {"tl": tl, "__name__": __name__}
    exec(compile(source.text, name, "exec"), namespace)
    options = {"do_not_specialize": source.numbers, "do_not_specialize_on_alignment": source.lists}
    return triton.jit(namespace["reduce_rows"], **options)


@per_task
def _kernel(task: Task, form: Form, in_pieces: bool) -> _Kernel:
    source = Source(task, form, in_pieces)
    if source.text not in _FUNCTIONS:
        _FUNCTIONS[source.text] = jitted(source)
    return _Kernel(_FUNCTIONS[source.text], source.tiling, source.roles, not compares_terms(task))


@per_task
def _magnitudes(task: Task, device: torch.device) -> Tensor:
    assert isinstance(task.message, Coefficients)
    return torch.tensor(task.message.magnitudes() or [0], dtype=task.dtype, device=device)


def _launch(
    walk: Walk, task: Task, operands: Sequence[Tensor | float], results: Sequence[Tensor], pieces: Tensor | None
) -> None:
    kernel, count = _kernel(task, walk.form, pieces is not None), walk.rows if pieces is None else len(pieces)
    tiling, masks = kernel.tiling, () if walk.grid is None else walk.grid.masks
    lists = [pieces, walk.pointers, *[walk.columns[role] for role in kernel.roles], *masks]
    arguments: list[Tensor | float] = [count, *fused.grid_numbers(walk, kernel.roles)]
    arguments += [*[part for part in lists if part is not None], task.heads, tiling.blocks, *task.channels[1:]]
    arguments += [] if task.roots else [_magnitudes(task, walk.device)]
    arguments += [*results, *map(_as_argument, operands)]
    programs = -(-count // tiling.rows)
    programs *= (1 if tiling.sums_heads else task.heads) * (1 if tiling.sums_blocks else tiling.blocks)
    with torch.cuda.device(walk.device if walk.device.type == "cuda" else -1):
        kernel.function[(programs,)](*arguments, enable_fp_fusion=kernel.may_fuse)


def _as_argument(operand: Tensor | float) -> Tensor | int:
    if isinstance(operand, float):
        return struct.unpack("q", struct.pack("d", operand))[0]
    return operand


_DRIVER = fused.Driver(_launch, PIECE, _native)
