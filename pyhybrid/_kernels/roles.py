"""The parts that tensors play in a product.

A term joins one row of each of three roles: the output, the left operand and the right operand.
A kernel writes the rows of one role and reads the others, so a product and its gradients are
the same kernel with the roles exchanged. A product of vectors may also have weights, which lie on
the left operand's rows.
"""

OUT, LEFT, RIGHT, WEIGHTS = range(4)
#: For each role, those that it reads: a kernel's `first`, `second` and `third`.
READS = ((LEFT, RIGHT, WEIGHTS), (OUT, RIGHT, WEIGHTS), (OUT, LEFT, WEIGHTS), (OUT, RIGHT, LEFT))


def rows_of(role: int) -> int:
    """Return the role whose rows `role` has."""
    return LEFT if role == WEIGHTS else role
