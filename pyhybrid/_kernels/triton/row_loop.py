"""Writes the one loop behind every product, reduction and gradient on a GPU: it finds each row's terms.

A program owns a tile of rows, and steps through their terms together, several at a time. So each value has one
writer and a fixed order of additions.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhybrid._kernels.fused import roles_to_find
from pyhybrid._kernels.task import NUMBER, SHARED, Task
from pyhybrid._kernels.triton.tiling import Tiling
from pyhybrid._kernels.triton.writer import ROWS, TERMS, Writer, counting, filled
from pyhybrid._kernels.walk import Form


class Items(enum.Enum):
    """What a kernel runs over. Each has a row of the results."""

    #: The rows. Those with more than `piece` candidate terms come out as if they had none.
    ROWS = enum.auto()
    #: Every row in `splits` pieces.
    EVEN_PIECES = enum.auto()
    #: The pieces that `listed_rows` and `listed_starts` name.
    LISTED_PIECES = enum.auto()
    #: The rows that have terms. Their results go to the `listed_rows` of larger tensors.
    PLACED_ROWS = enum.auto()


class Variant(NamedTuple):
    """All that a kernel's code depends on, apart from its task."""

    form: Form
    items: Items
    tiling: Tiling
    #: That of sizes and of the numbers of rows.
    index_dtype: torch.dtype


class Terms(NamedTuple):
    """The variables of a tile of terms."""

    #: For each role, the row that each term names.
    rows: dict[int, str]
    #: Which terms count.
    allowed: str


