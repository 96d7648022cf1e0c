"""The nonzero coefficients of a product of vectors, as each role's kernel sees them."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from pyhybrid._kernels.roles import READS, WEIGHTS, rows_of


@dataclass(eq=False, frozen=True)
class Table:
    """`written[r] += value * first[p] * second[q] * third[s]`, for each `(r, p, q, s)` and its value."""

    #: Sorted.
    components: tuple[tuple[int, ...], ...]
    values: tuple[float, ...]
    #: The leg that holds the weights, stored `[paths, channels]`. The others are `[channels, components]`.
    planar: int
    #: The leg whose rows `third` shares.
    source: int


def encode(entries: Sequence[tuple[int, int, int, int, float]]) -> str:
    """Return `(out, left, right, path, value)` entries as text, which a traced graph can carry."""
    return json.dumps(entries, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def table_for(text: str, role: int) -> Table:
    """Return the table for the kernel that writes `role`."""
    roles = (role, *READS[role])
    entries = sorted((tuple(entry[other] for other in roles), float(entry[4])) for entry in json.loads(text))
    source = [rows_of(other) for other in roles].index(rows_of(roles[3]))
    components, values = tuple(entry[0] for entry in entries), tuple(entry[1] for entry in entries)
    return Table(components, values, roles.index(WEIGHTS), source)
