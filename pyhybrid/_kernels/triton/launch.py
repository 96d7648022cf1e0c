"""Compiles the row loop, and launches it with as little work on the host as it can."""

import functools
import hashlib
import linecache
import os
import shutil
import struct
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyhybrid._kernels.task import Coefficients, Task, per_task
from pyhybrid._kernels.triton.expression_body import ExpressionBody, compares_terms
from pyhybrid._kernels.triton.row_loop import Items, Variant
from pyhybrid._kernels.triton.tiling import Tiling, sums_channels, sums_heads, written_axes
from pyhybrid._kernels.triton.vector_body import VectorBody
from pyhybrid._kernels.walk import Walk, index_dtype

#: The kernels are compiled for results and operands that start at a multiple of this many bytes.
_ALIGNMENT = 16


def obstacle(device_type: str) -> str | None:
    """Say why Triton cannot launch kernels here, or return None if it can."""
    # Each new kernel builds a launcher, so a cache that is warm so far proves nothing.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton builds its launcher with a C compiler, and there is no {' or '.join(compilers)}"
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active  # noqa: B018  (builds Triton's own module)
    except (AssertionError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        return f"Triton could not build its launcher, which needs a C compiler and Python's headers: {error}"
    return None


class Work(NamedTuple):
    """The items of one launch."""

    items: Items
    size: int
    tiling: Tiling
    #: The most candidate terms in an item.
    piece: int
    #: Further arguments, which `Items` names.
    extras: dict[str, Tensor | int] = {}  # noqa: RUF012


class _Kernel:
    """A function's text, and its binary once it has been launched."""

    def __init__(self, task: Task, variant: Variant) -> None:
        writer = (ExpressionBody if task.roots else VectorBody)(task, variant).writer
        self.fixed = list(writer.fixed)
        unspecialised = [*self.fixed, *[name for name, kind in writer.given.items() if kind]]
        self._function = _jitted(writer.text("reduce_rows"), tuple(unspecialised))
        self._options = {"num_warps": variant.tiling.warps, "enable_fp_fusion": not compares_terms(task)}
        self._binary: Any = None

    def launcher(self, programs: int, arguments: Sequence[Tensor | int]) -> Callable[..., object]:
        """Return what launches it on such arguments. That skips Triton's look-up of the binary for them."""
        grid = (programs, 1, 1)
        if triton.knobs.runtime.interpret:
            return self._function[grid]
        if self._binary is None:
            self._binary = self._function.warmup(*arguments, grid=grid, **self._options)
        return self._binary[grid]


@per_task
def _kernel(task: Task, variant: Variant, device: torch.device) -> _Kernel:
    return _Kernel(task, variant)


@functools.cache
def _jitted(text: str, unspecialised: tuple[str, ...]) -> Any:
    """Define the function. Triton reads its text back, as it would from a file."""
    name = f"<pyhybrid kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), namespace)
    options = {"do_not_specialize": unspecialised, "do_not_specialize_on_alignment": unspecialised}
    return triton.jit(namespace["reduce_rows"], **options)


class Launch:
    """A task's kernel with all arguments that follow from the walk."""

    __slots__ = ("_fixed", "_gpu", "_kernel", "_launcher", "_programs")
    MEASURED = ("_fixed",)

    def __init__(self, walk: Walk, task: Task, work: Work) -> None:
        tiling = work.tiling
        widths = [task.width(leg) for leg in (*task.results, *task.operands)]
        # A tile may reach past the last row or term.
        largest = 2 * max(*walk.sizes, *widths, walk.terms, walk.most_candidates, work.size)
        self._kernel = _kernel(task, Variant(walk.form, work.items, tiling, index_dtype(largest)), walk.device)
        known: dict[str, Any] = _of_walk(walk) | _of_task(task, tiling, walk.device) | work.extras
        known |= {"count": work.size, "piece": work.piece}
        self._fixed = tuple([known[name] for name in self._kernel.fixed])
        self._programs = -(-work.size // tiling.rows)
        self._programs *= 1 if sums_heads(task) else known["head_blocks"]
        self._programs *= 1 if sums_channels(task) else known["channel_blocks"]
        self._gpu = walk.device.index if walk.device.type == "cuda" else None
        self._launcher: Callable[..., object] | None = None

    def __call__(self, results: Sequence[Tensor], operands: Sequence[Tensor | float]) -> None:
        """Queue the kernel on the current stream."""
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self(results, operands)
        arguments = [*self._fixed, *results]
        for operand in operands:
            if isinstance(operand, Tensor):
                arguments.append(operand.detach().clone() if operand.data_ptr() % _ALIGNMENT else operand)
            else:
                arguments.append(_bits(operand) if isinstance(operand, float) else operand)
        if self._launcher is None:
            self._launcher = self._kernel.launcher(self._programs, arguments)
        self._launcher(*arguments)
        return None


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _of_walk(walk: Walk) -> dict[str, Any]:
    known: dict[str, Any] = {"pointers": walk.pointers}
    known |= {f"column{role}": column for role, column in enumerate(walk.columns)}
    if walk.grid is not None:
        known["span"] = walk.grid.span
        known |= {f"mask{role}": mask for role, mask in enumerate(walk.grid.masks)}
        for side, axes in (("outer", walk.grid.outer), ("inner", walk.grid.inner)):
            for number, axis in enumerate(axes):
                known |= {f"{side}{number}_size": axis.size, f"{side}{number}_group": axis.group}
                known |= {f"{side}{number}_stride{role}": stride for role, stride in enumerate(axis.strides)}
    return known


@per_task
def _of_task(task: Task, tiling: Tiling, device: torch.device) -> dict[str, Any]:
    known: dict[str, Any] = {
        "heads_units": task.heads // tiling.heads.unit,
        "head_blocks": tiling.heads.blocks(task.heads),
        "channel_blocks": max(tiling.channels[axis].blocks(task.channels[axis]) for axis in written_axes(task)),
    }
    for axis, (size, extent) in enumerate(zip(task.channels, tiling.channels, strict=True)):
        known[f"channels{axis}_units"] = size // extent.unit
    if isinstance(task.message, Coefficients):
        known["magnitudes"] = _magnitudes(task, device)
    return known


@per_task
def _magnitudes(task: Task, device: torch.device) -> Tensor:
    assert isinstance(task.message, Coefficients)
    return torch.tensor(task.message.magnitudes(), dtype=task.dtype, device=device)
