"""The loops. Plain tensors go in and out; validation and derivatives are written above this package."""

from pyhybrid._kernels import threads  # notes the process before any fork
from pyhybrid._kernels.choice import Kernels, kernels_for
from pyhybrid._kernels.rows import reduce_rows

__all__ = ["Kernels", "kernels_for", "reduce_rows", "threads"]
