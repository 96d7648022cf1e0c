"""The derivatives of a task, which are tasks again.

An operand's gradient is a sum over the terms that name each of its rows: another expression, on the
walk of that operand's role. A max or min has no derivative of its own. It lets that sum take only the
terms that attained it.
"""

import dataclasses
from typing import NamedTuple

from pyhybrid._engine.formulas import attains
from pyhybrid._kernels import expression
from pyhybrid._kernels.expression import NARROW, Kind, Node, where
from pyhybrid._kernels.operations import OPERATIONS
from pyhybrid._kernels.task import SHARED, Coefficients, Task, per_task


class Pass(NamedTuple):
    """One run of a kernel in a backward pass.

    Its `sources` are positions among the *known* tensors: the forward task's operands, its results, and then
    the gradients of those.
    """

    task: Task
    sources: tuple[int, ...]
    #: For each result, the forward operand whose gradient it is.
    targets: tuple[int, ...]


@per_task
def passes(task: Task, wanted: tuple[int, ...]) -> list[Pass]:
    """Return the passes that give the gradients of some operands. That of an extremum must be shared among its ties."""
    if isinstance(task.message, Coefficients):
        return [_rotated(task, task.message, number) for number in wanted]
    wider, leaves = task.reading(*task.results, *task.results)
    results, upstreams = leaves[: len(task.results)], leaves[len(task.results) :]
    flow = _Flow()
    for root, leg, result, upstream in zip(task.roots, task.results, results, upstreams, strict=True):
        if task.reduction == "sum":
            flow.send(root, _Gradient((), upstream), leg.axis)
        elif task.reduction == "mul":
            flow.send(root, _Gradient((), upstream * result / root), leg.axis)
        else:
            flow.send(root, _Gradient((attains(root, result),), upstream), leg.axis)
    gradients = flow.at_leaves(task.roots)

    # Operands in one role share a pass.
    groups: dict[tuple[int, bool], list[int]] = {}
    for number in wanted:
        if number in gradients:
            leg = task.operands[number]
            groups.setdefault((leg.role, leg.per_head), []).append(number)

    def width(numbers: list[int]) -> int:
        return sum(task.width(task.operands[number]) for number in numbers)

    for per_head in (False, True):
        # A captured tensor's own pass would take every term's sums over channels once more. So it joins another.
        # It then has a row for each of the host's, so a narrower host, such as a bias on the edges, would not do.
        riders = groups.get((SHARED, per_head), [])
        hosts = [numbers for (role, heads), numbers in groups.items() if role != SHARED and heads == per_head]
        hosts = [numbers for numbers in hosts if 2 * width(numbers) >= width(riders)]
        if hosts and any(_has_sum(gradients[number]) for number in riders):
            hosts[0] += groups.pop((SHARED, per_head))
    sources = tuple(range(len(wider.operands)))
    return [
        Pass(wider.writing("sum", *[(gradients[n], task.operands[n]) for n in numbers]), sources, tuple(numbers))
        for numbers in groups.values()
    ]


def _has_sum(root: Node) -> bool:
    return any(node.operation == "sum" for node in expression.ordered([root]))


@per_task
def needed(task: Task, wanted: tuple[int, ...]) -> frozenset[int]:
    """Return the positions of the known tensors that a backward pass reads."""
    found = {one.sources[number] for one in passes(task, wanted) for number in one.task.reads}
    return frozenset(found.union(ties(task).reads) if task.reduction in ("max", "min") else found)


@per_task
def ties(task: Task) -> Task:
    """Return the task that counts the terms that attained an extremum, from the operands and that."""
    wider, (result,) = task.reading(*task.results)
    return wider.writing("sum", (where(attains(task.roots[0], result), 1.0, 0.0), task.results[0]))


def _rotated(task: Task, coefficients: Coefficients, number: int) -> Pass:
    """Exchange an operand with the result, in which a product of vectors is equally linear."""

    def exchanged(components: tuple[int, ...]) -> tuple[int, ...]:
        own, *others = components
        return (others[number], *others[:number], own, *others[number + 1 :])

    entries = sorted(zip(map(exchanged, coefficients.components), coefficients.values, strict=True))
    table = Coefficients(tuple(entry[0] for entry in entries), tuple(entry[1] for entry in entries))
    legs, sources = list(task.operands), list(range(len(task.operands)))
    legs[number], sources[number] = task.results[0], len(legs) + 1
    rotated = dataclasses.replace(task, message=table, operands=tuple(legs), results=(task.operands[number],))
    return Pass(rotated, tuple(sources), (number,))


class _Gradient(NamedTuple):
    """A value where all conditions hold, and 0 elsewhere.

    Conditions are applied as late as can be. So an infinity in a term that lost, or in the branch not taken,
    never meets the zero that would make it NaN.
    """

    conditions: tuple[Node, ...]
    value: Node

    def keeping(self, kept: tuple[Node, ...]) -> _Gradient:
        """Apply all conditions but some."""
        value = self.value
        for condition in self.conditions:
            if condition not in kept:
                value = where(condition, value, 0)
        return _Gradient(kept, value)

    def plus(self, other: _Gradient) -> _Gradient:
        """Add two gradients."""
        common = tuple(condition for condition in self.conditions if condition in other.conditions)
        return _Gradient(common, self.keeping(common).value + other.keeping(common).value)


class _Flow:
    """Reverse-mode differentiation of one term."""

    def __init__(self) -> None:
        self.gradients: dict[Node, _Gradient] = {}

    def send(self, node: Node, gradient: _Gradient, axis: int) -> None:
        """Add to a node's gradient, from a use of it with the channels of `axis`."""
        if node.kind is not Kind.REAL:
            return
        if node.axis != axis:
            narrow = gradient.keeping(tuple(one for one in gradient.conditions if one.axis == NARROW))
            gradient = narrow._replace(value=expression.total(narrow.value, axis))
        self.gradients[node] = self.gradients[node].plus(gradient) if node in self.gradients else gradient

    def at_leaves(self, roots: tuple[Node, ...]) -> dict[int, Node]:
        """Pass the gradients down, and return that of each operand that gets one."""
        found = {}
        for node in reversed(expression.ordered(roots)):
            gradient = self.gradients.get(node)
            if gradient is None:
                continue
            if node.operation == "read":
                found[int(node.datum)] = gradient.keeping(()).value
            elif node.operation == "sum":
                self.send(node.arguments[0], gradient, int(node.datum))
            elif node.operation == "where":
                condition, *branches = node.arguments
                for branch, taken in zip(branches, (condition, ~condition), strict=True):
                    conditions = tuple(dict.fromkeys((*gradient.conditions, taken)))
                    self.send(branch, gradient._replace(conditions=conditions), node.axis)
            elif node.operation in OPERATIONS and (rule := OPERATIONS[node.operation].derivative):
                for argument, value in zip(node.arguments, rule(gradient.value, node, *node.arguments), strict=True):
                    self.send(argument, gradient._replace(value=value), node.axis)
        return found
