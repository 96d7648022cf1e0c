"""Fused GPU kernels, compiled by Triton."""

from pyhybrid._kernels.fused import flat as contiguous
from pyhybrid._kernels.triton.launch import obstacle
from pyhybrid._kernels.triton.rows import reduce_rows

__all__ = ["contiguous", "obstacle", "reduce_rows"]
