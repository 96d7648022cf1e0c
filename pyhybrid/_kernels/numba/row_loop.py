"""The one loop behind every product, reduction and gradient on the CPU: it finds each row's terms."""

from collections.abc import Callable, Hashable
from typing import Any

from numba.extending import register_jitable

from pyhybrid._kernels.numba.buffers import get_or, length, scratch
from pyhybrid._kernels.numba.launch import Kernel, share

#: The most terms that are reduced in one go. Longer rows are cut into pieces.
PIECE = 512


@register_jitable(_nrt=False, error_model="numpy")
def balanced(pointers: Any, part: int, parts: int) -> int:
    """Return the row at which a part starts, so that parts get equal numbers of rows plus terms."""
    low, high = 0, length(pointers) - 1
    goal = (high + pointers[high]) * part // parts
    while low < high:
        middle = (low + high) >> 1
        if middle + pointers[middle] < goal:
            low = middle + 1
        else:
            high = middle
    return low


@register_jitable(_nrt=False, error_model="numpy")
def _locate(axes: Any, position: int) -> tuple[int, int, int, int]:
    """Return the offsets of a flat position on a table of axes, and the steps left along the last one."""
    group = first = second = 0
    remaining = axes[length(axes) - 4] - position % axes[length(axes) - 4]
    for axis in range(length(axes) - 4, -1, -4):
        step = position % axes[axis]
        position //= axes[axis]
        group += step * axes[axis + 1]
        first += step * axes[axis + 2]
        second += step * axes[axis + 3]
    return group, first, second, remaining


def row_kernel(body: Callable[..., None], constants: Hashable) -> Kernel:
    """Return the kernel that calls `body(row, item, empty, firsts, seconds, start, stop, payload)` for each row.

    The row's terms read the rows `firsts[t]` and `seconds[t]`, for `t` from `start` to `stop`. Its result
    goes to the row `item`, which differs for a piece. `payload` is the rest of the kernel's arguments.
    Given a list of `occupied` rows, the kernel passes over all others.
    """
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    reduce_row = register_jitable(forceinline=True, **options)(body)

    # fmt: off
    def reduce_rows(
        part: int, parts: int, pointers: Any, first_rows: Any, second_rows: Any, pieces: Any, count: int,
        occupied: Any, outer: Any, inner: Any, span: int, own_mask: Any, first_mask: Any, second_mask: Any,
        *payload: Any,
    ) -> None:
        # fmt: on
        if outer is None and pieces is None and occupied is None:
            begin_item, end_item = balanced(pointers, part, parts), balanced(pointers, part + 1, parts)
        else:
            begin_item, end_item = share(count, part, parts)
        firsts, seconds = first_rows, second_rows
        if outer is not None:
            firsts, seconds = scratch(PIECE, first_rows), scratch(PIECE, second_rows)
        group = first_base = second_base = steps_left = 0

        for item in range(begin_item, end_item):
            row = get_or(pieces, 2 * item, get_or(occupied, item, item))
            if outer is None:
                group = row
            elif pieces is not None or steps_left <= 1:
                group, first_base, second_base, steps_left = _locate(outer, row)
            else:
                group += outer[length(outer) - 3]
                first_base += outer[length(outer) - 2]
                second_base += outer[length(outer) - 1]
                steps_left -= 1

            # Choose the candidates `low` to `high` among the row's.
            start = pointers[group]
            low, high = get_or(pieces, 2 * item + 1, 0), pointers[group + 1] - start
            if outer is not None:
                high *= span * get_or(own_mask, row, 1)
            if pieces is not None:
                high = min(high, low + PIECE)
            elif high > PIECE:
                continue

            if outer is None:
                start, stop = start + low, start + high
            else:
                # List the candidates that the masks allow, without a branch that could be mispredicted.
                stop, first_step, second_step = 0, inner[length(inner) - 2], inner[length(inner) - 1]
                while low < high:
                    term, i, j, run = start + low, 0, 0, 1
                    if span > 1:
                        term, run = start, inner[length(inner) - 4]
                        if low:
                            term += low // span
                            _, i, j, run = _locate(inner, low % span)
                        run = min(run, high - low)
                    i += first_base + first_rows[term]
                    j += second_base + second_rows[term]
                    for _ in range(run):
                        firsts[stop], seconds[stop] = i, j
                        stop += get_or(first_mask, i, 1) & get_or(second_mask, j, 1)
                        i += first_step
                        j += second_step
                    low += run
                start = 0

            target = row if pieces is None else item
            reduce_row(row, target, pieces is None and start == stop, firsts, seconds, start, stop, payload)

    return Kernel(reduce_rows, constants)
