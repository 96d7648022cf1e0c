"""The coefficients of the named bilinear products, as sparse entries."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyhybrid._engine import wigner
from pyhybrid._runtime import private
from pyhybrid.checks import InputError

#: The `(out, left, right, path, value)` entries as text; the sizes of the result, both operands and the paths;
#: and whether all values are integers.
Table = tuple[str, tuple[int, int, int, int], bool]
Entry = tuple[int, int, int, int, float]


def _constant[F: Callable[..., Any]](function: F) -> F:
    """Cache a function, and let a compiler call it while tracing."""
    cached = functools.lru_cache(maxsize=1024)(function)

    def call(*arguments: Any) -> Any:
        return cached(*arguments)

    return private.constant_when_traced(call)  # type: ignore[return-value]


def _described(entries: Sequence[Entry], *sizes: int) -> Table:
    out, left, right, paths = sizes
    text = json.dumps(entries, separators=(",", ":"))
    return text, (out, left, right, paths), all(float(entry[4]).is_integer() for entry in entries)


def _entries(array: np.ndarray, path: int = 0, starts: Sequence[int] = (0, 0, 0)) -> list[Entry]:
    places = (np.argwhere(array) + starts).tolist()
    return [(r, p, q, path, value) for (p, q, r), value in zip(places, array[array != 0].tolist(), strict=True)]


def of_array(array: np.ndarray) -> Table:
    """Describe a real `[paths, k1, k2, k3]` array."""
    entries = [entry for path, part in enumerate(array) for entry in _entries(part, path)]
    paths, left, right, out = array.shape
    return _described(entries, out, left, right, paths)


def to_array(table: Table) -> np.ndarray:
    """Invert `of_array`."""
    text, (out, left, right, paths), _ = table
    array = np.zeros((paths, left, right, out))
    for r, p, q, s, value in json.loads(text):
        array[s, p, q, r] = value
    return array


@_constant
def outer(left: int, right: int, paths: int) -> Table:
    """Every product of two components, for each path."""
    triples = itertools.product(range(paths), range(left), range(right))
    return _described(
        [(r, p, q, s, 1) for r, (s, p, q) in enumerate(triples)], paths * left * right, left, right, paths
    )


@_constant
def dot(size: int) -> Table:
    """The dot product."""
    return _described([(0, n, n, 0, 1) for n in range(size)], 1, size, size, 1)


@_constant
def hamilton(units: tuple[int, ...]) -> Table:
    """The product of quaternions, restricted to some of the units 1, i, j and k."""
    entries = []
    for (p, first), (q, second) in itertools.product(enumerate(units), repeat=2):
        if first ^ second in units:
            positive = not first or not second or second == first % 3 + 1
            entries.append((units.index(first ^ second), p, q, 0, 1 if positive else -1))
    return _described(entries, len(units), len(units), len(units), 1)


@_constant
def clebsch_gordan(l1: int, l2: int, l3: int) -> Table:
    """One Wigner 3j symbol."""
    return of_array(wigner.wigner_3j(l1, l2, l3)[None])


@_constant
def convolution(
    node: tuple[int, ...], edge: tuple[int, ...], out: tuple[int, ...], paths: tuple[tuple[int, ...], ...]
) -> Table:
    """e3nn's `uvu` tensor product, with the edge as the first operand."""
    edge_starts, node_starts, out_starts = (
        [0, *itertools.accumulate(2 * degree + 1 for degree in degrees)] for degrees in (edge, node, out)
    )
    entries = []
    for number, path in enumerate(paths):
        if len(path) != 3 or not all(0 <= n < len(part) for n, part in zip(path, (node, edge, out), strict=True)):
            raise InputError(
                f"the path {path} must be three positions: in node ({len(node)} degrees), edge ({len(edge)}) "
                f"and out ({len(out)})"
            )
        i, j, k = path
        scale = math.sqrt((2 * out[k] + 1) / sum(other[-1:] == (k,) for other in paths))
        block = scale * wigner.wigner_3j(node[i], edge[j], out[k]).transpose(1, 0, 2)
        entries += _entries(block, number, (edge_starts[j], node_starts[i], out_starts[k]))
    return _described(entries, out_starts[-1], edge_starts[-1], node_starts[-1], len(paths))