class RowLoop:
    """Finds a tile's rows when it is made. Its attributes name variables of the kernel."""

    def __init__(self, writer: Writer, task: Task, variant: Variant, tile: str) -> None:
        self._writer = writer
        self._role = task.role
        self._form = variant.form
        self._tiling = variant.tiling
        self._roles = roles_to_find(variant.form, task.role, task.roles)
        named = writer.named
        item = named(f"{tile} * {self._tiling.rows} + {counting(ROWS, self._tiling.rows)}")
        self.exists = named(f"{item} < {writer.number('count')}")
        self._zeros = named(f"{item} * 0")
        row, self._low = self._row_and_start(variant.items, item)
        #: What all terms of a row have in common.
        self.own = Terms({SHARED: self._zeros, task.role: row}, self.exists)
        self._bases = dict.fromkeys(self._roles, self._zeros)
        self._start, candidates = self._candidates(row)

        #: The rows of the results, and whether to write each.
        self.target, self.is_written = item, self.exists
        piece = writer.number("piece")
        if variant.items is Items.ROWS:
            self._count = named(f"tl.where({candidates} > {piece}, 0, {candidates})")
        else:
            self._count = named(f"tl.minimum({candidates} - {self._low}, {piece})")
        if variant.items is Items.PLACED_ROWS:
            self.is_written = named(f"{candidates} > 0")
            self.target = self._loaded("listed_rows", item, self.is_written)
        self._reached = None
        if task.reduction in ("max", "min") and set(self._form.masked) - {task.role}:
            self._reached = named(filled(False, torch.bool, (self._tiling.rows, self._tiling.tile_terms, 1, 1)))

    def _loaded(self, array: str, position: str, condition: str) -> str:
        writer = self._writer
        return writer.named(f"tl.load({writer.array(array)} + ({position}), {condition}, 0).to({writer.index})")

    def _flag(self, role: int, row: str, condition: str) -> str:
        return f"tl.load({self._writer.array(f'mask{role}')} + {row}, {condition}, 0) != 0"

    def _row_and_start(self, items: Items, item: str) -> tuple[str, str]:
        """Return each item's row, and the position in that of its first candidate."""
        writer = self._writer
        if items is Items.EVEN_PIECES:
            splits = writer.number("splits")
            return writer.named(f"{item} // {splits}"), writer.named(f"{item} % {splits} * {writer.number('piece')}")
        if items is Items.LISTED_PIECES:
            return self._loaded("listed_rows", item, self.exists), self._loaded("listed_starts", item, self.exists)
        return item, self._zeros

    def _candidates(self, row: str) -> tuple[str, str]:
        """Return where each row's listed terms start, and how many terms it has before the other roles' masks."""
        writer, form, group = self._writer, self._form, row
        if form.axes is not None:
            group = self._zeros
            for axis, along in self._positions("outer", form.axes[0], row, has_rest=False)[0].items():
                group = writer.named(f"{group} + {along} * {writer.number(f'{axis}_group')}")
                self._advance(self._bases, axis, along)
        if form.pointers is None:
            start, count = group, writer.named(f"{self.exists}.to({writer.index})")
        else:
            start = self._loaded("pointers", group, self.exists)
            count = writer.named(f"{self._loaded('pointers', f'{group} + 1', self.exists)} - {start}")
        if form.axes is not None:
            count = writer.named(f"{count} * {writer.number('span')}")
        if self._role in form.masked:
            count = writer.named(f"tl.where({self._flag(self._role, row, self.exists)}, {count}, 0)")
        return start, count

    def _positions(self, side: str, axes: int, flat: str, has_rest: bool) -> tuple[dict[str, str], str]:
        """Return a flat position's coordinate on some axes, and what is left over for a further one."""
        writer, found = self._writer, {}
        for number in reversed(range(axes)):
            axis = f"{side}{number}"
            if number or has_rest:
                size = writer.number(f"{axis}_size")
                found[axis], flat = writer.named(f"{flat} % {size}"), writer.named(f"{flat} // {size}")
            else:
                found[axis] = flat
        return found, flat

    def _advance(self, rows: dict[int, str], axis: str, along: str) -> None:
        for role, row in rows.items():
            rows[role] = self._writer.named(f"{row} + {along} * {self._writer.number(f'{axis}_stride{role}')}")

    @contextlib.contextmanager
    def steps(self) -> Iterator[list[Terms]]:
        """Repeat a block for each step. It gets the terms of each of the step's tiles."""
        writer, tiling = self._writer, self._tiling
        with writer.loop(writer.named(f"tl.max({self._count})"), tiling.terms) as step:
            yield [self._terms(f"{step} + {start}") for start in range(0, tiling.terms, tiling.tile_terms)]

    def _terms(self, first: str) -> Terms:
        writer, form = self._writer, self._form
        slot = writer.named(f"{first} + {counting(TERMS, self._tiling.tile_terms)}")
        allowed = writer.named(f"{slot} < {self._count}")
        term, rows = writer.named(f"{self._low} + {slot}"), dict(self._bases)
        if form.axes is not None:
            coordinates, term = self._positions("inner", form.axes[1], term, has_rest=form.listed)
            for axis, along in coordinates.items():
                self._advance(rows, axis, along)
        if form.listed:
            position = writer.named(f"{self._start} + {term}")
            for role, row in rows.items():
                is_stored = form.columns[role] is not None
                listed = self._loaded(f"column{role}", position, allowed) if is_stored else position
                rows[role] = writer.named(f"{row} + {listed}")
        # No mask's load depends on another's, so all are in flight together.
        flags = [f"({self._flag(role, row, allowed)})" for role, row in rows.items() if role in form.masked]
        allowed = writer.named(" & ".join([allowed, *flags]))
        if self._reached is not None:
            writer.line(f"{self._reached} |= {allowed}")
        return Terms(self.own.rows | rows, allowed)

    def is_per_row(self, role: int) -> bool:
        """Tell whether all terms of a row name the same row in a role."""
        return role in (self._role, SHARED, NUMBER)

    def reached(self) -> str:
        """After the loop, return the expression for which rows of a max or min had a term."""
        if self._reached is None:
            return f"{self._count} > 0"
        return f"tl.max({self._reached}.to(tl.int32), {TERMS}, keep_dims=True) > 0"
