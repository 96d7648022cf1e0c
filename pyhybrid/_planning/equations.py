"""Equations such as `ik,kj->ij`: parsing a user's, and checking sizes against one."""

import string
from collections.abc import Sequence

from pyhybrid._kernels.task import Shape
from pyhybrid._planning.planner import roles_of
from pyhybrid._runtime.cache import memoized
from pyhybrid.checks import InputError


def letters(count: int, start: int = 0) -> str:
    """Return distinct labels that no user's equation holds."""
    return "".join([chr(0x100 + number) for number in range(start, start + count)])


def without(labels: str, dims: Sequence[int]) -> str:
    """Return the labels of the dims not in `dims`."""
    return "".join([label for dim, label in enumerate(labels) if dim not in dims])


def narrowed(shape: Shape, full: Shape) -> str:
    """Return the labels of a shape that broadcasts to `full`. A dim that does so gets a label of its own."""
    return "".join([letters(1, dim if size == full[dim] else len(full) + dim) for dim, size in enumerate(shape)])


@memoized
def pairing(left_dims: int, dim1: int, right_dims: int, dim2: int, batch: int) -> str:
    """Return the equation that contracts one dim of each operand, and pairs the first `batch` dims."""
    left, right = letters(left_dims), letters(right_dims, left_dims)
    right = left[:batch] + right[batch:dim2] + left[dim1] + right[dim2 + 1 :]
    return f"{left},{right}->{without(left, [dim1])}{without(right, [dim2])[batch:]}"


@memoized
def result_shape(equation: str, names: tuple[str, ...], shapes: tuple[Shape | None, ...]) -> Shape:
    """Check that dims with one label have one size, and return the result's shape.

    `names` and `shapes` are those of the target, which may be missing, and of the operands.
    """
    roles = roles_of(equation)
    seen: dict[str, tuple[int, str, int]] = {}
    for role in (*range(1, len(roles)), 0):
        for dim, size in enumerate(shapes[role] or ()):
            label = roles[role][dim]
            if label not in seen:
                seen[label] = (size, names[role], dim)
            elif seen[label][0] != size:
                known, name, place = seen[label]
                reason = f"both are labelled {label!r}" if label in string.ascii_letters else "they are paired"
                raise InputError(
                    f"{name} has size {known} in dim {place}, but {names[role]} has size {size} in dim {dim}; "
                    f"{reason}, so they must be equal"
                )
    return tuple([seen[label][0] for label in roles[0]])


@memoized
def parse(equation: str, shapes: tuple[Shape | None, ...], plain: tuple[bool, ...]) -> str:
    """Return a user's equation with `...` spelled out.

    `shapes` are the structural shapes of `onto` and the operands, or the whole shapes of those that are `plain`.
    """

    names = operand_names(len(shapes) - 1)
    everyone = range(len(shapes))

    def fail(problem: str) -> InputError:
        known = [f"{name} {list(shape)}" for name, shape in zip(names, shapes, strict=True) if shape is not None]
        return InputError(f"equation {equation!r} {problem} (shapes: {', '.join(known)})")

    text = equation.replace(" ", "")
    if text.count("->") != 1 or "," in text.partition("->")[2]:
        raise fail("must name its operands and a result, as in 'ik,kj->ij'")
    if text.count(",") != len(shapes) - 2:
        raise fail(f"names {text.count(',') + 1} operands, but got {len(shapes) - 1}")
    parts = roles_of(text)
    batched = [part.startswith("...") for part in parts]
    roles = [part[3:] if dots else part for part, dots in zip(parts, batched, strict=True)]
    if not all(label in string.ascii_letters for labels in roles for label in labels):
        raise fail("may hold only letters, after an optional leading '...' in each part")
    if len(set(roles[0])) < len(roles[0]):
        raise fail("repeats a label in the result")

    spare = [0 if shape is None else len(shape) - len(labels) for labels, shape in zip(roles, shapes, strict=True)]
    for role, name in enumerate(names):
        if spare[role] < 0 or (spare[role] and not batched[role] and not plain[role]):
            kind = "dims" if plain[role] else "sparse or masked dims"
            raise fail(f"names {len(roles[role])} dims of {name}, which has {len(roles[role]) + spare[role]} {kind}")
    # A plain tensor doesn't say where its dense dims start, so it has no more batch dims than the others.
    exact = [spare[role] for role in everyone if batched[role] and shapes[role] is not None and not plain[role]]
    most = max(exact or [spare[role] if batched[role] else 0 for role in everyone])
    counts = [min(spare[role], most) if batched[role] else 0 for role in everyone]
    if shapes[0] is None and batched[0]:
        counts[0] = max(counts)
    batch = [list(letters(count, most - count)) for count in counts]
    # A batch dim of size 1 broadcasts: under a label of its own it is summed over, which changes nothing.
    for back in range(1, most + 1):
        sizes = {
            role: shape[counts[role] - back] for role, shape in enumerate(shapes) if shape and counts[role] >= back
        }
        for role in everyone[1:]:
            if sizes.get(role) == 1 and any(size != 1 for size in sizes.values()):
                batch[role][-back] = letters(1, role * most + back)
    out, *operands = ["".join(batch[role]) + roles[role] for role in everyone]
    unknown = [label for label in out if label not in "".join(operands)]
    if unknown and shapes[0] is None:
        raise fail(f"has {unknown[0]!r} in the result but in no operand; pass onto= to give that dim a size")
    return f"{','.join(operands)}->{out}"


@memoized
def operand_names(count: int) -> tuple[str, ...]:
    """Return what errors call the target and the operands of `contract`."""
    return "onto", *[f"operand {number + 1}" for number in range(count)]
